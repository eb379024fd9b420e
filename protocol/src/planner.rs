//! What the leader asks of the policy. The `policies` crate answers.

use serde::{Deserialize, Serialize};

use std::collections::BTreeSet;
use std::time::Duration;

use crate::{
    Block, Cause, Commit, Decision, Event, Fault, Finding, Holder, MeshError, NodeId, Obstacle,
    Pace, Plan, Seat, StallReport, Start, Time, WorkerId,
};

/// How far the workers have come since they started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The script is not known to have a `reknit.Job`.
    NoJob,
    /// Before the opening vote, which is the first commit.
    SetUp,
    /// In the loop; `step` is the first that is not committed, where anyone is left to tell.
    Training { step: Option<u64> },
    /// After the closing vote.
    Closed,
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub now: Time,
    pub plan: &'a Plan,
    pub stage: Stage,
    /// The first is the root cause. Empty where a new leader has found the job halted.
    pub faults: &'a [Fault],
    /// The live workers that have the committed state.
    pub copies: &'a [Holder],
    /// Whether the node of the root cause has a reboot action.
    pub can_reboot: bool,
    /// A node with seats is being drained, so a restart is nobody's fault.
    pub draining: bool,
    /// Usable nodes with no seats, and with any.
    pub spares: u32,
    pub seated_nodes: u32,
    /// Nodes whose seats are kept for them.
    pub absent_nodes: u32,
}

/// A worker that stands still.
#[derive(Clone, Copy, Debug)]
pub struct Seen<'a> {
    pub holder: &'a Holder,
    pub stall_report: &'a StallReport,
    /// The plan names it.
    pub is_member: bool,
}

/// For how long a node gets no seats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    /// After that it must still pass its check.
    Until(Time),
    ForGood,
    UntilResumed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeRecord {
    pub bar: Option<Bar>,
    pub quarantines: u32,
    pub is_rebooting: bool,
}

pub trait Planner {
    /// Learns of an event. Every agent's planner does, so that a new leader knows the job's past.
    fn witness(&mut self, event: &Event, now: Time);

    fn record(&self, node: &NodeId) -> NodeRecord;

    /// Goes on with the policy of `other`, and with what it has learned itself.
    fn adopt_policy(&mut self, other: &Self);

    /// Learns how long the founders took to set up, which is a first measure of a repair.
    fn set_up_took(&mut self, time: Duration);

    /// Learns a worker's pace, and says if that worker is a straggler.
    fn pace(&mut self, plan: &Plan, holder: &Holder, pace: Pace, now: Time) -> Option<Cause>;

    fn is_straggler(&self, worker: WorkerId) -> bool;

    /// The seats that an operator wants empty.
    fn parked(&self) -> &BTreeSet<Seat>;

    fn was_scaled(&self) -> bool;

    /// The nodes that an operator has drained, and not resumed.
    fn drained(&self) -> Vec<NodeId>;

    /// The seats to leave empty for `ranks` of the `usable` ones to train, or why that cannot be.
    fn park(&self, plan: &Plan, usable: &[Seat], ranks: u32) -> Result<Vec<Seat>, String>;

    /// Who keeps the others waiting, in a job that needs `members` workers.
    fn blame(&mut self, seen: &[Seen<'_>], members: usize, now: Time) -> Vec<Finding>;

    /// What `decide` would answer, or `Report` where a symptom is better left alone. Unless it
    /// `is_culprit`, the worker only stands for its node.
    fn foresee(&self, situation: &Situation<'_>, is_culprit: bool) -> Decision;

    /// Chooses the answer to the loss of workers that the plan names.
    fn decide(&mut self, situation: &Situation<'_>) -> Decision;

    /// Chooses the answer to the loss of a joiner. `Auto` and `Repair` mean another joiner, and
    /// `ScaleIn` gives the seat up. `ruled` is what `foresee` says of the fault.
    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault, ruled: Decision) -> Decision;

    /// Chooses between a restart and a stop, for a job that has nobody to train.
    fn decide_stuck(&mut self, plan: &Plan, obstacle: Obstacle) -> Decision;

    /// Why the plan's members are too few to train, if they are.
    fn is_too_small(&self, plan: &Plan) -> Option<Obstacle>;

    /// Why the script's result might change if it trained with `ranks`, unless that was asked for.
    fn would_change_the_result(&self, plan: &Plan, ranks: u32) -> Option<Obstacle>;

    /// Whether the seats that `plan` leaves vacant should have joiners.
    fn refills(&self, plan: &Plan) -> bool;

    /// Whether `copies` have the state of every position between them.
    fn has_all_state(&self, plan: &Plan, copies: &[Holder]) -> bool;

    /// Learns that a joiner has taken `seat`.
    fn joined(&mut self, seat: Seat);

    /// Learns that a step has committed in the newest plan.
    fn stepped(&mut self);

    /// Whether the first `founders` of `seats` make whole replicas, and enough ranks, to start.
    fn can_found(&self, seats: u32, founders: u32) -> Result<bool, MeshError>;

    /// The plan in which `members`, one for each seat, start from the script's first line.
    /// Of `start`, the size, the mesh and the limit are filled in here.
    fn afresh(
        &self,
        parent: Option<&Plan>,
        start: Start,
        blocks: Vec<Block>,
        members: Vec<Holder>,
    ) -> Plan;

    /// The plan in which the whole replicas among `copies` go on from `commit`.
    fn after_fault(&self, parent: &Plan, copies: &[Holder], commit: Commit, hold: bool) -> Plan;

    /// The plan that adds each replica that `ready` makes whole, and lifts a hold. None if it
    /// would change nothing, or leave nobody to train.
    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan>;

    /// The plan that goes on with the whole replicas among `staying`. None if there is none.
    fn shrink(&self, parent: &Plan, staying: &[Holder]) -> Option<Plan>;

    /// The holder whose record of set-up a joiner on a new node replays.
    fn lender(&self, plan: &Plan, joiner: &Holder) -> Option<Holder>;
}
