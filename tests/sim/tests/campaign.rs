//! Many seeds over each layout and action. `REKNIT_SIM_SEEDS` sets how many.

use reknit_protocol::{Action, Event, Obstacle, Outcome};
use reknit_sim::{Run, Scenario, run};

/// Nodes, seats on each, seats in a replica, and the leader's crashes. The last spans nodes.
const LAYOUTS: [(u32, u32, u32, u32); 6] =
    [(1, 4, 1, 0), (1, 4, 1, 8), (1, 6, 2, 8), (3, 2, 1, 0), (2, 4, 2, 0), (4, 2, 4, 0)];

fn campaign(on_failure: Action, judge: impl Fn(&Scenario, &Run)) {
    let seeds = std::env::var("REKNIT_SIM_SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    let mut recoveries = 0;
    for (nodes, seats_per_node, replica_size, leader_crashes) in LAYOUTS {
        let scenario = Scenario {
            nodes,
            seats_per_node,
            replica_size,
            on_failure,
            steps: 12,
            kills: 6,
            leader_crashes,
        };
        for seed in 0..seeds {
            println!("{scenario:?}, seed {seed}");
            let run = run(scenario, seed);
            let died_after_the_loop = obstacles(&run).any(|o| *o == Obstacle::LoopEnded);
            assert!(run.outcome == Outcome::Succeeded || died_after_the_loop, "{:#?}", run.events);
            judge(&scenario, &run);
            recoveries +=
                run.events.iter().filter(|e| matches!(e, Event::Recovered { .. })).count();
        }
    }
    assert!(recoveries as u64 > seeds, "the kills hit too little to show anything");
}

fn obstacles(run: &Run) -> impl Iterator<Item = &Obstacle> {
    run.events.iter().flat_map(|event| match event {
        Event::Decision { decision, .. } => &decision.obstacles[..],
        _ => &[],
    })
}

fn restarts_only_when_state_is_lost(_: &Scenario, run: &Run) {
    use Obstacle::{LoopEnded, NoWholeReplica, NothingCommitted, StateLost};
    for obstacle in obstacles(run) {
        assert!(
            matches!(obstacle, StateLost(_) | NothingCommitted | NoWholeReplica | LoopEnded),
            "{obstacle}"
        );
    }
}

#[test]
fn auto_loses_no_step_and_never_hangs() {
    campaign(Action::Auto, restarts_only_when_state_is_lost);
}

#[test]
fn scale_in_loses_no_step_and_never_hangs() {
    campaign(Action::ScaleIn, restarts_only_when_state_is_lost);
}

#[test]
fn repair_trains_every_step_at_full_size() {
    campaign(Action::Repair, |scenario, run| {
        restarts_only_when_state_is_lost(scenario, run);
        let replicas = scenario.nodes * scenario.seats_per_node / scenario.replica_size;
        assert_eq!(run.fewest_replicas, replicas as usize);
    });
}

#[test]
fn restart_never_starts_a_joiner() {
    campaign(Action::Restart, |_, run| {
        assert!(!run.events.iter().any(|e| matches!(
            e,
            Event::WorkerStarted { joiner: true, .. } | Event::Joined { .. }
        )));
    });
}

#[test]
fn one_seed_replays_a_run() {
    let scenario = Scenario {
        nodes: 2,
        seats_per_node: 2,
        replica_size: 1,
        on_failure: Action::Auto,
        steps: 12,
        kills: 6,
        leader_crashes: 0,
    };
    assert_eq!(run(scenario, 3).events, run(scenario, 3).events);
}
