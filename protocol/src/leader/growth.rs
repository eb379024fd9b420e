//! The leader's care of joiners: start them, plan their entry, and replace those that fail.

use std::time::Duration;

use super::{Attempt, Leader, Stall, State, Stopwatch};
use crate::{
    Action, Cause, Decision, Epoch, Event, Fault, Holder, Order, Phase, Place, Planner, Seat, Time,
    WorkerId,
};

/// A live worker that has a seat in view and no state yet.
#[derive(Debug)]
pub(super) struct Joiner {
    pub(super) holder: Holder,
    /// When it must have reached the loop; none once it has.
    pub(super) deadline: Option<Time>,
    needs_record: bool,
    watch: Stopwatch,
}

impl<P: Planner> Leader<P> {
    pub(super) fn start_joiner(&mut self, seat: Seat, now: Time) {
        let Attempt { joiners, vacancies, .. } = &self.attempt;
        let is_due = !joiners.contains_key(&seat)
            && !vacancies.is_resting(seat)
            && !vacancies.is_given_up(seat)
            && !self.planner.parked().contains(&seat);
        let node = self.roster.node_of(seat).filter(|_| is_due);
        let Some((node, block)) = node.and_then(|node| Some((node.id().clone(), node.block?)))
        else {
            return;
        };
        let place = Place {
            block: block as u32,
            first_seat: self.roster.blocks[block].first,
            nodes: self.roster.blocks.len() as u32,
            seats: self.plan.start.seats,
        };
        let holder = self.new_holder(seat, node);
        self.order(&holder.node, Order::Join(holder.clone(), place));
        self.await_joiner(holder, now);
    }

    pub(super) fn start_joiner_after(&mut self, delay: Duration, seat: Seat, now: Time) {
        if !delay.is_zero() && !self.attempt.joiners.contains_key(&seat) {
            self.attempt.vacancies.rest(seat, now + delay);
        }
        self.start_joiner(seat, now);
    }

    pub(super) fn await_joiner(&mut self, holder: Holder, now: Time) {
        let (seat, deadline) = (holder.seat, Some(now + self.config.timeouts.join));
        let joiner = Joiner { holder, deadline, needs_record: false, watch: Stopwatch::start(now) };
        self.attempt.joiners.insert(seat, joiner);
    }

    /// Keeps a healthy worker that the new plan leaves out, to be used again.
    pub(super) fn set_aside(&mut self, holder: Holder, now: Time) {
        let (seat, watch) = (holder.seat, Stopwatch::start(now));
        self.attempt.joiners.entry(seat).or_insert(Joiner {
            holder,
            deadline: None,
            needs_record: false,
            watch,
        });
    }

    pub(super) fn on_joiner_ready(&mut self, seat: Seat, now: Time) {
        if let Some(joiner) = self.attempt.joiners.get_mut(&seat) {
            (joiner.deadline, self.changed) = (None, true);
            joiner.watch.mark(Phase::Start, now);
        }
    }

    pub(super) fn on_needs_record(&mut self, holder: &Holder) {
        let Some(joiner) = self.attempt.joiners.get_mut(&holder.seat) else { return };
        joiner.needs_record = true;
        if let Some(lender) = self.planner.lender(&self.plan, holder) {
            self.order(&lender.node, Order::Lend { from: lender.worker, to: holder.worker });
        }
    }

    /// Asks again after each plan, since a lender may have died.
    pub(super) fn borrow_records(&mut self) {
        let waiting = self.attempt.joiners.values().filter(|joiner| joiner.needs_record);
        for holder in waiting.map(|joiner| joiner.holder.clone()).collect::<Vec<_>>() {
            self.on_needs_record(&holder);
        }
    }

    pub(super) fn on_lent(&mut self, to: WorkerId, record: Option<Vec<u8>>) {
        let mut joiners = self.attempt.joiners.values_mut();
        if let Some(joiner) = joiners.find(|j| j.holder.worker == to && j.needs_record) {
            joiner.needs_record = false;
            let node = joiner.holder.node.clone();
            self.order(&node, Order::Record(to, record));
        }
    }

    pub(super) fn expire_joiners(&mut self, now: Time) {
        if self.is_running() {
            for seat in self.attempt.vacancies.take_rested(now) {
                if !self.attempt.loop_state.is_released() && self.vacant().contains(&seat) {
                    self.start_joiner(seat, now);
                }
            }
        }
        while matches!(self.state, State::Running)
            && let Some(late) =
                self.attempt.joiners.values().find(|j| j.deadline.is_some_and(|due| due <= now))
        {
            self.on_fault(late.holder.clone(), Cause::JoinTimeout, now);
        }
    }

