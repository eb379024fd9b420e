//! The part of a plan that the shim acts on, as Python sees it.

use pyo3::prelude::*;
use reknit_protocol::Plan;

#[pyclass(frozen, get_all, module = "reknit._native", name = "Plan")]
pub struct PlanView {
    epoch: u64,
    /// No step may begin in it.
    hold: bool,
    /// The members' seats, in rank order.
    seats: Vec<u32>,
    /// The workers in them, by numbers that no two processes share.
    workers: Vec<u64>,
    replicas: Vec<Vec<u32>>,
    /// Each as (first donor, joiner, further donors).
    transfers: Vec<(u32, u32, Vec<u32>)>,
}

impl From<&Plan> for PlanView {
    fn from(plan: &Plan) -> Self {
        Self {
            epoch: plan.epoch.0,
            hold: plan.hold,
            seats: plan.members.iter().map(|holder| holder.seat.0).collect(),
            workers: plan.members.iter().map(|holder| holder.worker.0).collect(),
            replicas: plan
                .replicas
                .iter()
                .map(|seats| seats.iter().map(|seat| seat.0).collect())
                .collect(),
            transfers: plan
                .transfers()
                .iter()
                .map(|t| (t.donor.0, t.joiner.0, t.other_donors().map(|seat| seat.0).collect()))
                .collect(),
        }
    }
}
