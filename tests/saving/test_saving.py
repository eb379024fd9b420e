"""The last committed step reaches the disk before its last copy is given up, or the job says so.

REKNIT_SAVE_INSTANTS says how many instants the campaign tries, and REKNIT_SAVE_SEED which.
"""

import os
import random
import signal
import time

import pytest
import torch

import checkpoints
from cluster import Cluster
from harness import SCRIPTS, kill
from small_jobs import alerts, job, weights

full = pytest.mark.full
INSTANTS = int(os.environ.get("REKNIT_SAVE_INSTANTS", 4))
SEED = int(os.environ.get("REKNIT_SAVE_SEED", 1))


def ending(run):
    """The step on disk, the steps that are lost, and the last line."""
    ended = run.events("ended")[0]
    return ended["step_on_disk"], ended["steps_lost"], run.stderr.splitlines()[-1]


def loop(after_block="pass", in_block="pass", before="", **options):
    return job(f"""
        import ctypes, time
        {before}
        def wait(how=lambda: time.sleep(600)):
            if step.index == 4 and sys.argv[1:]:
                print("waiting", flush=True)
                how()
        job = reknit.Job(state, checkpoint_dir="../saved", **{options})
        for step in job.steps(6):
            with step:
                {in_block}
                work(step)
                optimizer.step()
            if step.committed:
                {after_block}
                optimizer.param_groups[0]["lr"] /= 2
        print_weights()
    """)


def test_sigterm_in_an_evaluation_saves_and_the_resume_runs_the_code_after_it(launch, tmp_path):
    script = loop('job.run("evaluation", wait)')
    run = launch(script, "waits", ranks=2)
    run.said("waiting", 2)
    run.process.terminate()
    step, lost, line = ending(run.finish(75))
    assert (step, lost) == (5, 0)
    assert line.endswith("saved; no committed step is lost") and "step 5 is on disk" in line
    resumed = launch(script, ranks=2).finish()
    assert resumed.event("resumed")["step"] == 5 and "step 4 had not ended" in resumed.stderr
    (tmp_path / "saved").rename(tmp_path / "first")
    assert weights(resumed) == weights(launch(script, ranks=2).finish())


@full
def test_a_signal_to_all_after_job_save_is_saved_again_before_the_scripts_own_handler(
    launch, tmp_path
):
    handler = "signal.signal(signal.SIGUSR1, lambda *_: [print('mine', flush=True), os._exit(0)])"
    once = 'step.index == 4 and sys.argv[1:] and job.save(); job.run("evaluation", wait)'
    script, flags = loop(once, before=handler), "--signals-to-handle SIGUSR1"
    run = launch(script, "waits", ranks=2, flags=flags)
    run.said("waiting", 2)
    for pid in (run.pid(0), run.pid(1), run.process.pid):
        kill(pid, signal.SIGUSR1)
    assert ending(run.finish(75))[:2] == (5, 0) and "mine" in run.stdout
    resumed = launch(script, ranks=2).finish()
    (tmp_path / "saved").rename(tmp_path / "first")
    assert weights(resumed) == weights(launch(script, ranks=2).finish())


@full
def test_a_save_before_the_block_leaves_out_what_the_resume_does_again(launch, tmp_path):
    script = job("""
        job = reknit.Job(state, checkpoint_dir="../saved", keep=None)
        for step in job.steps(2):
            optimizer.param_groups[0]["lr"] /= 2
            if step.index == 1:
                job.save()
            with step:
                work(step)
                optimizer.step()
    """)
    launch(script, ranks=1).finish()
    states = map(checkpoints.read, sorted(tmp_path.glob("saved/step-*")))
    assert [it["optimizer"]["param_groups"][0]["lr"] for it in states] == [0.05, 0.025]


@full
def test_workers_that_have_saved_and_then_hang_in_their_exit_hold_nobody_up(launch):
    before = "import atexit; atexit.register(time.sleep, 600)"
    script = loop("wait(lambda: dist.barrier() if job.is_main else time.sleep(600))", before=before)
    run = launch(script, "waits", ranks=2, flags="--shutdown-timeout 1h")
    run.said("waiting", 2)
    run.process.terminate()
    assert ending(run.finish(75))[:2] == (5, 0)


@full
def test_the_only_copy_saves_although_it_hangs_in_native_code_and_the_job_restarts(launch):
    # A mutex that is locked twice heeds no signal.
    hang = "wait(lambda: [ctypes.CDLL(None).pthread_mutex_lock(mutex) for _ in 'ab'])"
    before = 'mutex = ctypes.create_string_buffer(64); sys.argv[1:] = ["x"] * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")'  # noqa: E501
    flags = "--hang-timeout 2s --snapshot-memory off"
    run = launch(loop(in_block=hang, before=before), ranks=1, flags=flags).finish()
    assert run.event("fault")["cause"] == "hung" and run.actions() == ["restart"]
    assert run.event("resumed")["step"] == 4


@full
def test_a_sample_that_kills_every_copy_is_named_and_the_step_before_it_is_saved(launch):
    script = job("""
        __import__("time").sleep(3 * reknit.is_joiner())
        class Images(list):
            def __getitem__(self, index):
                if index == 14:
                    raise OSError("the image is cut short")
                return torch.ones(4)
        job = reknit.Job(state, shards=2, checkpoint_dir="saved")
        for step in job.steps(9, data=reknit.Batches(Images(range(40)), 2, shuffle=False)):
            with step:
                for shard in step.shards():
                    (model(shard.batch).sum() * shard.weight).backward()
                optimizer.step()
    """)
    run = launch(script, ranks=2, flags="--max-restarts 0").finish(1)
    assert ending(run)[:2] == (3, 0)
    assert set(alerts(run, "shard_failed")) == {
        "step 3 has raised OSError in shard 1, with the samples [14, 15]"
    }


