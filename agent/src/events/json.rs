//! Each event's fields in the event log. Programs rely on them: add, but never rename or remove.

use std::time::Duration;

use reknit_protocol::{
    Begin, Cause, Event, Fault, Holder, NodeChange, Outcome, Phases, Remark, Stage,
};
use serde_json::{Map, Value, json};

use crate::error::exit_code;

pub(super) fn fields(event: &Event) -> Option<(&'static str, Value)> {
    Some(match event {
        Event::Waiting { present, needed } => {
            ("waiting", json!({ "present": present, "needed": needed }))
        }
        Event::Node { node, change, seats } => {
            let (kind, message) = match change {
                NodeChange::Leads => ("node_leads", None),
                NodeChange::Spare => ("node_spare", None),
                NodeChange::Seated => ("node_seated", None),
                NodeChange::Draining => ("node_draining", None),
                NodeChange::Lost(loss) => ("node_lost", Some(loss.to_string())),
                NodeChange::CoolingDown(_) => ("node_cooling_down", None),
                NodeChange::RebootFailed(reason) => ("reboot_failed", Some(reason.clone())),
                NodeChange::GivenUp => ("node_given_up", None),
            };
            (kind, json!({ "node": node, "seats": seats, "message": message }))
        }
        Event::WorkerStarted { holder, pid, warm, joiner } => (
            "worker_started",
            json!({
                "seat": holder.seat, "worker": holder.worker, "node": holder.node, "pid": pid,
                "warm": warm, "joiner": joiner,
            }),
        ),
        Event::Fault { fault: what, stage } => {
            let mut fields = fault(what);
            fields["stage"] = json!(match stage {
                Stage::NoJob => "no_job",
                Stage::SetUp => "set_up",
                Stage::Training { .. } => "training",
                Stage::Closed => "closed",
            });
            fields["step"] = json!(if let Stage::Training { step } = stage { *step } else { None });
            ("fault", fields)
        }
        Event::Decision { decision, vacant, ranks } => (
            "decision",
            json!({
                "action": if decision.reboot.is_some() { "reboot" } else { decision.action.name() },
                "node": decision.reboot, "meanwhile": decision.reboot.as_ref().map(|_| decision.action.name()),
                "wanted": decision.wanted.name(),
                "reason": decision.reason(), "spends_restart": decision.spends_restart,
                "vacant": vacant, "ranks": ranks,
            }),
        ),
        Event::Plan(plan) => {
            let holders = |holders: &[Holder]| -> Value {
                holders
                    .iter()
                    .map(|h| json!({ "seat": h.seat, "worker": h.worker, "node": h.node }))
                    .collect()
            };
            let (begins, step) = match &plan.begin {
                Begin::Afresh => ("afresh", None),
                Begin::AfterFault(commit) => ("after_fault", Some(commit.next_step)),
                Begin::AtEdge(_) => ("at_edge", None),
            };
            let transfers: Value = plan
                .transfers()
                .iter()
                .map(|t| json!({ "donor": t.donor, "joiner": t.joiner }))
                .collect();
            (
                "plan",
                json!({
                    "epoch": plan.epoch, "begins": begins, "step": step, "hold": plan.hold,
                    "restarts": plan.start.restarts, "members": holders(&plan.members),
                    "replicas": plan.replicas, "keepers": holders(&plan.keepers), "transfers": transfers,
                    "leavers": holders(&plan.leavers),
                }),
            )
        }
        Event::Recovered { epoch, step, phases } => (
            "recovered",
            json!({
                "epoch": epoch, "step": step, "stall_ms": milliseconds(phases.values().sum()),
                "phases_ms": each_phase(phases),
            }),
        ),
        Event::Joined { epoch, transfer, ranks, phases } => (
            "joined",
            json!({
                "epoch": epoch, "seat": transfer.joiner, "donor": transfer.donor, "ranks": ranks,
                "phases_ms": each_phase(phases),
            }),
        ),
        Event::LoopClosed => ("loop_closed", json!({})),
        Event::Ended(_) => return None,
    })
}

pub(super) fn remark(remark: &Remark) -> (&'static str, Value) {
    match remark {
        Remark::Saved { step, path } => ("checkpoint_saved", json!({ "step": step, "path": path })),
        Remark::Resumed { step, path } => ("resumed", json!({ "step": step, "path": path })),
        Remark::NotSaved { step, reason } => {
            ("checkpoint_failed", json!({ "step": step, "message": reason }))
        }
    }
}

pub(super) fn ended(outcome: &Outcome, root_cause: Option<&Fault>) -> Value {
    let (name, message) = match outcome {
        Outcome::Succeeded => ("succeeded", None),
        Outcome::Failed => ("failed", None),
        Outcome::CannotGoOn(message) => ("failed", Some(message.clone())),
        Outcome::BadInput(message) => ("bad_input", Some(message.clone())),
        Outcome::Stopped(signal) => ("stopped", Some(format!("stopped by {signal}"))),
    };
    json!({ "outcome": name, "exit_code": exit_code(outcome), "message": message, "root_cause": root_cause.map(fault) })
}

fn fault(Fault { holder, rank, pid, cause }: &Fault) -> Value {
    json!({
        "seat": holder.seat, "rank": rank, "worker": holder.worker, "node": holder.node, "pid": pid,
        "cause": cause.name(), "message": cause.to_string(),
        "signal": if let Cause::Killed { signal } = cause { Some(signal.to_string()) } else { None },
        "code": if let Cause::Exited { code, .. } = cause { Some(code) } else { None },
    })
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn each_phase(phases: &Phases) -> Map<String, Value> {
    phases
        .iter()
        .map(|(phase, &time)| (phase.name().to_owned(), json!(milliseconds(time))))
        .collect()
}
