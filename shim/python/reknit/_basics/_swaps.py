"""Replaces an attribute of someone else's object for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def swapped(target: Any, **attributes: Any) -> Iterator[None]:
    """One that `target` has only by its class is removed again afterwards."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in attributes:
            setattr(target, name, before[name]) if name in before else delattr(target, name)
