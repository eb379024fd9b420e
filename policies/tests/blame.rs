//! Who is blamed, given where each worker stands.

mod job;

use std::time::Duration;

use reknit_policies::Patience;
use reknit_protocol::HangKind::{Busy, Deadlocked, Frozen};
use reknit_protocol::{
    Action, Awaits, Call, Cause, Detector, Doing, Event, Fault, Finding, Hang, HangKind, Part,
    Policy, ProgressPage, Seat, Seen, Stage, StallReport,
};

const SECOND: Duration = Duration::from_secs(1);

/// It has made these calls in each of its groups, and been idle in a short step for so long.
fn working(calls: &[(u64, u64)], seconds: u32) -> StallReport {
    let mut patience = Patience::default();
    patience.learn_step(SECOND / 10);
    let progress_page =
        ProgressPage { part: Part::Step, calls: Some(calls.to_vec()), ..ProgressPage::default() };
    StallReport {
        progress_page,
        still: SECOND * seconds,
        idle: SECOND * seconds,
        stopped: None,
        limits: patience.limits(&Part::Step),
    }
}

/// It waits in the last call of the first of its groups.
fn waiting(calls: &[(u64, u64)], seconds: u32) -> StallReport {
    let (mut stall_report, (key, number)) = (working(calls, seconds), calls[0]);
    stall_report.progress_page.doing = Doing::Calling;
    stall_report.progress_page.last_call = Some(Call {
        kind: "all_reduce".into(),
        group: key.to_string(),
        key,
        number,
        ..Call::default()
    });
    stall_report
}

fn findings(stall_reports: &[StallReport], members: usize) -> Vec<Finding> {
    let (mut planner, plan) = job::job(Action::Auto, 1);
    let seen = plan.members.iter().zip(stall_reports).map(|(holder, stall_report)| Seen {
        holder,
        stall_report,
        is_member: true,
    });
    planner.blame(&seen.collect::<Vec<_>>(), members, SECOND)
}

/// Each as its seat, what it is called, and how many wait for it.
fn blamed(stall_reports: &[StallReport]) -> Vec<(u64, HangKind, u32)> {
    let fatal = |finding| match finding {
        Finding::HangVerdict(hang_verdict) if hang_verdict.is_fatal => {
            Some((hang_verdict.worker.0, hang_verdict.hang.kind, hang_verdict.hang.waiters))
        }
        _ => None,
    };
    findings(stall_reports, stall_reports.len()).into_iter().filter_map(fatal).collect()
}

#[test]
fn blame_follows_a_chain_of_groups_to_the_one_that_waits_for_nobody() {
    // Seats 0 and 1 share group 1, seats 1 and 2 group 2, and seats 2 and 3 group 3.
    let chain = |seconds| {
        [
            waiting(&[(1, 5)], 99),
            waiting(&[(2, 5), (1, 4)], 99),
            waiting(&[(3, 5), (2, 4)], 99),
            working(&[(3, 4)], seconds),
        ]
    };
    assert_eq!(blamed(&chain(30)), [(3, Deadlocked, 3)]);
    assert_eq!(blamed(&chain(29)), []);
    assert_eq!(findings(&chain(30)[..3], 4), [], "the one that they wait for is moving");
}

#[test]
fn a_rank_that_nobody_waits_for_is_not_blamed_beside_the_one_that_is() {
    assert_eq!(
        blamed(&[waiting(&[(1, 5)], 40), working(&[(1, 5)], 40), working(&[(1, 4)], 40)]),
        [(2, Deadlocked, 1)]
    );
    assert_eq!(blamed(&[working(&[(1, 5)], 299), working(&[(1, 5)], 299)]), []);
    assert_eq!(blamed(&[working(&[(1, 5)], 300), working(&[(1, 5)], 301)]), [(1, Deadlocked, 0)]);
}

#[test]
fn a_busy_rank_gets_ten_times_as_long_unless_a_group_would_time_out_first() {
    let busy = |seconds| StallReport { idle: Duration::ZERO, ..working(&[(1, 4)], seconds) };
    assert_eq!(blamed(&[waiting(&[(1, 5)], 299), busy(299)]), []);
    assert_eq!(blamed(&[waiting(&[(1, 5)], 300), busy(300)]), [(1, Busy, 1)]);
    let mut impatient = waiting(&[(1, 5)], 54);
    impatient.progress_page.last_call.as_mut().unwrap().timeout = Some(SECOND * 60);
    assert_eq!(blamed(&[impatient, busy(54)]), [(1, Busy, 1)]);
}

