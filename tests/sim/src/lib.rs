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
mod snapshots;
mod store;
pub mod story;
pub mod votes;
mod world;

use reknit_protocol::snapshots::Level;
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
    /// A worker goes back to its own newest snapshot, whatever the others have.
    MixTwoSteps,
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
    /// For state that has no replica: what the workers have room for.
    pub snapshots: Option<Level>,
    /// Whether each rank has state of its own, whatever the mesh says.
    pub has_own_state: bool,
    /// Whether its agents act as those of a large job do.
    pub is_large: bool,
    /// If not, a vote passes as soon as all ballots are cast.
    pub has_tree: bool,
    pub on_failure: Action,
    pub during_reboot: Action,
    pub steps: u64,
    pub faults: u32,
    pub planted: Option<Planted>,
}

/// Nodes, the least and the most that train, seats on each, and the mesh.
type Layout = (usize, u32, u32, u32, &'static str);

impl Scenario {
    /// A layout and a policy that depend on the seed alone.
    pub fn of(seed: u64) -> Self {
        const LAYOUTS: [Layout; 11] = [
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
            snapshots: None,
            has_own_state: false,
            is_large: seed % 19 < 6 && max_nodes > 1,
            has_tree: true,
            on_failure,
            during_reboot,
            steps: 16,
            faults: 6,
            planted: None,
        }
    }

    /// For a seed that has found a bug before votes had their tree. It replays that run only so.
    pub fn without_tree(self) -> Self {
        Self { has_tree: false, is_large: false, ..self }
    }

    /// The same for state that has no replica.
    pub fn with_snapshots(seed: u64) -> Self {
        const LAYOUTS: [Layout; 11] = [
            (1, 1, 1, 1, "dp=1"),
            (1, 1, 1, 2, "tp=2"),
            (1, 1, 1, 4, "dp=4"),
            (2, 2, 2, 1, "tp=2"),
            (3, 2, 2, 2, "dp=4"),
            (3, 3, 3, 1, "dp_shard=3"),
            (4, 3, 3, 1, "dp=3"),
            (4, 3, 3, 2, "pp=3,tp=2"),
            (5, 4, 4, 2, "dp=4,tp=2"),
            (3, 2, 3, 1, "dp=3"),
            (5, 2, 4, 1, "dp=4"),
        ];
        let (nodes, min_nodes, max_nodes, seats_per_node, mesh) = LAYOUTS[seed as usize % 11];
        let mesh: Mesh = mesh.parse().expect("a mesh from the table");
        let level = match seed % 17 {
            0 => Level::Off,
            1 | 2 => Level::Local,
            _ => Level::Copied,
        };
        let (snapshots, has_own_state) = (Some(level), mesh.replica_axis().size > 1);
        let layout = Self { nodes, min_nodes, max_nodes, seats_per_node, mesh, ..Self::of(seed) };
        Self { snapshots, has_own_state, is_elastic: true, ..layout }
    }
}

pub struct Run {
    pub outcome: Outcome,
    /// What the leaders told their own nodes.
    pub events: Vec<Event>,
    /// The fewest replicas that any step was trained with.
    pub fewest_replicas: usize,
    /// How many snapshots became whole checkpoints.
    pub snapshots_saved: usize,
}
