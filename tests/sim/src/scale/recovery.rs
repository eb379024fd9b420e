//! The loss of a node and its replacement by a spare, under one real agent that leads.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_policies::PolicyPlanner;
use reknit_protocol::agent::{
    Agent, FIRST_GUEST, IfFinished, Input, LARGE_JOB, LINK_THREADS, Output, Settings,
};
use reknit_protocol::{
    Action, Address, Commit, Contact, FromAgent, Hello, Holder, JobConfig, Ledger, LinkId, News,
    NodeId, Notice, Order, PeerMessage, Plan, PlanChange, Profile, Revision, Round, RunId, Tally,
    Time, Timeouts, ToWorker, wire,
};

use super::{Costs, ONE_WAY, OVERHEAD, on_the_wire};

/// How long a node is taken to need for a halt, from its agent to its workers and back.
const TO_HALT: Duration = Duration::from_millis(5);
/// How long the store is taken to need for a write, beyond its bytes.
const TO_STORE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Recovery {
    /// From the loss until every rank has the next plan.
    pub time: Duration,
    /// The parts of that in which the leader computes, and in which a node hands the plan on.
    pub computing: Duration,
    pub handing_on: Duration,
    /// The rest are until the spare's workers have entered. These are the leader's reads and writes.
    pub messages: u64,
    /// What the leader sends, also to the store. No other node sends as much.
    pub bytes: usize,
    pub largest_write: usize,
}

struct Cluster {
    agent: Agent<PolicyPlanner>,
    costs: Costs,
    revision: u64,
    plan: Arc<Plan>,
    stored: Option<Arc<Plan>>,
    /// With the time of the store's answer.
    unanswered: Option<(Ledger, Time)>,
    joiners: Vec<Holder>,
    change: Option<Arc<PlanChange>>,
    /// When the leader's thread is free, those of its links, and its network card.
    now: Time,
    threads: [Time; LINK_THREADS],
    card: Time,
    /// When each link's newest message arrives.
    arrivals: BTreeMap<LinkId, Time>,
    cost: Recovery,
}

/// Names and addresses are as long as those of a Kubernetes job.
fn profile(index: u32, seats: u32, job_config: JobConfig) -> Profile {
    let contact = Contact {
        node: NodeId::new(&format!("pretraining-worker-{index:05}/9f3c")),
        address: Address {
            host: format!("10.244.{}.{}", 100 + index / 128, 100 + index % 128),
            port: 40_000,
        },
        data_port: 40_001,
        instance: u32::MAX - index,
    };
    Profile { contact, seats, wants: None, job_config, can_reboot: false, policy: 0 }
}

pub fn lose_a_node(nodes: u32, seats: u32, costs: Costs) -> Recovery {
    let (on_failure, during_reboot) = (Action::Auto, Action::Auto);
    let job_config = JobConfig {
        min_nodes: nodes,
        max_nodes: nodes,
        on_failure,
        during_reboot,
        max_restarts: None,
        mesh: Default::default(),
        only_checks: false,
    };
    let settings = Settings {
        profile: profile(0, seats, job_config),
        timeouts: Timeouts::default(),
        new_run: RunId(u64::MAX),
        run: None,
        plan: None,
        store_advice: String::new(),
        if_finished: IfFinished::BeginAnew,
        is_large: nodes > LARGE_JOB,
    };
    let agent =
        Agent::new(PolicyPlanner::new(job_config, Default::default()), settings, Time::ZERO);
    let mut cluster = Cluster {
        agent,
        costs,
        revision: 0,
        plan: Arc::default(),
        stored: None,
        unanswered: None,
        joiners: Vec::new(),
        change: None,
        now: Time::ZERO,
        threads: Default::default(),
        card: Time::ZERO,
        arrivals: BTreeMap::new(),
        cost: Recovery::default(),
    };
    cluster.give(Input::Ledger(None));
    cluster.answer_the_write();
    cluster.give(Input::NodeSnapshot(None));
    for index in 1..=nodes {
        let hello = Hello {
            leader: (0, u32::MAX),
            profile: profile(index, seats, job_config),
            node_snapshot: None,
            news: Vec::new(),
            plan: None,
            draining: Vec::new(),
        };
        cluster.give(Input::Accepted(link(index)));
        cluster.give(Input::Message(link(index), PeerMessage::Hello(Box::new(hello))));
        cluster.answer_the_write();
    }
    cluster.all_say(&Notice::Entered(cluster.plan.epoch));

    let (victim, before) = (nodes / 2, Arc::clone(&cluster.plan));
    (cluster.cost, cluster.now, cluster.threads, cluster.card) = Default::default();
    cluster.arrivals.clear();
    cluster.give(Input::Closed { link: link(victim), refused: false });
    Arc::make_mut(&mut cluster.plan).members.retain(|holder| index_of(holder) != victim);
    let tally = Tally { sums: [("loss".into(), (1.0, 1))].into(), facts: Vec::new() };
    let commit = Commit { number: 9, next_step: 8, round: Round::Step(7), planned: None, tally };
    cluster.all_say(&Notice::Halted { epoch: before.epoch, commit: Some(commit) });
    cluster.answer_the_write();
    let change = cluster.change.take().expect("the plan travels as a change");
    let (computing, handing_on) = (cluster.cost.computing, hand_on(&change, &before, seats));
    let time = cluster.arrivals.values().copied().max().unwrap_or_default() + handing_on;
    cluster.all_say(&Notice::Switched(cluster.plan.epoch));
    cluster.all_say(&Notice::Stepped { epoch: cluster.plan.epoch, step: 8 });
    for joiner in std::mem::take(&mut cluster.joiners) {
        cluster.say(&[joiner], &Notice::Ready);
    }
    // Joiners that were not ready for the first plan enter by a second.
    while cluster.unanswered.is_some() {
        cluster.answer_the_write();
        cluster.all_say(&Notice::Switched(cluster.plan.epoch));
        cluster.all_say(&Notice::Entered(cluster.plan.epoch));
    }
    assert_eq!(cluster.plan.members.len() as u32, nodes * seats, "the job is whole again");
    Recovery { time, computing, handing_on, ..cluster.cost }
}

