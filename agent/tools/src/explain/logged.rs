//! Replays the faults of an event log. Each meets the plan that the job really had, while repeats
//! and budgets follow the policy that is being tried.

use std::path::Path;

use jiff::Timestamp;
use reknit_base::error::Error;
use reknit_config::ExplainConfig;
use reknit_events::record::{
    Begins, ConstraintFields, DecisionFields, FaultFields, PlanFields, StageName, Stall,
    WarningFields,
};
use reknit_events::{Entry, Record, count, who};
use reknit_policies::PolicyPlanner;
use reknit_protocol::{
    Action, Block, Cause, Constraints, Epoch, Event, Fault, Holder, JobConfig, MAX_SEATS, Mesh,
    NodeChange, Plan, Policy, Progress, Situation, Stage, Start, Time,
};

use super::{Explanation, answer};

const MAX_FAULTS: usize = 100_000;

/// A fault, or a warning that the policy was asked about.
struct Logged {
    time: String,
    fault: Fault,
    message: String,
    stage: Stage,
    /// It is one worker's, and not its whole node's.
    is_culprit: bool,
}

struct Replay<'a> {
    config: &'a ExplainConfig,
    planner: PolicyPlanner,
    /// The plan in force when the faults came, and the newest.
    plans: [Option<Plan>; 2],
    faults: Vec<Logged>,
    now: Time,
    explanations: Vec<Explanation>,
}

pub(super) fn explain(
    path: &Path,
    config: &ExplainConfig,
) -> Result<(String, Vec<Explanation>), Error> {
    let planner = PolicyPlanner::new(config.job_config, config.rules.clone());
    let mut replay = Replay {
        config,
        planner,
        plans: [None, None],
        faults: Vec::new(),
        now: Time::ZERO,
        explanations: Vec::new(),
    };
    let broken = reknit_events::read(path, |record| {
        replay.take(record);
        if replay.explanations.len() > MAX_FAULTS {
            return Err(format!("it has over {MAX_FAULTS} faults; give a part of it"));
        }
        Ok(())
    })
    .map_err(|error| match error.to_string() {
        problem if problem.ends_with("UTF-8") => {
            Error::WrongCall(problem + ", and a policy with --config")
        }
        _ => error,
    })?;
    let broken = if broken > 0 {
        format!(", and {} that cannot be read", count(broken, "line"))
    } else {
        String::new()
    };
    Ok((
        format!(
            "{} has {}{broken}.",
            path.display(),
            count(replay.explanations.len() as u32, "fault")
        ),
        replay.explanations,
    ))
}

