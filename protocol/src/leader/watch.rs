//! The leader's watch over live workers: it gathers sightings and paces, and has them judged.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Leader, State};
use crate::{
    Ailment, Cause, Finding, HangKind, Holder, Need, Order, Outcome, Pace, Planner, Seat, Seen,
    Sighting, Source, Time, WorkerId,
};

/// A runner repeats each sighting more often than this, for as long as it holds.
const FRESH: Duration = Duration::from_millis(2500);
/// How long sightings are gathered before they are judged together.
const GATHER: Duration = Duration::from_millis(40);
/// The same for each thousand of them, since a judgment walks them all.
const GATHER_PER_THOUSAND: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct Watch {
    sightings: BTreeMap<WorkerId, (Time, Holder, Sighting)>,
    /// The newest of each seat's present or last holder.
    paces: BTreeMap<Seat, (WorkerId, Pace)>,
    pub(super) due: Option<Time>,
    /// The call, by key and number, for which the nodes were last tested.
    unexplained: Option<(u64, u64)>,
}

impl Watch {
    /// Zero until a worker has told of its pace.
    pub(super) fn usual_step(&self) -> Duration {
        self.paces.values().map(|(_, pace)| pace.step).min().unwrap_or_default()
    }

    /// A worker's pace, and for how long it has stood still.
    pub(super) fn of(&self, holder: &Holder, now: Time) -> (Option<Pace>, Option<Duration>) {
        let pace = self.paces.get(&holder.seat).filter(|(worker, _)| *worker == holder.worker);
        let seen = self.sightings.get(&holder.worker).filter(|(at, ..)| now < *at + FRESH);
        (
            pace.map(|(_, pace)| *pace),
            seen.map(|(.., it)| it.still.max(it.stopped.unwrap_or_default())),
        )
    }
}

impl<P: Planner> Leader<P> {
    pub(super) fn on_sighted(&mut self, holder: Holder, sighting: Option<Sighting>, now: Time) {
        let watch = &mut self.attempt.watch;
        let Some(sighting) = sighting else { return drop(watch.sightings.remove(&holder.worker)) };
        watch.sightings.insert(holder.worker, (now, holder, sighting));
        let thousands = (watch.sightings.len() / 1000) as u32;
        watch.due.get_or_insert(now + GATHER + GATHER_PER_THOUSAND * thousands);
    }

    pub(super) fn on_pace(&mut self, holder: Holder, pace: Pace, now: Time) {
        self.attempt.watch.paces.insert(holder.seat, (holder.worker, pace));
        // A node that is lost takes all newer knowledge with it.
        if let Some((progress, at)) = self.progress.as_mut().zip(pace.at) {
            progress.committed = progress.committed.max(at);
        }
        if let Some(slow) = self.planner.pace(&self.plan, &holder, pace, now) {
            self.on_symptom(holder.node, Some(holder.worker), slow);
        }
    }

    pub(super) fn judge_sightings(&mut self, now: Time) {
        if self.attempt.watch.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        let mut sightings = std::mem::take(&mut self.attempt.watch.sightings);
        sightings.retain(|&worker, (at, ..)| now < *at + FRESH && self.live(worker).is_some());
        let seen = sightings.values().map(|(_, holder, sighting)| Seen {
            holder,
            sighting,
            is_member: self.named.contains_key(&holder.worker),
        });
        let seen: Vec<Seen<'_>> = seen.collect();
        let findings = self.planner.blame(&seen, self.named.len(), now);
        self.attempt.watch.sightings = sightings;
        for finding in findings {
            self.on_finding(finding, now);
        }
    }

    fn on_finding(&mut self, finding: Finding, now: Time) {
        match finding {
            // During a halt nobody moves, and only a worker that cannot answer it matters.
            Finding::Charge(charge)
                if self.is_running() || charge.hang.kind == HangKind::Frozen =>
            {
                if let Some(holder) = self.live(charge.worker).cloned() {
                    let charge = self.weigh(&holder, charge);
                    self.order(&holder.node, Order::Examine(Box::new(charge)));
                }
            }
            _ if !matches!(self.state, State::Running) => {}
            Finding::Disagreement(message) => self.end(Outcome::BadInput(message)),
            Finding::Unexplained(call) => {
                let id = (call.key, call.number);
                if self.attempt.watch.unexplained.replace(id) != Some(id) {
                    let text = format!("every rank has called {call}, and it does not end");
                    let ailment = Ailment::new(Source::Check, Need::Look, &text);
                    self.warn(self.office.node.clone(), None, Cause::Unhealthy(ailment), None);
                    self.test_nodes(now);
                }
            }
            Finding::Charge(_) => {}
        }
    }
}
