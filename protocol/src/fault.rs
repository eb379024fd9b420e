//! What can go wrong with a worker.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Hang, HangKind, HealthIssue, Holder, Loss, Rank, Span};

/// What CUDA and NCCL say when the hardware is at fault. Not an illegal address or a lack of memory.
const DEVICE_ERRORS: [&str; 7] = [
    "uncorrectable ecc error",
    "uncorrectable nvlink error",
    "fallen off the bus",
    "gpu is lost",
    "cuda-capable device(s) is/are busy or unavailable",
    "invalid access of peer gpu memory over nvlink or a hardware error",
    "system not yet initialized",
];

/// What PyTorch, Gloo, NCCL and the shim say when it is a peer that has failed, or the way to it.
pub const LOST_PEER: [&str; 10] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "Connection was likely closed",
    "Broken pipe",
    "Socket closed",
    "Socket unexpectedly closed",
    "DistNetworkError",
    "ncclRemoteError",
    "remote process exited",
    "exited while the others still needed it",
];
const NETWORK_ERRORS: [&str; 4] = [
    "Timed out waiting",
    "Connection timed out",
    "ncclSystemError",
    "collective operation timeout",
];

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
    Hung(Box<Hang>),
    /// It computes for this long in a step, where its peers take `usual`.
    Slow {
        computing: Duration,
        usual: Duration,
    },
    /// Its node or its device is unwell.
    Unhealthy(HealthIssue),
    /// Its state differed from that of a majority, and was repaired from there.
    Corrupt {
        tensor: String,
        /// The first and the last step whose gradients it may have computed from that state.
        tainted: (u64, u64),
    },
    /// One of its communicators has failed, though every worker lives. It is not to blame.
    Communicator {
        reason: String,
    },
}

impl Cause {
    /// All that `name` gives.
    pub const NAMES: [&str; 17] = [
        "killed",
        "out_of_memory",
        "exited",
        "left_early",
        "abandoned",
        "unresponsive",
        "section_timeout",
        "join_timeout",
        "join_refused",
        "stranded",
        "node_lost",
        "bad_input",
        "hung",
        "slow",
        "unhealthy",
        "corrupt",
        "communicator",
    ];

    /// Whether the script did this to itself, so that a new process may well do the same.
    pub fn is_scripts_own(&self) -> bool {
        match self {
            Self::Killed { .. } | Self::OutOfMemory | Self::Unresponsive | Self::NodeLost(_) => {
                false
            }
            Self::Slow { .. } | Self::Corrupt { .. } | Self::Communicator { .. } => false,
            // A GPU's words for a kernel with an illegal instruction or address.
            Self::Unhealthy(health_issue) => matches!(health_issue.xid, Some(13 | 31)),
            Self::Hung(hang) => hang.kind != HangKind::Frozen,
            _ => !self.is_a_device_error(),
        }
    }

    /// Whether it is an exception that the hardware has brought about.
    pub fn is_a_device_error(&self) -> bool {
        let Self::Exited { raised: Some(raised), .. } = self else { return false };
        let error = raised.error.to_lowercase();
        DEVICE_ERRORS.iter().any(|sign| error.contains(sign))
    }

    /// Whether it is a signal that a process brings on itself, such as SIGSEGV.
    pub fn is_a_crash(&self) -> bool {
        matches!(self, Self::Killed { signal: Signal(4..=8 | 11 | 31) })
    }

    /// Whether the worker still runs, so that nothing need be done.
    pub fn is_a_symptom(&self) -> bool {
        matches!(self, Self::Slow { .. } | Self::Unhealthy(_) | Self::Corrupt { .. })
    }

    pub fn is_a_communicators(&self) -> bool {
        matches!(self, Self::Communicator { .. })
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
            Self::Hung(_) => "hung",
            Self::Slow { .. } => "slow",
            Self::Unhealthy(_) => "unhealthy",
            Self::Corrupt { .. } => "corrupt",
            Self::Communicator { .. } => "communicator",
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
            Self::Communicator { reason } => write!(f, "has lost a communicator: {reason}"),
            Self::Hung(hang) => hang.fmt(f),
            Self::Slow { computing, usual } => write!(
                f,
                "is slow: it computes for {} in a step, and its peers for {}",
                Span(*computing),
                Span(*usual)
            ),
            Self::Unhealthy(health_issue) => write!(f, "is on an unhealthy node: {health_issue}"),
            Self::Corrupt { tensor, tainted: (first, last) } => write!(
                f,
                "has corrupt memory: {tensor} differed from the majority's, and was repaired from \
                 there; its gradients may have tainted steps {first} to {last}"
            ),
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
    /// The end of what it wrote, standard error last.
    pub output: String,
}

impl Fault {
    /// Whether it tells of a broken connection, and so not of who is to blame.
    pub fn blames_the_network(&self) -> bool {
        let mut signs = LOST_PEER.iter().chain(&NETWORK_ERRORS);
        let has_raised = matches!(self.cause, Cause::Exited { raised: Some(_), .. });
        let said = |sign: &&str| self.output.lines().rev().take(12).any(|line| line.contains(sign));
        (has_raised || self.cause.is_a_crash()) && signs.any(said)
    }
}
