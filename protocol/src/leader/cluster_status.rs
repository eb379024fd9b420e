//! The leader's account of every seat and node, for `reknit status`.

use std::collections::BTreeSet;

use super::roster::Status;
use super::{Leader, State};
use crate::{
    Activity, ClusterStatus, Holder, NodeReport, NodeState, Policy, Rank, Seat, SeatReport,
    SeatState,
};

impl<P: Policy> Leader<P> {
    pub(super) fn cluster_status(&self) -> ClusterStatus {
        ClusterStatus {
            leader: self.config.node.clone(),
            activity: self.activity(),
            epoch: self.plan.epoch,
            start: self.plan.start,
            seats: self.seat_reports(),
            nodes: self.node_reports(),
            forecast: self.forecast(),
            newest_copy: self
                .attempt
                .newest_copy
                .map(|(step, at)| (step, self.now.saturating_sub(at))),
        }
    }

    fn activity(&self) -> Activity {
        let attempt = &self.attempt;
        match self.state {
            State::Rendezvous(_) => Activity::Rendezvous,
            State::Gathering(_) | State::Halting(_) | State::Saving(_) | State::Storing(_) => {
                Activity::Recovering
            }
            _ if attempt.loop_state.is_ending() => Activity::Ending,
            _ if !attempt.loop_state.has_opened()
                && (self.has_job || attempt.processes.count() < attempt.members.count()) =>
            {
                Activity::Starting
            }
            _ if !attempt.loop_state.has_opened() => Activity::Running,
            _ if self.plan.hold => Activity::Waiting,
            _ if self.stalls.is_recovering() => Activity::Recovering,
            _ if attempt.members.is_changing() => Activity::Resizing,
            _ => Activity::Training,
        }
    }

    fn seat_reports(&self) -> Vec<SeatReport> {
        let mut reports = Vec::new();
        for (at, block) in self.roster.blocks().iter().enumerate() {
            let state = |seat| match seat {
                _ if self.policy.parked().contains(&seat) => SeatState::Parked,
                _ if self.roster.is_kept(at) => SeatState::Away,
                _ if self.attempt.vacancies.is_resting(seat) => SeatState::Joining,
                _ => SeatState::Vacant,
            };
            reports.extend(block.seats().map(|seat| SeatReport {
                seat,
                state: state(seat),
                rank: None,
                node: block.node.as_ref().map(|contact| contact.node.clone()),
                worker: None,
                pid: None,
                pace: None,
                is_straggler: false,
                still: None,
            }));
        }
        let mut fill = |holder: &Holder, state, rank| {
            let (worker, Seat(at)) = (holder.worker, holder.seat);
            if let (Some(report), Some(_)) = (reports.get_mut(at as usize), self.live(worker)) {
                (report.state, report.rank, report.worker) = (state, rank, Some(worker));
                report.pid = self.attempt.processes.pid(worker);
                (report.pace, report.still) = self.attempt.watch.of(holder, self.now);
                report.is_straggler = self.policy.is_straggler(worker);
            }
        };
        self.plan.keepers.iter().for_each(|holder| fill(holder, SeatState::Keeping, None));
        self.attempt
            .members
            .leavers()
            .iter()
            .for_each(|holder| fill(holder, SeatState::Leaving, None));
        for (rank, holder) in self.plan.members.iter().enumerate() {
            fill(holder, SeatState::Member, Some(Rank(rank as u32)));
        }
        self.attempt.joiners.holders().for_each(|holder| fill(holder, SeatState::Joining, None));
        reports
    }

    fn node_reports(&self) -> Vec<NodeReport> {
        let linked = self.roster.nodes().map(|node| NodeReport {
            node: node.id().clone(),
            state: match node.status {
                Status::Usable if node.block.is_some() => NodeState::Seated,
                Status::Usable => NodeState::Spare,
                Status::CoolingDown(_) => NodeState::Quarantined,
                Status::Checking => NodeState::Checking,
                Status::Barred => NodeState::Barred,
                Status::Rebooting => NodeState::Rebooting,
                Status::Withdrawn if !self.roster.withdrawing().contains(node.id()) => {
                    NodeState::Drained
                }
                Status::Withdrawn | Status::Draining(_) | Status::Left(_) => NodeState::Draining,
            },
            seats: node.block.iter().flat_map(|&at| self.roster.blocks()[at].seats()).collect(),
            health_issue: node.health_issue.as_ref().map(ToString::to_string),
        });
        let expected = self.roster.blocks().iter().flat_map(|block| &block.node).map(|it| &it.node);
        let away: BTreeSet<_> = expected.filter(|node| self.roster.get(node).is_none()).collect();
        let away = away.into_iter().cloned().map(|node| NodeReport {
            node,
            state: NodeState::Away,
            seats: Vec::new(),
            health_issue: None,
        });
        linked.chain(away).collect()
    }
}
