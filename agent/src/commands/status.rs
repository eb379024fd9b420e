//! `reknit status` and `reknit events`: the job now, and what has happened to it.

use clap::{ArgMatches, Command};
use reknit_base::console::one_line;
use reknit_base::error::Error;
use reknit_config::{job_flag, json_flag, switch};
use reknit_events::Entry;
use reknit_node::operator::Operator;
use reknit_node::status_cache::Told;
use reknit_protocol::{SeatReport, SeatState};
use reknit_tools::view::{self, rows};

/// A larger job shows only the seats that stand out.
const MAX_SEATS: usize = 64;
const LINES: usize = 5;

pub fn commands() -> [Command; 2] {
    [
        Command::new("status")
            .about("Show the job's seats, nodes and latest events, from any of its nodes")
            .args([job_flag(), json_flag(), switch("all", "List every seat of a large job")])
            .after_help("Example:\n  reknit status --json | jq .step"),
        Command::new("events")
            .about("Show the job's recent events")
            .args([
                job_flag(),
                json_flag(),
                switch("follow", "Go on until the job ends").short('f'),
            ])
            .after_help(
                "Example:\n  reknit events --follow --json | jq 'select(.event == \"fault\")'",
            ),
    ]
}

pub(super) async fn operator(flags: &ArgMatches) -> Result<Operator, Error> {
    Operator::find(flags.get_one::<String>("job").map(String::as_str)).await
}

pub fn status(flags: &ArgMatches) -> Result<u8, Error> {
    let status = super::block_on(async { operator(flags).await?.status().await })?;
    let code = u8::from(status.cluster_status.is_none());
    if flags.get_flag("json") {
        super::print(&format!("{}\n", status.to_json()));
        return Ok(code);
    }
    let mut parts = vec![rows::heading(&status).join("\n")];
    if let Some(cluster_status) = &status.cluster_status {
        let forecast = cluster_status.forecast.iter().map(reknit_events::forecast_line);
        parts[0].extend(forecast.map(|line| format!("\n{}", one_line(&line))));
        let shows_all = flags.get_flag("all") || cluster_status.seats.len() <= MAX_SEATS;
        let is_shown =
            |it: &&SeatReport| shows_all || it.state != SeatState::Member || it.is_straggler;
        parts.push(view::table(
            rows::NODE,
            cluster_status.nodes.iter().map(|node| rows::node(node, cluster_status)),
        ));
        parts.push(view::table(
            rows::SEAT,
            cluster_status.seats.iter().filter(is_shown).map(rows::seat),
        ));
    }
    let latest = status.recent[status.recent.len().saturating_sub(LINES)..].iter();
    let latest = latest.filter(|told| !matches!(told.entry(), Entry::Forecast(_)));
    parts.push(latest.filter_map(rows::event).collect::<Vec<_>>().join("\n"));
    parts.retain(|part| !part.is_empty());
    super::print(&(parts.join("\n\n") + "\n"));
    Ok(code)
}

pub fn events(flags: &ArgMatches) -> Result<u8, Error> {
    // False once the reader has gone.
    let show = |told: &Told| {
        let line = if flags.get_flag("json") { Some(told.json.clone()) } else { rows::event(told) };
        line.is_none_or(|line| super::try_print(&(line + "\n")))
    };
    let is_the_end = |told: &Told| matches!(told.entry(), Entry::Ended(_));
    super::block_on(async {
        let operator = operator(flags).await?;
        let (recent, mut feed) = operator.follow(None).await?;
        if !recent.iter().all(show) || !flags.get_flag("follow") || recent.iter().any(is_the_end) {
            return Ok(0);
        }
        while let Some(told) = feed.next().await {
            if !show(&told) || is_the_end(&told) {
                return Ok(0);
            }
        }
        Err(Error::Failed(format!(
            "this node has left job {}, or its agent has gone",
            one_line(operator.job())
        )))
    })
}
