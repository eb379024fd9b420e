//! What the leader asks of the policy. The `policies` crate answers.

use serde::{Deserialize, Serialize};

use crate::{Commit, Decision, Fault, Holder, NodeId, Plan, Seat, Time};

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

pub struct Situation<'a> {
    pub now: Time,
    pub plan: &'a Plan,
    pub stage: Stage,
    /// Never empty; the first is the root cause.
    pub faults: &'a [Fault],
    /// The live workers that have the committed state.
    pub copies: &'a [Holder],
}

pub trait Planner {
    /// Every seat of the full layout, in order, with the node that its holder runs on.
    fn seats(&self) -> Vec<(Seat, NodeId)>;

    /// Chooses the answer to the loss of workers that the plan names.
    fn decide(&mut self, situation: &Situation<'_>) -> Decision;

    /// Chooses the answer to the loss of a joiner. `Auto` and `Repair` mean another joiner, and
    /// `ScaleIn` gives the seat up.
    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault) -> Decision;

    /// Whether the seats that `plan` leaves vacant should have joiners.
    fn refills(&self, plan: &Plan) -> bool;

    /// Learns that a joiner has taken `seat`.
    fn joined(&mut self, seat: Seat);

    /// The plan in which `members`, one for each seat, start from the script's first line.
    fn afresh(&self, parent: Option<&Plan>, members: Vec<Holder>, restarts: u32) -> Plan;

    /// The plan in which the whole replicas among `copies` go on from `commit`.
    fn after_fault(&self, parent: &Plan, copies: &[Holder], commit: Commit, hold: bool) -> Plan;

    /// The plan that adds each replica that `ready` makes whole, and lifts a hold. None if it
    /// would change nothing, or leave nobody to train.
    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan>;
}
