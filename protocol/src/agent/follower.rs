//! An agent that follows: it keeps a link to the leader, and judges when to take over.

use std::time::Duration;

use super::{AgentState, Input, Output};
use crate::{FromAgent, Patience, PeerMessage, Span, Time};

const FIRST_REDIAL: Duration = Duration::from_millis(5);
const SLOWEST_REDIAL: Duration = Duration::from_millis(200);
/// Agents bid in the order of their blocks, in waves that double in size, so that a leader's death
/// does not bring a write from every node.
const WAVE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Suspicion {
    None,
    /// The leader is silent, and the ledger was not followed. So it is read first, or an old write
    /// would pass for the answer to a doubt.
    Reading,
    /// That read has come back.
    Read,
    /// The leader is silent, and is waited for since the job could not go on without its node.
    Waiting,
    /// A doubt is on its way to the store.
    Raised,
    /// The store has had a doubt since then, and the leader has not answered.
    Stands(Time),
    /// Since then, nothing listens where the leader did.
    Gone(Time),
    Bid,
}

#[derive(Debug)]
pub(super) struct Follower {
    /// When the leader last showed that it lives, on the link or in the store.
    heard: Time,
    /// When the present link last worked, or was dialled.
    link_alive: Time,
    out_of_touch: Option<Time>,
    redial: Option<Time>,
    backoff: Duration,
    suspicion: Suspicion,
    /// How long it leaves to the agents before it.
    turn: Duration,
    patience: Patience,
}

impl Follower {
    pub(super) fn new(out_of_touch: Time, agent_state: &mut AgentState, now: Time) -> Self {
        let mut follower = Self {
            heard: now,
            link_alive: now,
            out_of_touch: Some(out_of_touch),
            redial: None,
            backoff: FIRST_REDIAL,
            suspicion: Suspicion::None,
            turn: turn(agent_state),
            patience: Patience::default(),
        };
        follower.dial(agent_state, now);
        follower
    }

    pub(super) fn out_of_touch_since(&self) -> Option<Time> {
        self.out_of_touch
    }

    /// When the link closed, or else when the leader was last heard.
    pub(super) fn leaderless_since(&self) -> Time {
        self.out_of_touch.unwrap_or(self.heard)
    }

    pub(super) fn is_in_touch(&self) -> bool {
        self.out_of_touch.is_none()
    }

    pub(super) fn is_at_ease(&self) -> bool {
        self.is_in_touch() && self.suspicion == Suspicion::None
    }

    pub(super) fn is_patient(&self) -> bool {
        self.patience.with_some_node
    }

    /// The leader has written the ledger, so it lives and any bid has failed.
    pub(super) fn on_answered(&mut self, agent_state: &mut AgentState, now: Time) {
        (self.turn, agent_state.store_answers) = (turn(agent_state), true);
        if self.suspicion != Suspicion::Reading {
            (self.heard, self.suspicion) = (now, Suspicion::None);
        }
    }

    pub(super) fn on_read(&mut self) {
        if self.suspicion == Suspicion::Reading {
            self.suspicion = Suspicion::Read;
        }
    }

