"""Finds the script's own frames among those of libraries, and their variables."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType, TracebackType
from typing import Any

import torch

_OURS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)
_PYTHONS = os.path.dirname(os.__file__) + os.sep, "<frozen "
_INSTALLED = "/site-packages/", "/dist-packages/"


def _in_package(path: str) -> str | None:
    """An installed file's path from its package on."""
    return next((path.rpartition(part)[2] for part in _INSTALLED if part in path), None)


def is_the_scripts(path: str) -> bool:
    is_runners = os.path.basename(path).startswith("_reknit_")
    return not (is_runners or path.startswith(_OURS + _PYTHONS) or _in_package(path))


def of_the_script() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_the_scripts(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def attributes(value: object) -> dict[str, Any]:
    """With none of the code run that a proxy has for attributes it lacks."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except Exception:
        return {}


def variables() -> Iterator[tuple[str, Any]]:
    """Those of the script's running functions, and the attributes of these."""
    for frame in of_the_script():
        found = {**frame.f_globals, **frame.f_locals}
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict:
            frame.f_locals.clear()  # Only a copy, which would keep what the script deletes.
        for name, value in sorted(found.items()):
            yield name, value
            if not issubclass(type(value), (type, ModuleType, torch.nn.Module)):
                yield from ((f"{name}.{key}", it) for key, it in attributes(value).items())


def place(trace: TracebackType | None) -> str:
    """The script's line that led to an error, and the library's if one lies between."""
    script: list[str] = []
    library: list[str] = []
    for frame in traceback.extract_tb(trace):
        if is_the_scripts(frame.filename):
            script = [f"{os.path.basename(frame.filename)}:{frame.lineno}"]
            library = []
        elif "/" in (path := _in_package(frame.filename) or "") and not frame.filename.startswith(
            _OURS
        ):
            library = [f"{path}:{frame.lineno}"]
    return f"{', in '.join(script + library)}: " if script or library else ""
