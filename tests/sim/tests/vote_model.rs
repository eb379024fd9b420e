//! Checks the commit rule in every order in which a vote can go along the tree, and at every point
//! at which it can stop.
//!
//! A node that dies or is halted only takes no further step, and what it has sent may or may not be
//! read. So each state of a vote without faults stands for all runs in which some nodes die there,
//! halfway or not, and the rest are then halted.

use std::collections::BTreeSet;

use reknit_protocol::worker::{Verdict, Worker};
use reknit_protocol::{
    Ballot, Begin, Commit, Epoch, Holder, NodeId, Notice, Plan, Round, Seat, WorkerId,
};
use reknit_sim::votes::Poll;

/// When a node takes its sum for the whole, and passes the vote.
type Rule = fn(&Poll, usize, usize) -> Option<&Ballot>;

fn plan(epoch: u64, begin: Begin, nodes: impl Iterator<Item = usize>) -> Plan {
    let holder =
        |at| Holder { seat: Seat(at as u32), worker: WorkerId(at as u64), node: NodeId::new("n") };
    Plan { epoch: Epoch(epoch), begin, members: nodes.map(holder).collect(), ..Plan::default() }
}

fn ballot(node: usize) -> Ballot {
    Ballot::new(Round::Step(0), None, [(node.to_string(), (1.0, 1))].into(), Vec::new())
}

/// Halts the nodes that are not in the set of bits `dead`, and has each act on the newest commit.
fn recover(poll: &Poll, nodes: usize, dead: usize, rule: Rule) -> Result<(), String> {
    let survivors = || (0..nodes).filter(|node| dead >> node & 1 == 0);
    let halt = |node: usize| {
        let mut worker = Worker::new(WorkerId(node as u64), Some(plan(0, Begin::Afresh, 0..nodes)));
        worker.load(Commit::unknown()).unwrap();
        let has_passed = rule(poll, node, nodes).map(|all| worker.pass(all.clone())).is_some();
        worker.handle_halt(Epoch(0));
        let answer = std::iter::from_fn(|| worker.poll()).last();
        let Some(Notice::Halted { commit: Some(commit), .. }) = answer else { panic!("no answer") };
        (node, worker, has_passed, commit)
    };
    let halted: Vec<_> = survivors().map(halt).collect();
    let newest = halted.iter().map(|it| &it.3).max_by_key(|it| it.number).unwrap().clone();
    if newest.number == 1 && newest.tally.sums.len() != nodes {
        return Err("a step commits without some node's ballot".into());
    }
    for (node, mut worker, has_passed, _) in halted {
        worker.handle_plan(plan(1, Begin::AfterFault(newest.clone()), survivors()));
        let is_told = !has_passed && matches!(worker.verdict(), Some(Verdict::Committed(_)));
        if is_told && !poll.has_begun(node) {
            return Err("a node commits a step that it has not finished".into());
        } else if worker.commit() != Some(&newest) {
            return Err("survivors differ in what is committed".into());
        }
    }
    Ok(())
}

/// Gives the number of states.
fn check(nodes: usize, rule: Rule) -> Result<usize, String> {
    let (mut seen, mut unseen, mut outcomes) =
        (BTreeSet::new(), vec![Poll::default()], BTreeSet::new());
    while let Some(poll) = unseen.pop() {
        // A recovery depends only on who has voted, and on what each has passed.
        let outcome = (0..nodes)
            .map(|it| (poll.has_begun(it), rule(&poll, it, nodes).map(|it| format!("{it:?}"))));
        if outcomes.insert(Vec::from_iter(outcome)) {
            (0..(1 << nodes) - 1).try_for_each(|dead| recover(&poll, nodes, dead, rule))?;
        }
        let mut can_move = false;
        for node in 0..nodes {
            let mut next = poll.clone();
            if !next.has_begun(node) {
                next.begin(node, ballot(node));
            } else if !next.advance(node, nodes, |_| true) {
                continue;
            }
            can_move = true;
            if seen.insert(Vec::from_iter((0..nodes).map(|node| next.progress(node)))) {
                unseen.push(next);
            }
        }
        if !can_move && (0..nodes).any(|node| poll.result(node, nodes).is_none()) {
            return Err("a vote with no fault hangs".into());
        }
    }
    Ok(seen.len())
}

#[test]
fn survivors_agree_wherever_any_nodes_die_in_a_vote() {
    for nodes in 1..=8 {
        println!("{nodes} nodes: {} states", check(nodes, Poll::result).unwrap());
    }
}

#[test]
fn an_inner_node_that_passes_on_its_own_subtree_is_caught() {
    let hasty: Rule = |poll, node, nodes| match poll.progress(node)? {
        (1, 1) if node == 2 => poll.sum(node),
        _ => poll.result(node, nodes),
    };
    assert_eq!(check(4, hasty), Err("a step commits without some node's ballot".into()));
}
