"""One call to a collective library. Whoever waits for it completes it."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from reknit._basics import _devices
from reknit._basics._call import Call, Members
from reknit._native import Ticket

from ._issue import Issued, issue
from ._libraries import Library

# How often a wait looks for a halt, and how long a call may take once its sockets are closed.
_LOOK_EVERY, _GRACE = timedelta(milliseconds=500), timedelta(seconds=2)


class Terms(NamedTuple):
    ticket: Ticket | None = None
    # Whether a wait may leave the check to the vote, and hold only the stream.
    is_checked_later: bool = False


class Communicator(Protocol):
    members: Members

    def is_over(self) -> bool: ...

    def poll(self, has_ended: Callable[[], bool]) -> None: ...

    def note_end(self, pending: DelegatedCall) -> None: ...

    def check_later(self, ticket: Ticket | None) -> None: ...

    def stop(self) -> None: ...

    def stop_for(self, error: BaseException) -> None: ...

    def raise_for(self, error: BaseException) -> NoReturn: ...


class DelegatedCall:
    def __init__(self, communicator: Communicator, call: Call, terms: Terms) -> None:
        self._communicator, self._call, self._terms = communicator, call, terms
        self._device = _devices.of(call.inputs + call.outputs)
        self._inputs_are_ready: torch.Event | None = None
        self._issued, self._lock = threading.Event(), threading.Lock()
        self._running: tuple[Library, Issued] | None = None
        self._error: BaseException | None = None

    def put_in_line(self) -> None:
        """It will be issued by another thread, when the script's stream may be waiting for it."""
        self._inputs_are_ready = _devices.mark(self._device) if self._device else None

    def issue(self, library: Library) -> None:
        try:
            with contextlib.ExitStack() as stack:
                if self._device and self._inputs_are_ready:
                    name = self._communicator.members.name
                    stack.enter_context(_devices.side_stream(self._device, name))
                    _devices.follow(self._device, self._inputs_are_ready)
                timeout = self._communicator.members.timeout
                self._running = library, issue(library, self._call, timeout)
        except Exception as error:
            self._error = error.with_traceback(None)
        self._issued.set()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._issued.set()

    def is_done(self) -> bool:
        is_issued, running = self._issued.is_set(), self._running
        return is_issued and (
            running is None or running[1].work.is_completed() or self._communicator.is_over()
        )

    def has_succeeded(self) -> bool:
        return self._issued.is_set() and self._running is None and self._error is None

    def finish(self) -> bool:
        return self._end(is_checked_later=False)

    def wait(self) -> int:
        self._end(self._terms.is_checked_later)
        if self._error:
            self._communicator.raise_for(self._error)
        return self._call.root or 0

    def _end(self, is_checked_later: bool) -> bool:
        self._issued.wait()
        with self._lock:
            if self._running:
                library, issued = self._running
                try:
                    if is_checked_later and library.is_on_stream and library.can_abort:
                        self._hold_stream(issued)
                    else:
                        self._hold_host(library, issued)
                except Exception as error:
                    # Its frames would keep the tensors and the library until a garbage collection.
                    self._error = error.with_traceback(None)
                    if library.is_on_stream:  # Until then its kernel may write to the tensors.
                        self._communicator.stop_for(error)
                else:
                    self._communicator.note_end(self)
                self._running = None
        return self._error is None

    def _hold_stream(self, issued: Issued) -> None:
        if self._communicator.is_over():
            raise ConnectionError("the communicator was aborted")
        issued.work.wait()
        issued.hand_over()
        self._communicator.check_later(self._terms.ticket)

    def _hold_host(self, library: Library, issued: Issued) -> None:
        if library.is_on_stream:
            self._communicator.poll(issued.work.is_completed)
            issued.work.wait()
        elif self._call.is_message:  # A collective has its time-out among its options.
            issued.work.wait(self._communicator.members.timeout)
        else:
            self._await_collective(library, issued.work)
        if issued.hand_over() and self._device:
            _devices.finish_stream(self._device)

    def _await_collective(self, library: Library, work: dist.Work) -> None:
        """Gloo may miss that its sockets were closed. Such a call sleeps until its time-out, and
        gets nothing more to write."""
        is_stopped = False
        while not _ends_within(work, _GRACE if is_stopped else _LOOK_EVERY):
            if is_stopped:
                # It is never freed, since that would wait for the call too.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
                raise ConnectionError("the communicator was aborted")
            if is_stopped := self._communicator.is_over():
                self._communicator.stop()


def _ends_within(work: dist.Work, time: timedelta) -> bool:
    """Not every work of Gloo's knows whether it has completed, so only the error's text tells."""
    try:
        work.wait(time)
    except RuntimeError as error:
        if not str(error).startswith("Operation timed out!"):
            raise
        return False
    return True
