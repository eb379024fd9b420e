//! Symptoms of workers that still run, and of nodes: each is told of, or answered as a fault.

use super::Leader;
use super::roster::Status;
use crate::{
    Action, Cause, Decision, Event, Fault, HealthIssue, Holder, Need, NodeId, Policy, Warning,
    WorkerId,
};

/// The most symptoms that wait for a recovery to end.
const MAX_WAITING: usize = 1024;

#[derive(Debug, PartialEq)]
pub(super) struct Symptom {
    node: NodeId,
    worker: Option<WorkerId>,
    cause: Cause,
}

impl<P: Policy> Leader<P> {
    pub(super) fn on_unwell(&mut self, node: NodeId, mut health_issue: HealthIssue) {
        if health_issue.need.bars_the_node() {
            self.roster.set_health_issue(&node, Some(health_issue.clone()));
        }
        let is_here = |worker: &WorkerId| self.live(*worker).is_some_and(|it| it.node == node);
        let worker = self.attempt.processes.with_pid(health_issue.pid).find(is_here);
        // The process is another job's, or has ended and is answered for that.
        if worker.is_none() && health_issue.need == Need::NewProcess {
            health_issue.need = Need::Look;
        }
        self.on_symptom(node, worker, Cause::Unhealthy(health_issue));
    }

    pub(super) fn on_symptom(&mut self, node: NodeId, worker: Option<WorkerId>, cause: Cause) {
        let symptom = Symptom { node, worker, cause };
        if self.symptoms.len() < MAX_WAITING && !self.symptoms.contains(&symptom) {
            self.symptoms.push_back(symptom);
            self.changed = true;
        }
    }

    pub(super) fn triage(&mut self) {
        let mut for_later = Vec::new();
        while (self.is_running() || self.is_in_rendezvous())
            && let Some(Symptom { node, worker, cause }) = self.symptoms.pop_front()
        {
            let known =
                self.roster.get(&node).map(|node| (node.status, node.health_issue.is_some()));
            let Some((status, is_ill)) = known else { continue };
            let is_mine =
                |holder: &&Holder| holder.node == node && self.live(holder.worker).is_some();
            let culprit = worker.and_then(|worker| self.live(worker)).cloned();
            let joiners = self.attempt.joiners.holders();
            // For a symptom of the whole node, its first worker stands for all.
            let holder = culprit.clone().or(self
                .attempt
                .members
                .needed()
                .chain(joiners)
                .find(is_mine)
                .cloned());
            match (holder, &cause) {
                (_, Cause::Unhealthy(health_issue))
                    if health_issue.need.bars_the_node() && !is_ill => {}
                (None, Cause::Unhealthy(health_issue)) if health_issue.need.bars_the_node() => {
                    match status {
                        Status::Usable if self.restart_needs_every_node() => {
                            for_later.push(Symptom { node, worker, cause })
                        }
                        Status::Usable => self.quarantine(&node, health_issue.to_string()),
                        _ => {}
                    }
                }
                (Some(holder), _) if status == Status::Usable && self.can_evict() => {
                    let fault = self.fault_of(holder.clone(), cause.clone());
                    let decision = self.foresee(&fault, culprit.is_some());
                    if decision.action == Action::Report {
                        self.warn(node, culprit, cause, Some(decision));
                    } else {
                        self.on_fault(holder, cause);
                    }
                }
                _ => self.warn(node, culprit, cause, None),
            }
        }
        self.symptoms.extend(for_later);
    }

    /// If so, the policy is asked about an ailing node once that has workers again.
    fn restart_needs_every_node(&self) -> bool {
        let least = self.config.job_config.min_nodes as usize;
        self.is_in_rendezvous()
            && !self.plan.blocks.is_empty()
            && self.roster.usable().count() <= least
    }

    /// Once the loop is closing, any loss would fail the job.
    fn can_evict(&self) -> bool {
        !self.attempt.loop_state.is_ending() && !self.attempt.members.have_any_finished()
    }

    /// What the policy would do if this worker were lost now.
    pub(super) fn foresee(&self, fault: &Fault, is_culprit: bool) -> Decision {
        let has_state = |holder: &&Holder| {
            holder.worker != fault.holder.worker && !self.attempt.members.is_entering(holder.seat)
        };
        let copies: Vec<Holder> = self.plan.holders().filter(has_state).cloned().collect();
        let faults = std::slice::from_ref(fault);
        self.policy
            .foresee(&self.situation(&self.plan, faults, &copies, self.stage(None)), is_culprit)
    }

    pub(super) fn warn(
        &mut self,
        node: NodeId,
        holder: Option<Holder>,
        cause: Cause,
        decision: Option<Decision>,
    ) {
        let pid = holder.as_ref().and_then(|holder| self.attempt.processes.pid(holder.worker));
        let seat = holder.map(|holder| holder.seat);
        self.emit(Event::Warning(Box::new(Warning { node, seat, pid, cause, decision })));
    }
}
