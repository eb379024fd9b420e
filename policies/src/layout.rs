//! The job at full size: its seats, their replicas and their nodes.

use reknit_protocol::{Holder, NodeId, Seat};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    #[error("a job needs at least one seat")]
    Empty,
    #[error("{seats} seats do not divide into replicas of {replica_size}")]
    Uneven { seats: usize, replica_size: usize },
}

/// Seats are numbered node by node, and each run of `replica_size` seats is a replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    nodes: Vec<NodeId>,
    replica_size: usize,
}

impl Layout {
    /// `nodes` gives each node with its number of seats.
    pub fn new(nodes: &[(NodeId, u32)], replica_size: u32) -> Result<Self, LayoutError> {
        let nodes: Vec<NodeId> = nodes
            .iter()
            .flat_map(|(node, seats)| std::iter::repeat_n(node.clone(), *seats as usize))
            .collect();
        let (seats, replica_size) = (nodes.len(), replica_size as usize);
        if seats == 0 {
            return Err(LayoutError::Empty);
        }
        if !seats.is_multiple_of(replica_size) {
            return Err(LayoutError::Uneven { seats, replica_size });
        }
        Ok(Self { nodes, replica_size })
    }

    pub fn seats(&self) -> impl ExactSizeIterator<Item = (Seat, &NodeId)> {
        self.nodes.iter().enumerate().map(|(seat, node)| (Seat(seat as u32), node))
    }

    pub fn replicas(&self) -> Vec<Vec<Seat>> {
        let seats: Vec<Seat> = self.seats().map(|(seat, _)| seat).collect();
        seats.chunks(self.replica_size).map(<[Seat]>::to_vec).collect()
    }

    /// A seat's place within its replica. Seats in the same position hold the same state.
    pub fn position(&self, seat: Seat) -> usize {
        seat.0 as usize % self.replica_size
    }

    /// The replicas whose every seat is held by one of `holders`.
    pub fn whole_replicas(&self, holders: &[Holder]) -> Vec<Vec<Seat>> {
        let held: std::collections::BTreeSet<Seat> = holders.iter().map(|h| h.seat).collect();
        let mut replicas = self.replicas();
        replicas.retain(|replica| replica.iter().all(|seat| held.contains(seat)));
        replicas
    }

    /// The first seat whose state none of `copies` has.
    pub fn lost_state(&self, copies: &[Holder]) -> Option<Seat> {
        let mut first_replica = (0..self.replica_size as u32).map(Seat);
        first_replica
            .find(|&seat| copies.iter().all(|h| self.position(h.seat) != self.position(seat)))
    }
}
