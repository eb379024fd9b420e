//! The planner's choices and plans, one case at a time. The simulator runs it at random.

mod job;

use job::{EXITED, KILLED, commit, decide, fault, holder, job, without};
use reknit_policies::{Flaw, PolicyPlanner, check};
use reknit_protocol::snapshots::Level;
use reknit_protocol::{
    Action, Begin, Cause, Constraints, Decision, Event, Holder, Loss, NodeId, Obstacle, Plan,
    Planner, Policy, Rank, Seat, Time, Transfer, WorkerId,
};

#[test]
fn scale_in_removes_the_whole_replica() {
    let (planner, first) = job(Action::Auto, 2);
    let plan = planner.after_fault(&first, &without(&first, &[0]), commit(), false);
    assert_eq!(plan.members, without(&first, &[0, 1]));
    assert_eq!(plan.rank_of(WorkerId(2)), Some(Rank(0)));
    assert_eq!(check(Some(&first), &plan), Ok(()));
}

#[test]
fn growth_waits_for_a_whole_replica_and_takes_donors_from_its_own_node() {
    let (planner, first) = job(Action::Auto, 2);
    let small = planner.after_fault(&first, &without(&first, &[7]), commit(), false);
    assert_eq!(planner.grow(&small, &[holder(6, 6)]), None);
    let grown = planner.grow(&small, &[holder(6, 6), holder(7, 70)]).unwrap();
    let pairs = [(4, 6), (5, 7)].map(|(donor, joiner)| Transfer {
        donor: Seat(donor),
        joiner: Seat(joiner),
        others: [None; 3],
    });
    assert_eq!(grown.transfers(), pairs);
}

#[test]
fn with_no_whole_replica_the_job_is_repaired_if_every_position_has_a_copy() {
    let (mut planner, plan) = job(Action::ScaleIn, 4);
    assert_eq!(
        decide(&mut planner, &plan, &[0, 5], KILLED, 1),
        (Action::Repair, vec![Obstacle::NoWholeReplica])
    );
    let lost = vec![Obstacle::StateLost(Seat(1)), Obstacle::RestartsSpent(0)];
    assert_eq!(decide(&mut planner, &plan, &[1, 5], KILLED, 2), (Action::Stop, lost));
}

#[test]
fn kills_have_no_limit_while_steps_commit_but_one_step_has() {
    let (mut planner, plan) = job(Action::Auto, 1);
    assert!(
        (0..1000).all(|step| decide(&mut planner, &plan, &[0], KILLED, step).0 == Action::Auto)
    );
    let stuck: Vec<_> = (0..10).map(|_| decide(&mut planner, &plan, &[0], KILLED, 1000)).collect();
    assert_eq!(stuck[8].0, Action::Auto);
    assert_eq!(stuck[9].1[0], Obstacle::NoProgress { step: 1000, times: 10 });
}

#[test]
fn the_scripts_own_failures_are_limited_by_the_hour() {
    let (mut planner, plan) = job(Action::Auto, 1);
    assert!((0..50).all(|n| decide(&mut planner, &plan, &[0], EXITED, 10 * n).0 == Action::Auto));
    let often: Vec<_> =
        (1000..1011).map(|step| decide(&mut planner, &plan, &[0], EXITED, step)).collect();
    assert_eq!(often[9].0, Action::Auto);
    assert_eq!(often[10].1[0], Obstacle::TooManyErrors(11));
}

#[test]
fn a_seat_whose_joiners_keep_failing_is_given_up() {
    let (mut planner, first) = job(Action::Repair, 1);
    let held = planner.after_fault(&first, &without(&first, &[3]), commit(), true);
    let actions = [(); 3].map(|()| {
        planner
            .decide_joiner(
                &held,
                &fault(3, EXITED),
                Decision::new(Action::Repair, Action::Repair, Vec::new()),
            )
            .action
    });
    assert_eq!(actions, [Action::Repair, Action::Repair, Action::ScaleIn]);
    assert!(!planner.grow(&held, &[]).unwrap().hold);
}

