//! The nodes that are linked to the leader, and which block of seats each has.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Block, HealthIssue, LinkId, NodeId, Profile, Seat, Signal, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Usable,
    CoolingDown(Time),
    /// It has cooled down, and is being checked.
    Checking,
    /// It gets no seats any more.
    Barred,
    Rebooting,
    /// An operator has drained it, or is doing so.
    Withdrawn,
    Draining(Signal),
    /// Its runner was told to end.
    Left(Signal),
}

#[derive(Debug)]
pub(super) struct Node {
    pub(super) link: LinkId,
    pub(super) profile: Profile,
    pub(super) status: Status,
    pub(super) block: Option<usize>,
    /// It has not yet been offered seats. Someone started it for a reason, whatever the policy.
    pub(super) is_new: bool,
    /// What keeps it from passing its check.
    pub(super) health_issue: Option<HealthIssue>,
}

impl Node {
    pub(super) fn id(&self) -> &NodeId {
        &self.profile.contact.node
    }
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    nodes: BTreeMap<NodeId, Node>,
    blocks: Vec<Block>,
    /// Blocks whose node is away, and when each is given up.
    kept: BTreeMap<usize, Time>,
    /// Blocks that have lost their node since the members last entered a plan.
    emptied: BTreeSet<usize>,
    /// These two follow the nodes' status, so that finding them is no walk of all nodes.
    cooling: BTreeMap<NodeId, Time>,
    draining: BTreeMap<NodeId, Signal>,
    /// Nodes that an operator has drained, and that the job cannot do without yet.
    withdrawing: BTreeSet<NodeId>,
    /// The node to reboot, and its block, once the plan that does without it is stored.
    reboot: Option<(NodeId, u32)>,
}

impl Roster {
    pub(super) fn get(&self, node: &NodeId) -> Option<&Node> {
        self.nodes.get(node)
    }

    pub(super) fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> {
        self.nodes.values()
    }

    pub(super) fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub(super) fn draining(&self) -> Vec<(NodeId, Signal)> {
        self.draining.clone().into_iter().collect()
    }

    pub(super) fn status(&self, node: &NodeId) -> Option<Status> {
        self.get(node).map(|node| node.status)
    }

    pub(super) fn is_leaving(&self, node: &NodeId) -> bool {
        matches!(self.status(node), Some(Status::Draining(_) | Status::Left(_)))
    }

    pub(super) fn withdraw(&mut self, node: &NodeId) {
        self.set_status(node, Status::Withdrawn);
        self.withdrawing.insert(node.clone());
    }

    pub(super) fn withdrawing(&self) -> &BTreeSet<NodeId> {
        &self.withdrawing
    }

    /// The drain is done, or called off.
    pub(super) fn end_withdrawal(&mut self, node: &NodeId) {
        self.withdrawing.remove(node);
    }

    /// Frees the node's block, and keeps it for the node until the deadline.
    pub(super) fn begin_reboot(&mut self, node: &NodeId, deadline: Time) {
        self.set_status(node, Status::Rebooting);
        self.reboot = self.vacate(node, deadline).map(|block| (node.clone(), block as u32));
    }

    pub(super) fn is_reboot_due(&self) -> bool {
        self.reboot.is_some()
    }

    pub(super) fn take_reboot(&mut self) -> Option<(NodeId, u32)> {
        self.reboot.take()
    }

