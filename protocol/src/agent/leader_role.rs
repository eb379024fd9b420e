//! An agent that leads: it runs the leader, watches the links of the other nodes, and writes the
//! ledger. Its own node is linked as any other is, only with no socket in between.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::downlink::{Changes, Downlink};
use super::{AgentState, Input, Output};
use crate::leader::{self, Footing, Leader, LeaderConfig};
use crate::{
    Event, FromAgent, Hello, JobConfig, Ledger, LinkId, Loss, News, NodeId, Outcome, Patience,
    PeerMessage, Policy, Profile, RunId, Time,
};

/// How many beats go out in the time that a node may be silent.
const BEATS: u32 = 8;
/// How many beats go out at once. A halt may have to wait behind them.
const SLICE: usize = 256;
/// How long a stop waits for the store to record it.
const LAST_WRITE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
struct Guest {
    /// None until it has said hello.
    node: Option<NodeId>,
    instance: u32,
    /// The newest beat that it has answered.
    answered: u64,
    /// Another agent that has come with its name, and the beat that was sent then.
    rival: Option<(u32, u64)>,
    heard: Time,
    /// Its present silence has been told of.
    is_awaited: bool,
    downlink: Downlink,
}

pub(super) struct LeaderRole<P> {
    leader: Leader<P>,
    /// What the store is to hold.
    ledger: Ledger,
    is_writing: bool,
    /// `ledger` must be written, after the write that is under way.
    is_dirty: bool,
    /// Since when the leader has waited for a plan to be stored, and whether it is in that write.
    storing: Option<(Time, bool)>,
    ending: Option<Time>,
    guests: BTreeMap<LinkId, Guest>,
    links: BTreeMap<NodeId, LinkId>,
    beats: u64,
    last_beat: Time,
    /// The links that the newest beat has yet to go to.
    unbeaten: VecDeque<LinkId>,
    changes: Changes,
    began: Time,
    /// The nodes that may pause, and what that was worked out from.
    indispensable: BTreeSet<NodeId>,
    footing: Option<Footing>,
}

impl<P: Policy> LeaderRole<P> {
    pub(super) fn new(
        policy: P,
        ledger: Ledger,
        (predecessor, leaderless_since): (Option<NodeId>, Time),
        run: RunId,
        agent_state: &mut AgentState,
        now: Time,
    ) -> Self {
        let config = LeaderConfig {
            node: agent_state.me.contact.node.clone(),
            term: ledger.term,
            job_config: agent_state.me.job_config,
            timeouts: agent_state.timeouts,
            run,
            plans: ledger.plans.clone(),
            predecessor,
            leaderless_since,
        };
        if agent_state.is_large && ledger.term > 0 {
            agent_state.outputs.push_back(Output::Doubt);
        }
        agent_state.leads = true;
        agent_state.new_uplink();
        agent_state.ask_node_snapshot();
        Self {
            leader: Leader::new(policy, config, now),
            ledger,
            is_writing: false,
            is_dirty: false,
            storing: None,
            ending: None,
            guests: BTreeMap::new(),
            links: BTreeMap::new(),
            beats: 0,
            last_beat: now,
            unbeaten: VecDeque::new(),
            changes: Changes::default(),
            began: now,
            indispensable: BTreeSet::new(),
            footing: None,
        }
    }

    pub(super) fn adopt_policy(&mut self, policy: &P, job_config: JobConfig) {
        self.leader.adopt_policy(policy, job_config);
        self.footing = None;
    }

    pub(super) fn is_patient(&self) -> bool {
        !self.indispensable.is_empty()
    }

    fn patience(&self, agent_state: &AgentState) -> Patience {
        let with_the_leader = self.indispensable.contains(&agent_state.me.contact.node);
        Patience { with_some_node: self.is_patient(), with_the_leader }
    }

    /// It waits for a beat, so that a recovery does not pay for it.
    fn review_patience(&mut self, agent_state: &mut AgentState) {
        let (footing, before) = (self.leader.footing(), self.patience(agent_state));
        if std::mem::replace(&mut self.footing, footing) != footing {
            self.indispensable = self.leader.indispensable_nodes();
        }
        let message =
            Some(self.patience(agent_state)).filter(|it| *it != before).map(PeerMessage::Patience);
        agent_state
            .outputs
            .extend(self.links.values().filter_map(|&it| Some(Output::Send(it, message.clone()?))));
    }

    pub(super) fn hang_up_on_all(&mut self, agent_state: &mut AgentState) {
        for (&link, guest) in &mut self.guests {
            agent_state.outputs.extend(guest.downlink.take_held().map(|it| Output::Send(link, it)));
            agent_state.outputs.push_back(Output::HangUp(link));
        }
    }

