"""An Accelerate loop whose Job takes the prepared loader."""

import json

import pytest
import torch

from harness import EXAMPLES, SCRIPTS, read_lines

pytestmark = pytest.mark.full


def outcome(launch, action="auto", **settings):
    script, flags = SCRIPTS / "with_accelerate.py", f"--on-failure {action}"
    run = launch(script, json.dumps(settings), ranks=3, flags=flags).finish()
    assert len(run.events("fault")) == len(settings.get("faults", ()))
    assert all((run.folder / f"state-{at}" / "optimizer.bin").exists() for at in range(3))
    assert all(f"evaluated {at}" in run.stdout for at in range(3))
    return torch.load(run.folder / "result"), dict(read_lines(run.folder / "evaluations"))


@pytest.mark.parametrize(("accumulation", "action"), [(3, "auto"), (1, "scale-in")])
def test_it_trains_as_the_loop_without_a_job_through_faults(launch, accumulation, action):
    faults = [["forward", 2, 0], ["evaluation", 1, 1]]
    found = outcome(launch, action, job=True, accumulation=accumulation, faults=faults)
    assert len(found[1][2]) == 11
    torch.testing.assert_close(
        found, outcome(launch, accumulation=accumulation), rtol=1e-5, atol=1e-5
    )


def test_the_example_has_changed_at_most_ten_lines():
    assert 0 < (EXAMPLES / "accelerate_loop.py").read_text().count("# changed") <= 10
