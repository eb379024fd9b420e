//! The leader's answer to a fault: halt the survivors, learn what is committed, decide, plan.

use std::collections::{BTreeMap, BTreeSet};

use super::{Leader, LoopPhase, Stall, State, Stopwatch};
use crate::{
    Action, Begin, Cause, Commit, Decision, Epoch, Event, Fault, Holder, Loss, Obstacle, Order,
    Outcome, Phase, Plan, Planner, Rank, Round, Seat, Signal, Situation, Stage, Time, WorkerId,
};

#[derive(Debug)]
pub(super) struct Halt {
    began: Time,
    pub(super) deadline: Time,
    faults: Vec<Fault>,
    lost: BTreeSet<WorkerId>,
    silent: BTreeSet<WorkerId>,
    /// For each survivor that has answered, whether it has state.
    answers: BTreeMap<WorkerId, bool>,
    /// Once any worker has passed a vote, all have cast it. So this stands even if that one dies.
    newest: Option<Commit>,
    /// The lowest number among the answers' commits.
    oldest: u64,
    /// A drain that the job cannot train through has begun this halt, with that signal.
    parting: Option<Signal>,
}

impl Halt {
    pub(super) fn has_lost(&self, worker: WorkerId) -> bool {
        self.lost.contains(&worker)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.silent.is_empty()
    }

    fn learn(&mut self, commit: Option<Commit>) {
        let number = |commit: &Option<Commit>| commit.as_ref().map(|commit| commit.number);
        self.oldest = self.oldest.min(number(&commit).unwrap_or(u64::MAX));
        if number(&commit) > number(&self.newest) {
            self.newest = commit;
        }
    }
}

impl<P: Planner> Leader<P> {
    pub(super) fn on_fault(&mut self, holder: Holder, cause: Cause, now: Time) {
        let worker = holder.worker;
        let is_spared = self.spare(&holder, &cause);
        // The workers of a node that is cut off may live to be used again.
        if !is_spared && !matches!(cause, Cause::NodeLost(_)) {
            self.order(&holder.node, Order::Kill(worker));
        }
        let hung = if let Cause::Hung(hang) = &cause { Some(hang.after) } else { None };
        let since = self.attempt.failing.remove(&worker).or(hung.map(|it| now.saturating_sub(it)));
        let fault = self.fault_of(holder, cause);
        self.attempt.pids.remove(&worker);
        self.attempt.last_words.remove(&worker);
        if !self.named.contains_key(&worker) {
            let ruled = self.foresee(&fault, true, now);
            // A remediation against its node takes the members there too, so they must halt.
            if ruled.remediation.is_none() || self.attempt.loop_state.is_ending() {
                return self.on_joiner_lost(fault, ruled, now);
            }
        }
        if self.attempt.loop_state.is_released() && self.is_running() {
            return self.on_fault_after_the_loop(fault, now);
        }
        // An earlier leader may have started the seat's next holder already.
        if self.attempt.joiners.get(&fault.holder.seat).is_some_and(|j| j.holder.worker == worker) {
            self.attempt.joiners.remove(&fault.holder.seat);
        }
        self.attempt.leaving.retain(|leaver| leaver.worker != worker);
        if self.is_running() {
            self.halt_since(self.trouble_since.or(since), now);
        }
        if let State::Halting(halt) = &mut self.state {
            halt.faults.push(fault);
            // One that is spared answers the halt, since it may have the newest commit.
            if !is_spared {
                halt.answers.remove(&worker);
                halt.silent.remove(&worker);
                halt.lost.insert(worker);
            }
            halt.learn(self.attempt.exiting.remove(&worker));
        }
    }

    pub(super) fn fault_of(&self, holder: Holder, cause: Cause) -> Fault {
        let worker = holder.worker;
        let trains = self.named.contains_key(&worker) && !self.is_entering(holder.seat);
        let rank = self.plan.members.binary_search_by_key(&holder.seat, |h| h.seat).ok();
        let rank = rank.filter(|_| trains).map(|rank| Rank(rank as u32));
        let output = self.attempt.last_words.get(&worker).cloned().unwrap_or_default();
        Fault { holder, rank, pid: self.attempt.pids.get(&worker).copied(), cause, output }
    }

