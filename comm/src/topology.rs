//! Which ranks of a group share a node.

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

    /// The first rank of each other node, if this rank is the one that needs sockets to them.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        let is_gateway = self.neighbours()[0] == self.rank;
        self.nodes
            .iter()
            .map(|ranks| ranks[0])
            .filter(move |&first| is_gateway && first != self.rank)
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
