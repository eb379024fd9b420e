//! What workers, runners, agents and the leader say to one another.
//!
//! Postcard numbers variants and fields by position: a change here needs a new version in
//! [`crate::wire::VERSIONS`].

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::snapshots::SnapshotId;
use crate::{
    Action, Cause, Commit, Constraints, Contact, Epoch, Event, Exit, HangVerdict, HealthIssue,
    Holder, JobConfig, Mesh, NodeId, Pace, Place, Plan, PlanChange, Profile, Progress, Rendezvous,
    Reply, Request, RunId, Seat, Signal, StallReport, Start, StoreAddress, Strike, WorkerId,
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
    /// The script only names one, and trains without it.
    HasNoJob,
    /// It keeps checkpoints, and can save when it is told to.
    Saves,
    /// It holds seat 0, and its node is ready for the workers of the others.
    Hosting(StoreAddress),
    /// It is a joiner, and its node has no record of the seat's set-up.
    NeedsRecord,
    /// Another node's answer to `Order::Lend`, for this worker.
    Lent(Option<Vec<u8>>),
    /// It has reached the loop: a founder is about to cast the opening vote, a joiner can enter.
    Ready,
    /// Before its answer to a halt: that has cut short the update after this commit, if it stands.
    Updating(u64),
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
    Pace(Pace),
    /// It stands still, or with none has moved again.
    Sighted(Option<Box<StallReport>>),
    /// The answer to a hang verdict that is not fatal.
    Stalled(Cause),
    /// The end of its output. It comes just before `Failed` or `Exited`.
    LastWords(String),
    /// It lives, but is of no more use.
    Failed(Cause),
    Exited(Exit),
    Remarked(Remark),
    /// All that it has found out about its script so far.
    Constrained(Box<Constraints>),
    /// Its script is not elastic, and it holds a step of this few ranks back until `Order::GoOn`
    /// or a halt.
    HoldsBack {
        epoch: Epoch,
        ranks: u32,
    },
    /// One of its communicators in this epoch has failed, and it waits for a halt.
    Broken {
        epoch: Epoch,
        reason: String,
    },
    /// Something is wrong with it, and it still trains.
    Symptom(Cause),
    /// It has been of no use for this long, and `Failed` or `Exited` will follow.
    Failing(Duration),
    /// Its script has failed, and it could save this commit. It waits for `Order::Exit`.
    Exiting(Commit),
    Progress(Progress),
    /// The snapshot before this step, which was taken so long ago, has its copies on other nodes.
    Copied(u64, Duration),
}

/// The notices of a moment, in order. Each comes with the workers that have given it in a row.
pub(crate) type Notices = Vec<(Notice, Vec<WorkerId>)>;

/// From the leader to a runner.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// No more votes may pass in this epoch or an earlier one. Every holder must answer.
    Halt(Epoch),
    /// Start a joiner.
    Join(Holder, Place),
    /// The job has gone on without this healthy worker. It is to drop its state, and be a joiner.
    SetAside(WorkerId),
    /// Send the record of a seat's set-up, for a worker on another node.
    Lend {
        seat: Seat,
        to: WorkerId,
    },
    /// The answer to `Notice::NeedsRecord`.
    Record(WorkerId, Option<Vec<u8>>),
    Meet(StoreAddress),
    Kill(WorkerId),
    /// The holders of these seats have ended, and will join no more collectives.
    Departed(Vec<RangeInclusive<Seat>>),
    /// The loop is closed on every member, as of this plan.
    Release(Epoch),
    /// The workers are about to end, and save this commit first. Answered by `News::Saved`.
    Save(Option<Commit>),
    /// The same, where no live worker has some of the state. They save all that their node has of it.
    SaveSnapshot(SnapshotId),
    /// The workers are about to end, and a part of the state is lost, so a save would be in vain.
    Discard,
    /// The answer to `Notice::Exiting`.
    Exit {
        worker: WorkerId,
        saves: bool,
    },
    /// For the agent: run the reboot action, and come back for this block.
    Reboot(u32),
    /// For the agent: run the node check.
    Check,
    /// For the agent, as for its peer.
    Pair(PairTest),
    /// Take the worker's stack, and answer with `Failed` or `Stalled`, unless it has moved by now.
    Examine(Box<HangVerdict>),
    End(Outcome),
    /// This worker is to ask, in its next ballot, for a checkpoint.
    Checkpoint(WorkerId),
    /// The answer to `Notice::HoldsBack`: the size of this epoch was asked for.
    GoOn(Epoch),
    /// These are the seats that get no more joiners. Runners keep that for the next leader.
    LeaveEmpty(Vec<Seat>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairTest {
    pub round: u64,
    pub peer: Contact,
    pub timeout: Duration,
}

/// The only message from a client of a runner that greets it as no worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// The stacks of this job's workers, or of any job's.
    Stacks(Option<String>),
    /// The memory in which this worker publishes its progress. Answered by `ToWorker::Memory`.
    ProgressPage(WorkerId),
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Failed,
    BadInput(String),
    /// It failed for this reason, and no worker is to blame.
    CannotGoOn(String),
    /// It was asked to stop, by this signal.
    Stopped(Signal),
}