    pub(super) fn deadline(&self, agent_state: &AgentState) -> Option<Time> {
        let beat =
            (!self.guests.is_empty()).then(|| self.last_beat + agent_state.timeouts.node / BEATS);
        let store = self.storing.map(|(since, _)| since + agent_state.timeouts.store);
        [self.leader.deadline(), beat, self.next_slice(agent_state), store, self.ending]
            .into_iter()
            .flatten()
            .min()
    }

    /// The slices are spread evenly over the time between two beats.
    fn next_slice(&self, agent_state: &AgentState) -> Option<Time> {
        let (all, left) = (self.links.len().max(1), self.unbeaten.len());
        let share = all.saturating_sub(left) as f64 / all as f64;
        (left > 0).then(|| self.last_beat + (agent_state.timeouts.node / BEATS).mul_f64(share))
    }

    fn beat(&mut self, most: usize, agent_state: &mut AgentState) {
        for link in self.unbeaten.drain(..most.min(self.unbeaten.len())) {
            let Some(guest) = self.guests.get_mut(&link) else { continue };
            let messages = guest.downlink.take_held().chain([PeerMessage::Beat(self.beats)]);
            agent_state.outputs.extend(messages.map(|message| Output::Send(link, message)));
        }
    }

    pub(super) fn handle(&mut self, input: Input, agent_state: &mut AgentState, now: Time) {
        match input {
            Input::Accepted(link) => {
                if self.guests.is_empty() {
                    self.last_beat = now;
                }
                self.guests.insert(link, Guest { heard: now, ..Guest::default() });
            }
            Input::Message(link, message) => {
                let Some(guest) = self.guests.get_mut(&link) else { return };
                (guest.heard, guest.is_awaited) = (now, false);
                match (message, guest.node.clone()) {
                    (PeerMessage::Hello(hello), None) => {
                        self.on_hello(link, *hello, agent_state, now)
                    }
                    (PeerMessage::Beat(beat), _) => guest.answered = beat,
                    (PeerMessage::ToLeader(news), Some(node)) => {
                        self.leader.handle(leader::Input::News(node, news), now);
                    }
                    (PeerMessage::Notices(notices), Some(node)) => {
                        for (notice, workers) in notices {
                            for worker in workers {
                                let news = News::Notice(worker, notice.clone());
                                self.leader.handle(leader::Input::News(node.clone(), news), now);
                            }
                        }
                    }
                    _ => {}
                }
            }
            Input::Closed { link, .. } => self.lose(link, Loss::Closed, agent_state, now),
            Input::Doubted => self.is_dirty |= !self.is_outnumbered(agent_state, now),
            Input::Tick => self.on_tick(agent_state, now),
            _ => {}
        }
    }

    /// The store has taken the write that was under way.
    pub(super) fn on_written(&mut self, agent_state: &mut AgentState, now: Time) {
        self.is_writing = false;
        if self.storing.take_if(|(_, in_write)| *in_write).is_some() {
            self.leader.handle(leader::Input::Stored, now);
        }
        if agent_state.ledger.as_ref().is_some_and(|(_, ledger)| ledger.ended.is_some()) {
            self.announce_end(agent_state);
        }
    }

    /// Passes work between the leader, its own node and the store until none has any left.
    pub(super) fn settle(&mut self, agent_state: &mut AgentState, now: Time) {
        loop {
            while let Some(output) = self.leader.poll() {
                self.carry_out(output, agent_state, now);
            }
            if agent_state.own_messages.is_empty() {
                break;
            }
            while let Some((link, message)) = agent_state.own_messages.pop_front() {
                match message {
                    PeerMessage::Hello(hello) => self.on_hello(link, *hello, agent_state, now),
                    PeerMessage::ToLeader(news) => {
                        let node = agent_state.me.contact.node.clone();
                        self.leader.handle(leader::Input::News(node, news), now);
                    }
                    _ => {}
                }
            }
        }
        if self.is_dirty && !self.is_writing && agent_state.outcome.is_none() {
            (self.is_dirty, self.is_writing) = (false, true);
            self.storing.iter_mut().for_each(|(_, in_write)| *in_write = true);
            agent_state.write(self.ledger.clone());
        }
    }

