//! The leader's answer to a fault: halt the survivors, learn what is committed, decide, plan.

use std::collections::BTreeSet;

use super::{Attempt, Halt, Leader, LoopPhase, State};
use crate::{
    Action, Begin, Cause, Commit, Decision, Epoch, Event, Fault, Holder, Loss, Obstacle, Order,
    Outcome, Phase, Plan, Policy, Refill, Round, Seat, Signal, Situation, Stage, Time, WorkerId,
};

impl<P: Policy> Leader<P> {
    pub(super) fn on_fault(&mut self, holder: Holder, cause: Cause) {
        let worker = holder.worker;
        let is_spared = self.spare(&holder, &cause);
        // The workers of a node that is cut off may live to be used again.
        if !is_spared && !matches!(cause, Cause::NodeLost(_)) {
            self.order(&holder.node, Order::Kill(worker));
        }
        let hung = if let Cause::Hung(hang) = &cause { Some(hang.after) } else { None };
        let fault = self.fault_of(holder, cause);
        let since =
            self.attempt.processes.remove(worker).or(hung.map(|it| self.now.saturating_sub(it)));
        if !self.attempt.members.contains(worker) {
            let ruled = self.foresee(&fault, true);
            // A remediation against its node takes the members there too, so they must halt.
            if ruled.remediation.is_none() || self.attempt.loop_state.is_ending() {
                return self.on_joiner_lost(fault, ruled);
            }
        }
        if self.attempt.loop_state.is_released() && self.is_running() {
            return self.on_fault_after_the_loop(fault);
        }
        self.attempt.joiners.remove(&fault.holder);
        self.attempt.members.take_leavers(|leaver| leaver.worker == worker);
        if self.is_running() {
            self.halt_since(since);
        }
        if let State::Halting(halt) = &mut self.state {
            halt.add_fault(fault, is_spared, self.attempt.last_save.take_commit_of(worker));
        }
    }

    pub(super) fn on_broken(&mut self, holder: Holder, epoch: Epoch, reason: String) {
        let Attempt { members, loop_state, processes, .. } = &self.attempt;
        let is_in_loop = loop_state.is_entered() && !loop_state.is_released();
        // A worker that is on its way out closes its communicators before it has ended.
        let is_explained = || members.needed().any(|it| processes.is_failing(it.worker));
        if self.is_running() && is_in_loop && members.use_epoch(epoch) && !is_explained() {
            let fault = self.fault_of(holder, Cause::Communicator { reason });
            self.halt();
            if let State::Halting(halt) = &mut self.state {
                halt.set_broken(fault);
            }
        }
    }

    pub(super) fn fault_of(&self, holder: Holder, cause: Cause) -> Fault {
        let (worker, rank) = (holder.worker, self.attempt.members.rank_of(&holder));
        let output = self.attempt.processes.last_words(worker);
        Fault { holder, rank, pid: self.attempt.processes.pid(worker), cause, output }
    }

    pub(super) fn halt(&mut self) {
        self.halt_since(None);
    }

    fn halt_since(&mut self, trouble_since: Option<Time>) {
        self.order_all(Order::Halt(self.plan.epoch));
        self.stalls.begin_recovery(self.plan.epoch.next(), trouble_since, self.now);
        self.stalls.mark(if self.plan.hold { Phase::Start } else { Phase::Step }, self.now);
        let members = &self.attempt.members;
        let asked = members.needed().map(|it| it.worker).filter(|&it| !members.has_finished(it));
        self.state = State::Halting(Halt::new(
            asked.collect(),
            self.now + self.config.timeouts.halt,
            self.now,
        ));
    }

    pub(super) fn halt_to_part(&mut self, signal: Signal) {
        self.halt();
        if let State::Halting(halt) = &mut self.state {
            halt.set_drain(signal);
        }
    }

    pub(super) fn on_halted(&mut self, worker: WorkerId, epoch: Epoch, commit: Option<Commit>) {
        if let State::Halting(halt) = &mut self.state
            && epoch == self.plan.epoch
        {
            halt.add_answer(worker, commit);
        }
    }

    pub(super) fn on_updating(&mut self, commit: u64) {
        if let State::Halting(halt) = &mut self.state {
            halt.add_updating(commit);
        }
    }

    /// A worker that ends with success, or is let go, while the others are halted counts for nothing.
    pub(super) fn excuse(&mut self, worker: WorkerId) {
        if let State::Halting(halt) = &mut self.state {
            halt.stop_waiting_for(worker);
            if self.plan.leavers.iter().any(|leaver| leaver.worker == worker) {
                halt.drop_answer(worker);
            }
        }
    }

