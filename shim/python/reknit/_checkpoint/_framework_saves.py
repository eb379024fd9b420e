"""Checkpoints in a framework's own format: the last save, and what a restart resumes from.

A note in their folder names the newest of this run, and a file with what its format lacks.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from reknit._distributed import _session
from reknit._state import _codec
from reknit._voting._rounds import Rounds

from . import _resume
from ._locks import PUBLISHING, Locks

if TYPE_CHECKING:
    from reknit._native import Round, Sums

_REQUEST = "\0checkpoint request"
# The Hugging Face Hub is sent nothing whose name begins like this.
_PREFIX = "_reknit."
NOTE = f"{_PREFIX}json"
_REPORT_SECONDS = 0.2


class Note(NamedTuple):
    run: str | None
    step: int
    checkpoint: str
    # It was saved at an edge, or where nothing of its round was left to do.
    is_exact: bool
    # The file with the rest of the state.
    state: str


def _read(folder: Path) -> Note | None:
    try:
        note = Note(**json.loads((folder / NOTE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    is_there = "://" in note.checkpoint or os.path.exists(note.checkpoint)
    return note if is_there and note.run == _resume.name_of_run() else None


def _first_folder() -> Path | None:
    session = _session.current()
    first = session.link.first_folder() if session else None
    return Path(first) if first else None


def checkpoint_of_this_run() -> str | None:
    """After a restart. The script may name another folder by now, as with a timestamp."""
    note = _read(folder) if (folder := _first_folder()) else None
    return note and note.checkpoint


def state_of_this_run() -> Any:
    """What goes with that checkpoint."""
    note = _read(folder) if (folder := _first_folder()) else None
    if not (folder and note):
        return None
    description, packed = torch.load(folder / note.state, weights_only=True)
    return _codec.decode(json.loads(description), [_codec.unpack(*it) for it in packed])


class FrameworkSaves:
    def __init__(
        self,
        rounds: Rounds,
        folder: Path,
        save: Callable[[], str | os.PathLike[str]],
        state: Callable[[], Any],
    ) -> None:
        session = _session.current()
        assert session
        self._rounds, self._link, self._save, self._state = rounds, session.link, save, state
        self._folder = _first_folder() or folder.absolute()
        # An operator's request has come to this worker, and a vote has carried one to all.
        self._has_request = self.is_asked = False
        rounds.payloads.append(self)
        rounds.on_epoch.append(self._on_epoch)

    def _on_epoch(self) -> None:
        self.is_asked = False  # A joiner has not heard of it, and the operator asks again.

    def news(self, round: Round) -> Sums:
        self._has_request |= self._link.take_request()
        return {_REQUEST: (0.0, 1)} if self._has_request else {}

    def on_tally(self, round: Round, sums: Sums) -> None:
        if sums.pop(_REQUEST, None):
            self._has_request, self.is_asked = False, True

    def save_on_request(self, step: int, save: Callable[[], str | os.PathLike[str]]) -> None:
        self._rounds.remark("saving", step, "")
        with self._reporting_failure(step):
            self._publish(step, save)

    def _publish(self, step: int, save: Callable[[], str | os.PathLike[str]]) -> None:
        path = os.fspath(save())
        self.note(path, step, is_exact=True)
        self._rounds.remark("saved", step, path)

    @contextlib.contextmanager
    def _reporting_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._rounds.remark("failed", step, str(error))

    def report(self, step: int, has_checkpoint: bool) -> None:
        self._link.report_progress(str(self._folder), step, has_checkpoint)

    def note(self, checkpoint: str, step: int, is_exact: bool) -> None:
        """For the worker that has written it."""
        path = checkpoint if "://" in checkpoint else os.path.abspath(checkpoint)
        encoder, state = _codec.Encoder(), f"{_PREFIX}{uuid.uuid4().hex[:12]}.pt"
        description = json.dumps(encoder.encode(self._state(), "the state"))
        text = json.dumps(Note(_resume.name_of_run(), step, path, is_exact, state)._asdict())
        self._folder.mkdir(parents=True, exist_ok=True)
        torch.save([description, list(map(_codec.pack, encoder.tensors))], self._folder / state)
        unfinished = self._folder / f"{NOTE}.{self._rounds.seat}"
        unfinished.write_text(text)
        unfinished.replace(self._folder / NOTE)
        self.report(step, True)
        self.remove_note(but=(NOTE, state))

    def remove_note(self, but: tuple[str, ...] = ()) -> None:
        for path in self._folder.glob(f"{_PREFIX}*"):
            if path.name not in but:
                path.unlink(missing_ok=True)

    def save_snapshot(self, step: int, parts: object) -> None:
        """Only live objects can be saved in the framework's format."""

    def finds_saved(self, step: int) -> bool:
        note = _read(self._folder)
        if is_saved := bool(note and note.step == step and note.is_exact):
            self.report(step, True)
        return is_saved

    def save_alone(self, step: int, go_back: Callable[[], object]) -> None:
        """The survivors take turns, so one that dies is stood in for."""
        is_over = threading.Event()

        def keep_reporting() -> None:
            with contextlib.suppress(SystemExit):
                while not is_over.wait(_REPORT_SECONDS):
                    self._link.report_saving()

        threading.Thread(target=keep_reporting, daemon=True).start()
        with self._reporting_failure(step):
            self._folder.mkdir(parents=True, exist_ok=True)
            with Locks(self._folder, lambda: False).turn(PUBLISHING, lambda: None):
                if not self.finds_saved(step):
                    go_back()
                    self._publish(step, self._save)
        is_over.set()
