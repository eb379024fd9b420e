//! Votes on their way: each node's first member adds up its node's ballots, and takes the real steps
//! of the tree.

use std::collections::BTreeMap;

use reknit_protocol::Ballot;
use reknit_protocol::tree::{self, Step};

/// One vote, among nodes that are known by their places in the tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Poll {
    /// For each node that has begun: how many steps it has taken, and its sum so far.
    nodes: BTreeMap<usize, (usize, Ballot)>,
    /// By the nodes that they go from and to.
    sent: BTreeMap<(usize, usize), Ballot>,
}

impl Poll {
    pub fn has_begun(&self, node: usize) -> bool {
        self.nodes.contains_key(&node)
    }

    pub fn begin(&mut self, node: usize, own: Ballot) {
        self.nodes.insert(node, (0, own));
    }

    /// A node's place in the vote: its steps, and what it has sent.
    pub fn progress(&self, node: usize) -> Option<(usize, usize)> {
        Some((self.nodes.get(&node)?.0, self.sent.range((node, 0)..(node + 1, 0)).count()))
    }

    /// Has `node` send or receive one message. False if it has to wait, or is done.
    pub fn advance(&mut self, node: usize, nodes: usize, hears: impl Fn(usize) -> bool) -> bool {
        let Some((taken, sum)) = self.nodes.get_mut(&node) else { return false };
        let Some(step) = tree::steps(node, nodes).nth(*taken) else { return false };
        let peer = step.peer();
        if !matches!(step, Step::Hear(_)) && !self.sent.contains_key(&(node, peer)) {
            self.sent.insert((node, peer), sum.clone());
            *taken += usize::from(matches!(step, Step::Tell(_)));
            return true;
        }
        let Some(theirs) = self.sent.get(&(peer, node)).filter(|_| hears(peer)).cloned() else {
            return false;
        };
        *sum = match step {
            Step::Ask(_) => theirs,
            _ if peer < node => theirs.and(sum.clone()),
            _ => sum.clone().and(theirs),
        };
        *taken += 1;
        true
    }

    /// What `node` has so far.
    pub fn sum(&self, node: usize) -> Option<&Ballot> {
        Some(&self.nodes.get(&node)?.1)
    }

    /// The same once it has taken all of its steps.
    pub fn result(&self, node: usize, nodes: usize) -> Option<&Ballot> {
        let (taken, sum) = self.nodes.get(&node)?;
        (*taken == tree::steps(node, nodes).count()).then_some(sum)
    }
}
