//! The made-up cluster: links that keep order but not pace, processes, and a hand that kills.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use reknit_policies::{Layout, Policy, PolicyPlanner, check};
use reknit_protocol::leader::{self, Leader, Timeouts};
use reknit_protocol::runner::{self, Runner};
use reknit_protocol::{
    Action, Cause, Event, Exit, NodeId, Notice, Outcome, Plan, Signal, Time, ToRunner, ToWorker,
    Welcome, WorkerId,
};

use crate::script::{Board, Script};

const MAX_MOVES: u32 = 2_000_000;
const TIMEOUTS: Timeouts = Timeouts { halt: Duration::from_secs(5), join: Duration::from_secs(60) };

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub nodes: u32,
    pub seats_per_node: u32,
    pub replica_size: u32,
    pub on_failure: Action,
    pub steps: u64,
    pub kills: u32,
    /// For one node only.
    pub leader_crashes: u32,
}

pub struct Run {
    pub outcome: Outcome,
    pub events: Vec<Event>,
    /// The fewest replicas that any step was trained with.
    pub fewest_replicas: usize,
}

/// Messages on one link arrive in order. Links are independent of one another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Stored,
    /// Plans and orders share the socket between an agent and its runner.
    Orders(NodeId),
    Notices(NodeId),
    /// An exit is seen on a pidfd, and may overtake what the worker wrote to its socket.
    Exit(WorkerId),
    FromWorker(WorkerId),
    ToWorker(WorkerId),
}

enum Message {
    Leader(leader::Input),
    Runner(NodeId, runner::Input),
    Worker(WorkerId, ToWorker),
}

struct Process {
    node: NodeId,
    script: Option<Script>,
}

struct World {
    scenario: Scenario,
    rng: fastrand::Rng,
    layout: Layout,
    leader: Leader<PolicyPlanner>,
    runners: BTreeMap<NodeId, Runner>,
    processes: BTreeMap<WorkerId, Process>,
    links: BTreeMap<Link, VecDeque<Message>>,
    board: Board,
    stored: Option<Plan>,
    dead: BTreeSet<WorkerId>,
    outcomes: Vec<Outcome>,
    events: Vec<Event>,
    fewest_replicas: usize,
}

/// Runs a scenario to its end, and panics if an invariant is broken or the job hangs.
pub fn run(scenario: Scenario, seed: u64) -> Run {
    let nodes: Vec<_> = (0..scenario.nodes)
        .map(|n| (NodeId(format!("node-{n}")), scenario.seats_per_node))
        .collect();
    let layout = Layout::new(&nodes, scenario.replica_size).expect("a valid layout");
    let runner = |node: NodeId| (node.clone(), Runner::new(node, Duration::from_secs(30)));
    let mut world = World {
        scenario,
        rng: fastrand::Rng::with_seed(seed),
        leader: Leader::new(planner(&layout, scenario), TIMEOUTS),
        layout,
        runners: nodes.into_iter().map(|(node, _)| runner(node)).collect(),
        processes: BTreeMap::new(),
        links: BTreeMap::new(),
        board: Board::default(),
        stored: None,
        dead: BTreeSet::new(),
        outcomes: Vec::new(),
        events: Vec::new(),
        fewest_replicas: usize::MAX,
    };
    world.drain_leader();
    let (mut kills, mut crashes) = (scenario.kills, scenario.leader_crashes);
    // Some seeds kill in bursts that land inside recoveries, and others leave time between.
    let gap = 1 << world.rng.u32(4..11);
    for moves in 0.. {
        assert!(moves < MAX_MOVES, "the job hangs: {:#?}", world.events);
        if world.outcomes.len() == world.runners.len() {
            break;
        }
        let closed = world.events.last() == Some(&Event::LoopClosed);
        kills *= u32::from(!closed);
        if kills > 0 && world.rng.u32(..gap) == 0 {
            kills -= 1;
            let victim = world.rng.choice(world.processes.keys().copied());
            victim.into_iter().for_each(|victim| world.end(victim, killed(Signal::KILL)));
        } else if crashes > 0 && world.rng.u32(..gap) == 0 {
            crashes -= 1;
            world.crash_the_leader();
        } else {
            world.make_a_move();
        }
    }
    world.judge()
}

fn planner(layout: &Layout, scenario: Scenario) -> PolicyPlanner {
    let policy = Policy { on_failure: scenario.on_failure, max_restarts: scenario.kills };
    PolicyPlanner::new(layout.clone(), policy)
}

fn killed(signal: Signal) -> Exit {
    Exit::Failure(Cause::Killed { signal })
}

impl World {
    /// The agent dies with all that it holds. What it had written reaches the runner, up to a point.
    fn crash_the_leader(&mut self) {
        let node = self.runners.keys().next().expect("one node").clone();
        for _ in 0..self.rng.usize(..4) {
            self.deliver_next(&Link::Orders(node.clone()));
        }
        let runner = self.runners.get_mut(&node).expect("just found");
        if runner.outcome().is_some() {
            return;
        }
        for link in [Link::Stored, Link::Orders(node.clone()), Link::Notices(node)] {
            self.links.remove(&link);
        }
        let (planner, standing) = (planner(&self.layout, self.scenario), runner.hand_over());
        self.stored = standing.as_ref().map(|standing| standing.plan.clone());
        self.leader = match standing {
            Some(standing) => Leader::take_over(planner, TIMEOUTS, standing, Time::ZERO),
            None => Leader::new(planner, TIMEOUTS),
        };
        self.drain_leader();
    }

    fn deliver_next(&mut self, link: &Link) {
        let Some(queue) = self.links.get_mut(link) else { return };
        let message = queue.pop_front().expect("empty links are removed");
        if queue.is_empty() {
            self.links.remove(link);
        }
        self.deliver(message);
    }

