//! One run of a job as its event log tells it. Times are in seconds from the run's first plan.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use jiff::Timestamp;
use reknit_protocol::{Holder, MAX_SEATS, NodeId};
use serde::Deserialize;

use crate::error::Error;
use crate::events;

/// The most events of the kinds that a page is made of, and the most stretches of empty seats.
const MAX_EVENTS: usize = 200_000;
const MAX_ABSENCES: usize = 2_000_000;

/// The fields of any kind of event that the page needs.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Line {
    time: String,
    job: String,
    event: String,
    #[serde(skip)]
    pub(super) at: f64,
    pub(super) node: Option<NodeId>,
    pub(super) seat: Option<u32>,
    rank: Option<u32>,
    pub(super) step: Option<u64>,
    pub(super) cause: String,
    pub(super) message: Option<String>,
    pub(super) output: String,
    pub(super) stack: Vec<String>,
    stage: String,
    pub(super) action: String,
    pub(super) reason: String,
    pub(super) stall_ms: f64,
    pub(super) phases_ms: BTreeMap<String, f64>,
    pub(super) outcome: String,
    epoch: u64,
    begins: String,
    hold: bool,
    /// A number in a plan, and a list elsewhere.
    seats: serde_json::Value,
    members: Vec<Holder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    Start,
    Stall,
    Transfer,
}

pub(super) struct Recovery {
    /// Places in `faults`.
    pub(super) faults: Range<usize>,
    pub(super) decision: Option<Line>,
    /// None if no step was seen to commit after it.
    pub(super) recovered: Option<Line>,
}

#[derive(Default)]
pub(super) struct SeatStory {
    pub(super) node: Option<NodeId>,
    pub(super) absences: Vec<Range<f64>>,
    absent_since: Option<f64>,
}

#[derive(Default)]
pub struct Story {
    pub(super) job: String,
    /// Its number, and how many the log has.
    pub run: (u32, u32),
    pub(super) began: Timestamp,
    pub(super) length: f64,
    pub(super) end: Option<Line>,
    pub(super) seats: Vec<SeatStory>,
    /// In which nobody trains. They may overlap.
    pub(super) pauses: Vec<(Range<f64>, Pause)>,
    pub faults: Vec<Line>,
    pub(super) warnings: Vec<Line>,
    pub(super) recoveries: Vec<Recovery>,
    steps_lost: u64,
    /// All workers have started again, and nothing says how much of the work they did again.
    may_have_lost_more: bool,
    /// The same may yet be told.
    is_restarting: bool,
    /// The waits for joiners in a job that was training, in milliseconds.
    waits_ms: Vec<f64>,
    pub(super) unreadable_lines: u32,
    /// From when the job had how many ranks.
    sizes: Vec<(f64, usize)>,
    /// Since when all workers have been starting, and when the last of them was seen to begin.
    starting: Option<(f64, f64)>,
    holding: Option<f64>,
    is_recovering: bool,
    is_over: bool,
    weight: (usize, usize),
}

impl Story {
    pub fn read(path: &Path, wanted: Option<u32>) -> Result<Self, Error> {
        let (mut story, mut runs, mut last) = (Self::default(), 0, None);
        let unreadable_lines = events::read(path, |mut line: Line| {
            let Ok(time) = line.time.parse::<Timestamp>() else { return Ok(()) };
            if line.event == "plan" {
                let before = last.replace((line.job.clone(), line.epoch));
                if before.is_none_or(|(job, epoch)| {
                    job != line.job || line.epoch < epoch || line.epoch == 0
                }) {
                    runs += 1;
                    if wanted.is_none_or(|wanted| wanted == runs) {
                        story = Self {
                            job: line.job.clone(),
                            run: (runs, 0),
                            began: time,
                            ..Self::default()
                        };
                    }
                }
            }
            // A clock that is set back must not make time run backwards.
            line.at = time.duration_since(story.began).as_secs_f64().max(story.length);
            if runs > 0 && story.run.0 == runs { story.take(line) } else { Ok(()) }
        })?;
        let refuse =
            |problem: String| Err(Error::WrongCall(format!("{}: {problem}", path.display())));
        match (story.run.0, runs) {
            (_, 0) => return refuse(
                "it has no plan, so no job has started; give the log of a node that has trained"
                    .into(),
            ),
            (0, _) => {
                return refuse(format!(
                    "it has {}; give --run a number up to that",
                    events::count(runs, "run")
                ));
            }
            _ => {}
        }
        (story.run.1, story.unreadable_lines) = (runs, unreadable_lines);
        story.close();
        Ok(story)
    }

