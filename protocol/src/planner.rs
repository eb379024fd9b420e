//! What the leader asks of the policy. The `policies` crate answers.

use serde::{Deserialize, Serialize};

use crate::{Block, Commit, Decision, Fault, Holder, MeshError, Obstacle, Plan, Seat, Start, Time};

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
    /// The first is the root cause. Empty where a new leader has found the job halted.
    pub faults: &'a [Fault],
    /// The live workers that have the committed state.
    pub copies: &'a [Holder],
    /// Whether the node of the root cause has a reboot action.
    pub can_reboot: bool,
    /// A node with seats is being drained, so a restart is nobody's fault.
    pub draining: bool,
}

pub trait Planner {
    /// Chooses the answer to the loss of workers that the plan names.
    fn decide(&mut self, situation: &Situation<'_>) -> Decision;

    /// Chooses the answer to the loss of a joiner. `Auto` and `Repair` mean another joiner, and
    /// `ScaleIn` gives the seat up.
    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault) -> Decision;

    /// Chooses between a restart and a stop, for a job that has nobody to train.
    fn decide_stuck(&mut self, plan: &Plan, obstacle: Obstacle) -> Decision;

    /// Whether the seats that `plan` leaves vacant should have joiners.
    fn refills(&self, plan: &Plan) -> bool;

    /// Whether `copies` have the state of every position between them.
    fn has_all_state(&self, plan: &Plan, copies: &[Holder]) -> bool;

    /// Learns that a joiner has taken `seat`.
    fn joined(&mut self, seat: Seat);

    /// Whether the first `founders` of `seats` make whole replicas, and so can start.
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
