//! Nodes that come, go, or are cut off from one another.

use super::rendezvous::MAX_COUNTED;
use super::roster::Status;
use super::{Cuts, Leader, Output, State};
use crate::{
    Cause, Epoch, Event, FromAgent, Hello, Holder, LinkId, Loss, News, NodeChange, NodeId,
    NodeSnapshot, Notice, Obstacle, Order, Policy, Profile, Seat, Signal,
};

/// How much news of a node is kept while it waits to be taken in.
const MAX_WAITING_NEWS: usize = 16_384;

#[derive(Debug)]
pub(super) struct Arrival {
    pub(super) link: LinkId,
    pub(super) profile: Profile,
    pub(super) node_snapshot: Option<NodeSnapshot>,
    /// What it has said since its snapshot.
    pub(super) news: Vec<News>,
}

impl Arrival {
    pub(super) fn keep(&mut self, news: News) {
        if self.news.len() < MAX_WAITING_NEWS && !news.is_fleeting() {
            self.news.push(news);
        }
    }
}

impl<P: Policy> Leader<P> {
    pub(super) fn on_arrived(&mut self, link: LinkId, hello: Hello) {
        let waiting = match &mut self.state {
            State::Gathering(gathering) => gathering.on_arrived(&hello, self.now),
            _ => None,
        };
        let Hello { profile, node_snapshot, news, .. } = hello;
        self.arrivals
            .insert(profile.contact.node.clone(), Arrival { link, profile, node_snapshot, news });
        let needed = self.config.job_config.min_nodes;
        if let Some(present) = waiting.filter(|&present| present < needed.min(MAX_COUNTED)) {
            self.emit(Event::Waiting { present, needed });
        }
    }

    pub(super) fn on_lost(&mut self, id: &NodeId, loss: Loss) {
        self.arrivals.remove(id);
        let Some(node) = self.roster.get(id) else { return };
        let loss = match node.status {
            Status::Draining(_) | Status::Left(_) => Loss::Drained,
            Status::Rebooting => Loss::Rebooting,
            _ => {
                self.emit_node(id, NodeChange::Lost(loss.clone()));
                loss
            }
        };
        self.lose_workers(id, &loss);
        self.node_tests.on_lost(id);
        self.roster.remove(id);
    }

    /// Its agent is about to leave too.
    pub(super) fn on_out_of_memory(&mut self, id: &NodeId) {
        self.emit_node(id, NodeChange::Lost(Loss::OutOfMemory));
        self.roster.set_status(id, Status::Left(Signal::KILL));
        self.lose_workers(id, &Loss::OutOfMemory);
    }

    /// Frees the node's seats, and counts the workers in them as failed.
    pub(super) fn lose_workers(&mut self, node: &NodeId, loss: &Loss) {
        let block = self.roster.vacate(node, self.now + self.config.timeouts.join);
        let cause = match loss {
            Loss::OutOfMemory => Cause::OutOfMemory,
            _ => Cause::NodeLost(loss.clone()),
        };
        let here = |holder: &&Holder| holder.node == *node && self.live(holder.worker).is_some();
        for holder in self.attempt.members.needed().filter(here).cloned().collect::<Vec<_>>() {
            self.on_fault(holder, cause.clone());
        }
        self.attempt.joiners.take(|joiner| joiner.node == *node);
        // It had no member left, but its snapshots may have been the last.
        if block.is_some() && self.is_running() && self.is_restoring() {
            self.halt();
        }
        self.changed = true;
    }

    /// Takes in the nodes that the plan no longer names. Whatever they held counts for nothing.
    pub(super) fn admit_arrivals(&mut self) {
        for id in self.arrivals.keys().cloned().collect::<Vec<_>>() {
            let may = match self.state {
                State::Running => !self.attempt.members.need(&id),
                State::Rendezvous(_) => true,
                _ => false,
            };
            if let Some(arrival) = may.then(|| self.arrivals.remove(&id)).flatten() {
                self.admit(&id, arrival);
            }
        }
    }

    fn admit(&mut self, id: &NodeId, Arrival { link, profile, node_snapshot, news }: Arrival) {
        self.roster.insert(link, profile);
        for news in &news {
            match news {
                News::Unwell(health_issue) if health_issue.need.bars_the_node() => {
                    self.roster.set_health_issue(id, Some(health_issue.clone()))
                }
                News::Well => self.roster.set_health_issue(id, None),
                _ => {}
            }
        }
        self.recall_remediations(id);
        if let Some(&News::Drain(signal)) = news.iter().find(|news| matches!(news, News::Drain(_)))
        {
            self.roster.set_status(id, Status::Draining(signal));
        }
        let block = self.vacancy(id).filter(|_| self.takes_joiners());
        let (mut notices, mut left_empty) = (Vec::new(), Vec::new());
        if let Some(node_snapshot) = node_snapshot {
            let may_stay = node_snapshot.start.is_same_attempt(self.plan.start);
            let seats: Vec<_> =
                block.iter().flat_map(|&at| self.roster.blocks()[at].seats()).collect();
            self.next_worker = self.next_worker.max(node_snapshot.newest_worker.0);
            for holder in node_snapshot.live {
                let has_closed = node_snapshot.notices.contains(&(holder.worker, Notice::Closed));
                if may_stay && !has_closed && seats.contains(&holder.seat) {
                    self.order(id, Order::SetAside(holder.worker));
                    self.await_joiner(holder);
                } else {
                    self.order(id, Order::Kill(holder.worker));
                }
            }
            notices = node_snapshot.notices;
            left_empty.extend(node_snapshot.left_empty.into_iter().filter(|_| may_stay));
        }
        if let Some(progress) = self.progress.clone() {
            self.tell(id, FromAgent::Event(Event::Progress(progress)));
        }
        if self.is_running() {
            self.tell(id, FromAgent::Plan(self.plan.clone()));
            // It may come to lead, and may have missed what operators have asked for.
            for event in self.policy.briefing(&self.plan) {
                self.tell(id, FromAgent::Event(event));
            }
            // It may come to lead, and be the only one left that could know.
            if self.attempt.loop_state.is_released() {
                self.order(id, Order::Release(self.plan.epoch));
            }
        }
        if let Some(block) = block {
            self.seat(id, block, &left_empty);
        }
        for (worker, notice) in notices {
            match notice {
                Notice::Started { pid, .. } => self.attempt.processes.add(worker, pid),
                Notice::NeedsRecord => self.on_notice(worker, notice),
                _ => {}
            }
        }
        news.into_iter().for_each(|news| self.on_news(id.clone(), news));
    }

