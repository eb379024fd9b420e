//! Time-outs follow what a false alarm costs: they are long where the survivors could not go on.

use std::collections::{BTreeMap, BTreeSet};

use super::{Leader, State};
use crate::snapshots::Level;
use crate::{Action, Cause, Epoch, HangVerdict, Holder, Loss, NodeId, Policy, Time};

/// All that decides which nodes are indispensable, but for the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footing(Epoch, [bool; 5], Option<Level>);

impl<P: Policy> Leader<P> {
    /// None while no workers run.
    pub fn footing(&self) -> Option<Footing> {
        let attempt = &self.attempt;
        let facts = [
            self.has_job,
            attempt.loop_state.has_opened(),
            attempt.members.is_changing(),
            attempt.loop_state.is_released(),
            attempt.script.allows_new_members(),
        ];
        let is_idle = matches!(self.state, State::Rendezvous(_) | State::Gathering(_));
        (!is_idle).then_some(Footing(self.plan.epoch, facts, attempt.script.snapshots()))
    }

    /// The nodes whose loss would restart or end the job.
    pub fn indispensable_nodes(&self) -> BTreeSet<NodeId> {
        let Some(any) = self.plan.holders().last().filter(|_| self.footing().is_some()) else {
            return BTreeSet::new();
        };
        let copies = self.copies_without(|_| false);
        if self.would_give_up(any, Cause::NodeLost(Loss::Silent), &copies) {
            return self.plan.holders().map(|holder| holder.node.clone()).collect();
        } else if self.attempt.script.snapshots() == Some(Level::Copied) {
            return self.holders_of_last_copies();
        }
        // For each position, the one node that has all of its copies.
        let (mut only, axis) = (BTreeMap::new(), self.plan.start.mesh.replica_axis());
        for Holder { seat, node, .. } in &copies {
            only.entry(axis.group_number(*seat)).or_insert(Some(node)).take_if(|it| *it != node);
        }
        only.into_values().flatten().cloned().collect()
    }

    /// Turns a hang verdict into a warning for as long as the worker may only be pausing.
    pub(super) fn weigh(&self, holder: &Holder, mut hang_verdict: HangVerdict) -> HangVerdict {
        if hang_verdict.is_fatal
            && hang_verdict.can_wait
            && hang_verdict.hang.after < self.config.timeouts.pause
        {
            let copies = self.copies_without(|other| other.worker == holder.worker);
            let cause = Cause::Hung(Box::new(hang_verdict.hang.clone()));
            hang_verdict.is_fatal = !self.attempt.members.contains(holder.worker)
                || !self.would_give_up(holder, cause, &copies);
        }
        hang_verdict
    }

    /// Whether a halt that began at `since` should wait on for those that have not answered.
    pub(super) fn is_worth_waiting_for(&self, silent: &[Holder], since: Time) -> bool {
        let are_silent: BTreeSet<_> = silent.iter().map(|holder| holder.worker).collect();
        let survivors = self.copies_without(|_| false);
        let others = self.copies_without(|holder| are_silent.contains(&holder.worker));
        self.now < since + self.config.timeouts.pause
            && self.attempt.loop_state.has_opened()
            && self.has_all_state(&survivors)
            && !self.has_all_state(&others)
            && self.attempt.script.snapshots() <= Some(Level::Off)
    }

    fn copies_without(&self, is_gone: impl Fn(&Holder) -> bool) -> Vec<Holder> {
        let has_state = |it: &&Holder| {
            !is_gone(it)
                && !self.has_failed(it.worker)
                && !self.attempt.members.is_entering(it.seat)
        };
        self.plan.holders().filter(has_state).cloned().collect()
    }

    fn would_give_up(&self, holder: &Holder, cause: Cause, copies: &[Holder]) -> bool {
        let faults = [self.fault_of(holder.clone(), cause)];
        let situation = self.situation(&self.plan, &faults, copies, self.stage(None));
        matches!(self.policy.foresee(&situation, true).action, Action::Restart | Action::Stop)
    }
}
