//! Runs the pair test: when no culprit is known, before a node returns, and for `reknit check`.

use std::collections::{BTreeMap, BTreeSet};

use super::Leader;
use super::roster::Status;
use crate::node_test::{NodeTest, Pair};
use crate::{Event, HealthIssue, Need, NodeId, Order, Outcome, PairTest, Policy, Source, Time};

#[derive(Debug, Default)]
pub(super) struct NodeTests {
    present: Option<Round>,
    /// Nodes that have passed their own check after a quarantine.
    waiting: BTreeSet<NodeId>,
    rounds: u64,
}

#[derive(Debug)]
struct Round {
    node_test: NodeTest,
    pairs: Vec<Pair>,
    awaited: BTreeSet<NodeId>,
    failures: BTreeMap<NodeId, String>,
    deadline: Time,
}

impl NodeTests {
    pub(super) fn enqueue(&mut self, node: NodeId) {
        self.waiting.insert(node);
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.present.as_ref().map(|round| round.deadline)
    }

    /// A test with a node that is lost says nothing of the other, which is tested again.
    pub(super) fn on_lost(&mut self, node: &NodeId) {
        let Some(Round { pairs, awaited, .. }) = &mut self.present else { return };
        for (a, b) in pairs.extract_if(.., |(a, b)| a == node || b == node) {
            awaited.remove(&a);
            awaited.remove(&b);
        }
    }
}

impl<P: Policy> Leader<P> {
    /// Tests all usable nodes, unless a node test is under way.
    pub(super) fn test_nodes(&mut self) {
        let nodes: Vec<NodeId> = self.roster.usable().map(|node| node.id().clone()).collect();
        if self.node_tests.present.is_none()
            && (nodes.len() > 1 || self.config.job_config.only_checks)
        {
            self.begin_round(NodeTest::new(nodes, Vec::new()));
        }
    }

    pub(super) fn on_paired(&mut self, node: NodeId, round: u64, result: Result<(), String>) {
        let is_present = round == self.round_number();
        if let Some(present) = self.node_tests.present.as_mut().filter(|_| is_present)
            && present.awaited.remove(&node)
        {
            present.failures.extend(result.err().map(|why| (node, why)));
        }
    }

    pub(super) fn advance_node_tests(&mut self) {
        let is_over = |round: &mut Round| round.awaited.is_empty() || round.deadline <= self.now;
        if let Some(Round { mut node_test, pairs, awaited, failures, .. }) =
            self.node_tests.present.take_if(is_over)
        {
            let failure = |node: &NodeId| {
                let silence = awaited.contains(node).then(|| format!("node {node} gave no answer"));
                failures.get(node).cloned().or(silence)
            };
            let judge = |(a, b): Pair| {
                let failure = failure(&a).or_else(|| failure(&b));
                let failure =
                    failure.map(|why| format!("its test with node {b} has failed: {why}"));
                ((a, b), failure)
            };
            node_test.learn(pairs.into_iter().map(judge).collect());
            self.begin_round(node_test);
        }
        if self.node_tests.present.is_none() && !self.node_tests.waiting.is_empty() {
            let suspects: Vec<_> =
                std::mem::take(&mut self.node_tests.waiting).into_iter().collect();
            let good = self.roster.usable().take(suspects.len()).map(|node| node.id().clone());
            self.begin_round(NodeTest::new(suspects, good.collect()));
        }
    }

    /// No two leaders give a round the same number.
    fn round_number(&self) -> u64 {
        u64::from(self.config.term) << 32 | self.node_tests.rounds
    }

    fn begin_round(&mut self, mut node_test: NodeTest) {
        node_test.good.retain(|node| self.roster.get(node).is_some());
        node_test.suspects.retain(|node| self.roster.get(node).is_some());
        let pairs = node_test.next_round();
        if pairs.is_empty() {
            return self.conclude_node_test(node_test);
        }
        self.node_tests.rounds += 1;
        let (round, timeout) = (self.round_number(), self.config.timeouts.check);
        for (node, peer) in pairs.iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
            if let Some(peer) = self.roster.get(peer).map(|peer| peer.profile.contact.clone()) {
                self.order(node, Order::Pair(PairTest { round, peer, timeout }));
            }
        }
        let deadline = self.now + timeout + self.config.timeouts.node;
        let awaited = pairs.iter().flat_map(|(a, b)| [a.clone(), b.clone()]).collect();
        self.node_tests.present =
            Some(Round { node_test, pairs, awaited, failures: BTreeMap::new(), deadline });
    }

    fn conclude_node_test(&mut self, NodeTest { good, bad, suspects, .. }: NodeTest) {
        let is_checking =
            |id: &&NodeId| self.roster.get(id).is_some_and(|node| node.status == Status::Checking);
        // With nobody to be tested with, its own check is all that speaks for a node.
        let passed: Vec<_> = good.iter().chain(&suspects).filter(is_checking).cloned().collect();
        let is_return = !passed.is_empty() || bad.keys().any(|id| is_checking(&id));
        passed.iter().for_each(|id| self.readmit(id));
        self.changed = true;
        if self.config.job_config.only_checks {
            return self.end_check(good, bad, suspects);
        }
        if !is_return {
            let bad = bad.clone().into_iter().collect();
            self.emit(Event::Tested { good: good.len() as u32, bad, unknown: suspects });
        }
        for (node, reason) in bad {
            if is_return {
                self.quarantine(&node, reason);
            } else {
                self.on_unwell(node, HealthIssue::new(Source::Check, Need::Quarantine, &reason));
            }
        }
    }

    fn end_check(
        &mut self,
        good: Vec<NodeId>,
        mut bad: BTreeMap<NodeId, String>,
        mut unknown: Vec<NodeId>,
    ) {
        let ailing =
            self.roster.nodes().filter_map(|node| Some((node.id(), node.health_issue.as_ref()?)));
        bad.extend(ailing.map(|(id, health_issue)| (id.clone(), health_issue.to_string())));
        let (judged, came) = (good.len() + bad.len() + unknown.len(), self.roster.nodes().len());
        let needed = self.config.job_config.min_nodes as usize;
        if came == 1 {
            unknown.clear();
        }
        let outcome = match (bad.len(), unknown.len()) {
            (0, 0) if judged.min(came) < needed => {
                Outcome::CannotGoOn("a node has left before the check was over".into())
            }
            (0, 0) => Outcome::Succeeded,
            (0, _) => Outcome::CannotGoOn(
                "no pair of nodes has passed; check the network between them, or add a good node"
                    .into(),
            ),
            (bad, _) => Outcome::CannotGoOn(format!("{bad} of {came} nodes failed the check")),
        };
        self.emit(Event::Tested {
            good: good.len() as u32,
            bad: bad.into_iter().collect(),
            unknown,
        });
        self.end(outcome);
    }
}
