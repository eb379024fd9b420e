"""Replicas that differ: by corrupt memory, by a joiner's drift, or by the script's own doing."""

import json
import random

import pytest
import torch

import checkpoints
from harness import EXAMPLES, SCRIPTS
from reknit._checks._diagnosis import Copy, Variant, diagnose
from reknit._state import _fingerprint
from small_jobs import alerts, job, the_one_error, weights
from training import Trained, train

full = pytest.mark.full


def test_a_changed_element_is_found_within_100_steps_and_repaired(launch):
    # By default the third on one node would also cost a worker its process.
    config = launch.script("rules: [{name: r, cause: corrupt, action: report}]", "c.yaml")
    run = launch(SCRIPTS / "flips.py", 7, ranks=3, flags=f"--config {config}").finish()
    found = [event for event in run.events("warning") if event["cause"] == "corrupt"]
    assert len(found) == len(run.printed()) == 8 and not run.events("alert")
    for flip, warning in zip(run.printed(), found, strict=True):
        first, last = warning["tainted"]
        assert first <= flip["step"] <= last < flip["step"] + 100
        assert warning["seat"] == flip["seat"] and warning["tensor"].endswith(f".{flip['name']}")
    states = [torch.load(run.folder / f"result-{seat}.pt") for seat in range(3)]
    torch.testing.assert_close(states, states[:1] * 3, rtol=0, atol=0)


@full
def test_a_drill_flips_a_bit_and_a_rule_can_answer_that(launch, operator):
    config = launch.script(
        "rules: [{name: r, cause: corrupt, repeats: 2, action: repair}]", "c.yaml"
    )
    run = train(
        launch, "auto", 3, f"--rdzv-id {operator.job} --config {config}", steps=None, pause=0.02
    )
    assert "will cost a scale-in" in operator.trains_with(3)["forecast"]["message"]
    assert "will cost a scale-in" in operator("status").stdout.splitlines()[2]
    operator("drill", EXAMPLES / "drills" / "bit-flip.yaml", "--yes")
    operator("drill", "bit-flip", "--rank", 2, "--yes", "--expect-action", "repair")
    (run.folder / "stop").touch()
    assert len(Trained(run.finish()).results) == 3
    assert [(fault["seat"], fault["cause"]) for fault in run.events("fault")] == [(2, "corrupt")]


@pytest.mark.parametrize("folder", [None, pytest.param("saved", marks=full)])
def test_a_joiner_that_drifts_stops_the_job_with_the_others_state_saved(launch, folder):
    run = launch(
        job(f"""
        count = 0
        for step in reknit.Job(state, checkpoint_dir={folder!r}).steps(20):
            with step:
                work(step)
                if step.index == 2:
                    die_once(0)
                optimizer.step()
                if (count := count + 1) == 6:
                    optimizer.param_groups[0]["lr"] /= 2
                if step.index == 6 and not reknit.is_joiner():
                    print_weights()
        """),
        ranks=2,
        flags="--on-failure repair",
    )
    error = the_one_error(run)
    assert "optimizer.param_groups[0]['lr'] is 0.05 on rank 1, but 0.1 on rank 0" in error
    (saved,) = run.folder.glob("*saved*/step-00000007")
    assert "reknit.Values" in error and error.endswith(str(saved))
    assert checkpoints.read(saved)["model"]["weight"].tolist() == weights(run)


@full
def test_a_difference_without_a_majority_is_told_once_and_keeps_the_verified_checkpoint(launch):
    run = launch(
        job("""
        job = reknit.Job(state, checkpoint_dir="saved", checkpoint_every=2, keep=1)
        for step in job.steps(12):
            with step:
                work(step)
                optimizer.step()
            if step.index == 2 and job.seat == 1:
                model.module.bias.data += 1
            if step.index == 8:
                job.save()
                print(*sorted(path.name for path in pathlib.Path("saved").glob("step-*")))
                dist.barrier()
                die_once(1)
        """),
        ranks=2,
        flags="--max-restarts 1",
    ).finish()
    (alert,) = alerts(run, "replicas_differ")
    assert "model.bias differs between rank 0 and rank 1" in alert
    assert run.stdout.count("step-00000002 step-00000009") == 2
    assert run.events("decision")[0]["reason"] == "--on-failure auto, but the replicas differ"
    assert [it["action"] for it in run.events("forecast")] == ["auto", "restart", "auto"]
    index = json.loads((run.folder / "saved/step-00000012/reknit.json").read_text())
    assert index["verified"] and checkpoints.names(run.folder / "saved") == ["step-00000012"]


