//! The same campaign for state that has no replica.

mod seeds;

use std::panic::catch_unwind;

use reknit_protocol::snapshots::Level;
use reknit_protocol::{Action, Cause, Decision, Event, Obstacle, Outcome};
use reknit_sim::{Planted, Run, Scenario, run};
use seeds::{obstacles, seeds};

fn decisions(run: &Run) -> impl Iterator<Item = &Decision> {
    run.events.iter().filter_map(|event| match event {
        Event::Decision { decision, .. } => Some(&**decision),
        _ => None,
    })
}

fn judge(scenario: Scenario, run: &Run) {
    let died_after_the_loop = obstacles(run).any(|obstacle| *obstacle == Obstacle::LoopEnded);
    let has_ended_well = matches!(run.outcome, Outcome::Succeeded | Outcome::Stopped(_));
    assert!(has_ended_well || died_after_the_loop, "{:?}", run.outcome);
    let keeps_memory = scenario.nodes == 1 && scenario.snapshots > Some(Level::Off);
    let is_lost =
        obstacles(run).any(|it| matches!(it, Obstacle::StateLost(_) | Obstacle::Stranded));
    assert!(!(keeps_memory && is_lost), "invariant 12: the state is lost while its node lives");
}

/// Whether it has gone back after the loss of a node, and trained on.
fn has_outlived_a_node(run: &Run) -> bool {
    let is_a_loss = |it: &&Event| matches!(it, Event::Fault { fault, .. } if matches!(fault.cause, Cause::NodeLost(_)));
    let restarts = |it: &&Event| matches!(it, Event::Decision { decision, .. } if decision.action == Action::Restart);
    let mut after =
        run.events.iter().skip_while(|it| !is_a_loss(it)).take_while(|it| !restarts(it));
    after.any(|it| matches!(it, Event::Recovered { .. }))
}

#[test]
fn no_seed_mixes_two_snapshots_or_loses_one_and_every_job_ends() {
    let (mut seen, mut failed) = ([0; 5], Vec::new());
    for seed in seeds() {
        let scenario = Scenario::with_snapshots(seed);
        let Ok(Some(run)) =
            catch_unwind(|| Some(run(scenario, seed)).inspect(|it| judge(scenario, it)))
        else {
            failed.push(seed);
            continue;
        };
        let kinds = [
            decisions(&run).any(|it| it.goes_back),
            has_outlived_a_node(&run),
            decisions(&run).any(|it| it.goes_back && it.headline() == Action::Reboot),
            obstacles(&run).any(|it| matches!(it, Obstacle::CopyLost(_))),
            run.snapshots_saved > 0,
        ];
        seen.iter_mut().zip(kinds).for_each(|(count, is)| *count += usize::from(is));
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!(
        "runs that go back, outlive a node, reboot, lose a copy too, save a snapshot: {seen:?}"
    );
    assert!(seen.iter().all(|&count| count >= seeds().count() / 200), "the faults hit too little");
}

#[test]
fn a_mix_of_parts_from_two_steps_is_caught() {
    let is_caught = |seed| {
        let scenario =
            Scenario { planted: Some(Planted::MixTwoSteps), ..Scenario::with_snapshots(seed) };
        let message =
            catch_unwind(|| run(scenario, seed)).err().and_then(|it| it.downcast::<String>().ok());
        message.is_some_and(|message| message.contains("members differ in what they committed"))
    };
    assert!((0..200).any(is_caught));
}

#[test]
fn a_worker_that_has_saved_for_a_deposed_leader_is_replaced_when_its_node_returns() {
    let seed = 9542;
    let run = run(Scenario::with_snapshots(seed).without_tree(), seed);
    let is_of_a_returned_worker = |event: &Event| {
        matches!(event, Event::Fault { fault, .. }
            if fault.rank.is_none() && matches!(fault.cause, Cause::Stranded { .. }))
    };
    assert!(run.events.iter().any(is_of_a_returned_worker));
    assert_eq!(run.outcome, Outcome::Succeeded);
}
