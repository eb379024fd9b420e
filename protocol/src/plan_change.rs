//! A plan as it travels to a node that has an earlier one: only what differs.

use serde::{Deserialize, Serialize};

use crate::{Begin, Block, Epoch, Holder, MAX_SEATS, Plan, RunId, Seat, Start, Transfer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanChange {
    base: (RunId, Epoch),
    epoch: Epoch,
    start: Start,
    /// Without its transfers.
    begin: Begin,
    hold: bool,
    blocks: Vec<Edit<Block>>,
    /// These three are taken from the base's holders.
    members: Vec<Edit<Holder>>,
    keepers: Vec<Edit<Holder>>,
    leavers: Vec<Edit<Holder>>,
    /// Taken from a list in which every member goes back to its snapshot.
    transfers: Vec<Edit<Transfer>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Edit<T> {
    Keep { from: u32, to: u32 },
    Add(T),
}

impl PlanChange {
    pub fn between(base: &Plan, plan: &Plan) -> Self {
        let before: Vec<_> = base.holders().collect();
        let holders = |now| edits(&before, now, |holder: &Holder| holder.seat);
        let (blocks, restores) = (Vec::from_iter(&base.blocks), restores(&plan.members));
        Self {
            base: base.id(),
            epoch: plan.epoch,
            start: plan.start,
            begin: if plan.is_at_edge() { Begin::AtEdge(Vec::new()) } else { plan.begin.clone() },
            hold: plan.hold,
            blocks: edits(&blocks, &plan.blocks, |block| block.first),
            members: holders(&plan.members),
            keepers: holders(&plan.keepers),
            leavers: holders(&plan.leavers),
            transfers: edits(&Vec::from_iter(&restores), plan.transfers(), |it| it.joiner),
        }
    }

    /// None if it was not made from `base`.
    pub fn apply(&self, base: &Plan) -> Option<Plan> {
        let Self { epoch, start, hold, .. } = *self;
        if self.base != base.id()
            || start.seats > MAX_SEATS
            || start.mesh.seats() != Some(start.seats)
        {
            return None;
        }
        let before: Vec<_> = base.holders().collect();
        let members = edited(&before, &self.members)?;
        let begin = match &self.begin {
            Begin::AtEdge(_) => {
                Begin::AtEdge(edited(&Vec::from_iter(&restores(&members)), &self.transfers)?)
            }
            other => other.clone(),
        };
        Some(Plan {
            epoch,
            start,
            begin,
            blocks: edited(&Vec::from_iter(&base.blocks), &self.blocks)?,
            replicas: start.mesh.replica_axis().slices(members.iter().map(|holder| holder.seat)),
            members,
            keepers: edited(&before, &self.keepers)?,
            leavers: edited(&before, &self.leavers)?,
            hold,
        })
    }
}

fn restores(members: &[Holder]) -> Vec<Transfer> {
    members.iter().map(|holder| Transfer::from_snapshot(holder.seat)).collect()
}

/// It is right for any two lists, and short for those that are in the order of their seats.
fn edits<T: Clone + PartialEq>(
    before: &[&T],
    now: &[T],
    seat: impl Fn(&T) -> Seat,
) -> Vec<Edit<T>> {
    let (mut edits, mut at) = (Vec::new(), 0);
    for item in now {
        at += before[at..].iter().take_while(|old| seat(old) < seat(item)).count();
        match edits.last_mut() {
            _ if before.get(at) != Some(&item) => edits.push(Edit::Add(item.clone())),
            Some(Edit::Keep { to, .. }) if *to as usize == at => *to += 1,
            _ => edits.push(Edit::Keep { from: at as u32, to: at as u32 + 1 }),
        }
    }
    edits
}

fn edited<T: Clone>(before: &[&T], edits: &[Edit<T>]) -> Option<Vec<T>> {
    let mut now = Vec::new();
    for edit in edits {
        match *edit {
            Edit::Keep { from, to } => {
                now.extend(before.get(from as usize..to as usize)?.iter().copied().cloned())
            }
            Edit::Add(ref item) => now.push(item.clone()),
        }
        if now.len() > MAX_SEATS as usize {
            return None;
        }
    }
    Some(now)
}
