//! Broken tunnels. A node's death breaks them too, so they count only if no fault follows.

use std::collections::BTreeMap;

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

    /// The node that is in most of the cuts that matter, and one that it has lost. A tie spares `own`.
    pub(super) fn worst(
        &self,
        own: &NodeId,
        matters: impl Fn(Epoch, &NodeId, &NodeId) -> bool,
    ) -> Option<(&NodeId, &NodeId)> {
        let mut counts: BTreeMap<&NodeId, (usize, &NodeId)> = BTreeMap::new();
        for (_, a, b) in self.pairs.iter().filter(|(epoch, a, b)| matters(*epoch, a, b)) {
            counts.entry(a).or_insert((0, b)).0 += 1;
            counts.entry(b).or_insert((0, a)).0 += 1;
        }
        let worst = counts.into_iter().max_by_key(|&(id, (count, _))| (count, id != own));
        worst.map(|(id, (_, peer))| (id, peer))
    }
}
