//! A seeded simulator of the recovery protocol: the real agents, leader, runners, workers and
//! planner, with scripts, processes, the network, the store and the clock made up.
//!
//! One seed replays a run. It brings about faults at random while checking the invariants at each
//! event, then heals them all and checks that the job ends.

mod faults;
mod network;
mod node;
pub mod scale;
mod script;
mod store;
mod world;

use reknit_protocol::{Action, Event, Outcome};
pub use world::run;

/// A bug that is put in on purpose, to show that the checks would catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    /// A worker passes a vote on its own ballot.
    SkipTheVote,
    /// A ballot from an earlier epoch counts.
    DropTheEpochCheck,
    /// The store takes every write.
    DropTheCompareAndSwap,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// With more than `max_nodes`, the rest are spares.
    pub nodes: usize,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub seats_per_node: u32,
    pub replica_size: u32,
    pub on_failure: Action,
    pub during_reboot: Action,
    pub steps: u64,
    pub faults: u32,
    pub planted: Option<Planted>,
}

impl Scenario {
    /// A layout and a policy that depend on the seed alone.
    pub fn of(seed: u64) -> Self {
        // Nodes, the least and the most that train, seats on each, and seats in a replica.
        const LAYOUTS: [(usize, u32, u32, u32, u32); 9] = [
            (1, 1, 1, 4, 1),
            (1, 1, 1, 6, 2),
            (2, 2, 2, 2, 1),
            (3, 3, 3, 1, 1),
            (3, 3, 3, 2, 1),
            (4, 3, 3, 2, 2),
            (4, 2, 4, 1, 1),
            (5, 2, 4, 2, 1),
            (4, 4, 4, 2, 4),
        ];
        use Action::{Auto, Reboot, Repair, Restart, ScaleIn};
        const ACTIONS: [(Action, Action); 7] = [
            (Auto, Auto),
            (Repair, Auto),
            (ScaleIn, Auto),
            (Reboot, Auto),
            (Reboot, Repair),
            (Auto, Auto),
            (Restart, Auto),
        ];
        let (nodes, min_nodes, max_nodes, seats_per_node, replica_size) =
            LAYOUTS[seed as usize % 9];
        let (on_failure, during_reboot) = ACTIONS[seed as usize % 7];
        Self {
            nodes,
            min_nodes,
            max_nodes,
            seats_per_node,
            replica_size,
            on_failure,
            during_reboot,
            steps: 16,
            faults: 6,
            planted: None,
        }
    }
}

pub struct Run {
    pub outcome: Outcome,
    /// What the leaders told their own nodes.
    pub events: Vec<Event>,
    /// The fewest replicas that any step was trained with.
    pub fewest_replicas: usize,
}
