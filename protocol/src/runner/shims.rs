//! What a runner does when its own workers connect, ask for something, or end.

use super::local::Local;
use super::{Output, Runner};
use crate::{
    Cause, Exit, Notice, Plan, Section, Time, ToRunner, ToWorker, Tunnel, Welcome, WorkerId,
};

impl Runner {
    pub(super) fn on_record(&mut self, worker: WorkerId, record: Option<Vec<u8>>) {
        let waiting = self.workers.get_mut(&worker).filter(|local| local.needs_record);
        let (Some(local), Some(plan)) = (waiting, &self.plan) else { return };
        (local.needs_record, local.connected) = (false, true);
        let (seat, start, ranks) = (local.holder.seat, plan.start, local.ranks);
        self.records.extend(record.clone().map(|record| (seat, record)));
        let welcome = Welcome::Joiner { seat, start, ranks, record };
        let folder = self.progress.as_ref().map(|known| ToWorker::Folder(known.folder.clone()));
        let messages = [ToWorker::Welcome(welcome)].into_iter().chain(folder);
        self.outputs.extend(messages.map(|message| Output::ToWorker(worker, message)));
    }

    pub(super) fn on_connected(&mut self, worker: WorkerId) {
        let mut tell = |message| self.outputs.push_back(Output::ToWorker(worker, message));
        let local = self.workers.get_mut(&worker).filter(|local| !local.ending);
        let (Some(local), Some(plan)) = (local, &self.plan) else { return tell(ToWorker::Dismiss) };
        if local.joiner {
            local.needs_record = true;
            return match self.records.get(&local.holder.seat).cloned() {
                None => self.tell_leader(worker, Notice::NeedsRecord),
                record => self.on_record(worker, record),
            };
        }
        local.connected = true;
        tell(ToWorker::Welcome(Welcome::Founder(Box::new(Plan::clone(plan)))));
        self.progress.iter().for_each(|known| tell(ToWorker::Folder(known.folder.clone())));
        if !self.departed.is_empty() {
            tell(ToWorker::Departed(self.departed.clone()));
        }
        if self.halted == Some(plan.epoch) {
            tell(ToWorker::Halt(plan.epoch));
        }
    }

    pub(super) fn on_exited(&mut self, worker: WorkerId, exit: Exit) {
        let Some(local) = self.workers.remove(&worker) else { return };
        if !local.ending {
            self.tell_leader(worker, Notice::Exited(exit));
        } else if self.outcome.is_some() {
            self.tell_all(&ToWorker::Departed(vec![local.holder.seat]));
        }
    }

    pub(super) fn on_message(&mut self, worker: WorkerId, message: ToRunner, now: Time) {
        let reply = |message| Output::ToWorker(worker, message);
        let Some(local) = self.workers.get_mut(&worker) else {
            return self.outputs.push_back(reply(ToWorker::Dismiss));
        };
        match message {
            ToRunner::Flush => self.outputs.push_back(reply(ToWorker::Done)),
            ToRunner::Memory { epoch, .. }
            | ToRunner::Pipe { epoch, .. }
            | ToRunner::Tunnel(Tunnel { epoch, .. })
                if Some(epoch) <= self.halted =>
            {
                self.outputs
                    .push_back(reply(ToWorker::Memory(Err(format!("epoch {epoch} is over")))));
            }
            ToRunner::Memory { epoch, name, members } => {
                self.outputs.push_back(Output::GiveMemory { worker, epoch, name, members });
            }
            ToRunner::Pipe { epoch, name } => {
                self.outputs.push_back(Output::GivePipe { worker, epoch, name });
            }
            ToRunner::Saving => self.on_saving(worker, now),
            ToRunner::Saved => self.on_saved(worker, now),
            ToRunner::Notice(Notice::Progress(progress)) => {
                let notice = Notice::Progress(progress.clone());
                local.note(&notice);
                self.on_progress(progress);
                self.tell_leader(worker, notice);
            }
            ToRunner::Remark(remark) => {
                self.outputs.push_back(Output::Remark(remark.clone()));
                self.tell_leader(worker, Notice::Remarked(remark));
            }
            ToRunner::Tunnel(tunnel) => self.outputs.push_back(Output::GiveTunnel(worker, tunnel)),
            // A script that leaves its loop when told to stop has no leader left to release it.
            ToRunner::Notice(Notice::Closed) if local.ending => {
                self.outputs.push_back(reply(ToWorker::Release));
            }
            ToRunner::Notice(_) | ToRunner::Record(..) if local.ending => {}
            ToRunner::Notice(notice) => {
                local.note(&notice);
                if let Notice::Constrained(found) = &notice {
                    let known = self.constraints.take().unwrap_or_default();
                    self.constraints = Some(known.and(*found.clone()));
                }
                self.has_job =
                    notice == Notice::HasJob || self.has_job && notice != Notice::HasNoJob;
                self.tell_leader(worker, notice);
            }
            ToRunner::Record(seat, record) => drop(self.records.insert(seat, record)),
            ToRunner::Slot(seat, slot) => {
                self.outputs.push_back(Output::GiveSlot(worker, seat, slot))
            }
            ToRunner::Barrier => local.reach_barrier(),
            ToRunner::EnterSection(section) => local.enter_section(section, now),
            ToRunner::LeaveSection => local.leave_section(),
        }
    }

    pub(super) fn open_barriers(&mut self) {
        let slowest = self.workers.values().filter_map(Local::barriers).min();
        for (&worker, local) in &mut self.workers {
            if local.pass_barrier(slowest) {
                self.outputs.push_back(Output::ToWorker(worker, ToWorker::Done));
            }
        }
    }

    pub(super) fn check_sections(&mut self, now: Time) {
        let overdue =
            self.workers.iter_mut().filter_map(|(&w, local)| Some((w, local.overdue(now)?)));
        for (worker, Section { name: section, timeout }) in overdue.collect::<Vec<_>>() {
            self.tell_leader(worker, Notice::Failing(timeout.unwrap_or_default()));
            self.tell_leader(worker, Notice::Failed(Cause::SectionTimeout { section }));
        }
    }
}
