//! Times each stretch in which the job commits no step, phase by phase.

use std::time::Duration;

use super::stopwatch::Stopwatch;
use crate::{Epoch, Phase, Phases, Time};

/// It lasts until a step commits in `epoch` or later.
#[derive(Debug)]
struct Stall {
    epoch: Epoch,
    watch: Stopwatch,
}

#[derive(Debug, Default)]
pub(super) struct Stalls {
    /// Since a fault.
    recovery: Option<Stall>,
    /// Since the members came to the edge at which joiners enter.
    growth: Option<Stall>,
    /// While a loss is being handled: when the stall really began.
    trouble_since: Option<Time>,
}

impl Stalls {
    pub(super) fn set_trouble_since(&mut self, since: Option<Time>) {
        self.trouble_since = since;
    }

    /// A fault that comes during a stall prolongs that one.
    pub(super) fn begin_recovery(&mut self, epoch: Epoch, since: Option<Time>, now: Time) {
        let since = self.trouble_since.or(since);
        let mut watch = Stopwatch::start(since.unwrap_or(now));
        if since.is_some() {
            watch.mark(Phase::Detect, now);
        }
        let watch = self.recovery.take().or(self.growth.take()).map_or(watch, |it| it.watch);
        self.recovery = Some(Stall { epoch, watch });
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    pub(super) fn mark(&mut self, phase: Phase, now: Time) {
        self.recovery.iter_mut().for_each(|stall| stall.watch.mark(phase, now));
    }

    pub(super) fn end_recovery(&mut self, stepped_in: Epoch, now: Time) -> Option<Phases> {
        Some(self.recovery.take_if(|it| it.epoch <= stepped_in)?.watch.stop(Phase::Step, now))
    }

    pub(super) fn cancel_recovery(&mut self) {
        self.recovery = None;
    }

    pub(super) fn begin_growth(&mut self, epoch: Epoch, now: Time) {
        if self.recovery.is_none() {
            self.growth.get_or_insert(Stall { epoch, watch: Stopwatch::start(now) }).epoch = epoch;
        }
    }

    pub(super) fn mark_transfer(&mut self, now: Time) {
        let stalls = self.recovery.iter_mut().chain(&mut self.growth);
        stalls.for_each(|stall| stall.watch.mark(Phase::Transfer, now));
    }

    /// A joiner's first step may take long, as when it compiles. Only the excess is a wait.
    pub(super) fn end_growth(
        &mut self,
        stepped_in: Epoch,
        usual_step: impl Fn() -> Duration,
        now: Time,
    ) -> Option<Phases> {
        let stall = self.growth.take_if(|it| it.epoch <= stepped_in)?;
        Some(stall.watch.stop(Phase::Step, now.saturating_sub(usual_step())))
    }

    pub(super) fn cancel_growth(&mut self) {
        self.growth = None;
    }
}
