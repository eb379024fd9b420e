//! The decisions that the leader asks for. The `policies` crate makes them.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Cause, Decision, Detector, Event, Fault, Holder, NodeId, Obstacle, Outcome, Plan, Planner,
    Seat, Time,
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

#[derive(Clone)]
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
    /// The workers are on their way back to a snapshot, so what they hold counts for nothing.
    pub is_restoring: bool,
    /// The blocks whose nodes were lost with their snapshots, by index.
    pub emptied: BTreeSet<usize>,
}

/// For how long a node gets no seats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bar {
    /// After that it must still pass its check.
    Until(Time),
    ForGood,
    UntilResumed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeRecord {
    pub bar: Option<Bar>,
    pub is_rebooting: bool,
    /// It is lost so often that it must cool down before it gets seats again.
    pub is_flapping: bool,
    /// How long a quarantine would last that began now.
    pub next_quarantine: Duration,
}

/// Which empty seats may get joiners after a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refill {
    /// Those that were given up earlier too.
    All,
    AllBut(Vec<Seat>),
}

pub trait Policy: Planner + Detector {
    /// Learns of an event. Every agent's policy does, so that a new leader knows the job's past.
    fn witness(&mut self, event: &Event, now: Time);

    /// What operators have asked for, as events for a node that has missed them.
    fn briefing(&self, plan: &Plan) -> Vec<Event>;

    /// Goes on with the settings of `other`, and with what it has learned itself.
    fn adopt_policy(&mut self, other: &Self);

    /// `cool_down` is the length of a node's first quarantine.
    fn record(&self, node: &NodeId, cool_down: Duration) -> NodeRecord;

    /// The seats that an operator wants empty.
    fn parked(&self) -> &BTreeSet<Seat>;

    /// How the job ends, if this fault leaves nothing to decide.
    fn outcome_of(&self, cause: &Cause, stage: Stage, is_joiner: bool) -> Option<Outcome>;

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

    /// Chooses the seats that stay empty as `plan` goes on from `faults`, and adds why to the
    /// decision. `joining` are the seats whose workers had yet to get their state.
    fn decide_seats(
        &mut self,
        plan: &Plan,
        faults: &[Fault],
        joining: &BTreeSet<Seat>,
        decision: &mut Decision,
    ) -> Refill;

    /// Why `ranks` are too few to train. It is `NotElastic` where the result might change.
    fn too_few(&self, plan: &Plan, ranks: u32) -> Option<Obstacle>;

    /// Whether the seats that `plan` leaves vacant should have joiners.
    fn refills(&self, plan: &Plan) -> bool;
}
