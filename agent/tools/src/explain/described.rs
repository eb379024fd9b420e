//! Makes up a job, and the fault that the flags describe.

use std::time::Duration;

use reknit_base::error::Error;
use reknit_config::{DescribedFault, ExplainConfig};
use reknit_events::count;
use reknit_node::health::xid;
use reknit_policies::{PolicyPlanner, Tag};
use reknit_protocol::{
    Action, Block, Cause, Event, Fault, Hang, HangKind, HealthIssue, Holder, Loss, Need,
    NodeChange, NodeId, Planner, Policy, Raised, Rank, Seat, Signal, Situation, Source, Stage,
    Start, WorkerId,
};

use super::{Explanation, answer};

pub(super) fn explain(
    described: &DescribedFault,
    config: &ExplainConfig,
) -> Result<(String, Vec<Explanation>), Error> {
    let DescribedFault { seats_per_node: size, spares, repeats, .. } = *described;
    let (nodes, mut planner) =
        (config.job_config.max_nodes, PolicyPlanner::new(config.job_config, config.rules.clone()));
    let holder = |seat| Holder {
        seat: Seat(seat),
        worker: WorkerId(seat.into()),
        node: NodeId::new(&(seat / size).to_string()),
    };
    let blocks =
        (0..nodes).map(|node| Block { first: Seat(node * size), size, node: None }).collect();
    let mut plan =
        planner.afresh(None, Start::default(), blocks, (0..nodes * size).map(holder).collect());
    let (holder, output) = (holder(nodes * size - 1), described.log.clone());
    let fault = Fault {
        rank: Some(Rank(holder.seat.0)),
        holder,
        pid: None,
        cause: cause(described)?,
        output,
    };
    let is_lost = matches!(fault.cause, Cause::NodeLost(_));
    let remaining = described.remaining.unwrap_or(nodes * size - if is_lost { size } else { 1 });
    let copies = plan.members[..remaining as usize].to_vec();
    let is_culprit = !matches!(&fault.cause, Cause::Unhealthy(health_issue) if health_issue.xid.is_none() && health_issue.need != Need::NewProcess);

    let mut last = None;
    for repeat in 0..u64::from(repeats) {
        let now = Duration::from_secs(repeat);
        planner.witness(
            &Event::Node {
                node: fault.holder.node.clone(),
                change: NodeChange::Rebooted,
                seats: Vec::new(),
            },
            now,
        );
        let situation = Situation {
            now,
            plan: &plan,
            stage: if described.has_job {
                Stage::Training { step: Some(repeat) }
            } else {
                Stage::NoJob
            },
            faults: std::slice::from_ref(&fault),
            copies: if described.has_job { &copies } else { &[] },
            can_reboot: config.can_reboot,
            draining: false,
            spares,
            seated_nodes: nodes - u32::from(is_lost),
            absent_nodes: is_lost.into(),
            is_restoring: false,
            emptied: Default::default(),
        };
        let (reading, decision) = answer(&mut planner, &situation, is_culprit);
        plan.start.restarts +=
            u32::from(decision.spends_restart && decision.action == Action::Restart);
        let times = if repeat > 0 {
            format!(", which makes {} such faults there", repeat + 1)
        } else {
            String::new()
        };
        let fault = format!("a worker on node {} {}{times}", fault.holder.node, fault.cause);
        last = Some(Explanation { fault, reading, decision, past: None });
    }
    let reboot = if config.can_reboot { "a" } else { "no" };
    let job = format!(
        "In a job of {} with {} each, {} and {reboot} reboot action:",
        count(nodes, "node"),
        count(size, "seat"),
        count(spares, "spare")
    );
    Ok((job, last.into_iter().collect()))
}

/// The plainest cause that has all that was said of it.
fn cause(described: &DescribedFault) -> Result<Cause, Error> {
    let DescribedFault { exit_code, signal, xid, ref log, .. } = *described;
    let said =
        |usual: &str| log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or(usual).to_owned();
    let raised = |error| Cause::Exited {
        code: exit_code.unwrap_or(1),
        raised: Some(Raised { error, place: String::new() }),
    };
    let hung = |kind| Cause::Hung(Box::new(Hang::of(kind, Duration::from_secs(30))));
    let needs = [Need::Quarantine, Need::Look, Need::NewProcess, Need::Reset, Need::Reboot];
    let killed = |signal| Cause::Killed { signal };
    let exits = [
        Cause::Exited { code: exit_code.unwrap_or(1), raised: None },
        raised(said("an exception")),
        raised("RuntimeError: CUDA error: uncorrectable ECC error encountered".into()),
    ];
    let candidates: Vec<Cause> = match (exit_code, signal, xid) {
        (Some(_), None, None) => exits.into(),
        (None, Some(signal), None) => vec![killed(signal)],
        (None, None, Some(code)) => {
            let harmless = || {
                Error::WrongCall(format!(
                    "--xid: Xid {code} needs nothing, so no rule is asked about it; give another"
                ))
            };
            vec![Cause::Unhealthy(
                xid::health_issue(Source::KernelLog, code, None, &said("")).ok_or_else(harmless)?,
            )]
        }
        (None, None, None) => {
            let others = [
                killed(Signal::KILL),
                killed(Signal(nix::libc::SIGSEGV)),
                Cause::OutOfMemory,
                Cause::LeftEarly,
                hung(HangKind::Deadlocked),
                hung(HangKind::Frozen),
                hung(HangKind::Busy),
                Cause::SectionTimeout { section: said("evaluation") },
                Cause::Unresponsive,
                Cause::Abandoned,
                Cause::JoinTimeout,
                Cause::JoinRefused { reason: said("its set-up differs") },
                Cause::Stranded { reason: said("a collective was interrupted") },
                Cause::NodeLost(Loss::Silent),
                Cause::Corrupt { tensor: said("a parameter"), tainted: (0, 0) },
                Cause::Slow { computing: Duration::from_secs(2), usual: Duration::from_secs(1) },
            ];
            let source =
                if described.cause == Some(Tag::Probe) { Source::Probe } else { Source::Check };
            let health_issues = needs.map(|need| {
                HealthIssue::new(source, need, &said(&format!("it needs: {}", need.name())))
            });
            let health_issues =
                health_issues.into_iter().chain(xid::health_issue(Source::KernelLog, 79, None, ""));
            exits.into_iter().chain(others).chain(health_issues.map(Cause::Unhealthy)).collect()
        }
        _ => {
            return Err(Error::WrongCall(
                "a fault has one of --exit-code, --signal and --xid; give only one".into(),
            ));
        }
    };
    let found =
        candidates.into_iter().find(|cause| described.cause.is_none_or(|tag| tag.fits(cause)));
    found.ok_or_else(|| {
        Error::WrongCall(
            "--cause does not go with that exit code, signal or Xid; leave one of the two out"
                .into(),
        )
    })
}
