//! Finds the culprit where nobody has died: a straggler, a worker that hangs, a node that is cut off.

use std::collections::BTreeMap;

use reknit_protocol::{Cause, Detector, Finding, Holder, NodeId, Pace, Plan, Seen, Time, WorkerId};

use crate::{PolicyPlanner, blame};

impl Detector for PolicyPlanner {
    fn pace(&mut self, plan: &Plan, holder: &Holder, pace: Pace, now: Time) -> Option<Cause> {
        self.paces.learn(plan, holder, pace, &self.book, now)
    }

    fn is_straggler(&self, worker: WorkerId) -> bool {
        self.paces.is_straggler(worker)
    }

    fn blame(&mut self, seen: &[Seen<'_>], members: usize, now: Time) -> Vec<Finding> {
        let mut findings = self.blame.judge(seen, members, now);
        if let Some(last) = self.history.last_hang {
            findings.iter_mut().for_each(|finding| blame::allow_more(finding, last));
        }
        findings
    }

    /// The node that is in most of the cuts. A tie spares the leader.
    fn evict(&self, cuts: &[(NodeId, NodeId)], leader: &NodeId) -> Option<(NodeId, NodeId)> {
        let mut counts: BTreeMap<&NodeId, (usize, &NodeId)> = BTreeMap::new();
        for (a, b) in cuts {
            counts.entry(a).or_insert((0, b)).0 += 1;
            counts.entry(b).or_insert((0, a)).0 += 1;
        }
        let worst = counts.into_iter().max_by_key(|&(node, (count, _))| (count, node != leader));
        worst.map(|(node, (_, peer))| (node.clone(), peer.clone()))
    }
}
