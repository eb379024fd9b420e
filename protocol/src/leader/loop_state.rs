//! How far the workers have come in their loop. Its phase only ever moves forward.

use std::collections::BTreeSet;

use crate::{Outcome, Time, WorkerId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LoopPhase {
    /// A script without a `reknit.Job` stays here.
    #[default]
    SetUp,
    /// Some founder has reached the loop.
    Opening,
    /// The opening vote has passed.
    Open,
    /// All have closed the loop, and were let past it.
    Released,
}

#[derive(Debug, Default)]
pub(super) struct LoopState {
    phase: LoopPhase,
    /// Workers that have passed the closing vote.
    closed: BTreeSet<WorkerId>,
    /// When the last founder's process began.
    started: Option<Time>,
    /// A worker has failed after the loop: how the job ends, and when at the latest.
    failure: Option<(Outcome, Time)>,
}

impl LoopState {
    pub(super) fn on_founder_started(&mut self, now: Time) {
        self.started = Some(now);
    }

    pub(super) fn started(&self) -> Option<Time> {
        self.started
    }

    pub(super) fn fail(&mut self, outcome: Outcome, deadline: Time) {
        self.failure = Some((outcome, deadline));
    }

    /// When a job that has failed after the loop is ended.
    pub(super) fn deadline(&self) -> Option<Time> {
        self.failure.as_ref().map(|(_, deadline)| *deadline)
    }

    pub(super) fn outcome(&self) -> Outcome {
        self.failure.clone().map_or(Outcome::Succeeded, |(outcome, _)| outcome)
    }

    /// Gives whether that is news.
    pub(super) fn reach(&mut self, phase: LoopPhase) -> bool {
        let before = self.phase;
        self.phase = before.max(phase);
        before < phase
    }

    pub(super) fn close(&mut self, worker: WorkerId) {
        self.closed.insert(worker);
    }

    /// Only the dead had passed the closing vote, and the job goes back to a snapshot.
    pub(super) fn forget_closing(&mut self) {
        self.closed.clear();
    }

    pub(super) fn closed(&self) -> &BTreeSet<WorkerId> {
        &self.closed
    }

    pub(super) fn has_opened(&self) -> bool {
        self.phase >= LoopPhase::Open
    }

    pub(super) fn is_released(&self) -> bool {
        self.phase == LoopPhase::Released
    }

    /// Whether a worker may be in the loop. Steps may commit before the leader hears of the opening.
    pub(super) fn is_entered(&self) -> bool {
        self.phase >= LoopPhase::Opening
    }

    pub(super) fn is_open(&self) -> bool {
        self.phase == LoopPhase::Open
    }

    /// Whether any worker has left the loop, after which the members may change no more.
    pub(super) fn is_ending(&self) -> bool {
        self.is_released() || !self.closed.is_empty()
    }
}
