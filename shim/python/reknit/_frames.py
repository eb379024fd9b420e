"""Tells the script's own code from that of libraries."""

from __future__ import annotations

import os
import traceback
from types import TracebackType

import torch

_OURS = os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep
_PYTHONS = os.path.dirname(os.__file__) + os.sep, "<frozen "
_INSTALLED = "/site-packages/", "/dist-packages/"


def _in_package(path: str) -> str | None:
    """An installed file's path from its package on."""
    return next((path.rpartition(part)[2] for part in _INSTALLED if part in path), None)


def is_the_scripts(path: str) -> bool:
    is_runners = os.path.basename(path).startswith("_reknit_")
    return not (is_runners or path.startswith(_OURS + _PYTHONS) or _in_package(path))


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
