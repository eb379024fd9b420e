"""A worker's end: what it saves, and what it tells its runner."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from types import TracebackType
from typing import Literal

from reknit._basics import _frames
from reknit._basics._errors import JoinRefused, Stranded
from reknit._distributed import _mesh, _session
from reknit._loop import _loop

from ._native import Interrupted, Starved, UsageError

_failed = False


def install() -> None:
    usual_hook = sys.excepthook
    sys.excepthook = lambda *error: _report(*error) or usual_hook(*error)
    atexit.register(_at_exit)


def _report(_kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> bool:
    """Hands the errors that are reknit's own to the runner, which prints one for all workers."""
    global _failed
    _failed = True
    session = _session.current()
    if session is None or session.pid != os.getpid():
        return False
    session.link.announce_failure()
    # A worker that an interruption ends is one of many, which count on one another's parts.
    is_stranded = isinstance(error, (Interrupted, Starved))
    has_saved = not isinstance(error, Stranded) and _loop.save_at_exit(
        only_if_needed=not is_stranded
    )
    kind: Literal["bad_input", "join_refused", "stranded"]
    if isinstance(error, UsageError):
        kind, text = "bad_input", f"{_frames.place(trace)}{error}"
    elif isinstance(error, KeyError) and (advice := _mesh.explain(error)):
        kind, text = "bad_input", f"{_frames.place(trace)}{advice}"
    elif isinstance(error, JoinRefused):
        kind, text = "join_refused", str(error)
    elif isinstance(error, Stranded):
        kind, text = "stranded", str(error)
    elif isinstance(error, Interrupted):
        kind, text = (
            "stranded",
            f"{_frames.place(trace)}a collective outside `with step` and job.run() was interrupted",
        )
    elif isinstance(error, Starved) and has_saved:
        kind, text = "stranded", str(error)
    else:
        return False
    with contextlib.suppress(SystemExit):  # The job may be ending already.
        session.link.give_up(kind, text)
    return True


def _at_exit() -> None:
    session = _session.current()
    if session is None or session.pid != os.getpid():
        return
    try:
        if not _failed:
            if getattr(vars(sys).get("reknit_exit"), "code", None):
                session.link.announce_failure()
            with contextlib.suppress(Interrupted, SystemExit):
                _loop.close_at_exit()
                _loop.save_at_exit(only_if_needed=True)
                session.finish_collectives()
    finally:
        # No collective may write to a tensor that the interpreter is about to free.
        session.close()
