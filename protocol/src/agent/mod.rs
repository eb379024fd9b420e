//! One agent's side of the protocol: it follows the leader that the ledger names, takes over when
//! that one is gone, and passes messages between its runner and whoever leads.
//!
//! The store is not told that a leader lives, so a healthy job does not touch it. A follower that
//! hears nothing writes a doubt there. A leader that lives answers by writing the ledger again,
//! which makes the doubter's compare-and-swap fail.

mod agent_state;
mod downlink;
mod follower;
mod leader_role;

use std::collections::VecDeque;
use std::sync::Arc;

use self::agent_state::AgentState;
use self::follower::Follower;
use self::leader_role::LeaderRole;
use crate::{
    Address, FromAgent, JobConfig, Ledger, LinkId, News, NodeSnapshot, Outcome, PairTest,
    PeerMessage, Plan, Policy, Profile, Revision, RunId, Time, Timeouts,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// What the store held at some time. It must come after each `Write` and `Read`, and after every
    /// change while the agent `follows_the_ledger`.
    Ledger(Option<(Revision, Ledger)>),
    /// Some agent has written a doubt.
    Doubted,
    /// The answer to `Dial`.
    Connected(LinkId),
    /// Another agent has connected. The caller numbers these from `FIRST_GUEST` up.
    Accepted(LinkId),
    Message(LinkId, PeerMessage),
    /// A link has closed, or a dial has failed. `refused` if nothing listens at that address.
    Closed {
        link: LinkId,
        refused: bool,
    },
    /// The runner's answer to `FromAgent::Report`.
    NodeSnapshot(Option<NodeSnapshot>),
    News(News),
    /// The runner has gone, and the agent stays until the job ends.
    RunnerLeft,
    /// The time that `deadline` gave has come.
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Compare and swap, until the store has answered or the next `Write` comes.
    Write {
        expected: Option<Revision>,
        ledger: Ledger,
    },
    /// Write a doubt, until the store has answered.
    Doubt,
    /// Read the ledger once, even if it is not followed.
    Read,
    Dial(LinkId, Address),
    Send(LinkId, PeerMessage),
    HangUp(LinkId),
    ToRunner(FromAgent),
    /// Record the intent to come back for this block, and run the reboot action.
    Reboot(RunId, u32),
    /// Run the node check, and answer with `News::Checked`.
    Check,
    /// Answer with `News::Paired`.
    Pair(PairTest),
}

/// The links that an agent opens itself have lower numbers.
pub const FIRST_GUEST: LinkId = LinkId(1 << 63);

/// With more nodes than this, a job spares its leader and its store at the price of some delay.
/// Notices and events go in batches, and a node that hears the leader does not read each plan from
/// the store as well.
pub const LARGE_JOB: u32 = 64;
/// The most threads that read and write an agent's links, with a core for each.
pub const LINK_THREADS: usize = 8;

/// What a node does that is new to its job, and finds that the job has succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IfFinished {
    BeginAnew,
    /// It says this, and ends with success.
    Succeed(String),
    Refuse(String),
}

pub struct Settings {
    pub profile: Profile,
    pub timeouts: Timeouts,
    /// A random number, for a run that this agent begins.
    pub new_run: RunId,
    /// The run that the node was part of before the agent started, and the runner's newest plan.
    pub run: Option<RunId>,
    pub plan: Option<Plan>,
    /// What to tell the user if the store stays away: its name, and what would help.
    pub store_advice: String,
    pub if_finished: IfFinished,
    /// See `LARGE_JOB`.
    pub is_large: bool,
}

enum Role<P> {
    /// The ledger names nobody else, or has not been read yet.
    Seeking {
        since: Time,
        has_bid: bool,
    },
    Following(Follower),
    Leading(Box<LeaderRole<P>>),
    Over,
}

pub struct Agent<P> {
    agent_state: AgentState,
    role: Role<P>,
    policy: P,
    new_run: RunId,
    if_finished: IfFinished,
    /// Of the newest input.
    now: Time,
}

