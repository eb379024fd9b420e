"""Measures the processor time of the checks that keep a job from going wrong unnoticed.

Each worker times the checks' own functions on its thread, and its whole process for the steps.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

from figures import Figures
from jobs import REKNIT

TABLE = "checks, processor time"
# The script's argument, the steps that are left out, and those that count: whole rotations.
MODELS = {"small GPT": ("small", 20, 480), "distilgpt2": ("distilgpt2", 3, 48)}
RANKS = {"small GPT": 4, "distilgpt2": 2}
spent: dict[str, int] = {}


def _timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **options: Any) -> Any:
        began = time.thread_time_ns()
        try:
            return function(*args, **options)
        finally:
            spent[part] = spent.get(part, 0) + time.thread_time_ns() - began

    # The checks look at their callers, and must take this frame for one of their own.
    scope = {**globals(), "__name__": "reknit._state._constraints"}
    return types.FunctionType(timed.__code__, scope, closure=timed.__closure__)


def _time_the_checks() -> None:
    from reknit._checks import _audit, _losses, _private_modules
    from reknit._loop import _step
    from reknit._state import _constraints, _gradients, _module_settings, _state

    parts: dict[str, list[tuple[type, str]]] = {
        "fingerprints": [(_audit.Audit, "begin_step news on_tally at_edge")],
        "the rest": [
            (_constraints.Constraints, "on_call hold_back_if_too_few"),
            (_gradients.SpentGradients, "begin_step look droppable"),
            (_losses.Losses, "begin_step note news on_commit before_update"),
            (_module_settings.ModuleSettings, "read"),
            (_private_modules.PrivateModules, "news on_tally check"),
            (_state.State, "notice_changed_modules made_in_the_loop"),
            (_step.Step, "_check_elastic"),
        ],
    }
    for part, owners in parts.items():
        for owner, names in owners:
            for name in names.split():
                setattr(owner, name, _timed(part, getattr(owner, name)))


def train(warm_up: int, steady: int) -> None:
    import reknit
    from subject import batch, set_up

    _time_the_checks()
    model, optimizer = set_up("reknit")
    job = reknit.Job({"model": model, "optimizer": optimizer})
    for step in job.steps(warm_up + steady + 1):
        if step.index == warm_up:
            spent.clear()
            began = time.process_time_ns()
        elif step.index == warm_up + steady and job.is_main:
            spent["step"] = time.process_time_ns() - began
            print(json.dumps({part: ns / steady / 1e6 for part, ns in spent.items()}))
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                (model(batch(step.index, shard.index)) * shard.weight).backward()
            optimizer.step()


def measure(figures: Figures, rounds: int) -> None:
    for model, (argument, warm_up, steady) in MODELS.items():
        command = [*REKNIT, f"--nproc-per-node={RANKS[model]}", __file__, argument]
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                said = subprocess.check_output([*command, str(warm_up), str(steady)], cwd=folder)
            times = json.loads(said.splitlines()[-1])
            share = (times["fingerprints"] + times["the rest"]) / times["step"]
            in_ms = {f"{part} (ms)": value for part, value in times.items()}
            figures.note(TABLE, model, in_ms | {"checks (% of a step)": share * 100})


if __name__ == "__main__":
    train(*map(int, sys.argv[2:]))
