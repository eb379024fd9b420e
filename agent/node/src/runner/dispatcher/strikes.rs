//! Carries out a drill's faults on this node's workers, and undoes them.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Strike, ToWorker, WorkerId};
use rustix::process::Signal;
use tokio::time::Instant;

use super::Dispatcher;

/// How long a slowed worker runs at a time.
const SLICE: Duration = Duration::from_millis(2);

struct Hold {
    workers: Vec<WorkerId>,
    /// For a slowdown: its factor, and when the workers are next stopped or continued.
    beat: Option<(f64, Instant)>,
    /// Since when they have run, if they do.
    running: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Holds(BTreeMap<u64, Hold>);

impl Holds {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(|hold| Some(hold.beat?.1)).min()
    }

    /// Such a worker is stopped most of the time, and yet not frozen.
    pub(super) fn only_slows(&self, worker: WorkerId) -> bool {
        let mut holds = self.0.values().filter(|hold| hold.workers.contains(&worker)).peekable();
        holds.peek().is_some() && holds.all(|hold| hold.beat.is_some())
    }
}

impl Dispatcher {
    /// The signals go unnoted, so that the fault is found as a real one would be.
    pub(super) fn on_strike(&mut self, strike: Strike) {
        let (workers, signal) = match strike {
            Strike::FlipABit(worker) => return self.tell_worker(worker, ToWorker::FlipABit, None),
            Strike::Kill(workers) => (workers, Signal::KILL),
            Strike::Hold { id, workers, slowdown } => {
                let beat = slowdown.map(|factor| (factor, Instant::now()));
                self.holds.0.insert(id, Hold { workers: workers.clone(), beat, running: None });
                (workers, Signal::STOP)
            }
            Strike::Release(id) => (
                self.holds.0.remove(&id).map(|hold| hold.workers).unwrap_or_default(),
                Signal::CONT,
            ),
        };
        workers.into_iter().for_each(|worker| self.workers.strike(worker, signal));
    }

    /// An agent that has gone can release nothing.
    pub(super) fn release_all(&mut self) {
        let ids: Vec<_> = self.holds.0.keys().copied().collect();
        ids.into_iter().for_each(|id| self.on_strike(Strike::Release(id)));
    }

    pub(super) fn beat_slowdowns(&mut self, now: Instant) {
        let frozen: Vec<_> = self
            .holds
            .0
            .values()
            .filter(|it| it.beat.is_none())
            .flat_map(|it| it.workers.clone())
            .collect();
        for Hold { workers, beat, running } in self.holds.0.values_mut() {
            let Some((factor, due)) = beat.as_mut().filter(|(_, due)| *due <= now) else {
                continue;
            };
            // A timer is late more often than not, so the pause goes by the slice that they really had.
            let (signal, next) = match running.take() {
                Some(since) => (Signal::STOP, (now - since).min(SLICE * 10).mul_f64(*factor - 1.0)),
                None => (Signal::CONT, SLICE),
            };
            (*running, *due) = ((signal == Signal::CONT).then_some(now), now + next);
            let slowed = workers.iter().filter(|worker| !frozen.contains(worker));
            slowed.for_each(|&worker| self.workers.strike(worker, signal));
        }
    }
}