@full
def test_a_difference_in_the_last_step_is_found_before_the_loop_ends(launch):
    script = job("""
        job = reknit.Job(state)
        for step in job.steps(5):
            with step:
                work(step)
                optimizer.step()
            if step.index == 4 and job.seat == 0:
                model.module.weight.data[0, 3] += 1
        print_weights()
        """)
    run = launch(script, ranks=3).finish()
    assert weights(run) == weights(run)[:1] * 3 and run.event("warning")["seat"] == 0


SAME = Variant({"lr": "0.1"}, {name: {name: 0} for name in ("a", "b", "mean a", "mean b")})
VARIANTS = {
    "=": SAME,
    "1": SAME._replace(tensors=SAME.tensors | {"a": {"a": 1}}),
    "2": SAME._replace(tensors=SAME.tensors | {"a": {"a": 2}, "b": {"b": 2}}),
    "m": SAME._replace(tensors=SAME.tensors | {"mean a": {"mean a": 1}, "mean b": {"mean b": 1}}),
    "s": SAME._replace(settings={"lr": "0.2"}),
}


@pytest.mark.parametrize(
    ("states", "joined", "repaired", "kind", "odd"),
    [
        ("==1", {}, {}, "corrupt", [2]),
        ("2==", {}, {}, "corrupt", [0]),
        ("=1", {}, {}, "unexplained", [1]),
        ("===12", {}, {}, "unexplained", [3, 4]),
        ("==1", {}, {2: 990}, "unexplained", [2]),
        ("==1", {}, {2: 800}, "corrupt", [2]),
        ("m==", {}, {}, "unexplained", [0]),
        ("==1", {2: 990}, {}, "drift", [2]),
        ("==1", {2: 500}, {}, "corrupt", [2]),
        ("==2", {2: 500}, {}, "drift", [2]),
        ("==s", {2: 500}, {}, "drift", [2]),
        ("==1", {2: 500}, {2: 990}, "drift", [2]),
        # Joiners that err alike are no majority, and neither is a fresh copy of a corrupt donor.
        ("=ss", {1: 500, 2: 500}, {}, "drift", [1, 2]),
        ("=11", {2: 990}, {}, "unexplained", [1, 2]),
        ("==11", {3: 990}, {}, "corrupt", [2, 3]),
        ("s=", {0: 700, 1: 500}, {}, "drift", [0]),
    ],
)
def test_what_a_difference_means(states, joined, repaired, kind, odd):
    copies = [Copy(at, at, joined.get(at), repaired.get(at), it) for at, it in enumerate(states)]
    finding = diagnose(copies, VARIANTS, {"a", "b"}, 1000)
    assert (finding.kind, finding.odd) == (kind, odd)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
def test_the_digest_for_devices_changes_with_any_bit(dtype):
    chance, elements = random.Random(0), torch.arange(1001).to(dtype)[1:]
    before = _fingerprint.weighted_sum(elements)
    assert before != _fingerprint.weighted_sum(elements.flip(0))
    for _ in range(100):
        changed = elements.clone()
        changed.view(torch.uint8)[chance.randrange(changed.nbytes)] ^= 1 << chance.randrange(8)
        assert _fingerprint.weighted_sum(changed) != before


def test_a_rotation_has_each_element_once():
    parameters = [torch.zeros(size) for size in (1, 500, 0, 37, 3)]
    for parts in _fingerprint.Rotation(parameters, 48).parts:
        for parameter, start, stop, _ in parts:
            parameter[start:stop] += 1
    assert torch.cat(parameters).eq(1).all()


@full
def test_a_repair_is_not_waited_for_once_the_replicas_are_found_to_differ(launch):
    script = job("""
        job = reknit.Job(state)
        for step in job.steps(4):
            with step:
                work(step)
                optimizer.step()
            model.module.bias.data += job.seat
            job.run("barrier", lambda: (die_once(2), dist.barrier()))
        """)
    run = launch(script, ranks=3, flags="--on-failure repair").finish(1)
    assert run.actions() == ["repair", "stop"] and "the replicas differ" in run.stderr