#[test]
fn a_stopped_rank_is_blamed_at_once_unless_all_are() {
    let stopped = StallReport { stopped: Some(SECOND / 2), ..waiting(&[(1, 5)], 0) };
    assert_eq!(blamed(&[working(&[(1, 4)], 1), stopped.clone()]), [(1, Frozen, 0)]);
    assert_eq!(blamed(&[stopped.clone(), stopped]), []);
}

#[test]
fn ranks_that_wait_for_each_other_get_an_error_with_both_sides() {
    let [Finding::Disagreement(message)] =
        &findings(&[waiting(&[(1, 5), (2, 4)], 3), waiting(&[(2, 5), (1, 4)], 3)], 2)[..]
    else {
        panic!()
    };
    assert!(message.contains("seat 0 waits in all_reduce (call 5 in group 1), but seat 1 waits in all_reduce (call 5 in group 2)"));
}

#[test]
fn a_call_that_all_have_made_blames_nobody() {
    assert!(matches!(
        findings(&[waiting(&[(1, 5)], 30), waiting(&[(1, 5)], 30)], 2)[..],
        [Finding::Unexplained(_)]
    ));
}

#[test]
fn a_barrier_waits_ten_minutes_for_a_script_that_has_only_heartbeats() {
    let pair = |kind: &str, seconds| {
        let (mut waiter, mut late) = (waiting(&[(1, 5)], seconds), working(&[(1, 4)], seconds));
        waiter.progress_page.last_call.as_mut().unwrap().kind = kind.into();
        late.progress_page.part = Part::Heartbeat;
        blamed(&[waiter, late])
    };
    assert_eq!(pair("all_reduce", 30), [(1, Deadlocked, 1)]);
    assert_eq!(pair("barrier", 599), []);
    assert_eq!(pair("barrier", 600), [(1, Deadlocked, 1)]);
}

#[test]
fn a_send_that_a_receive_from_any_rank_may_have_taken_closes_no_cycle() {
    let (mut receiver, mut sender) = (waiting(&[(1, 5)], 9), waiting(&[(2, 1), (1, 4)], 9));
    sender.progress_page.last_call.as_mut().unwrap().awaits = Awaits::Peer(Seat(0));
    assert_eq!(findings(&[receiver.clone(), sender.clone()], 2).len(), 1);
    receiver.progress_page.takes_from_any = true;
    assert_eq!(findings(&[receiver, sender], 2), []);
}

#[test]
fn where_waits_are_only_guessed_the_idlest_rank_alone_is_blamed() {
    let mut blocked = working(&[], 300);
    blocked.progress_page.doing = Doing::Blocked;
    let on_a_device = StallReport { idle: Duration::ZERO, ..working(&[], 300) };
    assert_eq!(blamed(&[blocked, on_a_device, working(&[], 300)]), [(2, Deadlocked, 1)]);
}

#[test]
fn a_step_that_hangs_again_gets_four_times_as_long() {
    let (mut planner, plan) = job::job(Action::Auto, 1);
    let hang = Hang { step: Some(7), ..Hang::of(Deadlocked, SECOND * 30) };
    let (holder, cause) = (plan.members[0].clone(), Cause::Hung(Box::new(hang)));
    let fault = Fault { holder, rank: None, pid: None, cause, output: String::new() };
    planner.witness(&Event::Fault { fault, stage: Stage::Training { step: Some(7) } }, SECOND);
    for (step, seconds, is_fatal) in [(7, 40, false), (7, 120, true), (8, 40, true)] {
        let mut stall_reports = [working(&[(1, 4)], seconds), waiting(&[(1, 5)], seconds)];
        stall_reports[0].progress_page.step = Some(step);
        let seen = plan.members.iter().zip(&stall_reports);
        let seen =
            seen.map(|(holder, stall_report)| Seen { holder, stall_report, is_member: true });
        let found = planner.blame(&seen.collect::<Vec<_>>(), 2, SECOND);
        assert!(
            matches!(&found[..], [Finding::HangVerdict(it)] if it.is_fatal == is_fatal),
            "{found:?}"
        );
    }
}
