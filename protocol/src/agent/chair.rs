//! An agent that leads: it runs the leader, watches the links of the other nodes, and writes the
//! ledger. Its own node is linked as any other is, only with no socket in between.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Desk, Input, Output};
use crate::leader::{self, Footing, Leader, Office};
use crate::{
    Event, FromAgent, Hello, Ledger, LinkId, Loss, NodeId, Outcome, Patience, PeerMessage, Planner,
    Profile, RunId, Terms, Time,
};

/// How many beats go out in the time that a node may be silent.
const BEATS: u32 = 8;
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
}

pub(super) struct Chair<P> {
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
    began: Time,
    /// The nodes that may pause, and what that was worked out from.
    indispensable: BTreeSet<NodeId>,
    footing: Option<Footing>,
}

impl<P: Planner> Chair<P> {
    pub(super) fn new(
        planner: P,
        ledger: Ledger,
        (predecessor, leaderless_since): (Option<NodeId>, Time),
        run: RunId,
        desk: &mut Desk,
        now: Time,
    ) -> Self {
        let office = Office {
            node: desk.me.contact.node.clone(),
            term: ledger.term,
            terms: desk.me.terms,
            timeouts: desk.timeouts,
            run,
            plans: ledger.plans.clone(),
            predecessor,
            leaderless_since,
        };
        desk.leads = true;
        desk.new_uplink();
        desk.ask_standing();
        Self {
            leader: Leader::new(planner, office, now),
            ledger,
            is_writing: false,
            is_dirty: false,
            storing: None,
            ending: None,
            guests: BTreeMap::new(),
            links: BTreeMap::new(),
            beats: 0,
            last_beat: now,
            began: now,
            indispensable: BTreeSet::new(),
            footing: None,
        }
    }

    pub(super) fn adopt_policy(&mut self, planner: &P, terms: Terms) {
        self.leader.adopt_policy(planner, terms);
        self.footing = None;
    }

    pub(super) fn is_patient(&self) -> bool {
        !self.indispensable.is_empty()
    }

    fn patience(&self, desk: &Desk) -> Patience {
        let with_the_leader = self.indispensable.contains(&desk.me.contact.node);
        Patience { with_some_node: self.is_patient(), with_the_leader }
    }

    /// It waits for a beat, so that a recovery does not pay for it.
    fn review_patience(&mut self, desk: &mut Desk) {
        let (footing, before) = (self.leader.footing(), self.patience(desk));
        if std::mem::replace(&mut self.footing, footing) != footing {
            self.indispensable = self.leader.indispensable_nodes();
        }
        let message =
            Some(self.patience(desk)).filter(|it| *it != before).map(PeerMessage::Patience);
        desk.outputs
            .extend(self.links.values().filter_map(|&it| Some(Output::Send(it, message.clone()?))));
    }

    pub(super) fn guests(&self) -> impl Iterator<Item = LinkId> {
        self.guests.keys().copied()
    }

    pub(super) fn deadline(&self, desk: &Desk) -> Option<Time> {
        let beat = (!self.guests.is_empty()).then(|| self.last_beat + desk.timeouts.node / BEATS);
        let store = self.storing.map(|(since, _)| since + desk.timeouts.store);
        [self.leader.deadline(), beat, store, self.ending].into_iter().flatten().min()
    }