/// A labelled phase of one worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    pub name: String,
    pub timeout: Option<Duration>,
}

/// One group's byte stream between this node and another, in one epoch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tunnel {
    pub epoch: Epoch,
    pub group: String,
    pub peer: NodeId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRunner {
    Notice(Notice),
    /// A founder's record of its set-up, kept for later holders of that seat.
    Record(Seat, Vec<u8>),
    /// Asks for a slot of the memory in which a seat of this node keeps snapshots. Answered by `Memory`.
    Slot(Seat, u32),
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
    /// Asks for one end of a socket that two workers share under this name. Answered by `Memory`.
    Pipe {
        epoch: Epoch,
        name: String,
    },
    /// Asks for a socket to a group's ranks on another node. Answered by `Memory`.
    Tunnel(Tunnel),
    EnterSection(Section),
    LeaveSection,
    /// Its save has come a little further.
    Saving,
    /// The answer to `ToWorker::Save`, whether or not there was anything to save.
    Saved,
    Remark(Remark),
}

/// What a worker has to say for the screen and the event log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Remark {
    /// `step` is the first that the checkpoint does not hold.
    Saved {
        step: u64,
        path: String,
    },
    Resumed {
        step: u64,
        path: String,
    },
    NotSaved {
        step: u64,
        reason: String,
    },
    /// The checkpoint that an operator has asked for is on its way.
    Saving {
        step: u64,
    },
    /// All workers have loaded the snapshot before `step`, where the job had come to `reached`.
    WentBack {
        step: u64,
        reached: u64,
        from_copies: bool,
    },
    Alert {
        kind: Alert,
        step: u64,
        message: String,
    },
}

/// What a worker has noticed that may bear on the result. Training goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alert {
    ReplicasDiffer,
    LossNotFinite,
    JoinerDiffers,
    Resized,
    StateMissing,
    ShardFailed,
    Checkpoint,
    Snapshots,
}

impl Alert {
    pub const ALL: [Self; 8] = [
        Self::ReplicasDiffer,
        Self::LossNotFinite,
        Self::JoinerDiffers,
        Self::Resized,
        Self::StateMissing,
        Self::ShardFailed,
        Self::Checkpoint,
        Self::Snapshots,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::ReplicasDiffer => "replicas_differ",
            Self::LossNotFinite => "loss_not_finite",
            Self::JoinerDiffers => "joiner_differs",
            Self::Resized => "resized",
            Self::StateMissing => "state_missing",
            Self::ShardFailed => "shard_failed",
            Self::Checkpoint => "checkpoint",
            Self::Snapshots => "snapshots",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Welcome {
    /// It starts together with the other members of this plan.
    Founder(Box<Plan>),
    /// It takes a seat in a running job, and replays this record of set-up if there is one.
    /// Until it enters, the job looks to it as if it had `ranks`.
    Joiner { seat: Seat, start: Start, ranks: u32, record: Option<Vec<u8>> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    Welcome(Welcome),
    Plan(Arc<Plan>),
    Halt(Epoch),
    /// As `Halt`, and no verdict will come: the worker is to wait at the edge as a joiner.
    SetAside(Epoch),
    Departed(Vec<Seat>),
    Release,
    /// The runner has got a signal to stop, so the worker need not act on one of its own.
    Stopping,
    /// As `Halt`, and the worker is to save and then wait for its end. With no leader, there is
    /// no commit to go by but the worker's own.
    Save(Option<Commit>),
    SaveSnapshot(SnapshotId),
    /// As `Order::Exit`.
    Exit {
        saves: bool,
    },
    /// The folder in which the job has kept its checkpoints so far.
    Folder(String),
    /// The job goes on without this worker, or not at all.
    Dismiss,
    Done,
    /// A file descriptor comes with `Ok`.
    Memory(Result<(), String>),
    Checkpoint,
    GoOn(Epoch),
    /// A drill: the worker is to flip one bit of its parameters.
    FlipABit,
}

/// Where a running job stands, as one runner knows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSnapshot {
    /// These two are of the newest plan that it has.
    pub start: Start,
    pub epoch: Epoch,
    pub halted: bool,
    pub has_job: bool,
    pub released: bool,
    pub departed: Vec<Seat>,
    /// What its workers have found out about their script, the dead among them.
    pub constraints: Option<Box<Constraints>>,
    /// From `Order::LeaveEmpty`.
    pub left_empty: Vec<Seat>,
    pub newest_worker: WorkerId,
    pub live: Vec<Holder>,
    /// The notices that still hold. Those that tell of an end are in the order of the ends.
    pub notices: Vec<(WorkerId, Notice)>,
}

/// The settings of recovery that someone has chosen. A runner's outrank its agent's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    pub on_failure: Option<Action>,
    pub during_reboot: Option<Action>,
    pub max_restarts: Option<u32>,
    pub join_timeout: Option<Duration>,
    pub mesh: Option<Mesh>,
}

impl Overrides {
    /// These, and where they are silent, those.
    pub fn or(self, weaker: Self) -> Self {
        Self {
            on_failure: self.on_failure.or(weaker.on_failure),
            during_reboot: self.during_reboot.or(weaker.during_reboot),
            max_restarts: self.max_restarts.or(weaker.max_restarts),
            join_timeout: self.join_timeout.or(weaker.join_timeout),
            mesh: self.mesh.or(weaker.mesh),
        }
    }

