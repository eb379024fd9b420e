//! Answers an operator. A change that is granted happens at a step's edge, or saves first.

use super::roster::Status;
use super::{Leader, Output, State};
use crate::{
    Block, Cause, Event, Fault, FromAgent, Holder, NodeChange, NodeId, Obstacle, Order, Outcome,
    Plan, Policy, Reply, Request, Seat, Signal,
};

type Answer = Result<Reply, String>;

impl<P: Policy> Leader<P> {
    pub(super) fn on_request(&mut self, from: &NodeId, number: u64, request: Request) {
        let arriving = self.arrivals.get(from).map(|arrival| arrival.link);
        let Some(link) = arriving.or(self.roster.get(from).map(|node| node.link)) else { return };
        let is_ending = self.attempt.loop_state.is_ending();
        let answer = match request {
            Request::ClusterStatus => Ok(Reply::ClusterStatus(Box::new(self.cluster_status()))),
            _ if !matches!(self.state, State::Running | State::Rendezvous(_)) => Ok(Reply::Busy),
            Request::Stop => Ok(self.stop_on_request(from)),
            Request::Resume(node) => self.resume_node(&node),
            _ if is_ending => Err("the job is ending".into()),
            _ if !self.is_running() || self.has_job && !self.attempt.loop_state.has_opened() => {
                Ok(Reply::Busy)
            }
            Request::Drain(node) => self.withdraw(&node),
            Request::Scale(ranks) => self.scale(ranks),
            Request::Checkpoint => self.order_checkpoint(),
            Request::Foresee(seats, cause) => Ok(self.foresee_loss(&seats, &cause)),
        };
        let reply = FromAgent::Reply(number, answer.unwrap_or_else(Reply::Refused));
        self.outputs.push_back(Output::Send(link, reply));
    }

    fn stop_on_request(&mut self, from: &NodeId) -> Reply {
        self.emit(Event::StopAsked(from.clone()));
        self.end(Outcome::Stopped(Signal::TERM));
        Reply::Underway
    }

    fn order_checkpoint(&mut self) -> Answer {
        if !self.attempt.last_save.is_enabled() {
            return Err("the job keeps no checkpoints; give its reknit.Job a checkpoint_dir".into());
        }
        // One ballot is enough to tell all, and several could lead to several checkpoints.
        let first = self
            .plan
            .members
            .first()
            .filter(|_| !self.plan.hold && !self.attempt.members.is_changing());
        let Some(Holder { node, worker, .. }) = first.cloned() else { return Ok(Reply::Busy) };
        self.order(&node, Order::Checkpoint(worker));
        Ok(Reply::Underway)
    }

    fn status_of(&self, node: &NodeId) -> Result<Status, String> {
        let unknown = || format!("no node {node} is linked to the job; `reknit status` lists them");
        self.roster.status(node).ok_or_else(unknown)
    }

    fn withdraw(&mut self, node: &NodeId) -> Answer {
        let is_needed = self.attempt.members.need(node);
        match self.status_of(node)? {
            Status::Withdrawn if self.roster.withdrawing().contains(node) => {
                return Ok(Reply::Underway);
            }
            Status::Withdrawn => return Ok(Reply::Done),
            Status::Draining(_) | Status::Left(_) | Status::Rebooting => {
                return Err(format!("node {node} is leaving already"));
            }
            _ if self.attempt.members.is_changing() => return Ok(Reply::Busy),
            _ if self.plan.hold && self.roster.get(node).is_some_and(|it| it.block.is_some()) => {
                return Err("the job waits for a repair, and needs every node that has seats; ask again once it trains".into());
            }
            _ if is_needed && self.attempt.members.have_any_finished() => {
                return Err("the job is ending".into());
            }
            _ if self.roster.withdrawing().is_empty() => {}
            _ => return Ok(Reply::Busy),
        }
        let staying: Vec<_> = self.plan.holders().filter(|h| h.node != *node).cloned().collect();
        let smaller = self
            .policy
            .shrink(&self.plan, &staying)
            .filter(|_| self.attempt.loop_state.has_opened());
        let others = || self.roster.usable().filter(|other| other.id() != node);
        let size = self.roster.get(node).map(|node| node.profile.seats);
        let has_spare = others().any(|it| it.block.is_none() && Some(it.profile.seats) == size);
        let most = self.config.job_config.max_nodes as usize;
        let founders: Vec<_> = others().take(most).map(|other| other.id().clone()).collect();
        let can_restart = founders.len() >= self.config.job_config.min_nodes as usize
            && self.founding_nodes(&founders).is_ok_and(|nodes| nodes > 0);
        let refuse =
            |why| Err(format!("without node {node} {why}; start a spare, or see `reknit stop`"));
        match &smaller {
            _ if !is_needed => {}
            Some(plan) if plan.hold && !has_spare => {
                return refuse(
                    "the job would stand still, since its policy allows no smaller size",
                );
            }
            Some(_) => {}
            None if !can_restart => {
                return refuse("the job would have too few nodes to go on");
            }
            None if self.attempt.loop_state.has_opened() && !self.can_save() => {
                return refuse(
                    "no replica is whole, and the job keeps no checkpoints to restart from",
                );
            }
            None => {}
        }
        self.roster.withdraw(node);
        self.emit_node(node, NodeChange::Draining);
        match smaller {
            _ if !is_needed => {}
            Some(plan) => self.store(plan),
            None if self.attempt.loop_state.has_opened() => self.halt_to_part(Signal::TERM),
            None => {
                let decision = self.policy.decide_stuck(&self.plan, Obstacle::NodesChanged);
                self.restart_or_stop(decision);
            }
        }
        Ok(Reply::Underway)
    }

