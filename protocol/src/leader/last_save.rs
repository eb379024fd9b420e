//! What the leader must know to have the state saved before the workers are given up.

use std::collections::BTreeMap;

use super::rendezvous::Wait;
use crate::{Commit, Holder, Outcome, WorkerId};

/// What follows once the workers have saved.
#[derive(Debug)]
pub(super) enum Sequel {
    Restart(Wait),
    End(Outcome),
}

#[derive(Debug, Default)]
pub(super) struct LastSave {
    /// The workers keep checkpoints.
    is_enabled: bool,
    /// Workers that save although they have failed.
    savers: BTreeMap<WorkerId, Holder>,
    /// Workers whose scripts have failed, each with its commit.
    exiting: BTreeMap<WorkerId, Commit>,
    /// What the present halt is for, if the workers are to be given up.
    sequel: Option<Sequel>,
}

impl LastSave {
    pub(super) fn enable(&mut self) {
        self.is_enabled = true;
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub(super) fn add_saver(&mut self, holder: Holder) {
        self.savers.insert(holder.worker, holder);
    }

    pub(super) fn is_saver(&self, worker: WorkerId) -> bool {
        self.savers.contains_key(&worker)
    }

    pub(super) fn savers(&self) -> impl Iterator<Item = &Holder> {
        self.savers.values()
    }

    pub(super) fn add_exiting(&mut self, worker: WorkerId, commit: Commit) {
        self.exiting.insert(worker, commit);
    }

    pub(super) fn take_commit_of(&mut self, worker: WorkerId) -> Option<Commit> {
        self.exiting.remove(&worker)
    }

    /// Such a worker counts as a copy no more.
    pub(super) fn has_failed(&self, worker: WorkerId) -> bool {
        self.is_saver(worker) || self.exiting.contains_key(&worker)
    }

    /// An end, once decided, stands.
    pub(super) fn set_sequel(&mut self, sequel: Sequel) {
        if !matches!(self.sequel, Some(Sequel::End(_))) {
            self.sequel = Some(sequel);
        }
    }

    pub(super) fn take_sequel(&mut self) -> Option<Sequel> {
        self.sequel.take()
    }
}
