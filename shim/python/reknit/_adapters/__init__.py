"""What lets a framework's unedited script keep its survivors. The runner's start-up code calls it.

Each framework's private names are in its own module or package here, and nowhere else.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from reknit._distributed._group import BACKEND

from . import _fallback, _lightning, _transformers


def adapt(module: ModuleType) -> None:
    """For the module that defines a framework's Trainer, once it is imported."""
    package = module.__name__.split(".")[0]
    (_transformers if package == "transformers" else _lightning).adapt(module)


def choose_backend(named: Any, packages: Collection[str]) -> Any:
    """A script that will fall back to restarts anyway keeps the backend that it has named."""
    # A script of Lightning's often imports transformers too, for its model.
    owners = [package for package in packages if package != "transformers"] or packages
    is_supported = any(_fallback.other_release(package) is None for package in owners)
    has_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return BACKEND if is_supported and not (has_deepspeed or "deepspeed" in caller) else named