    fn take(&mut self, mut line: Line) -> Result<(), String> {
        let at = line.at;
        self.length = if self.is_over { self.length } else { at };
        let before = |milliseconds: f64| (at - milliseconds.max(0.0) / 1000.0).max(0.0)..at;
        match line.event.as_str() {
            "plan" => self.on_plan(&line)?,
            "worker_started" => {
                self.starting.iter_mut().for_each(|(_, last)| *last = at);
                return Ok(());
            }
            "loop_opened" => {
                self.pauses.extend(self.starting.take().map(|(since, _)| (since..at, Pause::Start)))
            }
            "fault" => {
                let next = self.faults.len();
                // The loss of a joiner holds nobody up.
                let is_felt = line.rank.is_some() || line.stage != "training";
                match self.recoveries.last_mut().filter(|_| self.is_recovering) {
                    Some(recovery) => recovery.faults.end = next + 1,
                    None if is_felt => self.recoveries.push(Recovery {
                        faults: next..next + 1,
                        decision: None,
                        recovered: None,
                    }),
                    None => {}
                }
                self.is_recovering |= is_felt;
                self.faults.push(line);
            }
            "decision" if self.is_recovering => {
                // A script without steps tells of no recovery, so its next fault is another story.
                self.is_recovering =
                    self.faults.last().is_some_and(|fault| fault.stage != "no_job");
                self.recoveries
                    .last_mut()
                    .into_iter()
                    .for_each(|it| it.decision = Some(line.clone()));
            }
            "recovered" => {
                self.pauses.push((before(line.stall_ms), Pause::Stall));
                let has_restarted = std::mem::take(&mut self.is_restarting);
                if let Some(recovery) =
                    self.recoveries.last_mut().filter(|_| std::mem::take(&mut self.is_recovering))
                {
                    let first = &self.faults[recovery.faults.start];
                    let steps = first.step.zip(line.step);
                    self.may_have_lost_more |=
                        has_restarted && steps.is_none() && first.stage != "set_up";
                    self.steps_lost = self.steps_lost.saturating_add(
                        steps.map_or(0, |(hit, redone)| hit.saturating_sub(redone)),
                    );
                    recovery.recovered = Some(line);
                }
            }
            "joined" => self.pauses.push((
                before(line.phases_ms.remove("transfer").unwrap_or_default()),
                Pause::Transfer,
            )),
            "grown" => {
                self.pauses.push((before(line.stall_ms), Pause::Transfer));
                self.waits_ms.push(line.stall_ms);
            }
            "warning" => self.warnings.push(line),
            "loop_closed" => (self.is_over, self.is_recovering) = (true, false),
            "ended" => (self.is_over, self.end) = (true, Some(line)),
            _ => return Ok(()),
        }
        self.weight.0 += 1;
        if self.weight.0 > MAX_EVENTS || self.weight.1 > MAX_ABSENCES {
            return Err(format!(
                "a page holds {MAX_EVENTS} events and {MAX_ABSENCES} empty seats at most; give a part of the log"
            ));
        }
        Ok(())
    }

