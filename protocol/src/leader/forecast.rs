//! What the workers find out about their script, and what a fault would therefore cost.

use super::Leader;
use crate::{
    Action, Cause, Constraints, Decision, Epoch, Event, Forecast, Order, Planner, Signal, Time,
};

impl<P: Planner> Leader<P> {
    pub(super) fn on_constrained(&mut self, found: Constraints, now: Time) {
        let all = self.attempt.constraints.clone().unwrap_or_default().and(found);
        if self.attempt.constraints.replace(all.clone()).as_ref() != Some(&all) {
            let waits_in_vain = self.plan.hold && !all.allow_new_members();
            self.emit(Event::Constrained(Box::new(all)));
            self.attempt.is_forecast_due = true;
            if waits_in_vain && self.is_running() {
                self.halt(now);
            }
        }
    }

    /// A script may show that it is not elastic only after the job has scaled in.
    pub(super) fn on_holds_back(&mut self, epoch: Epoch, ranks: u32, now: Time) {
        let is_in_use = epoch == self.plan.epoch
            || self.attempt.entering && epoch == self.plan.oldest_epoch_in_use();
        if !self.is_running() || !is_in_use || self.attempt.goes_on >= Some(epoch) {
            return;
        }
        if self.planner.would_change_the_result(&self.plan, ranks).is_some() {
            self.halt(now);
        } else {
            self.attempt.goes_on = Some(epoch);
            self.order_all(Order::GoOn(epoch));
        }
    }

    /// Says it once enough is known, and again when it changes.
    pub(super) fn tell_forecast(&mut self, now: Time) {
        let is_known = match &self.attempt.constraints {
            Some(found) => found.has_stepped || found.unrecoverable.is_some(),
            None => !self.has_job && self.attempt.pids.len() >= self.named.len(),
        };
        if is_known
            && self.attempt.is_forecast_due
            && let Some(forecast) = self.forecast(now)
        {
            self.attempt.is_forecast_due = false;
            let gist = |it: &Forecast| {
                let decision = Decision { spares: 0, ..it.decision.clone() };
                Forecast { decision, ..it.clone() }
            };
            if self.forecast.replace(forecast.clone()).as_ref().map(gist) != Some(gist(&forecast)) {
                self.emit(Event::Forecast(Box::new(forecast)));
            }
        }
    }

    pub(super) fn forecast(&self, now: Time) -> Option<Forecast> {
        let attempt = &self.attempt;
        let trains = self.is_running()
            && (attempt.loop_state.has_opened() || !self.has_job)
            && !self.plan.hold
            && !attempt.loop_state.is_ending();
        let victim = self.plan.members.iter().rfind(|it| trains && !self.is_entering(it.seat))?;
        let fault = self.fault_of(victim.clone(), Cause::Killed { signal: Signal::KILL });
        let mut decision = self.foresee(&fault, true, now);
        // `auto` may find it cheaper to wait, which changes from one minute to the next.
        if decision.estimate.take().is_some() {
            decision.action = Action::Auto;
        }
        let found = attempt.constraints.clone().unwrap_or_default();
        Some(Forecast {
            decision,
            allows_new_members: found.allow_new_members(),
            not_elastic: found.not_elastic.map(|(reason, _)| reason),
            cannot_join: found.cannot_join,
            has_job: attempt.loop_state.has_opened(),
            saves: attempt.saves,
        })
    }
}
