//! What an operator asks of the leader, and the leader's answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Decision, Epoch, Forecast, NodeId, Pace, Rank, Seat, Start, WorkerId};

/// Each may be asked again, of the same leader or of the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    ClusterStatus,
    /// Go on without this node. It stays linked, and gets no seats until it is resumed.
    Drain(NodeId),
    Resume(NodeId),
    /// Go on with this many ranks.
    Scale(u32),
    Checkpoint,
    Stop,
    /// What would be done if the holders of these seats failed now. The first is the root cause.
    Foresee(Vec<Seat>, Cause),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    ClusterStatus(Box<ClusterStatus>),
    /// A decision, as in `Event::Decision`.
    Foreseen {
        decision: Box<Decision>,
        vacant: Vec<Seat>,
        ranks: u32,
    },
    Underway,
    Done,
    /// The job is in the middle of something else. Ask again.
    Busy,
    /// Why not, and what would help.
    Refused(String),
}

macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $type {
            $($(#[$about])* $variant,)*
        }

        impl $type {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

named! {
    /// What the job as a whole is doing.
    Activity {
        Rendezvous "meeting",
        Starting "starting",
        Training "training",
        /// The script has no `reknit.Job`, so nothing is known of its steps.
        Running "running",
        Recovering "recovering",
        /// A planned change waits for a step's edge.
        Resizing "resizing",
        /// No step may begin until seats are filled.
        Waiting "waiting",
        Ending "ending",
    }
}

named! {
    SeatState {
        Member "member",
        Leaving "leaving",
        /// Its holder keeps state while no replica is whole.
        Keeping "keeping",
        Joining "joining",
        /// It is kept for a node that is expected back.
        Away "away",
        /// `reknit scale` has emptied it.
        Parked "parked",
        Vacant "vacant",
    }
}

named! {
    NodeState {
        Seated "seated",
        Spare "spare",
        Draining "draining",
        Drained "drained",
        Quarantined "quarantined",
        Checking "checking",
        Barred "barred",
        Rebooting "rebooting",
        Away "away",
    }
}

/// The job as its leader knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterStatus {
    pub leader: NodeId,
    pub activity: Activity,
    pub epoch: Epoch,
    pub start: Start,
    pub seats: Vec<SeatReport>,
    pub nodes: Vec<NodeReport>,
    /// None unless the job trains or runs.
    pub forecast: Option<Forecast>,
    /// The step and the age of the newest snapshot that has its copies on other nodes.
    pub newest_copy: Option<(u64, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeatReport {
    pub seat: Seat,
    pub state: SeatState,
    pub rank: Option<Rank>,
    pub node: Option<NodeId>,
    pub worker: Option<WorkerId>,
    pub pid: Option<u32>,
    pub pace: Option<Pace>,
    pub is_straggler: bool,
    /// For how long it has shown no progress, once that is a second or more.
    pub still: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: NodeId,
    pub state: NodeState,
    pub seats: Vec<Seat>,
    pub health_issue: Option<String>,
}

impl ClusterStatus {
    pub fn members(&self) -> impl Iterator<Item = &SeatReport> {
        self.seats.iter().filter(|seat| seat.rank.is_some())
    }

    pub fn ranks(&self) -> u32 {
        self.members().count() as u32
    }

    /// The newest that any member has told of.
    pub fn step(&self) -> Option<u64> {
        self.members().filter_map(|seat| seat.pace?.at).max()
    }

    /// At the present pace. None for a loop with no end.
    pub fn time_left(&self) -> Option<Duration> {
        let steps = self.members().find_map(|seat| seat.pace?.end)?.saturating_sub(self.step()?);
        Duration::try_from_secs_f64(self.step_time()?.as_secs_f64() * steps as f64).ok()
    }

    pub fn step_time(&self) -> Option<Duration> {
        self.members().filter_map(|seat| Some(seat.pace?.step)).max()
    }
}

/// From an agent to its runner: a drill's fault on some workers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Strike {
    Kill(Vec<WorkerId>),
    /// They are stopped, or with a slowdown let run for only that part of the time.
    Hold {
        id: u64,
        workers: Vec<WorkerId>,
        slowdown: Option<f64>,
    },
    Release(u64),
    FlipABit(WorkerId),
}
