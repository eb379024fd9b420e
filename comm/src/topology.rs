//! Which ranks of a group share a node.

use reknit_protocol::tree;

#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) node: usize,
    /// The ranks of each node. Nodes are in the order of their first ranks.
    pub(crate) nodes: Vec<Vec<usize>>,
}

impl Topology {
    /// `nodes` names the node of each rank.
    pub fn new<T: Ord>(rank: usize, nodes: &[T]) -> Self {
        let (mut numbers, mut ranks) =
            (std::collections::BTreeMap::new(), Vec::<Vec<usize>>::new());
        for (member, name) in nodes.iter().enumerate() {
            let number = *numbers.entry(name).or_insert(ranks.len());
            ranks.resize(ranks.len().max(number + 1), Vec::new());
            ranks[number].push(member);
        }
        Self { rank, size: nodes.len(), node: numbers[&nodes[rank]], nodes: ranks }
    }

    /// The ranks on this rank's node.
    pub fn neighbours(&self) -> &[usize] {
        &self.nodes[self.node]
    }

    /// The first ranks of this node's peers in the tree, if this rank is the one that needs sockets
    /// to them. Only a large collective needs others.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        let peers = tree::peers(self.node, self.nodes.len()).filter(|_| self.is_gateway());
        peers.map(|node| self.nodes[node][0])
    }

    /// The same for all other nodes.
    pub fn other_gateways(&self) -> impl Iterator<Item = usize> {
        let firsts = self.nodes.iter().map(|ranks| ranks[0]);
        firsts.filter(|&first| self.is_gateway() && first != self.rank)
    }

    pub(crate) fn is_gateway(&self) -> bool {
        self.neighbours()[0] == self.rank
    }

    pub(crate) fn rank(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    pub(crate) fn spans_nodes(&self) -> bool {
        self.nodes.len() > 1
    }

    pub(crate) fn local_rank(&self, rank: usize) -> Option<usize> {
        self.neighbours().iter().position(|&neighbour| neighbour == rank)
    }

    pub(crate) fn node_of(&self, rank: usize) -> Option<usize> {
        self.nodes.iter().position(|ranks| ranks.contains(&rank))
    }
}