@full
def test_a_job_with_checkpoints_restarts_until_that_leads_nowhere(launch):
    script = job("""
        job = reknit.Job(state, checkpoint_dir="saved")
        for step in job.steps(9):
            with step:
                work(step)
                optimizer.step()
            if step.index == 2:
                job.save()
            if step.index == 4:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    run = launch(script, ranks=1, flags="--snapshot-memory off").finish(1)
    assert run.actions() == ["restart"] * 3 + ["stop"]
    assert "3 restarts in a row have led to no newer checkpoint" in run.stderr
    assert ["2 committed steps are lost" in it for it in alerts(run, "checkpoint")] == [True] * 3
    step, lost, line = ending(run)
    assert (step, lost) == (3, 2) and line.endswith("2 committed steps are lost")


@full
@pytest.mark.parametrize(
    ("disk", "code", "step", "lost"),
    [
        ("time.sleep(6)", 75, 4, 0),
        ("os.write(os.open('/dev/full', os.O_WRONLY), b'x')", 1, None, 4),
    ],
    ids=["slow", "broken"],
)
def test_a_slow_last_save_goes_on_and_one_that_fails_is_exit_code_1_on_every_node(
    launch, disk, code, step, lost
):
    before = (
        "from torch.distributed.checkpoint import FileSystemWriter as W; "
        f"W.write_data = lambda *args, usual=W.write_data: [{disk}, usual(*args)][1]"
    )
    cluster = Cluster(launch, 2, "--shutdown-timeout 1s").script(
        loop(in_block="wait()", before=before)
    )
    cluster.program.append("waits")
    runs = list(cluster.start_in_order("ab").nodes.values())
    for run in runs:
        run.said("waiting")
    for run in runs:
        run.process.terminate()
    for run in runs:
        assert ending(run.finish(code))[:2] == (step, lost)
        assert ("4 committed steps are lost" in ending(run)[2]) == bool(lost)


@full
def test_a_worker_that_dies_in_the_last_save_is_stood_in_for(launch):
    before = (
        "from torch.distributed.checkpoint import FileSystemWriter as W; W.write_data = lambda "
        "*args, usual=W.write_data: [usual(*args), die_once(os.environ['RANK'])][0]"
    )
    run = launch(
        loop(in_block="wait()", before=before),
        "waits",
        ranks=2,
        flags="--signals-to-handle SIGUSR1",
    )
    run.said("waiting", 2)
    run.process.send_signal(signal.SIGUSR1)
    assert ending(run.finish(75))[:2] == (4, 0) and (run.folder / "died").exists()


@full
def test_a_rank_may_finish_its_export_when_another_dies_after_the_loop(launch):
    script = job("""
        import time
        for step in reknit.Job(state).steps(2):
            with step:
                work(step)
                optimizer.step()
        die_once(1)
        if dist.get_rank() == 2:
            dist.barrier()
        while '"decision"' not in pathlib.Path("events.jsonl").read_text():
            time.sleep(0.05)
        time.sleep(1)
        print("exported", dist.get_rank())
    """)
    run = launch(script, ranks=3).finish(1)
    assert run.stdout == "exported 0\n" and "root cause: rank 1 " in run.stderr


@full
def test_after_a_signal_or_kills_at_any_instant_the_job_resumes_at_its_last_step(launch, tmp_path):
    rng, left, committed = random.Random(SEED), INSTANTS, 0

    def start(folder, steps, slowness):
        flags = "--on-failure restart --max-restarts 1000 --shutdown-timeout 1s"
        return launch(
            SCRIPTS / "preempted.py", tmp_path / folder, steps, slowness, ranks=3, flags=flags
        )

    def last_of(pids):
        return max([committed] + [it["step"] + 1 for it in run.printed() if it["pid"] in pids])

    while left:
        run, is_over, starts = start("saved", 10**6, 1), False, 0
        while left and not is_over:
            run.event("loop_opened", starts := starts + 1)
            resumed = [0] + [event["step"] for event in run.events("resumed")]
            assert resumed[-1] == committed, f"{left} instants before the end"
            pids = [run.pid(seat) for seat in range(3)]
            time.sleep(rng.uniform(0, 2.5))
            left -= 1
            if is_over := not left or rng.random() < 0.5:
                for pid in run.processes() if rng.random() < 0.5 else [run.process.pid]:
                    kill(pid, signal.SIGTERM)
                assert ending(run.finish(75))[1] == 0
            else:
                for pid in rng.sample(pids, 2):
                    kill(pids.pop(pids.index(pid)))
                run.event("loop_opened", starts + 1)
            committed = last_of(pids)
    last = start("saved", committed + 4, 0).finish()
    assert [event["step"] for event in last.events("resumed")] in ([committed], [] * committed)
    start("calm", committed + 4, 0).finish()
    states = [checkpoints.read(max((tmp_path / it).glob("step-*"))) for it in ("saved", "calm")]
    for name in ("model", "average", "sums"):
        torch.testing.assert_close(states[0][name], states[1][name], rtol=0, atol=0)
    print(f"{INSTANTS} instants, {committed} steps")
