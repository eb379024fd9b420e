//! The report as one HTML page, with no script and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use reknit_base::console::plain;
use reknit_events::count;
use reknit_events::record::OutcomeName;
use reknit_protocol::{Phase, Span};

use super::story::{Incident, Recovery, Story};
use super::timeline::timeline;

/// The most rows in a table.
const MAX_ROWS: usize = 1000;
const MAX_TEXT: usize = 8192;

pub(super) fn span(seconds: f64) -> String {
    Span(Duration::try_from_secs_f64(seconds).unwrap_or_default()).to_string()
}

pub(super) fn text(text: &str) -> String {
    plain(&text[..text.floor_char_boundary(MAX_TEXT)])
}

pub fn page(story: &Story) -> String {
    let stalls =
        || story.recoveries.iter().filter_map(|it| Some(it.recovered.as_ref()?.stall_ms / 1000.0));
    let known = |figure: Option<String>| figure.unwrap_or_else(|| "unknown".into());
    let figures = [
        ("goodput", known(story.goodput().map(|it| format!("{:.1}%", it * 100.0))), "goodput"),
        ("length", span(story.length), "from start to end"),
        (
            "faults",
            story.faults.len().to_string(),
            if story.faults.len() == 1 { "fault" } else { "faults" },
        ),
        ("longest", known(story.longest_stall().map(span)), "longest stall"),
        ("lost", known(story.steps_lost().map(|it| it.to_string())), "committed steps done again"),
    ];
    let end = story.end.as_ref().map_or("The log does not hold its end.".into(), |end| {
        let outcome = match end.outcome {
            OutcomeName::Succeeded => "succeeded",
            OutcomeName::Failed => "failed",
            OutcomeName::BadInput => "bad input",
            OutcomeName::Stopped => "stopped",
        };
        let message = end.message.as_ref().map(|it| format!(" ({it})")).unwrap_or_default();
        format!("Outcome: {outcome}{message}.")
    });
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "reknit: job " (text(&story.job)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Job " (text(&story.job)) }
                p .note {
                    (count(story.seats.len() as u32, "seat")) ", from " (story.began.strftime("%Y-%m-%d %H:%M:%S UTC")) ". " (text(&end))
                    @if story.run.1 > 1 { " This is run " (story.run.0) " of " (story.run.1) " in the log." }
                    @if story.unreadable_lines > 0 { " " (count(story.unreadable_lines, "line")) " of the log cannot be read." }
                }
                div .figures { @for (id, figure, name) in figures { div { b id=(id) { (figure) } (name) } } }
                p .note { "Goodput is the part of all seats' time in which they trained. Steps that are done again after a restart count as training. It is unknown where the log does not say how many those are." }
                h2 { "Timeline" }
                (timeline(story))
                @if story.faults.is_empty() && story.warnings.is_empty() {
                    p { "There was no fault and no warning." }
                } @else {
                    h2 { "Recoveries" }
                    (recoveries(story, stalls().fold(0.0, f64::max)))
                    h2 { "Causes by node" }
                    (causes(story))
                    h2 { "Faults and warnings" }
                    (troubles(story))
                }
            }
        }
    };
    page.into_string() + "\n"
}

fn who(line: &Incident) -> String {
    let (node, what) = (&line.node, &line.cause.message);
    text(&line.seat.map_or_else(
        || format!("Node {node}: {what}"),
        |seat| format!("Seat {seat} ({node}) {what}"),
    ))
}

fn rest(all: usize) -> Markup {
    html! { @if all > MAX_ROWS { p .note { "These are the first " (MAX_ROWS) " of " (all) "." } } }
}

