//! A stand-in for a training script and its shim. It drives the real worker state machine in the
//! order that the shim does, one move at a time, and checks each commit that it acts on.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use reknit_protocol::snapshots::{Level, SnapshotId};
use reknit_protocol::worker::{Edge, Verdict, VoteError, Worker};
use reknit_protocol::{
    Ballot, Cause, Commit, Constraints, Epoch, Holder, Notice, Plan, Round, RunId, Seat, Start,
    Sums, ToRunner, WorkerId,
};

use crate::snapshots::{Around, Mail, Memory, Snapshots};
use crate::votes::Poll;
use crate::{Planted, Scenario};

/// A vote, by run, epoch and number.
type Vote = (RunId, Epoch, u64);
/// The model: each step that was applied to it, with the epoch in which it was trained.
pub(crate) type State = Vec<(u64, Epoch)>;
/// Whether what a holder has sent in a plan's epoch reaches this worker.
pub(crate) type Reach<'a> = &'a dyn Fn(&Plan, &Holder) -> bool;

/// What workers can see of one another: the ballots of each vote, and state on its way.
#[derive(Default)]
pub(crate) struct StatusCache {
    ballots: BTreeMap<Vote, BTreeMap<Seat, Ballot>>,
    polls: BTreeMap<Vote, Poll>,
    offers: BTreeMap<(RunId, Epoch, Seat), (Commit, State)>,
    cast: usize,
    /// For each attempt: how many steps each worker has committed, and the positions saved at each.
    committed: BTreeMap<(u32, WorkerId), u64>,
    disk: BTreeMap<(u32, u64), BTreeSet<u32>>,
    /// The parts that each snapshot on its way to the disk still lacks.
    unsaved: BTreeMap<(RunId, SnapshotId), BTreeSet<Seat>>,
    mail: Mail,
    pub(crate) planted: Option<Planted>,
    pub(crate) has_tree: bool,
}

impl StatusCache {
    /// For an attempt that is over, in which no fault has destroyed a worker's memory. The loop
    /// saves its `last` step by itself.
    pub(crate) fn assert_saved(&self, Start { attempt, seats, mesh, .. }: Start, last: u64) {
        let committed = self.committed.iter().filter(|((of, _), _)| *of == attempt);
        let step = committed.map(|(_, steps)| *steps).max().unwrap_or(0);
        let mut saved = self.disk.range((attempt, step)..(attempt + 1, 0));
        let is_whole =
            |parts: &BTreeSet<u32>| parts.len() as u32 == seats / mesh.replica_axis().size;
        assert!(
            [0, last].contains(&step) || saved.any(|(_, parts)| is_whole(parts)),
            "invariant 11: step {step} is given up, and is not on disk"
        );
    }

    /// A number that grows whenever there is something new to see.
    pub(crate) fn posts(&self) -> usize {
        self.cast + self.offers.len() + self.mail.posts()
    }

    pub(crate) fn snapshots_saved(&self) -> usize {
        self.unsaved.values().filter(|parts| parts.is_empty()).count()
    }
}

enum Place {
    SetUp,
    AtEdge,
    Entering,
    /// It is to finish its snapshot, and then vote.
    Copying(Round),
    Restoring,
    Voting(Round),
    AwaitingVerdict(Round),
    Closed,
    /// It has saved, and waits to be ended.
    Parted,
    /// It has failed, and waits to hear whether it must save.
    Exiting,
    Raised,
    /// Only an order to save moves it.
    Hung,
    Done,
}

pub(crate) struct Script {
    id: WorkerId,
    pub(crate) worker: Worker,
    place: Place,
    steps: u64,
    pub(crate) state: State,
    /// For each step that it applied itself, how many replicas trained.
    pub(crate) sizes: Vec<usize>,
    pub(crate) said: Vec<ToRunner>,
    is_joiner: bool,
    /// The step that the leader has said to save.
    to_save: Option<u64>,
    is_elastic: bool,
    room: Option<Level>,
    has_own_state: bool,
    snapshots: Option<Snapshots>,
    /// How many ranks there were in its last epoch.
    ranks: u32,
    /// The newest epoch in which it has held a step back, and in which it need not.
    held_back: Option<Epoch>,
    pub(crate) goes_on: Option<Epoch>,
    pub(crate) saves_at_exit: Option<bool>,
}

