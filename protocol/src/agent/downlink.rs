//! What the leader's agent sends down one link, in as few bytes and writes as it can.

use std::sync::Arc;

use crate::{Epoch, Event, FromAgent, Ledger, PeerMessage, Plan, PlanChange, RunId};

#[derive(Debug, Default)]
pub(super) struct Downlink {
    /// The newest plan that the node has, and that plan itself if the leader has it too.
    known: Option<(RunId, Epoch)>,
    base: Option<Arc<Plan>>,
    /// Events that wait for the next message, since a write costs far more than its bytes.
    held: Vec<PeerMessage>,
}

/// The newest change, which nearly all links share.
#[derive(Debug, Default)]
pub(super) struct Changes(Option<([Arc<Plan>; 2], Arc<PlanChange>)>);

impl Changes {
    fn between(&mut self, base: Arc<Plan>, plan: &Arc<Plan>) -> Arc<PlanChange> {
        self.0.take_if(|([old, new], _)| (old.id(), new.id()) != (base.id(), plan.id()));
        let (_, change) = self.0.get_or_insert_with(|| {
            let change = Arc::new(PlanChange::between(&base, plan));
            ([base, Arc::clone(plan)], change)
        });
        Arc::clone(change)
    }
}

impl Downlink {
    /// Only a ledger's newest plan can be a base, since its parent is stored without its own blocks.
    pub(super) fn new(known: Option<(RunId, Epoch)>, ledger: &Ledger) -> Self {
        let base = ledger.plans.last().filter(|plan| Some(plan.id()) == known).cloned();
        Self { known, base, held: Vec::new() }
    }

    /// Gives the messages that are to go out now.
    pub(super) fn send(
        &mut self,
        message: FromAgent,
        holds_events: bool,
        changes: &mut Changes,
    ) -> impl Iterator<Item = PeerMessage> {
        let waits = holds_events
            && matches!(&message, FromAgent::Event(it) if !matches!(it, Event::Ended(_)));
        let message = self.encode(message, changes);
        self.held.extend(message);
        self.held.drain(..if waits { 0 } else { self.held.len() })
    }

    pub(super) fn take_held(&mut self) -> impl Iterator<Item = PeerMessage> {
        self.held.drain(..)
    }

    fn encode(&mut self, message: FromAgent, changes: &mut Changes) -> Option<PeerMessage> {
        let FromAgent::Plan(plan) = message else { return Some(PeerMessage::ToNode(message)) };
        if !plan.is_news_after(self.known) {
            return None;
        }
        self.known = Some(plan.id());
        Some(match self.base.replace(Arc::clone(&plan)) {
            Some(base) => PeerMessage::PlanChange(changes.between(base, &plan)),
            None => PeerMessage::ToNode(FromAgent::Plan(plan)),
        })
    }
}
