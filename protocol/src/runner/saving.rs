//! Lets workers that keep checkpoints save one before they are ended.

use super::{Output, Runner};
use crate::{Cause, Commit, Notice, ToWorker, WorkerId};

impl Runner {
    /// Whether a signal to stop should wait for a checkpoint.
    pub fn has_state_to_save(&self) -> bool {
        !self.released && self.workers.values().any(|local| local.can_save())
    }

    /// Also one that the newest plan leaves out is told, since it may be saving already.
    pub(super) fn save(&mut self, commit: Option<&Commit>) {
        let savers = self.workers.iter_mut().filter(|(_, local)| local.can_save());
        for (&worker, local) in savers.filter(|_| !self.released) {
            local.saving = true;
            self.outputs.push_back(Output::ToWorker(worker, ToWorker::Save(commit.cloned())));
        }
    }

    pub(super) fn on_saved(&mut self, worker: WorkerId) {
        let Some(local) = self.workers.get_mut(&worker) else { return };
        local.saving = false;
        if let Some(signal) = local.owed.take() {
            self.outputs.push_back(Output::Signal(worker, signal));
            self.outputs.push_back(Output::ToWorker(worker, ToWorker::Dismiss));
        } else if !local.ending {
            // The leader may have died before it ended the workers, and the next would wait for them.
            let reason = "it has saved, for a restart or a stop".into();
            self.tell_leader(worker, Notice::Failed(Cause::Stranded { reason }));
        }
    }
}
