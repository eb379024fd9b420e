//! The policy as the leader sees it: its settings, what it has learned, and the way to each decision.

use std::collections::BTreeSet;
use std::time::Duration;

use reknit_protocol::{
    Action, Cause, Decision, Event, Fault, JobConfig, Loss, NodeChange, NodeId, NodeRecord,
    Obstacle, Outcome, Plan, Policy, Refill, Seat, Signal, Situation, Stage, Time,
};

use crate::Rulebook;
use crate::blame::Blame;
use crate::budgets::Budgets;
use crate::history::History;
use crate::paces::Paces;

#[derive(Clone, Debug)]
pub struct PolicyPlanner {
    pub(crate) job_config: JobConfig,
    pub(crate) book: Rulebook,
    pub(crate) budgets: Budgets,
    pub(crate) history: History,
    pub(crate) paces: Paces,
    pub(crate) blame: Blame,
    /// A rule has answered the last fault with joiners, whatever `--on-failure` says.
    has_ruled_a_repair: bool,
}

impl PolicyPlanner {
    pub fn new(job_config: JobConfig, book: Rulebook) -> Self {
        let (budgets, history, paces, blame) = Default::default();
        Self { job_config, book, budgets, history, paces, blame, has_ruled_a_repair: false }
    }

    /// Learns that a joiner has taken `seat`.
    pub fn joined(&mut self, seat: Seat) {
        self.budgets.joined(seat);
    }

    /// Learns that a step has committed after a change of the members.
    pub fn stepped(&mut self) {
        self.budgets.stepped();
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

    pub(crate) fn is_too_small(&self, plan: &Plan) -> Option<Obstacle> {
        self.too_few(plan, plan.members.len() as u32)
    }

    /// Why the script's result might change if it trained with `ranks`, unless that was asked for.
    pub(crate) fn would_change_the_result(&self, plan: &Plan, ranks: u32) -> Option<Obstacle> {
        let History { constraints, parked, ruled_size, .. } = &self.history;
        let (reason, usual) = constraints.not_elastic.as_ref()?;
        let wanted = plan.start.seats.saturating_sub(parked.len() as u32);
        let needed = ruled_size.unwrap_or(*usual).min(*usual).min(wanted);
        let would = ranks < needed && self.usual_action() != Action::ScaleIn;
        would.then(|| Obstacle::NotElastic(reason.clone()))
    }

    pub(crate) fn too_small(&self, left: u32, least: u32) -> Obstacle {
        match left {
            0 => Obstacle::NoWholeReplica,
            _ if !self.book.may_scale_in => Obstacle::ScaleInIsOff,
            _ => Obstacle::TooSmall { left, least },
        }
    }
}

impl Policy for PolicyPlanner {
    fn witness(&mut self, event: &Event, now: Time) {
        self.history.witness(event, now);
        match event {
            Event::Decision { decision, .. } => {
                let repairs = matches!(decision.action, Action::Auto | Action::Repair);
                self.has_ruled_a_repair = repairs && decision.rule.is_some();
            }
            Event::Joined { transfer, .. } => self.joined(transfer.joiner),
            Event::Recovered { .. } | Event::Grown { .. } => self.stepped(),
            _ => {}
        }
    }

    fn briefing(&self, plan: &Plan) -> Vec<Event> {
        let parked: Vec<_> = self.parked().iter().copied().collect();
        let ranks = plan.start.seats.saturating_sub(parked.len() as u32);
        let size = self.history.was_scaled.then_some(Event::Scaling { ranks, parked });
        let drained = self.history.nodes.drained().cloned();
        let drained = drained.map(|node| Event::Node {
            node,
            change: NodeChange::Drained,
            seats: Vec::new(),
        });
        size.into_iter().chain(drained).collect()
    }

    fn adopt_policy(&mut self, other: &Self) {
        (self.job_config, self.book) = (other.job_config, other.book.clone());
    }

    fn record(&self, node: &NodeId, cool_down: Duration) -> NodeRecord {
        self.history.nodes.record(node, cool_down)
    }

    fn parked(&self) -> &BTreeSet<Seat> {
        &self.history.parked
    }

    fn outcome_of(&self, cause: &Cause, stage: Stage, is_joiner: bool) -> Option<Outcome> {
        match cause {
            // What is wrong on a joiner's machine must not end a job whose members are healthy.
            Cause::BadInput { message } if !is_joiner => Some(Outcome::BadInput(message.clone())),
            Cause::NodeLost(Loss::Drained) if stage == Stage::Closed => {
                Some(Outcome::Stopped(Signal::TERM))
            }
            _ => None,
        }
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

    fn decide_seats(
        &mut self,
        plan: &Plan,
        faults: &[Fault],
        joining: &BTreeSet<Seat>,
        decision: &mut Decision,
    ) -> Refill {
        let mut empty = Vec::new();
        let is_its_own =
            |it: &&Fault| !matches!(it.cause, Cause::NodeLost(_) | Cause::Communicator { .. });
        for fault in faults.iter().filter(is_its_own) {
            if joining.contains(&fault.holder.seat) && !plan.members.is_empty() {
                let about_joiner = self.answer_joiner(plan, fault, decision.clone());
                if about_joiner.action == Action::ScaleIn {
                    empty.push(fault.holder.seat);
                    decision.obstacles.extend(about_joiner.obstacles);
                }
            }
        }
        if self.is_too_small(plan).is_some() {
            // Nobody can train without more seats, so each of them is worth another try.
            return Refill::All;
        } else if decision.action == Action::ScaleIn && decision.rule.is_some() {
            // The answer to a later fault must not fill what this rule has left empty.
            empty.extend(faults.iter().map(|fault| fault.holder.seat));
        }
        Refill::AllBut(empty)
    }

    fn too_few(&self, plan: &Plan, ranks: u32) -> Option<Obstacle> {
        let least = self.least_size(plan);
        let is_below = (ranks < least.max(1)).then(|| self.too_small(ranks, least));
        let own_state = self.history.constraints.own_state.as_ref();
        let lacks_parts =
            own_state.filter(|(_, parts)| ranks < *parts).map(|_| Obstacle::NoWholeReplica);
        self.would_change_the_result(plan, ranks).or(is_below).or(lacks_parts)
    }

    fn refills(&self, plan: &Plan) -> bool {
        plan.hold || self.has_ruled_a_repair || self.usual_action() != Action::ScaleIn
    }
}
