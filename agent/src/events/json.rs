//! Each event's fields in the event log. Programs rely on them: add, but never rename or remove.

use std::time::Duration;

use reknit_protocol::{
    Begin, Cause, Decision, Estimate, Event, Fault, Forecast, Holder, NodeChange, Outcome, Phases,
    Progress, Remark, Stage, Warning, total_of,
};
use serde_json::{Map, Value, json};

use crate::error::exit_code;

pub fn fields(event: &Event) -> Option<(&'static str, Value)> {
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
                NodeChange::Silent(_) => ("node_silent", None),
                NodeChange::Lost(loss) => ("node_lost", Some(loss.to_string())),
                NodeChange::CoolingDown(_) => ("node_cooling_down", None),
                NodeChange::RebootFailed(reason) => ("reboot_failed", Some(reason.clone())),
                NodeChange::GivenUp => ("node_given_up", None),
                NodeChange::Quarantined { reason, .. } => {
                    ("node_quarantined", Some(reason.clone()))
                }
                NodeChange::Barred(reason) => ("node_barred", Some(reason.clone())),
                NodeChange::Rebooted => ("node_rebooted", None),
                NodeChange::Drained => ("node_drained", None),
                NodeChange::Passed => ("node_passed", None),
            };
            let mut fields = json!({ "node": node, "seats": seats, "message": message });
            if let NodeChange::Quarantined { time, .. }
            | NodeChange::CoolingDown(time)
            | NodeChange::Silent(time) = change
            {
                fields["for_ms"] = milliseconds(*time).into();
            }
            (kind, fields)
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
        Event::Decision { decision: what, vacant, ranks } => {
            ("decision", joined(decision(what), json!({ "vacant": vacant, "ranks": ranks })))
        }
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
                .map(|t| json!({ "donor": t.donor, "joiner": t.joiner, "other_donors": Vec::from_iter(t.other_donors()) }))
                .collect();
            (
                "plan",
                json!({
                    "epoch": plan.epoch, "begins": begins, "step": step, "hold": plan.hold,
                    "restarts": plan.start.restarts, "members": holders(&plan.members),
                    "replicas": plan.replicas, "keepers": holders(&plan.keepers), "transfers": transfers,
                    "leavers": holders(&plan.leavers), "seats": plan.start.seats, "mesh": plan.start.mesh.to_string(),
                }),
            )
        }
        Event::Constrained(found) => (
            "constraints",
            json!({
                "not_elastic": found.not_elastic.as_ref().map(|(reason, _)| reason),
                "ranks": found.not_elastic.as_ref().map(|(_, ranks)| ranks),
                "unrecoverable": found.unrecoverable, "cannot_join": found.cannot_join,
                "replicas_differ": found.replicas_differ, "has_stepped": found.has_stepped,
            }),
        ),
        Event::Forecast(what) => ("forecast", forecast(what)),
        Event::Recovered { epoch, step, phases } | Event::Grown { epoch, step, phases } => (
            if matches!(event, Event::Grown { .. }) { "grown" } else { "recovered" },
            json!({
                "epoch": epoch, "step": step, "stall_ms": milliseconds(total_of(phases)),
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
        Event::Warning(warning) => {
            let Warning { node, seat, pid, cause: what, decision: why } = &**warning;
            (
                "warning",
                joined(
                    json!({ "node": node, "seat": seat, "pid": pid, "decision": why.as_ref().map(decision) }),
                    cause(what),
                ),
            )
        }
        Event::Tested { good, bad, unknown } => {
            let bad: Value =
                bad.iter().map(|(node, why)| json!({ "node": node, "message": why })).collect();
            ("nodes_tested", json!({ "good": good, "bad": bad, "unknown": unknown }))
        }
        Event::Remarked(what) => remark(what),
        Event::Scaling { ranks, parked } => {
            ("scaling", json!({ "ranks": ranks, "parked": parked }))
        }
        Event::StopAsked(node) => ("stop_asked", json!({ "node": node })),
        Event::LoopOpened => ("loop_opened", json!({})),
        Event::LoopClosed => ("loop_closed", json!({})),
        Event::Progress(_) | Event::Ended(_) => return None,
    })
}

