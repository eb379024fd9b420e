//! What an agent knows and has to say whatever its role: the ledger, the runner, and the uplink.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Output;
use crate::messages::Notices;
use crate::{
    Epoch, Event, FromAgent, Hello, Ledger, LinkId, News, NodeChange, NodeId, NodeSnapshot, Notice,
    Order, Outcome, PeerMessage, Plan, Profile, Revision, RunId, Time, Timeouts, WorkerId,
};

const MAX_UNSENT: usize = 16;
/// How long a notice waits for those of the node's other workers.
const HOLD: Duration = Duration::from_millis(5);

pub(super) struct AgentState {
    pub(super) me: Profile,
    pub(super) timeouts: Timeouts,
    pub(super) store_advice: String,
    pub(super) ledger: Option<(Revision, Ledger)>,
    pub(super) run: Option<RunId>,
    /// The newest plan that the runner was given.
    pub(super) plan: Option<Arc<Plan>>,
    /// The link to the leader, and whether hello was said on it.
    pub(super) uplink: Option<(LinkId, bool)>,
    /// The uplink is open, and waits for the runner's snapshot.
    pub(super) is_asking: bool,
    pub(super) unanswered_reports: u32,
    /// The store has been heard from since the leader last was.
    pub(super) store_answers: bool,
    pub(super) has_runner: bool,
    /// News that every new leader must hear, and that no snapshot holds.
    pub(super) lasting: Vec<News>,
    /// Warnings of health that have come while no leader was there to hear them.
    pub(super) unsent: Vec<News>,
    pub(super) is_large: bool,
    /// Notices that wait for those of the other workers, and until when.
    pub(super) held: Option<(Time, Notices)>,
    pub(super) draining: Vec<NodeId>,
    /// The newest epoch that a worker here has entered.
    pub(super) entered: Option<Epoch>,
    /// Since when this node has needed a leader's answer and had no leader.
    pub(super) in_need: Option<Time>,
    /// Each loss of the lead makes it slower to bid, and each plan that it gets undoes one.
    pub(super) deposed: u32,
    pub(super) links: u64,
    pub(super) outcome: Option<Outcome>,
    pub(super) leads: bool,
    /// What its node has said on the uplink while this agent leads.
    pub(super) own_messages: VecDeque<(LinkId, PeerMessage)>,
    pub(super) outputs: VecDeque<Output>,
}

impl AgentState {
    /// Tries to take the lead, on the ledger as it was last seen.
    pub(super) fn bid(&mut self) {
        let known = self.ledger.as_ref().map(|(_, ledger)| ledger);
        let plans = match known {
            Some(ledger) if ledger.ended.is_none() => ledger.plans.clone(),
            // The only node of a job has a store that dies with its agent.
            None if self.me.job_config.max_nodes == 1 => self.plan.clone().into_iter().collect(),
            _ => Vec::new(),
        };
        let term = known.map_or(0, |ledger| ledger.term.wrapping_add(1));
        self.write(Ledger { term, leader: self.me.contact.clone(), plans, ended: None });
    }

    pub(super) fn write(&mut self, ledger: Ledger) {
        let expected = self.ledger.as_ref().map(|(revision, _)| *revision);
        self.outputs.push_back(Output::Write { expected, ledger });
    }

    pub(super) fn new_uplink(&mut self) -> LinkId {
        self.hang_up();
        self.links += 1;
        self.uplink = Some((LinkId(self.links), false));
        LinkId(self.links)
    }

    pub(super) fn hang_up(&mut self) {
        (self.is_asking, self.held) = (false, None);
        self.outputs.extend(self.uplink.take().map(|(link, _)| Output::HangUp(link)));
    }

    pub(super) fn is_uplink(&self, link: LinkId) -> bool {
        self.uplink.is_some_and(|(uplink, _)| uplink == link)
    }

    /// Asks the runner for what the hello must hold. News until its answer is part of that.
    pub(super) fn ask_node_snapshot(&mut self) {
        self.is_asking = true;
        if self.has_runner {
            self.unanswered_reports += 1;
            self.outputs.push_back(Output::ToRunner(FromAgent::Report));
        } else {
            self.say_hello(None);
        }
    }

    pub(super) fn say_hello(&mut self, node_snapshot: Option<NodeSnapshot>) {
        let (Some((link, greeted @ false)), Some((_, ledger))) = (&mut self.uplink, &self.ledger)
        else {
            return;
        };
        if !std::mem::take(&mut self.is_asking) {
            return;
        }
        *greeted = true;
        let leader = (ledger.term, ledger.leader.instance);
        let news = self.lasting.iter().cloned().chain(self.unsent.drain(..)).collect();
        let (link, draining) = (*link, self.draining.clone());
        let (profile, plan) = (self.me.clone(), self.plan.as_deref().map(Plan::id));
        let hello = Hello { leader, profile, node_snapshot, news, plan, draining };
        self.send(link, PeerMessage::Hello(Box::new(hello)));
    }

    fn send(&mut self, link: LinkId, message: PeerMessage) {
        if self.leads {
            self.own_messages.push_back((link, message));
        } else {
            self.outputs.push_back(Output::Send(link, message));
        }
    }

