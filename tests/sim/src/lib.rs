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
pub mod story;
mod world;

use reknit_protocol::{Action, Event, Mesh, Outcome};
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
    /// A worker says that it has saved, and has not.
    SkipTheLastSave,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// With more than `max_nodes`, the rest are spares.
    pub nodes: usize,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub seats_per_node: u32,
    pub mesh: Mesh,
    /// Whether the workers save before they are ended.
    pub saves: bool,
    /// Whether the faults are those that leave memory whole: scripts raise or hang, and jobs are
    /// signalled or stopped. Then no committed step may be lost.
    pub gentle: bool,
    /// Whether workers crash and nodes report ill health too.
    pub health_issues: bool,
    /// Whether an operator drains, resumes and scales too.
    pub requests: bool,
    /// If not, each worker finds that out just before its first vote on a step.
    pub is_elastic: bool,
    pub on_failure: Action,
    pub during_reboot: Action,
    pub steps: u64,
    pub faults: u32,
    pub planted: Option<Planted>,
}

impl Scenario {
    /// A layout and a policy that depend on the seed alone.
    pub fn of(seed: u64) -> Self {
        // Nodes, the least and the most that train, seats on each, and the mesh.
        const LAYOUTS: [(usize, u32, u32, u32, &str); 11] = [
            (1, 1, 1, 4, "dp=4"),
            (1, 1, 1, 6, "dp=3,tp=2"),
            (2, 2, 2, 2, "dp=4"),
            (3, 3, 3, 1, "dp=3"),
            (3, 3, 3, 2, "dp=6"),
            (4, 3, 3, 2, "dp=3,tp=2"),
            (4, 2, 4, 1, "dp=4"),
            (5, 2, 4, 2, "dp=8"),
            (4, 4, 4, 2, "dp=2,pp=2,tp=2"),
            (5, 4, 4, 2, "pp=2,dp=2,tp=2"),
            (4, 2, 4, 1, "dp=2,pp=2"),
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
        let (nodes, min_nodes, max_nodes, seats_per_node, mesh) = LAYOUTS[seed as usize % 11];
        let (on_failure, during_reboot) = ACTIONS[seed as usize % 7];
        Self {
            nodes,
            min_nodes,
            max_nodes,
            seats_per_node,
            mesh: mesh.parse().expect("a mesh from the table"),
            saves: seed.is_multiple_of(2),
            gentle: false,
            health_issues: seed.is_multiple_of(3),
            requests: seed.is_multiple_of(5),
            // Its script takes the full size for its usual one.
            is_elastic: seed % 13 > 3 || min_nodes < max_nodes,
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
