"""A wait for a call of Gloo's that ends at an abort.

As a socket closes, Gloo wakes the calls that have yet to use it, but not one whose bytes are under
way. That one sleeps until its time-out. So a thread waits for each call, and can be left behind.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from reknit._basics._call import Call

from ._libraries import Gloo

_LOOK_SECONDS = 0.02
# With its sockets closed, a sum in place may still add up what it has received.
_LAST_SUM_SECONDS = 2.0


class GlooWork:
    def __init__(self, library: Gloo, work: dist.Work, call: Call, timeout: timedelta) -> None:
        # While a thread waits it keeps the library too, whose destructor would wait for the call.
        self._library, self._work = library, work
        # A collective has its time-out among its options.
        self._limit = [timeout] if call.is_message else []
        self._grace = _LAST_SUM_SECONDS if call.kind in ("all_reduce", "reduce") else 0.0
        # Gloo answers only one wait for a message.
        self._first_wait, self._has_ended = threading.Lock(), threading.Event()
        self._error: Exception | None = None

    def is_completed(self) -> bool:
        return self._has_ended.is_set() or self._work.is_completed()

    def await_end(self, look: Callable[[], None]) -> None:
        """Calls `look` meanwhile, which may abort the library. Raises if the call has failed."""
        thread = self._begin_wait() if self._first_wait.acquire(blocking=False) else None
        while not self._has_ended.wait(_LOOK_SECONDS):
            if time.monotonic() > self._library.closed_at + self._grace:
                raise ConnectionError("the communicator was aborted")
            look()
        if thread:
            thread.join()
        if self._error:
            raise self._error

    def _begin_wait(self) -> threading.Thread | None:
        if not self._work.is_completed():
            thread = threading.Thread(target=self._wait, name="reknit-gloo", daemon=True)
            try:
                thread.start()
                return thread
            except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
                pass
        self._wait()
        return None

    def _wait(self) -> None:
        try:
            self._work.wait(*self._limit)
        except Exception as error:
            self._error = error.with_traceback(None)
        self._has_ended.set()
