"""Lost workers, where state has no replica."""

import signal

import pytest
import torch

import checkpoints
from harness import REKNIT, kill
from small_jobs import the_one_error
from training import at
from unreplicated import RANKS, assert_same, commits, joiners, slots, steps_of, train

full = pytest.mark.full
STEPS = 14


@pytest.fixture
def calm(once):
    def run(kind, **settings):
        settings = {"steps": STEPS, **settings}
        return once([kind, settings], lambda launch: train(launch, kind, **settings).finish())

    return run


@pytest.mark.parametrize(
    "kind", [pytest.param(it, marks=[full] * (it not in ("single", "fsdp"))) for it in RANKS]
)
def test_a_kill_anywhere_changes_no_bit_and_redoes_one_step_at_most(launch, calm, kind):
    last = RANKS[kind] - 1
    kills = [at("forward", None, last), at("snapshot", 4, 0), at("restore", None, last)]
    kills += [
        at("after the vote", 6, last),
        at("evaluation", 8, 0),
        at("after the vote", STEPS - 1, 0),
    ]
    kills += [at("update", 10, 0)] * (kind == "zero")
    run = train(launch, kind, steps=STEPS, kills=kills, evaluation="inside").finish()
    assert_same(run, calm(kind, evaluation="inside"))
    assert joiners(run) == len(run.events("fault")) == len(kills)
    backs = run.events("went_back")
    assert [it["step"] for it in backs][:4] == [0, 3, 6, 8]
    assert {it["steps_redone"] for it in backs} == {0, 1}
    assert (
        "going on at step 3, from a snapshot in memory; 1 committed step is done again"
        in run.stderr
    )
    repeated = {line["step"] for line in commits(run) if line["repeat"]}
    assert repeated == {it["step"] for it in backs if it["steps_redone"]}


@full
def test_all_workers_die_at_once_and_the_report_shows_it(launch, calm):
    kills = [at("after the vote", 5, 0, along=1)]
    run = train(launch, "tp", steps=STEPS, kills=kills, commit="end").finish()
    assert_same(run, calm("tp"))
    assert joiners(run) == 2 and len(run.events("went_back")) == 1
    launch.command(
        REKNIT, "report", run.folder / "events.jsonl", "-o", page := run.folder / "page"
    ).finish()
    assert "from a snapshot (committed steps done again: " in page.read_text()


@full
def test_survivors_in_an_evaluation_outside_the_block_are_replaced_too(launch, calm):
    kills = [at("evaluation", 6, 1)]
    run = train(launch, "fsdp", steps=STEPS, kills=kills, evaluation="outside").finish()
    assert_same(run, calm("fsdp", evaluation="outside"))
    assert set(run.actions()) == {"repair"} and joiners(run) == 3


@full
def test_a_script_that_writes_to_its_weights_during_the_copy_gets_them_back(launch, calm):
    settings = {"clamps": True, "width": 50_000}
    kills = [at("forward", 3, 0), at("after the vote", 7, 0)]
    run = train(launch, "single", steps=STEPS, kills=kills, **settings).finish()
    assert_same(run, calm("single", **settings))


@full
@pytest.mark.parametrize("kind", ["fsdp", "zero", "powersgd"])
def test_a_job_that_stops_saves_the_lost_ranks_part_from_memory(launch, calm, tmp_path, kind):
    settings = {"steps": STEPS, "folder": str(tmp_path / "saved"), "every": 3}
    kills = [at("after the vote", 7, 1)]
    train(launch, kind, "--on-failure stop", kills=kills, **settings).finish(1)
    assert checkpoints.names(tmp_path / "saved")[-1] in ("step-00000006", "step-00000007")
    run = train(launch, kind, **settings).finish()
    assert_same(run, calm(kind))
    assert run.event("resumed")["step"] >= 6


@full
def test_checkpoints_from_snapshots_are_those_of_the_live_state(launch, tmp_path):
    train(launch, "fsdp", steps=5, folder=str(tmp_path / "on the way"), every=4).finish()
    train(launch, "fsdp", steps=4, folder=str(tmp_path / "at the end")).finish()
    one, other = (
        checkpoints.read(tmp_path / it / "step-00000004") for it in ("on the way", "at the end")
    )
    assert one["model"]["0.weight"].shape == (12, 7)
    for part in (lambda it: it["model"], lambda it: it["optimizer"]["state"]):
        torch.testing.assert_close(part(one), part(other), rtol=0, atol=0)


@full
def test_a_signal_saves_zeros_last_step_although_its_update_has_collectives(launch, calm, tmp_path):
    settings = {"folder": str(tmp_path / "saved")}
    run = train(launch, "zero", **settings)
    run.until(lambda: len(commits(run)) > 6, "some steps")
    run.process.terminate()
    assert run.finish(75).event("ended")["steps_lost"] == 0
    steps = run.event("ended")["step_on_disk"] + 2
    assert_same(train(launch, "zero", steps=steps, **settings).finish(), calm("zero", steps=steps))


@full
def test_fsdp_with_shares_of_two_sizes_is_one_error(launch):
    assert "a multiple of 3 as its shards" in the_one_error(train(launch, "fsdp", shards=4))


def test_a_damaged_snapshot_is_never_loaded(launch, calm):
    run = train(launch, "single", pause=0.01, folder="saved", every=2)
    run.event("checkpoint_saved")
    kill(pid := run.pid(0), signal.SIGSTOP)
    for slot in slots(run):
        with slot.open("r+b") as memory:
            memory.seek(4100)
            memory.write(b"rot")
    kill(pid)
    run.event("resumed")
    (run.folder / "stop").touch()
    assert "no node has a usable snapshot of seat 0" in run.finish().stderr
    assert run.actions() == ["repair", "restart"]
    assert_same(run, calm("single", steps=steps_of(run)))


@full
@pytest.mark.parametrize("setting", ["off", "4K"])
def test_without_room_it_says_so_and_a_fault_means_a_restart(launch, calm, setting):
    kills, flags = [at("forward", 9, 1)], f"--snapshot-memory {setting}"
    run = train(
        launch, "declared", flags, steps=STEPS, kills=kills, folder="saved", every=2
    ).finish()
    assert run.actions() == ["restart"]
    assert "snapshots in memory would keep the job training" in run.event("forecast")["message"]
    said = [it["message"] for it in run.events("alert") if it["kind"] == "snapshots"][:1]
    arithmetic = "2 ranks x 2 slots x 2.0 KiB = 8.0 KiB, and --snapshot-memory allows 4.0 KiB"
    assert [arithmetic in it for it in said] == [True] * (setting != "off"), said
    assert_same(run, calm("declared"))
