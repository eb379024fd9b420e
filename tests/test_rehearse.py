"""`reknit rehearse`, on scripts whose mistakes no check in a live job can see."""

import pytest

from harness import REKNIT
from small_jobs import job

full = pytest.mark.full


def rehearse(launch, factor="1", options="", flags=""):
    script = job(f"""
        count = 0
        for step in reknit.Job(state, shards=6, {options}).steps(1000):
            count += 1
            with step:
                optimizer.zero_grad()
                for shard in step.shards():
                    loss = model(torch.randn(2, 4)).square().mean() * ({factor})
                    (loss * shard.weight).backward()
                optimizer.step()
        pathlib.Path("model.pt").touch()
        """)
    words = "--nproc-per-node", 3, "--steps", 6, *flags.split(), launch.script(script)
    return launch.command(REKNIT, "rehearse", *words)


def written(run):
    names = {path.name for path in [*run.folder.iterdir(), *run.tmp.glob("reknit*")]}
    return names - {"stdout", "stderr"}


@full
def test_a_careful_script_passes_under_each_action_and_writes_nothing(launch):
    run = rehearse(launch, options="checkpoint_dir='saved'", flags="--events log").finish()
    verdicts = [line for line in run.stdout.splitlines() if "after a kill in step 2" in line]
    assert [line.partition(",")[0] for line in verdicts] == ["scale-in", "repair", "restart"]
    assert all(line.endswith("the same, bit for bit") for line in verdicts[1:])
    assert written(run) == set()


@full
def test_a_plain_counter_that_weighs_the_loss_is_found(launch):
    run = rehearse(launch, "1 + count / 100", flags="--on-failure scale-in").finish(1)
    assert "DIFFERENT: in step 2, the gradient of model." in run.stdout
    assert "not deterministic" not in run.stdout


@full
def test_kernels_that_are_not_deterministic_are_no_difference(launch):
    run = rehearse(launch, "1 + os.urandom(1)[0] * 1e-8", flags="--on-failure repair").finish()
    assert "are not deterministic" in run.stdout and "the same, up to rounding" in run.stdout


def test_a_script_without_a_job_is_refused_before_it_runs(launch):
    script = launch.script("open('ran', 'w')")
    run = launch.command(REKNIT, "rehearse", script).finish(2)
    assert "a rehearsal needs a reknit.Job" in run.stderr and written(run) == set()
