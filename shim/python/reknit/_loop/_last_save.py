"""A worker's last save, from wherever its script is.

A script that soon comes to a step's edge saves there. Any other is held where it stands, by a
signal, while a second thread takes the state back to the last committed step and saves that.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Protocol

from reknit._basics import _progress, _signals
from reknit._basics._errors import Stranded
from reknit._distributed._session import Session
from reknit._state._image import Image
from reknit._voting._resilient_rounds import ResilientRounds

from . import _step
from ._step import Step

_HOLD = signal.SIGRTMAX - 3
# How long the script gets to come to an edge by itself, and then between two tries to hold it.
_PATIENCE_SECONDS = 1.0
# With less of a core than this, a script that does not heed the signal is blocked in native code.
_IDLE_SHARE = 0.05
# A script that has saved by itself gets this long to tell of its error, before it may be ended.
_TO_EXIT_SECONDS = 5.0
_WORD_OF_THE_LEADER = timedelta(seconds=5)


class Saves(Protocol):
    def finds_saved(self, step: int) -> bool: ...

    def save_alone(self, step: int, go_back: Callable[[], dict[str, Any] | None]) -> None: ...

    def save_snapshot(self, step: int, parts: Iterable[tuple[int, Image]]) -> None: ...


class LastSave:
    def __init__(self, rounds: ResilientRounds, session: Session, checkpoints: Saves) -> None:
        self._rounds, self._link, self._checkpoints = rounds, session.link, checkpoints
        self._session = session
        self._is_held, self._is_over, self._turn = threading.Event(), False, threading.Lock()
        self._script_saves = False
        self._has_handler = threading.current_thread() is threading.main_thread()
        if self._has_handler:
            signal.signal(_HOLD, self._hold)
        self._link.on_parting(threading.Thread(target=self._on_parting, daemon=True).start)

    def save(self) -> bool:
        """For the script's own thread. Gives whether the state could be taken back to a place that
        is worth saving."""
        self._script_saves = True
        try:
            return self._save()
        finally:
            self._script_saves = False

    def _save(self) -> bool:
        with self._turn:
            snapshots = self._rounds.snapshots
            if snapshots and (wanted := snapshots.step_to_save) is not None and not self._is_over:
                self._is_over = True
                with contextlib.suppress(SystemExit):
                    self._checkpoints.save_snapshot(wanted, snapshots.parts_to_save())
            number, step = self._link.step_to_save, _step.given
            if self._is_over or number is None or not self._can_go_back(number):
                return self._is_over
            self._is_over = True
            with _progress.label("checkpoint"), contextlib.suppress(SystemExit):
                self._checkpoints.save_alone(number, lambda: self._go_back(step))
            return True

    def save_if_needed(self) -> bool:
        """For a worker whose script has failed, and which may have the last copy."""
        return self._is_over or (self._link.must_save_at_exit(_WORD_OF_THE_LEADER) and self.save())

    def _can_go_back(self, number: int) -> bool:
        step = _step.given
        if self._rounds.is_torn:
            return False
        if number != self._link.next_step:
            return False  # It has yet to learn that its last vote has passed.
        if step is None:
            return True
        return step._mark is not None if step.committed else self._rounds.can_go_back(number)

    def _go_back(self, step: Step | None) -> dict[str, Any] | None:
        """Gives what a resume needs to finish the step, if that is unfinished."""
        if step is None:
            return None
        self._rounds.go_back_alone()
        if not (step.committed and step._mark):
            return None
        place, kept = step._mark
        try:
            kept.restore(is_at_edge=True)
        except Stranded as error:
            raise Stranded("the code after the step's block has changed large tensors") from error
        return step._for_rerun(place)

    def _can_be_held(self) -> bool:
        """At an edge it is reknit's own code that runs, which will save by itself."""
        number = self._link.step_to_save
        is_the_scripts = _step.given is not None or not self._session.is_in_loop
        return number is not None and is_the_scripts and self._can_go_back(number)

    def _hold(self, *_: object) -> None:
        if self._script_saves:
            return
        if self._is_held.is_set() or (not self._is_over and self._can_be_held()):
            self._is_held.set()
            self._link.await_end()

    def _on_parting(self) -> None:
        if not self._save_for_the_script():
            with self._turn:
                pass
            time.sleep(_TO_EXIT_SECONDS)
        self._link.report_saved()
        with contextlib.suppress(SystemExit):
            self._link.await_end()
        # A handler in Python cannot end a script that is stuck in native code.
        if _signals.are_left_to_runner():
            time.sleep(_PATIENCE_SECONDS)
            os._exit(1)

    def _save_for_the_script(self) -> bool:
        """False if the script's own thread has begun to save."""
        has_signalled, snapshots = False, self._rounds.snapshots
        if self._rounds.is_torn or (snapshots and snapshots.step_to_save is not None):
            self._save()
            return True
        while not self._is_over:
            number = self._link.step_to_save
            if number is None or self._rounds.is_torn or self._checkpoints.finds_saved(number):
                return True
            began = time.process_time()
            if not self._is_held.wait(_PATIENCE_SECONDS) and not self._turn.locked():
                is_idle = time.process_time() - began < _IDLE_SHARE * _PATIENCE_SECONDS
                if has_signalled and is_idle and self._can_be_held():
                    self._is_held.set()
                main, has_signalled = threading.main_thread().ident, True
                if main and self._has_handler:
                    signal.pthread_kill(main, _HOLD)
            if self._is_held.is_set():
                self._save()
                return True
        return False
