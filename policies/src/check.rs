//! Judges a plan against its parent, whoever drew it up.

use std::collections::HashSet;

use reknit_protocol::snapshots::Placement;
use reknit_protocol::{Begin, Block, Plan, Seat, Transfer};

use crate::layout::Layout;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("its epoch does not follow its parent's")]
    BrokenChain,
    #[error("its members are not whole replicas in seat order")]
    BrokenReplicas,
    #[error("it starts without the first seats filled by new workers")]
    NotAfresh,
    #[error("the holder of seat {0} is not on the node that has that seat")]
    Misplaced(Seat),
    #[error("it has nobody to train and does not hold")]
    Idle,
    #[error("the holder of seat {0} has no state and no donor")]
    NoState(Seat),
    #[error("the donor for seat {0} is not a member that has that seat's state")]
    BadDonor(Seat),
    #[error("the state of seat {0} lives nowhere")]
    StateLost(Seat),
    #[error("it restores some seats from a snapshot, but not all")]
    PartlyRestored,
    #[error("the copy of seat {0}'s snapshots is not on another node")]
    BadCopy(Seat),
}

/// A plan that begins a run needs no parent, and may replace what another run left.
pub fn check(parent: Option<&Plan>, plan: &Plan) -> Result<(), Flaw> {
    let (layout, parent) =
        (Layout::of(plan.start), parent.filter(|p| p.start.run == plan.start.run));
    if plan.epoch.0 != parent.map_or(0, |parent| parent.epoch.0 + 1) {
        return Err(Flaw::BrokenChain);
    }
    let seats = || plan.members.iter().map(|holder| holder.seat);
    let is_listed = |replica: &Vec<Seat>| {
        replica.iter().enumerate().all(|(at, &seat)| {
            layout.position(seat) as usize == at
                && layout.replica(seat) == layout.replica(replica[0])
        })
    };
    if !seats().is_sorted_by(|a, b| a < b)
        || !seats().all(layout.is_whole_among(seats()))
        || plan.replicas.iter().map(Vec::len).sum::<usize>() != plan.members.len()
        || !plan.replicas.iter().all(is_listed)
    {
        return Err(Flaw::BrokenReplicas);
    }
    if plan.members.is_empty() && !plan.hold {
        return Err(Flaw::Idle);
    }
    for run in plan.members.chunk_by(|a, b| a.node == b.node) {
        let block = plan.blocks.get(Block::find(&plan.blocks, run[0].seat));
        if !block.is_some_and(|block| block.belongs_to(&run[0].node)) {
            return Err(Flaw::Misplaced(run[0].seat));
        }
    }
    // Holders are in seat order, so one walk of both plans finds those that have stayed.
    let mut before: Vec<_> = parent.into_iter().flat_map(Plan::holders).collect();
    // A fault may have come before the parent's leavers had left.
    if matches!(plan.begin, Begin::AfterFault(_)) {
        before.extend(parent.into_iter().flat_map(|parent| &parent.leavers));
        before.sort_by_key(|holder| holder.seat);
    }
    let mut before = before.into_iter().peekable();
    let (copies, new): (Vec<_>, Vec<_>) = plan.holders().partition(|holder| {
        while before.next_if(|older| older.seat < holder.seat).is_some() {}
        before.peek().is_some_and(|older| older.worker == holder.worker)
    });
    if plan.begin == Begin::Afresh {
        let fresh = copies.is_empty() && seats().eq((0..new.len() as u32).map(Seat));
        return if fresh { Ok(()) } else { Err(Flaw::NotAfresh) };
    }
    let joiners: HashSet<Seat> = plan.transfers().iter().map(|transfer| transfer.joiner).collect();
    if let Some(holder) = new.iter().find(|holder| !joiners.contains(&holder.seat)) {
        return Err(Flaw::NoState(holder.seat));
    }
    if plan.transfers().iter().any(Transfer::is_from_snapshot) {
        return check_restore(parent, plan);
    }
    for transfer in plan.transfers() {
        let has_state = |donor: Seat| {
            copies.binary_search_by_key(&donor, |holder| holder.seat).is_ok()
                && layout.position(donor) == layout.position(transfer.joiner)
        };
        if !has_state(transfer.donor) || !transfer.other_donors().all(has_state) {
            return Err(Flaw::BadDonor(transfer.joiner));
        }
    }
    // Where nobody trains, the rest may be in snapshots.
    let lost = layout.lost_state(copies.into_iter()).filter(|_| !plan.members.is_empty());
    lost.map_or(Ok(()), |seat| Err(Flaw::StateLost(seat)))
}

/// All go back together, so none may come from a plan in which it trains.
fn check_restore(parent: Option<&Plan>, plan: &Plan) -> Result<(), Flaw> {
    let members = &plan.members;
    if parent.is_none_or(|parent| !parent.members.is_empty())
        || !plan.transfers().iter().all(Transfer::is_from_snapshot)
        || members.iter().zip(0..).any(|(holder, seat)| holder.seat != Seat(seat))
    {
        return Err(Flaw::PartlyRestored);
    }
    let placement = Placement::new(&plan.blocks, members.len() as u32);
    let exposed = members.iter().find(|member| {
        let holder = placement.holder_of(member.seat).map(|seat| members.get(seat.0 as usize));
        holder.is_some_and(|holder| holder.is_none_or(|holder| holder.node == member.node))
    });
    exposed.map_or(Ok(()), |member| Err(Flaw::BadCopy(member.seat)))
}
