"""The folder of a job's checkpoints. A checkpoint is whole from the instant that it has its name.

Each start of a job has a token. A marker holds the newest token and epoch, so that a worker which
the job has left behind publishes nothing.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from pathlib import Path

INDEX = "reknit.json"
_MARKER = ".current"
_UNFINISHED = ".unfinished-"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


class Folder:
    def __init__(self, path: Path, keep: int | None) -> None:
        self.path, self._keep = path, keep

    def of_step(self, step: int) -> Path:
        return self.path / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]{8,20})", name) for name in os.listdir(self.path))
        return sorted(int(name[1]) for name in names if name)

    def _is_verified(self, step: int) -> bool:
        """False if its replicas were not found equal before it was saved."""
        try:
            return bool(json.loads((self.of_step(step) / INDEX).read_text()).get("verified", True))
        except (OSError, ValueError):
            return False

    def unfinished(self, token: str, label: str) -> Path:
        return self.path / f"{_UNFINISHED}{token}-{label}"

    def mark(self, token: str, epoch: int) -> None:
        """Takes the folder over for this epoch, and removes what earlier ones have left."""
        self.path.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(self.path):
            # The job may have moved on while this waited for its turn.
            ours = re.match(rf"{re.escape(_UNFINISHED + token)}-(last|[0-9]+)-", name)
            is_over = not ours or (ours[1] != "last" and int(ours[1]) < epoch)
            if name.startswith(_UNFINISHED) and is_over:
                remove(self.path / name)
        if self.is_marked(token) and not self.is_marked(token, epoch):
            return
        draft = self.unfinished(token, f"{epoch}-marker")
        draft.mkdir(exist_ok=True)
        (draft / _MARKER).write_text(f"{token} {epoch}\n")
        sync(draft / _MARKER)
        (draft / _MARKER).replace(self.path / _MARKER)
        remove(draft)

    def is_marked(self, token: str | None = None, epoch: int | None = None) -> bool:
        """Whether the marker is there, has this token, and has no later epoch."""
        try:
            theirs, their_epoch = (self.path / _MARKER).read_text().split()
            return token in (None, theirs) and (epoch is None or int(their_epoch) <= epoch)
        except (OSError, ValueError):
            return False

    def publish(self, unfinished: Path, step: int, token: str, epoch: int) -> bool:
        """False if the step has a checkpoint already."""
        if not self.is_marked(token, epoch):
            raise OSError(f"a later epoch or another job has taken {self.path} over")
        if self.of_step(step).exists():
            remove(unfinished)
            return False
        sync(unfinished)
        unfinished.rename(self.of_step(step))
        sync(self.path)
        steps = self.steps()
        verified = next(filter(self._is_verified, reversed(steps)), None)
        for old in set(steps[: -self._keep] if self._keep else ()) - {verified}:
            # It loses its name first, so that no part of it can pass for a whole.
            remove(self.of_step(old).rename(self.unfinished("old", uuid.uuid4().hex)))
        return True
