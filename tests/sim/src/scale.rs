//! One agent that leads a very large job, with the other nodes' messages made up. It counts what
//! the loss of a node and its replacement by a spare cost that agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reknit_policies::PolicyPlanner;
use reknit_protocol::agent::{Agent, FIRST_GUEST, IfFinished, Input, Output, Settings};
use reknit_protocol::{
    Action, Address, Commit, Contact, FromAgent, Hello, Holder, JobConfig, Ledger, LinkId, News,
    NodeId, Notice, Order, PeerMessage, Plan, Profile, Revision, Round, RunId, Tally, Time,
    Timeouts,
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// From the last answer to the halt until the plan is checked and packed for the store.
    pub planning: Duration,
    /// All of the agent's work from the loss until the spare's workers have entered.
    pub work: Duration,
    /// To and from the leader.
    pub messages: u64,
    pub writes: u64,
    pub stored_bytes: usize,
    pub largest_write: usize,
}

struct Cluster {
    agent: Agent<PolicyPlanner>,
    revision: u64,
    plan: Plan,
    stored: Option<Arc<Plan>>,
    unanswered: Option<Ledger>,
    joiners: Vec<Holder>,
    cost: Cost,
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

pub fn lose_a_node(nodes: u32, seats: u32) -> Cost {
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
    };
    let agent =
        Agent::new(PolicyPlanner::new(job_config, Default::default()), settings, Time::ZERO);
    let (plan, cost) = (Plan::default(), Cost::default());
    let mut cluster = Cluster {
        agent,
        revision: 0,
        plan,
        stored: None,
        unanswered: None,
        joiners: Vec::new(),
        cost,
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
            draining: Vec::new(),
        };
        cluster.give(Input::Accepted(link(index)));
        cluster.give(Input::Message(link(index), PeerMessage::Hello(Box::new(hello))));
        cluster.answer_the_write();
    }
    cluster.all_say(&Notice::Entered(cluster.plan.epoch));

    cluster.cost = Cost::default();
    let (victim, epoch) = (nodes / 2, cluster.plan.epoch);
    cluster.give(Input::Closed { link: link(victim), refused: false });
    cluster.plan.members.retain(|holder| index_of(holder) != victim);
    let tally = Tally { sums: [("loss".into(), (1.0, 1))].into(), facts: Vec::new() };
    let commit = Commit { number: 9, next_step: 8, round: Round::Step(7), planned: None, tally };
    cluster.all_say(&Notice::Halted { epoch, commit: Some(commit) });
    let planning = cluster.cost.planning;
    cluster.answer_the_write();
    cluster.all_say(&Notice::Switched(cluster.plan.epoch));
    cluster.all_say(&Notice::Stepped { epoch: cluster.plan.epoch, step: 8 });
    for joiner in std::mem::take(&mut cluster.joiners) {
        cluster.say(&joiner, Notice::Ready);
    }
    // Joiners that were not ready for the first plan enter by a second.
    while cluster.unanswered.is_some() {
        cluster.answer_the_write();
        cluster.all_say(&Notice::Switched(cluster.plan.epoch));
        cluster.all_say(&Notice::Entered(cluster.plan.epoch));
    }
    assert_eq!(cluster.plan.members.len() as u32, nodes * seats, "the job is whole again");
    Cost { planning, ..cluster.cost }
}

fn link(index: u32) -> LinkId {
    LinkId(FIRST_GUEST.0 + u64::from(index))
}

fn index_of(holder: &Holder) -> u32 {
    holder.node.as_str()["pretraining-worker-".len()..][..5].parse().expect("a name from `profile`")
}

impl Cluster {
    fn give(&mut self, input: Input) {
        self.cost.messages += u64::from(matches!(input, Input::Message(..)));
        let began = Instant::now();
        self.agent.handle(input, Time::ZERO);
        while let Some(output) = self.agent.poll() {
            match output {
                Output::Write { ledger, .. } => {
                    if let Some(plan) = ledger.plan() {
                        assert_eq!(reknit_policies::check(self.stored.as_deref(), plan), Ok(()));
                    }
                    let bytes = ledger.encode().len();
                    self.cost.planning = began.elapsed();
                    self.cost.writes += 1;
                    self.cost.stored_bytes += bytes;
                    self.cost.largest_write = self.cost.largest_write.max(bytes);
                    self.unanswered = Some(ledger);
                }
                Output::Send(_, message) => {
                    self.cost.messages += 1;
                    if let PeerMessage::ToNode(FromAgent::Order(Order::Join(holder, _))) = message {
                        self.joiners.push(holder);
                    }
                }
                _ => {}
            }
        }
        self.cost.work += began.elapsed();
    }

    fn answer_the_write(&mut self) {
        let Some(ledger) = self.unanswered.take() else { return };
        self.plan = ledger.plan().cloned().unwrap_or_default();
        self.stored = ledger.plans.last().cloned();
        self.revision += 1;
        self.give(Input::Ledger(Some((Revision(self.revision), ledger))));
    }

    fn say(&mut self, holder: &Holder, notice: Notice) {
        let news = News::Notice(holder.worker, notice);
        self.give(match index_of(holder) {
            0 => Input::News(news),
            index => Input::Message(link(index), PeerMessage::ToLeader(news)),
        });
    }

    fn all_say(&mut self, notice: &Notice) {
        self.plan.members.clone().iter().for_each(|holder| self.say(holder, notice.clone()));
    }
}
