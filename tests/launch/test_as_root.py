"""Jobs in a control group of their own, as in a container, or under a tracer. These need root."""

import os
import uuid
from pathlib import Path

import pytest

from harness import PATIENT, REKNIT, kill, wait_until
from small_jobs import job

pytestmark = pytest.mark.full


@pytest.fixture
def confine(launch):
    """Makes a group below this process's own, and gives a function that enters it."""
    made = []

    def make(controller, version_1, version_2):
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = [path for _, names, path in rows if controller in names.split(",")]
        # In version 2, only a group without processes, or the root, can limit its children.
        parent = Path(f"/sys/fs/cgroup/{controller}{own[0]}" if own else "/sys/fs/cgroup")
        made.append(group := parent / f"reknit-test-{uuid.uuid4().hex}")
        group.mkdir()
        for name, value in (version_1 if own else version_2).items():
            (group / name).write_text(str(value))
        return lambda: (group / "cgroup.procs").write_text(str(os.getpid()))

    yield make
    for run in launch.runs:
        run.close()
    for group in made:
        wait_until(lambda group=group: not (group / "cgroup.procs").read_text(), "an empty group")
        group.rmdir()


def confine_memory(confine, limit):
    return confine(
        "memory",
        {"memory.limit_in_bytes": limit, "memory.swappiness": 0},
        {"memory.max": limit, "memory.swap.max": 0},
    )


def test_auto_heeds_a_cpu_quota(launch, confine):
    enter = confine("cpu", {"cpu.cfs_quota_us": 100_000}, {"cpu.max": "100000 100000"})
    assert launch("print('up')\n", ranks="auto", preexec_fn=enter).finish().stdout == "up\n"


def test_a_kill_for_memory_is_told_from_another_kill(launch, confine):
    enter = confine_memory(confine, 200 << 20)
    run = launch(
        """
        import os, signal
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and os.environ["RANK"] == "1":
            hoard = b"x" * (1 << 30)
        signal.pause()
    """,
        ranks=2,
        flags="--max-restarts 1",
        preexec_fn=enter,
    )
    run.event("worker_started", 2)
    kill(run.pid(0))
    run.finish(1)
    assert [fault["cause"] for fault in run.events("fault")] == ["killed", "out_of_memory"]
    assert "was killed by the kernel for lack of memory" in run.stderr.split("root cause")[1]


def test_snapshots_that_the_group_has_no_room_for_are_not_kept(launch, confine):
    enter = confine_memory(confine, 1200 << 20)
    script = job("""
        state["table"] = table = torch.nn.Module()
        table.rows = torch.nn.Parameter(torch.ones(125 << 20), requires_grad=False)
        for step in reknit.Job(state).steps(3):
            with step:
                work(step)
                optimizer.step()
    """)
    said = launch(script, ranks=1, preexec_fn=enter).finish().event("alert")["message"]
    assert "1 rank x 2 slots x 500.0 MiB = 1000.0 MiB, and its control group has" in said


def test_a_separate_agent_knows_when_its_runners_whole_group_was_killed_for_memory(
    launch, confine, agent
):
    enter = confine_memory(confine, 200 << 20)
    daemon = agent()
    # The kernel picks the runner first, which takes all the rest with it.
    hoarder = """
        import os
        open(f"/proc/{os.getppid()}/oom_score_adj", "w").write("1000")
        hoard = b"x" * (1 << 30)
    """
    flags = f"{agent.flag} --max-restarts 0"
    assert (
        "runner was killed"
        in launch(hoarder, ranks=1, flags=flags, preexec_fn=enter).finish(1).stderr
    )
    assert "lack of memory" in daemon.event("node_lost")["message"]
    assert daemon.event("fault")["cause"] == "out_of_memory"


def test_a_worker_that_cannot_be_reaped_does_not_hold_up_a_restart(launch):
    run = launch(
        "import signal\nprint('up')\nsignal.pause()\n",
        ranks=2,
        flags="--max-restarts 1 --shutdown-timeout 100ms",
    )
    run.said("up", 2)
    stuck = run.pid(0)
    # A tracer that never waits keeps its tracee's end from the parent, on any kernel.
    holder = launch.command(
        "python3",
        "-c",
        f"import ctypes, signal; print(ctypes.CDLL(None).ptrace(0x4206, {stuck}, 0, 0), "
        "flush=True); signal.pause()",
    )
    holder.said("0")
    kill(run.pid(1))
    run.said("up", 4)
    assert Path(f"/proc/{stuck}").exists()


@pytest.mark.soak
def test_a_killed_worker_that_never_goes_holds_its_joiner_up_only_for_a_while(launch):
    script = job("""
        for step in reknit.Job(state).steps(None):
            with step:
                print("step", flush=True)
                threading.Event().wait(0.1)
    """)
    run = launch(script, ranks=2, flags="--on-failure repair")
    run.said("step", 6)
    stuck = run.pid(1)
    # A process is not gone until its last thread is, and this tracer never lets that one go.
    thread = max(map(int, set(os.listdir(f"/proc/{stuck}/task")) - {str(stuck)}))
    seize = f"print(ctypes.CDLL(None).ptrace(0x4206, {thread}, 0, 0), flush=True)"
    launch.command("python3", "-c", f"import ctypes, signal; {seize}; signal.pause()").said("0")
    kill(stuck)
    run.event("joined")
    assert "still not gone" in run.stderr and Path(f"/proc/{stuck}").exists()


def test_a_dev_shm_that_is_tiny_and_read_only_has_no_effect(launch):
    cramped = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o ro,size=4k none /dev/shm && exec "$@"',
        "sh",
    ]
    flags = ["--nproc-per-node=2", "--events=events.jsonl", "--on-failure=repair"]
    run = launch.command(*cramped, REKNIT, "run", *flags, PATIENT, "stop", 1)
    run.event("joined")
    assert [(fault["seat"], fault["hang"]) for fault in run.events("fault")] == [(1, "frozen")]
