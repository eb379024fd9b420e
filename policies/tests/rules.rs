//! Rules, budgets, escalation, stragglers, and the choice between a scale-in and a wait.

mod job;

use std::time::Duration;

use job::{EXITED, KILLED, answer, decide, decision, fault, holder, job, job_with, with_situation};
use reknit_policies::{Amount, Pattern, PolicyPlanner, Rule, Rulebook, Tag};
use reknit_protocol::Action::{Auto, GiveUp, Quarantine, Reboot, Repair, Report, ScaleIn, Stop};
use reknit_protocol::{
    Action, Cause, Detector, Event, Fault, Hang, HangKind, HealthIssue, Loss, Need, Obstacle, Pace,
    Plan, Policy, Signal, Situation, Source,
};

const CRASHED: Cause = Cause::Killed { signal: Signal(11) };
const SECOND: Duration = Duration::from_secs(1);

fn ruled(rules: Vec<Rule>) -> (PolicyPlanner, Plan) {
    job_with(Auto, 1, Rulebook::with(rules))
}

/// What is done about the same fault in one step after another.
fn ladder(
    (mut planner, plan): (PolicyPlanner, Plan),
    seat: u32,
    cause: &Cause,
    times: u64,
) -> Vec<Action> {
    (0..times)
        .map(|step| decision(&mut planner, &plan, &[seat], cause.clone(), step).headline())
        .collect()
}

#[test]
fn a_node_that_keeps_crashing_is_repaired_rebooted_set_aside_and_given_up() {
    assert_eq!(
        ladder(job(Auto, 1), 0, &CRASHED, 6),
        [Auto, Auto, Reboot, Quarantine, GiveUp, GiveUp]
    );
    assert_eq!(
        ladder(job(Auto, 1), 4, &CRASHED, 4),
        [Auto, Auto, Quarantine, Quarantine],
        "it has no reboot action"
    );
    assert_eq!(ladder(job(Auto, 1), 0, &KILLED, 6), [Auto; 6]);
}

#[test]
fn repeats_are_counted_on_one_node_and_within_the_window() {
    let (mut planner, plan) = job(Auto, 1);
    let mut crash = |seat, step| decision(&mut planner, &plan, &[seat], CRASHED, step).headline();
    assert_eq!(
        [crash(0, 0), crash(4, 1), crash(1, 2), crash(0, 61), crash(2, 61)],
        [Auto, Auto, Auto, Auto, Reboot]
    );
}

#[test]
fn no_rule_reboots_a_node_for_a_bug_of_the_script() {
    let deadlock = Cause::Hung(Box::new(Hang::of(HangKind::Deadlocked, SECOND)));
    let page_fault =
        HealthIssue { xid: Some(31), ..HealthIssue::new(Source::KernelLog, Need::NewProcess, "") };
    for bug in [EXITED, deadlock, Cause::Unhealthy(page_fault)] {
        let (mut planner, plan) =
            ruled(vec![Rule { log: Pattern::new("").ok(), ..Rule::new("always", vec![Reboot]) }]);
        assert_eq!(
            decide(&mut planner, &plan, &[0], bug, 0),
            (Auto, vec![Obstacle::ScriptsOwnFault])
        );
    }
    let (mut planner, plan) = ruled(vec![Rule::new("always", vec![Reboot])]);
    (0..3).for_each(|step| drop(decide(&mut planner, &plan, &[4], CRASHED, step)));
    assert_eq!(
        decide(&mut planner, &plan, &[0], CRASHED, 3).1,
        [Obstacle::ScriptsOwnFault],
        "it crashes everywhere"
    );
}

#[test]
fn the_first_rule_whose_conditions_all_hold_decides() {
    let rules = vec![
        Rule { exit_codes: vec![3], ..Rule::new("code", vec![Stop]) },
        Rule { log: Some(Pattern::new("^loss is nan$").unwrap()), ..Rule::new("log", vec![Stop]) },
        Rule { min_spares: Some(1), ..Rule::new("spares", vec![Repair]) },
        Rule { max_remaining: Some(Amount::Percent(75.0)), ..Rule::new("few", vec![Repair]) },
        Rule { causes: vec![Tag::Exited], ..Rule::new("cause", vec![ScaleIn]) },
    ];
    let rule = |lost: &[u32], cause, output: &str, spares| {
        let ((mut planner, plan), root) =
            (ruled(rules.clone()), Fault { output: output.into(), ..fault(0, cause) });
        with_situation(&plan, lost, root, 0, |situation| {
            answer(&mut planner, Situation { spares, ..situation })
        })
        .rule
    };
    assert_eq!(rule(&[0], Cause::Exited { code: 3, raised: None }, "", 1).unwrap(), "code");
    assert_eq!(rule(&[0], EXITED, "step 1\nloss is nan\n", 1).unwrap(), "log");
    assert_eq!(rule(&[0], EXITED, "", 1).unwrap(), "spares");
    assert_eq!(rule(&[0, 1], EXITED, "", 0).unwrap(), "few");
    assert_eq!(rule(&[0], EXITED, "", 0).unwrap(), "cause");
    assert_eq!(rule(&[0], KILLED, "", 0), None);
}

#[test]
fn a_budget_runs_out_and_comes_back_and_a_drain_spends_none_of_it() {
    let rule = Rule {
        budget: Some(2),
        backoff: SECOND,
        max_backoff: SECOND * 3,
        ..Rule::new("twice", vec![Repair])
    };
    let (mut planner, plan) = ruled(vec![rule]);
    for step in 0..20 {
        assert_eq!(
            decide(&mut planner, &plan, &[0], Cause::NodeLost(Loss::Drained), step),
            (Auto, vec![])
        );
    }
    let mut kill = |step| {
        let decision = decision(&mut planner, &plan, &[0], KILLED, step);
        (decision.action, decision.delay.as_secs())
    };
    assert_eq!(
        [kill(20), kill(21), kill(22), kill(80)],
        [(Repair, 1), (Repair, 2), (Stop, 0), (Repair, 3)]
    );
}

