"""One root cause, and the stacks of a job that is stuck."""

import json
import re
import signal
from pathlib import Path

import pytest

from harness import REKNIT, kill
from small_jobs import job

full = pytest.mark.full


def report(run):
    text = run.finish(1).stderr.split("reknit: the job failed\n")[1]
    return re.sub(r"\(\S+, pid \d+\)", "(node, pid)", text.replace(f"{run.folder.parent}/", ""))


def test_the_report_names_the_rank_that_raised_although_its_victims_exit_first(launch):
    run = launch("""
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 2:
            print("loading the batch")
            atexit.register(time.sleep, 1)
            dist.barrier()
            dist.destroy_process_group()
            raise KeyError("labels")
        dist.barrier()
        dist.all_reduce(torch.ones(1))
    """)
    lines = report(run).splitlines()
    assert lines[:3] == [
        "  root cause: rank 2 (node, pid) raised KeyError: 'labels'",
        "  its last output:",
        "    loading the batch",
    ]
    assert lines[lines.index("  its traceback:") :][:5] == [
        "  its traceback:",
        "    Traceback (most recent call last):",
        '      File "script.py", line 9, in <module>',
        '        raise KeyError("labels")',
        "    KeyError: 'labels'",
    ]
    assert re.fullmatch(r"  the others: ranks? [0-9, ]+ failed as a result.*", lines[-3])
    assert lines[-1] == "  what to do: Fix the error that was raised at script.py:9."
    assert run.events("ended")[0]["root_cause"]["rank"] == 2


def test_a_kill_is_reported_with_its_signal_and_harmless_last_words(launch):
    run = launch("import signal\nprint('up \\a\\x1b]0;title')\nsignal.pause()\n")
    run.said("up", 4)
    kill(run.pid(1), signal.SIGSEGV)
    assert report(run) == (
        "  root cause: rank 1 (node, pid) was killed by SIGSEGV\n"
        "  its last output:\n"
        "    up \ufffd\ufffd]0;title\n"
        "  the others: ranks 0, 2, 3 stopped by reknit\n"
        "  not recovered: --on-failure auto, but the script has no reknit.Job, "
        "and --max-restarts 0 allows no more\n"
        "  what to do: Native code crashed; "
        "set PYTHONFAULTHANDLER=1 to see where. Raise --max-restarts "
        "to start again after such a fault. With a reknit.Job, "
        "the other ranks would keep training.\n"
    )


@pytest.mark.parametrize("typo", ["pirnt('hello')\n", "print('hello'\n"])
def test_a_typo_is_not_tried_again_and_again(launch, typo):
    run = launch(typo, flags="--max-restarts 50")
    assert report(run).endswith("script.py:1. Retries cannot help.\n")
    assert run.actions() == ["restart", "stop"]


@full
@pytest.mark.parametrize(
    ("backend", "exits"), [("gloo", "before"), ("gloo", "after"), ("reknit", "after")]
)
def test_a_rank_that_exits_with_success_too_soon_is_a_fault_that_says_so(launch, backend, exits):
    run = launch(
        """
        import os, sys, torch.distributed as dist, reknit
        leaves = os.environ["RANK"] == "1"
        if leaves and sys.argv[2] == "before":
            sys.exit()
        dist.init_process_group(sys.argv[1])
        dist.barrier()
        if not leaves:
            dist.barrier()
    """,
        backend,
        exits,
        ranks=3,
    )
    assert report(run).startswith(
        "  root cause: rank 1 (node, pid) exited with code 0 while the others still needed it"
    )


@pytest.mark.parametrize("flags", ["", "--no-warm-start"])
def test_stacks_are_merged_and_come_from_native_code_too(launch, flags):
    run = launch(
        """
        import ctypes, os, threading
        def stuck_with_the_gil():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex); os.write(1, b"up"); libc.pthread_mutex_lock(mutex)
        def waiting():
            lock = threading.Lock()
            lock.acquire(); os.write(1, b"up"); lock.acquire()
        stuck_with_the_gil() if os.environ["RANK"] == "2" else waiting()
    """,
        ranks=5,
        flags=f"{flags} --hang-timeout off",
    )
    run.said("up", 5)
    kill(run.pid(4), signal.SIGSTOP)
    job = run.event("started")["job"]
    text = launch.command(REKNIT, "stacks", "--job", job).finish().stdout
    assert text.replace(f"{launch.folder}/", "").splitlines()[1:] == [
        "",
        "seat 2:",
        '  File "script.py", line 9, in <module>',
        '  File "script.py", line 5, in stuck_with_the_gil',
        "",
        "seats 0, 1, 3:",
        '  File "script.py", line 9, in <module>',
        '  File "script.py", line 8, in waiting',
        "",
        f"seat 4 (pid {run.pid(4)}) has no stack: it is stopped, by SIGSTOP or a debugger",
    ]
    (found,) = json.loads(launch.command(REKNIT, "stacks", "--job", job, "--json").finish().stdout)[
        "jobs"
    ]
    assert [stack["seats"] for stack in found["stacks"]] == [[2], [0, 1, 3]]
    assert "no job named other" in launch.command(REKNIT, "stacks", "--job=other").finish(1).stderr


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), signal.SIGKILL)", "os._exit(0)"])
def test_what_a_worker_has_sent_is_not_overtaken_by_its_end(launch, end):
    script = f"""
        import os, signal, torch.distributed as dist, reknit
        dist.init_process_group("reknit")
        shelf = reknit._distributed._session.current().link.shelf()
        os.kill(os.getppid(), signal.SIGSTOP)
        for step in range(150):
            shelf.report_going_back(step, step, False)
        print(os.getpid(), file=open("ending", "w"), flush=True)
        {end}
    """
    run = launch(script, ranks=1)
    ending = run.folder / "ending"
    pid = run.until(
        lambda: ending.exists() and ending.read_text().strip(), "the worker's last line"
    )
    run.until(lambda: ") Z " in Path(f"/proc/{pid}/stat").read_text(), "the worker's end")
    kill(run.event("started")["pid"], signal.SIGCONT)
    run.finish(int("SIGKILL" in end))
    assert [it["step"] for it in run.events("went_back")] == list(range(150))


def test_a_fault_names_the_rank_that_the_script_has_while_a_joiner_waits_to_enter(launch):
    script = job("""
        import time
        for step in reknit.Job(state, shards=3).steps(6):
            with step:
                work(step)
                if step.index == 2:
                    die_once(0)
                if os.environ["RANK"] == "2" and dist.get_rank() == 1 and not os.path.exists("too"):
                    while '"transfers":[{' not in pathlib.Path("events.jsonl").read_text():
                        time.sleep(0.01)
                    die_once(2, "too")
                optimizer.step()
        """)
    faults = launch(script, ranks=3).finish().events("fault")
    assert [(it["seat"], it["rank"]) for it in faults] == [(0, 0), (2, 1)]