    pub(super) fn handle(&mut self, input: Input, desk: &mut Desk, now: Time) {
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
                    (PeerMessage::Hello(hello), None) => self.on_hello(link, *hello, desk, now),
                    (PeerMessage::Beat(beat), _) => guest.answered = beat,
                    (PeerMessage::ToLeader(news), Some(node)) => {
                        self.leader.handle(leader::Input::News(node, news), now);
                    }
                    _ => {}
                }
            }
            Input::Closed { link, .. } => self.lose(link, Loss::Closed, desk, now),
            Input::Doubted => self.is_dirty |= !self.is_outnumbered(desk, now),
            Input::Tick => self.on_tick(desk, now),
            _ => {}
        }
    }

    /// The store has taken the write that was under way.
    pub(super) fn on_written(&mut self, desk: &mut Desk, now: Time) {
        self.is_writing = false;
        if self.storing.take_if(|(_, in_write)| *in_write).is_some() {
            self.leader.handle(leader::Input::Stored, now);
        }
        if desk.ledger.as_ref().is_some_and(|(_, ledger)| ledger.ended.is_some()) {
            self.announce_end(desk);
        }
    }

    /// Passes work between the leader, its own node and the store until none has any left.
    pub(super) fn settle(&mut self, desk: &mut Desk, now: Time) {
        loop {
            while let Some(output) = self.leader.poll() {
                self.carry_out(output, desk, now);
            }
            if desk.own_messages.is_empty() {
                break;
            }
            while let Some((link, message)) = desk.own_messages.pop_front() {
                match message {
                    PeerMessage::Hello(hello) => self.on_hello(link, *hello, desk, now),
                    PeerMessage::ToLeader(news) => {
                        let node = desk.me.contact.node.clone();
                        self.leader.handle(leader::Input::News(node, news), now);
                    }
                    _ => {}
                }
            }
        }
        if self.is_dirty && !self.is_writing && desk.outcome.is_none() {
            (self.is_dirty, self.is_writing) = (false, true);
            self.storing.iter_mut().for_each(|(_, in_write)| *in_write = true);
            desk.write(self.ledger.clone());
        }
    }

    fn carry_out(&mut self, output: leader::Output, desk: &mut Desk, now: Time) {
        match output {
            leader::Output::Store(plan) => {
                self.ledger.push(plan);
                (self.is_dirty, self.storing) = (true, Some((now, false)));
            }
            leader::Output::Send(link, message) => self.send(link, message, desk),
            leader::Output::HangUp(link) if desk.is_uplink(link) => {
                desk.new_uplink();
                desk.ask_standing();
            }
            leader::Output::HangUp(link) => drop(self.hang_up(link, desk)),
            leader::Output::End(outcome) => {
                // An end that is not on record would let a node that is cut off go on alone.
                let is_urgent = matches!(outcome, Outcome::Stopped(_));
                let wait = if is_urgent { LAST_WRITE } else { desk.timeouts.store };
                (self.ledger.ended, self.is_dirty, self.ending) =
                    (Some(outcome), true, Some(now + wait));
            }
        }
    }

    fn send(&self, link: LinkId, message: FromAgent, desk: &mut Desk) {
        if desk.is_uplink(link) {
            desk.on_leader(message);
        } else if self.guests.contains_key(&link) {
            desk.outputs.push_back(Output::Send(link, PeerMessage::ToNode(message)));
        }
    }

    fn on_hello(&mut self, link: LinkId, hello: Hello, desk: &mut Desk, now: Time) {
        let profile = &hello.profile;
        if hello.leader != (self.ledger.term, self.ledger.leader.instance) {
            return self.lose(link, Loss::Closed, desk, now);
        }
        let (node, instance) = (profile.contact.node.clone(), profile.contact.instance);
        let older = self.links.get(&node).copied();
        let is_namesake = match older.map(|older| self.is_namesake(older, instance, desk)) {
            // It dials again, until the other has answered or is lost.
            Some(None) => return self.lose(link, Loss::Closed, desk, now),
            Some(Some(is_namesake)) => is_namesake,
            None => node == desk.me.contact.node && !desk.is_uplink(link),
        };
        let me = &desk.me;
        // The nodes of a running job reload their policies one after another.
        let is_reloading = hello.standing.is_some()
            && desk.plan.is_some()
            && profile.terms.is_same_layout(me.terms);
        let has_other_policy = (profile.policy, profile.terms) != (me.policy, me.terms);
        let refusal = if profile.terms != me.terms && !is_reloading {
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
            if profile.terms != me.terms && hello.standing.is_some() && desk.plan.is_none() {
                let refusal = misfit(me, profile);
                desk.outputs.extend(self.guests().map(Output::HangUp));
                return desk.on_leader(FromAgent::Refused(refusal));
            }
            self.send(link, FromAgent::Refused(refusal), desk);
            return self.lose(link, Loss::Closed, desk, now);
        }
        if has_other_policy {
            let leader = &desk.me.contact.node;
            let remark = format!(
                "this node's policy differs from that of node {leader}, which leads and decides; give every node the same"
            );
            self.send(link, FromAgent::Remark(remark), desk);
        }
        if let Some(older) = older {
            self.lose(older, Loss::Closed, desk, now);
        }
        if let Some(guest) = self.guests.get_mut(&link) {
            (guest.node, guest.instance) = (Some(node.clone()), instance);
            self.links.insert(node, link);
            desk.outputs.push_back(Output::Send(link, PeerMessage::Beat(self.beats)));
            desk.outputs.push_back(Output::Send(link, PeerMessage::Patience(self.patience(desk))));
        }
        self.leader.handle(leader::Input::Arrived(link, Box::new(hello)), now);
    }

    /// Whether an agent that has come with the name of `older` is another that lives beside it, and
    /// not the same one started again. None until `older` has had the time to answer a beat.
    fn is_namesake(&mut self, older: LinkId, instance: u32, desk: &mut Desk) -> Option<bool> {
        let guest = self.guests.get_mut(&older).filter(|guest| guest.instance != instance);
        let Some(guest) = guest else { return Some(false) };
        if let Some((_, beat)) = guest.rival.filter(|(rival, _)| *rival == instance) {
            return (guest.answered >= beat).then_some(true);
        }
        self.beats += 1;
        guest.rival = Some((instance, self.beats));
        desk.outputs.push_back(Output::Send(older, PeerMessage::Beat(self.beats)));
        None
    }

    fn hang_up(&mut self, link: LinkId, desk: &mut Desk) -> Option<NodeId> {
        let guest = self.guests.remove(&link)?;
        desk.outputs.push_back(Output::HangUp(link));
        self.links.remove(guest.node.as_ref()?);
        guest.node
    }

    fn lose(&mut self, link: LinkId, loss: Loss, desk: &mut Desk, now: Time) {
        let heard =
            self.guests.get(&link).map(|guest| guest.heard).filter(|_| loss == Loss::Silent);
        if let Some(node) = self.hang_up(link, desk) {
            self.leader.handle(leader::Input::Lost(node, loss, heard.unwrap_or(now)), now);
        }
    }

    /// Whether most nodes are silent, so that this may be the one that is cut off. It then leaves
    /// doubts unanswered and is slow to do without anyone, which lets the others take over.
    fn is_outnumbered(&self, desk: &Desk, now: Time) -> bool {
        let timeout = desk.timeouts.node;
        let is_silent = |guest: &&Guest| guest.heard + timeout * 3 / BEATS <= now;
        let silent =
            self.guests.values().filter(|guest| guest.node.is_some()).filter(is_silent).count();
        let in_touch = self.links.len() - silent + 1;
        let expected = self.leader.expected_nodes().filter(|_| now < self.began + timeout * 3);
        in_touch * 2 < expected.unwrap_or(in_touch + silent)
    }

    fn on_tick(&mut self, desk: &mut Desk, now: Time) {
        let timeout = desk.timeouts.node;
        if self.last_beat + timeout / BEATS <= now {
            // Silence while this process did not run says nothing of the others.
            let pause = now.saturating_sub(self.last_beat + timeout * 2 / BEATS);
            self.guests.values_mut().for_each(|guest| guest.heard = now.min(guest.heard + pause));
            self.last_beat = now;
            self.review_patience(desk);
            let limit = if self.is_outnumbered(desk, now) { timeout * 3 } else { timeout };
            // The last beat that fits into the limit is the one that judges.
            let is_late = |guest: &Guest, limit| guest.heard + limit < now + timeout / BEATS;
            let mut lost = Vec::new();
            for (&link, guest) in self.guests.iter_mut().filter(|(_, it)| is_late(it, limit)) {
                let needed = guest.node.clone().filter(|node| self.indispensable.contains(node));
                match needed.filter(|_| !is_late(guest, desk.timeouts.pause)) {
                    None => lost.push(link),
                    Some(_) if std::mem::replace(&mut guest.is_awaited, true) => {}
                    Some(node) => self.leader.handle(leader::Input::Silent(node), now),
                }
            }
            lost.into_iter().for_each(|link| self.lose(link, Loss::Silent, desk, now));
            desk.outputs.extend(
                self.links.values().map(|&link| Output::Send(link, PeerMessage::Beat(self.beats))),
            );
        }
        if self.leader.deadline().is_some_and(|deadline| deadline <= now) {
            self.leader.handle(leader::Input::Tick, now);
        }
        if self.storing.is_some_and(|(since, _)| since + desk.timeouts.store <= now) {
            self.ledger.ended = Some(Outcome::CannotGoOn(desk.store_is_away(desk.timeouts.store)));
            self.announce_end(desk);
        } else if self.ending.is_some_and(|deadline| deadline <= now) {
            self.announce_end(desk);
        }
    }

    fn announce_end(&mut self, desk: &mut Desk) {
        let Some(outcome) = self.ledger.ended.clone() else { return };
        for &link in self.links.values() {
            self.send(link, FromAgent::Event(Event::Ended(outcome.clone())), desk);
        }
        desk.outputs.extend(self.guests().map(Output::HangUp));
        desk.end(outcome);
    }
}

fn misfit(wrong: &Profile, right: &Profile) -> String {
    let pairs = wrong.terms.flags().into_iter().zip(right.terms.flags());
    let (ours, theirs): (Vec<_>, Vec<_>) = pairs.filter(|(ours, theirs)| ours != theirs).unzip();
    let (node, ours, theirs) = (&right.contact.node, ours.join(" "), theirs.join(" "));
    format!("this node has {ours}, but node {node} has {theirs}; give every node the same")
}
