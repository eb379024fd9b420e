//! Chooses the answer to a fault: what the rule wants, and the next best where that cannot be.

use std::time::Duration;

use reknit_protocol::{
    Action, Cause, Decision, Estimate, Fault, Holder, Loss, Obstacle, Plan, Policy, Remediation,
    Situation, Stage,
};

use crate::PolicyPlanner;
use crate::layout::Layout;
use crate::matching::{self, Case, Match, Reading};
use crate::planner::{has_replica, ranks_among};
use crate::remediations::elsewhere;

/// Without `--max-restarts`, a job with checkpoints stops after this many that lead to no newer one.
const MAX_RESTARTS_IN_VAIN: u32 = 3;
/// A second communicator that fails within this time has the nodes tested.
const BROKEN_AGAIN: Duration = Duration::from_secs(600);

/// Whether the job loses workers only because it was asked to.
fn is_planned(situation: &Situation<'_>) -> bool {
    let root = situation.faults.first().map(|fault| &fault.cause);
    let in_loop = matches!(situation.stage, Stage::Training { .. });
    root.is_none_or(|root| match root {
        Cause::NodeLost(Loss::Drained) => true,
        // A scheduler's signal may reach the workers before their runner can act on its own.
        Cause::Killed { signal } if signal.asks_to_leave() => situation.draining,
        _ => situation.draining && !in_loop,
    })
}

impl PolicyPlanner {
    /// Tries the rules on the root cause. With `can_report`, its worker still runs.
    pub fn read_rules(&self, situation: &Situation<'_>, can_report: bool) -> Reading {
        let Situation { plan, copies, spares, now, .. } = *situation;
        // Rules act on a worker or its node, and nobody is to blame for a communicator.
        let is_ruled = |root: &&Fault| !is_planned(situation) && !root.cause.is_a_communicators();
        let Some(fault) = situation.faults.first().filter(is_ruled) else {
            return Reading::default();
        };
        let (remaining, seats) = (ranks_among(plan, copies), plan.start.seats);
        let on_failure = self.job_config.on_failure;
        let case = Case { fault, now, spares, remaining, seats, on_failure, can_report };
        matching::read(&self.book.rules, &case, &self.history)
    }

    pub(crate) fn answer(&mut self, situation: &Situation<'_>, can_report: bool) -> Decision {
        let matched = self.read_rules(situation, can_report).matched;
        let on_failure = [self.job_config.on_failure];
        let mut actions = matched.as_ref().map_or(&on_failure[..], |matched| &matched.actions);
        let wanted = actions[0];
        let mut decision =
            Decision::new(self.meanwhile(wanted, matched.as_ref()), wanted, Vec::new());
        (decision.spares, decision.is_planned) = (situation.spares, is_planned(situation));
        decision.rule = matched.as_ref().map(|matched| matched.rule.name.clone());
        if wanted == Action::Report {
            return decision;
        }
        if let Some(matched) = &matched
            && !self.spend_budget(matched, &mut decision, situation)
        {
            actions = &[];
        }
        self.choose(situation, &mut decision);
        let is_broken = situation.faults.first().is_some_and(|it| it.cause.is_a_communicators());
        decision.tests_nodes = decision.action != Action::Stop && self.suspects_network(situation);
        let Situation { plan, copies, .. } = *situation;
        let goes_on = !matches!(decision.action, Action::Restart | Action::Stop);
        if is_broken
            && goes_on
            && !decision.goes_back
            && !plan.hold
            && copies.len() == plan.members.len()
        {
            return Decision { action: Action::Redo, ..decision };
        }
        if let Some(root) = situation.faults.first().filter(|_| !is_broken)
            && decision.action != Action::Stop
            && !decision.is_planned
        {
            let is_built_in = matched.as_ref().is_some_and(|matched| matched.rule.is_built_in);
            let (remediation, obstacles) =
                self.first_remediation(situation, root, (actions, is_built_in), decision.action);
            decision.remediation =
                remediation.map(|remediation| (root.holder.node.clone(), remediation));
            decision.obstacles.splice(..0, obstacles);
        }
        if matches!(decision.action, Action::Auto | Action::ScaleIn) {
            self.scale_in_or_wait(situation, &mut decision);
        }
        let starts_workers =
            matches!(decision.action, Action::Auto | Action::Repair | Action::Restart);
        if let Some(matched) = matched.filter(|_| starts_workers && decision.remediation.is_none())
        {
            decision.delay = matched.delay;
        }
        decision
    }

