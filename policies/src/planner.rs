//! Draws up the plan for each decision.

use reknit_protocol::{
    Action, Begin, Block, Commit, Epoch, Holder, MeshError, Plan, Planner, Policy, Seat, Start,
    Transfer,
};

use crate::PolicyPlanner;
use crate::donors::Donors;
use crate::layout::Layout;

impl Planner for PolicyPlanner {
    fn park(&self, plan: &Plan, usable: &[Seat], ranks: u32) -> Result<Vec<Seat>, String> {
        crate::parking::park(plan, usable, (ranks, self.least_size(plan)), self.parked())
    }

    fn can_found(&self, seats: u32, founders: u32) -> Result<bool, MeshError> {
        let layout =
            Layout::of(Start { seats, mesh: self.job_config.mesh.fit(seats)?, ..Start::default() });
        let is_enough = founders >= self.book.min_ranks.of(seats).min(seats);
        let founders = || (0..founders).map(Seat);
        Ok(is_enough && founders().all(layout.is_whole_among(founders())))
    }

    fn afresh(
        &self,
        parent: Option<&Plan>,
        start: Start,
        blocks: Vec<Block>,
        members: Vec<Holder>,
    ) -> Plan {
        let seats = blocks.iter().map(|block| block.size).sum();
        let (mesh, max_restarts) =
            (self.job_config.mesh, self.job_config.max_restarts.unwrap_or(0));
        let start = Start { seats, mesh: mesh.fit(seats).unwrap_or(mesh), max_restarts, ..start };
        let epoch = parent.map_or(Epoch(0), |parent| parent.epoch.next());
        Plan { blocks, ..plan_of(epoch, start, &members, Begin::Afresh) }
    }

    fn after_fault(&self, parent: &Plan, copies: &[Holder], commit: Commit, hold: bool) -> Plan {
        let plan = child(parent, copies, Begin::AfterFault(commit));
        if plan.members.is_empty() {
            return Plan { keepers: copies.to_vec(), hold: true, ..plan };
        }
        Plan { hold, ..plan }
    }

    fn before_restore(&self, parent: &Plan, survivors: &[Holder], commit: Commit) -> Plan {
        Plan { keepers: survivors.to_vec(), ..self.after_fault(parent, &[], commit, true) }
    }

    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan> {
        let mut holders: Vec<Holder> = parent.holders().chain(ready).cloned().collect();
        holders.sort_by_key(|holder| holder.seat);
        let plan = child(parent, &holders, Begin::Afresh);
        let constraints = &self.history.constraints;
        if constraints.snapshots.is_some() && parent.members.is_empty() {
            let transfers = ready.iter().map(|it| Transfer::from_snapshot(it.seat)).collect();
            let is_whole = plan.members.len() as u32 == constraints.seats(parent.start);
            return is_whole.then_some(Plan { begin: Begin::AtEdge(transfers), ..plan });
        }
        let mut donors = Donors::new(parent);
        let joiners = ready.iter().filter(|joiner| has_seat(&plan.members, joiner.seat));
        let transfers =
            joiners.map(|joiner| donors.take(joiner, |seat| has_seat(&plan.members, seat)));
        let transfers: Vec<Transfer> = transfers.collect::<Option<_>>()?;
        // A keeper that no replica takes in may have the only copy of its state.
        let keeps_state = transfers.iter().all(|transfer| has_seat(&plan.members, transfer.donor));
        if self.is_too_small(&plan).is_some()
            || !transfers.is_empty() && !constraints.allow_new_members()
            || !keeps_state
            || transfers.is_empty() && !parent.hold
        {
            return None;
        }
        let leavers = left_out(parent, &plan);
        Some(Plan { begin: Begin::AtEdge(transfers), leavers, ..plan })
    }

    fn shrink(&self, parent: &Plan, staying: &[Holder]) -> Option<Plan> {
        let plan = child(parent, staying, Begin::AtEdge(Vec::new()));
        let must_wait = self.usual_action() == Action::Repair || !self.book.may_scale_in;
        let hold = parent.hold || must_wait || self.is_too_small(&plan).is_some();
        let leavers = left_out(parent, &plan);
        let constraints = &self.history.constraints;
        let can_go_on = !plan.members.is_empty()
            && constraints.allow_new_members()
            && constraints.own_state.is_none();
        can_go_on.then_some(Plan { hold, leavers, ..plan })
    }
}

fn has_seat(holders: &[Holder], seat: Seat) -> bool {
    holders.binary_search_by_key(&seat, |holder| holder.seat).is_ok()
}

/// How many of `holders` could train.
pub(crate) fn ranks_among(plan: &Plan, holders: &[Holder]) -> u32 {
    Layout::of(plan.start).in_whole_replicas(holders).count() as u32
}

pub(crate) fn has_replica(plan: &Plan, holders: &[Holder]) -> bool {
    Layout::of(plan.start).in_whole_replicas(holders).next().is_some()
}

fn left_out(parent: &Plan, plan: &Plan) -> Vec<Holder> {
    parent.holders().filter(|holder| !has_seat(&plan.members, holder.seat)).cloned().collect()
}

fn child(parent: &Plan, holders: &[Holder], begin: Begin) -> Plan {
    Plan {
        blocks: parent.blocks.clone(),
        ..plan_of(parent.epoch.next(), parent.start, holders, begin)
    }
}

/// The plan whose members are the whole replicas among `holders`, which are in seat order.
fn plan_of(epoch: Epoch, start: Start, holders: &[Holder], begin: Begin) -> Plan {
    let (layout, mut members) = (Layout::of(start), Vec::with_capacity(holders.len()));
    members.extend(layout.in_whole_replicas(holders).cloned());
    Plan { epoch, start, begin, replicas: layout.by_replica(&members), members, ..Plan::default() }
}