    pub(super) fn halt(&mut self, now: Time) {
        self.halt_since(self.trouble_since, now);
    }

    fn halt_since(&mut self, trouble_since: Option<Time>, now: Time) {
        self.order_all(Order::Halt(self.plan.epoch));
        let mut watch = Stopwatch::start(trouble_since.unwrap_or(now));
        if trouble_since.is_some() {
            watch.mark(Phase::Detect, now);
        }
        let watch =
            self.stall.take().or(self.attempt.pause.take()).map_or(watch, |stall| stall.watch);
        self.stall = Some(Stall { epoch: self.plan.epoch.next(), watch });
        self.mark(if self.plan.hold { Phase::Start } else { Phase::Step }, now);
        let workers = self.needed().map(|holder| holder.worker);
        self.state = State::Halting(Halt {
            began: now,
            deadline: now + self.config.timeouts.halt,
            faults: Vec::new(),
            lost: BTreeSet::new(),
            silent: workers.filter(|worker| !self.attempt.finished.contains(worker)).collect(),
            answers: BTreeMap::new(),
            newest: None,
            oldest: u64::MAX,
            parting: None,
        });
    }

    pub(super) fn halt_to_part(&mut self, signal: Signal, now: Time) {
        self.halt(now);
        if let State::Halting(halt) = &mut self.state {
            halt.parting = Some(signal);
        }
    }

    pub(super) fn on_halted(&mut self, worker: WorkerId, epoch: Epoch, commit: Option<Commit>) {
        if let State::Halting(halt) = &mut self.state
            && epoch == self.plan.epoch
            && halt.silent.remove(&worker)
        {
            halt.answers.insert(worker, commit.is_some());
            halt.learn(commit);
        }
    }

    /// A worker that ends with success, or is let go, while the others are halted counts for nothing.
    pub(super) fn excuse(&mut self, worker: WorkerId) {
        if let State::Halting(halt) = &mut self.state {
            halt.silent.remove(&worker);
            if self.plan.leavers.iter().any(|leaver| leaver.worker == worker) {
                halt.answers.remove(&worker);
            }
        }
    }

    pub(super) fn expire_halt(&mut self, now: Time) {
        let State::Halting(halt) = &self.state else { return };
        if now < halt.deadline {
            return;
        }
        let silent = self.needed().filter(|h| halt.silent.contains(&h.worker));
        let silent: Vec<Holder> = silent.cloned().collect();
        if !self.is_worth_waiting_for(&silent, halt.began) {
            silent.into_iter().for_each(|holder| self.on_fault(holder, Cause::Unresponsive, now));
        } else if let State::Halting(halt) = &mut self.state {
            halt.deadline = now + self.config.timeouts.node;
        }
    }

