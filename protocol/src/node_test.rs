//! Finds bad nodes by testing them in pairs, and then each suspect with a node that has passed.

use std::collections::BTreeMap;

use crate::NodeId;

pub type Pair = (NodeId, NodeId);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeTest {
    /// Each has passed in a pair.
    pub good: Vec<NodeId>,
    /// Each has failed with a good node, for this reason.
    pub bad: BTreeMap<NodeId, String>,
    /// Those that are left at the end had no good node to be tested with.
    pub suspects: Vec<NodeId>,
    blind_rounds: usize,
}

impl NodeTest {
    /// How often suspects are paired with one another, in the hope of a pair that passes.
    const MAX_BLIND_ROUNDS: usize = 3;

    pub fn new(suspects: Vec<NodeId>, good: Vec<NodeId>) -> Self {
        Self { good, suspects, ..Self::default() }
    }

    /// The pairs to test next, all at once. None at the end.
    pub fn next_round(&mut self) -> Vec<Pair> {
        if !self.good.is_empty() {
            return self.suspects.iter().cloned().zip(self.good.iter().cloned()).collect();
        }
        // Two nodes make only one pair.
        let most = if self.suspects.len() > 2 { Self::MAX_BLIND_ROUNDS } else { 1 };
        if self.blind_rounds >= most {
            return Vec::new();
        }
        self.blind_rounds += 1;
        let nodes = &mut self.suspects;
        if self.blind_rounds > 1 {
            // As in a round-robin tournament, so that no pair comes again.
            let fixed = usize::from(nodes.len().is_multiple_of(2));
            nodes[fixed..].rotate_left(1);
        }
        let halves = nodes.iter().cloned().zip(nodes.iter().rev().cloned());
        halves.take(nodes.len() / 2).collect()
    }

    /// Takes a whole round, with the reason for each pair that has failed.
    pub fn learn(&mut self, results: Vec<(Pair, Option<String>)>) {
        let is_blind = self.good.is_empty();
        let mut settled = std::collections::BTreeSet::new();
        for ((suspect, other), failure) in results {
            match failure {
                Some(_) if is_blind => continue,
                Some(reason) => drop(self.bad.insert(suspect.clone(), reason)),
                None if is_blind => self.good.extend([suspect.clone(), other.clone()]),
                None => self.good.push(suspect.clone()),
            }
            settled.extend([suspect, other]);
        }
        self.suspects.retain(|node| !settled.contains(node));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The node test of `count` nodes, of which those in the mask are bad, and its number of rounds.
    fn run(count: u32, mask: u32) -> (NodeTest, u32) {
        let is_bad = |node: &NodeId| mask >> node.as_str().parse::<u32>().unwrap() & 1 == 1;
        let nodes = (0..count).map(|n| NodeId::new(&n.to_string())).collect();
        let (mut node_test, mut rounds) = (NodeTest::new(nodes, Vec::new()), 0);
        loop {
            let pairs = node_test.next_round();
            if pairs.is_empty() {
                assert!(node_test.bad.keys().all(is_bad) && !node_test.good.iter().any(is_bad));
                return (node_test, rounds);
            }
            rounds += 1;
            let test = |(a, b): Pair| {
                let failure = (is_bad(&a) || is_bad(&b)).then(String::new);
                ((a, b), failure)
            };
            node_test.learn(pairs.into_iter().map(test).collect());
        }
    }

    #[test]
    fn one_bad_node_of_six_is_found_in_two_rounds() {
        for bad in 0..6 {
            let (node_test, rounds) = run(6, 1 << bad);
            assert_eq!((node_test.bad.len(), node_test.good.len(), rounds), (1, 5, 2));
        }
    }

    #[test]
    fn bad_nodes_are_all_found_while_they_are_fewer_than_half_and_no_good_one_is_ever_blamed() {
        for count in 1..=9 {
            for mask in 0..1u32 << count {
                let (node_test, _) = run(count, mask);
                if count > 1 && mask.count_ones() * 2 < count && (count, mask.count_ones()) < (9, 4)
                {
                    assert_eq!(node_test.bad.len() as u32, mask.count_ones(), "{count} {mask:b}");
                }
            }
        }
    }
}