    /// Answers the loss of a joiner that no plan names. The members notice nothing.
    pub(super) fn on_joiner_lost(&mut self, fault: Fault, ruled: Decision, now: Time) {
        let seat = fault.holder.seat;
        self.attempt.joiners.remove(&seat);
        self.changed = true;
        let decision = self.planner.decide_joiner(&self.plan, &fault, ruled);
        self.emit(Event::Fault { fault, stage: self.stage(None) });
        match decision.action {
            Action::Restart | Action::Stop => return self.restart_or_stop(decision, now),
            Action::ScaleIn => self.attempt.vacancies.give_up([seat]),
            _ => self.start_joiner_after(decision.delay, seat, now),
        }
        let ranks = self.plan.members.len() as u32;
        self.emit(Event::Decision { decision: decision.into(), vacant: vec![seat], ranks });
    }

    /// Plans the entry of the joiners that are ready, one change at a time.
    pub(super) fn grow(&mut self) {
        let attempt = &self.attempt;
        if !matches!(self.state, State::Running)
            || attempt.entering
            || attempt.loop_state.is_ending()
        {
            return;
        }
        let ready = attempt.joiners.values().filter(|joiner| {
            let seat = joiner.holder.seat;
            joiner.deadline.is_none()
                && self.roster.node_of(seat).is_some()
                && !self.planner.parked().contains(&seat)
        });
        let ready: Vec<Holder> = ready.map(|joiner| joiner.holder.clone()).collect();
        // A repair promises the full size, so it waits for the last of its joiners.
        let wanted = if self.plan.hold { attempt.joiners.len() } else { 1 };
        if ready.len() >= wanted
            && !(self.plan.hold
                && (self.absent_nodes() > 0 || attempt.vacancies.deadline().is_some()))
            && let Some(plan) = self.planner.grow(&self.plan, &ready)
        {
            self.store(plan);
        }
    }

    pub(super) fn on_edge_reached(&mut self, now: Time) {
        if !self.attempt.entering {
            return;
        }
        self.mark(Phase::Edge, now);
        if !self.plan.transfers().is_empty() && self.stall.is_none() {
            let (epoch, watch) = (self.plan.epoch, Stopwatch::start(now));
            self.attempt.pause.get_or_insert(Stall { epoch, watch }).epoch = epoch;
        }
        for (&seat, joiner) in &mut self.attempt.joiners {
            if self.plan.is_joining(seat) {
                joiner.watch.mark(Phase::Edge, now);
            }
        }
    }

    pub(super) fn on_entered(&mut self, now: Time) {
        if std::mem::take(&mut self.attempt.entering) {
            (self.changed, self.attempt.is_forecast_due) = (true, true);
            self.mark(Phase::Transfer, now);
            self.attempt.pause.iter_mut().for_each(|pause| pause.watch.mark(Phase::Transfer, now));
            self.let_leavers_go(now);
            for transfer in self.plan.transfers().to_vec() {
                self.confirm(transfer.joiner, self.plan.members.len(), now);
            }
        }
    }

    /// A joiner's first step may take long, as when it compiles. Only the excess is a wait.
    pub(super) fn end_pause(&mut self, epoch: Epoch, step: u64, now: Time) {
        if let Some(Stall { mut watch, .. }) = self.attempt.pause.take_if(|it| it.epoch <= epoch) {
            watch.mark(Phase::Step, now.saturating_sub(self.attempt.watch.usual_step()));
            self.emit(Event::Grown { epoch, step, phases: watch.phases });
        }
    }

    pub(super) fn tell_empty_seats(&mut self) {
        if let Some(seats) = self.attempt.vacancies.take_change() {
            self.order_all(Order::LeaveEmpty(seats));
        }
    }

    /// Counts the joiner in `seat`, if there is one, as a copy.
    pub(super) fn confirm(&mut self, seat: Seat, ranks: usize, now: Time) {
        let Some(&transfer) = self.plan.transfers().iter().find(|t| t.joiner == seat) else {
            return;
        };
        let Some(mut joiner) = self.attempt.joiners.remove(&seat) else { return };
        self.planner.joined(seat);
        joiner.watch.mark(Phase::Transfer, now);
        let (epoch, phases) = (self.plan.epoch, joiner.watch.phases);
        self.emit(Event::Joined { epoch, transfer, ranks: ranks as u32, phases });
    }
}
