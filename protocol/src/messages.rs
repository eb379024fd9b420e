//! What workers, runners and the leader say to one another.
//!
//! Postcard numbers variants and fields by position: a change here needs a new version in
//! [`crate::wire::VERSIONS`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Action, Cause, Commit, Epoch, Event, Exit, Holder, NodeId, Plan, Seat, Signal, Start, WorkerId,
};

/// News of one worker, on its way to the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Started {
        pid: u32,
        warm: bool,
    },
    /// The script has a `reknit.Job`.
    HasJob,
    /// It has reached the loop: a founder is about to cast the opening vote, a joiner can enter.
    Ready,
    /// The answer to a halt: the newest commit whose state it has, or will have.
    Halted {
        epoch: Epoch,
        commit: Option<Commit>,
    },
    Switched(Epoch),
    /// It passed the vote that opens the loop, or that ends a transfer of state.
    Entered(Epoch),
    /// It committed its first step of this epoch.
    Stepped {
        epoch: Epoch,
        step: u64,
    },
    /// It passed the closing vote, and waits to be released.
    Closed,
    /// It lives, but is of no more use.
    Failed(Cause),
    Exited(Exit),
}

/// From the leader to a runner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// No more votes may pass in this epoch or an earlier one. Every holder must answer.
    Halt(Epoch),
    /// Start a joiner.
    Join(Holder),
    Kill(WorkerId),
    /// The holder of this seat has ended with success, and will join no more collectives.
    Departed(Seat),
    /// The loop is closed on every member, as of this plan.
    Release(Epoch),
    End(Outcome),
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Failed,
    BadInput(String),
    /// It was asked to stop, by this signal.
    Stopped(Signal),
}

/// A labelled phase of one worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    pub name: String,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRunner {
    Notice(Notice),
    /// A founder's record of its set-up, kept for later holders of its seat.
    Record(Vec<u8>),
    /// Asks for `Done` once the runner has read all that was sent before.
    Flush,
    /// Asks for `Done` once every joiner in set-up on this node has come as far.
    Barrier,
    /// Asks for the memory that `members` workers share under this name. Answered by `Memory`.
    Memory {
        epoch: Epoch,
        name: String,
        members: u32,
    },
    EnterSection(Section),
    LeaveSection,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Welcome {
    /// It starts together with the other members of this plan.
    Founder(Plan),
    /// It takes a seat in a running job, and replays this record of set-up if there is one.
    Joiner { seat: Seat, start: Start, record: Option<Vec<u8>> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    Welcome(Welcome),
    Plan(Plan),
    Halt(Epoch),
    Departed(Seat),
    Release,
    /// The job goes on without this worker, or not at all.
    Dismiss,
    Done,
    /// A file descriptor comes with `Ok`.
    Memory(Result<(), String>),
}

/// Where a running job stands, as its runner knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub plan: Plan,
    pub has_job: bool,
    pub released: bool,
    pub newest_worker: WorkerId,
    pub live: Vec<Holder>,
    /// The notices that still hold. Those that tell of an end are in the order of the ends.
    pub notices: Vec<(WorkerId, Notice)>,
}

/// The settings of recovery that someone has chosen. A runner's outrank its agent's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wishes {
    pub on_failure: Option<Action>,
    pub max_restarts: Option<u32>,
    pub join_timeout: Option<Duration>,
}

/// A runner's first message to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Register {
    pub job: String,
    pub node: NodeId,
    pub seats: u32,
    pub wishes: Wishes,
    /// None before the first plan.
    pub standing: Option<Standing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    Register(Box<Register>),
    Notice(WorkerId, Notice),
    /// The runner has ended the job by itself.
    Ended(Outcome),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromAgent {
    Plan(Plan),
    Order(Order),
    Event(Event),
    /// The agent will not serve this runner, for this reason.
    Refused(String),
}