    /// Any node that is set aside may be resumed. It must pass its check, as after a quarantine.
    fn resume_node(&mut self, node: &NodeId) -> Answer {
        match self.status_of(node)? {
            Status::Usable => Ok(Reply::Done),
            Status::Checking => Ok(Reply::Underway),
            Status::Withdrawn if self.roster.withdrawing().contains(node) => Ok(Reply::Busy),
            Status::Withdrawn | Status::Barred | Status::CoolingDown(_) => {
                self.roster.set_status(node, Status::CoolingDown(self.now));
                self.end_cool_downs();
                Ok(Reply::Underway)
            }
            _ => Err(format!("node {node} is leaving; start it again once it has")),
        }
    }

    fn scale(&mut self, ranks: u32) -> Answer {
        if !self.attempt.loop_state.has_opened() {
            return Err("the script has no reknit.Job, so it cannot change its size; \
                        `reknit drain` restarts it without a node"
                .into());
        } else if !self.attempt.script.allows_new_members() {
            return Err(
                "the job's state cannot move between workers; `reknit status` says why".into()
            );
        } else if self.attempt.script.has_own_state() {
            return Err(
                "each rank has state of its own, so only a restart can change the size".into()
            );
        } else if self.attempt.members.is_changing() {
            return Ok(Reply::Busy);
        }
        self.park(ranks)?;
        let vacant = self.vacant().into_iter().filter(|&seat| self.roster.node_of(seat).is_some());
        for seat in vacant.collect::<Vec<_>>() {
            if !self.attempt.vacancies.ask_for(seat) {
                self.attempt.vacancies.end_request();
                return Err(format!("seat {seat} cannot be filled; `reknit events` says why"));
            }
            self.start_joiner(seat);
        }
        let is_done = self.plan.members.len() as u32 == ranks
            && self.attempt.joiners.count() == 0
            && !self.plan.hold;
        if is_done {
            self.attempt.vacancies.end_request();
        }
        Ok(if is_done { Reply::Done } else { Reply::Underway })
    }

    /// Gives whether other seats are parked now than before.
    fn park(&mut self, ranks: u32) -> Result<bool, String> {
        let mut usable: Vec<Seat> = (0..self.plan.start.seats).map(Seat).collect();
        usable.retain(|&seat| self.roster.node_of(seat).is_some());
        let parked = self.policy.park(&self.plan, &usable, ranks)?;
        let is_new = !self.policy.parked().iter().eq(&parked);
        if is_new {
            self.emit(Event::Scaling { ranks, parked });
            self.attempt.vacancies.try_all_again();
        }
        Ok(is_new)
    }

    /// Parked seats stand in for those whose node is gone.
    fn keep_the_size(&mut self) {
        let parked = self.policy.parked().len() as u32;
        let has_no_node =
            |seat| !self.policy.parked().contains(&seat) && self.roster.node_of(seat).is_none();
        if parked > 0
            && self.takes_joiners()
            && (0..self.plan.start.seats).map(Seat).any(has_no_node)
            && self.park(self.plan.start.seats.saturating_sub(parked)) == Ok(true)
        {
            self.vacant().into_iter().for_each(|seat| self.start_joiner(seat));
        }
    }

    /// A job that cannot train waits for a spare to take a drained node's seats. Any other gives them up.
    pub(super) fn free_seats_of(&mut self, node: &NodeId) {
        if self.plan.hold || self.is_too_small(&self.plan).is_some() {
            self.roster.vacate(node, self.now + self.config.timeouts.join);
        } else {
            self.roster.stop_keeping_for(node, self.now);
        }
    }

