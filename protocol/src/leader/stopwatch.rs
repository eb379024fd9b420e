//! Splits a stretch of time into phases that add up to the whole.

use crate::{Phase, Phases, Time};

#[derive(Clone, Debug)]
pub(super) struct Stopwatch {
    last: Time,
    phases: Phases,
}

impl Stopwatch {
    pub(super) fn start(now: Time) -> Self {
        Self { last: now, phases: Phases::new() }
    }

    /// Counts the time since the last mark towards `phase`.
    pub(super) fn mark(&mut self, phase: Phase, now: Time) {
        *self.phases.entry(phase).or_default() += now.saturating_sub(self.last);
        self.last = now;
    }

    pub(super) fn stop(mut self, last: Phase, now: Time) -> Phases {
        self.mark(last, now);
        self.phases
    }
}
