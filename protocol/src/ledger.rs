//! The one record that the store holds of a job: who leads, and the newest plans.
//!
//! Since both are in one value, the write by which an agent takes over also makes every later write
//! of the old leader fail.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Begin, Block, Contact, Epoch, Holder, NodeId, Outcome, Plan, Seat, Start, WorkerId};

/// The first byte of a stored ledger. Postcard numbers fields by position, so a change to any type
/// in it needs a new version.
const VERSION: u8 = 3;
/// The most seats in a job. It bounds what a stored ledger can unpack to.
pub const MAX_SEATS: u32 = 1 << 20;

/// Counts the writes to a store. A later write has a higher revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision(pub u64);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LedgerError {
    #[error("it has format version {0}, and this release reads version {VERSION}")]
    Version(u8),
    #[error("it is damaged")]
    Damaged,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    /// How many leaders came before this one.
    pub term: u32,
    pub leader: Contact,
    /// Oldest first. A leader may write two plans before a node has heard of the first, and then
    /// die, so a planned change keeps its parent here.
    pub plans: Vec<Arc<Plan>>,
    pub ended: Option<Outcome>,
}

impl Ledger {
    pub fn plan(&self) -> Option<&Plan> {
        self.plans.last().map(Arc::as_ref)
    }

    pub fn push(&mut self, plan: Arc<Plan>) {
        let parent = self.plans.pop().filter(|parent| plan.is_at_edge() && !parent.is_at_edge());
        self.plans = parent.into_iter().chain([plan]).collect();
    }

    /// A few bytes for each node, beyond its name and address, which are written once.
    pub fn encode(&self) -> Vec<u8> {
        let blocks = self.plan().map_or(&[][..], |plan| &plan.blocks);
        let packed = Packed {
            term: self.term,
            leader: self.leader.clone(),
            ended: self.ended.clone(),
            blocks: blocks.to_vec(),
            plans: self.plans.iter().map(|plan| PackedPlan::new(plan, blocks)).collect(),
        };
        postcard::to_extend(&packed, vec![VERSION]).expect("a vector takes any number of bytes")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, LedgerError> {
        let body = match bytes.split_first() {
            Some((&VERSION, body)) => body,
            Some((&other, _)) => return Err(LedgerError::Version(other)),
            None => return Err(LedgerError::Damaged),
        };
        let Packed { term, leader, ended, blocks, plans } =
            postcard::from_bytes(body).or(Err(LedgerError::Damaged))?;
        let plans = plans.into_iter().take(2).map(|plan| plan.unpack(&blocks).map(Arc::new));
        let plans = plans.collect::<Option<_>>().ok_or(LedgerError::Damaged)?;
        Ok(Self { term, leader, plans, ended })
    }
}

#[derive(Serialize, Deserialize)]
struct Packed {
    term: u32,
    leader: Contact,
    ended: Option<Outcome>,
    /// The newest plan's. Each holder of its parent is on a node that is still among them.
    blocks: Vec<Block>,
    plans: Vec<PackedPlan>,
}

#[derive(Serialize, Deserialize)]
struct PackedPlan {
    epoch: Epoch,
    start: Start,
    begin: Begin,
    hold: bool,
    members: Vec<Run>,
    keepers: Vec<Run>,
    leavers: Vec<Run>,
}

/// Holders on one node whose seats and workers both count up by one.
#[derive(Serialize, Deserialize)]
struct Run {
    seat: Seat,
    worker: WorkerId,
    length: u32,
    /// None for the node of the seats' block.
    node: Option<NodeId>,
}

impl PackedPlan {
    fn new(plan: &Plan, blocks: &[Block]) -> Self {
        let follows = |a: &Holder, b: &Holder| {
            (a.seat.0 + 1, a.worker.0 + 1) == (b.seat.0, b.worker.0) && a.node == b.node
        };
        let run = |holders: &[Holder]| {
            let Holder { seat, worker, ref node } = holders[0];
            let is_usual =
                blocks.get(Block::find(blocks, seat)).is_some_and(|b| b.belongs_to(node));
            Run {
                seat,
                worker,
                length: holders.len() as u32,
                node: (!is_usual).then(|| node.clone()),
            }
        };
        let runs = |holders: &[Holder]| holders.chunk_by(follows).map(run).collect();

        Self {
            epoch: plan.epoch,
            start: plan.start,
            begin: plan.begin.clone(),
            hold: plan.hold,
            members: runs(&plan.members),
            keepers: runs(&plan.keepers),
            leavers: runs(&plan.leavers),
        }
    }

    fn unpack(self, blocks: &[Block]) -> Option<Plan> {
        let runs = [&self.members, &self.keepers, &self.leavers].into_iter().flatten();
        let holders: u64 = runs.map(|run| u64::from(run.length)).sum();
        let start = self.start;
        let in_blocks: u64 = blocks.iter().map(|block| u64::from(block.size)).sum();
        let counts = [holders, in_blocks, start.seats.into()];
        if counts.iter().any(|&count| count > u64::from(MAX_SEATS))
            || start.mesh.seats() != Some(start.seats)
        {
            return None;
        }
        let holders = |runs: Vec<Run>| {
            let mut holders = Vec::new();
            for Run { seat, worker, length, node } in runs {
                seat.0.checked_add(length).filter(|&end| end <= MAX_SEATS)?;
                worker.0.checked_add(length.into())?;
                let usual =
                    || Some(blocks.get(Block::find(blocks, seat))?.node.as_ref()?.node.clone());
                let node = node.or_else(usual)?;
                holders.extend((0..length).map(|n| Holder {
                    seat: Seat(seat.0 + n),
                    worker: WorkerId(worker.0 + u64::from(n)),
                    node: node.clone(),
                }));
            }
            Some(holders)
        };
        let members = holders(self.members)?;
        Some(Plan {
            epoch: self.epoch,
            start,
            begin: self.begin,
            blocks: blocks.to_vec(),
            replicas: start.mesh.replica_axis().slices(members.iter().map(|holder| holder.seat)),
            members,
            keepers: holders(self.keepers)?,
            leavers: holders(self.leavers)?,
            hold: self.hold,
        })
    }
}