    fn suspects_network(&self, situation: &Situation<'_>) -> bool {
        let mut recent = self.history.faults_within(BROKEN_AGAIN, situation.now);
        situation.faults.first().is_some_and(|root| match root.cause {
            Cause::Communicator { .. } => recent.any(|past| past.cause.is_a_communicators()),
            _ => root.blames_the_network(),
        })
    }

    /// The answer that a fault would get, with no budget spent on it.
    pub(crate) fn answer_in_advance(
        &self,
        situation: &Situation<'_>,
        is_culprit: bool,
    ) -> Decision {
        let is_symptom = situation.faults.first().is_some_and(|root| root.cause.is_a_symptom());
        let mut decision = self.clone().answer(situation, is_symptom);
        let asks_for = |action| decision.wanted == action;
        // No symptom is worth more than the policy asks for, or than the job's state.
        let is_too_dear = match decision.action {
            Action::Stop => !asks_for(Action::Stop) || decision.rule.is_none() && !is_culprit,
            Action::Restart => {
                let is_usual = asks_for(Action::Restart) || self.usual_action() == Action::Restart;
                !is_usual && matches!(situation.stage, Stage::Training { .. })
            }
            _ => false,
        };
        let is_for_the_job =
            decision.rule.is_some() && (asks_for(Action::Stop) || asks_for(Action::Restart));
        let is_straggler =
            matches!(situation.faults.first(), Some(Fault { cause: Cause::Slow { .. }, .. }));
        // A new worker is no cure for what the rule has put down to its node.
        let is_useless = decision.remediation.is_none()
            && !is_for_the_job
            && (!is_culprit || is_straggler && decision.wanted.remediation().is_some());
        if is_symptom && decision.action != Action::Report && (is_too_dear || is_useless) {
            if decision.obstacles.is_empty() {
                decision.obstacles.push(Obstacle::NoCulprit);
            }
            let Decision { rule, wanted, obstacles, spares, .. } = decision;
            return Decision { rule, spares, ..Decision::new(Action::Report, wanted, obstacles) };
        }
        decision
    }

    pub(crate) fn answer_joiner(
        &mut self,
        plan: &Plan,
        fault: &Fault,
        ruled: Decision,
    ) -> Decision {
        let Decision { rule, wanted, budget, delay, spares, is_planned, .. } = ruled;
        let is_spent =
            ruled.obstacles.into_iter().find(|o| matches!(o, Obstacle::BudgetSpent { .. }));
        let says = |action| rule.is_some() && wanted == action;
        let gives_up = says(Action::ScaleIn) || !self.refills(plan);
        let action = if plan.hold { Action::Repair } else { Action::Auto };
        let action = if says(Action::Stop) { Action::Stop } else { action };
        let mut decision = Decision {
            rule,
            budget,
            spares,
            is_planned,
            ..Decision::new(action, wanted, Vec::new())
        };
        let too_small = self.is_too_small(plan);
        if action == Action::Stop {
            return decision;
        } else if gives_up && too_small.is_none() {
            return Decision { action: Action::ScaleIn, ..decision };
        }
        let needs_every_rank = matches!(too_small, Some(Obstacle::NotElastic(_)));
        let allowed = match fault.cause {
            _ if is_planned => Ok(()),
            Cause::JoinTimeout if needs_every_rank => Err(Obstacle::NoRepair),
            _ => self.budgets.rejoin(fault.holder.seat, &fault.cause),
        };
        match (is_spent.or(allowed.err()), too_small) {
            (None, _) => decision.delay = delay,
            (Some(obstacle), None) => {
                (decision.action, decision.obstacles) = (Action::ScaleIn, vec![obstacle])
            }
            (Some(obstacle), Some(too_small)) => {
                decision.obstacles = vec![obstacle, too_small];
                if needs_every_rank {
                    decision.action = Action::Stop;
                } else {
                    self.restart(plan, Some(&fault.cause), &mut decision);
                }
            }
        }
        decision
    }

    pub(crate) fn answer_stuck(&mut self, plan: &Plan, obstacle: Obstacle) -> Decision {
        let is_planned = obstacle == Obstacle::NodesChanged;
        // A restart with the nodes that are left would change the result too.
        if let Obstacle::NotElastic(_) = obstacle {
            let obstacles = vec![obstacle, Obstacle::NoRepair];
            return Decision::new(Action::Stop, self.job_config.on_failure, obstacles);
        }
        let restart = Decision::new(Action::Restart, self.job_config.on_failure, vec![obstacle]);
        let mut decision = Decision { is_planned, ..restart };
        if !is_planned {
            self.restart(plan, None, &mut decision);
        }
        decision
    }

