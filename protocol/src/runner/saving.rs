//! Lets workers that keep checkpoints save one before they are ended.

use super::{Output, Runner};
use crate::{Commit, ToWorker, WorkerId};

impl Runner {
    /// Whether a signal to stop should wait for a checkpoint.
    pub fn has_state_to_save(&self) -> bool {
        !self.released && self.workers.values().any(|local| local.can_save())
    }

    pub(super) fn save(&mut self, commit: Option<&Commit>) {
        let Some(plan) = self.plan.as_ref().filter(|_| !self.released) else { return };
        for holder in plan.holders().filter(|holder| holder.node == self.node) {
            if let Some(local) = self.workers.get_mut(&holder.worker).filter(|l| l.can_save()) {
                local.saving = true;
                let message = ToWorker::Save(commit.cloned());
                self.outputs.push_back(Output::ToWorker(holder.worker, message));
            }
        }
    }

    pub(super) fn on_saved(&mut self, worker: WorkerId) {
        let Some(local) = self.workers.get_mut(&worker) else { return };
        local.saving = false;
        if let Some(signal) = local.owed.take() {
            self.outputs.push_back(Output::Signal(worker, signal));
            self.outputs.push_back(Output::ToWorker(worker, ToWorker::Dismiss));
        }
    }
}
