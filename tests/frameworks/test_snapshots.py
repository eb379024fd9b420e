"""The adapters, where state has no replica."""

import json

import pytest
import torch

from fitted import Fitted, fit
from harness import SCRIPTS

pytestmark = pytest.mark.full


def test_lightning_with_fsdp_keeps_every_bit_and_its_checkpoints(launch):
    def run(faults):
        script, flags = SCRIPTS / "with_sharded_lightning.py", "--adapter auto --snapshot-every 1"
        return launch(script, json.dumps({"faults": faults}), ranks=2, flags=flags)

    def result(run):
        saved = run.finish().folder / "out" / "checkpoints"
        files = {str(it.relative_to(saved)) for it in saved.rglob("*")}
        return [torch.load(run.folder / f"result-{seat}.pt") for seat in range(2)], files

    faults = [["forward", 0, 1], ["evaluation", 4, 0], ["forward", 6, 1], ["checkpoint", 8, 0]]
    (hit, files), (calm, usual_files) = map(result, (first := run(faults), run([])))
    torch.testing.assert_close(hit, calm, rtol=0, atol=0)
    assert files == usual_files and "last.ckpt/meta.pt" in files
    assert first.actions() == ["repair"] * 4 == ["repair"] * len(first.events("went_back"))


@pytest.mark.soak
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_one_process_outlives_its_kills(launch, framework):
    faults = [["forward", 0, 0], ["update", 4, 0], ["evaluation", 6, 0], ["checkpoint", 9, 0]]
    hit, calm = (fit(launch, framework, ranks=1, dropout=0.2, faults=it) for it in (faults, []))
    Fitted(hit.finish()).assert_equals(Fitted(calm.finish()))
    assert hit.actions() == ["repair"] * len(hit.events("went_back")) and len(hit.actions()) >= 2
