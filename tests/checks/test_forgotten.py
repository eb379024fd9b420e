"""State that a script leaves out of its Job's dict, or changes outside the step's block."""

import json

import pytest
import torch

import reknit
from harness import SCRIPTS, Launcher
from reknit._distributed import _ddp
from reknit._state import _codec, _forgotten
from small_jobs import job, the_one_error
from training import at

full = pytest.mark.full
KILLS = [at("forward", 1, 1), at("forward", 5, 0), at("evaluation", 9, 2), at("forward", 12, 1)]


def forgetful(launch, flags="", **settings):
    return launch(SCRIPTS / "forgetful.py", json.dumps(settings), ranks=3, flags=flags).finish()


def results(run):
    return [torch.load(run.folder / f"result-{seat}.pt") for seat in range(3)]


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("forgetful"))
    yield results(forgetful(launcher))
    launcher.close()


def test_a_forgetful_script_is_repaired_bit_for_bit(launch, calm):
    run = forgetful(launch, "--on-failure repair", kills=KILLS)
    torch.testing.assert_close(results(run), calm, rtol=0, atol=0)
    assert run.actions() == ["repair"] * len(KILLS) and not run.events("alert")


@full
def test_it_scales_in_and_grows_again(launch, calm):
    run = forgetful(launch, kills=KILLS)
    torch.testing.assert_close(results(run), calm, rtol=0, atol=1e-5)
    assert len(run.events("joined")) == len(KILLS) and "auto" in run.actions()


@full
def test_it_resumes_bit_for_bit(launch, calm, tmp_path):
    forgetful(launch, folder=str(tmp_path / "saved"), stop=8)
    run = forgetful(launch, folder=str(tmp_path / "saved"))
    torch.testing.assert_close(results(run), calm, rtol=0, atol=0)
    assert run.event("resumed")["step"] == 9 and not run.events("alert")


@full
def test_a_change_that_a_plain_variable_keeps_from_being_redone_is_one_error(launch):
    script = job("""
        is_lowered = False
        for step in reknit.Job(state).steps(4):
            with step:
                if step.index == 2 and not is_lowered:
                    optimizer.param_groups[0]["lr"], is_lowered = 0.01, True
                work(step)
                if step.index == 2:
                    die_once(1)
                optimizer.step()
        """)
    error = the_one_error(launch(script, ranks=2, flags="--on-failure scale-in"))
    assert "step 2 changed optimizer.param_groups[0]['lr'] before a fault, but not when" in error


@full
def test_an_optimizer_that_the_loop_has_made_refuses_joiners_and_resumes(launch, tmp_path):
    script = job(f"""
        job = reknit.Job(state, checkpoint_dir={str(tmp_path / "saved")!r})
        for step in job.steps(6):
            if step.index == 1:
                optimizer = torch.optim.Adam(model.parameters())
            with step:
                work(step)
                if step.index == 4:
                    die_once(1)
                optimizer.step()
        """)
    run = launch(script, ranks=2, flags="--on-failure repair").finish()
    assert "the loop has made a new Adam" in run.events("fault")[1]["message"]
    assert run.actions() == ["repair", "scale-in"]
    assert "would change the result, since the loop has" in the_one_error(launch(script, ranks=1))


def sent_gradients(clear):
    """Before each of some steps, whether a joiner would be sent a gradient."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job, sent = reknit.Job({"model": model, "optimizer": optimizer}), []
    for step in job.steps(6):
        sent.append(_codec.decode(*job._state.export())["grads"][0] is not None)
        with step:
            clear(optimizer, step.index)
            for _ in step.shards():
                model(torch.ones(2)).backward()
            optimizer.step()
    return sent


def test_gradients_are_sent_only_while_the_script_may_use_them(monkeypatch):
    monkeypatch.setattr(_ddp, "_made", [])
    at_first, always = [False, True, True, False, False, False], [False] + [True] * 5
    assert sent_gradients(lambda optimizer, _: optimizer.zero_grad()) == at_first
    assert sent_gradients(lambda optimizer, _: optimizer.zero_grad(set_to_none=False)) == at_first
    assert sent_gradients(lambda optimizer, step: step % 2 and optimizer.zero_grad()) == always


def test_a_checkpoint_from_before_values_were_added_still_serves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_ddp, "_made", [])

    def train(steps, **more):
        job = reknit.Job({"model": torch.nn.Linear(1, 1), **more}, checkpoint_dir=tmp_path)
        for step in job.steps(steps):
            with step:
                for values in more.values():
                    values.count += 1

    train(2)
    train(3, progress=reknit.Values(count=10))
    assert "has nothing of 'progress', which begins as set-up" in capsys.readouterr().err
    train(4, progress=(progress := reknit.Values(count=0)))
    assert progress.count == 12


def test_a_module_counts_as_state_once_any_of_its_tensors_changes():
    teacher, centre = (
        torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(12))),
        torch.nn.Module(),
    )
    centre.register_buffer("mean", torch.zeros(1))
    others = _forgotten.OtherModules([])
    assert others.changed(known=[]) == {}
    teacher[-1].bias.data += 1
    centre.mean += 1
    assert others.changed(known=[]).keys() == {"the module `teacher`", "the module `centre`"}


def test_a_rate_that_the_loop_has_set_is_state_and_an_edit_of_another_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_ddp, "_made", [])

    def train(steps, rate):
        model = torch.nn.Sequential(torch.nn.Dropout(0), torch.nn.Dropout(rate))
        model.cached_length = 0
        for step in reknit.Job({"model": model}, checkpoint_dir=tmp_path).steps(steps):
            with step:
                if step.index == 1:
                    model[0].p, model.cached_length = 0.25, 128
        return model[0].p, model[1].p, model.cached_length

    assert train(2, rate=0.1) == (0.25, 0.1, 128)
    assert train(3, rate=0.5) == (0.25, 0.5, 0)


@pytest.mark.full
@pytest.mark.parametrize(("keeps", "code"), [("job.is_main", 2), ("True", 0)])
def test_an_average_that_only_rank_0_keeps_up_ends_the_job_with_that_rank(launch, keeps, code):
    script = job(f"""
        average = torch.optim.swa_utils.AveragedModel(model.module)
        job = reknit.Job(state)
        for step in job.steps(14):
            with step:
                if step.index == 10:
                    die_once(0)
                work(step)
                optimizer.step()
                if {keeps} and step.index >= 7:
                    average.update_parameters(model.module)
    """)
    run = launch(script, ranks=3, flags="--on-failure repair").finish(code)
    assert ("the module `average` was not the same" in run.stderr) == bool(code)