    /// For a job of one node.
    pub fn job_config(self) -> JobConfig {
        JobConfig {
            min_nodes: 1,
            max_nodes: 1,
            on_failure: self.on_failure.unwrap_or(Action::Auto),
            during_reboot: self.during_reboot.unwrap_or(Action::Auto),
            max_restarts: self.max_restarts,
            mesh: self.mesh.unwrap_or_default(),
            only_checks: false,
        }
    }
}

/// A runner's first message to an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Register {
    pub job: String,
    /// The user has given that name, so the job may be one that has finished.
    pub has_id: bool,
    /// A supervisor has started it, and may do so again after the job's end.
    pub is_supervised: bool,
    /// The name of the host, unless the node `is_named` already.
    pub node: NodeId,
    pub is_named: bool,
    pub seats: u32,
    pub overrides: Overrides,
    /// Its config file, and its overrides without those of the file. An agent that reads the same file
    /// takes the latter, so that a reload counts.
    pub file: Option<(String, Overrides)>,
    /// None where the runner was given no other nodes to meet.
    pub rendezvous: Option<Rendezvous>,
    /// The newest that it has.
    pub plan: Option<Plan>,
}

/// An agent's answer to a runner that it will serve.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Introduction {
    pub node: NodeId,
    /// The name by which the nodes meet, and this node's host. None for a job of one node.
    pub among_nodes: Option<(String, String)>,
}

/// What a node tells the leader once it has said hello.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    Notice(WorkerId, Notice),
    /// The runner has got this signal, and wants the job to go on without it.
    Drain(Signal),
    /// The runner has ended the job by itself.
    Ended(Outcome),
    /// The answer to `Order::Save`: no worker here is saving any more.
    Saved,
    /// A tunnel of this epoch to that node is broken.
    Cut(Epoch, NodeId),
    RebootFailed(String),
    /// The answer to `Order::Check`.
    Checked(Result<(), String>),
    /// The answer to `Order::Pair`, with its round.
    Paired(u64, Result<(), String>),
    Unwell(HealthIssue),
    /// What barred the node from training has passed by itself.
    Well,
    /// The runner has been killed for lack of memory, and its workers with it.
    OutOfMemory,
    /// With a number for the reply.
    Request(u64, Request),
}

impl News {
    /// Whether it will be said again for as long as it holds, so that it need not be kept.
    pub fn is_fleeting(&self) -> bool {
        matches!(self, Self::Notice(_, Notice::Pace(_) | Notice::Sighted(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    Register(Box<Register>),
    /// The only message on a connection of its own. A byte with the socket to serve follows it.
    Tunnel(Tunnel),
    /// The answer to `FromAgent::Report`; none before the first plan.
    NodeSnapshot(Option<NodeSnapshot>),
    News(News),
    /// It may come before `Register`. A byte follows, with the file in which the kernel counts the
    /// kills for memory in the runner's control group.
    OomCount,
    /// The names of all device files that its workers have been seen to hold open.
    Devices(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromAgent {
    Introduction(Introduction),
    /// There is a new link to a leader, which needs the runner's snapshot.
    Report,
    Plan(Arc<Plan>),
    Order(Order),
    Event(Event),
    /// A line for the user about the agent's own affairs.
    Remark(String),
    /// One of the agent's own entries for the event log, as JSON.
    Record(String),
    /// The agent will not serve this runner, for this reason.
    Refused(String),
    /// From the leader, for the agent itself.
    Reply(u64, Reply),
    Strike(Strike),
    /// The node is about to be taken away, for this reason, and SIGTERM will follow.
    Leave(String),
}

/// A node's first message to a leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The leader that it means, by term and instance.
    pub leader: (u32, u32),
    pub profile: Profile,
    pub node_snapshot: Option<NodeSnapshot>,
    /// What it has told earlier leaders, and still holds.
    pub news: Vec<News>,
    /// The newest that the agent has.
    pub plan: Option<(RunId, Epoch)>,
    /// The nodes that it has heard are being drained. One may have led, and be gone.
    pub draining: Vec<NodeId>,
}

/// Where silence gets `Timeouts::pause`, because the job could not go on without the silent node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patience {
    pub with_some_node: bool,
    pub with_the_leader: bool,
}

/// Between an agent and the leader's agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerMessage {
    Hello(Box<Hello>),
    /// The leader sends these, and each is answered with its number, so that both ways are tried.
    Beat(u64),
    Patience(Patience),
    ToLeader(News),
    Notices(Notices),
    ToNode(FromAgent),
    /// The next plan, for a node that has its base.
    PlanChange(Arc<PlanChange>),
}
