"""The folder of a job's checkpoints. A checkpoint is whole from the instant that it has its name.

Each start of a job has a token, which begins with the name of its run. A marker holds the newest
token and epoch, so that a worker which the job has left behind publishes nothing.
"""

from __future__ import annotations

import enum
import itertools
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

INDEX = "reknit.json"
_MARKER = ".current"
_UNFINISHED = ".unfinished-"
_REPLACED = ".replaced-"


class Place(enum.IntEnum):
    """Where the state may be saved after a step's commit point. Checkpoints hold these numbers."""

    FIRST_PHASE_IN_BLOCK = 0
    END_OF_BLOCK = 1
    SAVE = 2
    EDGE = 3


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

    def index(self, step: int) -> dict[str, Any] | None:
        """None if the checkpoint is too damaged to say."""
        try:
            return dict(json.loads((self.of_step(step) / INDEX).read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def rerun_of(self, step: int) -> dict[str, Any] | None:
        """What a resume needs to finish the checkpoint's last step, if that is unfinished."""
        return (self.index(step) or {}).get("rerun")

    def make_final(self, step: int) -> None:
        if index := self.index(step):
            draft = self.of_step(step) / "draft-index"
            draft.write_text(json.dumps(index | {"rerun": None}))
            sync(draft)
            draft.replace(self.of_step(step) / INDEX)

    def set_aside(self, step: int, reason: str) -> Path:
        """Gives a checkpoint a name under which it is neither resumed from nor pruned."""
        names = (f"{reason}-step-{step:08}{f'-{n}' if n else ''}" for n in itertools.count())
        free = next(path for name in names if not (path := self.path / name).exists())
        return self.of_step(step).rename(free)

    def unfinished(self, token: str, label: str) -> Path:
        return self.path / f"{_UNFINISHED}{token}-{label}"

    def mark(self, token: str, epoch: int) -> None:
        """Takes the folder over for this epoch, and removes what earlier ones have left."""
        for name in os.listdir(self.path):
            # The job may have moved on while this waited for its turn.
            ours = re.match(rf"{re.escape(_UNFINISHED + token)}-(last|[0-9]+)-", name)
            is_over = not ours or (ours[1] != "last" and int(ours[1]) < epoch)
            if name.startswith(_UNFINISHED) and is_over:
                remove(self.path / name)
        if self.is_marked(token) and not self.is_marked(token, epoch):
            return
        for aside in self.path.glob(f"{_REPLACED}*"):
            place = self.path / aside.name.removeprefix(_REPLACED)
            remove(aside) if place.exists() else aside.rename(place)
        draft = self.unfinished(token, f"{epoch}-marker")
        draft.mkdir(exist_ok=True)
        (draft / _MARKER).write_text(f"{token} {epoch}\n")
        sync(draft / _MARKER)
        (draft / _MARKER).replace(self.path / _MARKER)
        remove(draft)

    def remove_last_saves(self, token: str, but: int) -> None:
        """Those that workers began as they failed, in a history that the job has since left."""
        for path in self.path.glob(f"{_UNFINISHED}{token}-last-*"):
            if int(path.name.split("-")[-2]) < but:
                remove(path)

    def _marker(self) -> tuple[str, int] | None:
        try:
            token, epoch = (self.path / _MARKER).read_text().split()
            return token, int(epoch)
        except (OSError, ValueError):
            return None

    def is_marked(self, token: str, epoch: int | None = None) -> bool:
        """Whether the marker has this token, and no later epoch."""
        marker = self._marker()
        return marker is not None and marker[0] == token and (epoch is None or marker[1] <= epoch)

    def is_of(self, run: str) -> bool:
        """Whether it was this run that took the folder last, at any of its starts."""
        marker = self._marker()
        return marker is not None and marker[0].startswith(f"{run}.")

    def publish(self, unfinished: Path, step: int, token: str, epoch: int) -> bool:
        """False if the step has a final checkpoint already."""
        if not self.is_marked(token, epoch):
            raise OSError(f"a later epoch or another job has taken {self.path} over")
        place = self.of_step(step)
        if place.exists() and not self.rerun_of(step):
            remove(unfinished)
            return False
        sync(unfinished)
        # If a crash comes between the two renames, the next `mark` puts the old one back.
        aside = self.path / f"{_REPLACED}{place.name}"
        if place.exists():
            place.rename(aside)
        unfinished.rename(place)
        sync(self.path)
        remove(aside)
        for old in self._surplus():
            # It loses its name first, so that no part of it can pass for a whole.
            remove(self.of_step(old).rename(self.unfinished("old", uuid.uuid4().hex)))
        return True

    def _surplus(self) -> set[int]:
        """None gives way to a worse one, and none that is seen to be damaged is among them."""
        if not self._keep:
            return set()
        known = {step: index for step in self.steps() if (index := self.index(step))}
        finite = [step for step, index in known.items() if index.get("finite", True)]
        verified = [step for step in finite if known[step].get("verified", True)]
        return set(known) - {*finite[-self._keep :], *verified[-1:], *list(known)[-1:]}
