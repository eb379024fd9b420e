"""Lost nodes, where state has no replica."""

import signal

import pytest
import torch

import checkpoints
from cluster import Cluster, power_off, send, with_store
from harness import kill, wait_until
from unreplicated import assert_same, bytes_in, commits, program, states, steps_of, train

pytestmark = pytest.mark.full


def sharded(launch, nnodes=3, flags="", **settings):
    job = Cluster(launch, nnodes, f"--rdzv-conf is_host=0 {flags}")
    job.program = program("fsdp", pause=0.02, **settings)
    with_store(job)
    return job


def trains_on(job, steps=2):
    last = max((line["step"] for line in commits(job)), default=0) + steps
    wait_until(lambda: any(line["step"] > last for line in commits(job)), "more steps", every=0.1)


def finish(job, launch, **settings):
    (job.folder / "stop").touch()
    for run in job.nodes.values():
        if run.process.returncode is None:
            run.finish()
    return train(launch, "fsdp", steps=steps_of(job), **settings).finish()


def test_each_node_in_turn_is_replaced_by_a_spare(launch, operator):
    job = sharded(launch, flags=f"--rdzv-id {operator.job}", width=20_000)
    job.flags.remove("--rdzv-id")
    job.flags.remove("job")
    job.start_in_order("abc")
    wait_until(lambda: operator.status().get("copy_step"), "a second copy", every=0.2)
    assert "on another node is" in operator("status").stdout
    for number, (lost, spare) in enumerate(zip("abc", "def", strict=True), 1):
        job.start(spare).event("node_spare")
        power_off(job[lost])
        assert job.event("went_back", number)["from_copies"]
        trains_on(job)
    kill(job["e"].pid(1))
    assert not job.event("went_back", 4)["from_copies"]
    trains_on(job)
    held = bytes_in(job["d"])
    assert_same(job, finish(job, launch, width=20_000))
    own = sum(it.nbytes for kind in ("weights", "moments") for it in states(job)[0][kind])
    assert 2 * own < held < 4.1 * own
    assert {event["action"] for event in job.events("decision")} == {"repair"}
    assert [len(job[name].events("worker_started")) for name in "abcdef"] == [1, 1, 1, 1, 2, 1]


@pytest.mark.soak
def test_each_node_in_turn_is_rebooted(launch):
    job = sharded(launch, flags="--on-failure reboot --max-reboots-at-once 1")

    def start(name, boot):
        (boot_id := job.folder / f"boot-{name}").write_text(boot)
        asks = f"touch {job.folder / name}"
        run = job.start(name, "--boot-id-file", boot_id, "--reboot-command", asks)
        run.until(lambda: len(run.events()) > 3, "its hello")

    for name in "abc":
        start(name, "first")
    for seat, name in enumerate("abc"):
        trains_on(job)
        kill(job[name].pid(seat))
        job[name].until((job.folder / name).exists, "the reboot action")
        power_off(job[name])
        start(name, "second")
        assert job.event("went_back", seat + 1)["from_copies"]
    assert_same(job, finish(job, launch))
    assert "restart" not in {event["action"] for event in job.events("decision")}


def test_the_loss_of_a_node_and_of_its_copies_holder_falls_back_to_the_disk(launch):
    job = sharded(launch, folder="saved", every=3).start_in_order("abc")
    job.event("checkpoint_saved")
    send(job["c"], signal.SIGSTOP)
    for name in "bc":
        power_off(job[name])
    said = "the snapshots of seat 1 are lost, and so is the node that had their copies"
    job["a"].until(lambda: said in job["a"].stderr, "the reason")
    job.start_in_order("bc").event("resumed")
    assert_same(job, finish(job, launch))


def test_if_no_node_comes_the_copies_become_a_checkpoint_for_a_smaller_job(launch):
    job = sharded(launch, "2:3", "--join-timeout 5s", folder="saved", shards=6, dropout=0)
    job.start_in_order("c")
    for name in "ab":
        job.start(name)
    wait_until(lambda: len(commits(job)) > 3 * 70, "a second copy", every=0.1)
    power_off(job["c"])
    assert job.event("resumed")["step"] > 0
    trains_on(job)
    kill(job["b"].pid(1))
    job.event("went_back")
    finish(job, launch, folder=str(calm := launch.folder / "calm"), shards=6, dropout=0)
    assert commits(job) and {line["ranks"] for line in commits(job)} == {2, 3}
    mine, theirs = (checkpoints.trained(it)["model"] for it in (job.folder / "saved", calm))
    torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-4)
