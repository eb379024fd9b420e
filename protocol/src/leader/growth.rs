//! The leader's care of joiners: start them, plan their entry, and replace those that fail.

use std::time::Duration;

use super::{Attempt, Leader};
use crate::snapshots::Level;
use crate::{
    Action, Cause, Decision, Event, Fault, Holder, Order, Phase, Place, Policy, Seat, WorkerId,
};

impl<P: Policy> Leader<P> {
    pub(super) fn start_joiner(&mut self, seat: Seat) {
        let Attempt { joiners, vacancies, .. } = &self.attempt;
        let is_due = !joiners.has_seat(seat)
            && !vacancies.is_resting(seat)
            && !vacancies.is_given_up(seat)
            && !self.policy.parked().contains(&seat);
        let node = self.roster.node_of(seat).filter(|_| is_due);
        let Some((node, block)) = node.and_then(|node| Some((node.id().clone(), node.block?)))
        else {
            return;
        };
        let seats = self.usable_seats();
        let place = Place {
            block: block as u32,
            first_seat: self.roster.blocks()[block].first,
            nodes: self.roster.blocks().partition_point(|it| it.first.0 < seats) as u32,
            seats,
        };
        let holder = self.new_holder(seat, node);
        self.order(&holder.node, Order::Join(holder.clone(), place));
        self.await_joiner(holder);
    }

    pub(super) fn start_joiner_after(&mut self, delay: Duration, seat: Seat) {
        if !delay.is_zero() && !self.attempt.joiners.has_seat(seat) {
            self.attempt.vacancies.rest(seat, self.now + delay);
        }
        self.start_joiner(seat);
    }

    pub(super) fn await_joiner(&mut self, holder: Holder) {
        self.attempt.joiners.expect(holder, self.now + self.config.timeouts.join, self.now);
    }

    pub(super) fn on_needs_record(&mut self, holder: &Holder) {
        if !self.attempt.joiners.ask_for_record(holder.seat) {
            return;
        }
        match (self.lender(holder.seat), self.attempt.script.snapshots()) {
            (Some((node, seat)), _) => self.order(&node, Order::Lend { seat, to: holder.worker }),
            // The record has gone with the only node that had the seat's state.
            (None, Some(Level::Off | Level::Local)) => self.on_lent(holder.worker, None),
            (None, _) => {}
        }
    }

    /// Asks again after each plan, since a lender may have died or come back.
    pub(super) fn borrow_records(&mut self) {
        self.attempt.joiners.without_record().iter().for_each(|it| self.on_needs_record(it));
    }

    pub(super) fn on_lent(&mut self, to: WorkerId, record: Option<Vec<u8>>) {
        if let Some(joiner) = self.attempt.joiners.give_record(to) {
            self.order(&joiner.node, Order::Record(to, record));
        }
    }

    pub(super) fn expire_joiners(&mut self) {
        if self.is_running() {
            for seat in self.attempt.vacancies.take_rested(self.now) {
                if !self.attempt.loop_state.is_released() && self.vacant().contains(&seat) {
                    self.start_joiner(seat);
                }
            }
        }
        while self.is_running()
            && let Some(late) = self.attempt.joiners.first_late(self.now)
        {
            self.on_fault(late, Cause::JoinTimeout);
        }
    }

    /// Answers the loss of a joiner that no plan names. The members notice nothing.
    pub(super) fn on_joiner_lost(&mut self, fault: Fault, ruled: Decision) {
        let seat = fault.holder.seat;
        self.attempt.joiners.remove(&fault.holder);
        self.changed = true;
        let decision = self.policy.decide_joiner(&self.plan, &fault, ruled);
        self.emit(Event::Fault { fault, stage: self.stage(None) });
        match decision.action {
            Action::Restart | Action::Stop => return self.restart_or_stop(decision),
            Action::ScaleIn => self.attempt.vacancies.give_up([seat]),
            _ => self.start_joiner_after(decision.delay, seat),
        }
        let ranks = self.plan.members.len() as u32;
        self.emit(Event::Decision { decision: decision.into(), vacant: vec![seat], ranks });
    }

    /// Plans the entry of the joiners that are ready, one change at a time.
    pub(super) fn grow(&mut self) {
        let attempt = &self.attempt;
        if !self.is_running() || attempt.members.is_changing() || attempt.loop_state.is_ending() {
            return;
        }
        let is_wanted = |holder: &&Holder| {
            self.roster.node_of(holder.seat).is_some()
                && !self.policy.parked().contains(&holder.seat)
        };
        let ready: Vec<Holder> = attempt.joiners.ready().filter(is_wanted).cloned().collect();
        // A repair promises the full size, so it waits for the last of its joiners.
        let wanted = if self.plan.hold { attempt.joiners.count() } else { 1 };
        if ready.len() >= wanted
            && !(self.plan.hold
                && (self.absent_nodes() > 0 || attempt.vacancies.deadline().is_some()))
            && let Some(plan) = self.policy.grow(&self.plan, &ready)
        {
            self.store(plan);
        }
    }

    pub(super) fn on_edge_reached(&mut self) {
        if !self.attempt.members.is_changing() {
            return;
        }
        self.stalls.mark(Phase::Edge, self.now);
        if !self.plan.transfers().is_empty() {
            self.stalls.begin_growth(self.plan.epoch, self.now);
        }
        self.attempt.joiners.on_edge_reached(&self.plan, self.now);
    }

    pub(super) fn on_entered(&mut self) {
        if self.attempt.members.enter() {
            self.changed = true;
            self.forecasts.renew();
            self.roster.on_entered();
            self.stalls.mark_transfer(self.now);
            self.let_leavers_go();
            for transfer in self.plan.transfers().to_vec() {
                self.confirm(transfer.joiner, self.plan.members.len());
            }
        }
    }

    pub(super) fn tell_empty_seats(&mut self) {
        if let Some(seats) = self.attempt.vacancies.take_change() {
            self.order_all(Order::LeaveEmpty(seats));
        }
    }

    /// Counts the joiner in `seat`, if there is one, as a copy.
    pub(super) fn confirm(&mut self, seat: Seat, ranks: usize) {
        let Some(&transfer) = self.plan.transfers().iter().find(|t| t.joiner == seat) else {
            return;
        };
        let Some(phases) = self.attempt.joiners.confirm(seat, self.now) else { return };
        let epoch = self.plan.epoch;
        self.emit(Event::Joined { epoch, transfer, ranks: ranks as u32, phases });
    }
}
