"""Kills at chosen points of real training, against the same training without faults."""

import re
import signal

import pytest

from harness import kill
from training import Trained, at, train

full = pytest.mark.full
RICH = {"rich": True, "loaders": 1}
# Steps 7, 15 and 23 end a pass, and are followed by an evaluation.
EVERY_POINT = [
    at("forward", 0, 1),
    at("forward", 3, 0),
    at("collective", 5, 2),
    at("evaluation", 7, 0),
    at("vote", 10, 3),
    at("after the vote", 12, 0),
    at("between steps", 14, 1),
    at("between steps", 15, 2),
    at("forward", 18, 0),
    at("forward", 18, 3),
    at("forward", 23, 2),
]


def test_repair_gives_the_same_bits_after_a_kill_at_every_point(launch, fault_free):
    trained = Trained(train(launch, "repair", kills=EVERY_POINT, **RICH).finish())
    trained.assert_equals(fault_free(**RICH))
    trained.assert_survivors_went_on(kills=len(EVERY_POINT))
    assert trained.sizes() == [4] and fault_free(**RICH).results[0]["buckets"] >= 3
    assert {line["skipped"] for line in trained.tries()} == {True, False}


def test_repair_goes_on_when_joiners_and_donors_die(launch, fault_free):
    during = ["joiner starts", "joiner sets up", "joiner loads", "donor"]
    kills = [at("forward", 6, 0), *(at(point, None, None) for point in during)]
    trained = Trained(train(launch, "repair", kills=kills, **RICH).finish())
    trained.assert_equals(fault_free(**RICH))
    trained.assert_survivors_went_on(kills=5)


def test_scale_in_goes_from_four_ranks_to_one(launch, fault_free):
    kills = [at("collective", 10, 0), at("vote", 25, 2), at("evaluation", 39, 1)]
    trained = Trained(train(launch, "scale-in", steps=60, kills=kills).finish())
    trained.assert_close_to(fault_free(steps=60))
    trained.assert_survivors_went_on(kills=3)
    assert trained.sizes() == [4, 3, 2, 1]
    evaluations = [
        line["evaluated"][1] for diary in trained.diaries for line in diary if "evaluated" in line
    ]
    assert set(evaluations) == {7}


def test_auto_returns_to_four_ranks_again_and_again(launch, fault_free):
    kills = [at("vote", 5, 0), at("after the vote", 20, 3), at("forward", 40, 1)]
    run = train(launch, "auto", steps=60, kills=kills, await_growth=True).finish()
    trained = Trained(run)
    trained.assert_close_to(fault_free(steps=60))
    trained.assert_survivors_went_on(kills=3)
    assert trained.sizes() == [4, 3, 4, 3, 4, 3, 4]

    story = [line for line in run.stderr.splitlines() if line.startswith("reknit: ")][1:4]
    assert re.fullmatch(
        r"reknit: rank 0 \(.+, pid \d+\) was killed by SIGKILL in step [56]", story[0]
    )
    # The estimate is there if the runner has sampled a step's time by then.
    assert re.fullmatch(
        r"reknit: scaling in to 3 ranks while seat 0 is repaired \(--on-failure auto"
        r"(; waiting loses [\d.]+ m?s of work, scaling in [\d.]+ m?s)?\)",
        story[1],
    )
    assert " committed after a stall of " in story[2]
    assert {event["version"] for event in run.events()} == {1}
    epochs = [plan["epoch"] for plan in run.events("plan")]
    assert epochs == list(range(7))
    for recovery in run.events("recovered"):
        assert {"halt", "plan", "switch", "step"} <= recovery["phases_ms"].keys()
        assert sum(recovery["phases_ms"].values()) == pytest.approx(recovery["stall_ms"], abs=0.01)


@full
def test_auto_loses_nothing_after_a_kill_at_every_point(launch, fault_free):
    points = ["forward", "collective", "evaluation", "vote", "after the vote", "between steps"]
    steps = [0, 8, 15, 24, 32, 39]
    kills = [at(point, step, step % 3) for point, step in zip(points, steps, strict=True)]
    kills += [at("forward", 48, 0), at("forward", 48, 2), at("forward", 59, 1)]
    run = train(launch, "auto", steps=60, kills=kills, await_growth=True)
    trained = Trained(run.finish())
    trained.assert_close_to(fault_free(steps=60))
    trained.assert_survivors_went_on(kills=len(kills))


