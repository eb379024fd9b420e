//! A job of two nodes with four seats each, for the planner to decide about.

#![allow(dead_code, reason = "each file of tests uses a part")]

use std::time::Duration;

use reknit_policies::{PolicyPlanner, Rulebook};
use reknit_protocol::{
    Action, Address, Block, Cause, Commit, Contact, Decision, Event, Fault, Holder, JobConfig,
    NodeChange, NodeId, Obstacle, Overrides, Plan, Planner, Policy, Rank, Round, Seat, Signal,
    Situation, Stage, Start, Tally, WorkerId,
};

pub const KILLED: Cause = Cause::Killed { signal: Signal::KILL };
pub const EXITED: Cause = Cause::Exited { code: 1, raised: None };

/// Two nodes of four seats, and the first plan.
pub fn job(on_failure: Action, replica_size: u32) -> (PolicyPlanner, Plan) {
    job_with(on_failure, replica_size, Rulebook::default())
}

pub fn job_with(on_failure: Action, replica_size: u32, book: Rulebook) -> (PolicyPlanner, Plan) {
    let block = |first| {
        let node = Contact {
            node: holder(first, 0).node,
            address: Address::default(),
            data_port: 0,
            instance: 0,
        };
        Block { first: Seat(first), size: 4, node: Some(node) }
    };
    let mesh = format!("dp=auto,tp={replica_size}").parse().unwrap();
    let job_config = JobConfig {
        on_failure,
        mesh,
        min_nodes: 2,
        max_nodes: 2,
        ..Overrides::default().job_config()
    };
    let planner = PolicyPlanner::new(job_config, book);
    let members = (0..8).map(|seat| holder(seat, seat)).collect();
    let plan = planner.afresh(None, Start::default(), vec![block(0), block(4)], members);
    (planner, plan)
}

pub fn holder(seat: u32, worker: u32) -> Holder {
    let node = NodeId::new(if seat < 4 { "a" } else { "b" });
    Holder { seat: Seat(seat), worker: WorkerId(worker.into()), node }
}

pub fn without(plan: &Plan, lost: &[u32]) -> Vec<Holder> {
    plan.holders().filter(|holder| !lost.contains(&holder.seat.0)).cloned().collect()
}

pub fn commit() -> Commit {
    Commit {
        number: 2,
        next_step: 1,
        round: Round::Step(0),
        planned: None,
        tally: Tally::default(),
    }
}

pub fn fault(seat: u32, cause: Cause) -> Fault {
    Fault {
        holder: holder(seat, seat),
        rank: Some(Rank(seat)),
        pid: None,
        cause,
        output: String::new(),
    }
}

/// Seat `lost[0]` is the root cause, in a step that takes a minute. Only node a can be rebooted.
pub fn with_situation<T>(
    plan: &Plan,
    lost: &[u32],
    root: Fault,
    step: u64,
    work: impl FnOnce(Situation<'_>) -> T,
) -> T {
    work(Situation {
        now: Duration::from_secs(60 * step),
        plan,
        stage: Stage::Training { step: Some(step) },
        faults: &[root],
        copies: &without(plan, lost),
        can_reboot: lost[0] < 4,
        draining: false,
        spares: 0,
        seated_nodes: 2,
        absent_nodes: 0,
        is_restoring: false,
        emptied: Default::default(),
    })
}

/// Decides as the leader does, with a node that is back at once from any reboot.
pub fn answer(planner: &mut PolicyPlanner, situation: Situation<'_>) -> Decision {
    let Situation { now, stage, faults, .. } = situation;
    planner.witness(&Event::Fault { fault: faults[0].clone(), stage }, now);
    let decision = planner.decide(&situation);
    planner.witness(
        &Event::Decision { decision: decision.clone().into(), vacant: Vec::new(), ranks: 0 },
        now,
    );
    let node = faults[0].holder.node.clone();
    planner.witness(&Event::Node { node, change: NodeChange::Rebooted, seats: Vec::new() }, now);
    decision
}

pub fn decision(
    planner: &mut PolicyPlanner,
    plan: &Plan,
    lost: &[u32],
    cause: Cause,
    step: u64,
) -> Decision {
    with_situation(plan, lost, fault(lost[0], cause), step, |situation| answer(planner, situation))
}

pub fn decide(
    planner: &mut PolicyPlanner,
    plan: &Plan,
    lost: &[u32],
    cause: Cause,
    step: u64,
) -> (Action, Vec<Obstacle>) {
    let decision = decision(planner, plan, lost, cause, step);
    (decision.action, decision.obstacles)
}
