//! One node's side of the protocol: it carries out plans and orders, and passes news on.
//!
//! The agent decides nothing. It keeps only what belongs to its own node: which workers run,
//! their records of set-up, and their sections.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::{
    Begin, Cause, Epoch, Exit, Holder, NodeId, Notice, Order, Outcome, Plan, Seat, Section, Signal,
    Start, Time, ToAgent, ToWorker, Welcome, WorkerId,
};

/// How long a killed worker may take to end before the agent goes on without it.
const CORPSE_WAIT: Duration = Duration::from_secs(2);
/// How deep sections may nest.
pub const MAX_SECTION_DEPTH: usize = 64;

const SIGKILL: Signal = Signal(9);
const SIGTERM: Signal = Signal(15);

/// All that the runner needs to know to start a worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub holder: Holder,
    pub start: Start,
    /// The epoch in which the job's workers last started together.
    pub attempt: Epoch,
    pub joiner: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The store holds a new plan. Plans come in order, and none is left out.
    Plan(Plan),
    Order(Order),
    Connected(WorkerId),
    /// From the worker itself, or a notice from the runner about it.
    Message(WorkerId, ToAgent),
    Exited(WorkerId, Exit),
    /// The time that `deadline` gave has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Launch(Launch),
    /// Signal a worker's process group.
    Signal(WorkerId, Signal),
    ToWorker(WorkerId, ToWorker),
    ToLeader(WorkerId, Notice),
    /// Answer a worker's request for shared memory.
    GiveMemory {
        worker: WorkerId,
        epoch: Epoch,
        name: String,
        members: u32,
    },
    /// Nobody will ask again for the memory of any epoch so far.
    DropMemory,
    /// The job is over, and its workers on this node have ended or are beyond reach.
    Exit(Outcome),
}

#[derive(Debug)]
struct Local {
    seat: Seat,
    connected: bool,
    joiner: bool,
    /// For a joiner in set-up, how many barriers it has reached.
    barriers: Option<u32>,
    at_barrier: bool,
    sections: Vec<(String, Option<Time>)>,
}

/// Workers that were told to end, and what follows once they have.
#[derive(Debug)]
struct Clearing {
    deadline: Time,
    killed: bool,
    then: Option<Outcome>,
}

#[derive(Debug)]
pub struct Agent {
    node: NodeId,
    grace: Duration,
    plan: Option<Plan>,
    attempt: Epoch,
    halted: Option<Epoch>,
    workers: BTreeMap<WorkerId, Local>,
    ending: Vec<WorkerId>,
    clearing: Option<Clearing>,
    records: BTreeMap<Seat, Vec<u8>>,
    departed: Vec<Seat>,
    /// Orders that overtook the plan they speak of, and those behind them.
    orders: VecDeque<Order>,
    outputs: VecDeque<Output>,
}