@full
def test_auto_goes_on_when_joiners_and_donors_die(launch, fault_free):
    during = ["joiner starts", "joiner sets up", "joiner loads", "donor"]
    kills = [at("forward", 2, 0), *(at(point, None, None) for point in during)]
    run = train(launch, "auto", steps=60, kills=kills, await_growth=True)
    trained = Trained(run.finish())
    trained.assert_close_to(fault_free(steps=60))
    trained.assert_survivors_went_on(kills=5)
    assert trained.sizes()[-1] == 4


def test_a_kill_in_set_up_starts_again_without_spending_a_restart(launch, fault_free):
    run = train(
        launch, "auto", steps=60, kills=[at("first line", None, 2), at("set-up", None, 0)]
    ).finish()
    Trained(run).assert_equals(fault_free(steps=60))
    assert [(d["action"], d["spends_restart"]) for d in run.events("decision")] == [
        ("restart", False)
    ] * 2


@full
def test_free_starts_are_bounded(launch):
    run = train(launch, "auto", kills=[at("set-up", None, 1)] * 7).finish(1)
    assert run.actions() == ["restart"] * 5 + ["stop"]


@full
def test_a_death_after_the_last_step_costs_no_repair(launch, fault_free):
    run = train(
        launch, "repair", steps=60, kills=[at("between steps", 59, 0, follows=True)]
    ).finish()
    Trained(run).assert_equals(fault_free(steps=60))
    assert run.events("joined") == []


@full
def test_a_death_after_the_closing_vote_fails_the_job(launch):
    run = train(
        launch, "auto", flags="--max-restarts 3", kills=[at("after the loop", None, 0)]
    ).finish(1)
    assert [d["reason"] for d in run.events("decision")] == [
        "--on-failure auto, but the loop had ended"
    ]


@full
def test_when_every_copy_is_lost_the_job_restarts(launch, fault_free):
    kills = [at("forward", 9, seat) for seat in range(4)]
    run = train(launch, "scale-in", steps=60, flags="--max-restarts 1", kills=kills).finish()
    Trained(run).assert_equals(fault_free(steps=60))
    assert run.events("decision")[-1]["reason"].endswith("no live worker has the state of seat 0")


@full
def test_restart_spends_the_budget_and_then_stops(launch):
    run = train(
        launch, "restart", flags="--max-restarts 1", kills=[at("forward", 3, 1)] * 2
    ).finish(1)
    assert run.actions() == ["restart", "stop"]


@full
def test_stop_names_the_root_cause(launch):
    run = train(launch, "stop", flags="--max-restarts 1", kills=[at("forward", 3, 1)]).finish(1)
    assert run.actions() == ["stop"]
    assert "root cause: rank 1 (" in run.stderr and "Traceback" not in run.stderr


@full
def test_a_frozen_survivor_is_given_up_and_the_others_go_on(launch):
    run = train(launch, "scale-in", steps=None)
    run.until(lambda: any(path.stat().st_size for path in run.folder.glob("diary-*")), "a step")
    kill(run.pid(1), signal.SIGSTOP)
    kill(run.pid(2))
    run.event("recovered")
    (run.folder / "stop").touch()
    Trained(run.finish()).assert_each_shard_counted_once()
    assert [fault["cause"] for fault in run.events("fault")] == ["killed", "hung"]


@full
@pytest.mark.parametrize(
    "ddp",
    [
        {"static_graph": True},
        pytest.param({"find_unused_parameters": True}, marks=pytest.mark.soak),
        pytest.param({"gradient_as_bucket_view": True}, marks=pytest.mark.soak),
        pytest.param({"hook": "allreduce_hook"}, marks=pytest.mark.soak),
        # With this option, older releases take only a whole number of megabytes.
        {"delay": True, "bucket_cap_mb": 1},
    ],
    ids=lambda ddp: next(iter(ddp)),
)
def test_ddp_takes_any_of_its_arguments(launch, fault_free, ddp):
    kills = [at("forward", 0, 2), at("forward", 4, 0), at("vote", 9, 1)]
    # Three ranks give uneven shares, and a divisor that is not exact.
    settings = {"rich": True, "steps": 12, "ranks": 3, "ddp": ddp}
    Trained(train(launch, "repair", kills=kills, **settings).finish()).assert_equals(
        fault_free(**settings)
    )
    scaled = Trained(train(launch, "scale-in", steps=60, kills=kills[:2], ddp=ddp).finish())
    scaled.state["model"] = {k: v for k, v in scaled.state["model"].items() if "unused" not in k}
    scaled.assert_close_to(fault_free(steps=60))
