//! The planner: it keeps what the policy has learned, and draws up the plan for each decision.

use std::collections::BTreeSet;
use std::time::Duration;

use reknit_protocol::{
    Action, Begin, Block, Cause, Commit, Decision, Epoch, Event, Fault, Finding, Holder, JobConfig,
    MeshError, NodeId, NodeRecord, Obstacle, Pace, Plan, Planner, Seat, Seen, Situation, Start,
    Time, Transfer, WorkerId,
};

use crate::Rulebook;
use crate::blame::{self, Blame};
use crate::budgets::Budgets;
use crate::donors::Donors;
use crate::history::History;
use crate::layout::Layout;
use crate::paces::Paces;

#[derive(Clone, Debug)]
pub struct PolicyPlanner {
    pub(crate) job_config: JobConfig,
    pub(crate) book: Rulebook,
    pub(crate) budgets: Budgets,
    pub(crate) history: History,
    pub(crate) paces: Paces,
    pub(crate) set_up_time: Option<Duration>,
    blame: Blame,
    /// A rule has answered the last fault with joiners, whatever `--on-failure` says.
    has_ruled_a_repair: bool,
}

impl PolicyPlanner {
    pub fn new(job_config: JobConfig, book: Rulebook) -> Self {
        let (budgets, history, paces, blame) = Default::default();
        Self {
            job_config,
            book,
            budgets,
            history,
            paces,
            blame,
            set_up_time: None,
            has_ruled_a_repair: false,
        }
    }

    /// What the job itself does where no rule says otherwise.
    pub(crate) fn usual_action(&self) -> Action {
        let JobConfig { on_failure, during_reboot, .. } = self.job_config;
        if on_failure == Action::Reboot { during_reboot } else { on_failure }
    }

    /// The fewest ranks that may train.
    pub(crate) fn least_size(&self, plan: &Plan) -> u32 {
        self.least_of(plan.start.seats)
    }

    fn least_of(&self, seats: u32) -> u32 {
        let JobConfig { min_nodes, max_nodes, .. } = self.job_config;
        let to_start = u64::from(seats) * u64::from(min_nodes) / u64::from(max_nodes.max(1));
        let floor = if self.book.may_scale_in { 1 } else { to_start as u32 };
        self.book.min_ranks.of(seats).max(floor).min(seats)
    }

    /// Why `ranks` may not train.
    pub(crate) fn too_few(&self, plan: &Plan, ranks: u32) -> Option<Obstacle> {
        let least = self.least_size(plan);
        let is_below = (ranks < least.max(1)).then(|| self.too_small(ranks, least));
        self.would_change_the_result(plan, ranks).or(is_below)
    }

    pub(crate) fn too_small(&self, left: u32, least: u32) -> Obstacle {
        match left {
            0 => Obstacle::NoWholeReplica,
            _ if !self.book.may_scale_in => Obstacle::ScaleInIsOff,
            _ => Obstacle::TooSmall { left, least },
        }
    }
}

impl Planner for PolicyPlanner {
    fn witness(&mut self, event: &Event, now: Time) {
        self.history.witness(event, now);
        if let Event::Decision { decision, .. } = event {
            let repairs = matches!(decision.action, Action::Auto | Action::Repair);
            self.has_ruled_a_repair = repairs && decision.rule.is_some();
        }
    }

    fn record(&self, node: &NodeId) -> NodeRecord {
        self.history.record(node)
    }

    fn adopt_policy(&mut self, other: &Self) {
        (self.job_config, self.book) = (other.job_config, other.book.clone());
    }

    fn set_up_took(&mut self, time: Duration) {
        self.set_up_time = Some(time);
    }

    fn pace(&mut self, plan: &Plan, holder: &Holder, pace: Pace, now: Time) -> Option<Cause> {
        self.paces.learn(plan, holder, pace, &self.book, now)
    }

    fn is_straggler(&self, worker: WorkerId) -> bool {
        self.paces.is_straggler(worker)
    }

    fn parked(&self) -> &BTreeSet<Seat> {
        &self.history.parked
    }

    fn was_scaled(&self) -> bool {
        self.history.was_scaled
    }