    pub(super) fn conclude_halt(&mut self, now: Time) {
        if !matches!(&self.state, State::Halting(halt) if halt.is_answered()) {
            return;
        }
        let called_back = self.call_leavers_back();
        self.let_leavers_go(now);
        let State::Halting(mut halt) = std::mem::replace(&mut self.state, State::Running) else {
            return;
        };
        self.mark(Phase::Halt, now);
        // The others have finished while these were being drained, and must not run again.
        let is_drained = |fault: &Fault| fault.cause == Cause::NodeLost(Loss::Drained);
        if halt.answers.is_empty()
            && !self.attempt.finished.is_empty()
            && !halt.faults.is_empty()
            && halt.faults.iter().all(is_drained)
        {
            return self.record_end(Outcome::Stopped(Signal::TERM));
        }
        // Once one founder has passed the opening vote, all have cast it, and so have the state.
        let founding = !self.plan.is_at_edge() && halt.newest.is_some();
        let savers = halt.faults.iter().map(|fault| &fault.holder);
        let spared: Vec<Holder> = savers.filter(|h| !halt.has_lost(h.worker)).cloned().collect();
        halt.answers.retain(|&worker, _| !self.has_failed(worker));
        let is_copy = |h: &&Holder| halt.answers.get(&h.worker).is_some_and(|&has| has || founding);
        let mut copies: Vec<Holder> = self.plan.holders().filter(is_copy).cloned().collect();
        copies.extend(called_back);
        copies.sort_by_key(|holder| holder.seat);

        // A worker that has died may have passed a vote that counts for nobody else.
        if let Some((progress, newest)) = self.progress.as_mut().zip(halt.newest.as_ref()) {
            progress.committed = newest.next_step;
        }
        let sequel = self.attempt.sequel.take();
        if let Some(sequel) = sequel.or_else(|| Some(self.after_parting(halt.parting?, now))) {
            return self.save_before(sequel, halt.newest, copies, &halt.faults);
        }
        let stage = self.stage_at(&halt, &copies);
        if halt.newest.is_some() {
            self.attempt.loop_state.reach(LoopPhase::Open);
        }
        let decision = self.decide(&halt.faults, &copies, stage, now);
        if let (Some((node, remediation)), Some(root)) =
            (&decision.remediation, halt.faults.first())
        {
            copies.retain(|holder| holder.node != *node);
            for holder in
                self.plan.holders().chain(&self.plan.leavers).filter(|holder| holder.node == *node)
            {
                halt.answers.remove(&holder.worker);
            }
            let why = match &root.cause {
                Cause::Unhealthy(health_issue) => health_issue.to_string(),
                cause => format!("seat {} {cause}", root.holder.seat),
            };
            self.take_remediation(node, *remediation, why, now);
        } else if decision.action != Action::Stop
            && halt.faults.first().is_some_and(Fault::blames_the_network)
        {
            self.test_nodes(now);
        }
        match (decision.action, halt.newest.take()) {
            (Action::Auto | Action::ScaleIn | Action::Repair, Some(commit)) => {
                spared.iter().for_each(|it| self.order(&it.node, Order::Kill(it.worker)));
                self.go_on_from(commit, &copies, &halt, decision, now);
            }
            (_, newest) => {
                let sequel = self.announce(decision, now);
                self.save_before(sequel, newest, copies, &halt.faults);
            }
        }
    }

    /// The leavers that have the last copy of some state, because the fault came before their edge.
    fn call_leavers_back(&mut self) -> Vec<Holder> {
        let State::Halting(halt) = &self.state else { return Vec::new() };
        // A leaver drops its state once it learns that the vote at the edge has passed.
        let has_crossed = |newest: &Commit| {
            newest.round == Round::Edge && newest.planned == Some(self.plan.epoch)
                || newest.number > halt.oldest + 1
        };
        if self.attempt.leaving.is_empty() || halt.newest.as_ref().is_none_or(has_crossed) {
            return Vec::new();
        }
        let has_state = |holder: &Holder| halt.answers.get(&holder.worker) == Some(&true);
        let copies: Vec<_> =
            self.plan.holders().filter(|holder| has_state(holder)).cloned().collect();
        let are_needed = !self.planner.has_all_state(&self.plan, &copies);
        self.attempt.leaving.extract_if(.., |holder| are_needed && has_state(holder)).collect()
    }

    fn stage_at(&self, halt: &Halt, copies: &[Holder]) -> Stage {
        match &halt.newest {
            // Joiners could restore a replica, but it is too late for them to enter the loop.
            Some(Commit { round: Round::Close { .. }, .. })
                if self.planner.shrink(&self.plan, copies).is_none() =>
            {
                Stage::Closed
            }
            // Only the dead had passed the opening vote, so for the survivors it never happened.
            None if self.has_job
                && self.plan.begin == Begin::Afresh
                && !halt.answers.is_empty() =>
            {
                Stage::SetUp
            }
            newest => self.stage(newest.as_ref().map(|commit| commit.next_step)),
        }
    }

