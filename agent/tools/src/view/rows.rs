//! Each part of a status in words, with nothing in them that a terminal would act on.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use reknit_base::console::one_line;
use reknit_events::ranges;
use reknit_node::status_cache::{Status, Told};
use reknit_protocol::{ClusterStatus, NodeReport, SeatReport, Span};

pub const NODE: [&str; 4] = ["NODE", "STATE", "SEATS", "NOTE"];
pub const SEAT: [&str; 9] =
    ["SEAT", "RANK", "NODE", "PID", "STATE", "STEP", "PER STEP", "COMPUTING", "NOTE"];

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| one_line(&value.to_string()))
}

pub fn heading(status: &Status) -> [String; 2] {
    let (job, store) = (&status.job, if status.store_is_away { "; the store is away" } else { "" });
    let Some(cluster_status) = &status.cluster_status else {
        return [
            format!("job {job}: no leader answers"),
            format!("as node {} sees it{store}", status.node),
        ]
        .map(|it| one_line(&it));
    };
    let pace = cluster_status.step().zip(cluster_status.step_time());
    let pace = pace.map(|(step, time)| {
        let rate = 1.0 / time.as_secs_f64().max(1e-6);
        let digits = (2.0 - rate.log10().floor()).max(0.0) as usize;
        let left = cluster_status.time_left().map(|left| format!(", {} left", Span(left)));
        format!(", in step {step}, at {rate:.digits$} steps a second{}", left.unwrap_or_default())
    });
    let saved =
        status.checkpoint.map(|(step, age)| format!("; checkpoint {step} is {} old", Span(age)));
    let copied = cluster_status.newest_copy.map(|(step, age)| {
        format!("; the copy of step {step} on another node is {} old", Span(age))
    });
    let ClusterStatus { leader, epoch, start, activity, .. } = cluster_status;
    let restarts = match start.max_restarts {
        0 => format!("{} restarts spent", start.restarts),
        most => format!("{} of {most} restarts spent", start.restarts),
    };
    [
        format!(
            "job {job}: {}{}{}{}",
            activity.name(),
            pace.unwrap_or_default(),
            saved.unwrap_or_default(),
            copied.unwrap_or_default()
        ),
        format!(
            "{} of {} ranks, epoch {epoch}, {restarts}, led by node {leader}{store}",
            cluster_status.ranks(),
            start.seats
        ),
    ]
    .map(|line| one_line(&line))
}

pub fn node(
    NodeReport { node, state, seats, health_issue }: &NodeReport,
    cluster_status: &ClusterStatus,
) -> [String; 4] {
    let seats = ranges(&seats.iter().map(|seat| seat.0).collect::<Vec<_>>());
    let note = health_issue.as_deref().unwrap_or(if *node == cluster_status.leader {
        "leads"
    } else {
        ""
    });
    [
        one_line(node.as_str()),
        state.name().into(),
        or_dash(Some(seats).filter(|it| !it.is_empty())),
        one_line(note),
    ]
}

pub fn seat(seat: &SeatReport) -> [String; 9] {
    let note = match seat.still {
        Some(time) => format!("still for {}", Span(time)),
        None => if seat.is_straggler { "straggler" } else { "" }.into(),
    };
    [
        seat.seat.to_string(),
        or_dash(seat.rank),
        or_dash(seat.node.as_ref()),
        or_dash(seat.pid),
        seat.state.name().into(),
        or_dash(seat.pace.and_then(|pace| pace.at)),
        or_dash(seat.pace.map(|pace| Span(pace.step))),
        or_dash(seat.pace.map(|pace| Span(pace.computing))),
        note,
    ]
}

/// With the local time of day. None for an event that has no line.
pub fn event(told: &Told) -> Option<String> {
    let time = told.record().time.parse::<Timestamp>().ok()?.to_zoned_datetime(TimeZone::system());
    Some(format!("{}  {}", time.strftime("%H:%M:%S"), one_line(told.line.as_ref()?)))
}
