//! What is known of the workers' processes, for the report of a fault.

use std::collections::BTreeMap;

use crate::{Time, WorkerId};

#[derive(Debug, Default)]
pub(super) struct Processes {
    pids: BTreeMap<WorkerId, u32>,
    /// Workers that are about to fail, and since when they have been of no use.
    failing: BTreeMap<WorkerId, Time>,
    last_words: BTreeMap<WorkerId, String>,
}

impl Processes {
    pub(super) fn add(&mut self, worker: WorkerId, pid: u32) {
        self.pids.insert(worker, pid);
    }

    pub(super) fn count(&self) -> usize {
        self.pids.len()
    }

    pub(super) fn pid(&self, worker: WorkerId) -> Option<u32> {
        self.pids.get(&worker).copied()
    }

    /// Workers of different nodes may have the same one.
    pub(super) fn with_pid(&self, pid: Option<u32>) -> impl Iterator<Item = WorkerId> {
        self.pids.iter().filter(move |(_, its)| Some(**its) == pid).map(|(worker, _)| *worker)
    }

    pub(super) fn set_failing(&mut self, worker: WorkerId, since: Time) {
        self.failing.insert(worker, since);
    }

    pub(super) fn is_failing(&self, worker: WorkerId) -> bool {
        self.failing.contains_key(&worker)
    }

    pub(super) fn set_last_words(&mut self, worker: WorkerId, output: String) {
        self.last_words.insert(worker, output);
    }

    pub(super) fn last_words(&self, worker: WorkerId) -> String {
        self.last_words.get(&worker).cloned().unwrap_or_default()
    }

    /// Gives the time since which it was known to be failing.
    pub(super) fn remove(&mut self, worker: WorkerId) -> Option<Time> {
        self.pids.remove(&worker);
        self.last_words.remove(&worker);
        self.failing.remove(&worker)
    }
}