impl Agent {
    /// `grace` is how long workers have between the signal to end and SIGKILL.
    pub fn new(node: NodeId, grace: Duration) -> Self {
        Self {
            node,
            grace,
            plan: None,
            attempt: Epoch(0),
            halted: None,
            workers: BTreeMap::new(),
            ending: Vec::new(),
            clearing: None,
            records: BTreeMap::new(),
            departed: Vec::new(),
            orders: VecDeque::new(),
            outputs: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        match input {
            Input::Plan(plan) => self.on_plan(plan, now),
            Input::Order(order) => self.orders.push_back(order),
            Input::Connected(worker) => self.on_connected(worker),
            Input::Message(worker, message) => self.on_message(worker, message, now),
            Input::Exited(worker, exit) => {
                self.ending.retain(|&ending| ending != worker);
                if self.workers.remove(&worker).is_some() {
                    self.outputs.push_back(Output::ToLeader(worker, Notice::Exited(exit)));
                }
            }
            Input::Tick => self.check_sections(now),
        }
        self.clear(now);
        self.carry_out_orders(now);
        self.open_barriers();
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        let sections = self.workers.values().flat_map(|w| &w.sections).filter_map(|s| s.1);
        sections.chain(self.clearing.as_ref().map(|clearing| clearing.deadline)).min()
    }

    fn on_plan(&mut self, plan: Plan, now: Time) {
        if self.clearing.as_ref().is_some_and(|clearing| clearing.then.is_some()) {
            return;
        }
        if plan.begin == Begin::Afresh {
            self.attempt = plan.epoch;
            self.records.clear();
            self.departed.clear();
            self.end_all(SIGTERM, None, now);
        } else {
            self.tell_all(&ToWorker::Plan(plan.clone()));
        }
        self.plan = Some(plan);
    }

    fn carry_out_orders(&mut self, now: Time) {
        let epoch = self.plan.as_ref().map(|plan| plan.epoch);
        while let Some(order) = self.orders.pop_front_if(|order| match order {
            Order::Halt(needed) | Order::Release(needed) => Some(*needed) <= epoch,
            _ => true,
        }) {
            match order {
                Order::Halt(epoch) => self.halt(epoch),
                Order::Join(holder) => self.launch(holder, true),
                Order::Kill(worker) => {
                    if self.workers.remove(&worker).is_some() {
                        self.ending.push(worker);
                        self.outputs.push_back(Output::Signal(worker, SIGKILL));
                    }
                }
                Order::Departed(seat) => {
                    self.departed.push(seat);
                    self.tell_all(&ToWorker::Departed(seat));
                }
                Order::Release(_) => self.tell_all(&ToWorker::Release),
                Order::End(outcome) => {
                    let signal =
                        if let Outcome::Stopped(signal) = outcome { signal } else { SIGTERM };
                    self.end_all(signal, Some(outcome), now);
                    self.clear(now);
                }
            }
        }
    }

    fn halt(&mut self, epoch: Epoch) {
        self.halted = Some(epoch);
        self.outputs.push_back(Output::DropMemory);
        let holders = self.plan.iter().flat_map(Plan::holders).filter(|h| h.node == self.node);
        for &Holder { worker, .. } in holders {
            self.outputs.push_back(if self.workers.get(&worker).is_some_and(|w| w.connected) {
                Output::ToWorker(worker, ToWorker::Halt(epoch))
            } else {
                Output::ToLeader(worker, Notice::Halted { epoch, commit: None })
            });
        }
    }

    fn launch(&mut self, holder: Holder, joiner: bool) {
        let Some(plan) = &self.plan else { return };
        let local = Local {
            seat: holder.seat,
            connected: false,
            joiner,
            barriers: joiner.then_some(0),
            at_barrier: false,
            sections: Vec::new(),
        };
        self.workers.insert(holder.worker, local);
        let launch = Launch { holder, start: plan.start, attempt: self.attempt, joiner };
        self.outputs.push_back(Output::Launch(launch));
    }

    fn end_all(&mut self, signal: Signal, then: Option<Outcome>, now: Time) {
        for (worker, local) in std::mem::take(&mut self.workers) {
            self.outputs.push_back(Output::Signal(worker, signal));
            // A worker that handles the signal must first get out of its collective.
            if let Some(plan) = self.plan.as_ref().filter(|_| local.connected) {
                self.outputs.push_back(Output::ToWorker(worker, ToWorker::Halt(plan.epoch)));
            }
            self.ending.push(worker);
        }
        self.outputs.push_back(Output::DropMemory);
        self.clearing = Some(Clearing { deadline: now + self.grace, killed: false, then });
    }

    /// New workers start only once the old ones are gone, for they need the same ports and devices.
    fn clear(&mut self, now: Time) {
        let Some(clearing) = &mut self.clearing else { return };
        if !self.ending.is_empty() {
            if now < clearing.deadline {
                return;
            }
            if !clearing.killed {
                self.outputs.extend(self.ending.iter().map(|&w| Output::Signal(w, SIGKILL)));
                (clearing.deadline, clearing.killed) = (now + CORPSE_WAIT, true);
                return;
            }
            self.ending.clear();
        }
        if let Some(outcome) = self.clearing.take().and_then(|clearing| clearing.then) {
            self.outputs.push_back(Output::Exit(outcome));
            return;
        }
        let members = self.plan.iter().flat_map(|plan| &plan.members);
        let mine: Vec<Holder> = members.filter(|h| h.node == self.node).cloned().collect();
        for holder in mine {
            self.launch(holder, false);
        }
    }

    fn on_connected(&mut self, worker: WorkerId) {
        let (Some(local), Some(plan)) = (self.workers.get_mut(&worker), &self.plan) else { return };
        local.connected = true;
        let mut tell = |message| self.outputs.push_back(Output::ToWorker(worker, message));
        if local.joiner {
            let record = self.records.get(&local.seat).cloned();
            tell(ToWorker::Welcome(Welcome::Joiner {
                seat: local.seat,
                start: plan.start,
                record,
            }));
            return;
        }
        tell(ToWorker::Welcome(Welcome::Founder(plan.clone())));
        self.departed.iter().for_each(|&seat| tell(ToWorker::Departed(seat)));
        if self.halted == Some(plan.epoch) {
            tell(ToWorker::Halt(plan.epoch));
        }
    }

    fn on_message(&mut self, worker: WorkerId, message: ToAgent, now: Time) {
        let reply = |message| Output::ToWorker(worker, message);
        let local = self.workers.get_mut(&worker);
        match (message, local) {
            (ToAgent::Flush, _) | (ToAgent::Barrier, None) => {
                self.outputs.push_back(reply(ToWorker::Done));
            }
            (ToAgent::Memory { epoch, name, members }, local) => {
                self.outputs.push_back(if local.is_none() || Some(epoch) <= self.halted {
                    reply(ToWorker::Memory(Err(format!("epoch {epoch} is over"))))
                } else {
                    Output::GiveMemory { worker, epoch, name, members }
                });
            }
            (_, None) => {}
            (ToAgent::Notice(notice), Some(local)) => {
                if notice == Notice::Ready {
                    local.barriers = None;
                }
                self.outputs.push_back(Output::ToLeader(worker, notice));
            }
            (ToAgent::Record(record), Some(local)) => {
                self.records.insert(local.seat, record);
            }
            (ToAgent::Barrier, Some(local)) => {
                local.barriers = local.barriers.map(|reached| reached.saturating_add(1));
                local.at_barrier = true;
            }
            (ToAgent::EnterSection(Section { name, timeout }), Some(local)) => {
                if local.sections.len() < MAX_SECTION_DEPTH {
                    local.sections.push((name, timeout.and_then(|t| now.checked_add(t))));
                }
            }
            (ToAgent::LeaveSection, Some(local)) => {
                local.sections.pop();
            }
        }
    }

    fn open_barriers(&mut self) {
        let slowest = self.workers.values().filter_map(|local| local.barriers).min();
        for (&worker, local) in &mut self.workers {
            if local.at_barrier && local.barriers <= slowest {
                local.at_barrier = false;
                self.outputs.push_back(Output::ToWorker(worker, ToWorker::Done));
            }
        }
    }

    fn check_sections(&mut self, now: Time) {
        for (&worker, local) in &mut self.workers {
            for (name, deadline) in &mut local.sections {
                if deadline.take_if(|deadline| *deadline <= now).is_some() {
                    let cause = Cause::SectionTimeout { section: name.clone() };
                    self.outputs.push_back(Output::ToLeader(worker, Notice::Failed(cause)));
                }
            }
        }
    }

    fn tell_all(&mut self, message: &ToWorker) {
        let connected = self.workers.iter().filter(|(_, local)| local.connected);
        self.outputs
            .extend(connected.map(|(&worker, _)| Output::ToWorker(worker, message.clone())));
    }
}
