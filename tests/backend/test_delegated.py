"""The life of Gloo's communicators. test_recovery.py also runs on this plane."""

import re
import signal

import pytest

from cluster import Cluster, power_off, send
from harness import wait_until
from reknit._transport._libraries import nccl_warning
from small_jobs import job

full = pytest.mark.full
LOGGED = {"REKNIT_LOG": "info", "REKNIT_PLANE": "gloo"}


def phases(run, seat, group):
    found = re.findall(rf"seat {seat}, (?:epoch \d+, )?group {group} on cpu: (\w+)", run.stderr)
    return [phase for phase in found if phase not in ("meeting", "connecting")]


@full
def test_a_group_that_a_fault_has_not_touched_keeps_its_communicator(launch):
    script = job("""
        mesh = reknit.mesh("cpu")
        job = reknit.Job(state)
        for step in job.steps(3):
            with step:
                dist.all_reduce(total := torch.tensor([job.seat + 1]), group=mesh.get_group("tp"))
                assert total == 4 * (job.seat // 2) + 3
                # Seat 2 is left inside a call of its pair, while the first pair is idle.
                if (step.index, job.epoch, job.seat) == (1, 0, 2):
                    dist.all_reduce(total, group=mesh.get_group("tp"), async_op=True)
                dist.barrier()
                if step.index == 1:
                    die_once(5)
                work(step)
                optimizer.step()
        """)
    run = launch(script, ranks=6, flags="--mesh dp=3,tp=2 --on-failure repair", env=LOGGED).finish()
    assert phases(run, 0, "tp of seat 0") == ["connected", "kept", "closed"]
    assert phases(run, 3, "tp of seat 2") == ["connected", "connected", "closed"]
    assert phases(run, 2, "tp of seat 2") == ["connected", "aborted", "connected", "closed"]
    assert phases(run, 4, "tp of seat 4") == ["connected", "closed", "connected", "closed"]


@full
def test_survivors_leave_calls_that_are_stuck_on_a_frozen_node(launch):
    """Its sockets stay open, so only the abort can end these calls before half an hour is up."""
    cluster = Cluster(launch, 2, "--plane gloo --on-failure scale-in --node-timeout 1.8s", seats=2)
    cluster.script(
        job("""
        job = reknit.Job(state)
        for step in job.steps(2):
            with step:
                pair = torch.ones(1_000_000)
                exchange = dist.isend if job.seat > 1 else dist.irecv
                if job.epoch == 0:
                    exchange(pair, job.seat ^ 2).wait()
                if step.index == 1 and job.epoch == 0:
                    pathlib.Path(f"waits-{job.seat}").touch()
                    if job.seat > 1:
                        signal.pause()
                    dist.all_reduce(pair) if job.seat else dist.recv(pair, 2)
                work(step)
                optimizer.step()
        print(f"ranks {dist.get_world_size()}")
        """)
    ).start_in_order("ab")
    wait_until(lambda: len(list(cluster.folder.glob("waits-*"))) == 4, "the calls")
    send(cluster["b"], signal.SIGSTOP)
    assert cluster["a"].finish().stdout.count("ranks 2") == 2
    power_off(cluster["b"])


@pytest.mark.parametrize(
    ("version", "warning"),
    [
        ((2, 25, 1), "cannot be aborted"),
        ((2, 26, 2), None),
        ((2, 28, 3), "crash"),
        ((2, 28, 9), None),
    ],
)
def test_versions_of_nccl_that_are_known_to_fail_are_warned_of(version, warning):
    assert warning in nccl_warning(version) if warning else nccl_warning(version) is None
