"""How reknit run treats processes, signals and output."""

import os
import pty
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import REKNIT, SCRIPTS, kill, wait_until

WITH_CHILDREN = """
    import os, signal, subprocess
    subprocess.Popen(["sleep", "1000"])
    subprocess.Popen(["sh", "-c", "sleep 1000 & wait"], start_new_session=True)
    print("up")
    signal.pause()
"""


@pytest.mark.parametrize("victim", ["keeper", "runner"])
def test_sigkill_of_either_half_ends_every_process(launch, victim):
    run = launch(WITH_CHILDREN)
    run.said("up", 4)
    kill(run.process.pid if victim == "keeper" else run.event("started")["pid"])
    wait_until(lambda: not run.leftovers(), "all to end")


def kill_at_random_instants(start, lifetime, times):
    rng = random.Random(0)
    for _ in range(times):
        run = start()
        time.sleep(lifetime * rng.random() ** 2)
        kill(run.process.pid)
        wait_until(lambda run=run: not run.leftovers(), "all to end")


def test_sigkill_at_random_instants_of_start_up_leaves_nothing(launch):
    kill_at_random_instants(lambda: launch(WITH_CHILDREN), lifetime=0.4, times=30)


@pytest.mark.full
@pytest.mark.cold
def test_sigkill_at_random_instants_of_training_leaves_nothing(launch):
    settings = '{"steps": null, "loaders": 1}'
    kill_at_random_instants(lambda: launch(SCRIPTS / "trainer.py", settings), lifetime=9, times=8)


def test_a_restart_ends_what_the_last_attempt_left(launch):
    run = launch(WITH_CHILDREN, ranks=1, flags="--max-restarts 1")
    run.said("up")
    run.until(
        lambda: (
            sum(b"sleep\0" in Path(f"/proc/{p}/cmdline").read_bytes() for p in run.processes()) == 2
        ),
        "children",
    )
    before = set(run.processes())
    kill(run.pid(0))
    run.said("up", 2)
    assert len(before & set(run.processes())) == 3  # The keeper, the runner and the template.


def test_a_worker_that_ignores_sigterm_is_killed_after_the_grace_period(launch):
    run = launch(
        """
        import signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("up")
        time.sleep(1000)
    """,
        flags="--shutdown-timeout 200ms",
    )
    run.said("up", 4)
    run.process.terminate()
    assert run.finish(75).events("ended")[0]["outcome"] == "stopped"


@pytest.mark.parametrize("wrapped", [False, True], ids=["script", "under a shell"])
def test_a_listed_signal_reaches_the_workers_and_they_get_time_to_save(launch, wrapped):
    script = launch.script("""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        print("up", flush=True)
        signal.sigwait([signal.SIGUSR1])
        time.sleep(0.3)
        print("saved")
    """)
    program = ["sh", "-c", f"{sys.executable} {script}; true"] if wrapped else [script]
    run = launch(*program, flags="--signals-to-handle SIGTERM,SIGUSR1" + " --no-python" * wrapped)
    run.said("up", 4)
    run.process.send_signal(signal.SIGUSR1)
    assert run.finish(75).stdout.count("saved") == 4