    fn carry_out(&mut self, output: leader::Output, agent_state: &mut AgentState, now: Time) {
        match output {
            leader::Output::Store(plan) => {
                self.ledger.push(plan);
                (self.is_dirty, self.storing) = (true, Some((now, false)));
            }
            leader::Output::Send(link, message) => self.send(link, message, agent_state),
            leader::Output::HangUp(link) if agent_state.is_uplink(link) => {
                agent_state.new_uplink();
                agent_state.ask_node_snapshot();
            }
            leader::Output::HangUp(link) => drop(self.hang_up(link, agent_state)),
            leader::Output::End(outcome) => {
                // An end that is not on record would let a node that is cut off go on alone.
                let is_urgent = matches!(outcome, Outcome::Stopped(_));
                let wait = if is_urgent { LAST_WRITE } else { agent_state.timeouts.store };
                (self.ledger.ended, self.is_dirty, self.ending) =
                    (Some(outcome), true, Some(now + wait));
            }
        }
    }

    fn send(&mut self, link: LinkId, message: FromAgent, agent_state: &mut AgentState) {
        if agent_state.is_uplink(link) {
            agent_state.on_leader(message);
        } else if let Some(Guest { downlink, .. }) = self.guests.get_mut(&link) {
            let messages = downlink.send(message, agent_state.is_large, &mut self.changes);
            agent_state.outputs.extend(messages.map(|message| Output::Send(link, message)));
        }
    }

    fn on_hello(&mut self, link: LinkId, hello: Hello, agent_state: &mut AgentState, now: Time) {
        let profile = &hello.profile;
        if hello.leader != (self.ledger.term, self.ledger.leader.instance) {
            return self.lose(link, Loss::Closed, agent_state, now);
        }
        let (node, instance) = (profile.contact.node.clone(), profile.contact.instance);
        let older = self.links.get(&node).copied();
        let is_namesake = match older.map(|older| self.is_namesake(older, instance, agent_state)) {
            // It dials again, until the other has answered or is lost.
            Some(None) => return self.lose(link, Loss::Closed, agent_state, now),
            Some(Some(is_namesake)) => is_namesake,
            None => node == agent_state.me.contact.node && !agent_state.is_uplink(link),
        };
        let me = &agent_state.me;
        // The nodes of a running job reload their policies one after another.
        let is_reloading = hello.node_snapshot.is_some()
            && agent_state.plan.is_some()
            && profile.job_config.is_same_layout(me.job_config);
        let has_other_policy = (profile.policy, profile.job_config) != (me.policy, me.job_config);
        let refusal = if profile.job_config != me.job_config && !is_reloading {
            Some(misfit(profile, me))
        } else if profile.seats == 0 {
            Some("a node needs at least one seat".into())
        } else {
            is_namesake.then(|| {
                format!(
                    "another agent of this job is named {node} too; give each its own --node-rank or --node-name"
                )
            })
        };
        if let Some(refusal) = refusal {
            // A newcomer that has won the lead of a running job is itself the one that is wrong.
            if profile.job_config != me.job_config
                && hello.node_snapshot.is_some()
                && agent_state.plan.is_none()
            {
                let refusal = misfit(me, profile);
                self.hang_up_on_all(agent_state);
                return agent_state.on_leader(FromAgent::Refused(refusal));
            }
            self.send(link, FromAgent::Refused(refusal), agent_state);
            return self.lose(link, Loss::Closed, agent_state, now);
        }
        if has_other_policy {
            let leader = &agent_state.me.contact.node;
            let remark = format!(
                "this node's policy differs from that of node {leader}, which leads and decides; give every node the same"
            );
            self.send(link, FromAgent::Remark(remark), agent_state);
        }
        if let Some(older) = older {
            self.lose(older, Loss::Closed, agent_state, now);
        }
        if let Some(guest) = self.guests.get_mut(&link) {
            (guest.node, guest.instance) = (Some(node.clone()), instance);
            guest.downlink = Downlink::new(hello.plan, &self.ledger);
            self.links.insert(node, link);
            agent_state.outputs.push_back(Output::Send(link, PeerMessage::Beat(self.beats)));
            agent_state
                .outputs
                .push_back(Output::Send(link, PeerMessage::Patience(self.patience(agent_state))));
        }
        self.leader.handle(leader::Input::Arrived(link, Box::new(hello)), now);
    }

    /// Whether an agent that has come with the name of `older` is another that lives beside it, and
    /// not the same one started again. None until `older` has had the time to answer a beat.
    fn is_namesake(
        &mut self,
        older: LinkId,
        instance: u32,
        agent_state: &mut AgentState,
    ) -> Option<bool> {
        let guest = self.guests.get_mut(&older).filter(|guest| guest.instance != instance);
        let Some(guest) = guest else { return Some(false) };
        if let Some((_, beat)) = guest.rival.filter(|(rival, _)| *rival == instance) {
            return (guest.answered >= beat).then_some(true);
        }
        self.beats += 1;
        guest.rival = Some((instance, self.beats));
        agent_state.outputs.push_back(Output::Send(older, PeerMessage::Beat(self.beats)));
        None
    }

