//! The start of all workers: wait for enough nodes, give each its seats, and plan.

use std::time::Duration;

use super::roster::Status;
use super::{Leader, LeaderConfig, Sequel, State};
use crate::{Action, Decision, Event, MAX_SEATS, MeshError, NodeId, Outcome, Policy, Start, Time};

/// Up to this many nodes, each arrival is counted and told of. Counting is a walk of them all.
pub(super) const MAX_COUNTED: u32 = 64;

#[derive(Debug)]
pub(super) struct Wait {
    /// When the least number of nodes must be there.
    due: Time,
    /// How much of `--max-restarts` is spent, with this start.
    restarts: u32,
    /// When the least number of nodes was first there.
    enough_since: Option<Time>,
    /// The number of nodes that was last told of.
    told: usize,
    /// The end of a back-off.
    not_before: Option<Time>,
}

impl Wait {
    pub(super) fn first(due: Time) -> Self {
        Self { due, restarts: 0, enough_since: None, told: 0, not_before: None }
    }

    /// When there is next something to do.
    pub(super) fn next(&self, config: &LeaderConfig) -> Time {
        self.not_before.unwrap_or(self.deadline(config))
    }

    fn deadline(&self, LeaderConfig { timeouts, .. }: &LeaderConfig) -> Time {
        self.enough_since.map_or(self.due, |since| since + timeouts.last_call)
    }
}

impl<P: Policy> Leader<P> {
    pub(super) fn restart_or_stop(&mut self, decision: Decision) {
        let sequel = self.announce(decision);
        self.wind_down(sequel);
    }

    /// Tells of a decision to restart or to stop.
    pub(super) fn announce(&mut self, mut decision: Decision) -> Sequel {
        if decision.action == Action::Restart
            && decision.wanted != Action::Restart
            && let Some(obstacle) = self.would_change_the_result(self.least_to_restart())
        {
            (decision.action, decision.spends_restart) = (Action::Stop, false);
            decision.obstacles.push(obstacle);
        }
        let restart = decision.action == Action::Restart;
        let delay = decision.delay;
        let restarts = self.plan.start.restarts + u32::from(decision.spends_restart);
        let nodes = if restart { self.config.job_config.max_nodes as usize } else { 0 };
        let is_enough = self.roster.usable().count() >= self.config.job_config.min_nodes as usize;
        let ranks = self
            .roster
            .usable()
            .take(nodes)
            .filter(|_| is_enough)
            .map(|node| node.profile.seats)
            .sum();
        self.emit(Event::Decision { decision: decision.into(), vacant: Vec::new(), ranks });
        if !restart {
            return Sequel::End(Outcome::Failed);
        }
        let timeouts = self.config.timeouts;
        let reboot = if self.roster.is_reboot_due() { timeouts.reboot } else { Duration::ZERO };
        let due = self.now + timeouts.rendezvous.max(reboot);
        Sequel::Restart(Wait {
            restarts,
            not_before: Some(self.now + delay),
            ..Wait::first(due + delay)
        })
    }

    /// The ranks that a restart is sure to have: those of the usable nodes, or of the least number.
    fn least_to_restart(&self) -> u32 {
        let nodes = self.roster.blocks().iter().take(self.config.job_config.min_nodes as usize);
        let usable: u32 = self.roster.usable().map(|node| node.profile.seats).sum();
        usable.max(nodes.map(|block| block.size).sum())
    }

    pub(super) fn start(&mut self) {
        let State::Rendezvous(wait) = &mut self.state else { return };
        wait.not_before.take_if(|end| *end <= self.now);
        if wait.not_before.is_some() || self.node_tests.deadline().is_some() {
            return;
        }
        let job_config = self.config.job_config;
        let (least, most) = (job_config.min_nodes as usize, job_config.max_nodes as usize);
        let is_first = self.plan.blocks.is_empty();
        let linked = self.roster.nodes().len();
        let worth_counting = linked >= least
            || linked <= MAX_COUNTED as usize
            || wait.deadline(&self.config) <= self.now;
        if !worth_counting {
            return;
        }
        let mut order = self.seating(is_first);
        let State::Rendezvous(wait) = &mut self.state else { return };
        // A node that has failed its own check has come to `reknit check` all the same.
        let present = if job_config.only_checks { linked } else { order.len() };
        if present < least {
            wait.enough_since = None;
            let is_news = std::mem::replace(&mut wait.told, present) != present;
            let is_late = wait.deadline(&self.config) <= self.now;
            return self.wait_for_nodes(present, is_news, is_late);
        }
        wait.enough_since.get_or_insert(self.now);
        if is_first && present < most && self.now < wait.deadline(&self.config) {
            return;
        }
        if job_config.only_checks {
            return self.test_nodes();
        }
        let restarts = wait.restarts;
        let largest = self.roster.usable().map(|node| u64::from(node.profile.seats)).max();
        if largest.unwrap_or(0) * most as u64 > u64::from(MAX_SEATS) {
            let problem = format!("a job has {MAX_SEATS} seats at most; lower --nnodes");
            return self.end(Outcome::BadInput(problem));
        }

        match self.founding_nodes(&order) {
            Err(misfit) => return self.end(Outcome::BadInput(format!("--mesh: {misfit}"))),
            Ok(0) => return self.wait_for_a_replica(present),
            Ok(nodes) => order.truncate(nodes),
        }
        self.roster.lay_out(&order, job_config.max_nodes);
        let blocks = self.roster.blocks().to_vec();
        let mut members = Vec::new();
        for (block, node) in blocks.iter().zip(&order) {
            members.extend(block.seats().map(|seat| self.new_holder(seat, node.clone())));
        }
        let parent = (!is_first).then_some(&*self.plan);
        let start = match parent {
            Some(plan) => Start { attempt: plan.start.attempt + 1, restarts, ..plan.start },
            None => Start { run: self.config.run, ..Start::default() },
        };
        self.store(self.policy.afresh(parent, start, blocks, members));
    }

