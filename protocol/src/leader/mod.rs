//! The leader: it turns news of nodes and workers into plans and orders.
//!
//! This file routes news. `rendezvous` starts all workers, `progress` follows them, `recovery` answers
//! faults, and `growth` brings joiners in. `nodes` follows nodes that come and go, `drain` lets them
//! leave, and `takeover` goes on from an earlier leader. `watch` looks for workers that hang, `triage`
//! answers symptoms, `remediations` deals with bad nodes, and `node_tests` finds them. `requests` and
//! `cluster_status` answer an operator, and `forecast` says what a fault would cost. `patience` says
//! who may pause, and `saving` has the workers save before they are given up.
//!
//! One recovery brings a notice from every worker, so no notice may cost a walk of the plan.

mod cluster_status;
mod cuts;
mod drain;
mod forecast;
mod growth;
mod loop_state;
mod node_tests;
mod nodes;
mod patience;
mod progress;
mod recovery;
mod remediations;
mod rendezvous;
mod requests;
mod roster;
mod saving;
mod stopwatch;
mod takeover;
mod triage;
mod vacancies;
mod watch;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use self::cuts::Cuts;
use self::growth::Joiner;
use self::loop_state::{LoopPhase, LoopState};
use self::node_tests::NodeTests;
use self::nodes::Arrival;
pub use self::patience::Footing;
use self::recovery::Halt;
use self::rendezvous::Wait;
use self::roster::Roster;
use self::saving::{Saving, Sequel};
use self::stopwatch::Stopwatch;
use self::takeover::Gathering;
use self::triage::Symptom;
use self::vacancies::Vacancies;
use self::watch::Watch;
use crate::{
    Begin, Commit, Constraints, Epoch, Event, Forecast, FromAgent, Hello, Holder, JobConfig,
    LinkId, Loss, News, NodeChange, NodeId, Order, Outcome, Phase, Plan, Planner, Progress, RunId,
    Seat, Time, Timeouts, WorkerId,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// A node has said hello. If it was linked before, `Lost` came first.
    Arrived(LinkId, Box<Hello>),
    /// An indispensable node does not answer, and is waited for.
    Silent(NodeId),
    /// With the time since which it may have held the job up.
    Lost(NodeId, Loss, Time),
    News(NodeId, News),
    /// The plan that `Output::Store` gave is in the store.
    Stored,
    /// The time that `deadline` gave has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Write this plan, by compare-and-swap on the one before it.
    Store(Arc<Plan>),
    Send(LinkId, FromAgent),
    HangUp(LinkId),
    /// Record the end, and tell every node of it.
    End(Outcome),
}

/// What a leader starts from.
#[derive(Clone, Debug)]
pub struct LeaderConfig {
    pub node: NodeId,
    pub term: u32,
    pub job_config: JobConfig,
    pub timeouts: Timeouts,
    /// The name of the run, should this leader begin one.
    pub run: RunId,
    /// The ledger's plans, the node that led until now, and when it was last known to live.
    pub plans: Vec<Arc<Plan>>,
    pub predecessor: Option<NodeId>,
    pub leaderless_since: Time,
}

/// What the leader knows of the workers since they last started together.
#[derive(Debug, Default)]
struct Attempt {
    pids: BTreeMap<WorkerId, u32>,
    joiners: BTreeMap<Seat, Joiner>,
    vacancies: Vacancies,
    loop_state: LoopState,
    /// None until a worker of a `reknit.Job` has told of its script.
    constraints: Option<Constraints>,
    is_forecast_due: bool,
    /// The newest epoch whose steps need not be held back.
    goes_on: Option<Epoch>,
    /// Workers that are about to fail, and since when they have been of no use.
    failing: BTreeMap<WorkerId, Time>,
    /// The time since the members came to the edge at which joiners enter.
    pause: Option<Stall>,
    last_words: BTreeMap<WorkerId, String>,
    watch: Watch,
    /// When the last founder's process began.
    started: Option<Time>,
    /// The workers keep checkpoints.
    saves: bool,
    /// Workers that save although they have failed.
    savers: BTreeMap<WorkerId, Holder>,
    /// Workers whose scripts have failed, each with its commit. They count as copies no more.
    exiting: BTreeMap<WorkerId, Commit>,
    /// What the present halt is for, if the workers are to be given up.
    sequel: Option<Sequel>,
    /// A worker has failed after the loop: how the job ends, and when at the latest.
    doomed: Option<(Outcome, Time)>,
    /// The newest plan is a planned change that the members have yet to enter.
    entering: bool,
    /// The plan's leavers, while they still train.
    leaving: Vec<Holder>,
    /// Workers that the plan names, and that have ended without a fault or after the loop.
    finished: BTreeSet<WorkerId>,
}