    fn hang_up(&mut self, link: LinkId, agent_state: &mut AgentState) -> Option<NodeId> {
        let mut guest = self.guests.remove(&link)?;
        agent_state.outputs.extend(guest.downlink.take_held().map(|it| Output::Send(link, it)));
        agent_state.outputs.push_back(Output::HangUp(link));
        self.links.remove(guest.node.as_ref()?);
        guest.node
    }

    fn lose(&mut self, link: LinkId, loss: Loss, agent_state: &mut AgentState, now: Time) {
        let heard =
            self.guests.get(&link).map(|guest| guest.heard).filter(|_| loss == Loss::Silent);
        if let Some(node) = self.hang_up(link, agent_state) {
            self.leader.handle(leader::Input::Lost(node, loss, heard.unwrap_or(now)), now);
        }
    }

    /// Whether most nodes are silent, so that this may be the one that is cut off. It then leaves
    /// doubts unanswered and is slow to do without anyone, which lets the others take over.
    fn is_outnumbered(&self, agent_state: &AgentState, now: Time) -> bool {
        let timeout = agent_state.timeouts.node;
        let is_silent = |guest: &&Guest| guest.heard + timeout * 3 / BEATS <= now;
        let silent =
            self.guests.values().filter(|guest| guest.node.is_some()).filter(is_silent).count();
        let in_touch = self.links.len() - silent + 1;
        let expected = self.leader.expected_nodes().filter(|_| now < self.began + timeout * 3);
        in_touch * 2 < expected.unwrap_or(in_touch + silent)
    }

    fn on_tick(&mut self, agent_state: &mut AgentState, now: Time) {
        let timeout = agent_state.timeouts.node;
        if self.last_beat + timeout / BEATS <= now {
            // Silence while this process did not run says nothing of the others.
            let pause = now.saturating_sub(self.last_beat + timeout * 2 / BEATS);
            self.guests.values_mut().for_each(|guest| guest.heard = now.min(guest.heard + pause));
            self.last_beat = now;
            self.review_patience(agent_state);
            let limit = if self.is_outnumbered(agent_state, now) { timeout * 3 } else { timeout };
            // The last beat that fits into the limit is the one that judges.
            let is_late = |guest: &Guest, limit| guest.heard + limit < now + timeout / BEATS;
            let mut lost = Vec::new();
            for (&link, guest) in self.guests.iter_mut().filter(|(_, it)| is_late(it, limit)) {
                let needed = guest.node.clone().filter(|node| self.indispensable.contains(node));
                match needed.filter(|_| !is_late(guest, agent_state.timeouts.pause)) {
                    None => lost.push(link),
                    Some(_) if std::mem::replace(&mut guest.is_awaited, true) => {}
                    Some(node) => self.leader.handle(leader::Input::Silent(node), now),
                }
            }
            lost.into_iter().for_each(|link| self.lose(link, Loss::Silent, agent_state, now));
            // Those that a late tick has left out come first, so that none is left out twice.
            self.beat(usize::MAX, agent_state);
            self.unbeaten.extend(self.links.values());
        }
        if self.next_slice(agent_state).is_some_and(|due| due <= now) {
            self.beat(SLICE, agent_state);
        }
        if self.leader.deadline().is_some_and(|deadline| deadline <= now) {
            self.leader.handle(leader::Input::Tick, now);
        }
        if self.storing.is_some_and(|(since, _)| since + agent_state.timeouts.store <= now) {
            self.ledger.ended =
                Some(Outcome::CannotGoOn(agent_state.store_is_away(agent_state.timeouts.store)));
            self.announce_end(agent_state);
        } else if self.ending.is_some_and(|deadline| deadline <= now) {
            self.announce_end(agent_state);
        }
    }

    fn announce_end(&mut self, agent_state: &mut AgentState) {
        let Some(outcome) = self.ledger.ended.clone() else { return };
        for link in Vec::from_iter(self.links.values().copied()) {
            self.send(link, FromAgent::Event(Event::Ended(outcome.clone())), agent_state);
        }
        self.hang_up_on_all(agent_state);
        agent_state.end(outcome);
    }
}

fn misfit(wrong: &Profile, right: &Profile) -> String {
    let pairs = wrong.job_config.flags().into_iter().zip(right.job_config.flags());
    let (ours, theirs): (Vec<_>, Vec<_>) = pairs.filter(|(ours, theirs)| ours != theirs).unzip();
    let (node, ours, theirs) = (&right.contact.node, ours.join(" "), theirs.join(" "));
    format!("this node has {ours}, but node {node} has {theirs}; give every node the same")
}