impl Script {
    pub(crate) fn new(
        id: WorkerId,
        plan: Option<Plan>,
        Scenario { steps, saves, is_elastic, snapshots, has_own_state, .. }: &Scenario,
    ) -> Self {
        let said = saves.then_some(ToRunner::Notice(Notice::Saves)).into_iter().collect();
        let (is_joiner, worker, place) = (plan.is_none(), Worker::new(id, plan), Place::SetUp);
        Self {
            id,
            worker,
            place,
            steps: *steps,
            state: vec![],
            sizes: vec![],
            said,
            is_joiner,
            to_save: None,
            is_elastic: *is_elastic,
            room: *snapshots,
            has_own_state: *has_own_state,
            snapshots: None,
            ranks: 0,
            held_back: None,
            goes_on: None,
            saves_at_exit: None,
        }
    }

    pub(crate) fn on_save(&mut self, told: Option<Commit>) {
        self.to_save = told.as_ref().map(|commit| commit.next_step);
        self.worker.handle_save(told);
    }

    /// Has the script raise or hang, if it stands between two steps with state. Gives whether it does.
    pub(crate) fn fail(&mut self, hangs: bool, status_cache: &mut StatusCache) -> bool {
        let is_in_script = matches!(self.place, Place::AtEdge) && self.worker.is_member();
        let Some(commit) = self.worker.commit().filter(|_| is_in_script) else { return false };
        self.said.extend((!hangs).then(|| ToRunner::Notice(Notice::Exiting(commit.clone()))));
        if hangs {
            // It may be killed, having passed a vote that nobody else has.
            let key = (self.plan().start.attempt, self.id);
            status_cache.committed.entry(key).and_modify(|steps| *steps = steps.saturating_sub(1));
        }
        self.place = if hangs { Place::Hung } else { Place::Exiting };
        true
    }

    pub(crate) fn has_raised(&self) -> bool {
        matches!(self.place, Place::Raised)
    }

    fn write(&self, status_cache: &mut StatusCache) {
        if self.worker.step_to_save().is_some()
            && self.state.len() as u64 <= self.steps
            && status_cache.planted != Some(Planted::SkipTheLastSave)
        {
            let Start { attempt, mesh, .. } = self.plan().start;
            let parts = status_cache.disk.entry((attempt, self.state.len() as u64)).or_default();
            parts.insert(mesh.replica_axis().group_number(self.seat()));
        }
    }