    pub(super) fn expire_halt(&mut self) {
        let State::Halting(halt) = &self.state else { return };
        if self.now < halt.deadline() {
            return;
        }
        let silent = self.attempt.members.needed().filter(|h| halt.waits_for(h.worker));
        let silent: Vec<Holder> = silent.cloned().collect();
        if !self.is_worth_waiting_for(&silent, halt.began()) {
            silent.into_iter().for_each(|holder| self.on_fault(holder, Cause::Unresponsive));
        } else if let State::Halting(halt) = &mut self.state {
            halt.extend(self.now + self.config.timeouts.node);
        }
    }

    pub(super) fn conclude_halt(&mut self) {
        if !matches!(&self.state, State::Halting(halt) if halt.is_answered()) {
            return;
        }
        let called_back = self.call_leavers_back();
        self.let_leavers_go();
        let State::Halting(mut halt) = std::mem::replace(&mut self.state, State::Running) else {
            return;
        };
        self.stalls.mark(Phase::Halt, self.now);
        // The others have finished while these were being drained, and must not run again.
        let is_drained = |fault: &Fault| fault.cause == Cause::NodeLost(Loss::Drained);
        if halt.survivors() == 0
            && self.attempt.members.have_any_finished()
            && !halt.faults().is_empty()
            && halt.faults().iter().all(is_drained)
        {
            return self.record_end(Outcome::Stopped(Signal::TERM));
        }
        // Once one founder has passed the opening vote, all have cast it, and so have the state.
        let founding = !self.plan.is_at_edge() && halt.newest().is_some();
        halt.drop_answers(|worker| self.has_failed(worker));
        let is_copy = |h: &&Holder| halt.has_state(h.worker).is_some_and(|has| has || founding);
        let mut copies: Vec<Holder> = self.plan.holders().filter(is_copy).cloned().collect();
        copies.extend(called_back);
        copies.sort_by_key(|holder| holder.seat);

        // A worker that has died may have passed a vote that counts for nobody else.
        if let Some((progress, newest)) = self.progress.as_mut().zip(halt.newest()) {
            progress.committed = newest.next_step;
        }
        let sequel = self.attempt.last_save.take_sequel();
        if let Some(sequel) = sequel.or_else(|| Some(self.after_parting(halt.drain()?))) {
            return self.save_before(sequel, &halt, copies);
        }
        let stage = self.stage_at(&halt, &copies);
        if halt.newest().is_some() {
            self.attempt.loop_state.reach(LoopPhase::Open);
        }
        let decision = self.decide(halt.faults(), &copies, stage);
        if let (Some((node, remediation)), Some(root)) =
            (&decision.remediation, halt.faults().first())
        {
            copies.retain(|holder| holder.node != *node);
            let why = match &root.cause {
                Cause::Unhealthy(health_issue) => health_issue.to_string(),
                cause => format!("seat {} {cause}", root.holder.seat),
            };
            let here = self.plan.holders().chain(&self.plan.leavers).filter(|it| it.node == *node);
            here.for_each(|holder| halt.drop_answer(holder.worker));
            self.take_remediation(node, *remediation, why);
        } else if decision.tests_nodes {
            self.test_nodes();
        }
        let newest = halt.newest().cloned().or(decision.goes_back.then(Commit::unknown));
        match (decision.action, newest) {
            (Action::Auto | Action::ScaleIn | Action::Repair | Action::Redo, Some(commit)) => {
                halt.spared().iter().for_each(|it| self.order(&it.node, Order::Kill(it.worker)));
                self.go_on_from(commit, &copies, &halt, decision);
            }
            _ => {
                let sequel = self.announce(decision);
                self.save_before(sequel, &halt, copies);
            }
        }
    }

    /// The leavers that have the last copy of some state, because the fault came before their edge.
    fn call_leavers_back(&mut self) -> Vec<Holder> {
        let State::Halting(halt) = &self.state else { return Vec::new() };
        // A leaver drops its state once it learns that the vote at the edge has passed.
        if self.attempt.members.leavers().is_empty() || !halt.is_before_edge_of(self.plan.epoch) {
            return Vec::new();
        }
        let has_state = |holder: &Holder| halt.has_state(holder.worker) == Some(true);
        let is_copy = |holder: &&Holder| has_state(holder) && !self.has_failed(holder.worker);
        let copies: Vec<_> = self.plan.holders().filter(is_copy).cloned().collect();
        let are_needed = !self.plan.has_all_state(&copies);
        self.attempt.members.take_leavers(|holder| are_needed && has_state(holder))
    }

    fn stage_at(&self, halt: &Halt, copies: &[Holder]) -> Stage {
        match halt.newest() {
            // Joiners could restore a replica, but it is too late for them to enter the loop.
            Some(Commit { round: Round::Close { .. }, .. })
                if self.policy.shrink(&self.plan, copies).is_none() =>
            {
                Stage::Closed
            }
            // Only the dead had passed the opening vote, so for the survivors it never happened.
            None if self.has_job && self.plan.begin == Begin::Afresh && halt.survivors() > 0 => {
                Stage::SetUp
            }
            newest => self.stage(newest.map(|commit| commit.next_step)),
        }
    }

