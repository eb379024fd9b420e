"""Unedited scripts of transformers and Lightning, under --adapter."""

import signal

import pytest

from fitted import (
    ENDLESS,
    GLOBAL,
    STEPS,
    Fitted,
    assert_survivors_went_on,
    fit,
    fit_under_torchrun,
)

pytestmark = [pytest.mark.full, pytest.mark.parametrize("framework", ["transformers", "lightning"])]
# In each place of a step, with rank 0 among the lost, at a pass's end and in a short window.
FAULTS = {
    "transformers": [["forward", 0, 1], ["update", 2, 0], ["log", 4, 0], ["evaluation", 4, 2],
                     ["checkpoint", 8, 0], ["forward", 10, 0], ["evaluation", 12, 1]],
    "lightning": [["forward", 0, 1], ["update", 1, 0], ["log", 4, 0], ["evaluation", 6, 2],
                  ["forward", 7, 2], ["checkpoint", 9, 0], ["evaluation", 12, 1]],
}  # fmt: skip

# A callback's own module is in no checkpoint of the framework's.
SAVED = {"transformers": ["lm_head.weight"], "lightning": ["layers.0.weight", "layers.2.weight"]}


@pytest.fixture
def reference(framework, once):
    """With no fault: under the adapter, or by the framework's own loop."""

    def result(start=fit, **settings):
        key = [framework, start.__name__, settings]
        return Fitted(once(key, lambda launch: start(launch, framework, **settings).finish()))

    return result


def test_without_a_fault_it_trains_as_the_framework_does(framework, reference):
    own = reference(fit_under_torchrun)
    others = {
        "transformers": ["eval_accuracy", "total_flos", "epoch"],
        "lightning": ["loss_step", "loss_epoch", "own_loss", "accuracy", "given"],
    }
    reference().assert_close_to(own, GLOBAL[framework] + others[framework])
    assert len(own.samples) == STEPS
    assert (reference().best, reference().files()) == (own.best, own.files())


def test_repair_keeps_every_bit_and_every_metric(framework, reference, launch):
    settings = {"dropout": 0.2, "scaled": True}
    run = fit(launch, framework, "repair", faults=FAULTS[framework], **settings).finish()
    assert_survivors_went_on(run, len(FAULTS[framework]))
    Fitted(run).assert_equals(reference(**settings))
    assert len({it.parent for it in run.folder.rglob("events.out.*")}) == 1


def test_after_a_scale_in_each_sample_counts_once(framework, reference, launch):
    faults = [["forward", 1, 0], ["evaluation", {"transformers": 8, "lightning": 9}[framework], 1]]
    run = fit(launch, framework, "scale-in", faults=faults).finish()
    assert [len(plan["members"]) for plan in run.events("plan")] == [3, 2, 1]
    Fitted(run).assert_close_to(reference(), GLOBAL[framework])
    assert Fitted(run).files() == reference().files()


def test_the_frameworks_own_loop_resumes_where_an_operator_has_stopped(framework, launch, operator):
    settings = {"folder": str(launch.folder / "out"), "arguments": ENDLESS[framework]}
    run = fit(launch, framework, flags=f"--rdzv-id {operator.job}", **settings)
    run.event("forecast")
    asked = operator.json("checkpoint")
    assert asked["path"].startswith(settings["folder"])
    operator("stop")
    ended = run.finish(75).events("ended")[0]
    assert ended["steps_lost"] == 0 and ended["step_on_disk"] >= asked["step"] > 0
    resumed = fit_under_torchrun(launch, framework, stop_at=ended["step_on_disk"] + 2, **settings)
    assert len(Fitted(resumed.finish()).samples) == 2


def test_after_sigterm_a_new_run_goes_on_at_the_next_sample(framework, reference, launch):
    folder = launch.folder / "out"
    run = fit(launch, framework, faults=[["forward", 7, 1, "wait"]], folder=str(folder))
    run.until((run.folder / "forward-7-1-wait").exists, "step 7")
    run.process.send_signal(signal.SIGTERM)
    assert "step 7 is on disk" in run.finish(75).stderr
    resumed = Fitted(fit(launch, framework, folder=str(folder)).finish(), folder)
    assert resumed.samples == reference().samples[7:]
    assert all(resumed.weights[key].equal(reference().weights[key]) for key in SAVED[framework])
    assert resumed.board() == pytest.approx(reference().board() | own_totals(resumed))


def own_totals(resumed):
    """The Trainer's mean loss is of its own call."""
    return {key: it for key, it in resumed.board().items() if key[0] == "train/train_loss"}


def test_a_restart_resumes_at_the_last_step_and_the_model_is_saved(framework, reference, launch):
    faults = [["forward", 5, 0], ["save_model", STEPS, 0]]
    run = fit(launch, framework, "restart", faults=faults).finish()
    assert run.actions() == ["restart", "restart"]
    Fitted(run).assert_equals(reference())


def test_an_iterable_data_set_waits_for_a_repair(framework, reference, launch):
    # In transformers 4.57, a short last window of an iterable would go into the next update.
    limits = {"max_steps": 11} | (
        {"gradient_accumulation_steps": 4} if framework == "transformers" else {}
    )
    settings = {"iterable": True, "arguments": limits}
    run = fit(launch, framework, faults=[["forward", 2, 0], ["update", 4, 1]], **settings).finish()
    assert run.actions() == ["repair", "repair"] and "an iterable data set" in run.stderr
    Fitted(run).assert_close_to(reference(fit_under_torchrun, **settings), GLOBAL[framework])
