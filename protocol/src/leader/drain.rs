//! Lets a node leave a job that goes on: at a step's edge where it can, and else by a restart.

use super::roster::Status;
use super::{Leader, Sequel, State};
use crate::{Holder, Loss, NodeChange, NodeId, Obstacle, Order, Outcome, Policy, Signal};

impl<P: Policy> Leader<P> {
    pub(super) fn on_drain(&mut self, id: &NodeId, signal: Signal) {
        if !signal.asks_to_leave() {
            self.end(Outcome::Stopped(signal));
        } else if !self.roster.is_leaving(id) {
            self.roster.set_status(id, Status::Draining(signal));
            if self.config.job_config.max_nodes > 1 {
                self.emit_node(id, NodeChange::Draining);
            }
        }
    }

    pub(super) fn on_runner_ended(&mut self, id: &NodeId, outcome: Outcome) {
        let its: Vec<_> =
            self.attempt.members.needed().filter(|h| h.node == *id).cloned().collect();
        if self.config.job_config.max_nodes == 1 {
            // Its workers may still be saving, so only the runner can say what is lost.
            return self.record_end(outcome);
        } else if !self.roster.is_leaving(id) && !its.is_empty() {
            self.end(outcome.clone());
            if matches!(self.state, State::Ended) {
                return;
            }
        }
        if self.can_save() {
            its.into_iter().for_each(|holder| self.attempt.last_save.add_saver(holder));
        }
        let signal = if let Outcome::Stopped(signal) = outcome { signal } else { Signal::TERM };
        self.roster.set_status(id, Status::Left(signal));
        self.lose_workers(id, &Loss::Drained);
    }

    pub(super) fn drain(&mut self) {
        if !matches!(self.state, State::Running | State::Rendezvous(_)) {
            return;
        }
        let draining = self.roster.draining().into_iter();
        let (needed, idle): (Vec<_>, Vec<_>) =
            draining.partition(|(id, _)| self.is_running() && self.attempt.members.need(id));
        for (id, signal) in idle {
            self.dismiss(&id, signal);
            self.lose_workers(&id, &Loss::Drained);
        }
        let Some(&(_, signal)) = needed.first() else { return };
        let stays = |h: &&Holder| {
            !self.roster.is_leaving(&h.node) && !self.attempt.members.has_finished(h.worker)
        };
        let staying: Vec<Holder> = self.plan.holders().filter(stays).cloned().collect();
        if staying.is_empty() {
            return self.end(Outcome::Stopped(signal));
        }
        // Once the loop is closing, the workers get the time that is left to finish.
        if self.attempt.members.is_changing() || self.attempt.loop_state.is_ending() {
            return;
        }
        match self
            .policy
            .shrink(&self.plan, &staying)
            .filter(|_| self.attempt.loop_state.has_opened())
        {
            Some(plan) => self.store(plan),
            None if self.can_save() => self.halt_to_part(signal),
            None => needed.iter().for_each(|(id, signal)| self.dismiss(id, *signal)),
        }
    }

    /// What follows a halt that a drain began: the workers of nodes that stay start again.
    pub(super) fn after_parting(&mut self, signal: Signal) -> Sequel {
        let leaves =
            |h: &Holder| self.roster.get(&h.node).is_none() || self.roster.is_leaving(&h.node);
        if self.attempt.members.needed().all(leaves) {
            return Sequel::End(Outcome::Stopped(signal));
        }
        let decision = self.policy.decide_stuck(&self.plan, Obstacle::NodesChanged);
        self.announce(decision)
    }

    fn dismiss(&mut self, id: &NodeId, signal: Signal) {
        self.roster.set_status(id, Status::Left(signal));
        self.order(id, Order::End(Outcome::Stopped(signal)));
    }

    /// The members have gone on without the plan's leavers. Those on nodes that stay are used again.
    pub(super) fn let_leavers_go(&mut self) {
        for holder in self.attempt.members.take_leavers(|_| true) {
            let is_live = self.live(holder.worker).is_some();
            self.attempt.members.forget(holder.worker);
            self.excuse(holder.worker);
            self.changed = true;
            if is_live && self.roster.node_of(holder.seat).is_some() {
                self.order(&holder.node, Order::SetAside(holder.worker));
                self.await_joiner(holder);
            } else if is_live && self.roster.withdrawing().contains(&holder.node) {
                self.order(&holder.node, Order::Kill(holder.worker));
            }
        }
    }
}
