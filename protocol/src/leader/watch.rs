//! The leader's watch over live workers: it gathers stall reports and paces, and has them judged.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Leader, State};
use crate::{
    Cause, Finding, HangKind, HealthIssue, Holder, Need, Order, Outcome, Pace, Policy, Seat, Seen,
    Source, StallReport, Time, WorkerId,
};

/// A runner repeats each stall report more often than this, for as long as it holds.
const FRESH: Duration = Duration::from_millis(2500);
/// How long stall reports are gathered before they are judged together.
const GATHER: Duration = Duration::from_millis(40);
/// The same for each thousand of them, since a judgment walks them all.
const GATHER_PER_THOUSAND: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub(super) struct Watch {
    stall_reports: BTreeMap<WorkerId, (Time, Holder, StallReport)>,
    /// The newest of each seat's present or last holder.
    paces: BTreeMap<Seat, (WorkerId, Pace)>,
    due: Option<Time>,
    /// When the present plan was made.
    planned: Time,
    /// The call, by key and number, for which the nodes were last tested.
    unexplained: Option<(u64, u64)>,
}

impl Watch {
    pub(super) fn deadline(&self) -> Option<Time> {
        self.due
    }

    pub(super) fn on_plan(&mut self, now: Time) {
        self.planned = now;
    }

    /// Zero until a worker has told of its pace.
    pub(super) fn usual_step(&self) -> Duration {
        self.paces.values().map(|(_, pace)| pace.step).min().unwrap_or_default()
    }

    /// A worker's pace, and for how long it has stood still.
    pub(super) fn of(&self, holder: &Holder, now: Time) -> (Option<Pace>, Option<Duration>) {
        let pace = self.paces.get(&holder.seat).filter(|(worker, _)| *worker == holder.worker);
        let seen = self.stall_reports.get(&holder.worker).filter(|(at, ..)| now < *at + FRESH);
        (
            pace.map(|(_, pace)| *pace),
            seen.map(|(.., it)| it.still.max(it.stopped.unwrap_or_default())),
        )
    }
}

impl<P: Policy> Leader<P> {
    pub(super) fn on_sighted(&mut self, holder: Holder, stall_report: Option<StallReport>) {
        let watch = &mut self.attempt.watch;
        let Some(stall_report) = stall_report else {
            return drop(watch.stall_reports.remove(&holder.worker));
        };
        watch.stall_reports.insert(holder.worker, (self.now, holder, stall_report));
        let thousands = (watch.stall_reports.len() / 1000) as u32;
        watch.due.get_or_insert(self.now + GATHER + GATHER_PER_THOUSAND * thousands);
    }

    pub(super) fn on_pace(&mut self, holder: Holder, pace: Pace) {
        self.attempt.watch.paces.insert(holder.seat, (holder.worker, pace));
        // A node that is lost takes all newer knowledge with it.
        if let Some((progress, at)) = self.progress.as_mut().zip(pace.at) {
            progress.committed = progress.committed.max(at);
        }
        if let Some(slow) = self.policy.pace(&self.plan, &holder, pace, self.now) {
            self.on_symptom(holder.node, Some(holder.worker), slow);
        }
    }

    pub(super) fn judge_stall_reports(&mut self) {
        if self.attempt.watch.due.take_if(|due| *due <= self.now).is_none() {
            return;
        }
        let mut stall_reports = std::mem::take(&mut self.attempt.watch.stall_reports);
        stall_reports
            .retain(|&worker, (at, ..)| self.now < *at + FRESH && self.live(worker).is_some());
        let seen = stall_reports.values().map(|(_, holder, stall_report)| Seen {
            holder,
            stall_report,
            is_member: self.attempt.members.contains(holder.worker),
        });
        let seen: Vec<Seen<'_>> = seen.collect();
        let mut findings = self.policy.blame(&seen, self.attempt.members.count(), self.now);
        // A library may take seconds to leave a call that a plan has given up, which is no new fault.
        let age = self.now.saturating_sub(self.attempt.watch.planned);
        if seen.iter().any(|it| it.is_member && age < it.stall_report.limits.idle) {
            findings.retain(|finding| !matches!(finding, Finding::Unexplained(_)));
        }
        self.attempt.watch.stall_reports = stall_reports;
        for finding in findings {
            self.on_finding(finding);
        }
    }

    fn on_finding(&mut self, finding: Finding) {
        match finding {
            // During a halt nobody moves, and only a worker that cannot answer it matters.
            Finding::HangVerdict(hang_verdict)
                if self.is_running() || hang_verdict.hang.kind == HangKind::Frozen =>
            {
                if let Some(holder) = self.live(hang_verdict.worker).cloned() {
                    let hang_verdict = self.weigh(&holder, hang_verdict);
                    self.order(&holder.node, Order::Examine(Box::new(hang_verdict)));
                }
            }
            _ if !matches!(self.state, State::Running) => {}
            Finding::Disagreement(message) => self.end(Outcome::BadInput(message)),
            // reknit can build such a communicator anew.
            Finding::Unexplained(call) if call.is_delegated && self.takes_joiners() => {
                let reason = format!("every rank has called {call}, and it does not end");
                if let Some(first) = self.plan.members.first().cloned() {
                    self.on_broken(first, self.plan.epoch, reason);
                }
            }
            Finding::Unexplained(call) => {
                let id = (call.key, call.number);
                if self.attempt.watch.unexplained.replace(id) != Some(id) {
                    let text = format!("every rank has called {call}, and it does not end");
                    let health_issue = HealthIssue::new(Source::Check, Need::Look, &text);
                    self.warn(self.config.node.clone(), None, Cause::Unhealthy(health_issue), None);
                    self.test_nodes();
                }
            }
            Finding::HangVerdict(_) => {}
        }
    }
}