    pub(super) fn takes_joiners(&self) -> bool {
        self.is_running() && self.attempt.loop_state.is_open()
    }

    /// The block that a node without one should take.
    fn vacancy(&self, id: &NodeId) -> Option<usize> {
        let node = self.roster.get(id).filter(|node| node.status == Status::Usable)?;
        let is_wanted = self.is_running() && (node.is_new || self.policy.refills(&self.plan));
        is_wanted.then(|| self.roster.vacancy(node, self.usable_seats())).flatten()
    }

    /// A node's seats get another try, but for those that it was itself told to leave empty.
    fn seat(&mut self, id: &NodeId, block: usize, left_empty: &[Seat]) {
        self.roster.seat(id, Some(block));
        self.emit_node(id, NodeChange::Seated);
        for seat in self.roster.blocks()[block].seats() {
            if !left_empty.contains(&seat) {
                self.attempt.vacancies.try_again(seat);
            }
            self.start_joiner(seat);
        }
        self.borrow_records();
    }

    /// Gives free blocks to nodes that have none.
    pub(super) fn seat_spares(&mut self) {
        let Some(spares) = self.is_running().then(|| self.roster.usable()) else { return };
        let spares = spares.filter(|node| node.block.is_none());
        for (id, is_new) in spares.map(|n| (n.id().clone(), n.is_new)).collect::<Vec<_>>() {
            let has_no_job = !self.has_job && self.attempt.processes.count() > 0;
            let has_room = || self.roster.blocks().iter().any(|block| block.node.is_none());
            let may_restart = has_no_job && !self.attempt.members.have_any_finished();
            match self.vacancy(&id) {
                Some(block) if self.takes_joiners() => self.seat(&id, block, &[]),
                // As under torchrun, a script that cannot take a node in starts again with it.
                block if may_restart && (block.is_some() || has_room()) => {
                    let decision = self.policy.decide_stuck(&self.plan, Obstacle::NodesChanged);
                    return self.restart_or_stop(decision);
                }
                None if is_new => {
                    self.roster.seat(&id, None);
                    self.emit_node(&id, NodeChange::Spare);
                }
                _ => {}
            }
        }
    }

    pub(super) fn expire_nodes(&mut self) {
        self.end_cool_downs();
        // A spare that can take the seats comes before giving them up.
        self.seat_spares();
        while self.is_running()
            && let Some(block) = self.roster.give_up(self.now)
        {
            let seats: Vec<_> = block.seats().collect();
            let is_wanted = seats.iter().any(|seat| !self.policy.parked().contains(seat));
            let Some(node) = block.node.map(|contact| contact.node) else { continue };
            // That of a barred or a drained node was told at the time.
            let status = self.roster.status(&node);
            if !matches!(status, Some(Status::Barred | Status::Withdrawn)) {
                self.emit(Event::Node { node, change: NodeChange::GivenUp, seats });
            }
            if let Some(obstacle) = self.is_too_small(&self.plan).filter(|_| is_wanted) {
                let decision = self.policy.decide_stuck(&self.plan, obstacle);
                self.restart_or_stop(decision);
            }
        }
        if self.is_running()
            && let Some(cuts) = self.cuts.take_if(|cuts| cuts.deadline() <= self.now)
        {
            self.evict_for(cuts);
        }
    }

    pub(super) fn on_cut(&mut self, epoch: Epoch, node: NodeId, peer: NodeId) {
        let deadline = self.now + self.config.timeouts.node;
        self.cuts.get_or_insert(Cuts::until(deadline)).add(epoch, node, peer);
    }

    fn evict_for(&mut self, cuts: Cuts) {
        let in_use = |epoch| self.attempt.members.use_epoch(epoch);
        let is_linked = |node: &NodeId| self.roster.get(node).is_some();
        let matters = |epoch, a: &NodeId, b: &NodeId| in_use(epoch) && is_linked(a) && is_linked(b);
        if let Some((id, peer)) = self.policy.evict(&cuts.pairs(matters), &self.config.node) {
            self.outputs.extend(self.roster.get(&id).map(|node| Output::HangUp(node.link)));
            self.on_lost(&id, Loss::CutOff(peer));
        }
    }
}
