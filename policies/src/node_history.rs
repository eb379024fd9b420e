//! What has happened to each node: its losses, reboots and quarantines.

use std::collections::BTreeMap;
use std::time::Duration;

use reknit_protocol::{Bar, Loss, NodeChange, NodeId, NodeRecord, Time};

/// A node that is lost this often within the window is flapping.
const MAX_LOSSES: usize = 3;
const LOSS_WINDOW: Duration = Duration::from_secs(600);
/// Each quarantine of a node is twice as long as its last, up to this or to `--cool-down`.
const LONGEST_QUARANTINE: Duration = Duration::from_secs(3600);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub(crate) struct NodeHistory {
    losses: Recent,
    reboots: Recent,
    /// Nodes that are away for a reboot, and since when.
    rebooting: BTreeMap<NodeId, Time>,
    /// The latest that was measured.
    reboot_time: Option<Duration>,
    bars: BTreeMap<NodeId, Bar>,
    quarantines: BTreeMap<NodeId, u32>,
}

/// When something has happened to which node, oldest first.
type Recent = Vec<(Time, NodeId)>;

fn add(recent: &mut Recent, window: Duration, node: &NodeId, now: Time) {
    recent.drain(..recent.partition_point(|(at, _)| now.saturating_sub(*at) >= window));
    recent.push((now, node.clone()));
}

impl NodeHistory {
    pub(crate) fn begin_reboot(&mut self, node: &NodeId, now: Time) {
        add(&mut self.reboots, HOUR, node, now);
        self.rebooting.insert(node.clone(), now);
    }

    pub(crate) fn witness(&mut self, node: &NodeId, change: &NodeChange, now: Time) {
        match change {
            NodeChange::Lost(Loss::Closed | Loss::Silent | Loss::CutOff(_)) => {
                add(&mut self.losses, LOSS_WINDOW, node, now)
            }
            // A leader that was itself cut off has taken all the others for lost.
            NodeChange::Leads => self.losses.clear(),
            NodeChange::Rebooted => {
                let since = self.rebooting.remove(node);
                self.reboot_time =
                    since.map(|since| now.saturating_sub(since)).or(self.reboot_time);
            }
            NodeChange::RebootFailed(_) | NodeChange::GivenUp => drop(self.rebooting.remove(node)),
            NodeChange::Quarantined { time, .. } => {
                self.bars.insert(node.clone(), Bar::Until(now + *time));
                *self.quarantines.entry(node.clone()).or_default() += 1;
            }
            NodeChange::Barred(_) => drop(self.bars.insert(node.clone(), Bar::ForGood)),
            NodeChange::Drained => drop(self.bars.insert(node.clone(), Bar::UntilResumed)),
            NodeChange::Passed => drop(self.bars.remove(node)),
            _ => {}
        }
    }

    pub(crate) fn record(&self, node: &NodeId, cool_down: Duration) -> NodeRecord {
        let doubled =
            cool_down * (1 << self.quarantines.get(node).map_or(0, |&times| times.min(12)));
        NodeRecord {
            bar: self.bars.get(node).copied(),
            is_rebooting: self.rebooting.contains_key(node),
            is_flapping: self.losses.iter().filter(|(_, lost)| lost == node).count() >= MAX_LOSSES,
            next_quarantine: doubled.min(LONGEST_QUARANTINE.max(cool_down)),
        }
    }

    pub(crate) fn drained(&self) -> impl Iterator<Item = &NodeId> {
        self.bars.iter().filter(|(_, bar)| **bar == Bar::UntilResumed).map(|(node, _)| node)
    }

    pub(crate) fn reboot_time(&self) -> Option<Duration> {
        self.reboot_time
    }

    pub(crate) fn reboots_in_the_last_hour(&self, node: &NodeId, now: Time) -> u32 {
        let recent = self.reboots.iter().filter(|(at, _)| now.saturating_sub(*at) < HOUR);
        recent.filter(|(_, rebooted)| rebooted == node).count() as u32
    }

    /// A node whose seats went to a spare is never given up, so none counts for over an hour.
    pub(crate) fn reboots_under_way(&self, now: Time) -> u32 {
        self.rebooting.values().filter(|&&since| now.saturating_sub(since) < HOUR).count() as u32
    }
}
