//! Many seeds over each layout and action.

mod seeds;

use std::panic::catch_unwind;

use reknit_protocol::{Action, Event, Loss, NodeChange, Obstacle, Outcome};
use reknit_sim::{Planted, Run, Scenario, run, scale};
use seeds::{obstacles, seeds};

/// The most bytes that etcd takes in a request, unless it is told otherwise.
const ETCD_LIMIT: usize = 3 << 19;

fn has_change(run: &Run, wanted: &NodeChange) -> bool {
    run.events.iter().any(|e| matches!(e, Event::Node { change, .. } if change == wanted))
}

fn judge(scenario: Scenario, run: &Run) {
    let died_after_the_loop = obstacles(run).any(|obstacle| *obstacle == Obstacle::LoopEnded);
    let lost_its_last_node = matches!(run.outcome, Outcome::Stopped(_));
    assert!(
        run.outcome == Outcome::Succeeded || died_after_the_loop || lost_its_last_node,
        "{:?}",
        run.outcome
    );
    for obstacle in obstacles(run) {
        let is_a_budget = matches!(
            obstacle,
            Obstacle::TooManyErrors(_) | Obstacle::JoinRefused(_) | Obstacle::RestartsSpent(_)
        );
        assert!(!is_a_budget, "{obstacle}");
    }
    let action = if scenario.on_failure == Action::Reboot {
        scenario.during_reboot
    } else {
        scenario.on_failure
    };
    let was_scaled = run.events.iter().any(|event| matches!(event, Event::Scaling { .. }));
    let keeps_its_size =
        action == Action::Repair || !scenario.is_elastic && action != Action::ScaleIn;
    if keeps_its_size && !lost_its_last_node && !was_scaled {
        let least = scenario.mesh.replica_axis().size * scenario.min_nodes / scenario.max_nodes;
        assert!(
            run.fewest_replicas >= least as usize,
            "invariant 5: a repair trains below full size"
        );
    }
}

#[test]
fn no_seed_breaks_an_invariant_and_every_job_ends() {
    let mut seen = [0; 9];
    let mut failed = Vec::new();
    for seed in seeds() {
        let scenario = Scenario::of(seed);
        match catch_unwind(|| Some(run(scenario, seed)).inspect(|run| judge(scenario, run))) {
            Ok(Some(run)) => {
                let kinds = [
                    run.events.iter().any(|event| matches!(event, Event::Recovered { .. })),
                    has_change(&run, &NodeChange::Leads),
                    has_change(&run, &NodeChange::Lost(Loss::Silent)),
                    has_change(&run, &NodeChange::Seated),
                    has_change(&run, &NodeChange::Draining),
                    run.events.iter().any(|e| matches!(e, Event::Decision { decision, .. } if decision.headline() == Action::Reboot)),
                    has_change(&run, &NodeChange::Passed),
                    has_change(&run, &NodeChange::Drained),
                    run.events.iter().any(|event| matches!(event, Event::Scaling { .. })),
                ];
                seen.iter_mut().zip(kinds).for_each(|(count, is)| *count += usize::from(is));
            }
            _ => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!(
        "runs with a recovery, a new leader, a silent node, a node seated, a drain, a reboot, a quarantine's end, an operator's drain, a scaling: {seen:?}"
    );
    assert!(seen.iter().all(|&count| count >= seeds().count() / 100), "the faults hit too little");
}

#[test]
fn each_planted_fault_is_caught() {
    use Planted::{DropTheCompareAndSwap, DropTheEpochCheck, SkipTheVote};
    for (planted, invariant) in
        [(SkipTheVote, 3), (DropTheEpochCheck, 3), (DropTheCompareAndSwap, 1)]
    {
        let is_caught = |seed| {
            let scenario = Scenario { planted: Some(planted), ..Scenario::of(seed) };
            let panic = catch_unwind(|| run(scenario, seed)).err();
            let message = panic.and_then(|panic| panic.downcast::<String>().ok());
            message.is_some_and(|message| message.contains(&format!("invariant {invariant}:")))
        };
        assert!((0..500).any(is_caught), "{planted:?} goes unnoticed");
    }
}

fn gentle(seed: u64) -> Scenario {
    Scenario { saves: true, gentle: true, ..Scenario::of(seed) }
}

#[test]
fn no_committed_step_is_given_up_while_its_state_lives() {
    let runs = seeds().map(|seed| (seed, catch_unwind(|| run(gentle(seed), seed)).ok()));
    let (mut failed, mut stops, mut restarts) = (Vec::new(), 0, 0);
    for (seed, run) in runs {
        let Some(run) = run else {
            failed.push(seed);
            continue;
        };
        stops += usize::from(matches!(run.outcome, Outcome::Stopped(_)));
        restarts += usize::from(obstacles(&run).any(|it| matches!(it, Obstacle::StateLost(_))));
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    assert!(stops.min(restarts) >= seeds().count() / 100, "the faults hit too little");

    let planted = |seed| Scenario { planted: Some(Planted::SkipTheLastSave), ..gentle(seed) };
    assert!((0..100).any(|seed| catch_unwind(|| run(planted(seed), seed)).is_err()));
}

fn replay(seed: u64) {
    judge(Scenario::of(seed), &run(Scenario::of(seed).without_tree(), seed));
}

#[test]
fn a_new_leader_does_not_wait_for_workers_that_the_old_one_has_told_to_save() {
    replay(13604);
}

#[test]
fn an_operators_drain_is_called_off_when_its_node_has_the_last_copy() {
    replay(14595);
}

#[test]
fn an_operators_drain_is_called_off_when_the_job_waits_on_its_node_alone() {
    replay(71645);
}

#[test]
fn a_job_ends_when_its_leader_is_lost_after_the_loop() {
    for seed in [11153, 30059, 42754] {
        replay(seed);
    }
}

#[test]
fn a_leaver_does_not_take_a_later_round_for_the_one_it_voted_in() {
    for seed in [46702, 58480, 76710] {
        replay(seed);
    }
}

#[test]
fn a_new_leader_knows_of_the_parts_that_workers_saved_as_they_left() {
    for seed in [37113, 114254] {
        run(gentle(seed).without_tree(), seed);
    }
}

#[test]
fn leavers_save_when_those_who_were_to_stay_have_failed() {
    run(gentle(160393).without_tree(), 160393);
}

#[test]
fn one_seed_replays_a_run() {
    assert_eq!(run(Scenario::of(4), 4).events, run(Scenario::of(4), 4).events);
}

#[test]
fn a_vote_costs_a_node_the_logarithm_of_the_nodes_and_a_recovery_their_number() {
    let costs = scale::Costs::default();
    let [small, large] = [256, 16_384].map(|nodes| scale::vote(nodes, 8, costs));
    assert!(large.bytes <= 2 * small.bytes, "{small:?} {large:?}");
    let [small, large] = [256, 16_384].map(|nodes| scale::lose_a_node(nodes, 8, costs));
    assert!(large.messages <= small.messages * 65, "{small:?} {large:?}");
    assert!(large.bytes <= small.bytes * 70, "{small:?} {large:?}");
    assert!(large.largest_write < ETCD_LIMIT, "{large:?}");
}
