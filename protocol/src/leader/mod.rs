//! The leader: it turns news of workers into plans and orders.
//!
//! This file routes news and follows a healthy job. `recovery` answers faults, `growth` brings
//! joiners in, and `takeover` goes on from an earlier leader.

mod growth;
mod recovery;
mod stopwatch;
mod takeover;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::growth::Joiner;
use self::recovery::Halt;
use self::stopwatch::Stopwatch;
use crate::{
    Begin, Cause, Epoch, Event, Exit, Holder, NodeId, Notice, Order, Outcome, Phase, Plan, Planner,
    Seat, Stage, Time, WorkerId,
};

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// How long a worker may take to answer a halt. The answer does not wait for its script.
    pub halt: Duration,
    /// How long a joiner may take to reach the loop.
    pub join: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Notice(WorkerId, Notice),
    /// The plan that `Output::Store` gave is in the store.
    Stored,
    /// A runner has ended the job, as it does when it is signalled.
    End(Outcome),
    /// The time that `deadline` gave has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Write this plan, by compare-and-swap on the one before it.
    Store(Plan),
    Order(NodeId, Order),
    Event(Event),
}

/// What the leader knows of the workers since they last started together.
#[derive(Debug, Default)]
struct Attempt {
    pids: BTreeMap<WorkerId, u32>,
    joiners: BTreeMap<Seat, Joiner>,
    /// Seats that get no more joiners.
    given_up: BTreeSet<Seat>,
    /// Some founder has reached the loop.
    opening: bool,
    /// The opening vote has passed.
    opened: bool,
    /// The newest plan is a planned change that the members have yet to enter.
    entering: bool,
    closed: BTreeSet<WorkerId>,
    released: bool,
    /// Workers that the plan names, and that have ended without a fault.
    finished: BTreeSet<WorkerId>,
}

#[derive(Debug)]
enum State {
    Running,
    Halting(Halt),
    /// News waits until the plan is stored, so that each piece is judged against one plan.
    Storing(VecDeque<Input>),
    Ended,
}

/// The time since a fault, until a step commits in `epoch` or later.
#[derive(Debug)]
struct Stall {
    epoch: Epoch,
    watch: Stopwatch,
}

pub struct Leader<P> {
    planner: P,
    timeouts: Timeouts,
    plan: Plan,
    state: State,
    attempt: Attempt,
    has_job: bool,
    stall: Option<Stall>,
    next_worker: u64,
    outputs: VecDeque<Output>,
}

impl<P: Planner> Leader<P> {
    pub fn new(planner: P, timeouts: Timeouts) -> Self {
        let mut next_worker = 0;
        let plan = planner.afresh(None, founders(&planner, &mut next_worker), 0);
        let mut leader = Self::with_plan(planner, timeouts, plan.clone(), next_worker);
        leader.store(plan);
        leader
    }

    fn with_plan(planner: P, timeouts: Timeouts, plan: Plan, next_worker: u64) -> Self {
        Self {
            planner,
            timeouts,
            outputs: VecDeque::new(),
            plan,
            state: State::Storing(VecDeque::new()),
            attempt: Attempt::default(),
            has_job: false,
            stall: None,
            next_worker,
        }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        match (&mut self.state, input) {
            (State::Ended, _) => {}
            (_, Input::End(outcome)) => self.end(outcome),
            (State::Storing(backlog), Input::Stored) => {
                let backlog = std::mem::take(backlog);
                self.state = State::Running;
                self.mark(if self.plan.is_at_edge() { Phase::Start } else { Phase::Plan }, now);
                self.emit(Event::Plan(self.plan.clone()));
                backlog.into_iter().for_each(|input| self.handle(input, now));
            }
            (State::Storing(backlog), input) => backlog.push_back(input),
            (_, Input::Notice(worker, notice)) => self.on_notice(worker, notice, now),
            (_, Input::Tick) => {
                self.expire_halt(now);
                self.expire_joiners(now);
            }
            (_, Input::Stored) => {}
        }
        self.conclude_halt(now);
        self.release();
        self.grow();
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        let joiners = self.attempt.joiners.values().filter_map(|joiner| joiner.deadline);
        match &self.state {
            State::Running => joiners.min(),
            State::Halting(halt) => Some(halt.deadline),
            State::Storing(_) | State::Ended => None,
        }
    }

