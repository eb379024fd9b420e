//! What a runner sees of a live worker, and what the leader makes of it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Seat, Span, WorkerId};

/// The part of its script that a worker is in.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    /// The script tells nothing of itself.
    #[default]
    Unknown,
    SetUp,
    /// The first of a process or of an epoch, which may compile.
    FirstStep,
    Step,
    /// From a commit point to the next step.
    BetweenSteps,
    /// Between two calls of `reknit.heartbeat()`.
    Heartbeat,
    /// A `job.run`, a checkpoint or a transfer of state.
    Phase(String),
    /// A `job.section`.
    Section(String),
    AfterLoop,
}

impl Part {
    pub fn name(&self) -> Option<&str> {
        Some(match self {
            Self::Unknown => return None,
            Self::SetUp => "set-up",
            Self::FirstStep => "first step",
            Self::Step => "step",
            Self::BetweenSteps => "between steps",
            Self::Heartbeat => "between heartbeats",
            Self::Phase(name) | Self::Section(name) => name,
            Self::AfterLoop => "after the loop",
        })
    }
}

/// One collective, send or receive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub kind: String,
    pub group: String,
    /// Equal on all members of the group. Each direction between two ranks has its own.
    pub key: u64,
    /// Counts the calls under `key` in this epoch, from 1.
    pub number: u64,
    pub awaits: Awaits,
    /// When it fails by itself, and takes its worker with it.
    pub timeout: Option<Duration>,
    /// NCCL or Gloo carries it. They may buffer, and wait for a device first.
    pub is_delegated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Awaits {
    #[default]
    All,
    Peer(Seat),
    /// A receive from any rank.
    Any,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (call {} in group {})", self.kind, self.number, self.group)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Doing {
    /// It runs the script's own code.
    #[default]
    Working,
    /// It waits in its `last_call`.
    Calling,
    /// Its stack shows a wait in `torch.distributed`, for nobody that can be named.
    Blocked,
    /// It waits for the leader, or for state to move.
    Attending,
}

/// What a worker publishes of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgressPage {
    /// It changes whenever anything else does.
    pub beats: u64,
    pub epoch: Epoch,
    pub step: Option<u64>,
    /// The step after the last one that it has committed.
    pub committed: u64,
    /// The step before which its loop ends, if the script has said.
    pub end: Option<u64>,
    pub part: Part,
    /// The longest time-out of the sections that it is in.
    pub granted: Duration,
    /// It has received from any rank in this epoch, so its counts of messages may be too low.
    pub takes_from_any: bool,
    /// An optimizer has stepped, and the script has made no `reknit.Job` so far.
    pub trains_without_job: bool,
    pub doing: Doing,
    pub last_call: Option<Call>,
    /// For the key of each of its groups, the calls that it has made. None if there are too many.
    pub calls: Option<Vec<(u64, u64)>>,
}

/// How long a worker may keep others waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// While it uses no processor time.
    pub idle: Duration,
    pub busy: Duration,
    /// Where nobody is known to wait, and all stand still.
    pub alone: Option<Duration>,
    /// When people are told of an idle one that cannot be ended yet.
    pub warn: Duration,
    /// The user has set these, so they hold for a busy worker too where nobody is known to wait.
    pub are_given: bool,
    /// The user has set no time-out, so the leader may allow more.
    pub are_learned: bool,
}

impl Limits {
    /// For a worker that the script has given this long.
    pub fn at_least(self, time: Duration) -> Self {
        let [idle, busy, warn] = [self.idle, self.busy, self.warn].map(|limit| limit.max(time));
        Self { idle, busy, warn, ..self }
    }
}

/// A worker that stands still. The times leave out any in which its runner did not run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StallReport {
    pub progress_page: ProgressPage,
    /// Since its last sign of progress.
    pub still: Duration,
    /// Since it or its children last did any work. Never more than `still`.
    pub idle: Duration,
    pub stopped: Option<Duration>,
    pub limits: Limits,
}

/// The median of a worker's latest steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub epoch: Epoch,
    /// The step that it is in.
    pub at: Option<u64>,
    pub end: Option<u64>,
    pub steps: u32,
    pub step: Duration,
    /// The part of a step that is not spent in waiting for others.
    pub computing: Duration,
    /// Its replica's shards, and those of all.
    pub share: u32,
    pub shards: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HangKind {
    /// Its process does not run.
    Frozen,
    /// It is blocked, and uses no processor time.
    Deadlocked,
    Busy,
}

impl HangKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Frozen => "frozen",
            Self::Deadlocked => "deadlocked",
            Self::Busy => "busy",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hang {
    pub kind: HangKind,
    pub after: Duration,
    pub step: Option<u64>,
    pub part: Part,
    pub last_call: Option<String>,
    /// How many wait for it, directly or through others.
    pub waiters: u32,
    /// It is ended before its own limit, since a waiter's group is about to time out.
    pub beats_timeout: Option<Duration>,
    /// Of its main thread, most recent call last.
    pub stack: Vec<String>,
}

impl Hang {
    pub fn of(kind: HangKind, after: Duration) -> Self {
        let (part, stack) = (Part::Unknown, Vec::new());
        Self {
            kind,
            after,
            step: None,
            part,
            last_call: None,
            waiters: 0,
            beats_timeout: None,
            stack,
        }
    }
}

/// Completes a sentence whose subject is the worker.
impl fmt::Display for Hang {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let after = Span(self.after);
        match self.kind {
            HangKind::Frozen => write!(f, "is frozen: its process has not run for {after}"),
            HangKind::Deadlocked => write!(f, "is deadlocked: it has been blocked for {after}"),
            HangKind::Busy => write!(f, "is busy, and has made no progress for {after}"),
        }?;
        match &self.part {
            Part::Phase(name) | Part::Section(name) => write!(f, " in {name:?}")?,
            Part::BetweenSteps => write!(f, " between steps")?,
            _ => {}
        }
        match self.waiters {
            0 => Ok(()),
            1 => write!(f, ", and 1 rank waits for it"),
            many => write!(f, ", and {many} ranks wait for it"),
        }?;
        self.beats_timeout
            .map_or(Ok(()), |limit| write!(f, " in a group whose timeout is {}", Span(limit)))
    }
}

/// The leader's hang verdict against a worker. Its runner drops it if the worker has moved since.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HangVerdict {
    pub worker: WorkerId,
    pub beats: u64,
    pub hang: Hang,
    /// Otherwise it is only told of.
    pub is_fatal: bool,
    /// Neither the user's time-out nor a group's stands behind it, so it may be put off.
    pub can_wait: bool,
}

/// What the stall reports of a job come to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    HangVerdict(HangVerdict),
    /// Ranks wait for one another, as this says.
    Disagreement(String),
    /// All members of this call have made it, and it does not end. No rank can be named.
    Unexplained(Call),
}
