//! Jobs too large to run: what a vote and the loss of a node cost, in bytes and in time.
//!
//! The leader's agent, the tree and all encoding are the real ones, and their time is measured. The
//! other nodes' answers are made up, and the network is a model.

mod recovery;
mod vote;

use std::time::Duration;

pub use recovery::{Recovery, lose_a_node};
pub use vote::{Vote, vote};

const ONE_WAY: Duration = Duration::from_micros(50);
/// Each node's, in each direction.
const BITS_PER_SECOND: f64 = 10e9;
/// What TLS, TCP, IP and Ethernet add to each write.
const OVERHEAD: usize = 100;

/// The processor time for one message, as `benches/many_nodes.py` measures it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// What the leader's agent takes for one that it sends or gets.
    pub at_the_leader: Duration,
    /// What the thread of the link takes to write it or to read it.
    pub on_a_link: Duration,
    /// What both workers and both agents take for one of a vote.
    pub of_a_vote: Duration,
}

fn on_the_wire(bytes: usize) -> Duration {
    Duration::from_secs_f64((bytes + OVERHEAD) as f64 * 8.0 / BITS_PER_SECOND)
}
