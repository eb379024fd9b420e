//! One vote along the tree, from the instant at which every node has its ballots.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::tree::{self, Step};
use reknit_protocol::{Ballot, Round, wire};

use super::{Costs, ONE_WAY, OVERHEAD, on_the_wire};
use crate::votes::Poll;

/// The signatures that go with each ballot.
const HEAD: usize = 72;

#[derive(Clone, Copy, Debug)]
pub struct Vote {
    /// Until the last node has the tally.
    pub time: Duration,
    /// Of the node that sends the most.
    pub bytes: usize,
}

pub fn vote(nodes: usize, seats: u32, costs: Costs) -> Vote {
    let sums = || ["loss", "fingerprint"].map(|name| (name.into(), (1.0, 1))).into();
    let own = (0..seats).map(|_| Ballot::new(Round::Step(100_000), None, sums(), vec![0; 64]));
    let (own, mut poll) = (own.reduce(Ballot::and).expect("a node has a seat"), Poll::default());
    (0..nodes).for_each(|node| poll.begin(node, own.clone()));
    let (mut clocks, mut sent) = (vec![Duration::ZERO; nodes], vec![0; nodes]);
    let (mut arrivals, mut awake) = (BTreeMap::new(), Vec::from_iter(0..nodes));
    // Half of a message's cost falls on each side.
    let half = costs.of_a_vote / 2;
    while let Some(node) = awake.pop() {
        while let Some(before @ (taken, _)) = poll.progress(node)
            && let Some(peer) = tree::steps(node, nodes).nth(taken).map(Step::peer)
            && poll.advance(node, nodes, |_| true)
        {
            if poll.progress(node).is_some_and(|(_, messages)| messages > before.1) {
                let bytes = HEAD + wire::encode(&poll.sum(node)).expect("it is small").len();
                clocks[node] += half + on_the_wire(bytes);
                sent[node] += bytes + OVERHEAD;
                arrivals.insert((node, peer), clocks[node] + ONE_WAY);
                awake.push(peer);
            } else {
                clocks[node] = clocks[node].max(arrivals[&(peer, node)]) + half;
            }
        }
    }
    assert!((0..nodes).all(|node| poll.result(node, nodes).is_some()), "the vote has ended");
    Vote {
        time: clocks.into_iter().max().unwrap_or_default(),
        bytes: sent.into_iter().max().unwrap_or(0),
    }
}