    fn on_notice(&mut self, worker: WorkerId, notice: Notice, now: Time) {
        let Some(holder) = self.live(worker).cloned() else { return };
        let in_plan = self.plan.holder(worker).is_some();
        match notice {
            Notice::Started { pid, warm } => {
                self.attempt.pids.insert(worker, pid);
                self.emit(Event::WorkerStarted { holder, pid, warm, joiner: !in_plan });
            }
            Notice::HasJob => self.has_job = true,
            Notice::Ready if in_plan => self.attempt.opening = true,
            Notice::Ready => self.on_joiner_ready(holder.seat, now),
            Notice::Halted { epoch, commit } => self.on_halted(worker, epoch, commit),
            Notice::Switched(epoch) if epoch != self.plan.epoch => {}
            Notice::Switched(_) if self.plan.is_at_edge() => self.on_edge_reached(now),
            Notice::Switched(_) => self.mark(Phase::Switch, now),
            Notice::Entered(epoch) if epoch != self.plan.epoch => self.attempt.opened = true,
            Notice::Entered(_) if self.plan.is_at_edge() => self.on_entered(now),
            Notice::Entered(_) => {
                if !std::mem::replace(&mut self.attempt.opened, true) {
                    self.mark(Phase::Start, now);
                }
            }
            Notice::Stepped { epoch, step } => {
                if let Some(mut stall) = self.stall.take_if(|stall| stall.epoch <= epoch) {
                    stall.watch.mark(Phase::Step, now);
                    self.emit(Event::Recovered { epoch, step, phases: stall.watch.phases });
                }
            }
            Notice::Closed => {
                self.attempt.closed.insert(worker);
            }
            Notice::Failed(Cause::BadInput { message })
                if in_plan && !self.is_entering(holder.seat) =>
            {
                self.end(Outcome::BadInput(message));
            }
            Notice::Failed(cause) | Notice::Exited(Exit::Failure(cause)) => {
                self.on_fault(holder, cause, now)
            }
            Notice::Exited(Exit::Success) if self.attempt.opening && !self.attempt.released => {
                self.on_fault(holder, Cause::LeftEarly, now);
            }
            Notice::Exited(Exit::Success) => self.on_finished(&holder),
        }
    }

    /// The seat of a worker whose news still counts.
    fn live(&self, worker: WorkerId) -> Option<&Holder> {
        let lost = matches!(&self.state, State::Halting(halt) if halt.has_lost(worker));
        if lost || self.attempt.finished.contains(&worker) {
            return None;
        }
        let mut joiners = self.attempt.joiners.values().map(|joiner| &joiner.holder);
        self.plan.holder(worker).or_else(|| joiners.find(|holder| holder.worker == worker))
    }

    /// Whether the newest plan gives this seat to a joiner that has yet to confirm.
    fn is_entering(&self, seat: Seat) -> bool {
        self.attempt.entering && self.plan.is_joining(seat)
    }

    fn on_finished(&mut self, holder: &Holder) {
        self.attempt.finished.insert(holder.worker);
        let all = self.plan.holders().all(|h| self.attempt.finished.contains(&h.worker));
        if all && matches!(self.state, State::Running) {
            self.end(Outcome::Succeeded);
        } else {
            self.order_all(&Order::Departed(holder.seat));
        }
    }

    /// Lets the scripts past their loop once all have closed it. Until then a death is an ordinary
    /// fault, since nobody has yet acted as the last rank 0.
    fn release(&mut self) {
        let Attempt { closed, released, .. } = &self.attempt;
        let all_closed = !self.plan.members.is_empty()
            && self
                .plan
                .members
                .iter()
                .all(|h| self.is_entering(h.seat) || closed.contains(&h.worker));
        if *released || !all_closed || !matches!(self.state, State::Running) {
            return;
        }
        for joiner in std::mem::take(&mut self.attempt.joiners).into_values() {
            self.attempt.finished.insert(joiner.holder.worker);
            self.order(&joiner.holder.node, Order::Kill(joiner.holder.worker));
        }
        self.attempt.released = true;
        self.stall = None;
        self.emit(Event::LoopClosed);
        self.order_all(&Order::Release(self.plan.epoch));
    }

    fn stage(&self, step: Option<u64>) -> Stage {
        if self.attempt.released {
            Stage::Closed
        } else if self.attempt.opened || step.is_some() {
            Stage::Training { step }
        } else if self.has_job {
            Stage::SetUp
        } else {
            Stage::NoJob
        }
    }

    fn store(&mut self, plan: Plan) {
        if plan.begin == Begin::Afresh {
            self.attempt = Attempt::default();
        }
        self.attempt.entering = plan.is_at_edge();
        self.outputs.push_back(Output::Store(plan.clone()));
        self.plan = plan;
        self.state = State::Storing(VecDeque::new());
    }

    fn end(&mut self, outcome: Outcome) {
        self.state = State::Ended;
        self.order_all(&Order::End(outcome.clone()));
        self.emit(Event::Ended(outcome));
    }

    fn mark(&mut self, phase: Phase, now: Time) {
        if let Some(stall) = &mut self.stall {
            stall.watch.mark(phase, now);
        }
    }

    fn order(&mut self, node: &NodeId, order: Order) {
        self.outputs.push_back(Output::Order(node.clone(), order));
    }

    fn order_all(&mut self, order: &Order) {
        let nodes: BTreeSet<NodeId> = self.planner.seats().into_iter().map(|s| s.1).collect();
        nodes.iter().for_each(|node| self.order(node, order.clone()));
    }

    fn emit(&mut self, event: Event) {
        self.outputs.push_back(Output::Event(event));
    }
}

fn new_holder((seat, node): (Seat, NodeId), next_worker: &mut u64) -> Holder {
    *next_worker += 1;
    Holder { seat, node, worker: WorkerId(*next_worker) }
}

fn founders(planner: &impl Planner, next_worker: &mut u64) -> Vec<Holder> {
    planner.seats().into_iter().map(|seat| new_holder(seat, next_worker)).collect()
}
