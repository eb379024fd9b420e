"""Seeded random calls of every kind, on each plane, against the same calls on Gloo."""

from collections import Counter

import pytest
import torch

from cluster import Cluster
from harness import SCRIPTS, Launcher

full = pytest.mark.full
SCRIPT, ROUNDS = SCRIPTS / "conformance.py", 16
# Gloo has no such call, or not in every release. Arithmetic alone judges them.
BEYOND_GLOO = {"all_gather_uneven", "reduce_scatter_uneven", "all_to_all"}


def results(folder):
    return [torch.load(folder / f"results-{rank}.pt") for rank in range(4)]


@pytest.fixture(scope="session")
def on_gloo(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("gloo"))
    yield results(launcher(SCRIPT, "gloo", ROUNDS).finish().folder)
    launcher.close()


def assert_as_on_gloo(folder, on_gloo):
    compared, kinds = Counter(), set()
    for ours, theirs in zip(results(folder), on_gloo, strict=True):
        for (kind, seed), result in ours.items():
            kinds.add(kind)
            if theirs.get((kind, seed)) is not None:
                torch.testing.assert_close(
                    result, theirs[kind, seed], msg=f"{kind} {seed}: {{}}".format
                )
                compared[kind] += 1
    assert (
        len(kinds) > 20 and [kind for kind in kinds - BEYOND_GLOO if compared[kind] < ROUNDS] == []
    )


@pytest.mark.parametrize("plane", ["native", pytest.param("gloo", marks=full)])
def test_every_call_gives_what_gloo_gives(launch, on_gloo, plane):
    run = launch(SCRIPT, "reknit", ROUNDS, env={"REKNIT_PLANE": plane})
    assert_as_on_gloo(run.finish().folder, on_gloo)


@full
def test_every_call_gives_what_gloo_gives_across_nodes(launch, on_gloo):
    job = Cluster(launch, 2, seats=2)
    job.program = [SCRIPT, "reknit", ROUNDS]
    for run in [job.start("a"), job.start("b")]:
        run.finish()
    assert_as_on_gloo(job.folder, on_gloo)
