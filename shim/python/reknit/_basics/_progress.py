"""Tells the runner where this worker is and whom it waits for, through shared memory."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from datetime import timedelta

import torch

from reknit import _torch
from reknit._native import SOCKET_VARIABLE, WORKER_VARIABLE, ProgressPage, Ticket

_page: ProgressPage | None = None


def current() -> ProgressPage:
    global _page
    if _page is None:
        socket, worker = os.environ.get(SOCKET_VARIABLE), os.environ.get(WORKER_VARIABLE)
        _page = ProgressPage((socket, int(worker)) if socket and worker else None)
    return _page


def _forget() -> None:
    """A loader process must not speak for its worker."""
    global _page
    _page = None


os.register_at_fork(after_in_child=_forget)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def heartbeat() -> None:
    """Tells the hang detector that this worker makes progress.

    Without a `Job`, call it once in each step. With one, call it inside work that may be long.
    Outside ``reknit run`` it has no effect.
    """
    _end_loop_at_exit()
    current().beat()


@functools.cache
def _end_loop_at_exit() -> None:
    """Python's shutdown is no step. But a worker that hangs there after an error is soon missed."""
    atexit.register(lambda: None if hasattr(sys, "last_value") else current().end_loop())


@contextlib.contextmanager
def label(name: str, is_section: bool = False, timeout: timedelta | None = None) -> Iterator[None]:
    """A phase with a time-out of its own."""
    current().enter(str(name).encode(errors="replace").decode(), is_section, timeout)
    try:
        yield
    finally:
        current().leave()


class Waiting:
    """The time in which this worker waits for a call, or with no ticket for the job itself."""

    __slots__ = ("_counts", "_ticket")

    def __init__(self, ticket: Ticket | None = None) -> None:
        self._ticket = ticket

    def __enter__(self) -> None:
        self._counts = current().begin_wait(self._ticket, _torch.tensors.in_backward())

    def __exit__(self, *_: object) -> None:
        if self._counts:
            current().end_wait()
