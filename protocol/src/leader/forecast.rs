//! What the workers find out about their script, and what a fault would therefore cost.

use super::{Attempt, Leader};
use crate::{Action, Cause, Constraints, Decision, Epoch, Event, Forecast, Order, Policy, Signal};

/// Keeps a forecast from being told twice.
#[derive(Debug, Default)]
pub(super) struct Forecasts {
    is_due: bool,
    told: Option<Forecast>,
}

impl Forecasts {
    pub(super) fn renew(&mut self) {
        self.is_due = true;
    }

    /// The number of spares is no news.
    fn is_news(&mut self, forecast: &Forecast) -> bool {
        let decision = Decision { spares: 0, ..forecast.decision.clone() };
        let gist = Forecast { decision, ..forecast.clone() };
        self.is_due = false;
        self.told.replace(gist.clone()) != Some(gist)
    }
}

impl<P: Policy> Leader<P> {
    pub(super) fn on_constrained(&mut self, found: Constraints) {
        if let Some(all) = self.attempt.script.learn(found) {
            let waits_in_vain = self.plan.hold && !all.allow_new_members();
            self.emit(Event::Constrained(Box::new(all)));
            self.forecasts.renew();
            if waits_in_vain && self.is_running() {
                self.halt();
            }
        }
    }

    /// A script may show that it is not elastic only after the job has scaled in.
    pub(super) fn on_holds_back(&mut self, epoch: Epoch, ranks: u32) {
        let Attempt { members, script, .. } = &self.attempt;
        if !self.is_running() || !members.use_epoch(epoch) || script.goes_on_in(epoch) {
            return;
        }
        if self.would_change_the_result(ranks).is_some() {
            self.halt();
        } else {
            self.attempt.script.let_go_on(epoch);
            self.order_all(Order::GoOn(epoch));
        }
    }

    /// Says it once enough is known, and again when it changes.
    pub(super) fn tell_forecast(&mut self) {
        let is_known = match self.attempt.script.constraints() {
            Some(found) => found.has_stepped || found.unrecoverable.is_some(),
            None => !self.has_job && self.attempt.processes.count() >= self.attempt.members.count(),
        };
        if is_known
            && self.forecasts.is_due
            && let Some(forecast) = self.forecast()
            && self.forecasts.is_news(&forecast)
        {
            self.emit(Event::Forecast(Box::new(forecast)));
        }
    }

    pub(super) fn forecast(&self) -> Option<Forecast> {
        let attempt = &self.attempt;
        let trains = self.is_running()
            && (attempt.loop_state.has_opened() || !self.has_job)
            && !self.plan.hold
            && !attempt.loop_state.is_ending();
        let victim = self
            .plan
            .members
            .iter()
            .rfind(|it| trains && !self.attempt.members.is_entering(it.seat))?;
        let fault = self.fault_of(victim.clone(), Cause::Killed { signal: Signal::KILL });
        let mut decision = self.foresee(&fault, true);
        // `auto` may find it cheaper to wait, which changes from one minute to the next.
        if decision.estimate.take().is_some() {
            decision.action = Action::Auto;
        }
        let found = attempt.script.constraints().cloned().unwrap_or_default();
        Some(Forecast {
            decision,
            allows_new_members: found.allow_new_members(),
            not_elastic: found.not_elastic.map(|(reason, _)| reason),
            cannot_join: found.cannot_join,
            has_job: attempt.loop_state.has_opened(),
            is_a_frameworks: found.is_a_frameworks,
            snapshots: found.snapshots,
            saves: attempt.last_save.is_enabled(),
        })
    }
}
