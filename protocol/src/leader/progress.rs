//! Follows the workers from their start to their end, by their notices.

use std::time::Duration;

use super::{Attempt, Leader, LoopPhase, State};
use crate::{
    Cause, Event, Exit, Fault, FromAgent, Holder, Notice, Order, Outcome, Phase, Policy, Stage,
    WorkerId,
};

/// How long workers may go on after the loop once one of them has failed there.
const TO_FINISH: Duration = Duration::from_secs(3600);

impl<P: Policy> Leader<P> {
    pub(super) fn on_notice(&mut self, worker: WorkerId, notice: Notice) {
        let Some(holder) = self.live(worker).cloned() else { return };
        let in_plan = self.attempt.members.contains(worker);
        match notice {
            Notice::Started { pid, warm } => {
                self.changed |= self.attempt.processes.count() == 0;
                self.attempt.processes.add(worker, pid);
                if in_plan {
                    self.forecasts.renew();
                    self.attempt.loop_state.on_founder_started(self.now);
                }
                let node = holder.node.clone();
                let event = Event::WorkerStarted { holder, pid, warm, joiner: !in_plan };
                self.tell(&node, FromAgent::Event(event));
            }
            Notice::Pace(pace) => self.on_pace(holder, pace),
            Notice::Sighted(stall_report) => {
                self.on_sighted(holder, stall_report.map(|boxed| *boxed))
            }
            Notice::Stalled(cause) => self.warn(holder.node.clone(), Some(holder), cause, None),
            Notice::Symptom(cause) => self.on_symptom(holder.node, Some(worker), cause),
            Notice::Failing(time) => {
                self.attempt.processes.set_failing(worker, self.now.saturating_sub(time));
            }
            Notice::Exiting(commit) => self.on_exiting(holder, commit),
            Notice::Progress(progress) => self.on_progress(progress),
            Notice::Constrained(found) => self.on_constrained(*found),
            Notice::HoldsBack { epoch, ranks } => self.on_holds_back(epoch, ranks),
            Notice::Broken { epoch, reason } => self.on_broken(holder, epoch, reason),
            Notice::LastWords(output) => self.attempt.processes.set_last_words(worker, output),
            Notice::Remarked(remark) => self.emit(Event::Remarked(remark)),
            Notice::HasJob => self.has_job = true,
            Notice::HasNoJob => self.has_job = self.attempt.loop_state.is_entered(),
            Notice::Saves => self.attempt.last_save.enable(),
            Notice::Hosting(store_address) => self.order_all(Order::Meet(store_address)),
            Notice::NeedsRecord => self.on_needs_record(&holder),
            Notice::Lent(record) => self.on_lent(worker, record),
            Notice::Updating(commit) => self.on_updating(commit),
            Notice::Copied(step, age) => {
                self.attempt.newest_copy = Some((step, self.now.saturating_sub(age)));
            }
            Notice::Ready if in_plan => drop(self.attempt.loop_state.reach(LoopPhase::Opening)),
            Notice::Ready => self.changed |= self.attempt.joiners.on_ready(holder.seat, self.now),
            Notice::Halted { epoch, commit } => self.on_halted(worker, epoch, commit),
            Notice::Switched(epoch) if epoch != self.plan.epoch => {}
            Notice::Switched(_) if self.plan.is_at_edge() => self.on_edge_reached(),
            Notice::Switched(_) => self.stalls.mark(Phase::Switch, self.now),
            Notice::Entered(epoch) if epoch == self.plan.epoch && self.plan.is_at_edge() => {
                self.on_entered();
            }
            Notice::Entered(_) => {
                if self.attempt.loop_state.reach(LoopPhase::Open) {
                    self.changed = true;
                    self.stalls.mark(Phase::Start, self.now);
                    let set_up =
                        self.attempt.loop_state.started().map(|at| self.now.saturating_sub(at));
                    self.emit(Event::LoopOpened(set_up));
                }
            }
            Notice::Stepped { epoch, step } => {
                if let Some(phases) = self.stalls.end_recovery(epoch, self.now) {
                    self.emit(Event::Recovered { epoch, step, phases });
                }
                let usual_step = || self.attempt.watch.usual_step();
                if let Some(phases) = self.stalls.end_growth(epoch, usual_step, self.now) {
                    self.emit(Event::Grown { epoch, step, phases });
                }
            }
            Notice::Closed if in_plan => self.attempt.loop_state.close(worker),
            Notice::Closed => self.on_fault(holder, Cause::LeftEarly),
            Notice::Failed(cause) => self.on_failed(holder, cause),
            Notice::Exited(Exit::Failure(cause)) => self.on_fault(holder, cause),
            Notice::Exited(Exit::Success)
                if self.attempt.loop_state.is_entered()
                    && !self.attempt.loop_state.is_released() =>
            {
                self.on_fault(holder, Cause::LeftEarly);
            }
            Notice::Exited(Exit::Success) => {
                self.attempt.members.finish(worker);
                self.excuse(worker);
                self.attempt.departures.add(holder.seat);
            }
        }
    }

