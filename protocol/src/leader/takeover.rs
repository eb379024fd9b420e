//! A leader that finds the job already running: it hears what each node knows, and goes on from
//! there. Where nothing was lost, healthy workers notice nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::nodes::Arrival;
use super::rendezvous::Wait;
use super::{Leader, LeaderConfig, LoopPhase, State};
use crate::{
    Begin, Block, Cause, Event, Exit, FromAgent, Hello, Holder, Loss, News, NodeChange, NodeId,
    NodeSnapshot, Notice, Order, Plan, Policy, RunId, Seat, Time, Timeouts, WorkerId,
};

/// The wait for the nodes that the newest plan names.
#[derive(Debug)]
pub(super) struct Gathering {
    began: Time,
    run: RunId,
    expected: usize,
    missing: BTreeSet<NodeId>,
    drained: BTreeSet<NodeId>,
    arrived: u32,
    /// When the first node came that is part of the run.
    alive_since: Option<Time>,
}

impl Gathering {
    pub(super) fn new(plan: &Plan, config: &LeaderConfig, now: Time) -> Self {
        let named = plan.holders().chain(&plan.leavers);
        let mut missing: BTreeSet<NodeId> = named.map(|holder| holder.node.clone()).collect();
        // While nobody trains, a node with no worker may have the snapshots.
        let blocks = plan.blocks.iter().filter(|_| plan.members.is_empty());
        missing.extend(blocks.flat_map(|block| &block.node).map(|it| it.node.clone()));
        // The old leader was seen to be gone, and is worth a wait only if it has the last copy.
        if missing.len() > 1 {
            missing.retain(|node| Some(node) != config.predecessor.as_ref());
        }
        missing.insert(config.node.clone());
        let (run, expected) = (plan.start.run, missing.len());
        Self {
            began: now,
            run,
            expected,
            missing,
            drained: BTreeSet::new(),
            arrived: 0,
            alive_since: None,
        }
    }

    pub(super) fn expected(&self) -> usize {
        self.expected
    }

    /// Gives the number of nodes so far, while none of them is part of the run.
    pub(super) fn on_arrived(&mut self, hello: &Hello, now: Time) -> Option<u32> {
        self.missing.remove(&hello.profile.contact.node);
        self.drained.extend(hello.draining.iter().cloned());
        self.arrived = self.arrived.saturating_add(1);
        if hello
            .node_snapshot
            .as_ref()
            .is_some_and(|node_snapshot| node_snapshot.start.run == self.run)
        {
            self.alive_since.get_or_insert(now);
        }
        self.alive_since.is_none().then_some(self.arrived)
    }

    pub(super) fn deadline(&self, config: &LeaderConfig) -> Time {
        // If most nodes are missing, this one may be the one that is cut off. They get the time to
        // take over in their turn.
        let patience =
            config.timeouts.node * if self.missing.len() * 2 > self.expected { 3 } else { 1 };
        match self.alive_since {
            None if self.arrived < config.job_config.min_nodes => {
                self.began + config.timeouts.rendezvous
            }
            _ if self.missing.is_empty() => self.began,
            since => since.unwrap_or(self.began) + patience,
        }
    }
}

impl<P: Policy> Leader<P> {
    pub(super) fn take_over(&mut self) {
        let State::Gathering(gathering) = &self.state else { return };
        if self.now < gathering.deadline(&self.config) {
            return;
        }
        self.changed = true;
        let plans = std::mem::take(&mut self.config.plans);
        let Some(plan) = plans.last().filter(|_| gathering.alive_since.is_some()) else {
            // The ledger is what an earlier run left behind.
            self.state =
                State::Rendezvous(Wait::first(gathering.began + self.config.timeouts.rendezvous));
            return;
        };
        let drained = gathering.drained.clone();
        self.inherit(plan);

        let mut holders: BTreeMap<NodeId, Vec<Holder>> = BTreeMap::new();
        self.attempt
            .members
            .needed()
            .for_each(|h| holders.entry(h.node.clone()).or_default().push(h.clone()));
        let mut found = Findings::default();
        for (id, holders) in holders {
            let block = Block::find(&plan.blocks, holders[0].seat);
            let missed = self.arrivals.get(&id).and_then(|arrival| missed(&plans, block, arrival));
            match missed.and_then(|missed| Some((missed, self.arrivals.remove(&id)?))) {
                Some((missed, arrival)) => {
                    self.resume(block, &holders, missed, arrival, &mut found)
                }
                None if drained.contains(&id) => found.lost.insert(0, (id, Loss::Drained)),
                None if self.config.predecessor.as_ref() == Some(&id) => {
                    found.lost.push((id, Loss::Deposed))
                }
                None => found.lost.push((id, Loss::Missing)),
            }
        }
        self.stalls.set_trouble_since(Some(self.config.leaderless_since));
        self.go_on(found);
        self.stalls.set_trouble_since(None);
    }