#[derive(Debug)]
enum State {
    Gathering(Gathering),
    /// All workers are to start, once enough nodes are there.
    Rendezvous(Wait),
    Running,
    Halting(Halt),
    Saving(Saving),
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
    config: LeaderConfig,
    /// Has no blocks before the first plan.
    plan: Arc<Plan>,
    /// The plan's holders, and its leavers while they train, with their places in that order.
    named: BTreeMap<WorkerId, usize>,
    state: State,
    roster: Roster,
    /// Nodes that have said hello, and cannot be taken in yet.
    arrivals: BTreeMap<NodeId, Arrival>,
    cuts: Option<Cuts>,
    /// The node to reboot, once the plan that does without it is stored.
    reboot: Option<(NodeId, u32)>,
    symptoms: VecDeque<Symptom>,
    node_tests: NodeTests,
    /// Nodes that an operator is draining.
    withdrawing: BTreeSet<NodeId>,
    progress: Option<Progress>,
    attempt: Attempt,
    has_job: bool,
    /// The last that was told.
    forecast: Option<Forecast>,
    /// Something has happened that may call for a planned change.
    changed: bool,
    stall: Option<Stall>,
    /// While a loss is being handled: when the stall really began.
    trouble_since: Option<Time>,
    next_worker: u64,
    /// Of the input that is being handled.
    now: Time,
    outputs: VecDeque<Output>,
}

impl<P: Planner> Leader<P> {
    pub fn new(planner: P, config: LeaderConfig, now: Time) -> Self {
        let state = match config.plans.last() {
            Some(plan) => State::Gathering(Gathering::new(plan, &config, now)),
            None => State::Rendezvous(Wait::first(now + config.timeouts.rendezvous)),
        };
        Self {
            planner,
            plan: Arc::default(),
            named: BTreeMap::new(),
            state,
            roster: Roster::default(),
            arrivals: BTreeMap::new(),
            cuts: None,
            reboot: None,
            symptoms: VecDeque::new(),
            node_tests: NodeTests::default(),
            withdrawing: BTreeSet::new(),
            progress: None,
            attempt: Attempt::default(),
            has_job: false,
            forecast: None,
            changed: false,
            stall: None,
            trouble_since: None,
            // An earlier leader may have started joiners on nodes that this one never hears from.
            next_worker: u64::from(config.term) << 32,
            now,
            outputs: VecDeque::new(),
            config,
        }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        self.now = now;
        self.take(input, now);
        self.settle(now);
    }

