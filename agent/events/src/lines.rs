//! Events as people read them: one line for the fault, one for the decision, one for the outcome.

use std::time::Duration;

use reknit_protocol::{
    Action, Cause, Event, Fault, HangKind, NodeChange, NodeId, Phase, Remark, Remediation, Seat,
    Span, Stage, Warning, total_of,
};

/// How much of a hung worker's stack is shown. The event has more.
const FRAMES_SHOWN: usize = 12;
/// A shorter wait for joiners has no line but theirs.
const NOTABLE_PAUSE: Duration = Duration::from_secs(1);

pub fn line(event: &Event) -> Option<String> {
    Some(match event {
        Event::Waiting { present, needed } => {
            format!("waiting for nodes: {present} of {needed} have come with this --rdzv-id")
        }
        Event::Node { node, change, seats } => node_line(node, change, seats),
        // The node's own line stands for all of its workers.
        Event::Fault { fault: Fault { cause: Cause::NodeLost(_), .. }, .. } => return None,
        Event::Fault { fault, stage } => {
            let when = match stage {
                Stage::SetUp => " in set-up".into(),
                Stage::Training { step: Some(step) } => format!(" in step {step}"),
                Stage::Closed => " after the loop".into(),
                Stage::NoJob | Stage::Training { step: None } => String::new(),
            };
            match fault.cause.name() {
                "killed" | "out_of_memory" => format!("{} {}{when}", who(fault), fault.cause),
                _ => format!("{}{when} {}", who(fault), fault.cause),
            }
        }
        Event::Decision { decision, vacant, ranks } => {
            if decision.action == Action::Redo {
                return Some(format!("connecting the same {} anew", count(*ranks, "rank")));
            }
            let seats = seat_list(vacant);
            let is = if vacant.len() == 1 { "is" } else { "are" };
            let size = count(*ranks, "rank");
            let what = match decision.action {
                Action::Auto if !vacant.is_empty() => {
                    format!("scaling in to {size} while {seats} {is} repaired")
                }
                Action::Repair if decision.goes_back && vacant.is_empty() => {
                    "going back to a snapshot".into()
                }
                Action::Repair if decision.goes_back => {
                    format!("waiting while {seats} {is} repaired from a snapshot")
                }
                Action::Repair if !vacant.is_empty() => {
                    format!("waiting while {seats} {is} repaired")
                }
                Action::Restart if *ranks == 0 => "restarting once there are nodes for it".into(),
                Action::Restart if decision.spends_restart => format!("restarting {size}"),
                Action::Restart => format!("starting {size} again, which spends no restart"),
                Action::Stop => "stopping".into(),
                _ => format!("scaling in to {size}"),
            };
            let remediation =
                decision.remediation.as_ref().map(|(node, remediation)| match remediation {
                    Remediation::Reboot => format!("rebooting node {node}, and "),
                    Remediation::Quarantine => format!("setting node {node} aside, and "),
                    Remediation::GiveUp => format!("giving node {node} up, and "),
                });
            format!("{}{what} ({})", remediation.unwrap_or_default(), decision.reason())
        }
        Event::Recovered { step, phases, .. } => {
            format!("step {step} committed after a stall of {}", Span(total_of(phases)))
        }
        // One line tells of the snapshot for all seats.
        Event::Joined { transfer, .. } if transfer.is_from_snapshot() => return None,
        Event::Joined { transfer, ranks, phases, .. } => format!(
            "seat {} is back with state from seat {}, after a pause of {} ({})",
            transfer.joiner,
            transfer.donor,
            Span(phases.get(&Phase::Transfer).copied().unwrap_or_default()),
            count(*ranks, "rank"),
        ),
        Event::Grown { step, phases, .. } if total_of(phases) >= NOTABLE_PAUSE => {
            format!("step {step} committed after a wait of {} for joiners", Span(total_of(phases)))
        }
        Event::Forecast(forecast) => super::forecast::line(forecast),
        Event::Warning(warning) => warning_line(warning),
        Event::Tested { good, bad, unknown } => {
            let mut line = format!("the nodes were tested in pairs: {good} passed");
            line.extend(bad.iter().map(|(node, why)| format!("; node {node} is bad, for {why}")));
            line.extend(
                unknown
                    .iter()
                    .map(|node| format!("; node {node} had no good node to be tested with")),
            );
            line
        }
        Event::Remarked(what) => remark(what),
        Event::Scaling { ranks, .. } => format!("scaling to {}, on request", count(*ranks, "rank")),
        Event::StopAsked(node) => format!("stopping, on a request from node {node}"),
        Event::WorkerStarted { .. }
        | Event::Plan(_)
        | Event::Grown { .. }
        | Event::Constrained(_)
        | Event::Progress(_)
        | Event::LoopOpened(_)
        | Event::LoopClosed
        | Event::Ended(_) => {
            return None;
        }
    })
}

