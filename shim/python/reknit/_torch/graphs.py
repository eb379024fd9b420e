"""What ``torch.compile`` takes for a constant, and sets no guard on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch._dynamo.variables import distributed
from torch._guards import CompileContext


def is_asking() -> bool:
    """Whether the caller's answer goes into a graph, as that of ``dist.get_rank()`` does."""
    if CompileContext.try_get() is None:
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
        frame = frame.f_back
    return bool(frame and str(frame.f_globals.get("__name__")).startswith("torch._dynamo."))


def when_a_mesh_is_traced(note: Callable[[Any], None]) -> None:
    """Only in the releases whose guard on a mesh passes whenever it is the same object."""
    variable: Any = getattr(distributed, "DeviceMeshVariable", None)
    if variable is None:
        return
    usual = variable.__init__

    @functools.wraps(usual)
    def init(self: Any, value: Any, **options: Any) -> None:
        usual(self, value, **options)
        note(value)

    variable.__init__ = init
