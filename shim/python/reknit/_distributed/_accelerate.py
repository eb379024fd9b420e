"""Hugging Face Accelerate reads the rank and the size once, and would go by those for good."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from reknit._basics._swaps import swapped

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
    """For a while, Accelerators and their schedulers count so many. Collectives know better."""
    accelerate, state = sys.modules["accelerate"], types.SimpleNamespace(num_processes=ranks)
    with (
        swapped(accelerate.Accelerator, num_processes=ranks),
        swapped(accelerate.scheduler, AcceleratorState=lambda: state),
    ):
        yield
