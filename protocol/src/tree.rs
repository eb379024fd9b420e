//! The binomial tree over a group's nodes, by which all of them come to one sum.
//!
//! Each node adds the sums of its children to its own part, and asks its parent for the whole. There
//! are two roots, node 0 and the last power of two, which swap their sums. So a node has a
//! logarithmic number of peers, and the order of the additions depends only on the number of nodes.
//!
//! No node has the whole before every node has given its part, whichever of them die on the way.
//! That is all that the commit rule needs of a vote. `tests/sim/tests/vote_model.rs` checks it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Receive the sum of this child's nodes, and add it on the right.
    Hear(usize),
    /// Send the sum to the other root, and receive its. That of node 0 goes on the left.
    Swap(usize),
    /// Send the sum to this parent, and receive the whole.
    Ask(usize),
    /// Send the whole to this child.
    Tell(usize),
}

impl Step {
    pub fn peer(self) -> usize {
        let (Self::Hear(peer) | Self::Swap(peer) | Self::Ask(peer) | Self::Tell(peer)) = self;
        peer
    }
}

/// What `node` does, in order. The only node of a group does nothing.
pub fn steps(node: usize, nodes: usize) -> impl Iterator<Item = Step> {
    let top = nodes.next_power_of_two() / 2;
    let levels = if node == 0 { top.max(1) } else { node }.trailing_zeros();
    let children = (0..levels).map(move |level| node + (1 << level)).filter(move |&it| it < nodes);
    let up = match node {
        _ if nodes == 1 => None,
        _ if node == 0 || node == top => Some(Step::Swap(top - node)),
        _ => Some(Step::Ask(node - (1 << levels))),
    };
    // The child with the most nodes below it is told first.
    children.clone().map(Step::Hear).chain(up).chain(children.rev().map(Step::Tell))
}

/// The nodes that `node` exchanges anything with.
pub fn peers(node: usize, nodes: usize) -> impl Iterator<Item = usize> {
    steps(node, nodes).filter(|step| !matches!(step, Step::Tell(_))).map(Step::peer)
}

/// The tree's additions, for one that has every node's part. Each adds the second to the first.
pub fn additions(nodes: usize) -> impl Iterator<Item = (usize, usize)> {
    let strides = (0..nodes.next_power_of_two().trailing_zeros()).map(|level| 1 << level);
    strides.flat_map(move |it| (it..nodes).step_by(2 * it).map(move |right| (right - it, right)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum_below(node: usize, nodes: usize) -> String {
        steps(node, nodes).fold(node.to_string(), |sum, step| match step {
            Step::Hear(child) => format!("({sum}+{})", sum_below(child, nodes)),
            _ => sum,
        })
    }

    #[test]
    fn the_steps_and_the_additions_give_one_order() {
        for nodes in 2..70 {
            let mut sums: Vec<_> = (0..nodes).map(|node| node.to_string()).collect();
            additions(nodes).for_each(|(a, b)| sums[a] = format!("({}+{})", sums[a], sums[b]));
            let top = peers(0, nodes).last().unwrap();
            assert_eq!(sums[0], format!("({}+{})", sum_below(0, nodes), sum_below(top, nodes)));
            for node in 0..nodes {
                assert!(peers(node, nodes).count() as u32 <= (nodes - 1).ilog2() + 1);
                assert!(peers(node, nodes).all(|peer| peers(peer, nodes).any(|it| it == node)));
            }
        }
    }
}