    fn save(&mut self, status_cache: &mut StatusCache, memory: &Memory) -> Place {
        if let Some(id) = self.worker.snapshot_to_save().filter(|_| self.worker.plan().is_some()) {
            let unsaved = status_cache.unsaved.entry((self.plan().start.run, id));
            let unsaved = unsaved.or_insert_with(|| (0..self.ranks).map(Seat).collect());
            unsaved.retain(|seat| !memory.values().any(|(it, _)| (it.seat, it.id) == (*seat, id)));
        }
        self.write(status_cache);
        if let (Some(_), Some(step)) = (self.worker.step_to_save(), self.to_save) {
            assert_eq!(
                self.state.len() as u64,
                step,
                "invariant 2: survivors save different steps"
            );
        }
        self.said.push(ToRunner::Saved);
        Place::Parted
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.place, Place::Done)
    }

    /// Makes one move. False if the script is waiting for something.
    pub(crate) fn advance(
        &mut self,
        status_cache: &mut StatusCache,
        memory: &mut Memory,
        reach: Reach<'_>,
    ) -> bool {
        let mut around =
            Around { worker: &mut self.worker, memory, mail: &mut status_cache.mail, reach };
        if self.snapshots.as_mut().is_some_and(|it| it.go_on(&mut around)) {
            return true;
        }
        let next = match &self.place {
            Place::SetUp => {
                if !self.is_joiner {
                    self.said.push(ToRunner::Record(self.seat(), vec![1]));
                }
                self.said.push(ToRunner::Notice(Notice::Ready));
                Some(if self.is_joiner {
                    Place::AtEdge
                } else {
                    self.before(Round::Open(0), status_cache, memory, reach)
                })
            }
            Place::AtEdge => self.at_edge(status_cache, memory, reach),
            Place::Copying(round) => {
                let (round, snapshots) =
                    (round.clone(), self.snapshots.as_mut().expect("it copies"));
                snapshots.finish(&self.state, &mut around);
                // The first copies are made before the loop opens.
                let waits = round == Round::Open(0) && snapshots.is_exchanging();
                if round == Round::Open(0) && !waits {
                    self.tell_of_snapshots(None);
                }
                (!waits).then_some(Place::Voting(round))
            }
            Place::Restoring => self.restore(status_cache, memory, reach),
            Place::Entering => self.enter(status_cache, reach),
            Place::Voting(round) => self.vote(round.clone(), status_cache, reach),
            Place::AwaitingVerdict(round) => {
                let (round, vote) = (round.clone(), self.next_vote());
                self.worker.verdict().map(|verdict| match verdict {
                    Verdict::Committed(commit) => self.commit(&round, vote, &commit, status_cache),
                    Verdict::Failed => self.after(&round, false),
                })
            }
            Place::Closed | Place::Hung | Place::Exiting if self.worker.is_parting() => {
                Some(self.save(status_cache, memory))
            }
            Place::Exiting => self.saves_at_exit.map(|saves| {
                if saves {
                    self.write(status_cache);
                }
                Place::Raised
            }),
            Place::Closed => self.worker.leave().then_some(Place::Done),
            Place::Parted | Place::Raised | Place::Hung | Place::Done => None,
        };
        next.map(|place| self.place = place).is_some()
    }

    fn plan(&self) -> &Plan {
        self.worker.plan().expect("a member has a plan")
    }

    fn seat(&self) -> Seat {
        self.plan().holder(self.id).expect("a member has a seat").seat
    }

    fn next_vote(&self) -> Vote {
        let number = self.worker.commit().map_or(0, |commit| commit.number) + 1;
        (self.plan().start.run, self.plan().epoch, number)
    }

    fn take_up_snapshots(&mut self) {
        self.ranks = self.plan().members.len() as u32;
        if let (Some(room), None) = (self.room, &self.snapshots) {
            self.snapshots = Some(Snapshots::new(self.plan(), self.seat(), room));
        }
    }

    fn tell_of_snapshots(&mut self, lower: Option<Level>) {
        let Some(snapshots) = &self.snapshots else { return };
        let own_state = self.has_own_state.then(|| ("it says so".into(), self.ranks));
        let found = Constraints {
            own_state,
            snapshots: lower.or(Some(snapshots.level())),
            ..Constraints::default()
        };
        self.said.push(ToRunner::Notice(Notice::Constrained(Box::new(found))));
        let guests = snapshots.guests().iter().filter(|_| lower.is_none());
        self.said.extend(guests.map(|&guest| ToRunner::Record(guest, vec![1])));
    }

    /// Begins a snapshot, if one is due before this round.
    fn before(
        &mut self,
        round: Round,
        status_cache: &mut StatusCache,
        memory: &mut Memory,
        reach: Reach<'_>,
    ) -> Place {
        self.take_up_snapshots();
        let Some(snapshots) = &mut self.snapshots else { return Place::Voting(round) };
        let is_first = round == Round::Open(0) && snapshots.level() > Level::Off;
        if is_first || self.worker.agreed().wishes.snapshot_is_due {
            let (worker, mail) = (&mut self.worker, &mut status_cache.mail);
            snapshots.begin(self.state.len() as u64, &mut Around { worker, memory, mail, reach });
        }
        Place::Copying(round)
    }

    fn restore(
        &mut self,
        status_cache: &mut StatusCache,
        memory: &mut Memory,
        reach: Reach<'_>,
    ) -> Option<Place> {
        if self.worker.is_halted() {
            return Some(Place::AwaitingVerdict(Round::Enter));
        }
        let mixes = status_cache.planted == Some(Planted::MixTwoSteps);
        let mut around =
            Around { worker: &mut self.worker, memory, mail: &mut status_cache.mail, reach };
        let Ok(state) = self.snapshots.as_mut()?.restore(mixes, &mut around)? else {
            self.tell_of_snapshots(Some(Level::Off));
            return Some(self.give_up("no snapshot is whole"));
        };
        self.state = state;
        self.tell_of_snapshots(None);
        Some(Place::Voting(Round::Enter))
    }

    fn give_up(&mut self, reason: &str) -> Place {
        self.said.push(ToRunner::Notice(Notice::Failed(Cause::Stranded { reason: reason.into() })));
        Place::Raised
    }

    fn at_edge(
        &mut self,
        status_cache: &mut StatusCache,
        memory: &mut Memory,
        reach: Reach<'_>,
    ) -> Option<Place> {
        let step = self.state.len() as u64;
        if self.worker.is_member() && step == self.steps && !self.worker.is_parting() {
            return Some(Place::Voting(Round::Close { early: false }));
        }
        match self.worker.edge() {
            Edge::Go => Some(self.before(Round::Step(step), status_cache, memory, reach)),
            Edge::Wait => None,
            Edge::Vote => Some(Place::Voting(Round::Edge)),
            Edge::Switched => Some(Place::AtEdge),
            Edge::Join if self.room.is_some() => {
                self.take_up_snapshots();
                // Until it has loaded a snapshot, it holds a state that no step has made.
                self.state = vec![(0, Epoch(0)); self.steps.min(99) as usize + 1];
                let (worker, mail) = (&mut self.worker, &mut status_cache.mail);
                self.snapshots.as_mut()?.begin_restore(&mut Around { worker, memory, mail, reach });
                Some(Place::Restoring)
            }
            Edge::Enter | Edge::Join => Some(Place::Entering),
            Edge::Save => Some(self.save(status_cache, memory)),
        }
    }

    fn enter(&mut self, status_cache: &mut StatusCache, reach: Reach<'_>) -> Option<Place> {
        if self.worker.is_halted() {
            return Some(Place::AwaitingVerdict(Round::Enter));
        }
        let (plan, seat) = (self.plan(), self.seat());
        let Some(transfer) = plan.transfers().iter().find(|t| t.joiner == seat) else {
            let commit = self.worker.commit().expect("a copy has a commit").clone();
            status_cache
                .offers
                .insert((plan.start.run, plan.epoch, seat), (commit, self.state.clone()));
            return Some(Place::Voting(Round::Enter));
        };
        let donor = plan.members.iter().find(|holder| holder.seat == transfer.donor);
        let offer = status_cache.offers.get(&(plan.start.run, plan.epoch, transfer.donor));
        let (commit, state) = offer.filter(|_| reach(plan, donor.expect("a donor is a member")))?;
        self.state.clone_from(state);
        self.worker.load(commit.clone()).expect("it is not halted");
        Some(Place::Voting(Round::Enter))
    }

    fn vote(
        &mut self,
        round: Round,
        status_cache: &mut StatusCache,
        reach: Reach<'_>,
    ) -> Option<Place> {
        if self.worker.is_halted() {
            return Some(Place::AwaitingVerdict(round));
        }
        if matches!(round, Round::Step(_)) && self.holds_back() {
            return None;
        }
        let (vote, seat) = (self.next_vote(), self.seat());
        if let Entry::Vacant(entry) = status_cache.ballots.entry(vote).or_default().entry(seat) {
            let state = self.state.iter().flat_map(|(step, epoch)| [*step as u8, epoch.0 as u8]);
            let next_step = self.state.len() as u64 + u64::from(matches!(round, Round::Step(_)));
            let sums =
                self.snapshots.as_ref().map_or_else(Sums::new, |it| it.news(&round, next_step));
            entry.insert(self.worker.ballot(round.clone(), sums, state.collect()));
            status_cache.cast += 1;
            return Some(Place::Voting(round));
        }
        let cast =
            |epoch: Epoch, seat| status_cache.ballots.get(&(vote.0, epoch, vote.2))?.get(&seat);
        let ballot = |holder: &Holder| match status_cache.planted {
            Some(Planted::DropTheEpochCheck) => {
                (0..=vote.1.0).rev().find_map(|epoch| cast(Epoch(epoch), holder.seat))
            }
            _ => cast(vote.1, holder.seat),
        };
        let sum_of = |holders: &[Holder]| {
            let each =
                holders.iter().map(|it| ballot(it).filter(|_| reach(self.plan(), it)).cloned());
            each.reduce(|sum, next| Some(sum?.and(next?)))?
        };
        let nodes: Vec<_> = self.plan().members.chunk_by(|a, b| a.node == b.node).collect();
        let node = nodes.iter().position(|it| it.iter().any(|holder| holder.seat == seat))?;
        let poll = status_cache.polls.entry(vote).or_default();
        if status_cache.has_tree && nodes[node][0].seat == seat {
            let is_new = !poll.has_begun(node);
            if is_new {
                poll.begin(node, sum_of(nodes[node])?);
            }
            let hears = |peer: usize| reach(self.plan(), &nodes[peer][0]);
            if poll.advance(node, nodes.len(), hears) || is_new {
                status_cache.cast += 1;
                return Some(Place::Voting(round));
            }
        }
        let all = match status_cache.planted {
            Some(Planted::SkipTheVote) => cast(vote.1, seat).cloned(),
            _ if status_cache.has_tree => poll.result(node, nodes.len()).cloned(),
            _ => sum_of(&self.plan().members),
        };
        match self.worker.pass(all?) {
            Ok(commit) => Some(self.commit(&round, vote, &commit, status_cache)),
            Err(VoteError::Halted) => Some(Place::AwaitingVerdict(round)),
            Err(error) => panic!("invariant 2: {error}"),
        }
    }

    /// As the shim does before each vote of a script that is not elastic.
    fn holds_back(&mut self) -> bool {
        let Plan { epoch, start, ref members, .. } = *self.plan();
        let ranks = members.len() as u32;
        let holds = !self.is_elastic && ranks < start.seats && self.goes_on < Some(epoch);
        if !self.is_elastic && self.held_back.replace(epoch) != Some(epoch) {
            let not_elastic = Some(("it says so".into(), start.seats));
            let found = Constraints { not_elastic, ..Constraints::default() };
            self.said.push(ToRunner::Notice(Notice::Constrained(Box::new(found))));
            self.said.extend(holds.then_some(ToRunner::Notice(Notice::HoldsBack { epoch, ranks })));
        }
        holds
    }

    fn commit(
        &mut self,
        round: &Round,
        vote: Vote,
        commit: &Commit,
        status_cache: &mut StatusCache,
    ) -> Place {
        assert_eq!(commit.round, *round, "invariant 2: a worker acts on another round's commit");
        assert_eq!(
            commit.tally.facts.len(),
            1,
            "invariant 2: members differ in what they committed"
        );
        let cast = status_cache.ballots.get(&vote).map_or(0, BTreeMap::len);
        assert_eq!(
            cast,
            self.plan().members.len(),
            "invariant 3: a round commits without a member"
        );
        if let Round::Step(step) = *round {
            assert_eq!(step, self.state.len() as u64, "invariant 4: a step is lost or repeated");
            self.state.push((step, vote.1));
            status_cache.committed.insert((self.plan().start.attempt, self.id), step + 1);
            self.sizes.push(self.plan().replicas.len());
        }
        self.after(round, true)
    }

    fn after(&mut self, round: &Round, committed: bool) -> Place {
        let waits = self.room.is_some() && !self.worker.is_member() && !self.worker.is_parting();
        match round {
            Round::Run(_) if waits && self.id.0.is_multiple_of(2) => {
                self.give_up("it is in job.run")
            }
            _ if !self.worker.is_member() || self.worker.is_parting() => Place::AtEdge,
            // As real scripts do, it evaluates whether or not the step committed.
            Round::Step(step) if step % 3 == 0 => Place::Voting(Round::Run("eval".into())),
            Round::Run(_) if !committed => Place::Voting(round.clone()),
            Round::Close { .. } if committed => Place::Closed,
            _ => Place::AtEdge,
        }
    }
}
