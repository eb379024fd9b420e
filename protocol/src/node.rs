//! A node as the rest of its job knows it, and the settings by which nodes meet.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Action, Mesh, NodeId, Seat, Start};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// How to reach one agent. The only node of a job has no address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub node: NodeId,
    /// Where it listens for other agents, should it lead.
    pub address: Address,
    /// Where it listens for the native plane, on the same host.
    pub data_port: u16,
    /// A random number, by which an agent that has started again differs from the one before.
    pub instance: u32,
}

/// The seats that one node holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    pub first: Seat,
    pub size: u32,
    /// The node that has them, or that is expected back for them.
    pub node: Option<Contact>,
}

impl Block {
    pub fn seats(&self) -> impl Iterator<Item = Seat> + use<> {
        (self.first.0..self.first.0.saturating_add(self.size)).map(Seat)
    }

    pub fn belongs_to(&self, node: &NodeId) -> bool {
        self.node.as_ref().is_some_and(|contact| contact.node == *node)
    }

    /// The index of the block that has `seat`, among blocks in seat order.
    pub fn find(blocks: &[Self], seat: Seat) -> usize {
        blocks.partition_point(|block| block.first <= seat).saturating_sub(1)
    }
}

/// The settings that must be equal on all nodes, since any of them may come to lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobConfig {
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub on_failure: Action,
    /// `Auto` or `Repair`.
    pub during_reboot: Action,
    /// None allows a job with checkpoints to restart for as long as it makes progress.
    pub max_restarts: Option<u32>,
    pub mesh: Mesh,
    /// The nodes meet for `reknit check`, and train nothing.
    pub only_checks: bool,
}

impl JobConfig {
    /// Whether they differ at most in what a reload of the policy may change.
    pub fn is_same_layout(self, other: Self) -> bool {
        let layout = |job_config: Self| {
            (job_config.min_nodes, job_config.max_nodes, job_config.mesh, job_config.only_checks)
        };
        layout(self) == layout(other)
    }

    pub fn flags(self) -> [String; 6] {
        let Self {
            min_nodes,
            max_nodes,
            on_failure,
            during_reboot,
            max_restarts,
            mesh,
            only_checks,
        } = self;
        [
            format!("--nnodes {min_nodes}:{max_nodes}"),
            format!("--on-failure {on_failure}"),
            format!("--during-reboot {during_reboot}"),
            max_restarts.map_or("no --max-restarts".into(), |n| format!("--max-restarts {n}")),
            format!("--mesh {mesh}"),
            format!("`reknit {}`", if only_checks { "check" } else { "run" }),
        ]
    }
}

/// What a node offers its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub contact: Contact,
    pub seats: u32,
    /// The block that it asks for: its `--node-rank`, or the one it had before a reboot.
    pub wants: Option<u32>,
    pub job_config: JobConfig,
    pub can_reboot: bool,
    /// A checksum of the rest of its policy, which counts only while it leads.
    pub policy: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    /// The embedded store, on the node of rank 0.
    Static,
    /// The embedded store, on whichever host the endpoint names.
    Dynamic,
    Etcd,
    /// The API server of the agent's own pod.
    Kubernetes,
}

/// Where and how the nodes of a job meet. It holds no secret, so a runner may tell its agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rendezvous {
    pub job: String,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub backend: Backend,
    /// Only etcd has more than one. For Kubernetes, the agent fills it in.
    pub endpoints: Vec<Address>,
    /// For etcd: whether it speaks TLS, and what its keys begin with.
    pub https: bool,
    pub prefix: String,
    pub node_rank: Option<u32>,
    pub local_addr: Option<String>,
    /// Whether this node starts the embedded store, where the user has said.
    pub is_host: Option<bool>,
    /// How long the least number of nodes may take to come.
    pub timeout: Duration,
    /// How long more of them are waited for after that.
    pub last_call: Duration,
}

/// Where the workers of one attempt find PyTorch's own store: `MASTER_ADDR` and `MASTER_PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreAddress {
    pub start: Start,
    pub address: Address,
    /// The runner there serves it, so rank 0 need not.
    pub hosted: bool,
}

/// How a node was lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Closed,
    Silent,
    /// The leader hears it, but this node does not.
    CutOff(NodeId),
    /// It led the job until another took over.
    Deposed,
    Missing,
    Drained,
    Rebooting,
    OutOfMemory,
}

/// Completes a sentence whose subject is the node.
impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => write!(f, "closed its connection"),
            Self::Silent => write!(f, "fell silent"),
            Self::CutOff(peer) => write!(f, "is cut off from node {peer}"),
            Self::Deposed => write!(f, "led the job, and is gone"),
            Self::Missing => write!(f, "did not report to the new leader"),
            Self::Drained => write!(f, "was drained"),
            Self::Rebooting => write!(f, "is being rebooted"),
            Self::OutOfMemory => {
                write!(f, "had its runner killed by the kernel for lack of memory")
            }
        }
    }
}
