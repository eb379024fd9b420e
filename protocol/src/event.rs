//! What the leader tells people about a job.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Cause, Constraints, Decision, Epoch, Fault, Forecast, Holder, Loss, NodeId, Outcome, Plan,
    Progress, Remark, Seat, Stage,
};

/// A part of a recovery or of a join, in the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// From the last sign of life of a worker or a node until a leader knows that it is lost.
    Detect,
    /// From the fault until every survivor has said what it committed.
    Halt,
    /// Deciding, and storing the plan.
    Plan,
    /// Until the survivors' scripts have left the step and taken up the plan.
    Switch,
    /// New workers run the script's set-up.
    Start,
    /// A joiner waits for a step's edge.
    Edge,
    /// State moves, while all wait.
    Transfer,
    /// The first step afterwards.
    Step,
}

impl Phase {
    pub const ALL: [Self; 8] = [
        Self::Detect,
        Self::Halt,
        Self::Plan,
        Self::Switch,
        Self::Start,
        Self::Edge,
        Self::Transfer,
        Self::Step,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Detect => "detect",
            Self::Halt => "halt",
            Self::Plan => "plan",
            Self::Switch => "switch",
            Self::Start => "start",
            Self::Edge => "edge",
            Self::Transfer => "transfer",
            Self::Step => "step",
        }
    }
}

pub type Phases = BTreeMap<Phase, Duration>;

/// They may come from another node, so their sum may not fit.
pub fn total_of(phases: &Phases) -> Duration {
    phases.values().fold(Duration::ZERO, |total, &phase| total.saturating_add(phase))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeChange {
    Leads,
    /// It has come, and holds no seat.
    Spare,
    /// It takes seats in a running job.
    Seated,
    Draining,
    /// It does not answer, and gets this long, since the job could not go on without it.
    Silent(Duration),
    Lost(Loss),
    /// It has come back too often, and gets no seats for this long.
    CoolingDown(Duration),
    RebootFailed(String),
    /// Its seats are no longer kept for it.
    GivenUp,
    /// It gets no seats for this long, and must then pass its check.
    Quarantined {
        time: Duration,
        reason: String,
    },
    /// It gets no seats any more, for this reason.
    Barred(String),
    /// It is back from its reboot.
    Rebooted,
    /// It has cooled down, and passed its check.
    Passed,
    /// An operator has drained it, and it gets no seats until it is resumed.
    Drained,
}

/// Something is wrong with a node or a live worker, and training goes on as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    pub node: NodeId,
    pub seat: Option<Seat>,
    pub pid: Option<u32>,
    pub cause: Cause,
    /// Why no more is done, where the policy was asked.
    pub decision: Option<Decision>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Fewer than the least number of nodes are there to start.
    Waiting {
        present: u32,
        needed: u32,
    },
    Node {
        node: NodeId,
        change: NodeChange,
        seats: Vec<Seat>,
    },
    WorkerStarted {
        holder: Holder,
        pid: u32,
        warm: bool,
        joiner: bool,
    },
    Fault {
        fault: Fault,
        stage: Stage,
    },
    /// `vacant` are the seats without a member, and `ranks` the members that go on.
    Decision {
        decision: Box<Decision>,
        vacant: Vec<Seat>,
        ranks: u32,
    },
    Plan(Arc<Plan>),
    /// The first step after a fault has committed. The phases add up to the stall.
    Recovered {
        epoch: Epoch,
        step: u64,
        phases: Phases,
    },
    /// A joiner has its state and counts as a copy.
    Joined {
        epoch: Epoch,
        transfer: crate::Transfer,
        ranks: u32,
        phases: Phases,
    },
    /// The first step after joiners have entered a job that was training has committed. The phases
    /// add up to the time that the others have waited for them.
    Grown {
        epoch: Epoch,
        step: u64,
        phases: Phases,
    },
    /// The workers have found out more about their script.
    Constrained(Box<Constraints>),
    Forecast(Box<Forecast>),
    Warning(Box<Warning>),
    /// The nodes were tested in pairs. The `unknown` had no good node to be tested with.
    Tested {
        good: u32,
        bad: Vec<(NodeId, String)>,
        unknown: Vec<NodeId>,
    },
    /// The opening vote has passed, so long after the last founder's process began.
    LoopOpened(Option<Duration>),
    LoopClosed,
    /// A worker's word of a checkpoint.
    Remarked(Remark),
    /// It comes when what is on disk changes, and before the end.
    Progress(Progress),
    /// An operator wants this many ranks, and so these seats empty.
    Scaling {
        ranks: u32,
        parked: Vec<Seat>,
    },
    /// An operator on this node has stopped the job.
    StopAsked(NodeId),
    Ended(Outcome),
}
