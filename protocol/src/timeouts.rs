//! How long the agent and the leader wait for each thing.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// How long a worker may take to answer a halt. The answer does not wait for its script.
    pub halt: Duration,
    /// How long a joiner may take to reach the loop, and a lost node's seats are kept for it.
    pub join: Duration,
    /// How long a node may be silent.
    pub node: Duration,
    /// How long a node or a worker may stand still where its loss would restart or end the job.
    pub pause: Duration,
    /// How long a node may take to return from a reboot.
    pub reboot: Duration,
    /// How long a node's first quarantine lasts.
    pub cool_down: Duration,
    /// How long the test of a pair of nodes may take.
    pub check: Duration,
    /// How long a change that is needed may wait for the store, or for a leader.
    pub store: Duration,
    /// How long the least number of nodes may take to come.
    pub rendezvous: Duration,
    /// How long more of them are waited for after that.
    pub last_call: Duration,
}

impl Timeouts {
    /// The least of `node` for each node of the job, which bounds the heartbeats that a leader serves
    /// in a second. Up to 4,096 nodes, the default is more.
    pub const NODE_FOR_EACH: Duration = Duration::from_micros(439);
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self {
            halt: seconds(10),
            join: seconds(600),
            node: Duration::from_millis(1800),
            pause: seconds(60),
            reboot: seconds(900),
            cool_down: seconds(60),
            check: seconds(30),
            store: seconds(300),
            rendezvous: seconds(600),
            last_call: seconds(30),
        }
    }
}