fn remark(remark: &Remark) -> (&'static str, Value) {
    match remark {
        Remark::Saved { step, path } => ("checkpoint_saved", json!({ "step": step, "path": path })),
        Remark::Saving { step } => ("checkpoint_begun", json!({ "step": step })),
        Remark::Resumed { step, path } => ("resumed", json!({ "step": step, "path": path })),
        Remark::NotSaved { step, reason } => {
            ("checkpoint_failed", json!({ "step": step, "message": reason }))
        }
        Remark::Alert { kind, step, message } => {
            ("alert", json!({ "kind": kind.name(), "step": step, "message": message }))
        }
    }
}

pub fn forecast(forecast: &Forecast) -> Value {
    let Forecast { decision, saves, .. } = forecast;
    json!({
        "action": decision.action.name(), "reason": decision.reason(), "saves": saves,
        "message": super::forecast::line(forecast),
    })
}

pub fn ended(
    outcome: &Outcome,
    root_cause: Option<&Fault>,
    was_asked: bool,
    progress: Option<&Progress>,
) -> Value {
    let (name, message) = match outcome {
        Outcome::Succeeded => ("succeeded", None),
        Outcome::Failed => ("failed", None),
        Outcome::CannotGoOn(message) => ("failed", Some(message.clone())),
        Outcome::BadInput(message) => ("bad_input", Some(message.clone())),
        Outcome::Stopped(_) if was_asked => ("stopped", Some("stopped on request".into())),
        Outcome::Stopped(signal) => ("stopped", Some(format!("stopped by {signal}"))),
    };
    json!({
        "outcome": name, "exit_code": exit_code(outcome), "message": message, "root_cause": root_cause.map(fault),
        "step_on_disk": progress.and_then(Progress::on_disk), "steps_lost": progress.map(Progress::lost),
    })
}

pub(super) fn joined(mut fields: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (fields.as_object_mut(), more) {
        fields.extend(more);
    }
    fields
}

fn fault(Fault { holder, rank, pid, cause: what, output }: &Fault) -> Value {
    let who = json!({ "seat": holder.seat, "rank": rank, "worker": holder.worker, "node": holder.node, "pid": pid });
    joined(joined(who, cause(what)), json!({ "output": output }))
}

fn cause(cause: &Cause) -> Value {
    let all = json!({
        "cause": cause.name(), "message": cause.to_string(),
        "signal": if let Cause::Killed { signal } = cause { Some(signal.to_string()) } else { None },
        "code": if let Cause::Exited { code, .. } = cause { Some(code) } else { None },
    });
    let own = match cause {
        Cause::Hung(hang) => json!({
            "hang": hang.kind.name(), "after_ms": milliseconds(hang.after), "section": hang.part.name(),
            "last_call": hang.last_call, "waiters": hang.waiters, "stack": hang.stack,
        }),
        Cause::Slow { computing, usual } => {
            json!({ "computing_ms": milliseconds(*computing), "usual_ms": milliseconds(*usual) })
        }
        Cause::Unhealthy(ailment) => {
            json!({ "source": ailment.source.name(), "needs": ailment.need.name(), "xid": ailment.xid })
        }
        Cause::Corrupt { tensor, tainted } => json!({ "tensor": tensor, "tainted": tainted }),
        _ => Value::Null,
    };
    joined(all, own)
}

pub fn decision(decision: &Decision) -> Value {
    let node = decision.measure.as_ref().map(|(node, _)| node);
    let estimate = |Estimate { wait, scale_in, step, smaller_step, repair, reboot }| {
        json!({
            "wait": milliseconds(wait), "scale_in": milliseconds(scale_in), "step": milliseconds(step),
            "smaller_step": milliseconds(smaller_step), "repair": milliseconds(repair),
            "reboot": reboot.map(milliseconds),
        })
    };
    json!({
        "action": decision.headline().name(), "node": node, "meanwhile": node.map(|_| decision.action.name()),
        "wanted": decision.wanted.name(), "reason": decision.reason(),
        "spends_restart": decision.spends_restart, "rule": decision.rule, "spares": decision.spares,
        "planned": decision.is_planned, "backoff_ms": milliseconds(decision.delay),
        "estimate_ms": decision.estimate.map(estimate),
    })
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn each_phase(phases: &Phases) -> Map<String, Value> {
    phases
        .iter()
        .map(|(phase, &time)| (phase.name().to_owned(), json!(milliseconds(time))))
        .collect()
}
