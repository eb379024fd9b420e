//! The made-up cluster and its clock: whatever is due first happens next.

use std::collections::BTreeSet;
use std::time::Duration;

use reknit_protocol::{
    Begin, Epoch, Event, Ledger, Outcome, Revision, RunId, Time, WorkerId, agent, runner,
};

use crate::faults::Later;
use crate::network::{Channel, Host, Lane, Message, Network, STORE};
use crate::node::{Node, host_of};
use crate::script::StatusCache;
use crate::store::Store;
use crate::{Planted, Run, Scenario};

/// Every fault is mended within a minute, so a job that takes this long has waited out a deadline
/// that only a lasting fault should reach.
const MAX_TIME: Duration = Duration::from_secs(500);
const MAX_MOVES: u32 = 1_000_000;

pub(crate) struct World {
    pub(crate) scenario: Scenario,
    pub(crate) rng: fastrand::Rng,
    pub(crate) now: Time,
    pub(crate) nodes: Vec<Node>,
    pub(crate) network: Network,
    pub(crate) store: Store,
    pub(crate) status_cache: StatusCache,
    pub(crate) agenda: Vec<(Time, Later)>,
    /// Each as (epoch, from, to).
    pub(crate) cut_tunnels: BTreeSet<((RunId, Epoch), Host, Host)>,
    pub(crate) guests: u64,
    pub(crate) has_drained: bool,
    pub(crate) started: BTreeSet<(RunId, WorkerId)>,
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) events: Vec<Event>,
    pub(crate) fewest_replicas: usize,
    is_traced: bool,
}

enum Due {
    Message(Channel),
    Agent(Host),
    Runner(Host),
    Agenda(usize),
}

/// Runs a scenario to its end, and panics if an invariant is broken or the job hangs.
/// With `REKNIT_SIM_TRACE` set, it prints all that happens.
pub fn run(scenario: Scenario, seed: u64) -> Run {
    let mut world = World::new(scenario, seed);
    // Some seeds have bursts of faults that land inside recoveries, and others leave time between.
    let (mut faults, gap) = (scenario.faults, 1 << world.rng.u32(4..10));
    for moves in 0.. {
        // A stop does not wait for the store, so a node that is cut off is left to its own deadline.
        let is_recorded = world.store.ledger().is_some_and(|ledger| ledger.ended.is_some());
        let all_have_exited = world.nodes.iter().all(|node| node.runner.is_none());
        if is_recorded && all_have_exited || !is_recorded && world.has_ended() {
            break;
        }
        assert!(moves < MAX_MOVES && world.now < MAX_TIME, "invariant 8: the job hangs");
        if faults > 0 && !world.has_ended() && world.rng.u32(..gap) == 0 {
            faults -= 1;
            world.bring_about_a_fault();
        } else {
            world.make_a_move();
        }
    }
    if let Some(plan) = world.store.ledger().and_then(Ledger::plan).filter(|_| scenario.gentle) {
        world.status_cache.assert_saved(plan.start, scenario.steps);
    }
    let ended = world.store.ledger().and_then(|ledger| ledger.ended.clone());
    let outcome = ended.or(world.outcomes.first().cloned()).expect("it has ended");
    assert!(world.outcomes.iter().all(|other| *other == outcome), "nodes end in different ways");
    let snapshots_saved = world.status_cache.snapshots_saved();
    Run { outcome, events: world.events, fewest_replicas: world.fewest_replicas, snapshots_saved }
}

impl World {
    pub(crate) fn new(scenario: Scenario, seed: u64) -> Self {
        let mut world = Self {
            scenario,
            rng: fastrand::Rng::with_seed(seed),
            now: Time::ZERO,
            nodes: (0..scenario.nodes).map(|_| Node::default()).collect(),
            network: Network::default(),
            store: Store::default(),
            status_cache: StatusCache::default(),
            agenda: Vec::new(),
            cut_tunnels: BTreeSet::new(),
            guests: 0,
            has_drained: false,
            started: BTreeSet::new(),
            outcomes: Vec::new(),
            events: Vec::new(),
            fewest_replicas: usize::MAX,
            is_traced: std::env::var_os("REKNIT_SIM_TRACE").is_some(),
        };
        (world.status_cache.planted, world.status_cache.has_tree) =
            (scenario.planted, scenario.has_tree);
        world.store.skips_comparing = scenario.planted == Some(Planted::DropTheCompareAndSwap);
        (0..scenario.nodes).for_each(|host| world.within(1, Later::Boot(host)));
        world
    }