    fn drained(&self) -> Vec<NodeId> {
        self.history.drained().cloned().collect()
    }

    fn park(&self, plan: &Plan, usable: &[Seat], ranks: u32) -> Result<Vec<Seat>, String> {
        crate::parking::park(plan, usable, (ranks, self.least_size(plan)), self.parked())
    }

    fn blame(&mut self, seen: &[Seen<'_>], members: usize, now: Time) -> Vec<Finding> {
        let mut findings = self.blame.judge(seen, members, now);
        if let Some(last) = self.history.last_hang {
            findings.iter_mut().for_each(|finding| blame::allow_more(finding, last));
        }
        findings
    }

    fn foresee(&self, situation: &Situation<'_>, is_culprit: bool) -> Decision {
        self.answer_in_advance(situation, is_culprit)
    }

    fn decide(&mut self, situation: &Situation<'_>) -> Decision {
        self.answer(situation, false)
    }

    fn decide_joiner(&mut self, plan: &Plan, fault: &Fault, ruled: Decision) -> Decision {
        self.answer_joiner(plan, fault, ruled)
    }

    fn decide_stuck(&mut self, plan: &Plan, obstacle: Obstacle) -> Decision {
        self.answer_stuck(plan, obstacle)
    }

    fn is_too_small(&self, plan: &Plan) -> Option<Obstacle> {
        self.too_few(plan, plan.members.len() as u32)
    }

    fn would_change_the_result(&self, plan: &Plan, ranks: u32) -> Option<Obstacle> {
        let History { constraints, parked, ruled_size, .. } = &self.history;
        let (reason, usual) = constraints.not_elastic.as_ref()?;
        let wanted = plan.start.seats.saturating_sub(parked.len() as u32);
        let needed = ruled_size.unwrap_or(*usual).min(*usual).min(wanted);
        let would = ranks < needed && self.usual_action() != Action::ScaleIn;
        would.then(|| Obstacle::NotElastic(reason.clone()))
    }

    fn refills(&self, plan: &Plan) -> bool {
        plan.hold || self.has_ruled_a_repair || self.usual_action() != Action::ScaleIn
    }

    fn has_all_state(&self, plan: &Plan, copies: &[Holder]) -> bool {
        has_all_state(plan, copies)
    }

    fn joined(&mut self, seat: Seat) {
        self.budgets.joined(seat);
    }

    fn stepped(&mut self) {
        self.budgets.stepped();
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

    fn grow(&self, parent: &Plan, ready: &[Holder]) -> Option<Plan> {
        let mut holders: Vec<Holder> = parent.holders().chain(ready).cloned().collect();
        holders.sort_by_key(|holder| holder.seat);
        let plan = child(parent, &holders, Begin::Afresh);
        let mut donors = Donors::new(parent);
        let joiners = ready.iter().filter(|joiner| has_seat(&plan.members, joiner.seat));
        let transfers =
            joiners.map(|joiner| donors.take(joiner, |seat| has_seat(&plan.members, seat)));
        let transfers: Vec<Transfer> = transfers.collect::<Option<_>>()?;
        // A keeper that no replica takes in may have the only copy of its state.
        let keeps_state = transfers.iter().all(|transfer| has_seat(&plan.members, transfer.donor));
        if self.is_too_small(&plan).is_some()
            || !transfers.is_empty() && !self.history.constraints.allow_new_members()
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
        let can_go_on = !plan.members.is_empty() && self.history.constraints.allow_new_members();
        can_go_on.then_some(Plan { hold, leavers, ..plan })
    }

    fn lender(&self, plan: &Plan, joiner: &Holder) -> Option<Holder> {
        let layout = Layout::of(plan.start);
        let is_alike =
            |holder: &&Holder| layout.position(holder.seat) == layout.position(joiner.seat);
        plan.holders().filter(is_alike).find(|holder| !plan.is_joining(holder.seat)).cloned()
    }
}

fn has_seat(holders: &[Holder], seat: Seat) -> bool {
    holders.binary_search_by_key(&seat, |holder| holder.seat).is_ok()
}

pub(crate) fn has_all_state(plan: &Plan, copies: &[Holder]) -> bool {
    Layout::of(plan.start).lost_state(copies.iter()).is_none()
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
