//! A worker that keeps checkpoints saves before it is ended, unless the leader says that it need not.

use std::time::Duration;

use super::local::Save;
use super::{Output, Runner};
use crate::{Alert, Cause, Notice, Progress, Remark, Signal, Span, Time, ToWorker, WorkerId};

/// The least time that a worker gets to begin its save.
const TO_BEGIN: Duration = Duration::from_secs(5);
/// A save that has begun may stand still for this many times as long: one `fsync` can take minutes.
const STANDSTILL: u32 = 10;

/// What the leader has said about the last save of the present workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LastSave {
    Unspoken,
    Ordered,
    Answered,
    InVain,
}

impl Runner {
    /// Whether a signal to stop should wait for a checkpoint.
    pub fn has_state_to_save(&self) -> bool {
        !self.released && self.workers.values().any(|local| local.can_save())
    }

    /// Whether the leader has ordered the last save, and so will say how the workers end.
    pub fn is_saving_for_the_leader(&self) -> bool {
        matches!(self.last_save, LastSave::Ordered | LastSave::Answered)
    }

    /// None until a worker's loop has begun with a `checkpoint_dir`.
    pub fn progress(&self) -> Option<&Progress> {
        self.progress.as_ref()
    }

    pub(super) fn on_progress(&mut self, progress: Progress) -> &mut Progress {
        if self.progress.is_none() {
            self.tell_all(&ToWorker::Folder(progress.folder.clone()));
        }
        Progress::merge(&mut self.progress, progress)
    }

    /// At a restart.
    pub(super) fn tell_of_lost_steps(&mut self) {
        if let Some(progress) = self.progress.as_ref().filter(|it| it.lost() > 0) {
            let (kind, step, message) =
                (Alert::Checkpoint, progress.committed, progress.to_string());
            self.outputs.push_back(Output::Remark(Remark::Alert { kind, step, message }));
        }
    }

    pub(super) fn on_last_commit(&mut self, worker: WorkerId, committed: u64) {
        let is_saver = self.workers.get(&worker).is_some_and(|local| local.can_save());
        if let Some(known) = self.progress.as_mut().filter(|_| is_saver) {
            known.committed = known.committed.max(committed);
            let notice = Notice::Progress(known.clone());
            self.tell_leader(worker, notice);
        }
    }

    /// Also one that the newest plan leaves out is told, since it may be saving already.
    pub(super) fn save(&mut self, order: &ToWorker, now: Time) {
        if self.released || self.last_save == LastSave::InVain {
            return;
        }
        for (&worker, local) in &mut self.workers {
            if local.can_save() && local.save == Save::NotAsked {
                local.save = Save::Due(now + self.grace.max(TO_BEGIN));
                self.outputs.push_back(Output::ToWorker(worker, order.clone()));
            }
        }
    }

    pub(super) fn on_saving(&mut self, worker: WorkerId, now: Time) {
        let patience = self.grace.saturating_mul(STANDSTILL).max(TO_BEGIN);
        if let Some(Save::Due(due)) = self.workers.get_mut(&worker).map(|local| &mut local.save) {
            *due = now.saturating_add(patience);
        }
    }

    pub(super) fn on_saved(&mut self, worker: WorkerId, now: Time) {
        let Some(local) = self.workers.get_mut(&worker) else { return };
        local.save = Save::Over;
        if let Some(signal) = local.owed.take() {
            self.outputs.push_back(Output::Signal(worker, signal));
            self.outputs.push_back(Output::ToWorker(worker, ToWorker::Dismiss));
            self.clearing.iter_mut().for_each(|clearing| clearing.deadline = now + self.grace);
        } else {
            self.tell_if_spent(worker);
        }
    }

    /// A worker that has saved can do no more. The leader may die before it ends that worker, and
    /// the next would wait for it, as a member or as one that is set aside.
    pub(super) fn tell_if_spent(&mut self, worker: WorkerId) {
        if self.workers.get(&worker).is_some_and(|it| it.save == Save::Over && !it.ending) {
            let reason = "it has saved, for a restart or a stop".into();
            self.tell_leader(worker, Notice::Failed(Cause::Stranded { reason }));
        }
    }

    pub(super) fn save_deadline(&self) -> Option<Time> {
        let due = |save| if let Save::Due(due) = save { Some(due) } else { None };
        self.workers.values().filter_map(|local| due(local.save)).min()
    }

    /// Kills workers whose saves stand still, and tells the leader when none is saving.
    pub(super) fn follow_saves(&mut self, now: Time) {
        let late =
            self.workers.iter().filter(|(_, it)| matches!(it.save, Save::Due(t) if t <= now));
        let late: Vec<WorkerId> = late.map(|(&worker, _)| worker).collect();
        if let (Some(progress), false) = (&self.progress, late.is_empty()) {
            let reason = format!(
                "a worker's save has not begun or stands still, with --shutdown-timeout {}",
                Span(self.grace)
            );
            let step = progress.committed;
            self.outputs.push_back(Output::Remark(Remark::NotSaved { step, reason }));
        }
        for worker in late {
            self.workers.entry(worker).and_modify(|local| local.save = Save::Over);
            self.outputs.push_back(Output::Signal(worker, Signal::KILL));
        }
        if self.last_save == LastSave::Ordered && self.save_deadline().is_none() {
            self.last_save = LastSave::Answered;
            self.outputs.push_back(Output::Saved);
        }
    }
}