def test_under_nohup_the_job_outlives_its_terminal(launch):
    script = launch.script("""
        import os, time
        print("up")
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)
    run = launch.command("nohup", REKNIT, "run", script)
    run.said("up")
    run.process.send_signal(signal.SIGHUP)
    (run.folder / "go").touch()
    run.finish()


@pytest.mark.parametrize("flags", ["", "--tee 1 --log-dir logs"])
def test_any_bytes_pass_through_in_bounded_memory(launch, flags):
    run = launch(
        """
        import os, sys
        sys.stdout.buffer.write(b"\\xff\\xfe\\n10%\\r20%\\r\\n")
        for _ in range(100):
            sys.stdout.buffer.write(b"x" * 1_000_000)
        status = open(f"/proc/{os.getppid()}/status").read()
        print(status.split("VmHWM:")[1].split()[0], file=sys.stderr)
    """,
        ranks=1,
        flags=flags,
    ).finish()
    output = (run.folder / "stdout").read_bytes().replace(b"[default0]:", b"", 3)
    assert output.startswith(b"\xff\xfe\n10%\r20%\r\nxxx") and len(output) == 100_000_012
    # The runner's peak in kB, with 12 MB for the node check.
    assert int(run.stderr.split()[-1]) < 32_000


def test_a_filter_that_the_shell_started_gets_all_the_output(launch):
    script = launch.script("print('hello')")
    run = launch.command("bash", "-c", f"exec {REKNIT} run {script} > >(sort)")
    run.process.wait()
    wait_until(lambda: run.stdout == "hello\n", "the filter's output")


def test_workers_use_the_python_of_an_environment_that_is_not_active(launch):
    script = launch.script("import sys; print(sys.prefix)")
    for launcher in ([REKNIT, "run"], [sys.executable, "-m", "reknit.run"]):
        run = launch.command(*launcher, script, env={"PATH": "/usr/bin:/bin"})
        assert run.finish().stdout.strip() == sys.prefix


def test_the_cpus_that_the_job_may_use_decide_its_size(launch):
    one = {min(os.sched_getaffinity(0))}
    run = launch("print('up')\n", ranks="cpu", preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert run.finish().stdout == "up\n"


def test_a_breakpoint_has_the_terminal(launch):
    screen, terminal = pty.openpty()
    source = (
        "import sys\nanswer = 6 * 7 * (sys.stdout.isatty() and sys.stdin.isatty())\nbreakpoint()\n"
    )
    run = launch(source, ranks=1, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    for awaited, typed in [(b"(Pdb) ", b"p answer\n"), (b"42\r\n(Pdb) ", b"continue\n")]:
        text = b""
        while awaited not in text:
            text += os.read(screen, 4096)
        os.write(screen, typed)
    run.finish()
    os.close(screen)


@pytest.mark.full
def test_two_jobs_with_default_flags_both_run(launch):
    runs = [launch(SCRIPTS / "resume_ddp.py", ranks=2) for _ in range(2)]
    for run in runs:
        run.said("step 4")


def test_ranks_may_finish_far_apart(launch):
    # Long enough for the runner to look twice at the rank that is left.
    run = launch("import os, time\ntime.sleep(5 * int(os.environ['RANK']))\n", ranks=2).finish()
    assert run.events("fault") == []


@pytest.mark.full
def test_a_new_attempt_sees_none_of_the_old_keys(launch):
    launch(
        """
        import os, torch.distributed as dist
        store, rank, _ = next(dist.rendezvous("env://"))
        assert not store.check([f"half-made {rank}"])
        store.set(f"half-made {rank}", "1")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank == 1:
            store.wait(["half-made 0"])
            os._exit(3)
        dist.init_process_group("gloo")
        dist.barrier()
    """,
        ranks=2,
        flags="--max-restarts 1",
    ).finish()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "there is no script `missing.py`"),
        (["."], "there is no script `.`"),
        (["-m", "missing"], "there is no module `missing`"),
        (["--no-python", "missing"], "there is no program `missing`"),
        (["--nproc-per-node=0", __file__], "--nproc-per-node: cannot run `0` workers"),
        (["--on-failure=repiar", __file__], "did you mean `repair`?"),
        (["--events=/proc/none/events", __file__], "--events: cannot write to"),
        (["--python=missing", __file__], "there is no interpreter `missing`"),
    ],
)
def test_bad_input_is_one_error(launch, args, message):
    (line,) = launch.command(REKNIT, "run", *args).finish(2).stderr.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_screen_that_nobody_reads_does_not_hold_up_a_restart(launch):
    run = launch(
        "while True: print('x' * 1000)\n",
        ranks=2,
        flags="--max-restarts 1",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    run.event("worker_started", 2)
    kill(run.pid(1))
    run.event("worker_started", 4)
    run.process.stdout.close()


def test_a_worker_that_outlasts_its_time_to_end_is_said_to_be_killed(launch):
    deaf = (
        "import signal\nsignal.signal(15, signal.SIG_IGN)\nprint('up', flush=True)\nsignal.pause()"
    )
    run = launch(deaf, ranks=1, flags="--shutdown-timeout 100ms")
    run.said("up")
    run.process.terminate()
    assert "SIGKILL ends the workers that are left" in run.finish(75).stderr
