//! Replays the faults of an event log. Each meets the plan that the job really had, while repeats
//! and budgets follow the policy that is being tried.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use reknit_config::ExplainConfig;
use reknit_policies::PolicyPlanner;
use reknit_protocol::{
    Ailment, Cause, Constraints, Epoch, Event, Fault, Hang, HangKind, Holder, Loss, MAX_SEATS,
    Mesh, Need, NodeChange, NodeId, Plan, Planner, Progress, Raised, Rank, Seat, Signal, Situation,
    Source, Stage, Start, Terms, Time, WorkerId,
};
use serde::Deserialize;

use super::{Explanation, answer};
use crate::error::Error;
use crate::events::{self, count, who};

const MAX_FAULTS: usize = 100_000;

/// The fields of any kind of event that a replay needs. Older logs lack some.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    time: String,
    event: String,
    node: Option<NodeId>,
    seat: Option<Seat>,
    worker: WorkerId,
    rank: Option<Rank>,
    pid: Option<u32>,
    cause: String,
    message: Option<String>,
    signal: Option<String>,
    code: Option<i32>,
    output: String,
    stage: String,
    step: Option<u64>,
    hang: String,
    source: String,
    needs: String,
    xid: Option<u32>,
    after_ms: f64,
    computing_ms: f64,
    usual_ms: f64,
    tensor: String,
    tainted: (u64, u64),
    not_elastic: Option<String>,
    ranks: Option<u32>,
    unrecoverable: Option<String>,
    replicas_differ: bool,
    action: String,
    spares: u32,
    planned: bool,
    saves: bool,
    decision: Option<Box<Line>>,
    epoch: Epoch,
    hold: bool,
    restarts: u32,
    mesh: Option<String>,
    /// A number in a plan, and a list elsewhere.
    seats: serde_json::Value,
    members: Vec<Holder>,
    keepers: Vec<Holder>,
    replicas: Vec<Vec<Seat>>,
}

struct Replay<'a> {
    config: &'a ExplainConfig,
    planner: PolicyPlanner,
    /// The plan in force when the faults came, and the newest.
    plans: [Option<Plan>; 2],
    faults: Vec<Line>,
    now: Time,
    explanations: Vec<Explanation>,
}