    fn make_a_move(&mut self) {
        let pick = self.rng.usize(..(self.links.len() + self.processes.len()).max(1));
        if let Some(link) = self.links.keys().nth(pick).cloned() {
            self.deliver_next(&link);
        } else if let Some((&worker, process)) =
            self.processes.iter_mut().nth(pick - self.links.len())
            && let Some(script) = &mut process.script
        {
            script.advance(&mut self.board);
            self.drain_worker(worker);
        }
    }

    fn send(&mut self, link: Link, message: Message) {
        self.links.entry(link).or_default().push_back(message);
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Leader(input) => {
                self.leader.handle(input, Time::ZERO);
                self.drain_leader();
            }
            Message::Runner(node, input) => {
                self.runners.get_mut(&node).expect("a known node").handle(input, Time::ZERO);
                self.drain_runner(&node);
            }
            Message::Worker(worker, message) => {
                let Some(process) = self.processes.get_mut(&worker) else { return };
                match (message, &mut process.script) {
                    (ToWorker::Welcome(welcome), script) => {
                        let plan =
                            if let Welcome::Founder(plan) = welcome { Some(plan) } else { None };
                        *script = Some(Script::new(worker, plan, self.scenario.steps));
                    }
                    (ToWorker::Plan(plan), Some(script)) => script.worker.handle_plan(plan),
                    (ToWorker::Halt(epoch), Some(script)) => script.worker.handle_halt(epoch),
                    (ToWorker::Release, Some(script)) => script.worker.handle_release(),
                    _ => {}
                }
                self.drain_worker(worker);
            }
        }
    }

    fn drain_leader(&mut self) {
        while let Some(output) = self.leader.poll() {
            match output {
                leader::Output::Store(plan) => {
                    assert_eq!(
                        check(&self.layout, self.stored.as_ref(), &plan),
                        Ok(()),
                        "{plan:?}"
                    );
                    for node in self.runners.keys().cloned().collect::<Vec<_>>() {
                        let input = runner::Input::Plan(plan.clone());
                        self.send(Link::Orders(node.clone()), Message::Runner(node, input));
                    }
                    self.send(Link::Stored, Message::Leader(leader::Input::Stored));
                    self.stored = Some(plan);
                }
                leader::Output::Order(node, order) => {
                    self.send(
                        Link::Orders(node.clone()),
                        Message::Runner(node, runner::Input::Order(order)),
                    );
                }
                leader::Output::Event(event) => self.events.push(event),
            }
        }
    }

    fn drain_runner(&mut self, node: &NodeId) {
        while let Some(output) = self.runners.get_mut(node).and_then(Runner::poll) {
            match output {
                runner::Output::Launch(launch) => {
                    let worker = launch.holder.worker;
                    self.processes.insert(worker, Process { node: node.clone(), script: None });
                    let has_job = runner::Input::Message(worker, ToRunner::Notice(Notice::HasJob));
                    self.send(Link::Exit(worker), Message::Runner(node.clone(), has_job));
                    let connected = runner::Input::Connected(worker);
                    self.send(Link::FromWorker(worker), Message::Runner(node.clone(), connected));
                }
                runner::Output::Signal(worker, signal) => self.end(worker, killed(signal)),
                runner::Output::ToWorker(worker, message) => {
                    self.send(Link::ToWorker(worker), Message::Worker(worker, message));
                }
                runner::Output::ToLeader(worker, notice) => {
                    let input = leader::Input::Notice(worker, notice);
                    self.send(Link::Notices(node.clone()), Message::Leader(input));
                }
                runner::Output::Exit(outcome) => self.outcomes.push(outcome),
                runner::Output::GiveMemory { .. } | runner::Output::DropMemory => {}
            }
        }
    }

    fn drain_worker(&mut self, worker: WorkerId) {
        let Some(Process { node, script: Some(script) }) = self.processes.get_mut(&worker) else {
            return;
        };
        assert!(
            script.state.iter().copied().eq(0..script.state.len() as u64),
            "a step is lost or repeated"
        );
        self.fewest_replicas = script.sizes.drain(..).fold(self.fewest_replicas, usize::min);
        let (node, done) = (node.clone(), script.is_done());
        assert!(
            !done || script.state.len() as u64 == self.scenario.steps,
            "it ends before its last step"
        );
        let notices =
            script.ready.take().into_iter().chain(std::iter::from_fn(|| script.worker.poll()));
        for notice in notices.collect::<Vec<_>>() {
            let input = runner::Input::Message(worker, ToRunner::Notice(notice));
            self.send(Link::FromWorker(worker), Message::Runner(node.clone(), input));
        }
        if done {
            self.end(worker, Exit::Success);
        }
    }

    fn end(&mut self, worker: WorkerId, exit: Exit) {
        let Some(process) = self.processes.remove(&worker) else { return };
        if exit != Exit::Success {
            self.dead.insert(worker);
        }
        self.send(
            Link::Exit(worker),
            Message::Runner(process.node, runner::Input::Exited(worker, exit)),
        );
    }

    fn judge(mut self) -> Run {
        assert!(self.processes.is_empty(), "workers are left behind");
        for (vote, results) in &self.board.outcomes {
            let survivors = results.iter().filter(|(worker, _)| !self.dead.contains(worker));
            let distinct: BTreeSet<bool> = survivors.map(|(_, committed)| *committed).collect();
            assert!(distinct.len() <= 1, "survivors disagree on {vote:?}: {results:?}");
        }
        let outcome = self.outcomes.pop().expect("every runner has ended");
        assert!(self.outcomes.iter().all(|other| *other == outcome));
        Run { outcome, events: self.events, fewest_replicas: self.fewest_replicas }
    }
}