    /// How many of the nodes make whole replicas. The others join once theirs is whole too.
    pub(super) fn founding_nodes(&self, order: &[NodeId]) -> Result<usize, MeshError> {
        let nodes = order.iter().filter_map(|id| self.roster.get(id));
        let sizes: Vec<u32> = nodes.map(|node| node.profile.seats).collect();
        let mut founders: u32 = sizes.iter().sum();
        for (at, size) in sizes.iter().enumerate().rev() {
            let absent = self.config.job_config.max_nodes - at as u32 - 1;
            if self.policy.can_found(founders + absent * sizes[0], founders)? {
                return Ok(at + 1);
            }
            founders -= size;
        }
        Ok(0)
    }

    /// There are as many nodes as `--nnodes` asks for, but no whole replica among them.
    fn wait_for_a_replica(&mut self, present: usize) {
        let State::Rendezvous(wait) = &mut self.state else { return };
        wait.enough_since = None;
        let is_news = std::mem::replace(&mut wait.told, present) != present;
        if wait.due <= self.now {
            self.end(Outcome::CannotGoOn(format!(
                "the {present} nodes that came in time hold no whole replica of --mesh {}, or fewer than --min-ranks; \
                 start more of them, or raise --rdzv-conf join_timeout",
                self.config.job_config.mesh,
            )));
        } else if is_news {
            self.emit(Event::Waiting {
                present: present as u32,
                needed: self.config.job_config.max_nodes,
            });
        }
    }

    fn wait_for_nodes(&mut self, present: usize, is_news: bool, is_late: bool) {
        let (present, needed) = (present as u32, self.config.job_config.min_nodes);
        self.order_reboot();
        let signal = |status| match status {
            Status::Draining(signal) | Status::Left(signal) => Some(signal),
            _ => None,
        };
        let signals: Option<Vec<_>> = self.roster.nodes().map(|node| signal(node.status)).collect();
        if let Some(&signal) = signals.as_ref().and_then(|signals| signals.first()) {
            self.end(Outcome::Stopped(signal));
        } else if is_late {
            let names: Vec<_> = self.roster.usable().take(8).map(|n| n.id().as_str()).collect();
            self.end(Outcome::CannotGoOn(format!(
                "only {present} of the {needed} nodes that --nnodes asks for came in time ({}); \
                 start the others with the same endpoint and --rdzv-id, each with its own \
                 --node-rank if any has one, or raise --rdzv-conf join_timeout",
                names.join(", "),
            )));
        } else if is_news {
            self.emit(Event::Waiting { present, needed });
        }
    }

    /// The nodes that would start, by block. Each keeps its block, or gets the one it asks for.
    fn seating(&self, is_first: bool) -> Vec<NodeId> {
        let mut blocks: Vec<Option<&NodeId>> =
            vec![None; self.config.job_config.max_nodes as usize];
        let (seated, others): (Vec<_>, Vec<_>) =
            self.roster.usable().partition(|node| node.block.is_some());
        let mut rest = Vec::new();
        for node in seated.into_iter().chain(others) {
            let wanted = node.block.or(node.profile.wants.map(|wants| wants as usize));
            match wanted.and_then(|at| blocks.get_mut(at)) {
                Some(free @ None) => *free = Some(node.id()),
                // Two nodes with one --node-rank must not stand in for one that is on its way.
                Some(_) if is_first => {}
                _ => rest.push(node.id()),
            }
        }
        let mut rest = rest.into_iter();
        blocks.iter_mut().filter(|block| block.is_none()).for_each(|free| *free = rest.next());
        // Founders' ranks have no gaps, so the last nodes move down into any that are left.
        let count = blocks.iter().flatten().count();
        let (front, back) = blocks.split_at(count);
        let mut moved = back.iter().flatten().copied();
        front.iter().filter_map(|block| block.or_else(|| moved.next())).cloned().collect()
    }
}
