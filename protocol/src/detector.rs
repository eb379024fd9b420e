//! Who is to blame where nobody has died. The `policies` crate answers.

use crate::{Cause, Finding, Holder, NodeId, Pace, Plan, StallReport, Time, WorkerId};

/// A worker that stands still.
#[derive(Clone, Copy, Debug)]
pub struct Seen<'a> {
    pub holder: &'a Holder,
    pub stall_report: &'a StallReport,
    /// The plan names it.
    pub is_member: bool,
}

pub trait Detector {
    /// Learns a worker's pace, and says if that worker is a straggler.
    fn pace(&mut self, plan: &Plan, holder: &Holder, pace: Pace, now: Time) -> Option<Cause>;

    fn is_straggler(&self, worker: WorkerId) -> bool;

    /// Who keeps the others waiting, in a job that needs `members` workers.
    fn blame(&mut self, seen: &[Seen<'_>], members: usize, now: Time) -> Vec<Finding>;

    /// The node to do without, where these pairs have lost each other, and a peer that it has lost.
    fn evict(&self, cuts: &[(NodeId, NodeId)], leader: &NodeId) -> Option<(NodeId, NodeId)>;
}
