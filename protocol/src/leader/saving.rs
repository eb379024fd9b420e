//! The one rule for saving: the last committed step reaches the disk before its last copy is given up.
//!
//! Every restart and every end passes through `wind_down`. A worker that fails while it lives is
//! let go only if another has its state.

use std::collections::{BTreeSet, VecDeque};

use super::roster::Status;
use super::{Attempt, Halt, Input, Leader, Output, Sequel, State};
use crate::{
    Cause, Commit, Event, Holder, News, NodeId, Notice, Order, Outcome, Policy, Progress, Request,
    Seat,
};

#[derive(Debug)]
pub(super) struct Saving {
    nodes: BTreeSet<NodeId>,
    sequel: Sequel,
    /// News that bears only on what follows.
    backlog: VecDeque<Input>,
}

impl<P: Policy> Leader<P> {
    pub(super) fn end(&mut self, outcome: Outcome) {
        self.wind_down(Sequel::End(outcome));
    }

    /// A halt comes first, in which the workers agree on the step to save.
    pub(super) fn wind_down(&mut self, sequel: Sequel) {
        match self.state {
            State::Running | State::Halting(_) if self.can_save() => {
                self.attempt.last_save.set_sequel(sequel);
                if self.is_running() {
                    self.halt();
                }
            }
            _ => self.go_on_to(sequel),
        }
    }

    pub(super) fn can_save(&self) -> bool {
        let Attempt { last_save, loop_state, .. } = &self.attempt;
        last_save.is_enabled() && loop_state.is_entered() && !loop_state.is_ending()
    }

    /// For a job that is halted. `copies` are the survivors that have the state of its newest commit.
    pub(super) fn save_before(&mut self, sequel: Sequel, halt: &Halt, mut copies: Vec<Holder>) {
        let newest = halt.newest();
        if !self.can_save() || newest.is_none() && !self.attempt.loop_state.has_opened() {
            return self.go_on_to(sequel);
        }
        let snapshot = newest.and_then(|newest| self.snapshot_to_save(newest, &copies));
        // A worker that cannot go on saves its part before it says so.
        let stranded = halt.faults().iter().filter(|it| matches!(it.cause, Cause::Stranded { .. }));
        copies.extend(
            stranded.map(|fault| &fault.holder).chain(self.attempt.last_save.savers()).cloned(),
        );
        if self.has_all_state(&copies) && !halt.is_torn() {
            self.order_all(Order::Save(newest.cloned()));
        } else if let Some(id) = snapshot {
            self.order_all(Order::SaveSnapshot(id));
        } else {
            self.order_all(Order::Discard);
            return self.go_on_to(sequel);
        }
        let has_runner = |id: &NodeId| {
            self.roster.get(id).is_some_and(|it| !matches!(it.status, Status::Left(_)))
        };
        let nodes = copies.into_iter().map(|holder| holder.node).filter(has_runner).collect();
        self.state = State::Saving(Saving { nodes, sequel, backlog: VecDeque::new() });
    }

    pub(super) fn while_saving(&mut self, input: Input) {
        let State::Saving(saving) = &mut self.state else { return };
        match input {
            Input::News(_, News::Notice(_, Notice::Progress(progress))) => {
                self.on_progress(progress)
            }
            Input::News(_, News::Notice(_, Notice::Remarked(it))) => self.emit(Event::Remarked(it)),
            Input::News(_, News::Notice(..)) | Input::Tick => {}
            Input::News(node, News::Request(number, request @ Request::ClusterStatus)) => {
                self.on_request(&node, number, request);
            }
            Input::News(node, News::Saved) => drop(saving.nodes.remove(&node)),
            input => {
                if let Input::Lost(node, ..) | Input::News(node, News::Ended(_)) = &input {
                    saving.nodes.remove(node);
                }
                saving.backlog.push_back(input);
            }
        }
    }

    pub(super) fn conclude_saving(&mut self) {
        if matches!(&self.state, State::Saving(saving) if saving.nodes.is_empty())
            && let State::Saving(saving) = std::mem::replace(&mut self.state, State::Running)
        {
            self.go_on_to(saving.sequel);
            // No worker may start before the leader knows which nodes have gone meanwhile.
            saving.backlog.into_iter().for_each(|input| self.take(input));
        }
    }

    fn go_on_to(&mut self, sequel: Sequel) {
        match sequel {
            Sequel::Restart(wait) => {
                // A node that comes now would take them for the next attempt's.
                self.attempt.departures = Default::default();
                (self.state, self.changed) = (State::Rendezvous(wait), true);
            }
            Sequel::End(mut outcome) => {
                if let Some(mut progress) = self.progress.clone() {
                    // A framework's script has saved what it wanted of its last steps.
                    if outcome == Outcome::Succeeded {
                        progress.committed = progress.resumes_at;
                    }
                    outcome = progress.judge(outcome);
                    self.emit(Event::Progress(progress));
                }
                self.record_end(outcome);
            }
        }
    }

    pub(super) fn record_end(&mut self, outcome: Outcome) {
        self.state = State::Ended;
        self.outputs.push_back(Output::End(outcome));
    }

    pub(super) fn on_progress(&mut self, told: Progress) {
        let on_disk = |known: &Progress| (known.attempt, known.resumes_at, known.has_checkpoint);
        let before = self.progress.as_ref().map(on_disk);
        let known = Progress::merge(&mut self.progress, told).clone();
        if before != Some(on_disk(&known)) {
            self.emit(Event::Progress(known));
        }
    }

    pub(super) fn on_exiting(&mut self, holder: Holder, commit: Commit) {
        let (worker, saves) = (holder.worker, self.has_last_copy(&holder));
        self.attempt.last_save.add_exiting(worker, commit);
        if saves {
            self.attempt.last_save.add_saver(holder.clone());
        }
        self.order(&holder.node, Order::Exit { worker, saves });
    }

    /// Whether a worker that has failed must live on until it has saved.
    pub(super) fn spare(&mut self, holder: &Holder, cause: &Cause) -> bool {
        let lives = matches!(
            cause,
            Cause::Hung(_)
                | Cause::SectionTimeout { .. }
                | Cause::Slow { .. }
                | Cause::Unhealthy(_)
        );
        let is_spared = lives && self.has_last_copy(holder);
        if is_spared {
            self.attempt.last_save.add_saver(holder.clone());
        }
        is_spared
    }

    fn has_last_copy(&self, holder: &Holder) -> bool {
        let is_a_copy = |seat: &Seat| {
            let held = [&self.plan.members, &self.plan.keepers].into_iter().find_map(|holders| {
                Some(holders[holders.binary_search_by_key(seat, |it| it.seat).ok()?].worker)
            });
            held.is_some_and(|worker| {
                !self.has_failed(worker) && !self.attempt.members.is_entering(*seat)
            })
        };
        // Workers often fail all at once. Each looks at the seats after its own first.
        let seats = || self.plan.start.mesh.replica_axis().group_of(holder.seat);
        let later = seats().filter(|seat| *seat > holder.seat);
        let mut others = later.chain(seats().take_while(|seat| *seat < holder.seat));
        self.can_save()
            && self.attempt.members.contains(holder.worker)
            && !self.is_restoring()
            && (self.attempt.script.has_own_state() || !others.any(|seat| is_a_copy(&seat)))
    }
}
