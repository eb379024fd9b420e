//! The recovery protocol: its words, its messages, and the state machines of worker, runner, agent
//! and leader.
//!
//! Nothing here does I/O, reads a clock or starts a thread. `handle` takes an input and the time,
//! and `poll` hands out what the caller must do. The same code runs in the agent, the shim and
//! the simulator.

pub mod agent;
mod constraints;
mod decision;
mod detector;
mod event;
mod fault;
mod health;
pub mod leader;
mod ledger;
mod mesh;
mod messages;
mod node;
mod node_test;
mod operator;
mod plan;
mod plan_change;
mod planner;
mod policy;
mod progress;
mod progress_page;
pub mod runner;
pub mod snapshots;
mod timeouts;
pub mod tree;
mod vote;
pub mod wire;
mod words;
pub mod worker;

pub use constraints::{Constraints, Forecast};
pub use decision::{Action, Decision, Estimate, Obstacle, Remediation};
pub use detector::{Detector, Seen};
pub use event::{Event, NodeChange, Phase, Phases, Warning, total_of};
pub use fault::{Cause, Exit, Fault, LOST_PEER, Raised, Signal};
pub use health::{HealthIssue, Need, Source};
pub use ledger::{Ledger, LedgerError, MAX_SEATS, Revision};
pub use mesh::{Axis, Dimension, Mesh, MeshError};
pub use messages::{
    Alert, FromAgent, Hello, Introduction, News, NodeSnapshot, Notice, Order, Outcome, Overrides,
    PairTest, Patience, PeerMessage, Query, Register, Remark, Section, ToAgent, ToRunner, ToWorker,
    Tunnel, Welcome,
};
pub use node::{
    Address, Backend, Block, Contact, JobConfig, Loss, Profile, Rendezvous, StoreAddress,
};
pub use operator::{
    Activity, ClusterStatus, NodeReport, NodeState, Reply, Request, SeatReport, SeatState, Strike,
};
pub use plan::{Begin, Holder, Place, Plan, Start, Transfer};
pub use plan_change::PlanChange;
pub use planner::Planner;
pub use policy::{Bar, NodeRecord, Policy, Refill, Situation, Stage};
pub use progress::Progress;
pub use progress_page::{
    Awaits, Call, Doing, Finding, Hang, HangKind, HangVerdict, Limits, Pace, Part, ProgressPage,
    StallReport,
};
pub use timeouts::Timeouts;
pub use vote::{Ballot, Commit, Round, Sums, Tally};
pub use words::{Epoch, LinkId, NodeId, Rank, RunId, Seat, Span, Time, WorkerId};
