"""Workers that live and make no progress, and healthy ones that only look like them."""

import os
import signal
import time

import pytest

from cluster import Cluster, send
from harness import PATIENT, kill
from small_jobs import job, the_one_error

full, soak = pytest.mark.full, pytest.mark.soak
QUICK = "--hang-timeout 2s"


@pytest.mark.parametrize(
    ("illness", "flags", "kind", "function"),
    [
        ("stop", "", "frozen", "fall_ill"),
        ("deadlock", "--hang-timeout 4s", "deadlocked", "deadlock"),
        pytest.param("spin", QUICK, "busy", "spin", marks=full),
        pytest.param("loader", "--hang-timeout 4s", "deadlocked", "_get_data", marks=full),
        pytest.param("deadlock", "", "deadlocked", "deadlock", marks=soak),
    ],
)
def test_the_rank_that_hangs_is_named_with_its_stack_and_the_others_go_on(
    launch, illness, flags, kind, function
):
    run = launch(PATIENT, illness, 2, flags=flags)
    run.event("joined")
    (fault,) = run.events("fault")
    assert (fault["cause"], fault["seat"], fault["hang"]) == ("hung", 2, kind)
    assert fault["waiters"] == (0 if kind == "frozen" else 3)
    assert any(frame.endswith(f" in {function}") for frame in fault["stack"])
    assert f"in step {fault['step']} is {kind}" in run.stderr and f" in {function}\n" in run.stderr
    assert run.actions() == ["auto"]


@full
@pytest.mark.parametrize("plane", ["native", pytest.param("gloo", marks=soak)])
def test_blame_follows_a_chain_of_groups_and_messages(launch, plane):
    script = job("""
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
        rank, one = dist.get_rank(), torch.ones(1)
        for step in reknit.Job(state).steps(2):
            with step:
                if rank == 3:
                    step.index and threading.Event().wait()
                    dist.send(one, 2)
                if rank == 2:
                    dist.recv(one, 3)
                if rank in (1, 2):
                    dist.all_reduce(one, group=groups[1])
                if rank in (0, 1):
                    dist.all_reduce(one, group=groups[0], async_op=True).wait()
    """)
    run = launch(script, flags=f"{QUICK} --on-failure stop --plane {plane}").finish(1)
    (fault,) = run.events("fault")
    assert (fault["seat"], fault["waiters"], fault["section"]) == (3, 3, "step")
    report = run.stderr.split("root cause: ")[1]
    assert report.startswith("rank 3 ") and "its stack:" in report and "heartbeat()" in report


@full
@pytest.mark.parametrize(
    ("plane", "body", "sides"),
    [
        (
            "native",
            "for group in groups[:: 1 - 2 * rank]: dist.barrier(group)",
            [
                "barrier (call 1 in group 1 of all seats)",
                "barrier (call 1 in group 2 of all seats)",
            ],
        ),
        ("native", "rank or dist.all_reduce(torch.ones(1))", ["all_reduce", "vote"]),
        ("native", "dist.all_reduce(torch.ones(1 + rank))", ["1 x float32", "2 x float32"]),
        pytest.param(
            "native",
            "dist.recv(torch.ones(1), 1 - rank)",
            ["from seat 1 to 0", "from seat 0 to 1"],
            marks=soak,
        ),
        pytest.param(
            "gloo", "rank or dist.all_reduce(torch.ones(1))", ["all_reduce", "vote"], marks=soak
        ),
    ],
    ids=["groups in another order", "only rank 0 calls", "other sizes", "both receive", "on gloo"],
)
def test_ranks_that_disagree_get_one_error_with_both_sides(launch, plane, body, sides):
    script = job(f"""
        groups, rank = [dist.new_group(), dist.new_group()], dist.get_rank()
        for step in reknit.Job(state).steps(1):
            with step:
                {body}
    """)
    error = the_one_error(launch(script, ranks=2, flags=f"--plane {plane}"))
    assert all(side in error for side in sides), error


@full
@pytest.mark.parametrize("plane", ["gloo", pytest.param("native", marks=soak)])
def test_a_hung_rank_is_ended_before_its_groups_time_out_ends_the_survivors(launch, plane):
    script = job("""
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=8))
        for step in reknit.Job(state).steps(3):
            with step:
                if step.index == 2 and os.environ["RANK"] == "1":
                    threading.Event().wait()
                dist.all_reduce(torch.ones(1), group=group)
    """)
    run = launch(script, ranks=2, flags=f"--plane {plane} --on-failure scale-in").finish()
    (fault,) = run.events("fault")
    assert fault["seat"] == 1 and "in a group whose timeout is 8.0 s" in fault["message"]


@full
def test_long_work_with_a_label_or_heartbeats_is_no_hang_and_nor_is_a_wait_for_it(launch):
    script = job("""
        import time
        job = reknit.Job(state)
        for step in job.steps(5):
            with step:
                work(step)
                optimizer.step()
            if step.index == 1 and job.is_main:
                with job.section("upload"):
                    time.sleep(4)
            elif step.index == 1:
                with job.section("waits for rank 0", timeout=1):
                    dist.barrier()
            if step.index == 1 and job.is_main:
                dist.barrier()
            for _ in range(40 * (step.index == 3 and job.is_main)):
                time.sleep(0.1)
                reknit.heartbeat()
    """)
    run = launch(script, ranks=2, flags=QUICK).finish()
    assert run.events("fault") == run.events("warning") == []


