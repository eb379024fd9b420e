//! A stand-in for a training script and its shim. It drives the real worker state machine in the
//! order that the shim does, one move at a time.

use std::collections::BTreeMap;

use reknit_protocol::worker::{Edge, Verdict, VoteError, Worker};
use reknit_protocol::{Ballot, Commit, Epoch, Notice, Plan, Round, Seat, WorkerId};

/// What workers can see of one another: the ballots of each vote, and state on its way.
#[derive(Default)]
pub(crate) struct Board {
    ballots: BTreeMap<(Epoch, u64), BTreeMap<WorkerId, Ballot>>,
    offers: BTreeMap<(Epoch, Seat), (Commit, Vec<u64>)>,
    /// For each vote, what became of it. Every survivor must come to the same result.
    pub(crate) outcomes: BTreeMap<(Epoch, u64), Vec<(WorkerId, bool)>>,
}

enum Place {
    SetUp,
    AtEdge,
    Entering,
    Voting(Round),
    AwaitingVerdict(Round),
    Closed,
    Done,
}

pub(crate) struct Script {
    id: WorkerId,
    pub(crate) worker: Worker,
    place: Place,
    steps: u64,
    /// The model: the steps that have been applied to it, in order.
    pub(crate) state: Vec<u64>,
    /// For each step that it applied itself, how many replicas trained.
    pub(crate) sizes: Vec<usize>,
    pub(crate) ready: Option<Notice>,
}

impl Script {
    pub(crate) fn new(id: WorkerId, plan: Option<Plan>, steps: u64) -> Self {
        let worker = Worker::new(id, plan);
        Self { id, worker, place: Place::SetUp, steps, state: vec![], sizes: vec![], ready: None }
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.place, Place::Done)
    }

    /// Makes one move. False if the script is waiting for something.
    pub(crate) fn advance(&mut self, board: &mut Board) -> bool {
        let next = match &self.place {
            Place::SetUp => {
                self.ready = Some(Notice::Ready);
                Some(if self.worker.is_member() {
                    Place::Voting(Round::Open(0))
                } else {
                    Place::AtEdge
                })
            }
            Place::AtEdge => self.at_edge(),
            Place::Entering => self.enter(board),
            Place::Voting(round) => self.vote(round.clone(), board),
            Place::AwaitingVerdict(round) => {
                let (round, key) = (round.clone(), self.key());
                let voted = self.worker.commit().is_some();
                self.worker.verdict().map(|verdict| {
                    let committed = matches!(verdict, Verdict::Committed(_));
                    if voted {
                        board.outcomes.entry(key).or_default().push((self.id, committed));
                    }
                    self.after(&round, committed)
                })
            }
            Place::Closed => self.worker.leave().then_some(Place::Done),
            Place::Done => None,
        };
        next.map(|place| self.place = place).is_some()
    }

    fn plan(&self) -> &Plan {
        self.worker.plan().expect("a member has a plan")
    }

    fn key(&self) -> (Epoch, u64) {
        (self.plan().epoch, self.worker.commit().map_or(0, |commit| commit.number) + 1)
    }

    fn at_edge(&mut self) -> Option<Place> {
        let step = self.state.len() as u64;
        if self.worker.is_member() && step == self.steps {
            return Some(Place::Voting(Round::Close { early: false }));
        }
        match self.worker.edge() {
            Edge::Go => Some(Place::Voting(Round::Step(step))),
            Edge::Wait => None,
            Edge::Vote => Some(Place::Voting(Round::Edge)),
            Edge::Switched => Some(Place::AtEdge),
            Edge::Enter => Some(Place::Entering),
        }
    }

    fn enter(&mut self, board: &mut Board) -> Option<Place> {
        let plan = self.plan().clone();
        let seat = plan.holder(self.id).expect("a member has a seat").seat;
        let Some(transfer) = plan.transfers().iter().find(|t| t.joiner == seat) else {
            let commit = self.worker.commit().expect("a copy has a commit").clone();
            board.offers.insert((plan.epoch, seat), (commit, self.state.clone()));
            return Some(Place::Voting(Round::Enter));
        };
        if let Some((commit, state)) = board.offers.get(&(plan.epoch, transfer.donor)) {
            self.state = state.clone();
            if self.worker.load(commit.clone()).is_ok() {
                return Some(Place::Voting(Round::Enter));
            }
        }
        self.worker.is_halted().then_some(Place::AwaitingVerdict(Round::Enter))
    }

    fn vote(&mut self, round: Round, board: &mut Board) -> Option<Place> {
        if self.worker.is_halted() {
            return Some(Place::AwaitingVerdict(round));
        }
        let key = self.key();
        let cast = board.ballots.entry(key).or_default();
        if let std::collections::btree_map::Entry::Vacant(entry) = cast.entry(self.id) {
            entry.insert(self.worker.ballot(round.clone(), Vec::new()));
            return Some(Place::Voting(round));
        }
        let members = self.plan().members.iter();
        let ballots = members.map(|h| cast.get(&h.worker).cloned()).collect::<Option<_>>()?;
        match self.worker.pass(ballots) {
            Ok(_) => {
                board.outcomes.entry(key).or_default().push((self.id, true));
                Some(self.after(&round, true))
            }
            Err(VoteError::Halted) => Some(Place::AwaitingVerdict(round)),
            Err(error) => panic!("{error}"),
        }
    }

    fn after(&mut self, round: &Round, committed: bool) -> Place {
        if let (Round::Step(step), true) = (round, committed) {
            self.state.push(*step);
            self.sizes.push(self.plan().replicas.len());
        }
        match round {
            _ if !self.worker.is_member() => Place::AtEdge,
            // As real scripts do, it evaluates whether or not the step committed.
            Round::Step(step) if step % 3 == 0 => Place::Voting(Round::Run("eval".into())),
            Round::Run(_) if !committed => Place::Voting(round.clone()),
            Round::Close { .. } if committed => Place::Closed,
            _ => Place::AtEdge,
        }
    }
}
