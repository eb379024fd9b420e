//! One run of a job as its event log tells it. Times are in seconds from the run's first plan.

use std::ops::Range;
use std::path::Path;

use jiff::Timestamp;
use reknit_base::error::Error;
use reknit_events::record::{
    Begins, Culprit, DecisionFields, End, PlanFields, StageName, Stall, WarningFields,
};
use reknit_events::{CauseFields, Entry};
use reknit_protocol::{Epoch, MAX_SEATS, NodeId, Phase};

/// The most events of the kinds that a page is made of, and the most stretches of empty seats.
const MAX_EVENTS: usize = 200_000;
const MAX_ABSENCES: usize = 2_000_000;

/// A fault or a warning.
pub struct Incident {
    pub(super) at: f64,
    pub(super) node: NodeId,
    pub(super) seat: Option<u32>,
    pub(super) step: Option<u64>,
    pub(super) cause: CauseFields,
    pub(super) output: String,
    stage: StageName,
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
    pub(super) decision: Option<Box<DecisionFields>>,
    /// None if no step was seen to commit after it.
    pub(super) recovered: Option<Stall>,
    /// The committed steps that going back to a snapshot has undone. Only rank 0's log has it.
    pub(super) steps_redone: Option<u64>,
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
    pub(super) end: Option<Box<End>>,
    pub(super) seats: Vec<SeatStory>,
    /// In which nobody trains. They may overlap.
    pub(super) pauses: Vec<(Range<f64>, Pause)>,
    pub faults: Vec<Incident>,
    pub(super) warnings: Vec<Incident>,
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
        let unreadable_lines = reknit_events::read(path, |line| {
            let Ok(time) = line.time.parse::<Timestamp>() else { return Ok(()) };
            if let Entry::Plan(plan) = &line.entry {
                let before = last.replace((line.job.clone(), plan.epoch));
                if before.is_none_or(|(job, epoch)| {
                    job != line.job || plan.epoch < epoch || plan.epoch == Epoch(0)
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
            let at = time.duration_since(story.began).as_secs_f64().max(story.length);
            if runs > 0 && story.run.0 == runs { story.take(line.entry, at) } else { Ok(()) }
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
                    reknit_events::count(runs, "run")
                ));
            }
            _ => {}
        }
        (story.run.1, story.unreadable_lines) = (runs, unreadable_lines);
        story.close();
        Ok(story)
    }

    fn take(&mut self, entry: Entry, at: f64) -> Result<(), String> {
        self.length = if self.is_over { self.length } else { at };
        let before = |milliseconds: f64| (at - milliseconds.max(0.0) / 1000.0).max(0.0)..at;
        match entry {
            Entry::Plan(plan) => self.on_plan(&plan, at)?,
            Entry::WorkerStarted { .. } => {
                self.starting.iter_mut().for_each(|(_, last)| *last = at);
                return Ok(());
            }
            Entry::LoopOpened => {
                self.pauses.extend(self.starting.take().map(|(since, _)| (since..at, Pause::Start)))
            }
            Entry::Fault(fault) => {
                let (next, is_felt) = (self.faults.len(), fault.is_felt());
                match self.recoveries.last_mut().filter(|_| self.is_recovering) {
                    Some(recovery) => recovery.faults.end = next + 1,
                    None if is_felt => self.recoveries.push(Recovery {
                        faults: next..next + 1,
                        decision: None,
                        recovered: None,
                        steps_redone: None,
                    }),
                    None => {}
                }
                self.is_recovering |= is_felt;
                let Culprit { seat, node, cause, output, .. } = fault.culprit;
                let (seat, step, stage) = (Some(seat.0), fault.step, fault.stage);
                self.faults.push(Incident { at, node, seat, step, cause, output, stage });
            }
            Entry::Decision { decision, .. } if self.is_recovering => {
                // A script without steps tells of no recovery, so its next fault is another story.
                self.is_recovering =
                    self.faults.last().is_some_and(|fault| fault.stage != StageName::NoJob);
                if let Some(recovery) = self.recoveries.last_mut() {
                    recovery.decision = Some(decision);
                }
            }
            Entry::Recovered(stall) => {
                self.pauses.push((before(stall.stall_ms), Pause::Stall));
                let has_restarted = std::mem::take(&mut self.is_restarting);
                if let Some(recovery) =
                    self.recoveries.last_mut().filter(|_| std::mem::take(&mut self.is_recovering))
                {
                    let first = &self.faults[recovery.faults.start];
                    self.may_have_lost_more |=
                        has_restarted && first.step.is_none() && first.stage != StageName::SetUp;
                    let lost = first.step.map(|hit| hit.saturating_sub(stall.step));
                    self.steps_lost = self
                        .steps_lost
                        .saturating_add(lost.max(recovery.steps_redone).unwrap_or(0));
                    recovery.recovered = Some(stall);
                }
            }
            Entry::WentBack { steps_redone, .. } => {
                self.recoveries
                    .last_mut()
                    .into_iter()
                    .for_each(|it| it.steps_redone = Some(steps_redone));
            }
            Entry::Joined(mut join) => self.pauses.push((
                before(join.phases_ms.remove(&Phase::Transfer).unwrap_or_default()),
                Pause::Transfer,
            )),
            Entry::Grown(stall) => {
                self.pauses.push((before(stall.stall_ms), Pause::Transfer));
                self.waits_ms.push(stall.stall_ms);
            }
            Entry::Warning(warning) => {
                let WarningFields { node, seat, cause, .. } = *warning;
                let (seat, output, stage) =
                    (seat.map(|it| it.0), String::new(), StageName::Training);
                self.warnings.push(Incident { at, node, seat, step: None, cause, output, stage });
            }
            Entry::LoopClosed => (self.is_over, self.is_recovering) = (true, false),
            Entry::Ended(end) => (self.is_over, self.end) = (true, Some(end)),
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

    fn on_plan(&mut self, plan: &PlanFields, now: f64) -> Result<(), String> {
        let last = plan.members.iter().map(|holder| u64::from(holder.seat.0) + 1).max();
        let seats = last.unwrap_or_default().max(plan.seats.into());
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
                    seat.absences.extend(seat.absent_since.take().map(|since| since..now));
                }
                None if seat.absent_since.is_none() => {
                    (seat.absent_since, self.weight.1) = (Some(now), self.weight.1 + 1)
                }
                None => {}
            }
        }
        self.is_restarting |= plan.begins == Begins::Afresh && !self.sizes.is_empty();
        self.sizes.push((now, plan.members.len()));
        self.pauses.extend(self.holding.take().map(|since| (since..now, Pause::Stall)));
        self.holding = plan.hold.then_some(now);
        if plan.begins == Begins::Afresh {
            self.end_start();
            self.starting = Some((now, now));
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