fn warning_line(Warning { node, seat, pid, cause, decision }: &Warning) -> String {
    let pid = pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    let what = match (seat, cause) {
        (None, Cause::Unhealthy(health_issue)) => format!("node {node}: {health_issue}"),
        (None, _) => format!("a worker on node {node} {cause}"),
        (Some(seat), _) => format!("seat {seat} ({node}{pid}) {cause}"),
    };
    let why = match (decision, cause) {
        (Some(decision), _) => format!("; training goes on ({})", decision.reason()),
        (None, Cause::Hung(hang)) if hang.kind == HangKind::Frozen => {
            "; the job cannot go on without it, so it is waited for (see --pause-timeout)".into()
        }
        (None, Cause::Hung(_)) => "; it is left to run for now (see --hang-timeout)".into(),
        (None, _) => String::new(),
    };
    format!("warning: {what}{why}")
}

/// The innermost frames of a worker that hangs.
pub fn stack(cause: &Cause) -> Option<String> {
    let Cause::Hung(hang) = cause else { return None };
    let shown = hang.stack[hang.stack.len().saturating_sub(FRAMES_SHOWN)..].iter();
    shown.map(|frame| format!("    {frame}")).reduce(|above, frame| above + "\n" + &frame)
}

fn remark(remark: &Remark) -> String {
    match remark {
        Remark::Saving { step } => format!("saving a checkpoint before step {step}, on request"),
        Remark::Alert { message, .. } => format!("warning: {message}"),
        Remark::Saved { path, .. } => format!("saved {path}"),
        Remark::Resumed { step, path } => format!("resuming at step {step}, from {path}"),
        Remark::WentBack { step, reached, from_copies } => format!(
            "going on at step {step}, from {}; {} done again",
            if *from_copies {
                "the copy of a snapshot on another node"
            } else {
                "a snapshot in memory"
            },
            match reached.saturating_sub(*step) {
                0 => "no committed step is".into(),
                1 => "1 committed step is".into(),
                many => format!("{many} committed steps are"),
            }
        ),
        Remark::NotSaved { step, reason } => format!(
            "the checkpoint before step {step} was not saved, and the earlier ones stand: {reason}"
        ),
    }
}

fn node_line(node: &NodeId, change: &NodeChange, seats: &[Seat]) -> String {
    let list = seat_list(seats);
    let who =
        if seats.is_empty() { format!("node {node}") } else { format!("node {node} ({list})") };
    match change {
        NodeChange::Leads => format!("node {node} leads the job now"),
        NodeChange::Spare => format!("node {node} waits as a spare"),
        NodeChange::Seated => format!("node {node} takes {list}"),
        NodeChange::Draining => format!("{who} is leaving"),
        NodeChange::Silent(time) => format!(
            "warning: {who} is silent; the job cannot go on without it, so it has {} (see --pause-timeout)",
            Span(*time)
        ),
        NodeChange::Lost(loss) => format!("{who} {loss}"),
        NodeChange::CoolingDown(wait) => {
            format!("node {node} keeps being lost, and gets no seats for {}", Span(*wait))
        }
        NodeChange::RebootFailed(reason) => {
            format!("node {node} was not rebooted: {reason}; its seats are repaired in place")
        }
        NodeChange::Quarantined { time, reason } => {
            format!("{who} is in quarantine for {}: {reason}", Span(*time))
        }
        NodeChange::Barred(reason) => format!("{who} gets no more seats in this job: {reason}"),
        NodeChange::Drained => {
            format!("node {node} is drained, and gets no seats until it is resumed")
        }
        NodeChange::Rebooted => format!("node {node} is back from its reboot"),
        NodeChange::Passed => format!("node {node} has passed its check, and may take seats again"),
        NodeChange::GivenUp => format!("{who} has not returned in time, and is given up"),
    }
}

fn seat_list(seats: &[Seat]) -> String {
    numbers("seat", &seats.iter().map(|seat| seat.0).collect::<Vec<_>>())
}

/// As in "rank 2 (gpu-07, pid 4121)".
pub fn who(Fault { holder, rank, pid, cause, .. }: &Fault) -> String {
    let pid = pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    match rank {
        Some(rank) if rank.0 == holder.seat.0 => format!("rank {rank} ({}{pid})", holder.node),
        Some(rank) => format!("rank {rank} (seat {}, {}{pid})", holder.seat, holder.node),
        // A survivor that has been set aside has no rank either.
        None if matches!(cause, Cause::Stranded { .. }) => {
            format!("the worker of seat {} ({}{pid})", holder.seat, holder.node)
        }
        None => format!("the joiner for seat {} ({}{pid})", holder.seat, holder.node),
    }
}

/// As in "rank 2" or "ranks 0, 3-7". The numbers are in order.
pub fn numbers(noun: &str, numbers: &[u32]) -> String {
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(numbers))
}

pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        few => few.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
    });
    runs.collect::<Vec<_>>().join(", ")
}

pub fn count(number: u32, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::numbers;

    #[test]
    fn long_runs_of_numbers_become_ranges() {
        assert_eq!(numbers("rank", &[2]), "rank 2");
        assert_eq!(numbers("rank", &[0, 1, 3, 4, 5, 9]), "ranks 0, 1, 3-5, 9");
    }
}