    /// What the job itself does, where `wanted` may be something that is done to a node.
    fn meanwhile(&self, wanted: Action, matched: Option<&Match>) -> Action {
        let is_the_users = matched.is_some_and(|matched| !matched.rule.is_built_in);
        match (wanted.remediation(), self.usual_action()) {
            (None, _) => wanted,
            (Some(Remediation::Reboot), Action::Auto) => self.job_config.during_reboot,
            (Some(_), Action::Stop) if is_the_users => self.job_config.during_reboot,
            (Some(_), usual) => usual,
        }
    }

    /// Whether the rule may act. If not, the decision falls to the next action.
    fn spend_budget(
        &self,
        Match { rule, .. }: &Match,
        decision: &mut Decision,
        situation: &Situation<'_>,
    ) -> bool {
        let Some(times) = rule.budget else { return true };
        let spent = self.history.uses_of(&rule.name, rule.within, situation.now);
        if spent < times {
            decision.budget = Some((spent + 1, times));
            return true;
        }
        decision.obstacles.push(Obstacle::BudgetSpent { times, window: rule.within });
        decision.action = match decision.wanted {
            wanted if wanted.remediation().is_some() => decision.action,
            Action::Restart | Action::Stop => Action::Stop,
            _ => Action::Restart,
        };
        false
    }

    /// Turns `decision.action` into one that the job can take.
    fn choose(&mut self, situation: &Situation<'_>, decision: &mut Decision) {
        let Situation { plan, stage, faults, .. } = *situation;
        let (wanted, root) = (decision.action, faults.first().map(|fault| &fault.cause));
        let is_planned = decision.is_planned;
        let mut fall_to = |action, obstacle| {
            decision.action = action;
            decision.obstacles.push(obstacle);
        };
        match (wanted, stage) {
            (_, Stage::Closed) if wanted != Action::Stop => {
                fall_to(Action::Stop, Obstacle::LoopEnded)
            }
            (Action::Stop, _) if root.is_some() => {}
            (_, Stage::NoJob | Stage::SetUp) if is_planned => {
                fall_to(Action::Restart, Obstacle::NodesChanged)
            }
            (_, Stage::SetUp)
                if !root.is_some_and(Cause::is_scripts_own) && self.budgets.start_for_free() =>
            {
                fall_to(Action::Restart, Obstacle::NothingCommitted);
            }
            (Action::Restart, _) if root.is_some() => self.restart(plan, root, decision),
            _ => match self.can_go_on(situation, is_planned) {
                Err(obstacle @ Obstacle::Unrecoverable(_)) => fall_to(Action::Stop, obstacle),
                Err(obstacle) => {
                    decision.obstacles.push(obstacle);
                    self.restart(plan, root, decision);
                }
                Ok(()) if self.lost_state(situation).is_some() => {
                    if wanted != Action::Repair {
                        fall_to(Action::Repair, Obstacle::NoWholeReplica);
                    }
                    decision.goes_back = true;
                }
                Ok(()) if wanted != Action::Repair && !has_replica(plan, situation.copies) => {
                    fall_to(Action::Repair, Obstacle::NoWholeReplica);
                }
                Ok(()) if matches!(wanted, Action::Auto | Action::ScaleIn | Action::Repair) => {}
                Ok(()) => decision.action = Action::ScaleIn,
            },
        }
    }

    /// Why no further restart is allowed, if none is.
    fn limit_on_restarts(&self, plan: &Plan) -> Option<Obstacle> {
        match (self.job_config.max_restarts, self.history.on_disk) {
            (None, Some((_, spent))) => {
                (spent >= MAX_RESTARTS_IN_VAIN).then_some(Obstacle::RestartsInVain(spent))
            }
            (most, _) => {
                let most = most.unwrap_or(0);
                (plan.start.restarts >= most).then_some(Obstacle::RestartsSpent(most))
            }
        }
    }

    /// A restart if one is allowed, and otherwise a stop.
    fn restart(&mut self, plan: &Plan, root: Option<&Cause>, decision: &mut Decision) {
        let obstacle = match root {
            Some(_) if decision.is_planned => None,
            Some(root) if self.budgets.repeats_mistake(root) => Some(Obstacle::SameMistake),
            _ => self.limit_on_restarts(plan),
        };
        decision.action = if obstacle.is_some() { Action::Stop } else { Action::Restart };
        decision.spends_restart = obstacle.is_none() && !(decision.is_planned && root.is_some());
        decision.obstacles.extend(obstacle);
        if decision.spends_restart {
            self.budgets.restart(root);
        }
    }

