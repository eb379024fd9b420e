//! Turns the protocol's events into entries of the event log.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_base::error::exit_code;
use reknit_protocol::{
    Begin, Decision, Estimate, Event, Fault, Forecast, NodeChange, NodeId, Outcome, Phase, Phases,
    Plan, Progress, Remark, Seat, Stage, Transfer, Warning, total_of,
};

use super::record::{
    BadNode, Begins, ConstraintFields, Culprit, DecisionFields, End, Entry, EstimateFields,
    FaultFields, ForecastFields, Join, NodeFields, OutcomeName, PlanFields, StageName, Stall,
    TransferFields, WarningFields,
};

impl Entry {
    /// None for an event that the log leaves out, and for the end, which needs more.
    pub fn of(event: &Event) -> Option<Self> {
        let stall = |epoch, step, phases: &Phases| Stall {
            epoch,
            step,
            stall_ms: milliseconds(total_of(phases)),
            phases_ms: each_phase(phases),
        };
        Some(match event.clone() {
            Event::Waiting { present, needed } => Self::Waiting { present, needed },
            Event::Node { node, change, seats } => Self::of_node(node, change, seats),
            Event::WorkerStarted { holder, pid, warm, joiner } => {
                let (seat, worker, node) = (holder.seat, holder.worker, holder.node);
                Self::WorkerStarted { seat, worker, node, pid, warm, joiner }
            }
            Event::Fault { fault, stage } => {
                let (stage, step) = match stage {
                    Stage::NoJob => (StageName::NoJob, None),
                    Stage::SetUp => (StageName::SetUp, None),
                    Stage::Training { step } => (StageName::Training, step),
                    Stage::Closed => (StageName::Closed, None),
                };
                Self::Fault(Box::new(FaultFields { culprit: (&fault).into(), stage, step }))
            }
            Event::Decision { decision, vacant, ranks } => {
                Self::Decision { decision: Box::new((&*decision).into()), vacant, ranks }
            }
            Event::Plan(plan) => Self::Plan((&*plan).into()),
            Event::Constrained(found) => {
                let (not_elastic, ranks) = found.not_elastic.unzip();
                let (own_state, own_state_ranks) = found.own_state.unzip();
                Self::Constraints(ConstraintFields {
                    not_elastic,
                    ranks,
                    unrecoverable: found.unrecoverable,
                    cannot_join: found.cannot_join,
                    replicas_differ: found.replicas_differ,
                    cannot_abort: found.cannot_abort,
                    has_stepped: found.has_stepped,
                    own_state,
                    own_state_ranks,
                    snapshots: found.snapshots,
                })
            }
            Event::Forecast(forecast) => Self::Forecast((&*forecast).into()),
            Event::Recovered { epoch, step, phases } => {
                Self::Recovered(stall(epoch, step, &phases))
            }
            Event::Grown { epoch, step, phases } => Self::Grown(stall(epoch, step, &phases)),
            Event::Joined { epoch, transfer: Transfer { joiner, donor, .. }, ranks, phases } => {
                Self::Joined(Join {
                    epoch,
                    seat: joiner,
                    donor,
                    ranks,
                    phases_ms: each_phase(&phases),
                })
            }
            Event::Warning(warning) => {
                let Warning { node, seat, pid, cause, decision } = *warning;
                let (cause, decision) = ((&cause).into(), decision.as_ref().map(Into::into));
                Self::Warning(Box::new(WarningFields { node, seat, pid, decision, cause }))
            }
            Event::Tested { good, bad, unknown } => {
                let bad =
                    bad.into_iter().map(|(node, message)| BadNode { node, message }).collect();
                Self::NodesTested { good, bad, unknown }
            }
            Event::Remarked(remark) => match remark {
                Remark::Saved { step, path } => Self::CheckpointSaved { step, path },
                Remark::Saving { step } => Self::CheckpointBegun { step },
                Remark::Resumed { step, path } => Self::Resumed { step, path },
                Remark::NotSaved { step, reason } => {
                    Self::CheckpointFailed { step, message: reason }
                }
                Remark::WentBack { step, reached, from_copies } => {
                    Self::WentBack { step, steps_redone: reached.saturating_sub(step), from_copies }
                }
                Remark::Alert { kind, step, message } => Self::Alert { kind, step, message },
            },
            Event::Scaling { ranks, parked } => Self::Scaling { ranks, parked },
            Event::StopAsked(node) => Self::StopAsked { node },
            Event::LoopOpened(_) => Self::LoopOpened,
            Event::LoopClosed => Self::LoopClosed,
            Event::Progress(_) | Event::Ended(_) => return None,
        })
    }