pub(super) fn explain(
    path: &Path,
    config: &ExplainConfig,
) -> Result<(String, Vec<Explanation>), Error> {
    let planner = PolicyPlanner::new(config.terms, config.rules.clone());
    let mut replay = Replay {
        config,
        planner,
        plans: [None, None],
        faults: Vec::new(),
        now: Time::ZERO,
        explanations: Vec::new(),
    };
    let broken = events::read(path, |line| {
        replay.take(line);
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
    fn take(&mut self, mut line: Line) {
        let time =
            line.time.parse::<Timestamp>().ok().and_then(|time| time.as_duration().try_into().ok());
        self.now = self.now.max(time.unwrap_or_default());
        match line.event.as_str() {
            "plan" => self.on_plan(line),
            "fault" => {
                if self.faults.is_empty() {
                    self.plans[0] = self.plans[1].clone();
                }
                self.faults.push(line);
            }
            "decision" => {
                let faults = std::mem::take(&mut self.faults);
                self.answer(&faults, &line);
            }
            "warning" if self.faults.is_empty() => {
                if let Some(decision) = line.decision.take() {
                    self.plans[0] = self.plans[1].clone();
                    line.stage = "training".into();
                    self.answer(&[line], &decision);
                }
            }
            "constraints" => {
                let Line { not_elastic, ranks, unrecoverable, replicas_differ, .. } = line;
                let not_elastic = not_elastic.zip(ranks);
                let found = Constraints {
                    not_elastic,
                    unrecoverable,
                    replicas_differ,
                    ..Default::default()
                };
                self.planner.witness(&Event::Constrained(Box::new(found)), self.now);
            }
            "forecast" if line.saves => self.witness_checkpoint(0),
            "checkpoint_saved" | "resumed" => self.witness_checkpoint(line.step.unwrap_or(0)),
            "recovered" => self.planner.stepped(),
            "joined" => line.seat.into_iter().for_each(|seat| self.planner.joined(seat)),
            "ended" => (self.plans, self.faults) = Default::default(),
            _ => {}
        }
    }

    fn witness_checkpoint(&mut self, resumes_at: u64) {
        let progress = Progress { resumes_at, ..Progress::default() };
        self.planner.witness(&Event::Progress(progress), self.now);
    }

    fn on_plan(
        &mut self,
        Line { epoch, hold, restarts, mesh, seats, members, keepers, replicas, .. }: Line,
    ) {
        let first = self.plans[1].as_ref().map(|plan| plan.start).filter(|_| epoch != Epoch(0));
        let seats = seats
            .as_u64()
            .or(first.map(|start| start.seats.into()))
            .unwrap_or(members.len() as u64);
        let mesh: Mesh = mesh.and_then(|mesh| mesh.parse().ok()).unwrap_or(self.config.terms.mesh);
        let seats = seats.clamp(1, MAX_SEATS.into()) as u32;
        let Ok(mesh) = mesh.fit(seats) else { return };
        if members.iter().chain(&keepers).any(|holder| holder.seat.0 >= seats) {
            return;
        }
        if first.is_none() {
            let nodes = count_nodes(&members).max(1);
            let terms = Terms {
                min_nodes: self.config.terms.min_nodes.min(nodes),
                max_nodes: nodes,
                ..self.config.terms
            };
            self.planner = PolicyPlanner::new(terms, self.config.rules.clone());
        }
        let start = Start { seats, mesh, restarts, ..Start::default() };
        self.plans[1] =
            Some(Plan { epoch, start, hold, members, keepers, replicas, ..Plan::default() });
    }

    fn answer(&mut self, lines: &[Line], decided: &Line) {
        let Some(plan) = &self.plans[0] else { return };
        let faults: Vec<Fault> = lines.iter().filter_map(|line| fault(line, plan)).collect();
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
        let stage = match line.stage.as_str() {
            "training" => Stage::Training { step: line.step },
            "set_up" => Stage::SetUp,
            "closed" => Stage::Closed,
            _ => Stage::NoJob,
        };
        let is_lost = u32::from(matches!(root.cause, Cause::NodeLost(_)));
        let situation = Situation {
            now: self.now,
            plan,
            stage,
            faults: &faults,
            copies: if stage == Stage::NoJob { &[] } else { &copies },
            can_reboot: self.config.can_reboot || decided.action == "reboot",
            draining: decided.planned,
            spares: decided.spares.min(MAX_SEATS),
            seated_nodes: count_nodes(&plan.members).saturating_sub(is_lost),
            absent_nodes: is_lost,
        };
        // A node that fails again has come back, whether or not it was rebooted then.
        let back = Event::Node {
            node: root.holder.node.clone(),
            change: NodeChange::Rebooted,
            seats: Vec::new(),
        };
        self.planner.witness(&back, self.now);
        let is_culprit = line.seat.is_some();
        let (reading, decision) = answer(&mut self.planner, &situation, is_culprit);
        let fault = format!("{} {}", who(root), line.message.as_deref().unwrap_or(&line.cause));
        self.explanations.push(Explanation {
            fault,
            reading,
            decision,
            past: Some((line.time.clone(), decided.action.clone())),
        });
    }
}

fn count_nodes(holders: &[Holder]) -> u32 {
    holders.chunk_by(|a, b| a.node == b.node).count() as u32
}

fn fault(line: &Line, plan: &Plan) -> Option<Fault> {
    let (node, cause, output) = (line.node.clone()?, cause(line)?, line.output.clone());
    if line.event == "fault" {
        let holder = Holder { seat: line.seat?, worker: line.worker, node };
        return Some(Fault { holder, rank: line.rank, pid: line.pid, cause, output });
    }
    let holder = plan
        .holders()
        .find(|h| h.node == node && line.seat.is_none_or(|seat| seat == h.seat))?
        .clone();
    Some(Fault { rank: plan.rank_of(holder.worker), holder, pid: line.pid, cause, output })
}

fn cause(line: &Line) -> Option<Cause> {
    let message = line.message.as_deref().unwrap_or_default();
    let detail = || message.split_once(": ").map_or(message, |(_, detail)| detail).to_owned();
    let time =
        |milliseconds: f64| Duration::try_from_secs_f64(milliseconds / 1000.0).unwrap_or_default();
    Some(match line.cause.as_str() {
        "killed" => Cause::Killed {
            signal: (1..=64).map(Signal).find(|signal| Some(signal.to_string()) == line.signal)?,
        },
        "exited" => {
            let raised = message
                .strip_prefix("raised ")
                .map(|error| Raised { error: error.into(), place: String::new() });
            Cause::Exited { code: line.code?, raised }
        }
        "hung" => {
            let kinds = [HangKind::Frozen, HangKind::Deadlocked, HangKind::Busy];
            Cause::Hung(Box::new(Hang::of(
                kinds.into_iter().find(|kind| kind.name() == line.hang)?,
                time(line.after_ms),
            )))
        }
        "slow" => Cause::Slow { computing: time(line.computing_ms), usual: time(line.usual_ms) },
        "corrupt" => Cause::Corrupt { tensor: line.tensor.clone(), tainted: line.tainted },
        "unhealthy" => {
            let source = Source::ALL.into_iter().find(|source| source.name() == line.source)?;
            let need = Need::ALL.into_iter().find(|need| need.name() == line.needs)?;
            Cause::Unhealthy(Ailment { xid: line.xid, ..Ailment::new(source, need, &detail()) })
        }
        "node_lost" => {
            let mut losses =
                [Loss::Drained, Loss::Silent, Loss::Deposed, Loss::Missing, Loss::Rebooting]
                    .into_iter();
            Cause::NodeLost(
                losses.find(|loss| message.ends_with(&loss.to_string())).unwrap_or(Loss::Closed),
            )
        }
        "section_timeout" => Cause::SectionTimeout { section: message.split('"').nth(1)?.into() },
        "join_refused" => Cause::JoinRefused { reason: detail() },
        "stranded" => Cause::Stranded { reason: detail() },
        "bad_input" => Cause::BadInput { message: detail() },
        name => {
            let plain = [
                Cause::OutOfMemory,
                Cause::LeftEarly,
                Cause::Abandoned,
                Cause::Unresponsive,
                Cause::JoinTimeout,
            ];
            plain.into_iter().find(|cause| cause.name() == name)?
        }
    })
}
