"""Keeps a worker alive to save when a scheduler sends SIGTERM to every process of the job."""

from __future__ import annotations

import functools
import os
import signal
import threading
from datetime import timedelta
from types import FrameType

from . import _torch
from ._native import Link

# How long a worker's own SIGTERM may come before its runner's.
_PATIENCE = timedelta(seconds=1)
_guard: tuple[Link, int] | None = None


def leave_to_runner(link: Link) -> None:
    """Unless the script has a handler of its own."""
    global _guard
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _guard = link, os.getpid()
        signal.signal(signal.SIGTERM, _on_sigterm)


def take_back() -> None:
    global _guard
    _guard = None


def _on_sigterm(number: int, _frame: FrameType | None) -> None:
    if not (_guard and _guard[1] == os.getpid() and _guard[0].await_stop(_PATIENCE)):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@functools.cache
def spare_loaders() -> None:
    """The death of a loader process would end its worker before that has saved."""
    _torch.tensors.as_a_loader_starts(_heed_only_the_parent)


def _heed_only_the_parent() -> None:
    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=watch, daemon=True).start()
