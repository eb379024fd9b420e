"""Keeps a worker alive to save when a scheduler signals every process of the job."""

from __future__ import annotations

import functools
import os
import signal
import threading
from datetime import timedelta
from types import FrameType

from reknit import _torch
from reknit._native import Link

_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_DEFAULTS = signal.SIG_DFL, signal.default_int_handler
# How long a worker's own signal may come before its runner's.
_PATIENCE = timedelta(seconds=1)
_guard: tuple[Link, int] | None = None


def leave_to_runner(link: Link) -> None:
    """All but those that the script has a handler of its own for."""
    global _guard
    _guard = link, os.getpid()
    for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if (usual := signal.getsignal(number)) in _DEFAULTS:
            signal.signal(number, functools.partial(_on_signal, usual != signal.SIG_DFL))


def are_left_to_runner() -> bool:
    """Whether the script has no handler of its own for any of them."""
    handlers = map(signal.getsignal, _SIGNALS)
    return all(not callable(it) or getattr(it, "func", None) is _on_signal for it in handlers)


def take_back() -> None:
    global _guard
    _guard = None


def _on_signal(raises: bool, number: int, _frame: FrameType | None) -> None:
    link = _guard[0] if _guard and _guard[1] == os.getpid() else None
    if link and link.await_stop(_PATIENCE):
        return
    # One that has saved and is dismissed has no traceback to show.
    if raises and not (link and link.is_parting):
        raise KeyboardInterrupt
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@functools.cache
def spare_loaders() -> None:
    """The death of a loader process would end its worker before that has saved."""
    _torch.tensors.as_a_loader_starts(_heed_only_the_parent)


def _heed_only_the_parent() -> None:
    def watch() -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
