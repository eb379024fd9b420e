//! The last thing on the screen when a job fails: one root cause, and what to do about it.

use std::fmt::Write;
use std::path::Path;

use reknit_events::{numbers, stack, who};
use reknit_protocol::{Action, Cause, Decision, Exit, Fault, HangKind, Obstacle, Signal};

use super::exit_classifier::{Case, ExitClassifier};
use super::output::Tail;
use super::traceback;

const LAST_LINES: usize = 8;
const TRACEBACK_LINES: usize = 30;
const LINE_CHARS: usize = 240;

pub struct Report<'a> {
    pub root: &'a Fault,
    /// The root cause is on another node.
    pub is_elsewhere: bool,
    pub tails: Option<[Tail; 2]>,
    pub decision: Option<&'a Decision>,
    pub exit_classifier: &'a ExitClassifier,
    pub logs: Option<&'a Path>,
}

impl Report<'_> {
    pub fn render(&self) -> String {
        let mut text = format!(
            "\nreknit: the job failed\n  root cause: {} {}\n",
            who(self.root),
            self.root.cause
        );
        if let Some([stdout, stderr]) = &self.tails {
            let mut errors = traceback::visible_lines(&stderr.text());
            let raised = matches!(self.root.cause, Cause::Exited { raised: Some(_), .. });
            let traceback = traceback::find(&errors).filter(|_| raised);
            errors.truncate(traceback.as_ref().map_or(errors.len(), |traceback| traceback.start));
            section(
                &mut text,
                "its last output",
                &traceback::visible_lines(&stdout.text()),
                LAST_LINES,
            );
            section(&mut text, "its last output on stderr", &errors, LAST_LINES);
            section(
                &mut text,
                "its traceback",
                &traceback.map_or_else(Vec::new, |t| t.lines),
                TRACEBACK_LINES,
            );
        }
        if let Some(stack) = stack(&self.root.cause) {
            let _ = writeln!(text, "  its stack:\n{stack}");
        }
        let others = self.others();
        if !others.is_empty() {
            let _ = writeln!(text, "  the others: {}", others.join("; "));
        }
        if let Some(decision) = self.decision {
            let _ = writeln!(text, "  not recovered: {}", decision.reason());
        }
        if let Some(logs) = self.logs {
            let _ = writeln!(text, "  logs: {}", logs.display());
        }
        text + "  what to do: " + &self.advice().join(" ")
    }

    fn others(&self) -> Vec<String> {
        let fate = |case: &Case| match &case.exit {
            _ if case.is_consequence() => Some("failed as a result"),
            _ if case.worker_exit.signalled => Some("stopped by reknit"),
            Exit::Failure(cause) if *cause == self.root.cause => Some("failed in the same way"),
            Exit::Failure(_) => Some("failed too"),
            Exit::Success => None,
        };
        let others = self
            .exit_classifier
            .cases()
            .filter(|case| case.worker_exit.holder.seat != self.root.holder.seat);
        // A seat may have had several holders, and its last one counts.
        let fates: std::collections::BTreeMap<u32, _> =
            others.map(|case| (case.worker_exit.holder.seat.0, fate(case))).collect();
        let group = |kind| {
            let ranks: Vec<u32> = fates
                .iter()
                .filter(|(_, fate)| **fate == Some(kind))
                .map(|(rank, _)| *rank)
                .collect();
            (!ranks.is_empty()).then(|| format!("{} {kind}", numbers("rank", &ranks)))
        };
        ["failed in the same way", "failed as a result", "failed too", "stopped by reknit"]
            .into_iter()
            .filter_map(group)
            .collect()
    }

    fn advice(&self) -> Vec<String> {
        let mut advice = vec![match &self.root.cause {
            Cause::OutOfMemory => "Lower the batch size or the number of loader processes, or give the job more memory.".into(),
            Cause::Killed { signal: Signal::KILL | Signal::TERM } => {
                "Find out what sent the signal: it was not reknit, and not for lack of memory.".into()
            }
            Cause::Killed { .. } => "Native code crashed; set PYTHONFAULTHANDLER=1 to see where.".into(),
            Cause::Exited { raised: Some(raised), .. } => format!("Fix the error that was raised at {}.", raised.place),
            Cause::NodeLost(_) => "Find out what happened to that node or its network.".into(),
            Cause::Communicator { .. } => "Run `reknit check` on all nodes, and look at the network between their devices.".into(),
            Cause::JoinRefused { .. } => "Mend what the joiner was refused for, and start the job again.".into(),
            Cause::LeftEarly => "Make every rank take part in every collective before it exits.".into(),
            Cause::Unresponsive | Cause::SectionTimeout { .. } | Cause::JoinTimeout | Cause::Abandoned => {
                "Run `reknit stacks` while the job is stuck, to see where it waits.".into()
            }
            Cause::Hung(hang) if hang.kind == HangKind::Frozen => "Find out what has stopped the process: a signal, or a device or disk that does not answer.".into(),
            Cause::Hung(_) => {
                "Find out why it stood there. If that part is only long, call reknit.heartbeat() in it, label it with job.section(), or raise --hang-timeout.".into()
            }
            Cause::Slow { .. } | Cause::Unhealthy(_) | Cause::Corrupt { .. } => "Run `reknit check` on that node.".into(),
            _ => "Look at that rank's output for the reason.".to_owned(),
        }];
        if self.is_elsewhere && !matches!(self.root.cause, Cause::NodeLost(_)) {
            advice.push(format!("Node {} shows its last output.", self.root.holder.node));
        }
        let Some(decision) = self.decision else { return advice };
        let met = |obstacle: &Obstacle| decision.obstacles.contains(obstacle);
        if met(&Obstacle::Stranded) {
            advice.push("See above for why a survivor could not go on. Collectives belong inside `with step` or job.run(), and a metric needs only step.mean().".into());
        }
        if met(&Obstacle::SameMistake) {
            advice.push("Retries cannot help.".into());
        } else if decision.wanted != Action::Stop && !self.root.cause.is_scripts_own() {
            if decision
                .obstacles
                .iter()
                .any(|obstacle| matches!(obstacle, Obstacle::RestartsSpent(_)))
            {
                advice.push("Raise --max-restarts to start again after such a fault.".into());
            }
            if decision.obstacles.iter().any(|it| matches!(it, Obstacle::NotElastic(_))) {
                advice.push("If the result does not depend on the number of ranks, Job(elastic=True) lets the others go on.".into());
            }
            if met(&Obstacle::NoJob) {
                advice.push("With a reknit.Job, the other ranks would keep training.".into());
            }
        }
        advice
    }
}

fn section(text: &mut String, title: &str, lines: &[String], most: usize) {
    let lines: Vec<&String> = lines.iter().filter(|line| !line.trim().is_empty()).collect();
    if !lines.is_empty() {
        let _ = writeln!(text, "  {title}:");
    }
    for line in &lines[lines.len().saturating_sub(most)..] {
        let shown: String = line.chars().take(LINE_CHARS).collect();
        let _ = writeln!(text, "    {shown}{}", if shown.len() < line.len() { " ..." } else { "" });
    }
}
