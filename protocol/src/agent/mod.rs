//! One agent's side of the protocol: it follows the leader that the ledger names, takes over when
//! that one is gone, and passes messages between its runner and whoever leads.
//!
//! The store is not told that a leader lives, so a healthy job does not touch it. A follower that
//! hears nothing writes a doubt there. A leader that lives answers by writing the ledger again,
//! which makes the doubter's compare-and-swap fail.

mod chair;
mod desk;
mod follower;

use std::collections::VecDeque;
use std::sync::Arc;

use self::chair::Chair;
use self::desk::Desk;
use self::follower::Follower;
use crate::{
    Address, FromAgent, Ledger, LinkId, News, Outcome, PairTest, PeerMessage, Plan, Planner,
    Profile, Revision, RunId, Standing, Terms, Time, Timeouts,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// What the store held at some time. It must come after each `Write`, and after every change.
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
    Standing(Option<Standing>),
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
}

enum Role<P> {
    /// The ledger names nobody else, or has not been read yet.
    Seeking {
        since: Time,
        has_bid: bool,
    },
    Following(Follower),
    Leading(Box<Chair<P>>),
    Over,
}

pub struct Agent<P> {
    desk: Desk,
    role: Role<P>,
    planner: P,
    new_run: RunId,
    if_finished: IfFinished,
    /// Of the newest input.
    now: Time,
}

impl<P: Planner + Clone> Agent<P> {
    pub fn new(planner: P, settings: Settings, now: Time) -> Self {
        let Settings { profile, timeouts, new_run, run, plan, store_advice, if_finished } =
            settings;
        let desk = Desk {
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
        Self { desk, role, planner, new_run, if_finished, now }
    }

    pub fn handle(&mut self, input: Input, now: Time) {
        self.now = now;
        let desk = &mut self.desk;
        match (input, &mut self.role) {
            (Input::Accepted(link), Role::Over) => desk.outputs.push_back(Output::HangUp(link)),
            (_, Role::Over) => {}
            (Input::Ledger(ledger), _) => self.on_ledger(ledger, now),
            (Input::Standing(standing), _) => {
                desk.unanswered_reports = desk.unanswered_reports.saturating_sub(1);
                if desk.unanswered_reports == 0 {
                    desk.say_hello(standing);
                }
            }
            (Input::News(news), _) => desk.on_news(news, now),
            (Input::RunnerLeft, _) => {
                (desk.has_runner, desk.unanswered_reports) = (false, 0);
                desk.say_hello(None);
            }
            (input, Role::Leading(chair)) => chair.handle(input, desk, now),
            (Input::Accepted(link), _) => desk.outputs.push_back(Output::HangUp(link)),
            (input, Role::Following(follower)) => follower.handle(input, desk, now),
            (_, Role::Seeking { .. }) => {}
        }
        if let Role::Leading(chair) = &mut self.role {
            chair.settle(&mut self.desk, now);
        } else if self.patience().is_some_and(|deadline| deadline <= now) {
            self.desk.give_up();
        }
        if self.desk.outcome.is_some() {
            self.role = Role::Over;
        }
    }

    pub fn poll(&mut self) -> Option<Output> {
        let output = self.desk.outputs.pop_front();
        if let Some(Output::ToRunner(FromAgent::Event(event))) = &output {
            self.planner.witness(event, self.now);
        }
        output
    }

    /// Takes up a policy that was read again. `terms` have the same layout as before.
    pub fn adopt_policy(&mut self, planner: &P, terms: Terms, checksum: u64) {
        self.planner.adopt_policy(planner);
        (self.desk.me.terms, self.desk.me.policy) = (terms, checksum);
        if let Role::Leading(chair) = &mut self.role {
            chair.adopt_policy(planner, terms);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.role {
            Role::Leading(chair) => chair.deadline(&self.desk),
            Role::Following(follower) => {
                follower.deadline(&self.desk).into_iter().chain(self.patience()).min()
            }
            Role::Seeking { .. } | Role::Over => self.patience(),
        }
    }

    /// How the job has ended, once there is nothing left for this agent to do.
    pub fn outcome(&self) -> Option<&Outcome> {
        self.desk.outcome.as_ref()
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
            Role::Leading(chair) => chair.is_patient(),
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
        let Desk { plan, me, timeouts, in_need, ledger, has_runner, .. } = &self.desk;
        let Some(plan) = plan else { return Some(since + timeouts.meeting) };
        let trains = |node| self.desk.trains_with(node);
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
        let desk = &mut self.desk;
        let Some((revision, ledger)) = seen else {
            if let (Role::Seeking { has_bid: has_bid @ false, .. }, None) =
                (&mut self.role, &desk.ledger)
            {
                *has_bid = true;
                desk.bid();
            }
            return;
        };
        if desk.ledger.as_ref().is_some_and(|(known, _)| *known >= revision) {
            return;
        }
        let before = desk.ledger.replace((revision, ledger.clone())).map(|(_, before)| before);
        let is_same_term =
            before.as_ref().is_some_and(|b| (b.term, &b.leader) == (ledger.term, &ledger.leader));
        let is_mine = ledger.leader == desk.me.contact;
        let is_my_run = ledger.plan().is_some_and(|plan| Some(plan.start.run) == desk.run);
        match (&mut self.role, ledger.ended.clone()) {
            (Role::Leading(chair), _) if is_same_term => chair.on_written(desk, now),
            // The leader tells those that it is linked to, after its last events.
            (Role::Following(follower), Some(_)) if is_same_term && follower.is_in_touch() => {}
            (_, Some(outcome)) if is_my_run || is_same_term => desk.end(outcome),
            (Role::Following(follower), _) if is_same_term => follower.on_answered(desk, now),
            (_, Some(outcome)) => match (outcome, &self.if_finished) {
                (Outcome::Succeeded, IfFinished::Succeed(line)) => {
                    desk.outputs.push_back(Output::ToRunner(FromAgent::Remark(line.clone())));
                    desk.end(Outcome::Succeeded);
                }
                (Outcome::Succeeded, IfFinished::Refuse(why)) => {
                    desk.end(Outcome::BadInput(why.clone()));
                }
                _ => {
                    self.change_role(|_| Role::Seeking { since: now, has_bid: true });
                    self.desk.bid();
                }
            },
            (role, None) if is_mine => {
                let since = if let Role::Following(follower) = role {
                    follower.leaderless_since()
                } else {
                    now
                };
                let predecessor = (before.map(|before| before.leader.node), since);
                let (planner, run) = (self.planner.clone(), self.new_run);
                self.new_run.0 = run.0.wrapping_add(1);
                self.change_role(|desk| {
                    Role::Leading(Box::new(Chair::new(
                        planner,
                        ledger,
                        predecessor,
                        run,
                        desk,
                        now,
                    )))
                });
            }
            (role, None) => {
                desk.deposed += u32::from(matches!(role, Role::Leading(_)));
                let since =
                    if let Role::Following(f) = role { f.out_of_touch_since() } else { None };
                self.change_role(|desk| {
                    Role::Following(Follower::new(since.unwrap_or(now), desk, now))
                });
            }
        }
    }

    fn change_role(&mut self, next: impl FnOnce(&mut Desk) -> Role<P>) {
        if let Role::Leading(chair) = &self.role {
            self.desk.outputs.extend(chair.guests().map(Output::HangUp));
        }
        self.desk.hang_up();
        self.desk.leads = false;
        self.desk.own_messages.clear();
        self.role = next(&mut self.desk);
    }
}
