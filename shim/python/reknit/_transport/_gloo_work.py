"""Waits for Gloo's calls that end at an abort.

As a socket closes, Gloo wakes the calls that have yet to use it, but not one whose bytes are under
way. That one sleeps until its time-out, and is left behind.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from reknit._basics._call import Call

from ._libraries import Gloo

_LOOK = timedelta(milliseconds=20)
# With its sockets closed, a sum in place may still add up what it has received.
_LAST_SUM_SECONDS = 2.0
# A thread that Gloo has woken should be gone before the interpreter shuts down.
_TO_WAKE_SECONDS = 0.25

# A library's destructor waits for its collectives, so not even the interpreter's end frees these.
_left_behind: set[_Collective] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_left_behind))


def gloo_work(library: Gloo, work: dist.Work, call: Call, timeout: timedelta) -> _Work:
    if call.is_message:
        return _Message(library, work, timeout)
    is_a_sum = call.kind in ("all_reduce", "reduce")
    return _Collective(library, work, _LAST_SUM_SECONDS if is_a_sum else 0)


class _Work:
    def __init__(self, library: Gloo, work: dist.Work, grace: float) -> None:
        self._library, self._work, self._grace = library, work, grace

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def await_end(self, look: Callable[[], None]) -> None:
        """Calls `look` meanwhile, which may abort the library. Raises if the call has failed."""
        while not self._ends_soon():
            if time.monotonic() > self._library.closed_at + self._grace:
                self._leave()
                raise ConnectionError("the communicator was aborted")
            look()

    def _ends_soon(self) -> bool:
        raise NotImplementedError

    def _leave(self) -> None:
        pass


class _Collective(_Work):
    def _ends_soon(self) -> bool:
        """Not every work of Gloo's knows whether it has completed, so only the text tells."""
        try:
            self._work.wait(_LOOK)
        except RuntimeError as error:
            if not str(error).startswith("Operation timed out!"):
                raise
            return False
        return True

    def _leave(self) -> None:
        _left_behind.difference_update([it for it in list(_left_behind) if it.is_completed()])
        _left_behind.add(self)


class _Message(_Work):
    """Gloo answers only one wait for it, and closes its sockets if that times out. So a thread
    makes that wait."""

    def __init__(self, library: Gloo, work: dist.Work, timeout: timedelta) -> None:
        super().__init__(library, work, _TO_WAKE_SECONDS)
        self._timeout, self._first_wait = timeout, threading.Lock()
        self._has_ended = threading.Event()
        self._error: Exception | None = None

    def _ends_soon(self) -> bool:
        if self._first_wait.acquire(blocking=False):
            self._begin_wait()
        has_ended = self._has_ended.wait(_LOOK.total_seconds())
        if self._error:
            raise self._error
        return has_ended

    def _begin_wait(self) -> None:
        if self._library.closed_at <= time.monotonic():
            raise ConnectionError("the communicator was aborted")
        try:
            threading.Thread(target=self._wait, name="reknit-message", daemon=True).start()
        except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
            self._wait()

    def _wait(self) -> None:
        try:
            self._work.wait(self._timeout)
        except Exception as error:
            self._error = error.with_traceback(None)
        self._has_ended.set()