    pub(crate) fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>10.4} {what}", self.now.as_secs_f64());
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        !self.outcomes.is_empty()
            || self.store.ledger().is_some_and(|ledger| ledger.ended.is_some())
    }

    pub(crate) fn send(&mut self, from: Host, to: Host, lane: Lane, message: Message) {
        self.network.send(Channel { from, to, lane }, message, self.now, &mut self.rng);
    }

    pub(crate) fn wake_all(&mut self) {
        for host in 0..self.nodes.len() {
            for worker in self.nodes[host].processes.keys().copied().collect::<Vec<_>>() {
                self.wake(host, worker);
            }
        }
    }

    pub(crate) fn make_a_move(&mut self) {
        let awake =
            self.nodes.iter().enumerate().filter(|(host, _)| !self.network.paused.contains(host));
        let timers = awake.flat_map(|(host, node)| {
            let agent = node.agent.as_ref().and_then(|agent| agent.deadline());
            let runner = node.runner.as_ref().and_then(|runner| runner.deadline());
            [agent.map(|due| (due, Due::Agent(host))), runner.map(|due| (due, Due::Runner(host)))]
        });
        let agenda = self.agenda.iter().enumerate().map(|(at, (due, _))| (*due, Due::Agenda(at)));
        let message = self.network.next().map(|(due, channel)| (due, Due::Message(channel)));
        let next = timers.flatten().chain(agenda).chain(message).min_by_key(|(due, _)| *due);
        let (due, next) = next.expect("invariant 8: the job hangs, with nothing left to happen");
        self.now = self.now.max(due);
        match next {
            Due::Message(channel) => {
                let message = self.network.take(channel);
                self.deliver(channel, message);
            }
            Due::Agent(host) => self.drive_agent(host, agent::Input::Tick),
            Due::Runner(host) => self.drive_runner(host, runner::Input::Tick),
            Due::Agenda(at) => {
                let (_, later) = self.agenda.swap_remove(at);
                self.carry_out(later);
            }
        }
    }

    pub(crate) fn deliver(&mut self, channel: Channel, message: Message) {
        let Channel { from, to, .. } = channel;
        self.trace(format_args!("{} > {}: {message:?}", from as isize, to as isize));
        match message {
            Message::Dial { from, to, link } => self.on_dial(channel, (from, to), link),
            Message::Agent(instance, _) if instance != self.nodes[to].instance => {}
            // A node that is new to a job that has ended would begin another run.
            Message::Agent(_, agent::Input::Ledger(Some((_, Ledger { ended: Some(_), .. }))))
                if self.nodes[to].runner.as_ref().is_some_and(|runner| !self.is_in_run(runner)) =>
            {
                self.power_off(to, true);
            }
            Message::Agent(_, input) => self.drive_agent(to, input),
            Message::Write { instance, expected, ledger } => {
                self.on_write(from, instance, expected, &ledger)
            }
            Message::Read { instance } => self.show_ledger(from, instance),
            Message::Doubt => {
                for host in 0..self.nodes.len() {
                    let doubted = Message::Agent(self.nodes[host].instance, agent::Input::Doubted);
                    self.send(STORE, host, Lane::Store, doubted);
                }
            }
            Message::FromAgent(message) => self.on_from_agent(to, message),
            Message::Runner(input) => self.drive_runner(to, input),
            Message::Worker(worker, message) => self.on_to_worker(to, worker, message),
            Message::Move(worker) => self.on_move(to, worker),
        }
    }

    fn is_in_run(&self, runner: &runner::Runner) -> bool {
        let run = self.store.ledger().and_then(Ledger::plan).map(|plan| plan.start.run);
        run.is_some() && runner.plan().map(|plan| plan.start.run) == run
    }

    fn on_write(&mut self, host: Host, instance: u32, expected: Option<Revision>, ledger: &Ledger) {
        let is_new = ledger.plan() != self.store.ledger().and_then(Ledger::plan);
        let before = self.store.ledger().and_then(Ledger::plan).map(|plan| plan.start);
        if !self.store.write(expected, ledger) {
            return self.show_ledger(host, instance);
        }
        if let Some((before, plan)) = before.zip(ledger.plan()).filter(|_| self.scenario.gentle)
            && !plan.start.is_same_attempt(before)
        {
            self.status_cache.assert_saved(before, self.scenario.steps);
        }
        if let Some(plan) = ledger.plan().filter(|_| is_new && self.scenario.max_nodes > 1)
            && let Begin::AfterFault(commit) = &plan.begin
        {
            for holder in plan.holders() {
                let process = self.nodes[host_of(&holder.node)].processes.get(&holder.worker);
                let number =
                    process.and_then(|script| Some(script.as_ref()?.worker.commit()?.number));
                assert!(number <= Some(commit.number), "invariant 2: a survivor's commit is lost");
            }
        }
        for other in 0..self.nodes.len() {
            let Node { agent, instance, .. } = &self.nodes[other];
            if other == host || agent.as_ref().is_none_or(|it| it.follows_the_ledger()) {
                self.show_ledger(other, *instance);
            }
        }
    }

    fn show_ledger(&mut self, host: Host, instance: u32) {
        let seen = agent::Input::Ledger(self.store.held.clone());
        self.send(STORE, host, Lane::Store, Message::Agent(instance, seen));
    }
}
