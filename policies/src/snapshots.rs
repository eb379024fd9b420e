//! Whether a fault takes a job back to a snapshot, and whether all parts of one can be left.

use reknit_protocol::snapshots::{Level, Placement};
use reknit_protocol::{Block, Cause, Obstacle, Seat, Situation};

use crate::PolicyPlanner;
use crate::layout::Layout;

impl PolicyPlanner {
    /// A seat whose state no live worker has. State that is each rank's own counts as lost with
    /// any fault, since it may change in the middle of a collective.
    pub(crate) fn lost_state(&self, situation: &Situation<'_>) -> Option<Seat> {
        let Situation { plan, copies, faults, is_restoring, .. } = *situation;
        let is_lost = is_restoring || self.history.constraints.own_state.is_some();
        let any = || faults.first().map(|fault| fault.holder.seat).unwrap_or_default();
        Layout::of(plan.start).lost_state(copies.iter()).or(is_lost.then(any))
    }

    /// Why snapshots cannot bring the state of `seat` back. With `and_its_node`, that goes too.
    pub(crate) fn why_no_snapshot(
        &self,
        situation: &Situation<'_>,
        seat: Seat,
        and_its_node: bool,
    ) -> Option<Obstacle> {
        let (plan, constraints) = (situation.plan, &self.history.constraints);
        let placement = Placement::new(&plan.blocks, constraints.seats(plan.start));
        let block_of = |seat| Block::find(&plan.blocks, seat);
        let lost = situation.faults.iter().filter(|it| matches!(it.cause, Cause::NodeLost(_)));
        let mut emptied = situation.emptied.clone();
        emptied.extend(
            lost.map(|it| it.holder.seat).chain(and_its_node.then_some(seat)).map(block_of),
        );
        let mut firsts = emptied.iter().filter_map(|&at| Some(placement.blocks().get(at)?.first));
        let has_no_copy = |seat: &Seat| {
            placement.holder_of(*seat).is_none_or(|it| emptied.contains(&block_of(it)))
        };
        match constraints.snapshots {
            None | Some(Level::Off) => Some(Obstacle::StateLost(seat)),
            Some(Level::Local) => firsts.next().map(Obstacle::StateLost),
            Some(Level::Copied) => firsts.find(has_no_copy).map(Obstacle::CopyLost),
        }
    }
}
