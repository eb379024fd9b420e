//! The workers that the newest plan names, and how far they are with a planned change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Epoch, Holder, NodeId, Plan, Rank, Seat, WorkerId};

#[derive(Debug, Default)]
pub(super) struct Members {
    plan: Arc<Plan>,
    /// The plan's holders, and its leavers while they train, with their places in that order.
    places: BTreeMap<WorkerId, usize>,
    /// The plan is a planned change that the members have yet to enter.
    is_changing: bool,
    /// The plan's leavers, while they still train.
    leavers: Vec<Holder>,
    /// Workers that have ended without a fault, or after the loop.
    finished: BTreeSet<WorkerId>,
}

impl Members {
    pub(super) fn adopt(&mut self, plan: Arc<Plan>, is_changing: bool) {
        self.leavers = if is_changing { plan.leavers.clone() } else { Vec::new() };
        (self.plan, self.is_changing) = (plan, is_changing);
        self.places = self.needed().enumerate().map(|(at, holder)| (holder.worker, at)).collect();
    }

    pub(super) fn count(&self) -> usize {
        self.places.len()
    }

    pub(super) fn contains(&self, worker: WorkerId) -> bool {
        self.places.contains_key(&worker)
    }

    pub(super) fn get(&self, worker: WorkerId) -> Option<&Holder> {
        let Plan { members, keepers, leavers, .. } = &*self.plan;
        members.iter().chain(keepers).chain(leavers).nth(*self.places.get(&worker)?)
    }

    /// The workers that the job cannot end without.
    pub(super) fn needed(&self) -> impl Iterator<Item = &Holder> {
        self.plan.holders().chain(&self.leavers)
    }

    pub(super) fn need(&self, node: &NodeId) -> bool {
        self.needed().any(|holder| holder.node == *node)
    }

    pub(super) fn is_changing(&self) -> bool {
        self.is_changing
    }

    /// Whether the plan gives this seat to a joiner that has yet to confirm.
    pub(super) fn is_entering(&self, seat: Seat) -> bool {
        self.is_changing && self.plan.is_joining(seat)
    }

    /// The rank that a member's script sees, which is its old one until a planned change is entered.
    pub(super) fn rank_of(&self, holder: &Holder) -> Option<Rank> {
        let (plan, seat) = (&self.plan, holder.seat);
        let trains = self.contains(holder.worker) && !self.is_entering(seat);
        let mut rank =
            plan.members.binary_search_by_key(&seat, |h| h.seat).ok().filter(|_| trains)?;
        if self.is_changing {
            rank += plan.leavers.iter().filter(|it| it.seat < seat).count();
            rank =
                rank.saturating_sub(plan.transfers().iter().filter(|it| it.joiner < seat).count());
        }
        Some(Rank(rank as u32))
    }

    /// Whether any of them may be training in `epoch`.
    pub(super) fn use_epoch(&self, epoch: Epoch) -> bool {
        epoch == self.plan.epoch || self.is_changing && epoch == self.plan.oldest_epoch_in_use()
    }

    /// The planned change has happened. Gives whether that is news.
    pub(super) fn enter(&mut self) -> bool {
        std::mem::take(&mut self.is_changing)
    }

    pub(super) fn leavers(&self) -> &[Holder] {
        &self.leavers
    }

    /// Takes out the leavers that `pick` holds for. They stay known until they are forgotten.
    pub(super) fn take_leavers(&mut self, pick: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        self.leavers.extract_if(.., |leaver| pick(leaver)).collect()
    }

    pub(super) fn forget(&mut self, worker: WorkerId) {
        self.places.remove(&worker);
    }

    pub(super) fn finish(&mut self, worker: WorkerId) {
        self.finished.insert(worker);
    }

    pub(super) fn has_finished(&self, worker: WorkerId) -> bool {
        self.finished.contains(&worker)
    }

    pub(super) fn have_any_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    pub(super) fn have_all_finished(&self) -> bool {
        // All may be lost, and their snapshots wait for joiners.
        self.finished.len() >= self.count().max(1)
            && self.needed().all(|it| self.has_finished(it.worker))
    }
}