#[test]
fn the_off_switches_and_the_least_size_hold_against_any_rule() {
    let decided = |action, book: fn(Rulebook) -> Rulebook, lost: &[u32]| {
        let (mut planner, plan) =
            job_with(Auto, 1, book(Rulebook::with(vec![Rule::new("r", vec![action])])));
        decide(&mut planner, &plan, lost, KILLED, 0)
    };
    assert_eq!(
        decided(Reboot, |book| Rulebook { may_reboot: false, ..book }, &[0]),
        (Auto, vec![Obstacle::RebootIsOff])
    );
    assert_eq!(
        decided(ScaleIn, |book| Rulebook { may_scale_in: false, ..book }, &[0]),
        (Repair, vec![Obstacle::ScaleInIsOff])
    );
    let least = |book| Rulebook { min_ranks: Amount::Percent(80.0), ..book };
    assert_eq!(decided(ScaleIn, least, &[0]), (ScaleIn, vec![]));
    assert_eq!(
        decided(ScaleIn, least, &[0, 1]),
        (Repair, vec![Obstacle::TooSmall { left: 6, least: 7 }])
    );
    assert_eq!(
        decided(GiveUp, least, &[0]),
        (Auto, vec![Obstacle::TooSmall { left: 4, least: 7 }])
    );
}

#[test]
fn only_so_many_nodes_are_rebooted_at_once() {
    let (mut planner, plan) = job(Reboot, 1);
    let first = with_situation(&plan, &[0], fault(0, KILLED), 0, |situation| {
        planner.witness(
            &Event::Fault { fault: fault(0, KILLED), stage: situation.stage },
            situation.now,
        );
        planner.decide(&situation)
    });
    planner
        .witness(&Event::Decision { decision: first.into(), vacant: Vec::new(), ranks: 4 }, SECOND);
    let second = with_situation(&plan, &[4], fault(4, KILLED), 1, |s| {
        planner.decide(&Situation { can_reboot: true, ..s })
    });
    assert_eq!(second.obstacles, [Obstacle::RebootsAtOnce(1)]);
}

#[test]
fn a_symptom_is_only_reported_unless_a_rule_or_its_need_asks_for_more() {
    let slow = Cause::Slow { computing: SECOND * 2, usual: SECOND };
    let ails = |need| Cause::Unhealthy(HealthIssue::new(Source::Probe, need, "it ails"));
    let foreseen = |rules, cause, is_culprit| {
        let (planner, plan) = ruled(rules);
        with_situation(&plan, &[0], fault(0, cause), 0, |situation| {
            planner.foresee(&situation, is_culprit).headline()
        })
    };
    assert_eq!(foreseen(vec![Rule::new("any fault", vec![Stop])], slow.clone(), true), Report);
    assert_eq!(
        foreseen(
            vec![Rule { causes: vec![Tag::Slow], ..Rule::new("evict", vec![Auto]) }],
            slow,
            true
        ),
        Auto
    );
    let needs = Need::ALL.map(|need| foreseen(Vec::new(), ails(need), false));
    assert_eq!(needs, [Report, Report, Quarantine, Reboot, Reboot]);
    assert_eq!(foreseen(Vec::new(), ails(Need::NewProcess), true), Auto);
}

fn pace(step: Duration, computing: Duration, share: u32) -> Pace {
    Pace { steps: 5, step, computing, share, shards: 8, ..Pace::default() }
}

#[test]
fn a_straggler_is_slower_than_its_own_position_for_a_whole_window() {
    let slow_seats = |computing: &dyn Fn(u32, u32) -> (u32, u32)| {
        let ((mut planner, plan), mut found) = (job(Auto, 2), Vec::new());
        for (second, seat) in (0..60).flat_map(|second| (0..8).map(move |seat| (second, seat))) {
            let (time, share) = computing(seat, second);
            let pace = pace(SECOND, SECOND / 10 * time, share);
            found.extend(
                planner.pace(&plan, &holder(seat, seat), pace, SECOND * second).map(|_| seat),
            );
        }
        found
    };
    assert_eq!(slow_seats(&|seat, _| (if seat == 4 { 8 } else { 2 + seat % 2 * 6 }, 1)), [4]);
    assert_eq!(
        slow_seats(&|seat, second| (if seat == 4 && second % 20 > 0 { 8 } else { 2 }, 1)),
        []
    );
    assert_eq!(
        slow_seats(&|seat, _| if seat < 2 { (8, 2) } else { (4, 1) }),
        [],
        "its share is larger"
    );
}

#[test]
fn auto_waits_where_that_loses_less_than_a_smaller_step() {
    let chosen = |step: u32, set_up: Option<u32>| {
        let (mut planner, plan) = job(Auto, 1);
        planner.pace(&plan, &holder(1, 1), pace(SECOND * step, SECOND, 1), SECOND);
        planner.witness(&Event::LoopOpened(set_up.map(|seconds| SECOND * seconds)), SECOND);
        let decision = decision(&mut planner, &plan, &[0], KILLED, 0);
        (decision.action, decision.estimate.map(|e| (e.wait.as_secs(), e.scale_in.as_secs())))
    };
    assert_eq!(chosen(1, Some(20)), (Auto, Some((20, 10))));
    assert_eq!(chosen(60, Some(20)), (Repair, Some((20, 60))));
    assert_eq!(chosen(60, None), (Auto, None));
}