    pub(super) fn tell_of_departures(&mut self) {
        if !matches!(self.state, State::Ended)
            && let Some(seats) = self.attempt.departures.take_due(self.plan.blocks.len(), self.now)
        {
            self.order_all(Order::Departed(seats));
        }
    }

    fn on_failed(&mut self, holder: Holder, cause: Cause) {
        let (members, stage) = (&self.attempt.members, self.stage(None));
        let is_joiner = !members.contains(holder.worker) || members.is_entering(holder.seat);
        match self.policy.outcome_of(&cause, stage, is_joiner) {
            Some(outcome) if stage != Stage::Closed => self.end(outcome),
            _ => self.on_fault(holder, cause),
        }
    }

    /// The others may be writing the job's results, so they go on. A call that needs this worker fails.
    pub(super) fn on_fault_after_the_loop(&mut self, fault: Fault) {
        self.attempt.members.finish(fault.holder.worker);
        self.attempt.departures.add(fault.holder.seat);
        if self.attempt.loop_state.deadline().is_some() {
            return;
        }
        let outcome =
            self.policy.outcome_of(&fault.cause, Stage::Closed, false).unwrap_or_else(|| {
                let decision = self.decide(&[fault], &[], Stage::Closed);
                self.announce(decision);
                Outcome::Failed
            });
        self.attempt.loop_state.fail(outcome, self.now + TO_FINISH);
    }

    pub(super) fn finish(&mut self) {
        let Attempt { members, loop_state, .. } = &self.attempt;
        let is_late = loop_state.deadline().is_some_and(|deadline| deadline <= self.now);
        if self.is_running() && (members.have_all_finished() || is_late) {
            self.end(loop_state.outcome());
        }
    }

    /// Lets the scripts past their loop once all have closed it. Until then a death is an ordinary
    /// fault, since nobody has yet acted as the last rank 0.
    pub(super) fn release(&mut self) {
        let Attempt { loop_state, joiners, .. } = &self.attempt;
        let closed = loop_state.closed();
        if loop_state.is_released()
            || !self.is_running()
            || self.plan.members.is_empty()
            || closed.is_empty()
            || closed.len() + joiners.count() < self.attempt.members.count()
            || !self
                .attempt
                .members
                .needed()
                .all(|h| self.attempt.members.is_entering(h.seat) || closed.contains(&h.worker))
        {
            return;
        }
        for joiner in self.attempt.joiners.take(|_| true) {
            self.attempt.members.finish(joiner.worker);
            self.order(&joiner.node, Order::Kill(joiner.worker));
        }
        self.attempt.loop_state.reach(LoopPhase::Released);
        self.stalls.cancel_recovery();
        self.emit(Event::LoopClosed);
        self.order_all(Order::Release(self.plan.epoch));
    }

    pub(super) fn stage(&self, step: Option<u64>) -> Stage {
        if self.attempt.loop_state.is_released() {
            Stage::Closed
        } else if self.attempt.loop_state.has_opened() || step.is_some() {
            Stage::Training { step }
        } else if self.has_job {
            Stage::SetUp
        } else {
            Stage::NoJob
        }
    }
}
