//! The live workers that have a seat in view and no state yet.

use std::collections::BTreeMap;

use super::stopwatch::Stopwatch;
use crate::{Holder, Phase, Phases, Plan, Seat, Time, WorkerId};

#[derive(Debug)]
struct Joiner {
    holder: Holder,
    /// When it must have reached the loop; none once it has.
    deadline: Option<Time>,
    needs_record: bool,
    watch: Stopwatch,
}

impl Joiner {
    fn new(holder: Holder, deadline: Option<Time>, now: Time) -> Self {
        Self { holder, deadline, needs_record: false, watch: Stopwatch::start(now) }
    }
}

#[derive(Debug, Default)]
pub(super) struct Joiners(BTreeMap<Seat, Joiner>);

impl Joiners {
    /// For a worker that has yet to reach the loop.
    pub(super) fn expect(&mut self, holder: Holder, deadline: Time, now: Time) {
        self.0.insert(holder.seat, Joiner::new(holder, Some(deadline), now));
    }

    /// Keeps a healthy worker that the new plan leaves out, to be used again.
    pub(super) fn set_aside(&mut self, holder: Holder, now: Time) {
        self.0.entry(holder.seat).or_insert(Joiner::new(holder, None, now));
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has_seat(&self, seat: Seat) -> bool {
        self.0.contains_key(&seat)
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.0.values().map(|joiner| &joiner.holder)
    }

    /// Those that have reached the loop.
    pub(super) fn ready(&self) -> impl Iterator<Item = &Holder> {
        self.0.values().filter(|joiner| joiner.deadline.is_none()).map(|joiner| &joiner.holder)
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.0.values().filter_map(|joiner| joiner.deadline).min()
    }

    pub(super) fn first_late(&self, now: Time) -> Option<Holder> {
        let late = self.0.values().find(|joiner| joiner.deadline.is_some_and(|due| due <= now));
        late.map(|joiner| joiner.holder.clone())
    }

    /// Gives whether the seat has a joiner.
    pub(super) fn on_ready(&mut self, seat: Seat, now: Time) -> bool {
        let Some(joiner) = self.0.get_mut(&seat) else { return false };
        joiner.deadline = None;
        joiner.watch.mark(Phase::Start, now);
        true
    }

    pub(super) fn on_edge_reached(&mut self, plan: &Plan, now: Time) {
        let entering = self.0.iter_mut().filter(|(seat, _)| plan.is_joining(**seat));
        entering.for_each(|(_, joiner)| joiner.watch.mark(Phase::Edge, now));
    }

    /// Gives whether the seat has a joiner.
    pub(super) fn ask_for_record(&mut self, seat: Seat) -> bool {
        self.0.get_mut(&seat).map(|joiner| joiner.needs_record = true).is_some()
    }

    pub(super) fn without_record(&self) -> Vec<Holder> {
        self.0.values().filter(|it| it.needs_record).map(|it| it.holder.clone()).collect()
    }

    /// Gives the worker's seat, if it was waiting for a record of set-up.
    pub(super) fn give_record(&mut self, to: WorkerId) -> Option<Holder> {
        let joiner = self.0.values_mut().find(|it| it.holder.worker == to && it.needs_record)?;
        joiner.needs_record = false;
        Some(joiner.holder.clone())
    }

    /// The seat's joiner has its state. Gives where its time went.
    pub(super) fn confirm(&mut self, seat: Seat, now: Time) -> Option<Phases> {
        Some(self.0.remove(&seat)?.watch.stop(Phase::Transfer, now))
    }

    /// An earlier leader may have started the seat's next holder already, and that one stays.
    pub(super) fn remove(&mut self, holder: &Holder) {
        if self.0.get(&holder.seat).is_some_and(|it| it.holder.worker == holder.worker) {
            self.0.remove(&holder.seat);
        }
    }

    pub(super) fn take(&mut self, pick: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        self.0.extract_if(.., |_, it| pick(&it.holder)).map(|(_, it)| it.holder).collect()
    }
}