    fn on_plan(&mut self, plan: &Line) -> Result<(), String> {
        let last = plan.members.iter().map(|holder| u64::from(holder.seat.0) + 1).max();
        let seats = plan.seats.as_u64().max(last).unwrap_or_default();
        if seats > MAX_SEATS.into() {
            return Err(format!("a job has {MAX_SEATS} seats at most, so a plan in it is damaged"));
        }
        let absent_since = (!self.sizes.is_empty()).then_some(0.0);
        self.seats.resize_with(self.seats.len().max(seats as usize), || SeatStory {
            absent_since,
            ..SeatStory::default()
        });
        let mut members = plan.members.iter().peekable();
        for (at, seat) in self.seats.iter_mut().enumerate() {
            match members.next_if(|holder| holder.seat.0 as usize == at) {
                Some(holder) => {
                    seat.node = Some(holder.node.clone());
                    seat.absences.extend(seat.absent_since.take().map(|since| since..plan.at));
                }
                None if seat.absent_since.is_none() => {
                    (seat.absent_since, self.weight.1) = (Some(plan.at), self.weight.1 + 1)
                }
                None => {}
            }
        }
        self.is_restarting |= plan.begins == "afresh" && !self.sizes.is_empty();
        self.sizes.push((plan.at, plan.members.len()));
        self.pauses.extend(self.holding.take().map(|since| (since..plan.at, Pause::Stall)));
        self.holding = plan.hold.then_some(plan.at);
        if plan.begins == "afresh" {
            self.end_start();
            self.starting = Some((plan.at, plan.at));
        }
        Ok(())
    }

    /// Without a loop, a start lasts until the processes exist.
    fn end_start(&mut self) {
        self.pauses.extend(self.starting.take().map(|(since, last)| (since..last, Pause::Start)));
    }

    fn close(&mut self) {
        let end = self.length;
        self.end_start();
        let unanswered = self
            .recoveries
            .last()
            .filter(|_| self.is_recovering)
            .map(|it| self.faults[it.faults.start].at);
        self.pauses.extend(
            self.holding.into_iter().chain(unanswered).map(|since| (since..end, Pause::Stall)),
        );
        self.pauses.iter_mut().for_each(|(span, _)| *span = span.start.min(end)..span.end.min(end));
        self.seats
            .iter_mut()
            .for_each(|seat| seat.absences.extend(seat.absent_since.map(|since| since..end)));
    }

    /// None unless the log tells where each restart took the job back to.
    pub(super) fn steps_lost(&self) -> Option<u64> {
        (!self.may_have_lost_more && !self.is_restarting).then_some(self.steps_lost)
    }

    /// In seconds. None if a recovery's length is not known.
    pub(super) fn longest_stall(&self) -> Option<f64> {
        let mut stalls = self.recoveries.iter().map(|it| Some(it.recovered.as_ref()?.stall_ms));
        let waits = self.waits_ms.iter().copied().fold(0.0, f64::max);
        stalls.try_fold(waits, |longest, stall| Some(longest.max(stall?))).map(|ms| ms / 1000.0)
    }

    /// The part of all seats' time in which they trained. None where some of that was in vain, and
    /// the log does not say how much.
    pub fn goodput(&self) -> Option<f64> {
        self.steps_lost()?;
        let pauses =
            self.pauses.iter().flat_map(|(span, _)| [(span.start, 1, None), (span.end, -1, None)]);
        let sizes = self.sizes.iter().map(|&(at, ranks)| (at.min(self.length), 0, Some(ranks)));
        let mut changes: Vec<(f64, i32, Option<usize>)> =
            pauses.chain(sizes).chain([(self.length, 0, None)]).collect();
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut trained, mut since, mut paused, mut ranks) = (0.0, 0.0, 0, 0);
        for (at, change, size) in changes {
            trained += if paused == 0 { (at - since) * ranks as f64 } else { 0.0 };
            (since, paused, ranks) = (at, paused + change, size.unwrap_or(ranks));
        }
        let all = self.length * self.seats.len() as f64;
        Some(if all > 0.0 { trained / all } else { 0.0 })
    }
}
