//! What is done about a fault, and why.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{NodeId, Seat};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Scale in at once, repair in the background, and grow again at a step's edge.
    Auto,
    ScaleIn,
    Repair,
    /// Reboot the worker's node. Only wishes name it: a decision says what is done meanwhile.
    Reboot,
    Restart,
    Stop,
}

impl Action {
    pub const ALL: [Self; 6] =
        [Self::Auto, Self::ScaleIn, Self::Repair, Self::Reboot, Self::Restart, Self::Stop];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::ScaleIn => "scale-in",
            Self::Repair => "repair",
            Self::Reboot => "reboot",
            Self::Restart => "restart",
            Self::Stop => "stop",
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Why an action could not be taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Obstacle {
    #[error("the script has no reknit.Job")]
    NoJob,
    #[error("nothing was committed yet")]
    NothingCommitted,
    #[error("the loop had ended")]
    LoopEnded,
    #[error("no replica is whole")]
    NoWholeReplica,
    #[error("no live worker has the state of seat {0}")]
    StateLost(Seat),
    #[error("a survivor cannot go on")]
    Stranded,
    #[error("step {step} failed {times} times running")]
    NoProgress { step: u64, times: u32 },
    #[error("the script itself failed {0} times within an hour")]
    TooManyErrors(u32),
    #[error("seat {0} cannot be filled")]
    JoinRefused(Seat),
    #[error("{times} joiners in a row failed to take seat {seat}")]
    JoinFailed { seat: Seat, times: u32 },
    #[error("it failed in the same way before the last restart, so retries cannot help")]
    SameMistake,
    #[error("--max-restarts {0} allows no more")]
    RestartsSpent(u32),
    #[error("node {0} has no reboot action")]
    NoRebootAction(NodeId),
    #[error("a reboot cannot mend the script's own failure")]
    ScriptsOwnFault,
    #[error("node {0} is out of reach")]
    OutOfReach(NodeId),
    #[error("node {0} has the last copy of the state")]
    LastCopy(NodeId),
    #[error("node {node} was rebooted {times} times within an hour")]
    TooManyReboots { node: NodeId, times: u32 },
    #[error("the nodes have changed")]
    NodesChanged,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub action: Action,
    /// The action that `--on-failure` asks for.
    pub wanted: Action,
    /// What stood between `wanted` and `action`, in the order that it was met.
    pub obstacles: Vec<Obstacle>,
    /// Whether a restart counts against `--max-restarts`.
    pub spends_restart: bool,
    /// The node that is rebooted while `action` is taken.
    pub reboot: Option<NodeId>,
}

impl Decision {
    pub fn reason(&self) -> String {
        let mut reason = format!("--on-failure {}", self.wanted);
        for (i, obstacle) in self.obstacles.iter().enumerate() {
            reason += &format!(", {} {obstacle}", if i == 0 { "but" } else { "and" });
        }
        reason
    }
}
