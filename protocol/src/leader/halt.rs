//! One halt: who has failed, who has answered, and the newest commit that any of them knows.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Commit, Epoch, Fault, Holder, Round, Signal, Time, WorkerId};

#[derive(Debug)]
pub(super) struct Halt {
    began: Time,
    deadline: Time,
    faults: Vec<Fault>,
    lost: BTreeSet<WorkerId>,
    silent: BTreeSet<WorkerId>,
    /// For each survivor that has answered, whether it has state.
    answers: BTreeMap<WorkerId, bool>,
    /// Once any worker has passed a vote, all have cast it. So this stands even if that one dies.
    newest: Option<Commit>,
    /// The lowest number among the answers' commits.
    oldest: u64,
    /// The oldest commit whose update the halt has cut short on some worker.
    updating: Option<u64>,
    /// A drain that the job cannot train through has begun this halt, with that signal.
    drain: Option<Signal>,
    /// The failed communicator that has begun it.
    broken: Option<Box<Fault>>,
}

impl Halt {
    pub(super) fn new(asked: BTreeSet<WorkerId>, deadline: Time, now: Time) -> Self {
        Self {
            began: now,
            deadline,
            faults: Vec::new(),
            lost: BTreeSet::new(),
            silent: asked,
            answers: BTreeMap::new(),
            newest: None,
            oldest: u64::MAX,
            updating: None,
            drain: None,
            broken: None,
        }
    }

    pub(super) fn began(&self) -> Time {
        self.began
    }

    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    pub(super) fn extend(&mut self, deadline: Time) {
        self.deadline = deadline;
    }

    pub(super) fn drain(&self) -> Option<Signal> {
        self.drain
    }

    pub(super) fn set_drain(&mut self, signal: Signal) {
        self.drain = Some(signal);
    }

    pub(super) fn set_broken(&mut self, fault: Fault) {
        self.broken = Some(Box::new(fault));
    }

    /// The first is the root cause. A death breaks communicators too, so one counts only alone.
    pub(super) fn faults(&self) -> &[Fault] {
        let broken = self.broken.as_deref().filter(|_| self.faults.is_empty());
        broken.map_or(&self.faults, std::slice::from_ref)
    }

    /// The workers that have failed, and live on to save.
    pub(super) fn spared(&self) -> Vec<Holder> {
        let failed = self.faults.iter().map(|fault| &fault.holder);
        failed.filter(|holder| !self.has_lost(holder.worker)).cloned().collect()
    }

    /// A worker that `is_spared` answers the halt all the same, since it may have the newest commit.
    pub(super) fn add_fault(&mut self, fault: Fault, is_spared: bool, its: Option<Commit>) {
        let worker = fault.holder.worker;
        self.faults.push(fault);
        if !is_spared {
            self.answers.remove(&worker);
            self.silent.remove(&worker);
            self.lost.insert(worker);
        }
        self.learn(its);
    }

    pub(super) fn add_answer(&mut self, worker: WorkerId, commit: Option<Commit>) {
        if self.silent.remove(&worker) {
            self.answers.insert(worker, commit.is_some());
            self.learn(commit);
        }
    }

    pub(super) fn add_updating(&mut self, commit: u64) {
        self.updating = self.updating.into_iter().chain([commit]).min();
    }

    /// Whether some survivor has only a part of a committed update.
    pub(super) fn is_torn(&self) -> bool {
        self.updating.zip(self.newest()).is_some_and(|(cut, newest)| cut <= newest.number)
    }

    pub(super) fn stop_waiting_for(&mut self, worker: WorkerId) {
        self.silent.remove(&worker);
    }

    pub(super) fn drop_answer(&mut self, worker: WorkerId) {
        self.answers.remove(&worker);
    }

    pub(super) fn drop_answers(&mut self, of: impl Fn(WorkerId) -> bool) {
        self.answers.retain(|&worker, _| !of(worker));
    }

    pub(super) fn has_lost(&self, worker: WorkerId) -> bool {
        self.lost.contains(&worker)
    }

    pub(super) fn waits_for(&self, worker: WorkerId) -> bool {
        self.silent.contains(&worker)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.silent.is_empty()
    }

    pub(super) fn survivors(&self) -> usize {
        self.answers.len()
    }

    /// None for a worker that has not answered.
    pub(super) fn has_state(&self, worker: WorkerId) -> Option<bool> {
        self.answers.get(&worker).copied()
    }

    pub(super) fn newest(&self) -> Option<&Commit> {
        self.newest.as_ref()
    }

    /// Whether the vote at the edge of `epoch` is sure not to have passed.
    pub(super) fn is_before_edge_of(&self, epoch: Epoch) -> bool {
        self.newest.as_ref().is_some_and(|newest| {
            let is_that_vote = newest.round == Round::Edge && newest.planned == Some(epoch);
            !is_that_vote && newest.number <= self.oldest + 1
        })
    }

    fn learn(&mut self, commit: Option<Commit>) {
        let number = |commit: &Option<Commit>| commit.as_ref().map(|commit| commit.number);
        self.oldest = self.oldest.min(number(&commit).unwrap_or(u64::MAX));
        if number(&commit) > number(&self.newest) {
            self.newest = commit;
        }
    }
}
