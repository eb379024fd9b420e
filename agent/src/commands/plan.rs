//! `reknit plan`: the groups of a mesh, before and after a loss.

use std::fmt::Write as _;

use clap::ArgMatches;
use reknit_base::error::Error;
use reknit_config::PlanConfig;
use reknit_events::{numbers, ranges};
use reknit_policies::{Group, GroupPlan};
use reknit_protocol::{Mesh, Seat};
use serde_json::{Value, json};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let PlanConfig { mesh, lost, json } = PlanConfig::load(flags, &super::variable)?;
    let before = GroupPlan::new(mesh, &[]);
    let after = (!lost.is_empty()).then(|| GroupPlan::new(mesh, &lost));
    let text = if json {
        let (before, after) = (to_json(&before), after.as_ref().map(to_json));
        let mesh = mesh.to_string();
        format!(
            "{}\n",
            json!({ "version": 1, "mesh": mesh, "lost": lost, "before": before, "after": after })
        )
    } else {
        let first = format!("{mesh}: {}\n{}", size(mesh, &before), table(&before.groups));
        first + &after.map(|after| after_loss(mesh, &lost, &after)).unwrap_or_default()
    };
    super::print(&text);
    Ok(0)
}

fn to_json(GroupPlan { members, waiting, without_a_copy, groups }: &GroupPlan) -> Value {
    let group =
        |g: &Group| json!({ "dimension": g.dimension.name(), "seats": g.seats, "ranks": g.ranks });
    let groups: Value = groups.iter().map(group).collect();
    json!({ "members": members, "waiting": waiting, "without_a_copy": without_a_copy, "groups": groups })
}

fn plain(seats: &[Seat]) -> Vec<u32> {
    seats.iter().map(|seat| seat.0).collect()
}

fn size(mesh: Mesh, plan: &GroupPlan) -> String {
    let replicas = mesh.replica_axis().slices(plan.members.iter().copied()).len();
    let count = |n: usize, noun: &str| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
    format!("{} in {}", count(plan.members.len(), "rank"), count(replicas, "replica"))
}

fn after_loss(mesh: Mesh, lost: &[Seat], plan: &GroupPlan) -> String {
    let list = |seats: &[Seat]| numbers("seat", &plain(seats));
    let outcome = if !plan.without_a_copy.is_empty() {
        let is_one_replica = mesh.replica_axis().group_of(Seat(0)).count() == 1;
        let then = if is_one_replica { "goes back to a snapshot" } else { "must restart" };
        format!("no copy is left of {}, so the job {then}\n", list(&plan.without_a_copy))
    } else if plan.members.is_empty() {
        "no replica is whole, so the job waits for a repair\n".to_owned()
    } else if plan.waiting.is_empty() {
        format!("{}\n{}", size(mesh, plan), table(&plan.groups))
    } else {
        let (size, waiting) = (size(mesh, plan), list(&plan.waiting));
        format!("{size}, with {waiting} waiting for a repair\n{}", table(&plan.groups))
    };
    format!("\nwithout {}: {outcome}", list(lost))
}

fn table(groups: &[Group]) -> String {
    let row = |(at, group): (usize, &Group)| {
        let ranks: Vec<u32> = group.ranks.iter().map(|rank| rank.0).collect();
        let name = group.dimension.name().to_owned();
        [(at + 1).to_string(), name, ranges(&plain(&group.seats)), ranges(&ranks)]
    };
    let heading = ["order", "group", "seats", "ranks"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(groups.iter().enumerate().map(row)).collect();
    // One long list of seats must not push every other row off the screen.
    let width = |at: usize| rows.iter().map(|row| row[at].len()).max().unwrap_or(0).min(40);
    let (a, b, c) = (width(0), width(1), width(2));
    rows.iter().fold(String::new(), |mut text, [order, name, seats, ranks]| {
        let _ = writeln!(text, "{order:>a$}  {name:b$}  {seats:c$}  {ranks}");
        text
    })
}
