//! The recovery protocol: its words, its messages, and the state machines of worker, runner and
//! leader.
//!
//! Nothing here does I/O, reads a clock or starts a thread. `handle` takes an input and the time,
//! and `poll` hands out what the caller must do. The same code runs in the agent, the shim and
//! the simulator.

mod decision;
mod event;
mod fault;
pub mod leader;
mod messages;
mod plan;
mod planner;
pub mod runner;
mod vote;
pub mod wire;
mod words;
pub mod worker;

pub use decision::{Action, Decision, Obstacle};
pub use event::{Event, Phase, Phases};
pub use fault::{Cause, Exit, Fault, Raised, Signal};
pub use messages::{
    FromAgent, Notice, Order, Outcome, Register, Section, Standing, ToAgent, ToRunner, ToWorker,
    Welcome, Wishes,
};
pub use plan::{Begin, Holder, Plan, Start, Transfer};
pub use planner::{Planner, Situation, Stage};
pub use vote::{Ballot, Commit, Round};
pub use words::{Epoch, NodeId, Rank, Seat, Time, WorkerId};
