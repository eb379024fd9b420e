//! The made-up cluster: links that keep order but not pace, processes, and a hand that kills.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use reknit_policies::{Layout, Policy, PolicyPlanner, check};
use reknit_protocol::agent::{self, Agent};
use reknit_protocol::leader::{self, Leader, Timeouts};
use reknit_protocol::{
    Action, Event, Exit, NodeId, Notice, Outcome, Plan, Signal, Time, ToAgent, ToWorker, Welcome,
    WorkerId,
};

use crate::script::{Board, Script};

const MAX_MOVES: u32 = 2_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub nodes: u32,
    pub seats_per_node: u32,
    pub replica_size: u32,
    pub on_failure: Action,
    pub steps: u64,
    pub kills: u32,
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
    Store(NodeId),
    Stored,
    Orders(NodeId),
    Notices(NodeId),
    /// An exit is seen on a pidfd, and may overtake what the worker wrote to its socket.
    Exit(WorkerId),
    FromWorker(WorkerId),
    ToWorker(WorkerId),
}

enum Message {
    Leader(leader::Input),
    Agent(NodeId, agent::Input),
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
    agents: BTreeMap<NodeId, Agent>,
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
    let policy = Policy { on_failure: scenario.on_failure, max_restarts: scenario.kills };
    let timeouts = Timeouts { halt: Duration::from_secs(5), join: Duration::from_secs(60) };
    let agent = |node: NodeId| (node.clone(), Agent::new(node, Duration::from_secs(30)));
    let mut world = World {
        scenario,
        rng: fastrand::Rng::with_seed(seed),
        leader: Leader::new(PolicyPlanner::new(layout.clone(), policy), timeouts),
        layout,
        agents: nodes.into_iter().map(|(node, _)| agent(node)).collect(),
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
    let mut kills = scenario.kills;
    // Some seeds kill in bursts that land inside recoveries, and others leave time between.
    let gap = 1 << world.rng.u32(4..11);
    for moves in 0.. {
        assert!(moves < MAX_MOVES, "the job hangs: {:#?}", world.events);
        if world.outcomes.len() == world.agents.len() {
            break;
        }
        let closed = world.events.last() == Some(&Event::LoopClosed);
        kills *= u32::from(!closed);
        if kills > 0 && world.rng.u32(..gap) == 0 {
            kills -= 1;
            let victim = world.rng.choice(world.processes.keys().copied());
            victim.into_iter().for_each(|victim| world.end(victim, Exit::Signal(Signal(9))));
        } else {
            world.make_a_move();
        }
    }
    world.judge()
}

impl World {
    fn make_a_move(&mut self) {
        let pick = self.rng.usize(..(self.links.len() + self.processes.len()).max(1));
        if let Some(link) = self.links.keys().nth(pick).cloned() {
            let queue = self.links.get_mut(&link).expect("just found");
            let message = queue.pop_front().expect("empty links are removed");
            if queue.is_empty() {
                self.links.remove(&link);
            }
            self.deliver(message);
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
            Message::Agent(node, input) => {
                self.agents.get_mut(&node).expect("a known node").handle(input, Time::ZERO);
                self.drain_agent(&node);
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
                    for node in self.agents.keys().cloned().collect::<Vec<_>>() {
                        let input = agent::Input::Plan(plan.clone());
                        self.send(Link::Store(node.clone()), Message::Agent(node, input));
                    }
                    self.send(Link::Stored, Message::Leader(leader::Input::Stored));
                    self.stored = Some(plan);
                }
                leader::Output::Order(node, order) => {
                    self.send(
                        Link::Orders(node.clone()),
                        Message::Agent(node, agent::Input::Order(order)),
                    );
                }
                leader::Output::Event(event) => self.events.push(event),
            }
        }
    }

    fn drain_agent(&mut self, node: &NodeId) {
        while let Some(output) = self.agents.get_mut(node).and_then(Agent::poll) {
            match output {
                agent::Output::Launch(launch) => {
                    let worker = launch.holder.worker;
                    self.processes.insert(worker, Process { node: node.clone(), script: None });
                    let has_job = agent::Input::Message(worker, ToAgent::Notice(Notice::HasJob));
                    self.send(Link::Exit(worker), Message::Agent(node.clone(), has_job));
                    let connected = agent::Input::Connected(worker);
                    self.send(Link::FromWorker(worker), Message::Agent(node.clone(), connected));
                }
                agent::Output::Signal(worker, signal) => self.end(worker, Exit::Signal(signal)),
                agent::Output::ToWorker(worker, message) => {
                    self.send(Link::ToWorker(worker), Message::Worker(worker, message));
                }
                agent::Output::ToLeader(worker, notice) => {
                    let input = leader::Input::Notice(worker, notice);
                    self.send(Link::Notices(node.clone()), Message::Leader(input));
                }
                agent::Output::Exit(outcome) => self.outcomes.push(outcome),
                agent::Output::GiveMemory { .. } | agent::Output::DropMemory => {}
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
            let input = agent::Input::Message(worker, ToAgent::Notice(notice));
            self.send(Link::FromWorker(worker), Message::Agent(node.clone(), input));
        }
        if done {
            self.end(worker, Exit::Code(0));
        }
    }

    fn end(&mut self, worker: WorkerId, exit: Exit) {
        let Some(process) = self.processes.remove(&worker) else { return };
        if exit != Exit::Code(0) {
            self.dead.insert(worker);
        }
        self.send(
            Link::Exit(worker),
            Message::Agent(process.node, agent::Input::Exited(worker, exit)),
        );
    }

    fn judge(mut self) -> Run {
        assert!(self.processes.is_empty(), "workers are left behind");
        for (vote, results) in &self.board.outcomes {
            let survivors = results.iter().filter(|(worker, _)| !self.dead.contains(worker));
            let distinct: BTreeSet<bool> = survivors.map(|(_, committed)| *committed).collect();
            assert!(distinct.len() <= 1, "survivors disagree on {vote:?}: {results:?}");
        }
        let outcome = self.outcomes.pop().expect("every agent has ended");
        assert!(self.outcomes.iter().all(|other| *other == outcome));
        Run { outcome, events: self.events, fewest_replicas: self.fewest_replicas }
    }
}
