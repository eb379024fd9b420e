//! What can go wrong with a worker.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Holder, Loss, Rank};

/// A signal, by its Linux number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Signal(pub i32);

impl Signal {
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);

    /// SIGHUP, SIGINT, SIGQUIT or SIGTERM. Any other is a warning, such as a scheduler gives.
    pub fn asks_to_leave(self) -> bool {
        matches!(self.0, 1..=3 | 15)
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM",
        ];
        match NAMES.get((self.0 as usize).wrapping_sub(1)) {
            Some(name) => write!(f, "SIG{name}"),
            None => write!(f, "signal {}", self.0),
        }
    }
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Success,
    Failure(Cause),
}

/// The exception that a worker's last traceback shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Raised {
    /// Its type and the first line of its message, as in `KeyError: 'lr'`.
    pub error: String,
    /// The innermost frame, as in `train.py:12`.
    pub place: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Killed {
        signal: Signal,
    },
    /// The kernel killed it for lack of memory.
    OutOfMemory,
    Exited {
        code: i32,
        raised: Option<Raised>,
    },
    /// It exited with code 0 inside the loop, where the others need it.
    LeftEarly,
    /// It waits to meet a worker that has exited.
    Abandoned,
    /// It did not answer a halt in time.
    Unresponsive,
    /// It stayed in a `job.section` past that section's time-out.
    SectionTimeout {
        section: String,
    },
    /// A joiner did not reach the loop in time.
    JoinTimeout,
    /// A joiner cannot replay the set-up.
    JoinRefused {
        reason: String,
    },
    /// It holds state that no epoch can go on from.
    Stranded {
        reason: String,
    },
    /// It went with its node.
    NodeLost(Loss),
    /// The job cannot work as it is written or installed, however often it is tried.
    BadInput {
        message: String,
    },
}

impl Cause {
    /// Whether the script did this to itself, so that a new process may well do the same.
    pub fn is_scripts_own(&self) -> bool {
        !matches!(
            self,
            Self::Killed { .. } | Self::OutOfMemory | Self::Unresponsive | Self::NodeLost(_)
        )
    }

    /// The name that event logs use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Killed { .. } => "killed",
            Self::OutOfMemory => "out_of_memory",
            Self::Exited { .. } => "exited",
            Self::LeftEarly => "left_early",
            Self::Abandoned => "abandoned",
            Self::Unresponsive => "unresponsive",
            Self::SectionTimeout { .. } => "section_timeout",
            Self::JoinTimeout => "join_timeout",
            Self::JoinRefused { .. } => "join_refused",
            Self::Stranded { .. } => "stranded",
            Self::NodeLost(_) => "node_lost",
            Self::BadInput { .. } => "bad_input",
        }
    }
}

/// Completes a sentence whose subject is the worker.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed { signal } => write!(f, "was killed by {signal}"),
            Self::OutOfMemory => write!(f, "was killed by the kernel for lack of memory"),
            Self::Exited { code, raised: None } => write!(f, "exited with code {code}"),
            Self::Exited { raised: Some(raised), .. } => write!(f, "raised {}", raised.error),
            Self::LeftEarly => write!(f, "exited with code 0 while the others still needed it"),
            Self::Abandoned => write!(f, "waits in init_process_group for a rank that has exited"),
            Self::Unresponsive => write!(f, "did not answer a halt in time"),
            Self::SectionTimeout { section } => {
                write!(f, "ran past the time-out of section {section:?}")
            }
            Self::JoinTimeout => write!(f, "did not reach the loop within --join-timeout"),
            Self::JoinRefused { reason } => write!(f, "cannot join: {reason}"),
            Self::Stranded { reason } => write!(f, "cannot go on: {reason}"),
            Self::NodeLost(loss) => write!(f, "was lost with its node, which {loss}"),
            Self::BadInput { message } => write!(f, "cannot run: {message}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub holder: Holder,
    /// None for a worker that was not training, such as a joiner.
    pub rank: Option<Rank>,
    pub pid: Option<u32>,
    pub cause: Cause,
}
