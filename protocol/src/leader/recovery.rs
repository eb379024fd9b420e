//! The leader's answer to a fault: halt the survivors, learn what is committed, decide, plan.

use std::collections::BTreeMap;

use super::{Leader, Stall, State, Stopwatch, founders};
use crate::{
    Action, Begin, Cause, Commit, Decision, Epoch, Event, Fault, Holder, Order, Outcome, Phase,
    Planner, Round, Seat, Situation, Stage, Time, WorkerId,
};

#[derive(Debug)]
pub(super) struct Halt {
    pub(super) deadline: Time,
    faults: Vec<Fault>,
    answers: BTreeMap<WorkerId, Option<Commit>>,
}

impl Halt {
    pub(super) fn has_lost(&self, worker: WorkerId) -> bool {
        self.faults.iter().any(|fault| fault.holder.worker == worker)
    }
}

impl<P: Planner> Leader<P> {
    pub(super) fn on_fault(&mut self, holder: Holder, cause: Cause, now: Time) {
        let worker = holder.worker;
        self.order(&holder.node, Order::Kill(worker));
        let joining = self.is_entering(holder.seat);
        let rank = self.plan.rank_of(worker).filter(|_| !joining);
        let fault = Fault { holder, rank, pid: self.attempt.pids.remove(&worker), cause };
        if self.plan.holder(worker).is_none() {
            return self.on_joiner_lost(fault, now);
        }
        self.attempt.joiners.remove(&fault.holder.seat);
        if let State::Halting(halt) = &mut self.state {
            halt.answers.remove(&worker);
            halt.faults.push(fault);
            return;
        }
        self.order_all(&Order::Halt(self.plan.epoch));
        let watch = self.stall.take().map_or_else(|| Stopwatch::start(now), |stall| stall.watch);
        self.stall = Some(Stall { epoch: self.plan.epoch.next(), watch });
        self.mark(if self.plan.hold { Phase::Start } else { Phase::Step }, now);
        let deadline = now + self.timeouts.halt;
        self.state =
            State::Halting(Halt { deadline, faults: vec![fault], answers: BTreeMap::new() });
    }

    pub(super) fn on_halted(&mut self, worker: WorkerId, epoch: Epoch, commit: Option<Commit>) {
        if let State::Halting(halt) = &mut self.state
            && epoch == self.plan.epoch
            && self.plan.holder(worker).is_some()
        {
            halt.answers.insert(worker, commit);
        }
    }

    pub(super) fn expire_halt(&mut self, now: Time) {
        if matches!(&self.state, State::Halting(halt) if halt.deadline <= now) {
            for holder in self.silent() {
                self.on_fault(holder, Cause::Unresponsive, now);
            }
        }
    }

    /// The survivors that have yet to answer the halt.
    fn silent(&self) -> Vec<Holder> {
        let State::Halting(halt) = &self.state else { return Vec::new() };
        let unanswered = self.plan.holders().filter(|h| !halt.answers.contains_key(&h.worker));
        unanswered.filter(|h| self.live(h.worker).is_some()).cloned().collect()
    }

    pub(super) fn conclude_halt(&mut self, now: Time) {
        if !matches!(self.state, State::Halting(_)) || !self.silent().is_empty() {
            return;
        }
        let State::Halting(halt) = std::mem::replace(&mut self.state, State::Running) else {
            return;
        };
        self.mark(Phase::Halt, now);
        let newest = halt.answers.values().flatten().max_by_key(|commit| commit.number).cloned();
        let has_state = |h: &&Holder| matches!(halt.answers.get(&h.worker), Some(Some(_)));
        let founding = !self.plan.is_at_edge() && newest.is_some();
        // Once one founder has passed the opening vote, all have cast it, and so have the state.
        let answered = |h: &&Holder| halt.answers.contains_key(&h.worker);
        let copies: Vec<Holder> = self
            .plan
            .holders()
            .filter(|h| has_state(h) || founding && answered(h))
            .cloned()
            .collect();

        let stage = match &newest {
            // Joiners could restore a replica, but it is too late for them to enter the loop.
            Some(commit @ Commit { round: Round::Close { .. }, .. })
                if self
                    .planner
                    .after_fault(&self.plan, &copies, commit.clone(), false)
                    .members
                    .is_empty() =>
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
            _ => self.stage(newest.as_ref().map(|commit| commit.next_step)),
        };
        self.attempt.opened |= newest.is_some();
        let situation =
            Situation { now, plan: &self.plan, stage, faults: &halt.faults, copies: &copies };
        let mut decision = self.planner.decide(&situation);
        for fault in &halt.faults {
            self.emit(Event::Fault { fault: fault.clone(), stage });
        }

        let (Action::Auto | Action::ScaleIn | Action::Repair, Some(commit)) =
            (decision.action, newest)
        else {
            return self.restart_or_stop(decision);
        };
        let hold = decision.action == Action::Repair;
        let plan = self.planner.after_fault(&self.plan, &copies, commit, hold);
        for holder in &copies {
            self.confirm(holder.seat, copies.len(), now);
        }
        let set_aside =
            self.plan.holders().filter(answered).filter(|h| plan.holder(h.worker).is_none());
        for holder in set_aside.cloned().collect::<Vec<_>>() {
            self.set_aside(holder, now);
        }
        for fault in &halt.faults {
            if self.is_entering(fault.holder.seat) && !plan.members.is_empty() {
                let about_joiner = self.planner.decide_joiner(&plan, fault);
                if about_joiner.action == Action::ScaleIn {
                    self.attempt.given_up.insert(fault.holder.seat);
                    decision.obstacles.extend(about_joiner.obstacles);
                }
            }
        }
        if plan.members.is_empty() {
            // Nobody can train without more seats, so each of them is worth another try.
            self.attempt.given_up.clear();
        }
        self.store(plan);
        let mut vacant = self.vacant();
        vacant.retain(|seat| !self.attempt.given_up.contains(seat));
        if decision.action != Action::ScaleIn {
            vacant.iter().for_each(|&seat| self.start_joiner(seat, now));
        }
        if vacant.is_empty() {
            decision.action = Action::ScaleIn;
        }
        let ranks = self.plan.members.len() as u32;
        self.emit(Event::Decision { decision, vacant, ranks });
    }

    /// The seats that the plan does not fill.
    pub(super) fn vacant(&self) -> Vec<Seat> {
        let seats = self.planner.seats().into_iter().map(|(seat, _)| seat);
        seats.filter(|&seat| self.plan.holders().all(|h| h.seat != seat)).collect()
    }

    pub(super) fn restart_or_stop(&mut self, decision: Decision) {
        let restart = decision.action == Action::Restart;
        let restarts = self.plan.start.restarts + u32::from(decision.spends_restart);
        let ranks = if restart { self.plan.start.seats } else { 0 };
        self.emit(Event::Decision { decision, vacant: Vec::new(), ranks });
        if restart {
            let members = founders(&self.planner, &mut self.next_worker);
            self.store(self.planner.afresh(Some(&self.plan), members, restarts));
        } else {
            self.end(Outcome::Failed);
        }
    }
}
