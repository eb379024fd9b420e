"""Where the Trainer's loop stands, which its own loop keeps in local variables."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

FILE = "reknit_position.json"
VERSION = 1


class Position:
    def __init__(self, trainer: Any, shape: list[int | None]) -> None:
        """`shape` is what gives `start` its meaning: the seats, the length and the accumulation."""
        self.stage: Literal["start", "pass", "step", "after step"] = (
            "start" if trainer.args.eval_on_start else "pass"
        )
        self.shape, self.pass_index, self.start, self.ends_pass = shape, 0, 0, False
        # The sum of the steps' losses since the last log, and what else that log will show.
        self.loss = 0.0
        self.grad_norm: Any = None
        self.learning_rate: float | None = None

    def write(self, trainer: Any, checkpoint: Path) -> None:
        numbers = {"grad_norm": self.grad_norm, "learning_rate": self.learning_rate}
        plain = {name: None if it is None else float(it) for name, it in numbers.items()}
        logged = trainer._globalstep_last_logged
        whole = {"version": VERSION, "position": vars(self) | plain, "last_logged": logged}
        (checkpoint / FILE).write_text(json.dumps(whole))

    def resume(self, trainer: Any, checkpoint: str) -> None:
        """Without the file, or with other batches, it goes by the step as the Trainer does."""
        path, (_, length, size) = Path(checkpoint, FILE), self.shape
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        if saved.get("version") == VERSION and saved["position"]["shape"] == self.shape:
            vars(self).update(saved["position"])
            trainer._globalstep_last_logged = saved["last_logged"]
        else:
            assert size
            steps = -(-length // size) if length else trainer.state.max_steps
            self.pass_index, self.start = divmod(trainer.state.global_step, steps)
            self.start *= size
        if trainer.args.ignore_data_skip and not self.ends_pass:
            self.start = 0
        if self.stage == "step" and not self.ends_pass:
            self.stage = "pass"  # Callbacks expect the start of an epoch before its steps.