    /// What keeps the survivors from going on in their processes.
    fn can_go_on(&mut self, situation: &Situation<'_>, is_planned: bool) -> Result<(), Obstacle> {
        let Situation { plan, copies, faults, now, .. } = *situation;
        let constraints = &self.history.constraints;
        if let Some(reason) = &constraints.unrecoverable {
            return Err(Obstacle::Unrecoverable(reason.clone()));
        } else if constraints.replicas_differ {
            return Err(Obstacle::ReplicasDiffer);
        } else if let Some(library) = &constraints.cannot_abort {
            return Err(Obstacle::CannotAbort(library.clone()));
        }
        let step = match situation.stage {
            Stage::NoJob => return Err(Obstacle::NoJob),
            Stage::SetUp => return Err(Obstacle::NothingCommitted),
            Stage::Closed => return Err(Obstacle::LoopEnded),
            Stage::Training { step } => step,
        };
        let is_stranded = |fault: &Fault| matches!(fault.cause, Cause::Stranded { .. });
        if let Some(seat) = self.lost_state(situation) {
            self.why_no_snapshot(situation, seat, false).map_or(Ok(()), Err)?;
            // A survivor that cannot get to the step's edge is replaced, as part of the same fault.
            if plan.hold && faults.iter().all(is_stranded) {
                return Ok(());
            }
        } else if faults.iter().all(|fault| fault.rank.is_none()) && has_replica(plan, copies) {
            // Joiners have a budget of their own, and must not end a job whose members are healthy.
            return Ok(());
        } else if faults.iter().any(is_stranded) {
            return Err(Obstacle::Stranded);
        }
        let root = faults.first().map(|fault| &fault.cause).filter(|_| !is_planned);
        let step = step.unwrap_or(self.history.recovered_at);
        root.map_or(Ok(()), |root| self.budgets.recover(step, root, now))
    }

    fn scale_in_or_wait(&mut self, situation: &Situation<'_>, decision: &mut Decision) {
        let (plan, root) = (situation.plan, situation.faults.first());
        let without_node =
            root.filter(|_| decision.remediation.is_some()).map(|root| elsewhere(situation, root));
        let copies = without_node.as_deref().unwrap_or(situation.copies);
        let (left, least) = (ranks_among(plan, copies), self.least_size(plan));
        let shrinks = left < plan.members.len() as u32;
        if left < least || shrinks && !self.book.may_scale_in {
            decision.obstacles.push(self.too_small(left, least));
            decision.action = Action::Repair;
        } else if decision.wanted == Action::ScaleIn {
            self.history.ruled_size = Some(left);
        } else if let Some(obstacle) = self.would_change_the_result(plan, left) {
            decision.obstacles.push(obstacle);
            decision.action = Action::Repair;
        } else if decision.action == Action::Auto
            && root.is_some_and(|root: &Fault| root.rank.is_some())
        {
            decision.estimate = self.estimate(situation, copies, decision);
            if decision.estimate.is_some_and(|estimate| estimate.wait < estimate.scale_in) {
                decision.action = Action::Repair;
            }
        }
    }

    /// None unless all that it needs has been measured, and the seats are sure to come back.
    fn estimate(
        &self,
        situation: &Situation<'_>,
        copies: &[Holder],
        decision: &Decision,
    ) -> Option<Estimate> {
        let Situation { plan, spares, absent_nodes, .. } = *situation;
        let remediation = decision.remediation.as_ref().map(|(_, remediation)| *remediation);
        let reboot = match (absent_nodes + u32::from(remediation.is_some())).saturating_sub(spares)
        {
            0 => None,
            1 if remediation == Some(Remediation::Reboot) => {
                Some(self.history.nodes.reboot_time()?)
            }
            _ => return None,
        };
        let repair = self.history.repair_time.or(self.history.set_up_time)?;
        let wait = repair + reboot.unwrap_or_default();
        let layout = Layout::of(plan.start);
        let left: Vec<Holder> = layout.in_whole_replicas(copies).cloned().collect();
        let step = self.paces.step_with(plan.replicas.len() as u32)?;
        let smaller_step = self.paces.step_with(layout.by_replica(&left).len() as u32)?;
        // A joiner enters only at an edge, so the last of the smaller steps runs to its end.
        let steps = wait.div_duration_f64(smaller_step).ceil();
        let scale_in = smaller_step.saturating_sub(step).mul_f64(steps);
        Some(Estimate { wait, scale_in, step, smaller_step, repair, reboot })
    }
}
