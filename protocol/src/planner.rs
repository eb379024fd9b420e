//! The plans that the leader asks for. The `policies` crate draws them up.

use crate::{Block, Commit, Holder, MeshError, Plan, Seat, Start};

pub trait Planner {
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

    /// The plan in which `survivors` wait until all seats are filled, to go back to a snapshot.
    fn before_restore(&self, parent: &Plan, survivors: &[Holder], commit: Commit) -> Plan;

    /// The plan that adds each replica that `ready` makes whole, and lifts a hold. None if it
    /// would change nothing, or leave nobody to train.
    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan>;

    /// The plan that goes on with the whole replicas among `staying`. None if there is none.
    fn shrink(&self, parent: &Plan, staying: &[Holder]) -> Option<Plan>;

    /// The seats to leave empty for `ranks` of the `usable` ones to train, or why that cannot be.
    fn park(&self, plan: &Plan, usable: &[Seat], ranks: u32) -> Result<Vec<Seat>, String>;
}
