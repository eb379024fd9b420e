"""Measures what `with step` adds to the processor time of a step with many small tensors.

The three loops run at the same time, so that the machine's drift hits them alike.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figures
from jobs import HERE, REKNIT, lines, running, until

TABLE = "processor time of a step, 2 ranks (ms)"
MODELS = {"4,000 small parameters": "parameters", "800 BatchNorms": "norms"}
LOOPS = {"plain DDP": "plain", "`with step`": "update", '`commit="end"`': "end"}
WARM_UP, STEPS = 4, 8


def _steps(folder: str, since: float) -> list[float]:
    """The processor time of each step that either rank has begun since then."""
    rows = [line.split() for line in lines(Path(folder, "cpu.log"))]
    marks = (
        [float(cpu) for rank, at, cpu in rows if rank == it and float(at) > since] for it in "01"
    )
    return [after - before for mine in marks for before, after in itertools.pairwise(mine)]


def trial(figures: Figures, model: str, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in LOOPS}
        for name, folder in folders.items():
            words = [
                "--nproc-per-node=2",
                str(HERE / "many_tensors.py"),
                MODELS[model],
                LOOPS[name],
            ]
            stack.enter_context(running([*REKNIT, *words], folder))

        def wait(steps: int, since: float) -> None:
            for it in folders.values():
                until(it, lambda it=it: len(_steps(it, since)) >= 2 * steps)  # type: ignore[misc]

        wait(WARM_UP, 0)
        for _ in range(rounds):
            wait(STEPS, began := time.monotonic())
            times = {
                name: statistics.mean(_steps(it, began)) * 1000 for name, it in folders.items()
            }
            figures.note(TABLE, model, times)


def measure(figures: Figures, rounds: int) -> None:
    for model in MODELS:
        trial(figures, model, rounds)
