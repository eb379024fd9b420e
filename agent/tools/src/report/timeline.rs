//! The report's picture: a row for each seat, through the whole run.

use std::collections::BTreeSet;
use std::ops::Range;

use maud::{Markup, html};

use super::page::{span, text};
use super::story::{Incident, Pause, Story};

const MAX_ROWS: usize = 128;
/// The most shapes of each kind. The page has only so many pixels.
const MAX_SHAPES: usize = 2000;
const LEFT: f64 = 170.0;
const WIDTH: f64 = 830.0;
const ROW: usize = 20;
const TICKS: [f64; 16] =
    [0.1, 0.5, 1., 2., 5., 10., 30., 60., 120., 300., 900., 1800., 3600., 14400., 86400., 604_800.];

pub(super) fn timeline(story: &Story) -> Markup {
    let troubled =
        || story.faults.iter().chain(&story.warnings).filter_map(|line| Some(line.seat? as usize));
    let mut rows = BTreeSet::new();
    for seat in troubled().chain(0..story.seats.len()).filter(|&seat| seat < story.seats.len()) {
        rows.extend((rows.len() < MAX_ROWS).then_some(seat));
    }
    let rows = Vec::from_iter(rows);
    let x = |time: f64| {
        ((LEFT + time / story.length.max(1e-3) * WIDTH).min(LEFT + WIDTH) * 10.0).round() / 10.0
    };
    // A stall of milliseconds in a run of hours must still show.
    let bar = |class: &str, time: &Range<f64>, (row, count): (usize, usize), what: &str| {
        html! {
            rect class=(class) x=(x(time.start)) width=(format!("{:.1}", (x(time.end) - x(time.start)).max(1.5))) y=(row * ROW + 2) height=((count * ROW).saturating_sub(4)) {
                title { (what) " for " (span(time.end - time.start)) ", from " (span(time.start)) }
            }
        }
    };
    let mark = |class: &str, line: &Incident| {
        html! {
            @if let Some(row) = line.seat.and_then(|seat| rows.binary_search(&(seat as usize)).ok()) {
                circle class=(class) cx=(x(line.at)) cy=(row * ROW + ROW / 2) r="5" {
                    title { "At " (span(line.at)) ", it " (text(&line.cause.message)) }
                }
            }
        }
    };
    let tick =
        TICKS.into_iter().find(|tick| story.length / tick <= 10.0).unwrap_or(story.length / 10.0);
    let (bottom, ticks) = (
        rows.len() * ROW,
        (0..=10).map(|n| f64::from(n) * tick).filter(|time| *time <= story.length),
    );
    let absences = rows
        .iter()
        .enumerate()
        .flat_map(|(row, &seat)| story.seats[seat].absences.iter().map(move |it| (row, it)));
    html! {
        svg #timeline viewBox=(format!("0 0 {} {}", LEFT + WIDTH + 24.0, bottom + 22)) role="img" aria-label="What each seat did, over time" {
            @for (row, &seat) in rows.iter().enumerate() {
                @let node = story.seats[seat].node.as_ref().map_or(String::new(), |node| text(node.as_str()));
                text .seat x="0" y=(row * ROW + 14) { title { (node) } (seat) " · " (node.chars().take(18).collect::<String>()) }
                (bar("trains", &(0.0..story.length), (row, 1), "In the run"))
            }
            @for (time, pause) in story.pauses.iter().take(MAX_SHAPES) {
                @let (class, what) = match pause {
                    Pause::Start => ("starts", "Starting"),
                    Pause::Stall => ("stalls", "Stalled"),
                    Pause::Transfer => ("moves", "Moving state"),
                };
                (bar(class, time, (0, rows.len()), what))
            }
            @for (row, time) in absences.take(MAX_SHAPES) { (bar("empty", time, (row, 1), "Empty")) }
            @for line in story.warnings.iter().take(MAX_SHAPES) { (mark("warning", line)) }
            @for line in story.faults.iter().take(MAX_SHAPES) { (mark("fault", line)) }
            @for time in ticks { text .tick x=(x(time)) y=(bottom + 16) { @if time > 0.0 { (span(time)) } @else { "0" } } }
        }
        p .legend {
            @for (class, name) in [("trains", "training"), ("starts", "starting"), ("stalls", "stalled"), ("moves", "moving state"), ("empty", "empty"), ("fault", "fault"), ("warning", "warning")] {
                span { i class=(class) {} (name) }
            }
        }
        @if rows.len() < story.seats.len() {
            p .note { (rows.len()) " of " (story.seats.len()) " seats are shown, those with faults first." }
        }
        @if story.pauses.len().max(story.faults.len()) > MAX_SHAPES {
            p .note { "Only the first " (MAX_SHAPES) " stalls and faults are drawn." }
        }
    }
}
