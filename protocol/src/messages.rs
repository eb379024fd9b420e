//! What workers, agents and the leader say to one another.
//!
//! Postcard numbers variants and fields by position: a change here needs a new version in
//! [`crate::wire::VERSIONS`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Commit, Epoch, Exit, Holder, Plan, Seat, Signal, Start, WorkerId};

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
    Closed {
        early: bool,
    },
    /// It lives, but is of no more use.
    Failed(Cause),
    Exited(Exit),
}

/// From the leader to an agent.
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
pub enum ToAgent {
    Notice(Notice),
    /// A founder's record of its set-up, kept for later holders of its seat.
    Record(Vec<u8>),
    /// Asks for `Done` once the agent has read all that was sent before.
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
    Done,
    /// A file descriptor comes with `Ok`.
    Memory(Result<(), String>),
}