    pub(super) fn usable(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.status == Status::Usable)
    }

    pub(super) fn insert(&mut self, link: LinkId, profile: Profile) {
        let node = Node {
            link,
            profile,
            status: Status::Usable,
            block: None,
            is_new: true,
            health_issue: None,
        };
        self.nodes.insert(node.id().clone(), node);
    }

    pub(super) fn remove(&mut self, node: &NodeId) -> Option<Node> {
        self.cooling.remove(node);
        self.draining.remove(node);
        self.nodes.remove(node)
    }

    pub(super) fn set_status(&mut self, id: &NodeId, status: Status) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        node.status = status;
        self.cooling.remove(id);
        self.draining.remove(id);
        match status {
            Status::CoolingDown(until) => drop(self.cooling.insert(id.clone(), until)),
            Status::Draining(signal) => drop(self.draining.insert(id.clone(), signal)),
            _ => {}
        }
    }

    pub(super) fn set_health_issue(&mut self, id: &NodeId, health_issue: Option<HealthIssue>) {
        if let Some(node) = self.nodes.get_mut(id) {
            node.health_issue = health_issue;
        }
    }

    pub(super) fn readmit(&mut self, id: &NodeId) {
        self.set_status(id, Status::Usable);
        self.nodes.get_mut(id).into_iter().for_each(|node| node.is_new = true);
    }

    /// The usable node that has `seat`.
    pub(super) fn node_of(&self, seat: Seat) -> Option<&Node> {
        let index = Block::find(&self.blocks, seat);
        let node = self.get(&self.blocks.get(index)?.node.as_ref()?.node)?;
        (node.block == Some(index) && node.status == Status::Usable).then_some(node)
    }

    /// The free block among the first `seats` that suits `node` best: its own, then one that is
    /// waited for, then any.
    pub(super) fn vacancy(&self, node: &Node, seats: u32) -> Option<usize> {
        let blocks = self.blocks.iter().enumerate().take_while(|(_, block)| block.first.0 < seats);
        let free = blocks.filter(|(at, block)| block.node.is_none() || self.kept.contains_key(at));
        let fitting = free.filter(|(_, block)| block.size == node.profile.seats);
        let best = fitting.min_by_key(|&(at, block)| {
            let wanted = node.profile.wants == Some(at as u32);
            (!block.belongs_to(node.id()), !wanted, block.node.is_none())
        });
        best.map(|(at, _)| at)
    }

    pub(super) fn seat(&mut self, id: &NodeId, block: Option<usize>) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        (node.block, node.is_new) = (block, false);
        if let Some(block) = block {
            self.blocks[block].node = Some(node.profile.contact.clone());
            self.kept.remove(&block);
        }
    }

    /// Frees a node's block for a spare, and keeps it for the node until the deadline.
    pub(super) fn vacate(&mut self, id: &NodeId, deadline: Time) -> Option<usize> {
        let block = self.nodes.get_mut(id)?.block.take()?;
        self.kept.insert(block, deadline);
        self.emptied.insert(block);
        Some(block)
    }

    pub(super) fn emptied(&self) -> &BTreeSet<usize> {
        &self.emptied
    }

    /// The members have entered a plan, so the nodes that have seats have their state too.
    pub(super) fn on_entered(&mut self) {
        self.emptied.retain(|at| self.kept.contains_key(at));
    }

    /// Frees a node's block, to be given up unless a spare takes it at once.
    pub(super) fn stop_keeping_for(&mut self, id: &NodeId, now: Time) {
        self.vacate(id, now);
        let its = self.kept.iter_mut().filter(|(at, _)| self.blocks[**at].belongs_to(id));
        its.for_each(|(_, deadline)| *deadline = now);
    }

    /// Takes the blocks of an earlier leader. Each is kept until its node is seated.
    pub(super) fn inherit(&mut self, blocks: Vec<Block>, deadline: impl Fn(&NodeId) -> Time) {
        let keep = |(at, block): (usize, &Block)| Some((at, deadline(&block.node.as_ref()?.node)));
        self.kept = blocks.iter().enumerate().filter_map(keep).collect();
        self.blocks = blocks;
    }

    /// Makes new blocks, with no gap before the last that has a node. `order` is by block.
    pub(super) fn lay_out(&mut self, order: &[NodeId], max_nodes: u32) {
        let sizes: Vec<u32> = order.iter().map(|id| self.nodes[id].profile.seats).collect();
        let mut first = 0;
        let block = |at: usize| {
            let size = *sizes.get(at).unwrap_or(&sizes[0]);
            first += size;
            Block { first: Seat(first - size), size, node: None }
        };
        self.blocks = (0..max_nodes as usize).map(block).collect();
        self.kept.clear();
        self.emptied.clear();
        self.nodes.values_mut().for_each(|node| node.block = None);
        order.iter().enumerate().for_each(|(at, id)| self.seat(id, Some(at)));
    }

    pub(super) fn is_kept(&self, block: usize) -> bool {
        self.kept.contains_key(&block)
    }

    pub(super) fn kept_blocks(&self) -> impl Iterator<Item = &Block> {
        self.kept.keys().map(|&at| &self.blocks[at])
    }

    pub(super) fn next_check(&self) -> Option<Time> {
        self.cooling.values().copied().min()
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.kept.values().copied().chain(self.next_check()).min()
    }

    pub(super) fn cooled_down(&self, now: Time) -> Vec<NodeId> {
        self.cooling.iter().filter(|(_, until)| **until <= now).map(|(id, _)| id.clone()).collect()
    }

    /// Stops keeping a block whose time has run out, and gives it as it was.
    pub(super) fn give_up(&mut self, now: Time) -> Option<Block> {
        let (&at, _) = self.kept.iter().find(|(_, deadline)| **deadline <= now)?;
        self.kept.remove(&at);
        Some(Block { node: self.blocks[at].node.take(), ..self.blocks[at] })
    }
}
