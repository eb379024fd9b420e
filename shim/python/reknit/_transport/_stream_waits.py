"""The calls that a stream was told to wait for, and that the host has yet to check."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from reknit._basics import _devices, _progress
from reknit._native import Ticket


class Communicator(Protocol):
    device: torch.device

    def await_end(self, has_ended: Callable[[], bool]) -> None:
        """Raises unless the result can be trusted."""

    def poll(self, has_ended: Callable[[], bool]) -> None:
        """The same, with no wait for the leader's word."""


class _Wait(NamedTuple):
    # It holds no tensor: the host may be many layers ahead of the device.
    end: torch.Event
    ticket: Ticket | None
    communicator: Communicator


class StreamWaits:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: deque[_Wait] = deque()
        self._unchecked: dict[Communicator, None] = {}
        self._seen: _Wait | None = None
        self._is_shown, self.count = False, 0

    def add(self, ticket: Ticket | None, communicator: Communicator) -> None:
        wait = _Wait(_devices.mark(communicator.device), ticket, communicator)
        with self._lock:
            self._waits.append(wait)
            self._unchecked[communicator] = None
            self.count += 1

    def _oldest(self) -> _Wait | None:
        """Of those that the stream has yet to pass."""
        with self._lock:
            while self._waits and self._waits[0].end.query():
                self._waits.popleft()
            return self._waits[0] if self._waits else None

    def are_passed(self, communicator: Communicator) -> bool:
        with self._lock:
            return all(it.end.query() for it in self._waits if it.communicator is communicator)

    def show(self) -> None:
        """Called now and again. A script that reads a value while its stream waits seems to work,
        and would be blamed for a hang in place of the rank that it waits for."""
        oldest = self._oldest()
        stuck, self._seen = oldest if oldest is self._seen else None, oldest
        if stuck or self._is_shown:
            _progress.current().show_stream(stuck.ticket if stuck else None)
        self._is_shown = stuck is not None

    def check(self) -> None:
        """The host's one wait. Raises if any of the calls may have left garbage."""
        while oldest := self._oldest():
            with _progress.Waiting(oldest.ticket):
                oldest.communicator.await_end(oldest.end.query)
        for communicator in list(self._unchecked):
            # A failing device tells of that here, and not through its library.
            _devices.finish_stream(communicator.device)
            communicator.await_end(lambda: True)
        self.forget()

    def abandon(self) -> bool:
        """Waits until the stream has passed them all. False if that needs an abort."""
        while oldest := self._oldest():
            try:
                with _progress.Waiting(oldest.ticket):
                    oldest.communicator.poll(oldest.end.query)
            except (ConnectionError, TimeoutError):
                return False
        return True

    def forget(self) -> None:
        with self._lock:
            self._waits.clear()
            self._unchecked.clear()
