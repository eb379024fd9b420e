"""Hugging Face Accelerate reads the rank and the size once, and would go by those for good."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

NOT_ELASTIC = "Accelerate's schedulers and loaders go by that number"


def _shared_state() -> dict[str, Any]:
    module = sys.modules.get("accelerate.state")
    state: dict[str, Any] = module.PartialState._shared_state if module else {}
    return state


def is_in_use() -> bool:
    return bool(_shared_state().get("distributed_type", "NO") != "NO")


def follow(rank: int, ranks: int) -> None:
    if is_in_use():
        copy = sys.modules["accelerate.state"].AcceleratorState._shared_state
        for state in filter(None, (_shared_state(), copy)):
            state.update(process_index=rank, num_processes=ranks)


@contextlib.contextmanager
def counting(ranks: int) -> Iterator[None]:
    """For a while, an Accelerator says that there are so many. Its collectives know better."""
    state = sys.modules["accelerate.state"].AcceleratorState._shared_state
    state["num_processes"] = ranks
    try:
        yield
    finally:
        state["num_processes"] = _shared_state()["num_processes"]