    pub(super) fn decide(
        &mut self,
        faults: &[Fault],
        copies: &[Holder],
        stage: Stage,
        now: Time,
    ) -> Decision {
        // Every event goes to every node, so one worker speaks for all that went with their node.
        let went_together = |a: &Fault, b: &Fault| {
            matches!(a.cause, Cause::NodeLost(_))
                && (&a.cause, &a.holder.node) == (&b.cause, &b.holder.node)
        };
        for together in faults.chunk_by(went_together) {
            self.emit(Event::Fault { fault: together[0].clone(), stage });
        }
        let plan = self.plan.clone();
        let situation = self.situation(&plan, faults, copies, stage, now);
        let mut decision = self.planner.decide(&situation);
        let blocks = self.roster.blocks.iter().filter(|block| block.node.is_some());
        let in_reach = blocks.map(|block| block.size).sum();
        if decision.action == Action::Repair
            && self.planner.would_change_the_result(&plan, in_reach).is_some()
        {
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
        now: Time,
    ) -> Situation<'a> {
        let culprit = faults.first().and_then(|fault| self.roster.node_of(fault.holder.seat));
        let can_reboot = culprit.is_some_and(|node| node.profile.can_reboot);
        let draining = faults.iter().any(|fault| fault.cause == Cause::NodeLost(Loss::Drained))
            || self.roster.nodes().any(|node| node.block.is_some() && self.is_leaving(node.id()));
        let spares = self.roster.usable().filter(|node| node.block.is_none()).count() as u32;
        let seated_nodes = self.roster.usable().count() as u32 - spares;
        let absent_nodes = self.absent_nodes() as u32;
        Situation {
            now,
            plan,
            stage,
            faults,
            copies,
            can_reboot,
            draining,
            spares,
            seated_nodes,
            absent_nodes,
        }
    }

    fn go_on_from(
        &mut self,
        commit: Commit,
        copies: &[Holder],
        halt: &Halt,
        mut decision: Decision,
        now: Time,
    ) {
        let hold = decision.action == Action::Repair;
        let (parent, plan) =
            (self.plan.clone(), self.planner.after_fault(&self.plan, copies, commit, hold));
        let with_state: BTreeSet<Seat> = parent.transfers().iter().map(|t| t.joiner).collect();
        for holder in copies.iter().filter(|holder| with_state.contains(&holder.seat)) {
            self.confirm(holder.seat, copies.len(), now);
        }
        for fault in halt.faults.iter().filter(|f| !matches!(f.cause, Cause::NodeLost(_))) {
            if self.is_entering(fault.holder.seat) && !plan.members.is_empty() {
                let about_joiner = self.planner.decide_joiner(&plan, fault, decision.clone());
                if about_joiner.action == Action::ScaleIn {
                    self.attempt.vacancies.give_up([fault.holder.seat]);
                    decision.obstacles.extend(about_joiner.obstacles);
                }
            }
        }
        if self.planner.is_too_small(&plan).is_some() {
            // Nobody can train without more seats, so each of them is worth another try.
            self.attempt.vacancies.try_all_again();
        } else if decision.action == Action::ScaleIn && decision.rule.is_some() {
            // The answer to a later fault must not fill what this rule has left empty.
            self.attempt.vacancies.give_up(halt.faults.iter().map(|fault| fault.holder.seat));
        }
        self.store(plan);
        let has_more_survivors = halt.answers.len() > self.named.len();
        for holder in parent.holders().chain(&parent.leavers).take_while(|_| has_more_survivors) {
            if !self.named.contains_key(&holder.worker) && halt.answers.contains_key(&holder.worker)
            {
                self.set_aside(holder.clone(), now);
            }
        }
        let mut vacant = self.vacant();
        vacant.retain(|seat| !self.attempt.vacancies.is_given_up(*seat));
        if decision.action != Action::ScaleIn {
            vacant.iter().for_each(|&seat| self.start_joiner_after(decision.delay, seat, now));
        }
        if vacant.is_empty() {
            decision.action = Action::ScaleIn;
        }
        if !(halt.faults.is_empty() && decision.obstacles.is_empty()) {
            let ranks = self.plan.members.len() as u32;
            self.emit(Event::Decision { decision: decision.into(), vacant, ranks });
        }
    }

    /// The seats that are wanted, that the plan does not fill, and that a node has or is expected back for.
    pub(super) fn vacant(&self) -> Vec<Seat> {
        let mut held = vec![false; self.plan.start.seats as usize];
        self.needed().for_each(|holder| {
            held.get_mut(holder.seat.0 as usize).into_iter().for_each(|is| *is = true)
        });
        let blocks = self.roster.blocks.iter().filter(|block| block.node.is_some());
        let seats = blocks.flat_map(|block| block.seats());
        let seats = seats.filter(|seat| !self.planner.parked().contains(seat));
        seats.filter(|seat| held.get(seat.0 as usize) == Some(&false)).collect()
    }
}