#[test]
fn the_checker_refuses_plans_that_would_lose_or_invent_state() {
    let (planner, first) = job(Action::Auto, 2);
    let small = planner.after_fault(&first, &without(&first, &[7]), commit(), false);
    let grown = planner.grow(&small, &[holder(6, 6), holder(7, 70)]).unwrap();
    let with = |pairs: &[(u32, u32)]| {
        let transfers = pairs.iter().map(|&(donor, joiner)| Transfer {
            donor: Seat(donor),
            joiner: Seat(joiner),
            others: [None; 3],
        });
        check(Some(&small), &Plan { begin: Begin::AtEdge(transfers.collect()), ..grown.clone() })
    };
    assert_eq!(with(&[(0, 6)]), Err(Flaw::NoState(Seat(7))));
    assert_eq!(with(&[(0, 6), (0, 7)]), Err(Flaw::BadDonor(Seat(7))));
    assert_eq!(check(Some(&first), &grown), Err(Flaw::BrokenChain));
    let broken = Plan { members: without(&small, &[0]), ..small.clone() };
    assert_eq!(check(Some(&first), &broken), Err(Flaw::BrokenReplicas));
}

#[test]
fn a_node_is_rebooted_only_where_that_can_help_and_only_so_often() {
    let (mut planner, plan) = job(Action::Reboot, 1);
    let (a, b) = (NodeId::new("a"), NodeId::new("b"));
    let mut obstacles =
        |lost: &[u32], cause, step| decide(&mut planner, &plan, lost, cause, step).1;
    assert_eq!(obstacles(&[0], EXITED, 1), [Obstacle::ScriptsOwnFault]);
    assert_eq!(
        obstacles(&[0], Cause::NodeLost(Loss::Silent), 2),
        [Obstacle::OutOfReach(a.clone())]
    );
    assert_eq!(obstacles(&[4], KILLED, 3), [Obstacle::NoRebootAction(b)]);
    assert_eq!(obstacles(&[0, 4, 5, 6, 7], KILLED, 4), [Obstacle::LastCopy(a.clone())]);
    assert!((5..8).all(|step| obstacles(&[0], KILLED, step).is_empty()));
    assert_eq!(obstacles(&[0], KILLED, 8), [Obstacle::TooManyReboots { node: a, times: 3 }]);
    assert_eq!(obstacles(&[0], KILLED, 70), []);
}

#[test]
fn a_stored_ledger_keeps_its_bytes() {
    use reknit_protocol::{Ledger, LedgerError};
    let (planner, first) = job(Action::Auto, 2);
    let small = planner.after_fault(&first, &without(&first, &[7]), commit(), false);
    let grown = planner.grow(&small, &[holder(6, 6), holder(7, 70)]).unwrap();
    let leader = first.blocks[0].node.clone().unwrap();
    let ledger = Ledger { term: 3, leader, plans: vec![small.into(), grown.into()], ended: None };
    let bytes = ledger.encode();
    let stored = "03030161000000000002000401016100000000040401016200000000020100000801000401030200000000\
         00000000010201010000000000020000040004040200000002000008010004010302000000000000000002\
         020406000000050700000000030000040004040300074601000000";
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), stored);
    assert_eq!(Ledger::decode(&bytes).as_ref(), Ok(&ledger));
    assert!((0..bytes.len()).all(|cut| Ledger::decode(&bytes[..cut]) == Err(LedgerError::Damaged)));
    assert_eq!(Ledger::decode(&[4]), Err(LedgerError::Version(4)));
    for past_the_end in [holder(u32::MAX, 0), Holder { worker: WorkerId(u64::MAX), ..holder(0, 0) }]
    {
        let plans = vec![Plan { keepers: vec![past_the_end], ..first.clone() }.into()];
        let bytes = Ledger { plans, ..ledger.clone() }.encode();
        assert_eq!(Ledger::decode(&bytes), Err(LedgerError::Damaged));
    }
}

#[test]
fn a_joiner_draws_on_its_own_node_alone_and_on_a_new_node_on_four_that_take_turns() {
    let (planner, first) = job(Action::Auto, 1);
    let donors = |lost: &[u32]| -> Vec<Vec<u32>> {
        let small = planner.after_fault(&first, &without(&first, lost), commit(), false);
        let joiners: Vec<_> = lost.iter().map(|&seat| holder(seat, 70 + seat)).collect();
        let grown = planner.grow(&small, &joiners).unwrap();
        assert_eq!(check(Some(&small), &grown), Ok(()));
        let all =
            |it: &Transfer| [it.donor].into_iter().chain(it.other_donors()).map(|s| s.0).collect();
        grown.transfers().iter().map(all).collect()
    };
    assert_eq!(donors(&[6, 7]), [[4, 5], [5, 4]]);
    assert_eq!(donors(&[4, 5, 6, 7]), [[0, 1, 2, 3], [1, 2, 3, 0], [2, 3, 0, 1], [3, 0, 1, 2]]);
}

