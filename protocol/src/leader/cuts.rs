//! Broken tunnels. A node's death breaks them too, so they count only if no fault follows.

use crate::{Epoch, NodeId, Time};

const MAX_PAIRS: usize = 16_384;

#[derive(Debug)]
pub(super) struct Cuts {
    deadline: Time,
    pairs: Vec<(Epoch, NodeId, NodeId)>,
}

impl Cuts {
    pub(super) fn until(deadline: Time) -> Self {
        Self { deadline, pairs: Vec::new() }
    }

    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    pub(super) fn add(&mut self, epoch: Epoch, node: NodeId, peer: NodeId) {
        if self.pairs.len() < MAX_PAIRS {
            self.pairs.push((epoch, node, peer));
        }
    }

    pub(super) fn pairs(
        self,
        matters: impl Fn(Epoch, &NodeId, &NodeId) -> bool,
    ) -> Vec<(NodeId, NodeId)> {
        let pairs = self.pairs.into_iter().filter(|(epoch, a, b)| matters(*epoch, a, b));
        pairs.map(|(_, a, b)| (a, b)).collect()
    }
}