impl Replay<'_> {
    fn take(&mut self, Record { time, entry, .. }: Record) {
        let at = time.parse::<Timestamp>().ok().and_then(|it| it.as_duration().try_into().ok());
        self.now = self.now.max(at.unwrap_or_default());
        if self.faults.is_empty() && matches!(entry, Entry::Fault(_) | Entry::Warning(_)) {
            self.plans[0] = self.plans[1].clone();
        }
        match entry {
            Entry::Plan(plan) => self.on_plan(plan),
            Entry::Fault(fault) => self.faults.extend(Logged::of_fault(time, *fault)),
            Entry::Decision { decision, .. } => {
                let faults = std::mem::take(&mut self.faults);
                self.answer(&faults, &decision);
            }
            Entry::Warning(warning) if self.faults.is_empty() => {
                let logged =
                    self.plans[0].as_ref().and_then(|it| Logged::of_warning(time, &warning, it));
                if let Some((logged, decision)) = logged.zip(warning.decision) {
                    self.answer(&[logged], &decision);
                }
            }
            Entry::Constraints(ConstraintFields {
                not_elastic,
                ranks,
                unrecoverable,
                replicas_differ,
                cannot_abort,
                own_state,
                own_state_ranks,
                snapshots,
                ..
            }) => {
                let not_elastic = not_elastic.zip(ranks);
                let found = Constraints {
                    not_elastic,
                    unrecoverable,
                    replicas_differ,
                    cannot_abort,
                    own_state: own_state.zip(own_state_ranks),
                    snapshots,
                    ..Default::default()
                };
                self.planner.witness(&Event::Constrained(Box::new(found)), self.now);
            }
            Entry::Forecast(forecast) if forecast.saves => self.witness_checkpoint(0),
            Entry::CheckpointSaved { step, .. } | Entry::Resumed { step, .. } => {
                self.witness_checkpoint(step)
            }
            Entry::Recovered(Stall { epoch, step, .. }) => {
                self.planner.witness(
                    &Event::Recovered { epoch, step, phases: Default::default() },
                    self.now,
                );
            }
            Entry::Joined(join) => self.planner.joined(join.seat),
            Entry::Ended(_) => (self.plans, self.faults) = Default::default(),
            _ => {}
        }
    }

    fn witness_checkpoint(&mut self, resumes_at: u64) {
        let progress = Progress { resumes_at, ..Progress::default() };
        self.planner.witness(&Event::Progress(progress), self.now);
    }

    fn on_plan(&mut self, plan: PlanFields) {
        let PlanFields {
            epoch,
            begins,
            hold,
            restarts,
            mesh,
            seats,
            members,
            keepers,
            replicas,
            ..
        } = plan;
        let first = self.plans[1].as_ref().map(|plan| plan.start).filter(|_| epoch != Epoch(0));
        let mesh: Mesh = mesh.parse().unwrap_or(self.config.job_config.mesh);
        let seats = seats.max(members.len() as u32).clamp(1, MAX_SEATS);
        let Ok(mesh) = mesh.fit(seats) else { return };
        if members.iter().chain(&keepers).any(|holder| holder.seat.0 >= seats) {
            return;
        }
        if first.is_none() {
            let nodes = count_nodes(&members).max(1);
            let job_config = JobConfig {
                min_nodes: self.config.job_config.min_nodes.min(nodes),
                max_nodes: nodes,
                ..self.config.job_config
            };
            self.planner = PolicyPlanner::new(job_config, self.config.rules.clone());
        }
        let start = Start { seats, mesh, restarts, ..Start::default() };
        // The log has no blocks, but the workers that start together show them.
        let block = |of: &[Holder]| Block { first: of[0].seat, size: of.len() as u32, node: None };
        let blocks = match &self.plans[1] {
            Some(before) if begins != Begins::Afresh => before.blocks.clone(),
            _ => members.chunk_by(|a, b| a.node == b.node).map(block).collect(),
        };
        self.plans[1] = Some(Plan {
            epoch,
            start,
            hold,
            blocks,
            members,
            keepers,
            replicas,
            ..Plan::default()
        });
    }

    fn answer(&mut self, lines: &[Logged], decided: &DecisionFields) {
        let Some(plan) = &self.plans[0] else { return };
        let faults: Vec<Fault> = lines.iter().map(|line| line.fault.clone()).collect();
        let (Some(root), Some(line)) = (faults.first(), lines.first()) else { return };
        let is_hit = |holder: &Holder, fault: &Fault| match fault.cause {
            Cause::NodeLost(_) => holder.node == fault.holder.node,
            _ => holder.worker == fault.holder.worker,
        };
        let copies: Vec<Holder> = plan
            .holders()
            .filter(|holder| !faults.iter().any(|f| is_hit(holder, f)))
            .cloned()
            .collect();
        let stage = line.stage;
        let is_lost = u32::from(matches!(root.cause, Cause::NodeLost(_)));
        let situation = Situation {
            now: self.now,
            plan,
            stage,
            faults: &faults,
            copies: if stage == Stage::NoJob { &[] } else { &copies },
            can_reboot: self.config.can_reboot || decided.action == Action::Reboot,
            draining: decided.planned,
            spares: decided.spares.min(MAX_SEATS),
            seated_nodes: count_nodes(&plan.members).saturating_sub(is_lost),
            absent_nodes: is_lost,
            is_restoring: false,
            emptied: Default::default(),
        };
        // A node that fails again has come back, whether or not it was rebooted then.
        let back = Event::Node {
            node: root.holder.node.clone(),
            change: NodeChange::Rebooted,
            seats: Vec::new(),
        };
        self.planner.witness(&back, self.now);
        let (reading, decision) = answer(&mut self.planner, &situation, line.is_culprit);
        let fault = format!("{} {}", who(root), line.message);
        self.explanations.push(Explanation {
            fault,
            reading,
            decision,
            past: Some((line.time.clone(), decided.action.name().into())),
        });
    }
}

fn count_nodes(holders: &[Holder]) -> u32 {
    holders.chunk_by(|a, b| a.node == b.node).count() as u32
}

impl Logged {
    fn of_fault(time: String, FaultFields { culprit, stage, step }: FaultFields) -> Option<Self> {
        let holder = Holder { seat: culprit.seat, worker: culprit.worker, node: culprit.node };
        let (rank, pid, cause) = (culprit.rank, culprit.pid, culprit.cause.to_cause()?);
        let stage = match stage {
            StageName::NoJob => Stage::NoJob,
            StageName::SetUp => Stage::SetUp,
            StageName::Training => Stage::Training { step },
            StageName::Closed => Stage::Closed,
        };
        let fault = Fault { holder, rank, pid, cause, output: culprit.output };
        Some(Self { time, fault, message: culprit.cause.message, stage, is_culprit: true })
    }

    fn of_warning(time: String, warning: &WarningFields, plan: &Plan) -> Option<Self> {
        let WarningFields { node, seat, pid, cause, .. } = warning;
        let is_hit = |it: &&Holder| it.node == *node && seat.is_none_or(|seat| seat == it.seat);
        let holder = plan.holders().find(is_hit)?.clone();
        let (rank, message) = (plan.rank_of(holder.worker), cause.message.clone());
        let fault =
            Fault { holder, rank, pid: *pid, cause: cause.to_cause()?, output: String::new() };
        Some(Self {
            time,
            fault,
            message,
            stage: Stage::Training { step: None },
            is_culprit: seat.is_some(),
        })
    }
}