fn constrained(on_failure: Action, found: Constraints) -> (PolicyPlanner, Plan) {
    let (mut planner, plan) = job(on_failure, 1);
    planner.witness(&Event::Constrained(Box::new(found)), Time::ZERO);
    (planner, plan)
}

#[test]
fn a_script_that_is_not_elastic_scales_in_only_when_asked_and_else_waits_or_stops() {
    let found = Constraints { not_elastic: Some(("why".into(), 8)), ..Constraints::default() };
    let obstacle = Obstacle::NotElastic("why".into());
    let (mut planner, plan) = constrained(Action::ScaleIn, found.clone());
    assert_eq!(decide(&mut planner, &plan, &[0], KILLED, 1), (Action::ScaleIn, vec![]));

    let (mut planner, plan) = constrained(Action::Auto, found);
    assert_eq!(
        decide(&mut planner, &plan, &[0], KILLED, 1),
        (Action::Repair, vec![obstacle.clone()])
    );
    assert!(planner.shrink(&plan, &without(&plan, &[0])).is_some_and(|smaller| smaller.hold));
    let waiting = planner.after_fault(&plan, &without(&plan, &[0]), commit(), true);
    let ruled = Decision::new(Action::Repair, Action::Auto, Vec::new());
    let late = planner.decide_joiner(&waiting, &fault(0, Cause::JoinTimeout), ruled);
    assert_eq!((late.action, late.obstacles), (Action::Stop, vec![Obstacle::NoRepair, obstacle]));
}

#[test]
fn no_state_moves_where_it_cannot_be_recovered_or_the_replicas_differ() {
    let lost = Constraints { unrecoverable: Some("what".into()), ..Constraints::default() };
    let differs = Constraints { replicas_differ: true, ..Constraints::default() };
    let after_a_restart = vec![Obstacle::ReplicasDiffer, Obstacle::RestartsSpent(0)];
    for (found, obstacles) in
        [(lost, vec![Obstacle::Unrecoverable("what".into())]), (differs, after_a_restart)]
    {
        let (mut planner, plan) = constrained(Action::Auto, found);
        let small = planner.after_fault(&plan, &without(&plan, &[0]), commit(), false);
        assert_eq!(planner.shrink(&plan, &small.members), None);
        assert_eq!(planner.grow(&small, &[holder(0, 9)]), None);
        assert_eq!(decide(&mut planner, &plan, &[0], KILLED, 1), (Action::Stop, obstacles));
    }
}

#[test]
fn all_go_back_to_a_snapshot_together_and_each_copy_lies_on_another_node() {
    let own_state = Some(("why".into(), 8));
    let found = Constraints { own_state, snapshots: Some(Level::Copied), ..Constraints::default() };
    let (mut planner, first) = constrained(Action::Auto, found);
    assert_eq!(decide(&mut planner, &first, &[7], KILLED, 1).0, Action::Repair);
    let held = planner.before_restore(&first, &without(&first, &[6, 7]), commit());
    assert_eq!(planner.grow(&held, &[holder(7, 70)]), None);
    let restored = planner.grow(&held, &[holder(6, 60), holder(7, 70)]).unwrap();
    assert_eq!(check(Some(&held), &restored), Ok(()));

    let mut transfers = restored.transfers().to_vec();
    transfers[1].donor = Seat(0);
    let mixed = Plan { begin: Begin::AtEdge(transfers), ..restored.clone() };
    assert_eq!(check(Some(&held), &mixed), Err(Flaw::PartlyRestored));

    let mut on_one_node = restored;
    on_one_node.blocks[1].node = on_one_node.blocks[0].node.clone();
    on_one_node.members.iter_mut().for_each(|member| member.node = NodeId::new("a"));
    assert_eq!(check(Some(&held), &on_one_node), Err(Flaw::BadCopy(Seat(0))));
}
