//! The leader: it turns news of nodes and workers into plans and orders.
//!
//! The leader's parts are types that own their state, and know nothing of the leader: `roster` (the
//! nodes), `members`, `joiners`, `vacancies`, `processes`, `script`, `loop_state`, `halt`, `stalls`,
//! `departures` and `last_save`. The policy makes its decisions.
//!
//! This file routes news to the procedures that work on those parts. `rendezvous` starts all workers,
//! `progress` follows them, `recovery` answers faults, and `growth` brings joiners in. `nodes` follows
//! nodes that come and go, `drain` lets them leave, and `takeover` goes on from an earlier leader.
//! `watch` looks for workers that hang, `triage` answers symptoms, `remediations` deals with bad
//! nodes, and `node_tests` finds them. `requests` and `cluster_status` answer an operator, and
//! `forecast` says what a fault would cost. `patience` says who may pause, and `saving` has the
//! workers save before they are given up. `restoring` knows where snapshots lie.
//!
//! One recovery brings a notice from every worker, so no notice may cost a walk of the plan.

mod cluster_status;
mod cuts;
mod departures;
mod drain;
mod forecast;
mod growth;
mod halt;
mod joiners;
mod last_save;
mod loop_state;
mod members;
mod node_tests;
mod nodes;
mod patience;
mod processes;
mod progress;
mod recovery;
mod remediations;
mod rendezvous;
mod requests;
mod restoring;
mod roster;
mod saving;
mod script;
mod stalls;
mod stopwatch;
mod takeover;
mod triage;
mod vacancies;
mod watch;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use self::cuts::Cuts;
use self::departures::Departures;
use self::forecast::Forecasts;
use self::halt::Halt;
use self::joiners::Joiners;
use self::last_save::{LastSave, Sequel};
use self::loop_state::{LoopPhase, LoopState};
use self::members::Members;
use self::node_tests::NodeTests;
use self::nodes::Arrival;
pub use self::patience::Footing;
use self::processes::Processes;
use self::rendezvous::Wait;
use self::roster::Roster;
use self::saving::Saving;
use self::script::Script;
use self::stalls::Stalls;
use self::takeover::Gathering;
use self::triage::Symptom;
use self::vacancies::Vacancies;
use self::watch::Watch;
use crate::{
    Begin, Event, FromAgent, Hello, Holder, JobConfig, LinkId, Loss, News, NodeChange, NodeId,
    Obstacle, Order, Outcome, Phase, Plan, Policy, Progress, RunId, Seat, Time, Timeouts, WorkerId,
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
    members: Members,
    departures: Departures,
    joiners: Joiners,
    vacancies: Vacancies,
    processes: Processes,
    script: Script,
    loop_state: LoopState,
    watch: Watch,
    last_save: LastSave,
    /// The step of the newest snapshot that has its copies on other nodes, and when it was taken.
    newest_copy: Option<(u64, Time)>,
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

pub struct Leader<P> {
    policy: P,
    config: LeaderConfig,
    /// Has no blocks before the first plan.
    plan: Arc<Plan>,
    state: State,
    roster: Roster,
    /// Nodes that have said hello, and cannot be taken in yet.
    arrivals: BTreeMap<NodeId, Arrival>,
    cuts: Option<Cuts>,
    symptoms: VecDeque<Symptom>,
    node_tests: NodeTests,
    progress: Option<Progress>,
    attempt: Attempt,
    has_job: bool,
    forecasts: Forecasts,
    /// Something has happened that may call for a planned change.
    changed: bool,
    stalls: Stalls,
    next_worker: u64,
    /// Of the input that is being handled.
    now: Time,
    outputs: VecDeque<Output>,
}

impl<P: Policy> Leader<P> {
    pub fn new(policy: P, config: LeaderConfig, now: Time) -> Self {
        let state = match config.plans.last() {
            Some(plan) => State::Gathering(Gathering::new(plan, &config, now)),
            None => State::Rendezvous(Wait::first(now + config.timeouts.rendezvous)),
        };
        Self {
            policy,
            plan: Arc::default(),
            state,
            roster: Roster::default(),
            arrivals: BTreeMap::new(),
            cuts: None,
            symptoms: VecDeque::new(),
            node_tests: NodeTests::default(),
            progress: None,
            attempt: Attempt::default(),
            has_job: false,
            forecasts: Forecasts::default(),
            changed: false,
            stalls: Stalls::default(),
            // An earlier leader may have started joiners on nodes that this one never hears from.
            next_worker: u64::from(config.term) << 32,
            now,
            outputs: VecDeque::new(),
            config,
        }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        self.now = now;
        self.take(input);
        self.settle();
    }

    fn take(&mut self, input: Input) {
        self.changed |= !matches!(input, Input::News(_, News::Notice(..)));
        match (&mut self.state, input) {
            (State::Ended, _) => {}
            (_, Input::Silent(node)) => {
                self.emit_node(&node, NodeChange::Silent(self.config.timeouts.pause));
            }
            (State::Saving(_), input) => self.while_saving(input),
            (State::Storing(backlog), Input::Stored) => {
                let backlog = std::mem::take(backlog);
                self.on_stored();
                backlog.into_iter().for_each(|input| self.handle(input, self.now));
            }
            (State::Storing(_), Input::News(_, news)) if news.is_fleeting() => {}
            (State::Storing(backlog), input) => backlog.push_back(input),
            (_, Input::Arrived(link, hello)) => self.on_arrived(link, *hello),
            (_, Input::Lost(node, loss, since)) => {
                self.stalls.set_trouble_since(Some(since));
                self.on_lost(&node, loss);
                self.stalls.set_trouble_since(None);
            }
            (_, Input::News(node, news)) => self.on_news(node, news),
            (_, Input::Tick) => {
                self.expire_halt();
                self.expire_joiners();
                self.expire_nodes();
                self.judge_stall_reports();
            }
            (_, Input::Stored) => {}
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        let departures = self.attempt.departures.deadline();
        let of_the_state = match &self.state {
            State::Gathering(gathering) => Some(gathering.deadline(&self.config)),
            State::Rendezvous(wait) => {
                let start = self.node_tests.deadline().unwrap_or(wait.next(&self.config));
                self.roster.next_check().into_iter().chain([start]).min()
            }
            State::Running => {
                let Attempt { joiners, vacancies, loop_state, watch, .. } = &self.attempt;
                let deadlines = [
                    joiners.deadline(),
                    vacancies.deadline(),
                    loop_state.deadline(),
                    watch.deadline(),
                    self.roster.deadline(),
                    self.cuts.as_ref().map(Cuts::deadline),
                    self.node_tests.deadline(),
                ];
                deadlines.into_iter().flatten().min()
            }
            State::Halting(halt) => {
                self.attempt.watch.deadline().into_iter().chain([halt.deadline()]).min()
            }
            State::Saving(_) | State::Storing(_) => None,
            State::Ended => return None,
        };
        of_the_state.into_iter().chain(departures).min()
    }

    pub fn adopt_policy(&mut self, policy: &P, job_config: JobConfig) {
        self.policy.adopt_policy(policy);
        self.config.job_config = job_config;
    }

    /// How many nodes it is waiting to hear from, while it takes over.
    pub fn expected_nodes(&self) -> Option<usize> {
        if let State::Gathering(gathering) = &self.state {
            Some(gathering.expected())
        } else {
            None
        }
    }

    /// Takes every step that the news so far allows. Each looks at the state for itself.
    fn settle(&mut self) {
        self.take_over();
        self.tell_of_departures();
        self.conclude_halt();
        self.conclude_saving();
        self.release();
        self.finish();
        while matches!(self.state, State::Running | State::Rendezvous(_))
            && std::mem::take(&mut self.changed)
        {
            self.admit_arrivals();
            self.advance_node_tests();
            self.triage();
            self.drain();
            self.follow_requests();
            self.seat_spares();
            self.grow();
            self.start();
        }
        // A symptom may have begun a halt that nobody is left to answer.
        if matches!(&self.state, State::Halting(halt) if halt.is_answered()) {
            return self.settle();
        }
        self.tell_empty_seats();
        self.tell_forecast();
    }

    fn on_stored(&mut self) {
        self.state = State::Running;
        self.stalls.mark(if self.plan.is_at_edge() { Phase::Start } else { Phase::Plan }, self.now);
        self.tell_all(&FromAgent::Plan(Arc::clone(&self.plan)));
        self.order_reboot();
        self.borrow_records();
    }

    fn on_news(&mut self, node: NodeId, news: News) {
        if let News::Request(number, request) = news {
            return self.on_request(&node, number, request);
        } else if let Some(arrival) = self.arrivals.get_mut(&node) {
            return arrival.keep(news);
        }
        if self.roster.get(&node).is_none() {
            return;
        }
        self.changed |= !matches!(news, News::Notice(..));
        match news {
            News::Notice(worker, notice) => self.on_notice(worker, notice),
            News::Drain(signal) => self.on_drain(&node, signal),
            News::Ended(outcome) => self.on_runner_ended(&node, outcome),
            News::Cut(epoch, peer) => self.on_cut(epoch, node, peer),
            News::RebootFailed(reason) => self.on_reboot_failed(&node, reason),
            News::Checked(result) => self.on_checked(&node, result),
            News::Paired(round, result) => self.on_paired(node, round, result),
            News::Unwell(health_issue) => self.on_unwell(node, health_issue),
            News::Well => self.roster.set_health_issue(&node, None),
            News::OutOfMemory => self.on_out_of_memory(&node),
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
        if !counts || self.attempt.members.has_finished(worker) {
            return None;
        }
        let Attempt { members, joiners, .. } = &self.attempt;
        members.get(worker).or_else(|| joiners.holders().find(|holder| holder.worker == worker))
    }

    /// Whether this worker is of no more use, even if it still answers a halt.
    fn has_failed(&self, worker: WorkerId) -> bool {
        self.attempt.last_save.has_failed(worker)
            || matches!(&self.state, State::Halting(halt) if halt.has_lost(worker))
    }

    fn is_too_small(&self, plan: &Plan) -> Option<Obstacle> {
        self.policy.too_few(plan, plan.members.len() as u32)
    }

    fn would_change_the_result(&self, ranks: u32) -> Option<Obstacle> {
        self.policy.too_few(&self.plan, ranks).filter(|it| matches!(it, Obstacle::NotElastic(_)))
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
            self.stalls.cancel_growth();
        }
        plan.blocks = self.roster.blocks().to_vec();
        let is_changing = plan.is_at_edge();
        self.adopt(plan, is_changing);
        self.outputs.push_back(Output::Store(Arc::clone(&self.plan)));
        self.state = State::Storing(VecDeque::new());
    }

    fn adopt(&mut self, plan: Plan, is_changing: bool) {
        self.plan = Arc::new(plan);
        self.attempt.watch.on_plan(self.now);
        self.attempt.members.adopt(Arc::clone(&self.plan), is_changing);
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
        self.policy.witness(&event, self.now);
        let message = FromAgent::Event(event);
        self.outputs
            .extend(self.arrivals.values().map(|node| Output::Send(node.link, message.clone())));
        self.tell_all(&message);
    }

    fn node_event(&self, node: &NodeId, change: NodeChange) -> Event {
        let block = self.roster.blocks().iter().filter(|block| block.belongs_to(node));
        Event::Node { node: node.clone(), change, seats: block.flat_map(|b| b.seats()).collect() }
    }

    fn emit_node(&mut self, node: &NodeId, change: NodeChange) {
        self.emit(self.node_event(node, change));
    }
}