    /// Takes up the plan, and what any node knows of the attempt as a whole.
    fn inherit(&mut self, plan: &Plan) {
        let node_snapshots = self.arrivals.values().flat_map(|arrival| &arrival.node_snapshot);
        let (mut entered, mut departed) = (false, BTreeSet::<Seat>::new());
        let mut constraints = Vec::new();
        for node_snapshot in node_snapshots {
            self.next_worker = self.next_worker.max(node_snapshot.newest_worker.0);
            self.has_job |= node_snapshot.has_job;
            if node_snapshot.start.is_same_attempt(plan.start) {
                if node_snapshot.released {
                    self.attempt.loop_state.reach(LoopPhase::Released);
                }
                entered |=
                    node_snapshot.notices.iter().any(|(_, n)| *n == Notice::Entered(plan.epoch));
                departed.extend(&node_snapshot.departed);
                constraints.extend(node_snapshot.constraints.clone());
                // A node that has missed the newest plan may have missed that a seat is wanted again.
                if node_snapshot.epoch == plan.epoch || node_snapshot.epoch.next() == plan.epoch {
                    self.attempt.vacancies.give_up(node_snapshot.left_empty.iter().copied());
                }
            }
        }
        self.adopt(plan.clone(), plan.is_at_edge() && !entered);
        if constraints.is_empty() {
            // Whatever the policy has heard of snapshots, no node that had any is left.
            self.policy.witness(&Event::Constrained(Box::default()), self.now);
        }
        constraints.into_iter().for_each(|found| self.on_constrained(*found));
        for holder in plan.holders() {
            self.attempt.vacancies.try_again(holder.seat);
        }
        if self.is_too_small(plan).is_some() {
            self.attempt.vacancies.try_all_again();
        }
        self.state = State::Running;
        if entered || plan.begin != Begin::Afresh {
            self.attempt.loop_state.reach(LoopPhase::Open);
        }
        // A node is told to reboot only once a plan does without it.
        let can_reboot = self.arrivals.values().any(|arrival| arrival.profile.can_reboot);
        let needed: BTreeSet<_> = self.attempt.members.needed().map(|it| &it.node).collect();
        let Timeouts { join, reboot, .. } = self.config.timeouts;
        self.roster.inherit(plan.blocks.clone(), |node| {
            self.now + if can_reboot && !needed.contains(node) { join.max(reboot) } else { join }
        });
        for holder in self.attempt.members.needed().cloned().collect::<Vec<_>>() {
            let is_joiner = self.attempt.members.is_entering(holder.seat);
            // The release has cancelled the joiners.
            if departed.contains(&holder.seat) || is_joiner && self.attempt.loop_state.is_released()
            {
                self.attempt.members.finish(holder.worker);
            } else if is_joiner {
                self.attempt.joiners.set_aside(holder, self.now);
            }
        }
    }