@full
def test_with_no_flags_a_pause_of_a_hundred_steps_is_no_hang(launch):
    script = job("""
        import time
        job = reknit.Job(state)
        for step in job.steps(120):
            with step:
                time.sleep(2 if step.index == 110 and job.is_main else 0.02)
                work(step)
                optimizer.step()
            time.sleep(2 * (step.index == 115 and job.is_main))
    """)
    run = launch(script, ranks=2).finish()
    assert run.events("fault") == run.events("warning") == []


PLAIN = """
    import os, threading, torch, torch.distributed as dist
    {imports}
    def stuck():
        threading.Event().wait()
    dist.init_process_group("gloo")
    for step in range(9):
        {beat}
        if step == 5 and dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            stuck()
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("beats", [False, pytest.param(True, marks=full)])
def test_in_a_script_without_a_job_the_rank_that_gloo_waits_for_is_named(launch, beats):
    script = PLAIN.format(imports="import reknit" * beats, beat="reknit.heartbeat()" * beats)
    run = launch(script, ranks=3, flags="--hang-timeout 6s --max-restarts 1").finish()
    (fault,) = run.events("fault")
    assert (fault["seat"], fault["hang"], fault["waiters"]) == (1, "deadlocked", 2)
    assert any(frame.endswith(" in stuck") for frame in fault["stack"])
    assert run.actions() == ["restart"]


@full
@pytest.mark.cold
@pytest.mark.parametrize("fails", [False, True])
def test_pythons_shutdown_is_no_step_unless_an_error_began_it(launch, fails):
    script = f"""
        import atexit, time, reknit
        @atexit.register
        def compute():
            end = time.monotonic() + {600 if fails else 4}
            while time.monotonic() < end:
                pass
        reknit.heartbeat()
        assert not {fails}
    """
    run = launch(script, ranks=1, flags="--hang-timeout 2s").finish(int(fails))
    assert [fault["hang"] for fault in run.events("fault")] == ["busy"] * fails


@full
def test_a_worker_at_a_breakpoint_or_behind_a_full_screen_is_left_alone(launch):
    script = job("""
        for step in reknit.Job(state).steps(3):
            with step:
                if step.index == 1 and dist.get_rank() == 0:
                    breakpoint()
                if step.index == 1 and dist.get_rank() == 1:
                    pathlib.Path("floods").touch()
                    print("x" * (1 << 20))
    """)
    (keys, typed), (screen, shown) = os.pipe(), os.pipe()
    run = launch(script, ranks=3, flags="--hang-timeout 1s", stdin=keys, stdout=shown)
    os.close(shown)
    run.until((run.folder / "floods").exists, "the flood")
    # Each of the two lasts for several time-outs.
    time.sleep(3)
    with open(screen, "rb") as output:
        output.read(1 << 20)
        time.sleep(3)
        os.write(typed, b"continue\n")
        output.read()
    assert run.finish().events("fault") == []


@full
def test_a_job_that_is_suspended_and_resumed_raises_no_alarm(launch):
    cluster = Cluster(launch, 2, f"{QUICK} --node-timeout 2s").train("auto").start_in_order("ab")
    cluster.trains_with(2)
    workers = [cluster["a"].pid(0), cluster["b"].pid(1)]
    for stop in (
        lambda n: [send(run, n) for run in cluster.nodes.values()],
        lambda n: [kill(pid, n) for pid in workers],
    ):
        stop(signal.SIGSTOP)
        # Longer than both time-outs.
        time.sleep(4)
        stop(signal.SIGCONT)
        cluster.trains_with(2)
    cluster.finish()
    assert not any(map(cluster.events, ["fault", "warning", "node_lost", "node_leads"]))


@full
def test_a_straggler_is_reported_and_a_rule_may_evict_it(launch):
    rules = (
        "straggler_window: 500ms\nrules: [{name: evict, cause: slow, repeats: 2, action: repair}]"
    )
    run = launch(PATIENT, "slow", 1, flags=f"--config {launch.script(rules, 'policy.yaml')}")
    warning = run.event("warning")
    assert (warning["seat"], warning["cause"], warning["decision"]["action"]) == (
        1,
        "slow",
        "report",
    )
    assert warning["computing_ms"] > 1.5 * warning["usual_ms"]
    run.event("joined")
    assert [(fault["seat"], fault["cause"]) for fault in run.events("fault")] == [(1, "slow")]
    assert run.event("decision")["rule"] == "evict"


@soak
def test_a_warning_does_not_wake_a_rank_that_waits_for_a_signal(launch):
    script = """
        import signal, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            signal.signal(signal.SIGUSR1, lambda *_: print("asked"))
            signal.pause()
            print("woken")
        dist.barrier()
    """
    run = launch(script, ranks=2)
    warning = run.event("warning")
    assert (warning["seat"], warning["waiters"], warning["stack"]) == (1, 1, [])
    kill(warning["pid"], signal.SIGUSR1)
    assert run.finish().stdout.split() == ["asked", "woken"]


@soak
def test_a_section_gets_all_of_its_own_time_out(launch):
    script = job("""
        import time
        job = reknit.Job(state)
        for step in job.steps(9):
            with step:
                if step.index in (1, 8) and job.is_main:
                    with job.section("upload", timeout=3600):
                        time.sleep(320 if step.index == 8 else 0.3)
                time.sleep(0.5)
    """)
    run = launch(script, ranks=2)
    run.process.wait(600)
    assert run.finish().events("fault") == run.events("warning") == []