impl<P: Policy + Clone> Agent<P> {
    pub fn new(policy: P, settings: Settings, now: Time) -> Self {
        let Settings { profile, timeouts, new_run, run, plan, store_advice, if_finished, is_large } =
            settings;
        let agent_state = AgentState {
            me: profile,
            timeouts,
            store_advice,
            ledger: None,
            run: plan.as_ref().map(|plan| plan.start.run).or(run),
            in_need: plan.as_ref().map(|_| now),
            plan: plan.map(Arc::new),
            uplink: None,
            is_asking: false,
            unanswered_reports: 0,
            store_answers: false,
            has_runner: true,
            lasting: Vec::new(),
            unsent: Vec::new(),
            is_large,
            held: None,
            draining: Vec::new(),
            entered: None,
            deposed: 0,
            links: 0,
            outcome: None,
            own_messages: VecDeque::new(),
            leads: false,
            outputs: VecDeque::new(),
        };
        let role = Role::Seeking { since: now, has_bid: false };
        Self { agent_state, role, policy, new_run, if_finished, now }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        self.now = now;
        let agent_state = &mut self.agent_state;
        match (input, &mut self.role) {
            (Input::Accepted(link), Role::Over) => {
                agent_state.outputs.push_back(Output::HangUp(link))
            }
            (_, Role::Over) => {}
            (Input::Ledger(ledger), _) => {
                self.on_ledger(ledger, now);
                if let Role::Following(follower) = &mut self.role {
                    follower.on_read();
                }
            }
            (Input::NodeSnapshot(node_snapshot), _) => {
                agent_state.unanswered_reports = agent_state.unanswered_reports.saturating_sub(1);
                if agent_state.unanswered_reports == 0 {
                    agent_state.say_hello(node_snapshot);
                }
            }
            (Input::News(news), _) => agent_state.on_news(news, now),
            (Input::RunnerLeft, _) => {
                agent_state.send_held();
                (agent_state.has_runner, agent_state.unanswered_reports) = (false, 0);
                agent_state.say_hello(None);
            }
            (input, Role::Leading(leader_role)) => leader_role.handle(input, agent_state, now),
            (Input::Accepted(link), _) => agent_state.outputs.push_back(Output::HangUp(link)),
            (input, Role::Following(follower)) => follower.handle(input, agent_state, now),
            (_, Role::Seeking { .. }) => {}
        }
        if let Role::Leading(leader_role) = &mut self.role {
            leader_role.settle(&mut self.agent_state, now);
        } else if self.patience().is_some_and(|deadline| deadline <= now) {
            self.agent_state.give_up();
        }
        if self.agent_state.outcome.is_some() {
            self.role = Role::Over;
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        let output = self.agent_state.outputs.pop_front();
        if let Some(Output::ToRunner(FromAgent::Event(event))) = &output {
            self.policy.witness(event, self.now);
        }
        output
    }

    /// Takes up a policy that was read again. `job_config` has the same layout as before.
    pub fn adopt_policy(&mut self, policy: &P, job_config: JobConfig, checksum: u64) {
        self.policy.adopt_policy(policy);
        (self.agent_state.me.job_config, self.agent_state.me.policy) = (job_config, checksum);
        if let Role::Leading(leader_role) = &mut self.role {
            leader_role.adopt_policy(policy, job_config);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.role {
            Role::Leading(leader_role) => leader_role.deadline(&self.agent_state),
            Role::Following(follower) => {
                follower.deadline(&self.agent_state).into_iter().chain(self.patience()).min()
            }
            Role::Seeking { .. } | Role::Over => self.patience(),
        }
    }

    /// How the job has ended, once there is nothing left for this agent to do.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.agent_state.outcome.as_ref()
    }

    /// If not, it needs to hear only of doubts. A new leader raises one, so that all read its name.
    pub fn follows_the_ledger(&self) -> bool {
        !(self.agent_state.is_large && matches!(&self.role, Role::Following(it) if it.is_at_ease()))
    }

    pub fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    pub fn has_leader(&self) -> bool {
        self.is_leading() || matches!(&self.role, Role::Following(it) if it.is_in_touch())
    }

    /// Whether the job has a node that may pause for longer than `Timeouts::node`.
    pub fn is_patient(&self) -> bool {
        match &self.role {
            Role::Leading(leader_role) => leader_role.is_patient(),
            Role::Following(follower) => follower.is_patient(),
            Role::Seeking { .. } | Role::Over => false,
        }
    }

    /// When a node without a leader ends. While its workers need none, it does not.
    fn patience(&self) -> Option<Time> {
        let since = match &self.role {
            Role::Seeking { since, .. } => *since,
            Role::Following(follower) => follower.out_of_touch_since()?,
            Role::Leading(_) | Role::Over => return None,
        };
        let AgentState { plan, me, timeouts, in_need, ledger, has_runner, .. } = &self.agent_state;
        let Some(plan) = plan else { return Some(since + timeouts.rendezvous) };
        let trains = |node| self.agent_state.trains_with(node);
        let leader = ledger.as_ref().map(|(_, ledger)| &ledger.leader.node);
        let needs_none = *has_runner && trains(&me.contact.node) && !leader.is_some_and(trains);
        match in_need {
            _ if !needs_none => Some(since + timeouts.store),
            Some(in_need) => Some(since.max(*in_need) + timeouts.store),
            // The workers wait for a node that may be the store's host, in its reboot.
            None => plan.hold.then(|| since + timeouts.store.max(timeouts.reboot)),
        }
    }

    fn on_ledger(&mut self, seen: Option<(Revision, Ledger)>, now: Time) {
        let agent_state = &mut self.agent_state;
        let Some((revision, ledger)) = seen else {
            if let (Role::Seeking { has_bid: has_bid @ false, .. }, None) =
                (&mut self.role, &agent_state.ledger)
            {
                *has_bid = true;
                agent_state.bid();
            }
            return;
        };
        if agent_state.ledger.as_ref().is_some_and(|(known, _)| *known >= revision) {
            return;
        }
        let before =
            agent_state.ledger.replace((revision, ledger.clone())).map(|(_, before)| before);
        let is_same_term =
            before.as_ref().is_some_and(|b| (b.term, &b.leader) == (ledger.term, &ledger.leader));
        let is_mine = ledger.leader == agent_state.me.contact;
        let is_my_run = ledger.plan().is_some_and(|plan| Some(plan.start.run) == agent_state.run);
        match (&mut self.role, ledger.ended.clone()) {
            (Role::Leading(leader_role), _) if is_same_term => {
                leader_role.on_written(agent_state, now)
            }
            // The leader tells those that it is linked to, after its last events.
            (Role::Following(follower), Some(_)) if is_same_term && follower.is_in_touch() => {}
            (_, Some(outcome)) if is_my_run || is_same_term => agent_state.end(outcome),
            (Role::Following(follower), _) if is_same_term => {
                follower.on_answered(agent_state, now)
            }
            (_, Some(outcome)) => match (outcome, &self.if_finished) {
                (Outcome::Succeeded, IfFinished::Succeed(line)) => {
                    agent_state
                        .outputs
                        .push_back(Output::ToRunner(FromAgent::Remark(line.clone())));
                    agent_state.end(Outcome::Succeeded);
                }
                (Outcome::Succeeded, IfFinished::Refuse(why)) => {
                    agent_state.end(Outcome::BadInput(why.clone()));
                }
                _ => {
                    self.change_role(|_| Role::Seeking { since: now, has_bid: true });
                    self.agent_state.bid();
                }
            },
            (role, None) if is_mine => {
                let since = if let Role::Following(follower) = role {
                    follower.leaderless_since()
                } else {
                    now
                };
                let predecessor = (before.map(|before| before.leader.node), since);
                let (policy, run) = (self.policy.clone(), self.new_run);
                self.new_run.0 = run.0.wrapping_add(1);
                self.change_role(|agent_state| {
                    Role::Leading(Box::new(LeaderRole::new(
                        policy,
                        ledger,
                        predecessor,
                        run,
                        agent_state,
                        now,
                    )))
                });
            }
            (role, None) => {
                agent_state.deposed += u32::from(matches!(role, Role::Leading(_)));
                let since =
                    if let Role::Following(f) = role { f.out_of_touch_since() } else { None };
                self.change_role(|agent_state| {
                    Role::Following(Follower::new(since.unwrap_or(now), agent_state, now))
                });
            }
        }
    }

    fn change_role(&mut self, next: impl FnOnce(&mut AgentState) -> Role<P>) {
        if let Role::Leading(leader_role) = &mut self.role {
            leader_role.hang_up_on_all(&mut self.agent_state);
        }
        self.agent_state.hang_up();
        self.agent_state.leads = false;
        self.agent_state.own_messages.clear();
        self.role = next(&mut self.agent_state);
    }
}
