//! One worker's side of the protocol: which votes pass, and which plan its script is in.
//!
//! Two callers drive it. The link to the agent calls `handle_*` as messages come, so a halt is
//! answered whatever the script is doing. The script's thread calls the rest, and may lag.
//!
//! Plans queue up between the two, and the script goes through each of them. So every survivor
//! sees the same rounds commit and the same rounds fail, and takes the same path through its loop.

use std::collections::VecDeque;

use crate::snapshots::{Agreed, SnapshotId};
use crate::{Ballot, Begin, Commit, Epoch, Notice, Plan, Rank, Round, Sums, WorkerId};

/// What to do before a step may begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// Run the step.
    Go,
    /// Ask again after the next message.
    Wait,
    /// Vote on [`Round::Edge`], and ask again.
    Vote,
    /// The plan has changed: take it up, and ask again.
    Switched,
    /// The plan has changed: take it up, move state, vote on [`Round::Enter`], and ask again.
    Enter,
    /// The same for a worker that was no member. Where state has no replica, that is true of all,
    /// and they go back to a snapshot.
    Join,
    /// The job is ending: save the state as it stands.
    Save,
}

/// The fate of a round that a halt cut short.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Another survivor passed the vote, so it stands.
    Committed(Commit),
    /// Nobody did. The worker is now in the plan that followed the fault.
    Failed,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum VoteError {
    #[error("the epoch was halted")]
    Halted,
    #[error("rank 0 {first}, but rank {rank} {other}; every rank must take the same path")]
    Disagreement { first: Round, rank: Rank, other: Round },
}

#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    /// The plan that the script is in; none for a joiner that has yet to be named in one.
    plan: Option<Plan>,
    later: VecDeque<Plan>,
    halted: Option<Epoch>,
    /// The newest commit that the script has acted on; none while it has no state worth having.
    commit: Option<Commit>,
    /// The job has gone on without it, and its script has yet to come to the edge.
    aside: bool,
    /// The job is ending, with this commit if a leader has named one.
    parting: Option<Option<Commit>>,
    /// What it is to save in place of its state.
    snapshot_to_save: Option<SnapshotId>,
    /// The number of the commit whose update has collectives, until that has ended.
    updating: Option<u64>,
    stepped: bool,
    released: bool,
    notices: VecDeque<Notice>,
}

impl Worker {
    pub fn new(id: WorkerId, plan: Option<Plan>) -> Self {
        Self {
            id,
            plan,
            later: VecDeque::new(),
            halted: None,
            commit: None,
            aside: false,
            parting: None,
            snapshot_to_save: None,
            updating: None,
            stepped: false,
            released: false,
            notices: VecDeque::new(),
        }
    }

    pub fn handle_plan(&mut self, plan: Plan) {
        self.later.push_back(plan);
    }

    /// Stops passing votes, and only then says what is committed.
    pub fn handle_halt(&mut self, epoch: Epoch) {
        self.halted = self.halted.max(Some(epoch));
        self.notices.extend(self.updating.map(Notice::Updating));
        let mut commit = self.commit();
        for plan in &self.later {
            if let Begin::AfterFault(told) = &plan.begin {
                commit = plan.holder(self.id).map(|_| told);
            }
        }
        self.notices.push_back(Notice::Halted { epoch, commit: commit.cloned() });
    }

    /// Whatever it has committed since it was cut off counts for nothing.
    pub fn handle_set_aside(&mut self) {
        self.later.clear();
        self.aside = true;
    }

    /// Stops passing votes. No further plan will come, so `told` is the last verdict.
    pub fn handle_save(&mut self, told: Option<Commit>) {
        self.parting.get_or_insert(told);
    }

    pub fn handle_save_snapshot(&mut self, id: SnapshotId) {
        if !self.is_parting() {
            (self.parting, self.snapshot_to_save) = (Some(None), Some(id));
        }
    }

    pub fn handle_release(&mut self) {
        self.released = true;
    }

