"""Tells how a script has left its loop, which a generator that is closed cannot see."""

from __future__ import annotations

import dis
import inspect
import signal
import sys
import traceback
from types import FrameType

# Instructions that may drop an iterator, and cannot raise.
_DROPS = (
    *("POP_TOP", "POP_ITER", "RETURN_VALUE", "RETURN_CONST", "JUMP_FORWARD"),
    *("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"),
)


def is_at_break(frame: FrameType | None) -> bool:
    """Whether the loop in `frame` drops its iterator by ``break`` or ``return``.

    An exception that unwinds the loop drops it too, but the frame then stands at the instruction
    that raised. If this errs towards False, the loop is closed at exit instead.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:  # A wrapper, such as tqdm.
        frame = frame.f_back
    return bool(frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_DROPS))


def exits_of_its_own_accord() -> bool:
    """For an exit handler: whether the script has succeeded, and no signal has made it exit."""
    exit: SystemExit | None = vars(sys).get("reknit_exit")
    if exit is None:
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = [getattr(getattr(it, "func", it), "__code__", None) for it in handlers]
    frames = traceback.walk_tb(exit.__traceback__)
    return not exit.code and not any(frame.f_code in codes for frame, _ in frames)
