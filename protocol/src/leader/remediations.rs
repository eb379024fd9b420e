//! What is done to a node that keeps failing: a reboot, a quarantine, or giving it up.

use super::Leader;
use super::roster::Status;
use crate::{Bar, NodeChange, NodeId, Order, Policy, Remediation};

impl<P: Policy> Leader<P> {
    /// Ends the node's workers, and frees its seats.
    pub(super) fn take_remediation(
        &mut self,
        node: &NodeId,
        remediation: Remediation,
        why: String,
    ) {
        let joiners = self.attempt.joiners.holders();
        let here =
            self.attempt.members.needed().chain(joiners).filter(|holder| holder.node == *node);
        let here = here.filter(|holder| !self.attempt.last_save.is_saver(holder.worker));
        for worker in here.map(|holder| holder.worker).collect::<Vec<_>>() {
            self.order(node, Order::Kill(worker));
        }
        self.attempt.joiners.take(|joiner| joiner.node == *node);
        match remediation {
            // It is told once the job can do without it.
            Remediation::Reboot => {
                self.roster.begin_reboot(node, self.now + self.config.timeouts.reboot)
            }
            Remediation::Quarantine => self.quarantine(node, why),
            Remediation::GiveUp => {
                self.emit_node(node, NodeChange::Barred(why));
                self.roster.set_status(node, Status::Barred);
                self.roster.stop_keeping_for(node, self.now);
            }
        }
    }

    /// For a node that has no workers.
    pub(super) fn quarantine(&mut self, node: &NodeId, reason: String) {
        let time = self.policy.record(node, self.config.timeouts.cool_down).next_quarantine;
        self.emit_node(node, NodeChange::Quarantined { time, reason });
        self.roster.set_status(node, Status::CoolingDown(self.now + time));
        self.roster.vacate(node, self.now + self.config.timeouts.join);
        self.changed = true;
    }

    /// What was decided about a node holds under any leader, and when it comes again.
    pub(super) fn recall_remediations(&mut self, node: &NodeId) {
        let record = self.policy.record(node, self.config.timeouts.cool_down);
        let health_issue = self.roster.get(node).and_then(|node| node.health_issue.clone());
        if record.is_rebooting {
            self.emit_node(node, NodeChange::Rebooted);
        }
        match (record.bar, health_issue) {
            (Some(Bar::ForGood), _) => self.roster.set_status(node, Status::Barred),
            (Some(Bar::UntilResumed), _) => {
                self.roster.set_status(node, Status::Withdrawn);
                self.free_seats_of(node);
            }
            (Some(Bar::Until(end)), _) => self.roster.set_status(node, Status::CoolingDown(end)),
            (None, Some(health_issue)) => self.quarantine(node, health_issue.to_string()),
            (None, None) if record.is_flapping => {
                let time = self.config.timeouts.cool_down;
                self.roster.set_status(node, Status::CoolingDown(self.now + time));
                self.emit_node(node, NodeChange::CoolingDown(time));
            }
            (None, None) => {}
        }
    }

    pub(super) fn order_reboot(&mut self) {
        if let Some((node, block)) = self.roster.take_reboot() {
            self.order(&node, Order::Reboot(block));
        }
    }

    pub(super) fn on_reboot_failed(&mut self, id: &NodeId, reason: String) {
        let Some(node) = self.roster.get(id).filter(|node| node.status == Status::Rebooting) else {
            return;
        };
        let health_issue = node.health_issue.clone();
        self.emit_node(id, NodeChange::RebootFailed(reason));
        match health_issue {
            Some(health_issue) => self.quarantine(id, health_issue.to_string()),
            None => self.roster.set_status(id, Status::Usable),
        }
    }

    pub(super) fn end_cool_downs(&mut self) {
        for node in self.roster.cooled_down(self.now) {
            self.roster.set_status(&node, Status::Checking);
            self.order(&node, Order::Check);
        }
    }

    pub(super) fn on_checked(&mut self, id: &NodeId, result: Result<(), String>) {
        if result.is_ok() {
            self.roster.set_health_issue(id, None);
        }
        if self.roster.get(id).is_some_and(|node| node.status == Status::Checking) {
            match result {
                Ok(()) => self.node_tests.enqueue(id.clone()),
                Err(reason) => self.quarantine(id, reason),
            }
        }
    }

    /// For a node that has passed its check, alone and with another.
    pub(super) fn readmit(&mut self, id: &NodeId) {
        self.roster.readmit(id);
        self.emit_node(id, NodeChange::Passed);
    }
}