fn recoveries(story: &Story, longest: f64) -> Markup {
    let row = |Recovery { faults, decision, recovered, steps_redone }: &Recovery| {
        html! {
            @let first = &story.faults[faults.start];
            tr {
                td .number { (span(first.at)) }
                td .number { @if let Some(step) = first.step { (step) } }
                td { (who(first)) @if faults.len() > 1 { ", and " (faults.len() - 1) " more" } }
                td { @if let Some(decision) = decision { abbr title=(text(&decision.reason)) { (decision.action) } }
                    @if let Some(steps) = steps_redone { " from a snapshot (committed steps done again: " (steps) ")" } }
                td .number { (recovered.as_ref().map_or("–".into(), |it| span(it.stall_ms / 1000.0))) }
                td .phases {
                    @for (phase, time) in recovered.iter().flat_map(|it| &it.phases_ms) {
                        @let (phase, time) = (phase.name(), time / 1000.0);
                        i class=(phase) title=(format!("{phase}: {}", span(time))) style=(format!("width:{:.2}%", (time / longest.max(1e-6)).clamp(0.0, 1.0) * 96.0)) {}
                    }
                }
            }
        }
    };
    html! {
        table #recoveries {
            tr { th .number { "At" } th .number { "Step" } th { "Fault" } th { "Action" } th .number { "Stall" } th { "By phase" } }
            @for recovery in story.recoveries.iter().take(MAX_ROWS) { (row(recovery)) }
        }
        (rest(story.recoveries.len()))
        p .note { "A stall lasts from the fault until a step has committed. It has these phases:" }
        @for phase in Phase::ALL {
            p .legend .phase { span { i class=(phase.name()) {} b { (phase.name()) } ": " (meaning(phase)) } }
        }
    }
}

fn meaning(phase: Phase) -> &'static str {
    match phase {
        Phase::Detect => "until the leader knows that a worker or a node is lost",
        Phase::Halt => "until every survivor has said which step it committed last",
        Phase::Plan => "the leader decides, and stores the new plan",
        Phase::Switch => "the survivors leave the step and take up that plan",
        Phase::Start => "new workers run the script's set-up",
        Phase::Edge => "the workers come to a step boundary",
        Phase::Transfer => "a new worker gets the state from a survivor, or all from a snapshot",
        Phase::Step => "the first step afterwards, until it commits",
    }
}

fn causes(story: &Story) -> Markup {
    let mut nodes: BTreeMap<&str, BTreeMap<&str, u32>> = BTreeMap::new();
    for line in story.faults.iter().chain(&story.warnings) {
        *nodes.entry(line.node.as_str()).or_default().entry(&line.cause.name).or_default() += 1;
    }
    let causes: BTreeSet<&str> = nodes.values().flat_map(|counts| counts.keys().copied()).collect();
    let (causes, mut nodes) = (Vec::from_iter(causes.into_iter().take(32)), Vec::from_iter(nodes));
    nodes.sort_by_key(|(_, counts)| std::cmp::Reverse(counts.values().sum::<u32>()));
    html! {
        table #causes {
            tr { th { "Node" } @for cause in &causes { th .number { (text(cause)) } } th .number { "All" } }
            @for (node, counts) in nodes.iter().take(MAX_ROWS) {
                tr {
                    td { (text(node)) }
                    @for cause in &causes { td .number { @if let Some(count) = counts.get(cause) { (count) } } }
                    td .number { (counts.values().sum::<u32>()) }
                }
            }
        }
        (rest(nodes.len()))
    }
}

fn troubles(story: &Story) -> Markup {
    let mut lines: Vec<_> = story
        .faults
        .iter()
        .map(|it| ("fault", it))
        .chain(story.warnings.iter().map(|it| ("warning", it)))
        .collect();
    lines.sort_by(|a, b| a.1.at.total_cmp(&b.1.at));
    html! {
        @for (class, line) in lines.iter().take(MAX_ROWS) {
            details {
                summary { i class=(class) {} (span(line.at)) ": " (who(line)) }
                @if !line.cause.stack().is_empty() { pre { (text(&line.cause.stack().join("\n"))) } }
                @if line.output.is_empty() { p .note { "The log has none of its output." } } @else { pre { (text(&line.output)) } }
            }
        }
        (rest(lines.len()))
    }
}
