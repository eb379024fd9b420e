//! What the leader makes of state that has no replica, and of its snapshots.

use std::collections::BTreeSet;

use super::Leader;
use crate::snapshots::{Agreed, Level, Placement, SnapshotId};
use crate::{Block, Commit, Holder, NodeId, Policy, Seat};

impl<P: Policy> Leader<P> {
    /// How many seats, from the first on, may be filled.
    pub(super) fn usable_seats(&self) -> u32 {
        let start = self.plan.start;
        self.attempt.script.constraints().map_or(start.seats, |found| found.seats(start))
    }

    fn placement(&self) -> Placement<'_> {
        Placement::new(self.roster.blocks(), self.usable_seats())
    }

    /// From the fault until all have entered, a worker may hold any mix of two steps.
    pub(super) fn is_restoring(&self) -> bool {
        self.attempt.script.snapshots().is_some()
            && (self.plan.members.is_empty() || self.attempt.members.is_changing())
    }

    /// Whether `copies` have all of the state between them.
    pub(super) fn has_all_state(&self, copies: &[Holder]) -> bool {
        if self.is_restoring() {
            return false;
        } else if !self.attempt.script.has_own_state() {
            return self.plan.has_all_state(copies);
        }
        let mut seats: Vec<Seat> = copies.iter().map(|holder| holder.seat).collect();
        seats.sort_unstable();
        seats.dedup();
        seats.len() as u32 >= self.usable_seats()
    }

    /// The node that has a record of set-up for a joiner on a new node, and whose record that is.
    pub(super) fn lender(&self, joiner: Seat) -> Option<(NodeId, Seat)> {
        if self.attempt.script.snapshots() != Some(Level::Copied) {
            return self.plan.lender(joiner).map(|it| (it.node.clone(), it.seat));
        }
        let node = self.roster.node_of(self.placement().holder_of(joiner)?)?;
        Some((node.id().clone(), joiner))
    }

    /// The neighbours of the nodes that are lost: one has their copies, and the other has none.
    pub(super) fn holders_of_last_copies(&self) -> BTreeSet<NodeId> {
        let (blocks, emptied) = (self.placement().blocks(), self.roster.emptied().iter());
        let beside = emptied.flat_map(|at| [at + 1, at + blocks.len() - 1]);
        let nodes = beside.filter_map(|at| self.roster.node_of(blocks[at % blocks.len()].first));
        nodes.map(|node| node.id().clone()).collect()
    }

    /// The newest of which the nodes of `savers` are sure to have every part.
    pub(super) fn snapshot_to_save(
        &self,
        newest: &Commit,
        savers: &[Holder],
    ) -> Option<SnapshotId> {
        let (agreed, placement) = (Agreed::of(&newest.tally), self.placement());
        let blocks = placement.blocks();
        let mut can_save = vec![false; blocks.len()];
        for at in savers.iter().map(|holder| Block::find(blocks, holder.seat)) {
            can_save
                .get_mut(at)
                .into_iter()
                .for_each(|it| *it = !self.roster.emptied().contains(&at));
        }
        let has_a_copy = |block: &Block| {
            placement.holder_of(block.first).is_some_and(|it| can_save[Block::find(blocks, it)])
        };
        let mut others = blocks.iter().zip(&can_save).filter(|(_, can)| !**can).peekable();
        match others.peek() {
            _ if agreed.wishes.level == Level::Off => None,
            None => agreed.on_own_nodes(),
            Some(_) => agreed.copied.filter(|_| others.all(|(block, _)| has_a_copy(block))),
        }
    }
}
