//! How operators' commands reach a job: through any of its agents on their own node.

mod client;
mod server;

pub use client::{Feed, Operator};
use reknit_protocol::{NodeId, Request, RunId};
use serde::{Deserialize, Serialize};
pub use server::{attend, listen};

use crate::injection::Injection;

/// Abstract names leave no file behind, and commands find them by this prefix.
const SOCKET_PREFIX: &str = "reknit-agent-";

/// A connection carries any number of these, each with its answer, until one takes it over.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Answered by `Option<Identity>`.
    Who,
    /// Answered by `Option<Status>`.
    Status,
    /// For the leader. Answered by `Option<Reply>`.
    Ask(Request),
    /// Answered by each recent event as `Some(Told)`, by a none, and by each event to come.
    Follow,
    /// Answered by `Result<(), String>`. The rest of the connection is with that node's agent.
    Via(NodeId),
    Drill(Injection),
    Bench(crate::bench::agents::Errand),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Identity {
    job: String,
    run: Option<RunId>,
    node: NodeId,
}