    pub fn poll(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    pub fn commit(&self) -> Option<&Commit> {
        self.commit.as_ref().filter(|_| !self.aside)
    }

    /// Whether the script's epoch is over, so that nothing more can succeed in it.
    pub fn is_halted(&self) -> bool {
        self.aside
            || self.is_parting()
            || self.plan.as_ref().is_some_and(|plan| Some(plan.epoch) <= self.halted)
    }

    pub fn is_parting(&self) -> bool {
        self.parting.is_some()
    }

    /// The step that this worker's state must stand at in a last save. None if it has no such state.
    pub fn step_to_save(&self) -> Option<u64> {
        let is_out = |plan: &Plan| !plan.is_at_edge() && plan.holder(self.id).is_none();
        let is_wanted = self.snapshot_to_save.is_none() && !self.later.iter().any(is_out);
        let own = self.commit().filter(|_| is_wanted)?;
        let told = self.parting.as_ref().and_then(Option::as_ref);
        // A leaver may be further behind than a verdict could bring it.
        let is_in_reach = told.is_none_or(|told| told.number <= own.number + 1);
        is_in_reach.then(|| told.map_or(own.next_step, |told| told.next_step.max(own.next_step)))
    }

    pub fn snapshot_to_save(&self) -> Option<SnapshotId> {
        self.snapshot_to_save
    }

    /// What its newest commit says of snapshots.
    pub fn agreed(&self) -> Agreed {
        self.commit.as_ref().map(|commit| Agreed::of(&commit.tally)).unwrap_or_default()
    }

    /// Of the step boundary at which the script stands, before `step`.
    pub fn snapshot_id(&self, step: u64) -> SnapshotId {
        let epoch = self.plan.as_ref().map_or_else(Epoch::default, |plan| plan.epoch);
        SnapshotId { epoch, commit: self.number(), step }
    }

    /// True before the vote on a step whose update has collectives, and false after that update.
    pub fn set_updating(&mut self, is_updating: bool) {
        self.updating = is_updating.then_some(self.number() + 1);
    }

    pub fn is_updating(&self) -> bool {
        self.updating.is_some()
    }

    /// The newest epoch that it has heard of.
    pub fn newest_epoch(&self) -> Epoch {
        self.later.back().or(self.plan.as_ref()).map_or_else(Epoch::default, |plan| plan.epoch)
    }

    pub fn is_member(&self) -> bool {
        !self.aside && self.plan.as_ref().is_some_and(|plan| plan.rank_of(self.id).is_some())
    }

    pub fn ballot(&self, round: Round, sums: Sums, facts: Vec<u8>) -> Ballot {
        Ballot::new(round, self.planned(), sums, facts)
    }

    /// Passes a vote, given the sum of every member's ballot.
    pub fn pass(&mut self, all: Ballot) -> Result<Commit, VoteError> {
        let Ballot { round, dissent, planned, tally, .. } = all;
        if self.is_halted() {
            return Err(VoteError::Halted);
        } else if let Some((rank, other)) = dissent {
            return Err(VoteError::Disagreement { first: round, rank, other });
        }
        let next_step = match round {
            Round::Open(step) => step,
            Round::Step(step) => step + 1,
            _ => self.commit.as_ref().map_or(0, |commit| commit.next_step),
        };
        let commit = Commit { number: self.number() + 1, next_step, round, planned, tally };
        self.act_on(commit.clone());
        Ok(commit)
    }

    /// Counts this joiner as a copy, now that it has loaded the state of its donor's `commit`.
    pub fn load(&mut self, commit: Commit) -> Result<(), VoteError> {
        if self.is_halted() {
            return Err(VoteError::Halted);
        }
        self.commit = Some(commit);
        Ok(())
    }

    /// The same once it has loaded the snapshot before `step`. `commits` are those of all members.
    pub fn go_back(&mut self, commits: Vec<Commit>, step: u64) -> Result<(), VoteError> {
        let newest = commits.into_iter().max_by_key(|it| it.number).unwrap_or_else(Commit::unknown);
        self.load(Commit { next_step: step, round: Round::Enter, planned: None, ..newest })
    }

    /// What became of the round that a halt cut short; none until the leader has said.
    pub fn verdict(&mut self) -> Option<Verdict> {
        if self.aside {
            return Some(Verdict::Failed);
        }
        let planned = self.later.iter().enumerate().find_map(|(at, plan)| match &plan.begin {
            Begin::AfterFault(told) => Some((Some(at), told)),
            _ => None,
        });
        let last = self.parting.iter().flatten().find(|told| told.number <= self.number() + 1);
        let Some((at, told)) = planned.or(last.map(|told| (None, told))) else {
            return self.is_parting().then_some(Verdict::Failed);
        };
        // A joiner that never loaded did not vote, so nothing can have passed on its behalf.
        let voted = self.commit.is_some() || told.number == 1 && self.is_founding();
        // The others may have gone on for several rounds without a leaver.
        if voted && told.number == self.number() + 1 {
            let commit = told.clone();
            // The script stays in the halted epoch, as the survivors who passed the vote do.
            self.act_on(commit.clone());
            return Some(Verdict::Committed(commit));
        }
        if let Some(at) = at {
            self.later.drain(..at);
            self.switch();
        }
        Some(Verdict::Failed)
    }

    pub fn edge(&mut self) -> Edge {
        if std::mem::take(&mut self.aside) {
            (self.plan, self.commit) = (None, None);
            self.notices.push_back(Notice::Ready);
        }
        if self.is_parting() {
            // A plan that its script has yet to see may have gone on without it.
            let is_out = self.step_to_save().is_none();
            self.commit.take_if(|_| is_out);
            return Edge::Save;
        }
        let next_is_planned = self.later.front().map(Plan::is_at_edge);
        if !self.is_member() {
            if next_is_planned.is_none() {
                return Edge::Wait;
            }
            self.switch();
            return if self.is_member() { Edge::Join } else { self.edge() };
        }
        let hold = self.plan.as_ref().is_some_and(|plan| plan.hold);
        let agreed =
            self.commit.as_ref().filter(|c| c.planned.is_some() && c.planned == self.planned());
        match (agreed.map(|commit| &commit.round), next_is_planned) {
            (Some(Round::Edge), _) => {
                self.switch();
                if self.is_member() { Edge::Enter } else { self.edge() }
            }
            (Some(_), _) => Edge::Vote,
            _ if !hold => Edge::Go,
            (None, Some(true)) => Edge::Vote,
            (None, Some(false)) => {
                self.switch();
                Edge::Switched
            }
            (None, None) => Edge::Wait,
        }
    }

    /// After the closing vote: whether the script may go on, in the plan that it is then in.
    pub fn leave(&mut self) -> bool {
        while self.released && !self.later.is_empty() {
            self.later.retain(|plan| !plan.is_at_edge());
            self.switch();
        }
        self.released
    }

    fn number(&self) -> u64 {
        self.commit.as_ref().map_or(0, |commit| commit.number)
    }

    fn is_founding(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.begin == Begin::Afresh)
    }

    fn planned(&self) -> Option<Epoch> {
        self.later.front().filter(|plan| plan.is_at_edge()).map(|plan| plan.epoch)
    }

    fn act_on(&mut self, commit: Commit) {
        let epoch = self.plan.as_ref().map_or_else(Epoch::default, |plan| plan.epoch);
        match commit.round {
            Round::Open(_) | Round::Enter => self.notices.push_back(Notice::Entered(epoch)),
            Round::Step(step) if !self.stepped => {
                self.stepped = true;
                self.notices.push_back(Notice::Stepped { epoch, step });
            }
            Round::Close { .. } => self.notices.push_back(Notice::Closed),
            _ => {}
        }
        self.commit = Some(commit);
    }

    fn switch(&mut self) {
        let Some(plan) = self.later.pop_front() else { return };
        match plan.holder(self.id) {
            None => self.commit = None,
            // A joiner takes up its plan as soon as it hears of it, which says nothing of the edge.
            Some(holder) if plan.is_joining(holder.seat) => {}
            Some(_) => self.notices.push_back(Notice::Switched(plan.epoch)),
        }
        self.stepped = false;
        self.plan = Some(plan);
    }
}
