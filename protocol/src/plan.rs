//! The plan: an immutable record of who holds each seat and who gives state to whom.

use serde::{Deserialize, Serialize};

use crate::{Block, Commit, Contact, Epoch, Mesh, NodeId, Rank, RunId, Seat, WorkerId};

/// A worker in its seat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub seat: Seat,
    pub worker: WorkerId,
    pub node: NodeId,
}

/// One copy of the state, from a live worker to one that lacks it. A joiner that is its own donor
/// takes its state from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub donor: Seat,
    pub joiner: Seat,
    /// Further donors, which each give a share of a large state.
    pub others: [Option<Seat>; 3],
}

impl Transfer {
    pub fn from_snapshot(seat: Seat) -> Self {
        Self { donor: seat, joiner: seat, others: [None; 3] }
    }

    pub fn is_from_snapshot(&self) -> bool {
        self.donor == self.joiner
    }

    pub fn other_donors(&self) -> impl Iterator<Item = Seat> {
        self.others.into_iter().flatten()
    }
}

/// What stays the same from one start of all workers to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub run: RunId,
    /// How many times all workers were started before.
    pub attempt: u32,
    /// The number of seats at full size.
    pub seats: u32,
    /// It fits that number.
    pub mesh: Mesh,
    /// How much of `--max-restarts` is spent.
    pub restarts: u32,
    pub max_restarts: u32,
}

impl Start {
    /// Whether workers of the one can train with workers of the other.
    pub fn is_same_attempt(self, other: Self) -> bool {
        (self.run, self.attempt) == (other.run, other.attempt)
    }
}

/// Where a worker's node stands in the job, as the worker's environment tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub block: u32,
    pub first_seat: Seat,
    /// For a founder those that start, and for a joiner the full size.
    pub nodes: u32,
    pub seats: u32,
}

/// When and how a plan takes over from its parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Begin {
    /// Every older worker ends, and the members start from the script's first line.
    #[default]
    Afresh,
    /// The parent was halted. The survivors go on from this commit, the newest that any had.
    AfterFault(Commit),
    /// The members switch together at a step's edge, and state moves there.
    AtEdge(Vec<Transfer>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub epoch: Epoch,
    pub start: Start,
    pub begin: Begin,
    /// The full layout, node by node.
    pub blocks: Vec<Block>,
    /// The workers that train, in seat order, which is also rank order.
    pub members: Vec<Holder>,
    /// The members' seats, one list for each replica. Only whole replicas are members.
    pub replicas: Vec<Vec<Seat>>,
    /// When no replica is whole, the workers that keep the state until one is. Before a job goes
    /// back to a snapshot, these are all of its survivors.
    pub keepers: Vec<Holder>,
    /// The parent's members that are drained. They train until the edge at which this plan begins.
    pub leavers: Vec<Holder>,
    /// No step may begin: the members wait at the next edge for a later plan.
    pub hold: bool,
}

impl Plan {
    /// No two plans of a job have the same.
    pub fn id(&self) -> (RunId, Epoch) {
        (self.start.run, self.epoch)
    }

    /// Whether a node that has the plan of that id needs this one.
    pub fn is_news_after(&self, known: Option<(RunId, Epoch)>) -> bool {
        known.is_none_or(|(run, epoch)| run != self.start.run || epoch < self.epoch)
    }

    pub fn rank_of(&self, worker: WorkerId) -> Option<Rank> {
        self.members.iter().position(|h| h.worker == worker).map(|rank| Rank(rank as u32))
    }

    /// Every worker that the plan names.
    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.members.iter().chain(&self.keepers)
    }

    pub fn holder(&self, worker: WorkerId) -> Option<&Holder> {
        self.holders().find(|h| h.worker == worker)
    }

    /// Whether `copies` have the state of every position in a replica between them.
    pub fn has_all_state(&self, copies: &[Holder]) -> bool {
        let axis = self.start.mesh.replica_axis();
        let mut has = vec![false; (self.start.seats / axis.size).max(1) as usize];
        copies.iter().for_each(|holder| has[axis.group_number(holder.seat) as usize] = true);
        !has.contains(&false)
    }

    /// The holder whose record of set-up a joiner on a new node replays.
    pub fn lender(&self, joiner: Seat) -> Option<&Holder> {
        let position = |seat| self.start.mesh.replica_axis().group_number(seat);
        self.holders().find(|it| position(it.seat) == position(joiner) && !self.is_joining(it.seat))
    }

    /// The seats whose snapshots `node` keeps.
    pub fn seats_on(&self, node: &NodeId) -> Option<&Block> {
        self.blocks.iter().find(|block| block.belongs_to(node))
    }

    pub fn contact(&self, node: &NodeId) -> Option<&Contact> {
        self.blocks.iter().flat_map(|block| &block.node).find(|contact| contact.node == *node)
    }

    pub fn transfers(&self) -> &[Transfer] {
        match &self.begin {
            Begin::AtEdge(transfers) => transfers,
            _ => &[],
        }
    }

    /// Whether the holder of `seat` gets its state from a donor as this plan begins.
    pub fn is_joining(&self, seat: Seat) -> bool {
        self.transfers().iter().any(|t| t.joiner == seat)
    }

    /// Until a planned change is entered, its parent's epoch is in use too.
    pub fn oldest_epoch_in_use(&self) -> Epoch {
        Epoch(self.epoch.0.saturating_sub(u64::from(self.is_at_edge())))
    }

    pub fn is_at_edge(&self) -> bool {
        matches!(self.begin, Begin::AtEdge(_))
    }
}
