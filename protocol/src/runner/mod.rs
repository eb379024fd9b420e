//! One node's side of the protocol: it carries out plans and orders, and passes news on.
//!
//! The runner decides nothing. It keeps what belongs to its own workers, so that they need no
//! agent between faults, and so that an agent that starts again can learn it all from here.

mod local;
mod saving;
mod shims;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::local::Local;
pub use self::local::MAX_SECTION_DEPTH;
use self::saving::LastSave;
use crate::{
    Begin, Cause, Constraints, Epoch, Exit, HangVerdict, Holder, MAX_SEATS, NodeId, NodeSnapshot,
    Notice, Order, Outcome, Place, Plan, Progress, Remark, Seat, Signal, Start, StoreAddress, Time,
    ToRunner, ToWorker, Tunnel, WorkerId,
};

/// How long a killed worker may take to end before the runner goes on without it.
const CORPSE_WAIT: Duration = Duration::from_secs(2);

/// All that is needed to start a worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub holder: Holder,
    pub start: Start,
    pub place: Place,
    pub joiner: bool,
}

impl Launch {
    pub fn local_rank(&self) -> u32 {
        self.holder.seat.0.saturating_sub(self.place.first_seat.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The store holds a new plan. While one names a worker here, the next is not left out.
    Plan(Arc<Plan>),
    Order(Order),
    Connected(WorkerId),
    /// From the worker itself, or a notice about its process.
    Message(WorkerId, ToRunner),
    Exited(WorkerId, Exit),
    /// The worker waits for others, so a section that runs out now is not its fault.
    Waiting(WorkerId),
    /// The runner has got a signal to stop, and has asked the leader to go on without it.
    Stopping,
    /// A worker is ending, and had committed the steps before this one.
    LastCommit(WorkerId, u64),
    /// The leader's word, which counts for more than that of a worker that has ended.
    Progress(Progress),
    /// The time that `deadline` gave has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Launch(Launch),
    /// Signal a worker's process group.
    Signal(WorkerId, Signal),
    /// Workers have outlived their time to end, and are killed next.
    Overdue,
    ToWorker(WorkerId, ToWorker),
    ToLeader(WorkerId, Notice),
    /// Answer a worker's request for shared memory.
    GiveMemory {
        worker: WorkerId,
        epoch: Epoch,
        name: String,
        members: u32,
    },
    /// Answer a worker's request for a socket to another worker of this node.
    GivePipe {
        worker: WorkerId,
        epoch: Epoch,
        name: String,
    },
    /// Answer a worker's request for a slot of a seat's snapshots.
    GiveSlot(WorkerId, Seat, u32),
    /// Answer a worker's request for a socket to another node.
    GiveTunnel(WorkerId, Tunnel),
    /// The workers of the attempt may start, and meet there.
    Meet(StoreAddress),
    Remark(Remark),
    /// Send `News::Saved`.
    Saved,
    /// Carry out `Order::Examine`.
    Examine(HangVerdict),
    /// Nobody will ask again for the memory of any epoch so far.
    DropMemory,
    /// No snapshot so far is of any more use.
    DropSnapshots,
    /// The job is over, and its workers on this node have ended or are beyond reach.
    Exit(Outcome),
}

/// Workers were told to end, and what follows waits for them.
#[derive(Debug)]
struct Clearing {
    deadline: Time,
    killed: bool,
}

#[derive(Debug)]
pub struct Runner {
    node: NodeId,
    grace: Duration,
    plan: Option<Arc<Plan>>,
    halted: Option<Epoch>,
    has_job: bool,
    constraints: Option<Constraints>,
    released: bool,
    outcome: Option<Outcome>,
    newest_worker: WorkerId,
    workers: BTreeMap<WorkerId, Local>,
    /// How the plan's holders have ended, in the order in which they did.
    ends: Vec<(WorkerId, Notice)>,
    /// Of the workers in `ends`.
    last_words: BTreeMap<WorkerId, Notice>,
    /// It outlasts the worker, which may have saved a part that the others' would complete.
    exiting: BTreeMap<WorkerId, Notice>,
    clearing: Option<Clearing>,
    last_save: LastSave,
    progress: Option<Progress>,
    records: BTreeMap<Seat, Vec<u8>>,
    departed: Vec<Seat>,
    left_empty: Vec<Seat>,
    /// Orders that overtook the plan they speak of, and those behind them.
    orders: VecDeque<Order>,
    outputs: VecDeque<Output>,
}

impl Runner {
    /// `grace` is how long workers have between the signal to end and SIGKILL.
    pub fn new(node: NodeId, grace: Duration) -> Self {
        Self {
            node,
            grace,
            plan: None,
            halted: None,
            has_job: false,
            constraints: None,
            released: false,
            outcome: None,
            newest_worker: WorkerId(0),
            workers: BTreeMap::new(),
            ends: Vec::new(),
            last_words: BTreeMap::new(),
            exiting: BTreeMap::new(),
            clearing: None,
            last_save: LastSave::Unspoken,
            progress: None,
            records: BTreeMap::new(),
            departed: Vec::new(),
            left_empty: Vec::new(),
            orders: VecDeque::new(),
            outputs: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        match input {
            Input::Plan(plan) => self.on_plan(plan, now),
            Input::Order(Order::End(outcome)) => self.end(outcome, now),
            Input::Order(order) => self.orders.push_back(order),
            Input::Connected(worker) => self.on_connected(worker),
            Input::Message(worker, message) => self.on_message(worker, message, now),
            Input::Exited(worker, exit) => self.on_exited(worker, exit),
            Input::Stopping => self.tell_all(&ToWorker::Stopping),
            Input::LastCommit(worker, committed) => self.on_last_commit(worker, committed),
            Input::Progress(told) => self.on_progress(told.clone()).committed = told.committed,
            Input::Waiting(worker) => {
                self.workers.get_mut(&worker).into_iter().for_each(|local| local.excuse(now))
            }
            Input::Tick => self.check_sections(now),
        }
        self.clear(now);
        self.carry_out_orders(now);
        self.follow_saves(now);
        self.open_barriers();
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        let sections = self.workers.values().filter_map(Local::deadline);
        let clearing = self.clearing.as_ref().map(|clearing| clearing.deadline);
        sections.chain(self.save_deadline().or(clearing)).min()
    }

    /// Takes the name that the agent has chosen, before the first plan.
    pub fn rename(&mut self, node: NodeId) {
        self.node = node;
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_deref()
    }

    /// How the job ends, once that is settled.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// Whether every holder has exited with success, which needs no leader to judge.
    pub fn has_finished(&self) -> bool {
        let finished = |h: &Holder| self.ends.contains(&(h.worker, Notice::Exited(Exit::Success)));
        let trains = |plan: &&Plan| !plan.members.is_empty();
        self.plan().filter(trains).is_some_and(|plan| plan.holders().all(finished))
    }

    /// What a new leader must know to go on. The old one's waiting orders are void from here.
    pub fn hand_over(&mut self) -> Option<NodeSnapshot> {
        self.orders.clear();
        let plan = self.plan.as_ref()?;
        let live = || self.workers.iter().filter(|(_, local)| !local.ending);
        let told = live().flat_map(|(&worker, local)| {
            let needs = local.needs_record.then_some(Notice::NeedsRecord);
            local.told.iter().cloned().chain(needs).map(move |notice| (worker, notice))
        });
        // Founders that wait for the last attempt's workers to end count as live.
        let waiting =
            plan.members.iter().filter(|h| self.clearing.is_some() && h.node == self.node);
        Some(NodeSnapshot {
            start: plan.start,
            epoch: plan.epoch,
            halted: self.halted == Some(plan.epoch),
            departed: self.departed.clone(),
            constraints: self.constraints.clone().map(Box::new),
            left_empty: self.left_empty.clone(),
            has_job: self.has_job,
            released: self.released,
            newest_worker: self.newest_worker,
            live: live().map(|(_, local)| &local.holder).chain(waiting).cloned().collect(),
            notices: told
                .chain(self.exiting.clone())
                .chain(self.last_words.clone())
                .chain(self.ends.iter().cloned())
                .collect(),
        })
    }

    fn on_plan(&mut self, plan: Arc<Plan>, now: Time) {
        if self.outcome.is_some() {
            return;
        }
        self.newest_worker = plan.holders().map(|h| h.worker).fold(self.newest_worker, Ord::max);
        let before = self.plan.as_ref();
        if before.is_some_and(|before| before.start.run != plan.start.run) {
            (self.halted, self.ends, self.progress) = (None, Vec::new(), None);
        }
        if before.is_none_or(|before| !before.start.is_same_attempt(plan.start)) {
            self.tell_of_lost_steps();
            self.end_all(Signal::TERM, now);
            self.dismiss_all();
            (self.released, self.last_save, self.constraints) = (false, LastSave::Unspoken, None);
            self.outputs.push_back(Output::DropSnapshots);
            self.records.clear();
            self.departed.clear();
            self.left_empty.clear();
        } else {
            self.tell_all(&ToWorker::Plan(Arc::clone(&plan)));
            let first = |plan: &Plan| plan.seats_on(&self.node).map(|block| block.first);
            if self.plan().and_then(first).is_some_and(|it| Some(it) != first(&plan)) {
                self.outputs.push_back(Output::DropSnapshots);
            }
        }
        let named = || plan.holders().chain(&plan.leavers);
        self.ends.retain(|(worker, _)| named().any(|holder| holder.worker == *worker));
        self.last_words.retain(|worker, _| self.ends.iter().any(|(ended, _)| ended == worker));
        self.exiting.retain(|worker, _| named().any(|holder| holder.worker == *worker));
        if plan.is_at_edge() {
            // A joiner may have died while the plan that names it was on its way.
            for holder in &plan.members {
                if holder.node == self.node && !self.workers.contains_key(&holder.worker) {
                    self.note_end(holder.worker, Notice::Failed(Cause::Unresponsive));
                }
            }
        }
        self.plan = Some(plan);
    }

    fn end(&mut self, outcome: Outcome, now: Time) {
        if self.outcome.is_some() {
            return;
        }
        if let Outcome::Stopped(signal) = outcome {
            // The workers may handle the signal, and need their collectives to save.
            self.end_all(signal, now);
        } else {
            self.end_all(Signal::TERM, now);
            self.dismiss_all();
        }
        self.outcome = Some(outcome);
    }

    fn carry_out_orders(&mut self, now: Time) {
        let epoch = self.plan.as_ref().map(|plan| plan.epoch).filter(|_| self.outcome.is_none());
        while let Some(order) = self.orders.pop_front_if(|order| match order {
            Order::Halt(needed) | Order::Release(needed) => Some(*needed) <= epoch,
            Order::Join(..) => epoch.is_some() && self.clearing.is_none(),
            _ => epoch.is_some(),
        }) {
            match order {
                Order::Halt(epoch) => self.halt(epoch),
                Order::Join(holder, place) => self.launch(holder, place, true),
                Order::SetAside(worker) => {
                    self.set_aside(worker);
                    self.tell_if_spent(worker);
                }
                Order::Lend { seat, to } => {
                    self.tell_leader(to, Notice::Lent(self.records.get(&seat).cloned()));
                }
                Order::Record(worker, record) => self.on_record(worker, record),
                Order::Meet(store_address) => self.outputs.push_back(Output::Meet(store_address)),
                Order::Kill(worker) => {
                    if let Some(local) = self.workers.get_mut(&worker).filter(|l| !l.ending) {
                        local.ending = true;
                        self.note_end(worker, Notice::Failed(Cause::Unresponsive));
                        self.outputs.push_back(Output::Signal(worker, Signal::KILL));
                    }
                }
                Order::Departed(runs) => {
                    let seats = runs.iter().flat_map(|run| run.start().0..=run.end().0);
                    let seats = Vec::from_iter(seats.take(MAX_SEATS as usize).map(Seat));
                    self.departed.extend(&seats);
                    self.tell_all(&ToWorker::Departed(seats));
                }
                Order::Release(_) => {
                    self.released = true;
                    self.tell_all(&ToWorker::Release);
                }
                Order::Save(commit) => {
                    self.last_save = LastSave::Ordered;
                    self.save(&ToWorker::Save(commit), now);
                }
                Order::SaveSnapshot(id) => {
                    self.last_save = LastSave::Ordered;
                    self.save(&ToWorker::SaveSnapshot(id), now);
                }
                Order::Discard => self.last_save = LastSave::InVain,
                Order::Exit { worker, saves } => {
                    self.outputs.push_back(Output::ToWorker(worker, ToWorker::Exit { saves }));
                }
                Order::Examine(hang_verdict) => {
                    self.outputs.push_back(Output::Examine(*hang_verdict))
                }
                Order::Checkpoint(worker) => {
                    let asked = self.workers.get(&worker).filter(|local| local.can_save());
                    self.outputs
                        .extend(asked.map(|_| Output::ToWorker(worker, ToWorker::Checkpoint)));
                }
                Order::GoOn(epoch) => self.tell_all(&ToWorker::GoOn(epoch)),
                Order::LeaveEmpty(seats) => self.left_empty = seats,
                Order::Reboot(_) | Order::Check | Order::Pair(_) | Order::End(_) => {}
            }
        }
    }

    fn halt(&mut self, epoch: Epoch) {
        self.halted = Some(epoch);
        self.outputs.push_back(Output::DropMemory);
        let named = self.plan.iter().flat_map(|plan| plan.holders().chain(&plan.leavers));
        let holders = named.filter(|h| h.node == self.node);
        for &Holder { worker, .. } in holders {
            self.outputs.push_back(if self.workers.get(&worker).is_some_and(|w| w.connected) {
                Output::ToWorker(worker, ToWorker::Halt(epoch))
            } else {
                Output::ToLeader(worker, Notice::Halted { epoch, commit: None })
            });
        }
    }

    fn set_aside(&mut self, worker: WorkerId) {
        let (Some(local), Some(plan)) = (self.workers.get_mut(&worker), &self.plan) else { return };
        local.set_aside();
        if local.connected {
            self.outputs.push_back(Output::ToWorker(worker, ToWorker::SetAside(plan.epoch)));
        }
    }

    fn launch(&mut self, holder: Holder, place: Place, joiner: bool) {
        let Some(plan) = &self.plan else { return };
        self.newest_worker = self.newest_worker.max(holder.worker);
        self.workers.insert(holder.worker, Local::new(holder.clone(), joiner, place.seats));
        let launch = Launch { holder, start: plan.start, place, joiner };
        self.outputs.push_back(Output::Launch(launch));
    }

    fn end_all(&mut self, signal: Signal, now: Time) {
        self.save(&ToWorker::Save(None), now);
        for (&worker, local) in self.workers.iter_mut().filter(|(_, local)| !local.ending) {
            // One that keeps checkpoints leaves such a signal to its runner, and must be told to go.
            let is_deaf = local.can_save() && !self.released;
            local.ending = true;
            if local.is_saving() {
                local.owed = Some(signal);
            } else {
                self.outputs.push_back(Output::Signal(worker, signal));
                self.outputs.extend(is_deaf.then_some(Output::ToWorker(worker, ToWorker::Dismiss)));
            }
        }
        self.clearing = Some(Clearing { deadline: now + self.grace, killed: false });
    }

    /// Gets workers that have outlived their signal out of every wait in the shim.
    fn dismiss_all(&mut self) {
        self.outputs.push_back(Output::DropMemory);
        let idle = self.workers.iter().filter(|(_, local)| local.connected && !local.is_saving());
        self.outputs.extend(idle.map(|(&worker, _)| Output::ToWorker(worker, ToWorker::Dismiss)));
    }

    /// New workers start only once the old ones are gone, for they need the same ports and devices.
    fn clear(&mut self, now: Time) {
        let is_saving = self.save_deadline().is_some();
        let Some(clearing) = self.clearing.as_mut().filter(|_| !is_saving) else { return };
        if !self.workers.is_empty() {
            if now < clearing.deadline {
                return;
            }
            if !clearing.killed {
                self.outputs.push_back(Output::Overdue);
                self.outputs.extend(self.workers.keys().map(|&w| Output::Signal(w, Signal::KILL)));
                (clearing.deadline, clearing.killed) = (now + CORPSE_WAIT, true);
                return;
            }
            self.workers.clear();
        }
        self.clearing = None;
        if let Some(outcome) = &self.outcome {
            self.outputs.push_back(Output::Exit(outcome.clone()));
            return;
        }
        let Some(plan) = self.plan.as_ref().filter(|plan| plan.begin == Begin::Afresh) else {
            return;
        };
        let Some(block) = plan.blocks.iter().position(|block| block.belongs_to(&self.node)) else {
            return;
        };
        let place = Place {
            block: block as u32,
            first_seat: plan.blocks[block].first,
            nodes: plan.blocks.iter().filter(|block| block.node.is_some()).count() as u32,
            seats: plan.members.len() as u32,
        };
        let mine: Vec<Holder> =
            plan.members.iter().filter(|h| h.node == self.node).cloned().collect();
        for holder in mine {
            self.launch(holder, place, false);
        }
    }

    fn tell_leader(&mut self, worker: WorkerId, notice: Notice) {
        if matches!(notice, Notice::Failed(_) | Notice::Exited(_)) {
            self.note_end(worker, notice.clone());
        } else if matches!(notice, Notice::LastWords(_)) {
            self.last_words.insert(worker, notice.clone());
        } else if matches!(notice, Notice::Exiting(_)) {
            self.exiting.insert(worker, notice.clone());
        }
        self.outputs.push_back(Output::ToLeader(worker, notice));
    }

    fn note_end(&mut self, worker: WorkerId, notice: Notice) {
        if self.ends.iter().all(|(ended, _)| *ended != worker) {
            self.ends.push((worker, notice));
        }
    }

    fn tell_all(&mut self, message: &ToWorker) {
        let connected = self.workers.iter().filter(|(_, local)| local.connected);
        self.outputs
            .extend(connected.map(|(&worker, _)| Output::ToWorker(worker, message.clone())));
    }
}
