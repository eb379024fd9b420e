//! What is done about a fault, and why.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{NodeId, Seat, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// Scale in at once, repair in the background, and grow again at a step's edge.
    Auto,
    ScaleIn,
    Repair,
    /// Reboot the worker's node. Only a policy asks for it: a decision says what is done meanwhile.
    Reboot,
    Restart,
    Stop,
    /// Do without the worker's node until it has cooled down and passed its check. Only rules name it.
    Quarantine,
    /// Do without it for good. Only rules name it.
    GiveUp,
    /// Only tell of it. A worker that has failed needs more.
    Report,
    /// The same members run the step again, with new communicators. Only reknit itself chooses it.
    Redo,
}

/// What is done to a node, beside what the job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remediation {
    Reboot,
    Quarantine,
    GiveUp,
}

impl Remediation {
    pub fn action(self) -> Action {
        match self {
            Self::Reboot => Action::Reboot,
            Self::Quarantine => Action::Quarantine,
            Self::GiveUp => Action::GiveUp,
        }
    }
}

impl Action {
    /// Those that `--on-failure` takes.
    pub const ALL: [Self; 6] =
        [Self::Auto, Self::ScaleIn, Self::Repair, Self::Reboot, Self::Restart, Self::Stop];

    pub const OF_RULES: [Self; 9] = [
        Self::Auto,
        Self::ScaleIn,
        Self::Repair,
        Self::Reboot,
        Self::Restart,
        Self::Stop,
        Self::Quarantine,
        Self::GiveUp,
        Self::Report,
    ];

    pub fn remediation(self) -> Option<Remediation> {
        [Remediation::Reboot, Remediation::Quarantine, Remediation::GiveUp]
            .into_iter()
            .find(|m| m.action() == self)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::ScaleIn => "scale-in",
            Self::Repair => "repair",
            Self::Reboot => "reboot",
            Self::Restart => "restart",
            Self::Stop => "stop",
            Self::Quarantine => "quarantine",
            Self::GiveUp => "give-up",
            Self::Report => "report",
            Self::Redo => "redo",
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
    #[error("these workers have committed nothing yet")]
    NothingCommitted,
    #[error("the loop had ended")]
    LoopEnded,
    #[error("no replica is whole")]
    NoWholeReplica,
    #[error("no live worker has the state of seat {0}")]
    StateLost(Seat),
    #[error("the snapshots of seat {0} are lost, and so is the node that had their copies")]
    CopyLost(Seat),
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
    #[error("--no-reboot is set")]
    RebootIsOff,
    #[error("--no-scale-in is set")]
    ScaleInIsOff,
    #[error("--max-reboots-at-once allows no more than {0}")]
    RebootsAtOnce(u32),
    #[error("a size of {left} would be below the least, {least}")]
    TooSmall { left: u32, least: u32 },
    #[error("the job has too few other nodes to do without node {0}")]
    NodeIsNeeded(NodeId),
    #[error("its budget of {times} in {} is spent", Span(*.window))]
    BudgetSpent { times: u32, window: Duration },
    #[error("it names no worker that could be replaced")]
    NoCulprit,
    #[error("the result may depend on the number of ranks, since {0}")]
    NotElastic(String),
    #[error("{0}, which reknit cannot recover")]
    Unrecoverable(String),
    #[error("the replicas differ")]
    ReplicasDiffer,
    #[error("{0} cannot be aborted")]
    CannotAbort(String),
    #[error("no repair has come within --join-timeout")]
    NoRepair,
    #[error("{0} restarts in a row have led to no newer checkpoint")]
    RestartsInVain(u32),
}

/// The work that each choice of `auto` would lose, as time of the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimate {
    /// Waiting loses the time until the seats are back.
    pub wait: Duration,
    pub scale_in: Duration,
    /// A step before the fault, and after a scale-in.
    pub step: Duration,
    pub smaller_step: Duration,
    /// The parts of `wait`.
    pub repair: Duration,
    pub reboot: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub action: Action,
    /// The rule that has matched, unless it was left to `--on-failure`.
    pub rule: Option<String>,
    /// The action that either asks for.
    pub wanted: Action,
    /// What stood between `wanted` and `action`, in the order that it was met.
    pub obstacles: Vec<Obstacle>,
    /// Whether a restart counts against `--max-restarts`.
    pub spends_restart: bool,
    /// It follows from a drain, and counts against nothing.
    pub is_planned: bool,
    /// What is done to a node while `action` is taken.
    pub remediation: Option<(NodeId, Remediation)>,
    /// How much of the rule's budget is spent with this, and of how much.
    pub budget: Option<(u32, u32)>,
    /// How long new workers wait before they start.
    pub delay: Duration,
    pub estimate: Option<Estimate>,
    /// How many spares there were, which rules may ask.
    pub spares: u32,
    /// Whether the nodes are tested in pairs, since the network is suspected.
    pub tests_nodes: bool,
    /// The repair takes all workers back to a snapshot.
    pub goes_back: bool,
}

impl Decision {
    pub fn new(action: Action, wanted: Action, obstacles: Vec<Obstacle>) -> Self {
        Self {
            action,
            rule: None,
            wanted,
            obstacles,
            spends_restart: false,
            is_planned: false,
            remediation: None,
            budget: None,
            delay: Duration::ZERO,
            estimate: None,
            spares: 0,
            tests_nodes: false,
            goes_back: false,
        }
    }

    /// The strongest thing that is done.
    pub fn headline(&self) -> Action {
        self.remediation.as_ref().map_or(self.action, |(_, remediation)| remediation.action())
    }

    pub fn reason(&self) -> String {
        let mut reason = match &self.rule {
            Some(rule) => format!("rule {rule:?} says {}", self.wanted),
            None => format!("--on-failure {}", self.wanted),
        };
        if let Some((spent, budget)) = self.budget {
            reason += &format!(", {spent} of its budget of {budget}");
        }
        if !self.delay.is_zero() {
            reason += &format!(", after a back-off of {}", Span(self.delay));
        }
        for (i, obstacle) in self.obstacles.iter().enumerate() {
            reason += &format!(", {} {obstacle}", if i == 0 { "but" } else { "and" });
        }
        if let Some(Estimate { wait, scale_in, .. }) = self.estimate {
            reason +=
                &format!("; waiting loses {} of work, scaling in {}", Span(wait), Span(scale_in));
        }
        reason
    }
}