    /// Takes in a node whose workers are still what the plan says they are.
    fn resume(
        &mut self,
        block: usize,
        holders: &[Holder],
        missed: &[Arc<Plan>],
        Arrival { link, profile, node_snapshot, news }: Arrival,
        found: &mut Findings,
    ) {
        let id = profile.contact.node.clone();
        // Its tunnels have died with the agent that the plan names.
        found.must_halt |= self.plan.blocks[block].node.as_ref() != Some(&profile.contact);
        self.roster.insert(link, profile);
        self.roster.seat(&id, Some(block));
        missed.iter().for_each(|plan| self.tell(&id, FromAgent::Plan(Arc::clone(plan))));
        if let Some(node_snapshot) =
            node_snapshot.filter(|s| s.start.is_same_attempt(self.plan.start))
        {
            found.must_halt |= node_snapshot.halted && missed.is_empty();
            // One that was set aside before the release waits for a plan that will not come.
            let has_closed = |worker| node_snapshot.notices.contains(&(worker, Notice::Closed));
            for holder in holders.iter().filter(|holder| node_snapshot.live.contains(holder)) {
                if self.attempt.loop_state.is_released() && !has_closed(holder.worker) {
                    self.attempt.members.finish(holder.worker);
                    self.order(&id, Order::Kill(holder.worker));
                }
            }
            let mut ends = Vec::new();
            for (worker, notice) in node_snapshot.notices {
                match notice {
                    Notice::Failed(_) | Notice::Exited(_) => ends.push((worker, notice)),
                    Notice::Started { pid, .. } => self.attempt.processes.add(worker, pid),
                    notice => found.notices.push((worker, notice)),
                }
            }
            let vanished = holders.iter().filter(|holder| !node_snapshot.live.contains(holder));
            ends.extend(vanished.map(|h| (h.worker, Notice::Failed(Cause::Unresponsive))));
            found.ends.extend(ends);
            let mut others = node_snapshot.live;
            others.retain(|holder| !self.attempt.members.contains(holder.worker));
            for holder in others {
                if !self.attempt.loop_state.is_open() {
                    self.order(&id, Order::Kill(holder.worker));
                } else {
                    // It may be a leaver that the old leader never got to set aside.
                    self.order(&id, Order::SetAside(holder.worker));
                    self.await_joiner(holder);
                }
            }
        }
        found.news.extend(news.into_iter().map(|news| (id.clone(), news)));
    }

    fn go_on(&mut self, Findings { notices, ends, mut news, lost, must_halt }: Findings) {
        if self.config.job_config.max_nodes > 1 {
            self.emit_node(&self.config.node.clone(), NodeChange::Leads);
        }
        // A worker's end is judged by whether its node is leaving.
        for (node, news) in news.extract_if(.., |(_, news)| matches!(news, News::Drain(_))) {
            self.on_news(node, news);
        }
        notices.into_iter().for_each(|(worker, notice)| self.on_notice(worker, notice));
        if self.attempt.loop_state.is_released() {
            self.order_all(Order::Release(self.plan.epoch));
            let gone = self
                .attempt
                .members
                .needed()
                .filter(|h| self.attempt.members.has_finished(h.worker));
            for holder in gone {
                self.attempt.departures.add(holder.seat);
            }
        }
        let (successes, failures): (Vec<_>, Vec<_>) =
            ends.into_iter().partition(|(_, notice)| *notice == Notice::Exited(Exit::Success));
        successes.into_iter().for_each(|(worker, notice)| self.on_notice(worker, notice));
        for (node, loss) in lost {
            self.emit_node(&node, NodeChange::Lost(loss.clone()));
            self.lose_workers(&node, &loss);
        }
        failures.into_iter().for_each(|(worker, notice)| self.on_notice(worker, notice));
        // No node is left that knows of the snapshots which the plan waits for, or they are no more.
        let script = &self.attempt.script;
        let can_go_on = script.allows_new_members()
            && (script.snapshots().is_some() || self.plan.has_all_state(&self.plan.keepers));
        let waits_in_vain = self.plan.members.is_empty() && !can_go_on;
        if (must_halt || waits_in_vain) && self.is_running() {
            self.halt();
        }
        if self.is_running() && self.attempt.loop_state.is_open() && self.policy.refills(&self.plan)
        {
            self.vacant().into_iter().for_each(|seat| self.start_joiner(seat));
        }
        news.into_iter().for_each(|(node, news)| self.on_news(node, news));
    }
}

/// What the nodes' snapshots come to.
#[derive(Default)]
struct Findings {
    notices: Vec<(WorkerId, Notice)>,
    ends: Vec<(WorkerId, Notice)>,
    news: Vec<(NodeId, News)>,
    lost: Vec<(NodeId, Loss)>,
    must_halt: bool,
}

/// The plans that a node must still be sent. None if its workers cannot be brought up to date.
fn missed<'a>(plans: &'a [Arc<Plan>], block: usize, arrival: &Arrival) -> Option<&'a [Arc<Plan>]> {
    let (oldest, newest) = (plans.first()?, plans.last()?);
    let contact = newest.blocks.get(block)?.node.as_ref();
    match &arrival.node_snapshot {
        Some(NodeSnapshot { start, epoch, .. }) if start.is_same_attempt(newest.start) => {
            plans.get(epoch.next().0.checked_sub(oldest.epoch.0)? as usize..)
        }
        // A node that has started again would take its dead founders' names.
        _ if oldest.begin == Begin::Afresh && plans.len() == 1 => {
            (contact == Some(&arrival.profile.contact)).then_some(plans)
        }
        _ => None,
    }
}
