//! A line of the event log, as it is written and read. Programs rely on these fields: add, but never
//! rename or remove. One that a log lacks has its default.

use std::collections::BTreeMap;

use reknit_protocol::snapshots::Level;
use reknit_protocol::{Action, Alert, Epoch, Holder, NodeId, Phase, Rank, Seat, WorkerId};
use serde::{Deserialize, Serialize};

use super::cause::CauseFields;

/// The version of the format. Fields and kinds of events may be added without a new one.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(default)]
    pub version: u32,
    #[serde(default)]
    pub time: String,
    #[serde(default)]
    pub job: String,
    #[serde(flatten)]
    pub entry: Entry,
}

impl Record {
    pub fn now(job: &str, entry: Entry) -> Self {
        let time = format!("{:.6}", jiff::Timestamp::now());
        Self { version: VERSION, time, job: job.into(), entry }
    }

    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Entry {
    Started {
        node: NodeId,
        seats: u32,
        pid: u32,
    },
    HealthSources {
        present: Vec<String>,
        absent: BTreeMap<String, String>,
        probes: Vec<String>,
        node: NodeId,
    },
    NodeNamed {
        node: NodeId,
        host: String,
    },
    Waiting {
        present: u32,
        needed: u32,
    },
    NodeLeads(NodeFields),
    NodeSpare(NodeFields),
    NodeSeated(NodeFields),
    NodeDraining(NodeFields),
    NodeDrained(NodeFields),
    NodeSilent(NodeFields),
    NodeLost(NodeFields),
    NodeCoolingDown(NodeFields),
    NodeGivenUp(NodeFields),
    NodeQuarantined(NodeFields),
    NodePassed(NodeFields),
    NodeBarred(NodeFields),
    NodeRebooted(NodeFields),
    RebootFailed(NodeFields),
    NodesTested {
        good: u32,
        bad: Vec<BadNode>,
        unknown: Vec<NodeId>,
    },
    Plan(PlanFields),
    WorkerStarted {
        seat: Seat,
        worker: WorkerId,
        node: NodeId,
        pid: u32,
        warm: bool,
        joiner: bool,
    },
    Fault(Box<FaultFields>),
    Warning(Box<WarningFields>),
    Decision {
        #[serde(flatten)]
        decision: Box<DecisionFields>,
        #[serde(default)]
        vacant: Vec<Seat>,
        #[serde(default)]
        ranks: u32,
    },
    Recovered(Stall),
    Grown(Stall),
    Joined(Join),
    Constraints(ConstraintFields),
    Forecast(ForecastFields),
    Alert {
        kind: Alert,
        step: u64,
        message: String,
    },
    Scaling {
        ranks: u32,
        parked: Vec<Seat>,
    },
    StopAsked {
        node: NodeId,
    },
    CheckpointBegun {
        step: u64,
    },
    CheckpointSaved {
        step: u64,
        path: String,
    },
    Resumed {
        step: u64,
        path: String,
    },
    CheckpointFailed {
        step: u64,
        message: String,
    },
    WentBack {
        step: u64,
        steps_redone: u64,
        from_copies: bool,
    },
    LoopOpened,
    LoopClosed,
    PolicyReloaded {
        leads: bool,
        node: NodeId,
    },
    AgentLost,
    AgentBack,
    Ended(Box<End>),
    /// A kind that a later release has added.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Entry {
    /// The node that it is about.
    pub fn node(&self) -> Option<&NodeId> {
        match self {
            Self::NodeLeads(it)
            | Self::NodeSpare(it)
            | Self::NodeSeated(it)
            | Self::NodeDraining(it)
            | Self::NodeDrained(it)
            | Self::NodeSilent(it)
            | Self::NodeLost(it)
            | Self::NodeCoolingDown(it)
            | Self::NodeGivenUp(it)
            | Self::NodeQuarantined(it)
            | Self::NodePassed(it)
            | Self::NodeBarred(it)
            | Self::NodeRebooted(it)
            | Self::RebootFailed(it) => Some(&it.node),
            Self::Started { node, .. }
            | Self::HealthSources { node, .. }
            | Self::NodeNamed { node, .. }
            | Self::WorkerStarted { node, .. }
            | Self::StopAsked { node }
            | Self::PolicyReloaded { node, .. } => Some(node),
            Self::Fault(it) => Some(&it.culprit.node),
            Self::Warning(it) => Some(&it.node),
            Self::Decision { decision, .. } => decision.node.as_ref(),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeFields {
    pub node: NodeId,
    pub seats: Vec<Seat>,
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_ms: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BadNode {
    pub node: NodeId,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Begins {
    #[default]
    Afresh,
    AfterFault,
    AtEdge,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanFields {
    pub epoch: Epoch,
    pub begins: Begins,
    pub step: Option<u64>,
    pub hold: bool,
    pub restarts: u32,
    pub members: Vec<Holder>,
    pub replicas: Vec<Vec<Seat>>,
    pub keepers: Vec<Holder>,
    pub transfers: Vec<TransferFields>,
    pub leavers: Vec<Holder>,
    pub seats: u32,
    pub mesh: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TransferFields {
    pub donor: Seat,
    pub joiner: Seat,
    #[serde(default)]
    pub other_donors: Vec<Seat>,
}

/// A worker that is lost, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Culprit {
    pub seat: Seat,
    pub rank: Option<Rank>,
    #[serde(default)]
    pub worker: WorkerId,
    pub node: NodeId,
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub cause: CauseFields,
    #[serde(default)]
    pub output: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageName {
    NoJob,
    SetUp,
    Training,
    Closed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultFields {
    #[serde(flatten)]
    pub culprit: Culprit,
    pub stage: StageName,
    pub step: Option<u64>,
}

impl FaultFields {
    /// The loss of a joiner holds nobody up.
    pub fn is_felt(&self) -> bool {
        self.culprit.rank.is_some() || self.stage != StageName::Training
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarningFields {
    pub node: NodeId,
    pub seat: Option<Seat>,
    pub pid: Option<u32>,
    pub decision: Option<DecisionFields>,
    #[serde(flatten)]
    pub cause: CauseFields,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecisionFields {
    pub action: Action,
    pub node: Option<NodeId>,
    pub meanwhile: Option<Action>,
    pub wanted: Option<Action>,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub spends_restart: bool,
    pub rule: Option<String>,
    #[serde(default)]
    pub spares: u32,
    #[serde(default)]
    pub planned: bool,
    #[serde(default)]
    pub backoff_ms: f64,
    pub estimate_ms: Option<EstimateFields>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EstimateFields {
    pub wait: f64,
    pub scale_in: f64,
    pub step: f64,
    pub smaller_step: f64,
    pub repair: f64,
    pub reboot: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stall {
    pub epoch: Epoch,
    pub step: u64,
    pub stall_ms: f64,
    pub phases_ms: BTreeMap<Phase, f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Join {
    pub epoch: Epoch,
    pub seat: Seat,
    pub donor: Seat,
    pub ranks: u32,
    pub phases_ms: BTreeMap<Phase, f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConstraintFields {
    pub not_elastic: Option<String>,
    pub ranks: Option<u32>,
    pub unrecoverable: Option<String>,
    pub cannot_join: Option<String>,
    pub replicas_differ: bool,
    pub cannot_abort: Option<String>,
    pub has_stepped: bool,
    pub own_state: Option<String>,
    pub own_state_ranks: Option<u32>,
    pub snapshots: Option<Level>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForecastFields {
    pub action: Action,
    pub reason: String,
    pub saves: bool,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutcomeName {
    Succeeded,
    Failed,
    BadInput,
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub outcome: OutcomeName,
    #[serde(default)]
    pub exit_code: u8,
    pub message: Option<String>,
    pub root_cause: Option<Culprit>,
    pub step_on_disk: Option<u64>,
    pub steps_lost: Option<u64>,
}