    /// The nodes whose seats are wanted, and are kept for them.
    pub(super) fn absent_nodes(&self) -> usize {
        let is_wanted =
            |block: &&Block| block.seats().any(|seat| !self.policy.parked().contains(&seat));
        self.roster.kept_blocks().filter(is_wanted).count()
    }

    /// Faults may have left a node with state that no replica can be made whole without.
    fn call_off_drains(&mut self) {
        let waits = self.plan.hold && !self.plan.is_at_edge();
        let keeps = |node: &NodeId| {
            self.plan.keepers.iter().any(|holder| holder.node == *node)
                || waits && self.plan.holders().all(|holder| holder.node == *node)
        };
        let needed =
            self.roster.withdrawing().iter().filter(|node| self.is_running() && keeps(node));
        for node in needed.cloned().collect::<Vec<_>>() {
            self.roster.end_withdrawal(&node);
            if self.status_of(&node) == Ok(Status::Withdrawn) {
                self.roster.set_status(&node, Status::Usable);
                self.vacant().into_iter().for_each(|seat| self.start_joiner(seat));
            }
        }
    }

    /// Takes the next step of each drain and of a scaling, also after a fault has come between.
    pub(super) fn follow_requests(&mut self) {
        if !matches!(self.state, State::Running | State::Rendezvous(_))
            || self.attempt.members.is_changing() && self.is_running()
        {
            return;
        }
        self.keep_the_size();
        self.call_off_drains();
        let parked = self.policy.parked().clone();
        if parked.is_empty() && self.roster.withdrawing().is_empty() {
            return;
        }
        let (withdrawing, gone): (Vec<_>, Vec<_>) = (self.roster.withdrawing().iter().cloned())
            .partition(|node| self.roster.status(node) == Some(Status::Withdrawn));
        gone.iter().for_each(|node| self.roster.end_withdrawal(node));
        let must_go = |h: &Holder| parked.contains(&h.seat) || withdrawing.contains(&h.node);
        for holder in self.attempt.joiners.take(must_go) {
            self.order(&holder.node, Order::Kill(holder.worker));
        }
        for node in &withdrawing {
            if !(self.is_running() && self.attempt.members.need(node)) {
                self.roster.end_withdrawal(node);
                self.emit_node(node, NodeChange::Drained);
                self.free_seats_of(node);
            }
        }
        let can_shrink = self.is_running()
            && self.attempt.loop_state.has_opened()
            && !self.attempt.loop_state.is_ending();
        if can_shrink && !self.plan.hold && self.plan.holders().any(must_go) {
            let staying: Vec<_> = self.plan.holders().filter(|h| !must_go(h)).cloned().collect();
            // If faults have left too few, this waits until their seats are filled.
            let plan = self.policy.shrink(&self.plan, &staying);
            if let Some(plan) = plan.filter(|plan| self.is_too_small(plan).is_none()) {
                self.store(Plan {
                    hold: plan.hold && !self.roster.withdrawing().is_empty(),
                    ..plan
                });
            }
        }
    }

    fn foresee_loss(&self, seats: &[Seat], cause: &Cause) -> Reply {
        let holder = |seat: &Seat| self.plan.holders().find(|holder| holder.seat == *seat);
        let holders = seats.iter().filter_map(holder).cloned();
        let faults: Vec<Fault> = holders.map(|it| self.fault_of(it, cause.clone())).collect();
        if faults.is_empty() {
            return Reply::Busy;
        }
        let has_state =
            |h: &&Holder| !seats.contains(&h.seat) && !self.attempt.members.is_entering(h.seat);
        let copies: Vec<Holder> = self.plan.holders().filter(has_state).cloned().collect();
        let mut situation = self.situation(&self.plan, &faults, &copies, self.stage(None));
        if matches!(cause, Cause::NodeLost(_)) {
            situation.absent_nodes += 1;
        }
        let is_culprit = !matches!(cause, Cause::Unhealthy(_));
        let decision = self.policy.foresee(&situation, is_culprit);
        let measured = decision.remediation.as_ref().map(|(node, _)| node);
        let left: Vec<_> = copies.iter().filter(|h| Some(&h.node) != measured).cloned().collect();
        let members =
            self.policy.shrink(&self.plan, &left).map(|it| it.members).unwrap_or_default();
        let has_left = |seat: &Seat| members.binary_search_by_key(seat, |h| h.seat).is_err();
        let vacant = self.plan.members.iter().map(|holder| holder.seat).filter(has_left).collect();
        Reply::Foreseen { ranks: members.len() as u32, decision: Box::new(decision), vacant }
    }
}