/// What a node's agent, its runner and its last worker do with a plan, one after another.
fn hand_on(change: &PlanChange, before: &Plan, seats: u32) -> Duration {
    let began = Instant::now();
    let plan = FromAgent::Plan(change.apply(before).expect("it has the base").into());
    let Ok(FromAgent::Plan(plan)) = wire::decode(&wire::encode(&plan).expect("it fits")) else {
        unreachable!("it is a plan")
    };
    let frame = wire::encode(&ToWorker::Plan(plan)).expect("it fits");
    // The copies into each worker's socket.
    let last = (0..seats).map(|_| black_box(frame.clone())).reduce(|_, it| it).unwrap_or_default();
    wire::decode::<ToWorker>(&last).expect("it is a plan");
    began.elapsed()
}

fn link(index: u32) -> LinkId {
    LinkId(FIRST_GUEST.0 + u64::from(index))
}

fn index_of(holder: &Holder) -> u32 {
    holder.node.as_str()["pretraining-worker-".len()..][..5].parse().expect("a name from `profile`")
}

impl Cluster {
    fn give(&mut self, input: Input) {
        let (began, mut writes, mut to_store) =
            (Instant::now(), Vec::<(LinkId, usize)>::new(), None);
        self.agent.handle(input, Time::ZERO);
        while let Some(output) = self.agent.poll() {
            match output {
                Output::Write { ledger, .. } => {
                    if let Some(plan) = ledger.plan() {
                        assert_eq!(reknit_policies::check(self.stored.as_deref(), plan), Ok(()));
                    }
                    to_store = Some((ledger.encode().len(), ledger));
                }
                // The first plan goes whole to every node, and is no part of a recovery.
                Output::Send(_, PeerMessage::ToNode(FromAgent::Plan(plan)))
                    if plan.epoch.0 == 0 => {}
                Output::Send(link, message) => {
                    writes.push((link, wire::frame(&message).expect("it fits").len()));
                    match message {
                        PeerMessage::ToNode(FromAgent::Order(Order::Join(holder, _))) => {
                            self.joiners.push(holder)
                        }
                        PeerMessage::PlanChange(change) => self.change = Some(change),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        self.cost.computing += began.elapsed();
        self.now += began.elapsed();
        // What an input brings about for one link goes out in one write.
        writes.sort_by_key(|(link, _)| *link);
        for together in writes.chunk_by(|a, b| a.0 == b.0) {
            let arrival = self.write(together[0].0, together.iter().map(|(_, bytes)| bytes).sum());
            self.arrivals.insert(together[0].0, arrival);
        }
        if let Some((bytes, ledger)) = to_store {
            self.cost.largest_write = self.cost.largest_write.max(bytes);
            self.unanswered = Some((ledger, self.write(LinkId(0), bytes) + TO_STORE + ONE_WAY));
        }
    }

    /// Gives the time at which it arrives.
    fn write(&mut self, link: LinkId, bytes: usize) -> Time {
        self.cost.messages += 1;
        self.cost.bytes += bytes + OVERHEAD;
        self.now += self.costs.at_the_leader;
        self.card = self.card.max(self.pass(link, self.now)) + on_the_wire(bytes);
        self.card + ONE_WAY
    }

    /// Gives the time at which the link's thread is done with a message that it has got then.
    fn pass(&mut self, link: LinkId, time: Time) -> Time {
        let thread = &mut self.threads[link.0 as usize % LINK_THREADS];
        *thread = time.max(*thread) + self.costs.on_a_link;
        *thread
    }

    fn answer_the_write(&mut self) {
        let Some((ledger, time)) = self.unanswered.take() else { return };
        self.stored = ledger.plans.last().cloned();
        self.plan = self.stored.clone().unwrap_or_default();
        (self.revision, self.now) = (self.revision + 1, self.now.max(time));
        self.give(Input::Ledger(Some((Revision(self.revision), ledger))));
    }

    /// For workers of one node, in answer to its newest message.
    fn say(&mut self, holders: &[Holder], notice: &Notice) {
        let (index, workers) = (index_of(&holders[0]), holders.iter().map(|it| it.worker));
        if index == 0 {
            return workers.for_each(|it| self.give(Input::News(News::Notice(it, notice.clone()))));
        }
        let message = PeerMessage::Notices(vec![(notice.clone(), workers.collect())]);
        let asked = self.arrivals.get(&link(index)).copied().unwrap_or_default();
        let read = self.pass(link(index), asked + TO_HALT + ONE_WAY);
        self.now = self.now.max(read) + self.costs.at_the_leader;
        self.cost.messages += 1;
        self.give(Input::Message(link(index), message));
    }

    fn all_say(&mut self, notice: &Notice) {
        let plan = Arc::clone(&self.plan);
        plan.members.chunk_by(|a, b| a.node == b.node).for_each(|node| self.say(node, notice));
    }
}
