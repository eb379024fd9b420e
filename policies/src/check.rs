//! Judges a plan against its parent, whoever drew it up.

use std::collections::BTreeSet;

use reknit_protocol::{Begin, Plan, Seat};

use crate::Layout;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("its epoch does not follow its parent's")]
    BrokenChain,
    #[error("its members are not whole replicas in seat order")]
    BrokenReplicas,
    #[error("it starts without every seat filled by a new worker")]
    NotAfresh,
    #[error("it has nobody to train and does not hold")]
    Idle,
    #[error("the holder of seat {0} has no state and no donor")]
    NoState(Seat),
    #[error("the donor for seat {0} is not a member that has that seat's state")]
    BadDonor(Seat),
    #[error("the state of seat {0} lives nowhere")]
    StateLost(Seat),
}

pub fn check(layout: &Layout, parent: Option<&Plan>, plan: &Plan) -> Result<(), Flaw> {
    if plan.epoch.0 != parent.map_or(0, |parent| parent.epoch.0 + 1) {
        return Err(Flaw::BrokenChain);
    }
    let seats: Vec<Seat> = plan.members.iter().map(|h| h.seat).collect();
    if plan.replicas != layout.whole_replicas(&plan.members) || plan.replicas.concat() != seats {
        return Err(Flaw::BrokenReplicas);
    }
    if seats.is_empty() && !plan.hold {
        return Err(Flaw::Idle);
    }
    let known: BTreeSet<_> = parent.into_iter().flat_map(Plan::holders).map(|h| h.worker).collect();
    let (copies, new): (Vec<_>, Vec<_>) =
        plan.holders().cloned().partition(|h| known.contains(&h.worker));
    if plan.begin == Begin::Afresh {
        let fresh = copies.is_empty() && new.len() == layout.seats().len();
        return if fresh { Ok(()) } else { Err(Flaw::NotAfresh) };
    }
    if let Some(holder) = new.iter().find(|h| !plan.is_joining(h.seat)) {
        return Err(Flaw::NoState(holder.seat));
    }
    for transfer in plan.transfers() {
        let has_state = copies.iter().any(|h| h.seat == transfer.donor);
        if !has_state || layout.position(transfer.donor) != layout.position(transfer.joiner) {
            return Err(Flaw::BadDonor(transfer.joiner));
        }
    }
    layout.lost_state(&copies).map_or(Ok(()), |seat| Err(Flaw::StateLost(seat)))
}