    pub(super) fn on_news(&mut self, news: News, now: Time) {
        // Only what bars the node now is of use to a new leader.
        let bars = matches!(&news, News::Unwell(health_issue) if health_issue.need.bars_the_node());
        if bars || matches!(news, News::Well | News::Checked(Ok(()))) {
            self.lasting.retain(|older| !matches!(older, News::Unwell(_)));
            self.lasting.extend(bars.then(|| news.clone()));
        }
        let is_lasting = matches!(news, News::Drain(_) | News::Ended(_) | News::Cut(..));
        let is_an_end =
            matches!(news, News::Notice(_, Notice::Closed | Notice::Failed(_) | Notice::Exited(_)));
        if let News::Notice(_, Notice::Entered(epoch)) = news {
            self.entered = Some(epoch);
        }
        if is_lasting || is_an_end {
            self.in_need.get_or_insert(now);
        }
        if is_lasting && !self.lasting.contains(&news) {
            self.lasting.push(news.clone());
        }
        if let Some((link, true)) = self.uplink {
            match news {
                // A record of set-up may nearly fill a message by itself.
                News::Notice(worker, notice)
                    if self.is_large && !self.leads && !matches!(notice, Notice::Lent(_)) =>
                {
                    self.hold(worker, notice, now)
                }
                news => {
                    self.send_held();
                    self.send(link, PeerMessage::ToLeader(news));
                }
            }
        } else if matches!(news, News::Unwell(_)) && !bars && self.unsent.len() < MAX_UNSENT {
            self.unsent.push(news);
        }
    }

    fn hold(&mut self, worker: WorkerId, notice: Notice, now: Time) {
        let (_, notices) = self.held.get_or_insert((now + HOLD, Vec::new()));
        match notices.last_mut() {
            Some((last, workers)) if *last == notice => workers.push(worker),
            _ => notices.push((notice, vec![worker])),
        }
        if notices.iter().map(|(_, workers)| workers.len()).sum::<usize>() >= self.me.seats as usize
        {
            self.send_held();
        }
    }

    pub(super) fn send_held(&mut self) {
        if let (Some((link, _)), Some((_, notices))) = (self.uplink, self.held.take()) {
            self.send(link, PeerMessage::Notices(notices));
        }
    }

    /// Whether the workers here would stand still without that node.
    pub(super) fn trains_with(&self, node: &NodeId) -> bool {
        let Some(plan) = &self.plan else { return false };
        let leavers = plan.leavers.iter().filter(|_| self.entered != Some(plan.epoch));
        plan.holders().chain(leavers).any(|holder| holder.node == *node)
    }

    pub(super) fn on_leader(&mut self, message: FromAgent) {
        if let FromAgent::Event(Event::Node { node, change: NodeChange::Draining, .. }) = &message
            && self.trains_with(node)
            && !self.draining.contains(node)
        {
            self.draining.push(node.clone());
        }
        match message {
            FromAgent::Plan(plan) => self.on_plan(plan),
            FromAgent::Order(Order::Reboot(block)) => {
                self.outputs.extend(self.run.map(|run| Output::Reboot(run, block)));
            }
            FromAgent::Order(Order::Check) => self.outputs.push_back(Output::Check),
            FromAgent::Order(Order::Pair(test)) => self.outputs.push_back(Output::Pair(test)),
            FromAgent::Event(Event::Ended(outcome)) => self.end(outcome),
            FromAgent::Refused(reason) => {
                self.outcome = Some(Outcome::BadInput(reason.clone()));
                self.outputs.push_back(Output::ToRunner(FromAgent::Refused(reason)));
            }
            FromAgent::Order(_)
            | FromAgent::Event(_)
            | FromAgent::Remark(_)
            | FromAgent::Reply(..) => self.outputs.push_back(Output::ToRunner(message)),
            FromAgent::Introduction(_)
            | FromAgent::Report
            | FromAgent::Record(..)
            | FromAgent::Strike(_)
            | FromAgent::Leave(_) => {}
        }
    }

    pub(super) fn on_plan(&mut self, plan: Arc<Plan>) {
        if !plan.is_news_after(self.plan.as_deref().map(Plan::id)) {
            return;
        }
        let oldest_in_use = plan.oldest_epoch_in_use();
        let is_same_run = self.run.replace(plan.start.run) == Some(plan.start.run);
        self.lasting.retain(
            |news| !matches!(news, News::Cut(epoch, _) if *epoch < oldest_in_use || !is_same_run),
        );
        self.draining.retain(|node| plan.holders().chain(&plan.leavers).any(|h| h.node == *node));
        self.deposed = self.deposed.saturating_sub(1);
        (self.plan, self.in_need) = (Some(Arc::clone(&plan)), None);
        self.outputs.push_back(Output::ToRunner(FromAgent::Plan(plan)));
    }

    pub(super) fn end(&mut self, outcome: Outcome) {
        self.outputs.push_back(Output::ToRunner(FromAgent::Event(Event::Ended(outcome.clone()))));
        self.outputs.push_back(Output::ToRunner(FromAgent::Order(Order::End(outcome.clone()))));
        self.outcome = Some(outcome);
    }

    pub(super) fn give_up(&mut self) {
        let waited =
            if self.plan.is_some() { self.timeouts.store } else { self.timeouts.rendezvous };
        let problem = match &self.ledger {
            Some((_, ledger)) if self.store_answers => format!(
                "the leader, node {}, could not be reached at {} for {waited:?}; check the network \
                 between the nodes, and give --local-addr where a node has several addresses",
                ledger.leader.node, ledger.leader.address
            ),
            _ => self.store_is_away(waited),
        };
        self.end(Outcome::CannotGoOn(problem));
    }

    pub(super) fn store_is_away(&self, waited: Duration) -> String {
        format!("the job has waited {waited:?} for {}", self.store_advice)
    }
}
