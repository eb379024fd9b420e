"""`reknit rehearse`, on scripts whose mistakes no check in a live job can see."""

import pytest
import torch

from harness import REKNIT
from reknit._checks import _variables
from small_jobs import job

full = pytest.mark.full


def rehearse(launch, factor="1", options="", flags="", steps=6, after="pass"):
    script = job(f"""
        count, best, kept, losses, scores = 0, float("inf"), None, [], []
        began = os.times().elapsed
        for step in reknit.Job(state, shards=6, {options}).steps(1000):
            count += 1
            with step:
                optimizer.zero_grad()
                for shard in step.shards():
                    loss = model(torch.randn(2, 4)).square().mean() * ({factor})
                    (loss * shard.weight).backward()
                optimizer.step()
            if step.committed:
                losses.append(loss.detach())
                {after}
        pathlib.Path("model.pt").write_text(str((model, optimizer, state, began, scores)))
        """)
    words = "--nproc-per-node", 3, "--steps", steps, *flags.split(), launch.script(script)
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
def test_a_copy_of_the_weights_that_is_made_after_the_first_kill_is_found(launch):
    after = "kept = [p.clone() for p in model.parameters()] if step.index == 7 else kept"
    run = rehearse(launch, flags="--on-failure repair", steps=12, after=after).finish(1)
    assert (
        "steps 4 and 9: DIFFERENT: in step 9, the variable kept[0] of seat 0 is missing"
        in run.stdout
    )


@full
def test_a_best_value_in_a_plain_variable_is_found(launch):
    after = "if -step.index < best: best = -step.index"
    run = rehearse(launch, flags="--on-failure repair", after=after).finish(1)
    assert "in step 2, the variable best of seat 0 is inf and not -1" in run.stdout


@full
def test_a_list_that_the_code_after_the_loop_reads_is_found(launch):
    run = rehearse(launch, flags="--on-failure repair", after="scores.append(step.index)").finish(1)
    assert "in step 2, the variable scores, read after the loop, of seat 0 is #" in run.stdout
    assert "not deterministic" not in run.stdout


def test_only_variables_that_steer_are_compared():
    source = """
if main and loss < self.best - margin:
    self.best, waited = loss, 0
else:
    waited += 1
if waited >= patience or loss > 100:
    stop = True
total += loss
if total > 0:
    print(total)
if time() - logged_at > 10 and seen % 5 == 0:
    logged_at = time()
"""
    assert _variables.steering_names(source) == {"best", "waited"}


def test_only_copies_of_the_weights_are_compared():
    model = torch.nn.Linear(4, 2)
    views, batch, losses = model.state_dict(), torch.ones(2, 4), [torch.ones(())] * 9  # noqa: F841
    average = {id(p): p.detach().clone() for p in views.values()}  # noqa: F841
    parameters = list(model.parameters())
    assert _variables.copies_of_weights(parameters, parameters).keys() == {
        "average[0]",
        "average[1]",
    }


@full
def test_kernels_that_are_not_deterministic_are_no_difference(launch):
    run = rehearse(launch, "1 + os.urandom(1)[0] * 1e-8", flags="--on-failure repair").finish()
    assert "are not deterministic" in run.stdout and "the same, up to rounding" in run.stdout


def test_a_script_without_a_job_is_refused_before_it_runs(launch):
    script = launch.script("open('ran', 'w')")
    run = launch.command(REKNIT, "rehearse", script).finish(2)
    assert "a rehearsal needs a reknit.Job" in run.stderr and written(run) == set()