    pub(super) fn decide(&mut self, faults: &[Fault], copies: &[Holder], stage: Stage) -> Decision {
        // Every event goes to every node, so one worker speaks for all that went with their node.
        let went_together = |a: &Fault, b: &Fault| {
            matches!(a.cause, Cause::NodeLost(_))
                && (&a.cause, &a.holder.node) == (&b.cause, &b.holder.node)
        };
        for together in faults.chunk_by(went_together) {
            self.emit(Event::Fault { fault: together[0].clone(), stage });
        }
        let plan = self.plan.clone();
        let situation = self.situation(&plan, faults, copies, stage);
        let mut decision = self.policy.decide(&situation);
        let blocks = self.roster.blocks().iter().filter(|block| block.node.is_some());
        let in_reach = blocks.map(|block| block.size).sum();
        if decision.action == Action::Repair && self.would_change_the_result(in_reach).is_some() {
            decision.action = Action::Stop;
            decision.obstacles.push(Obstacle::NoRepair);
        }
        decision
    }

    pub(super) fn situation<'a>(
        &self,
        plan: &'a Plan,
        faults: &'a [Fault],
        copies: &'a [Holder],
        stage: Stage,
    ) -> Situation<'a> {
        let culprit = faults.first().and_then(|fault| self.roster.node_of(fault.holder.seat));
        let can_reboot = culprit.is_some_and(|node| node.profile.can_reboot);
        let draining = faults.iter().any(|fault| fault.cause == Cause::NodeLost(Loss::Drained))
            || self
                .roster
                .nodes()
                .any(|node| node.block.is_some() && self.roster.is_leaving(node.id()));
        let spares = self.roster.usable().filter(|node| node.block.is_none()).count() as u32;
        let seated_nodes = self.roster.usable().count() as u32 - spares;
        let absent_nodes = self.absent_nodes() as u32;
        Situation {
            now: self.now,
            plan,
            stage,
            faults,
            copies,
            can_reboot,
            draining,
            spares,
            seated_nodes,
            absent_nodes,
            is_restoring: self.is_restoring(),
            emptied: self.roster.emptied().clone(),
        }
    }

    fn go_on_from(
        &mut self,
        commit: Commit,
        copies: &[Holder],
        halt: &Halt,
        mut decision: Decision,
    ) {
        let (parent, hold) = (self.plan.clone(), decision.action == Action::Repair);
        let plan = if decision.goes_back {
            self.attempt.loop_state.forget_closing();
            self.policy.before_restore(&parent, copies, commit)
        } else {
            self.policy.after_fault(&parent, copies, commit, hold)
        };
        let with_state: BTreeSet<Seat> = parent.transfers().iter().map(|t| t.joiner).collect();
        for holder in copies.iter().filter(|holder| with_state.contains(&holder.seat)) {
            self.confirm(holder.seat, copies.len());
        }
        let joining = if self.attempt.members.is_changing() { with_state } else { BTreeSet::new() };
        match self.policy.decide_seats(&plan, halt.faults(), &joining, &mut decision) {
            Refill::All => self.attempt.vacancies.try_all_again(),
            Refill::AllBut(seats) => self.attempt.vacancies.give_up(seats),
        }
        self.store(plan);
        let has_more_survivors = halt.survivors() > self.attempt.members.count();
        for holder in parent.holders().chain(&parent.leavers).take_while(|_| has_more_survivors) {
            if !self.attempt.members.contains(holder.worker)
                && halt.has_state(holder.worker).is_some()
            {
                self.attempt.joiners.set_aside(holder.clone(), self.now);
            }
        }
        let mut vacant = self.vacant();
        vacant.retain(|seat| !self.attempt.vacancies.is_given_up(*seat));
        if !matches!(decision.action, Action::ScaleIn | Action::Redo) {
            vacant.iter().for_each(|&seat| self.start_joiner_after(decision.delay, seat));
        }
        if vacant.is_empty() && decision.action != Action::Redo && !decision.goes_back {
            decision.action = Action::ScaleIn;
        }
        if !(halt.faults().is_empty() && decision.obstacles.is_empty()) {
            let ranks = self.plan.members.len() as u32;
            self.emit(Event::Decision { decision: decision.into(), vacant, ranks });
        }
    }

    /// The seats that are wanted, that the plan does not fill, and that a node has or is expected back for.
    pub(super) fn vacant(&self) -> Vec<Seat> {
        let mut held = vec![false; self.plan.start.seats as usize];
        self.attempt.members.needed().for_each(|holder| {
            held.get_mut(holder.seat.0 as usize).into_iter().for_each(|is| *is = true)
        });
        let blocks = self.roster.blocks().iter().filter(|block| block.node.is_some());
        let seats = blocks.flat_map(|block| block.seats());
        let seats = seats.filter(|seat| !self.policy.parked().contains(seat));
        seats.filter(|seat| held.get(seat.0 as usize) == Some(&false)).collect()
    }
}