    pub(super) fn handle(&mut self, input: Input, agent_state: &mut AgentState, now: Time) {
        match input {
            Input::Connected(link) if agent_state.is_uplink(link) => {
                agent_state.ask_node_snapshot()
            }
            Input::Message(link, message) if agent_state.is_uplink(link) => {
                (self.heard, self.link_alive, self.out_of_touch) = (now, now, None);
                (self.backoff, self.suspicion) = (FIRST_REDIAL, Suspicion::None);
                agent_state.store_answers = false;
                match message {
                    PeerMessage::Beat(_) => {
                        agent_state.outputs.push_back(Output::Send(link, message))
                    }
                    PeerMessage::Patience(patience) => self.patience = patience,
                    PeerMessage::ToNode(message) => agent_state.on_leader(message),
                    PeerMessage::PlanChange(change) => {
                        match agent_state.plan.as_ref().and_then(|base| change.apply(base)) {
                            Some(plan) => agent_state.on_plan(plan.into()),
                            // The next hello says which plan this node has.
                            None => self.lose_link(agent_state, now),
                        }
                    }
                    PeerMessage::Hello(_) | PeerMessage::ToLeader(_) | PeerMessage::Notices(_) => {}
                }
            }
            Input::Closed { link, refused } if agent_state.is_uplink(link) => {
                self.lose_link(agent_state, now);
                // A firewall refuses too, so one that has been deposed no longer trusts this sign.
                let is_new = !matches!(self.suspicion, Suspicion::Gone(_) | Suspicion::Bid);
                if refused && is_new && agent_state.deposed == 0 {
                    self.suspicion = Suspicion::Gone(now);
                }
            }
            Input::Doubted if self.suspicion == Suspicion::Raised => {
                self.suspicion = Suspicion::Stands(now);
            }
            Input::Doubted if agent_state.is_large => agent_state.outputs.push_back(Output::Read),
            _ => {}
        }
        if agent_state.held.as_ref().is_some_and(|(due, _)| *due <= now) {
            agent_state.send_held();
        }
        let is_suspicious =
            self.suspicion_deadline(agent_state).is_some_and(|deadline| deadline <= now);
        if let Some(outcome) =
            agent_state.ledger.as_ref().and_then(|(_, ledger)| ledger.ended.clone())
            && agent_state.outcome.is_none()
            && (is_suspicious || !self.is_in_touch())
        {
            agent_state.end(outcome);
        }
        if agent_state.outcome.is_some() {
            return;
        }
        if self.link_deadline(agent_state) <= now {
            if self.redial.is_some() {
                self.dial(agent_state, now)
            } else {
                self.lose_link(agent_state, now)
            }
        }
        if is_suspicious {
            let is_new = matches!(self.suspicion, Suspicion::None | Suspicion::Read);
            if agent_state.is_large && self.suspicion == Suspicion::None {
                self.suspicion = Suspicion::Reading;
                agent_state.outputs.push_back(Output::Read);
            } else if is_new && self.patience.with_the_leader {
                self.suspicion = Suspicion::Waiting;
                agent_state.outputs.push_back(Output::ToRunner(FromAgent::Remark(format!(
                    "warning: the leader's node is silent; the job cannot go on without it, so it has {} (see --pause-timeout)",
                    Span(agent_state.timeouts.pause)
                ))));
            } else if is_new || self.suspicion == Suspicion::Waiting {
                self.suspicion = Suspicion::Raised;
                agent_state.outputs.push_back(Output::Doubt);
            } else {
                self.suspicion = Suspicion::Bid;
                agent_state.bid();
            }
        }
    }

    pub(super) fn deadline(&self, agent_state: &AgentState) -> Option<Time> {
        self.suspicion_deadline(agent_state)
            .into_iter()
            .chain([self.link_deadline(agent_state)])
            .chain(agent_state.held.as_ref().map(|(due, _)| *due))
            .min()
    }

    fn link_deadline(&self, agent_state: &AgentState) -> Time {
        // Longer than the leader waits, so that a pause of this process alone closes no link.
        let pause = agent_state.timeouts.pause * u32::from(self.is_patient());
        self.redial.unwrap_or(self.link_alive + agent_state.timeouts.node * 2 + pause)
    }

    fn suspicion_deadline(&self, agent_state: &AgentState) -> Option<Time> {
        let half = agent_state.timeouts.node / 2;
        match self.suspicion {
            Suspicion::None | Suspicion::Read if self.patience.with_the_leader => {
                Some(self.heard + half * 2)
            }
            Suspicion::None | Suspicion::Read => Some(self.heard + half + self.turn),
            Suspicion::Waiting if !self.is_in_touch() => Some(self.heard),
            Suspicion::Waiting => {
                Some(self.heard + agent_state.timeouts.pause.saturating_sub(half) + self.turn)
            }
            Suspicion::Stands(since) => Some(since + half * (1 << agent_state.deposed.min(4))),
            Suspicion::Gone(since) => Some(since + self.turn),
            Suspicion::Reading | Suspicion::Raised | Suspicion::Bid => None,
        }
    }

    fn lose_link(&mut self, agent_state: &mut AgentState, now: Time) {
        agent_state.hang_up();
        self.patience = Patience::default();
        self.redial = Some(if self.is_in_touch() { now } else { now + self.backoff });
        self.backoff = (self.backoff * 2).min(SLOWEST_REDIAL);
        self.out_of_touch.get_or_insert(now);
    }

    fn dial(&mut self, agent_state: &mut AgentState, now: Time) {
        (self.redial, self.link_alive) = (None, now);
        let link = agent_state.new_uplink();
        let leader = agent_state.ledger.as_ref().map(|(_, ledger)| ledger.leader.address.clone());
        agent_state.outputs.extend(leader.map(|address| Output::Dial(link, address)));
    }
}

fn turn(agent_state: &AgentState) -> Duration {
    let Some((_, ledger)) = &agent_state.ledger else { return Duration::ZERO };
    let me = &agent_state.me.contact;
    let holders = ledger.plan().into_iter().flat_map(|plan| &plan.members);
    let mut last = None;
    let nodes = holders.map(|holder| &holder.node).filter(|&node| last.replace(node) != Some(node));
    let position =
        nodes.filter(|&node| *node != ledger.leader.node).position(|node| *node == me.node);
    WAVE * position.map_or(4 + me.instance % 8, |position| (position + 1).ilog2())
}