    fn take(&mut self, input: Input, now: Time) {
        self.changed |= !matches!(input, Input::News(_, News::Notice(..)));
        match (&mut self.state, input) {
            (State::Ended, _) => {}
            (_, Input::Silent(node)) => {
                self.emit_node(&node, NodeChange::Silent(self.config.timeouts.pause));
            }
            (State::Saving(_), input) => self.while_saving(input, now),
            (State::Storing(backlog), Input::Stored) => {
                let backlog = std::mem::take(backlog);
                self.on_stored(now);
                backlog.into_iter().for_each(|input| self.handle(input, now));
            }
            (State::Storing(_), Input::News(_, news)) if news.is_fleeting() => {}
            (State::Storing(backlog), input) => backlog.push_back(input),
            (_, Input::Arrived(link, hello)) => self.on_arrived(link, *hello, now),
            (_, Input::Lost(node, loss, since)) => {
                self.trouble_since = Some(since);
                self.on_lost(&node, loss, now);
                self.trouble_since = None;
            }
            (_, Input::News(node, news)) => self.on_news(node, news, now),
            (_, Input::Tick) => {
                self.expire_halt(now);
                self.expire_joiners(now);
                self.expire_nodes(now);
                self.judge_stall_reports(now);
            }
            (_, Input::Stored) => {}
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.state {
            State::Gathering(gathering) => Some(gathering.deadline(&self.config)),
            State::Rendezvous(wait) => {
                let start = self
                    .node_tests
                    .deadline()
                    .or(wait.not_before)
                    .unwrap_or(wait.deadline(&self.config));
                self.roster.next_check().into_iter().chain([start]).min()
            }
            State::Running => {
                let joiners = self.attempt.joiners.values().filter_map(|joiner| joiner.deadline);
                let cuts = self.cuts.as_ref().map(Cuts::deadline);
                let (watch, end) =
                    (self.attempt.watch.due, self.attempt.doomed.as_ref().map(|it| it.1));
                let others = [self.roster.deadline(), cuts, watch, end, self.node_tests.deadline()];
                joiners
                    .chain(self.attempt.vacancies.deadline())
                    .chain(others.into_iter().flatten())
                    .min()
            }
            State::Halting(halt) => self.attempt.watch.due.into_iter().chain([halt.deadline]).min(),
            State::Saving(_) | State::Storing(_) | State::Ended => None,
        }
    }

    pub fn adopt_policy(&mut self, planner: &P, job_config: JobConfig) {
        self.planner.adopt_policy(planner);
        self.config.job_config = job_config;
    }

    /// How many nodes it is waiting to hear from, while it takes over.
    pub fn expected_nodes(&self) -> Option<usize> {
        if let State::Gathering(gathering) = &self.state { Some(gathering.expected) } else { None }
    }

    /// Takes every step that the news so far allows. Each looks at the state for itself.
    fn settle(&mut self, now: Time) {
        self.take_over(now);
        self.conclude_halt(now);
        self.conclude_saving(now);
        self.release();
        self.finish(now);
        while matches!(self.state, State::Running | State::Rendezvous(_))
            && std::mem::take(&mut self.changed)
        {
            self.admit_arrivals(now);
            self.advance_node_tests(now);
            self.triage(now);
            self.drain(now);
            self.follow_requests(now);
            self.seat_spares(now);
            self.grow();
            self.start(now);
        }
        // A symptom may have begun a halt that nobody is left to answer.
        if matches!(&self.state, State::Halting(halt) if halt.is_answered()) {
            return self.settle(now);
        }
        self.tell_empty_seats();
        self.tell_forecast(now);
    }

    fn on_stored(&mut self, now: Time) {
        self.state = State::Running;
        self.mark(if self.plan.is_at_edge() { Phase::Start } else { Phase::Plan }, now);
        self.tell_all(&FromAgent::Plan(Arc::clone(&self.plan)));
        self.order_reboot();
        self.borrow_records();
    }

    fn on_news(&mut self, node: NodeId, news: News, now: Time) {
        if let News::Request(number, request) = news {
            return self.on_request(&node, number, request, now);
        } else if let Some(arrival) = self.arrivals.get_mut(&node) {
            return arrival.keep(news);
        }
        if self.roster.get(&node).is_none() {
            return;
        }
        self.changed |= !matches!(news, News::Notice(..));
        match news {
            News::Notice(worker, notice) => self.on_notice(worker, notice, now),
            News::Drain(signal) => self.on_drain(&node, signal),
            News::Ended(outcome) => self.on_runner_ended(&node, outcome, now),
            News::Cut(epoch, peer) => self.on_cut(epoch, node, peer, now),
            News::RebootFailed(reason) => self.on_reboot_failed(&node, reason, now),
            News::Checked(result) => self.on_checked(&node, result, now),
            News::Paired(round, result) => self.on_paired(node, round, result),
            News::Unwell(health_issue) => self.on_unwell(node, health_issue),
            News::Well => self.roster.set_health_issue(&node, None),
            News::OutOfMemory => self.on_out_of_memory(&node, now),
            News::Request(..) | News::Saved => {}
        }
    }

    /// The seat of a worker whose news still counts.
    fn live(&self, worker: WorkerId) -> Option<&Holder> {
        let counts = match &self.state {
            State::Halting(halt) => !halt.has_lost(worker),
            State::Rendezvous(_) | State::Gathering(_) | State::Saving(_) => false,
            _ => true,
        };
        if !counts || self.attempt.finished.contains(&worker) {
            return None;
        }
        let mut joiners = self.attempt.joiners.values().map(|joiner| &joiner.holder);
        let named = self.named.get(&worker).and_then(|&at| self.plan.holders_then_leavers(at));
        named.or_else(|| joiners.find(|holder| holder.worker == worker))
    }

    /// Whether this worker is of no more use, even if it still answers a halt.
    fn has_failed(&self, worker: WorkerId) -> bool {
        self.attempt.savers.contains_key(&worker)
            || self.attempt.exiting.contains_key(&worker)
            || matches!(&self.state, State::Halting(halt) if halt.has_lost(worker))
    }

    /// The workers that the job cannot end without.
    fn needed(&self) -> impl Iterator<Item = &Holder> {
        self.plan.holders().chain(&self.attempt.leaving)
    }

    /// Whether the newest plan gives this seat to a joiner that has yet to confirm.
    fn is_entering(&self, seat: Seat) -> bool {
        self.attempt.entering && self.plan.is_joining(seat)
    }

    fn is_running(&self) -> bool {
        matches!(self.state, State::Running)
    }

    fn is_in_rendezvous(&self) -> bool {
        matches!(self.state, State::Rendezvous(_))
    }

    fn store(&mut self, mut plan: Plan) {
        if plan.begin == Begin::Afresh {
            (self.attempt, self.cuts) = (Attempt::default(), None);
        }
        plan.blocks.clone_from(&self.roster.blocks);
        let entering = plan.is_at_edge();
        self.adopt(plan, entering);
        self.outputs.push_back(Output::Store(Arc::clone(&self.plan)));
        self.state = State::Storing(VecDeque::new());
    }

    fn adopt(&mut self, plan: Plan, entering: bool) {
        self.attempt.entering = entering;
        self.attempt.leaving = if entering { plan.leavers.clone() } else { Vec::new() };
        self.plan = Arc::new(plan);
        self.named = self.needed().enumerate().map(|(at, holder)| (holder.worker, at)).collect();
    }

    fn mark(&mut self, phase: Phase, now: Time) {
        if let Some(stall) = &mut self.stall {
            stall.watch.mark(phase, now);
        }
    }

    fn new_holder(&mut self, seat: Seat, node: NodeId) -> Holder {
        self.next_worker += 1;
        Holder { seat, node, worker: WorkerId(self.next_worker) }
    }

    fn tell(&mut self, node: &NodeId, message: FromAgent) {
        self.outputs.extend(self.roster.get(node).map(|node| Output::Send(node.link, message)));
    }

    fn tell_all(&mut self, message: &FromAgent) {
        self.outputs
            .extend(self.roster.nodes().map(|node| Output::Send(node.link, message.clone())));
    }

    fn order(&mut self, node: &NodeId, order: Order) {
        self.tell(node, FromAgent::Order(order));
    }

    fn order_all(&mut self, order: Order) {
        self.tell_all(&FromAgent::Order(order));
    }

    fn emit(&mut self, event: Event) {
        self.planner.witness(&event, self.now);
        let message = FromAgent::Event(event);
        self.outputs
            .extend(self.arrivals.values().map(|node| Output::Send(node.link, message.clone())));
        self.tell_all(&message);
    }

    fn node_event(&self, node: &NodeId, change: NodeChange) -> Event {
        let block = self.roster.blocks.iter().filter(|block| block.belongs_to(node));
        Event::Node { node: node.clone(), change, seats: block.flat_map(|b| b.seats()).collect() }
    }

    fn emit_node(&mut self, node: &NodeId, change: NodeChange) {
        self.emit(self.node_event(node, change));
    }
}
