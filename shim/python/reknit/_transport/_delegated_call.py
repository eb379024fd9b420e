"""One call to a collective library. Whoever waits for it completes it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

import torch

from reknit._basics import _devices
from reknit._basics._call import Call, Members
from reknit._native import Ticket

from ._issue import Issued, issue
from ._libraries import Library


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
        """Waits without the lock: a last save may hold the script here, and then end the call."""
        self._issued.wait()
        if running := self._running:
            library, issued = running
            holds_stream = is_checked_later and library.is_on_stream and library.can_abort
            try:
                if not library.is_on_stream:
                    issued.work.await_end(self._stop_if_over)
                elif not holds_stream:
                    self._communicator.poll(issued.work.is_completed)
                self._succeed(holds_stream)
            except Exception as error:
                if library.is_on_stream:  # Until then its kernel may write to the tensors.
                    self._communicator.stop_for(error)
                with self._lock:
                    # Its frames would keep the tensors and the library until a garbage collection.
                    error.with_traceback(None)
                    if self._running:
                        self._error, self._running = error, None
        return self._error is None

    def _stop_if_over(self) -> None:
        if self._communicator.is_over():
            self._communicator.stop()

    def _succeed(self, holds_stream: bool) -> None:
        with self._lock:
            if not self._running:
                return
            library, issued = self._running
            if holds_stream and self._communicator.is_over():
                raise ConnectionError("the communicator was aborted")
            if library.is_on_stream:
                issued.work.wait()
            has_copied = issued.hand_over()
            if holds_stream:
                self._communicator.check_later(self._terms.ticket)
            elif has_copied and self._device:
                _devices.finish_stream(self._device)
            self._communicator.note_end(self)
            self._running = None
