//! Follows the workers from their start to their end, by their notices.

use std::time::Duration;

use super::{Attempt, Leader, LoopPhase};
use crate::{
    Cause, Event, Exit, Fault, FromAgent, Loss, Notice, Order, Outcome, Phase, Planner, Signal,
    Stage, Time, WorkerId,
};

/// How long workers may go on after the loop once one of them has failed there.
const TO_FINISH: Duration = Duration::from_secs(3600);

impl<P: Planner> Leader<P> {
    pub(super) fn on_notice(&mut self, worker: WorkerId, notice: Notice, now: Time) {
        let Some(holder) = self.live(worker).cloned() else { return };
        let in_plan = self.named.contains_key(&worker);
        match notice {
            Notice::Started { pid, warm } => {
                self.changed |= self.attempt.pids.is_empty();
                self.attempt.pids.insert(worker, pid);
                self.attempt.is_forecast_due |= in_plan;
                self.attempt.started = self.attempt.started.max(in_plan.then_some(now));
                let node = holder.node.clone();
                let event = Event::WorkerStarted { holder, pid, warm, joiner: !in_plan };
                self.tell(&node, FromAgent::Event(event));
            }
            Notice::Pace(pace) => self.on_pace(holder, pace, now),
            Notice::Sighted(stall_report) => {
                self.on_sighted(holder, stall_report.map(|boxed| *boxed), now)
            }
            Notice::Stalled(cause) => self.warn(holder.node.clone(), Some(holder), cause, None),
            Notice::Symptom(cause) => self.on_symptom(holder.node, Some(worker), cause),
            Notice::Failing(time) => {
                self.attempt.failing.insert(worker, now.saturating_sub(time));
            }
            Notice::Exiting(commit) => self.on_exiting(holder, commit),
            Notice::Progress(progress) => self.on_progress(progress),
            Notice::Constrained(found) => self.on_constrained(*found, now),
            Notice::HoldsBack { epoch, ranks } => self.on_holds_back(epoch, ranks, now),
            Notice::LastWords(output) => drop(self.attempt.last_words.insert(worker, output)),
            Notice::Remarked(remark) => self.emit(Event::Remarked(remark)),
            Notice::HasJob => self.has_job = true,
            Notice::HasNoJob => self.has_job = self.attempt.loop_state.is_entered(),
            Notice::Saves => self.attempt.saves = true,
            Notice::Hosting(store_address) => self.order_all(Order::Meet(store_address)),
            Notice::NeedsRecord => self.on_needs_record(&holder),
            Notice::Lent { to, record } => self.on_lent(to, record),
            Notice::Ready if in_plan => drop(self.attempt.loop_state.reach(LoopPhase::Opening)),
            Notice::Ready => self.on_joiner_ready(holder.seat, now),
            Notice::Halted { epoch, commit } => self.on_halted(worker, epoch, commit),
            Notice::Switched(epoch) if epoch != self.plan.epoch => {}
            Notice::Switched(_) if self.plan.is_at_edge() => self.on_edge_reached(now),
            Notice::Switched(_) => self.mark(Phase::Switch, now),
            Notice::Entered(epoch) if epoch == self.plan.epoch && self.plan.is_at_edge() => {
                self.on_entered(now);
            }
            Notice::Entered(_) => {
                if self.attempt.loop_state.reach(LoopPhase::Open) {
                    self.changed = true;
                    self.mark(Phase::Start, now);
                    self.emit(Event::LoopOpened);
                    if let Some(started) = self.attempt.started {
                        self.planner.set_up_took(now.saturating_sub(started));
                    }
                }
            }
            Notice::Stepped { epoch, step } => {
                if epoch == self.plan.epoch {
                    self.planner.stepped();
                }
                if let Some(mut stall) = self.stall.take_if(|stall| stall.epoch <= epoch) {
                    stall.watch.mark(Phase::Step, now);
                    self.emit(Event::Recovered { epoch, step, phases: stall.watch.phases });
                }
                self.end_pause(epoch, step, now);
            }
            Notice::Closed if in_plan => self.attempt.loop_state.close(worker),
            Notice::Closed => self.on_fault(holder, Cause::LeftEarly, now),
            Notice::Failed(Cause::BadInput { message })
                if in_plan
                    && !self.is_entering(holder.seat)
                    && !self.attempt.loop_state.is_released() =>
            {
                self.end(Outcome::BadInput(message));
            }
            Notice::Failed(cause) | Notice::Exited(Exit::Failure(cause)) => {
                self.on_fault(holder, cause, now)
            }
            Notice::Exited(Exit::Success)
                if self.attempt.loop_state.is_entered()
                    && !self.attempt.loop_state.is_released() =>
            {
                self.on_fault(holder, Cause::LeftEarly, now);
            }
            Notice::Exited(Exit::Success) => {
                self.attempt.finished.insert(worker);
                self.excuse(worker);
                self.order_all(Order::Departed(holder.seat));
            }
        }
    }

    /// The others may be writing the job's results, so they go on. A call that needs this worker fails.
    pub(super) fn on_fault_after_the_loop(&mut self, fault: Fault, now: Time) {
        self.attempt.finished.insert(fault.holder.worker);
        self.order_all(Order::Departed(fault.holder.seat));
        if self.attempt.doomed.is_some() {
            return;
        }
        let outcome = match fault.cause {
            Cause::NodeLost(Loss::Drained) => Outcome::Stopped(Signal::TERM),
            Cause::BadInput { message } => Outcome::BadInput(message),
            _ => {
                let decision = self.decide(&[fault], &[], Stage::Closed, now);
                self.announce(decision, now);
                Outcome::Failed
            }
        };
        self.attempt.doomed = Some((outcome, now + TO_FINISH));
    }

    pub(super) fn finish(&mut self, now: Time) {
        let Attempt { finished, doomed, .. } = &self.attempt;
        let have_all_ended = finished.len() >= self.named.len()
            && self.needed().all(|holder| finished.contains(&holder.worker));
        if self.is_running() && (have_all_ended || doomed.as_ref().is_some_and(|it| it.1 <= now)) {
            self.end(doomed.clone().map_or(Outcome::Succeeded, |(outcome, _)| outcome));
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
            || closed.len() + joiners.len() < self.named.len()
            || !self.needed().all(|h| self.is_entering(h.seat) || closed.contains(&h.worker))
        {
            return;
        }
        for joiner in std::mem::take(&mut self.attempt.joiners).into_values() {
            self.attempt.finished.insert(joiner.holder.worker);
            self.order(&joiner.holder.node, Order::Kill(joiner.holder.worker));
        }
        self.attempt.loop_state.reach(LoopPhase::Released);
        self.stall = None;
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
