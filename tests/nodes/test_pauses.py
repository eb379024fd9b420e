"""Time-outs are patient where a false alarm would restart or end the job."""

import signal
import time

import pytest

from cluster import Cluster, free_port, send
from harness import BIN, REKNIT, kill
from small_jobs import job

COUNTER = """
    import os, time
    while not os.path.exists("stop"):
        print("tick")
        time.sleep(0.05)
"""
UNCHANGED = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    print("pid", os.getpid(), flush=True)
    stop = torch.zeros(1)
    while not stop:
        stop += os.path.exists("../stop")
        dist.all_reduce(stop)
        print("tick", flush=True)
        time.sleep(0.05)
"""


def goes_on(*runs):
    for run in runs:
        run.said("tick", run.stdout.count("tick") + 3)


def test_a_worker_without_a_job_may_pause_until_its_time_is_up(launch):
    run = launch(COUNTER, ranks=2, flags="--pause-timeout 4s")
    goes_on(run)
    kill(run.pid(1), signal.SIGSTOP)
    assert run.event("warning")["hang"] == "frozen"
    kill(run.pid(1), signal.SIGCONT)
    goes_on(run)
    assert not run.events("fault")
    kill(run.pid(0), signal.SIGSTOP)
    assert run.finish(1).event("fault")["after_ms"] >= 4000


def test_a_node_without_a_job_may_pause_whether_or_not_it_leads(launch):
    cluster = Cluster(launch, 2, "--node-timeout 500ms").script(COUNTER).start_in_order("ab")
    for paused, other in ("ab", "ba"):
        goes_on(*cluster.nodes.values())
        cluster["b"].said("tick", cluster["b"].stdout.count("tick") + 10)
        warnings = cluster[other].stderr.count("is silent")
        send(cluster[paused], signal.SIGSTOP)
        cluster[other].until(
            lambda other=other, before=warnings: cluster[other].stderr.count("is silent") > before,
            "the warning",
        )
        cluster[other].said("tick", cluster[other].stdout.count("tick") + 40)
        send(cluster[paused], signal.SIGCONT)
    goes_on(*cluster.nodes.values())
    (cluster.folder / "stop").touch()
    assert not any(run.finish().events("fault") for run in cluster.nodes.values())


@pytest.mark.full
@pytest.mark.soak
@pytest.mark.parametrize(
    "command", [[BIN / "torchrun"], [REKNIT, "run"]], ids=["torchrun", "reknit"]
)
def test_an_unchanged_script_outlives_the_pauses_that_it_does_under_torchrun(launch, command):
    flags = ["--nnodes=2", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    flags.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    runs = [launch.command(*command, *flags, launch.script(UNCHANGED)) for _ in "ab"]
    goes_on(*runs)
    for seconds in (1, 3, 10):
        for run in runs:
            for pids in ([int(run.stdout.split("pid")[-1].split()[0])], run.processes()):
                for number in (signal.SIGSTOP, signal.SIGCONT):
                    for pid in pids:
                        kill(pid, number)
                    time.sleep(seconds if number == signal.SIGSTOP else 0)
                goes_on(*runs)
    (launch.folder / "stop").touch()
    assert [run.finish().stdout.count("pid") for run in runs] == [2, 2]


@pytest.mark.full
@pytest.mark.soak
def test_a_shard_that_waits_for_40_s_is_taken_for_a_hang_only_once(launch):
    script = job("""
        import time
        for step in reknit.Job(state).steps(300):
            with step:
                time.sleep(0.01)
                for shard in step.shards():
                    time.sleep(40 * ((step.index, shard.index) == (290, 1)))
                    (model(torch.randn(2, 4)).sum() * shard.weight).backward()
                optimizer.step()
    """)
    run = launch(script, ranks=3).finish()
    assert [fault["hang"] for fault in run.events("fault")] == ["deadlocked"]
