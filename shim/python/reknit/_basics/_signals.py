"""Keeps a worker alive to save when a scheduler signals every process of the job."""

from __future__ import annotations

import functools
import os
import signal
import threading
from datetime import timedelta
from types import FrameType
from typing import Any

from reknit import _torch
from reknit._native import Link

_USUAL = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_DEFAULTS = signal.SIG_DFL, signal.default_int_handler
# How long a worker's own signal may come before its runner's.
_PATIENCE = timedelta(seconds=1)
_guard: tuple[Link, int] | None = None


def _handled() -> set[signal.Signals]:
    names = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").split(",")
    return {*_USUAL, *(it for it in signal.Signals if it.name in names)}


def leave_to_runner(link: Link) -> None:
    """A handler of the script's own gets its signal once the worker has saved."""
    global _guard
    _guard = link, os.getpid()
    for number in _handled() if threading.current_thread() is threading.main_thread() else ():
        if (usual := signal.getsignal(number)) in _DEFAULTS or callable(usual):
            signal.signal(number, functools.partial(_on_signal, usual))


def are_left_to_runner() -> bool:
    """Whether the script has no handler of its own for any of them."""

    def is_the_scripts(handler: Any) -> bool:
        is_ours = getattr(handler, "func", None) is _on_signal
        return handler.args[0] not in _DEFAULTS if is_ours else callable(handler)

    return not any(is_the_scripts(signal.getsignal(number)) for number in _handled())


def take_back() -> None:
    global _guard
    _guard = None


def _on_signal(usual: Any, number: int, frame: FrameType | None) -> None:
    link = _guard[0] if _guard and _guard[1] == os.getpid() else None
    if link and link.await_stop(_PATIENCE):
        return
    # One that has saved and is dismissed has no traceback to show.
    if usual == signal.SIG_DFL or (usual in _DEFAULTS and link and link.is_parting):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    else:
        usual(number, frame)


@functools.cache
def spare_loaders() -> None:
    """The death of a loader process would end its worker before that has saved."""
    _torch.tensors.as_a_loader_starts(_heed_only_the_parent)


def _heed_only_the_parent() -> None:
    def watch() -> None:
        while signal.sigwaitinfo(_handled()).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _handled())
    threading.Thread(target=watch, daemon=True).start()