    fn of_node(node: NodeId, change: NodeChange, seats: Vec<Seat>) -> Self {
        let (kind, message, time): (fn(NodeFields) -> Self, _, _) = match change {
            NodeChange::Leads => (Self::NodeLeads, None, None),
            NodeChange::Spare => (Self::NodeSpare, None, None),
            NodeChange::Seated => (Self::NodeSeated, None, None),
            NodeChange::Draining => (Self::NodeDraining, None, None),
            NodeChange::Drained => (Self::NodeDrained, None, None),
            NodeChange::Silent(time) => (Self::NodeSilent, None, Some(time)),
            NodeChange::Lost(loss) => (Self::NodeLost, Some(loss.to_string()), None),
            NodeChange::CoolingDown(time) => (Self::NodeCoolingDown, None, Some(time)),
            NodeChange::GivenUp => (Self::NodeGivenUp, None, None),
            NodeChange::Quarantined { time, reason } => {
                (Self::NodeQuarantined, Some(reason), Some(time))
            }
            NodeChange::Passed => (Self::NodePassed, None, None),
            NodeChange::Barred(reason) => (Self::NodeBarred, Some(reason), None),
            NodeChange::Rebooted => (Self::NodeRebooted, None, None),
            NodeChange::RebootFailed(reason) => (Self::RebootFailed, Some(reason), None),
        };
        kind(NodeFields { node, seats, message, for_ms: time.map(milliseconds) })
    }

    pub fn of_end(
        outcome: &Outcome,
        root_cause: Option<&Fault>,
        was_asked: bool,
        progress: Option<&Progress>,
    ) -> Self {
        let (name, message) = match outcome {
            Outcome::Succeeded => (OutcomeName::Succeeded, None),
            Outcome::Failed => (OutcomeName::Failed, None),
            Outcome::CannotGoOn(message) => (OutcomeName::Failed, Some(message.clone())),
            Outcome::BadInput(message) => (OutcomeName::BadInput, Some(message.clone())),
            Outcome::Stopped(_) if was_asked => {
                (OutcomeName::Stopped, Some("stopped on request".into()))
            }
            Outcome::Stopped(signal) => {
                (OutcomeName::Stopped, Some(format!("stopped by {signal}")))
            }
        };
        Self::Ended(Box::new(End {
            outcome: name,
            exit_code: exit_code(outcome),
            message,
            root_cause: root_cause.map(Into::into),
            step_on_disk: progress.and_then(Progress::on_disk),
            steps_lost: progress.map(Progress::lost),
        }))
    }
}

impl From<&Plan> for PlanFields {
    fn from(plan: &Plan) -> Self {
        let (begins, step) = match &plan.begin {
            Begin::Afresh => (Begins::Afresh, None),
            Begin::AfterFault(commit) => (Begins::AfterFault, Some(commit.next_step)),
            Begin::AtEdge(_) => (Begins::AtEdge, None),
        };
        let transfer = |it: &Transfer| TransferFields {
            donor: it.donor,
            joiner: it.joiner,
            other_donors: it.other_donors().collect(),
        };
        Self {
            epoch: plan.epoch,
            begins,
            step,
            hold: plan.hold,
            restarts: plan.start.restarts,
            members: plan.members.clone(),
            replicas: plan.replicas.clone(),
            keepers: plan.keepers.clone(),
            transfers: plan.transfers().iter().map(transfer).collect(),
            leavers: plan.leavers.clone(),
            seats: plan.start.seats,
            mesh: plan.start.mesh.to_string(),
        }
    }
}

impl From<&Fault> for Culprit {
    fn from(Fault { holder, rank, pid, cause, output }: &Fault) -> Self {
        let (seat, worker, node) = (holder.seat, holder.worker, holder.node.clone());
        Self {
            seat,
            rank: *rank,
            worker,
            node,
            pid: *pid,
            cause: cause.into(),
            output: output.clone(),
        }
    }
}

impl From<&Decision> for DecisionFields {
    fn from(decision: &Decision) -> Self {
        let node = decision.remediation.as_ref().map(|(node, _)| node.clone());
        let estimate = |it: Estimate| EstimateFields {
            wait: milliseconds(it.wait),
            scale_in: milliseconds(it.scale_in),
            step: milliseconds(it.step),
            smaller_step: milliseconds(it.smaller_step),
            repair: milliseconds(it.repair),
            reboot: it.reboot.map(milliseconds),
        };
        Self {
            action: decision.headline(),
            meanwhile: node.is_some().then_some(decision.action),
            node,
            wanted: Some(decision.wanted),
            reason: decision.reason(),
            spends_restart: decision.spends_restart,
            rule: decision.rule.clone(),
            spares: decision.spares,
            planned: decision.is_planned,
            backoff_ms: milliseconds(decision.delay),
            estimate_ms: decision.estimate.map(estimate),
        }
    }
}

impl From<&Forecast> for ForecastFields {
    fn from(forecast: &Forecast) -> Self {
        let (action, reason) = (forecast.decision.action, forecast.decision.reason());
        Self { action, reason, saves: forecast.saves, message: super::forecast::line(forecast) }
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn each_phase(phases: &Phases) -> BTreeMap<Phase, f64> {
    phases.iter().map(|(&phase, &time)| (phase, milliseconds(time))).collect()
}
