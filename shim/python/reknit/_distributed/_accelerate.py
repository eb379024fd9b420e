"""Hugging Face Accelerate reads the rank and the size once, and would go by those for good."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from reknit._basics._swaps import swapped

NOT_ELASTIC = "Accelerate's schedulers and loaders go by that number"
_trackers_to_start: list[Callable[[], None]] = []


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
        while rank == 0 and _trackers_to_start:
            _trackers_to_start.pop(0)()


@functools.cache
def _hand_over_logs(accelerate: Any) -> None:
    start, is_first = (
        accelerate.Accelerator.init_trackers,
        accelerate.PartialState.is_local_main_process,
    )

    @functools.wraps(start)
    def init_trackers(accelerator: Any, *args: Any, **options: Any) -> None:
        call = functools.partial(start, accelerator, *args, **options)
        call() if accelerator.is_main_process else _trackers_to_start.append(call)

    accelerate.Accelerator.init_trackers = init_trackers
    accelerate.PartialState.is_local_main_process = property(
        lambda state: state.is_main_process or is_first.fget(state)
    )


def hand_over_logs() -> None:
    """In set-up. A later rank 0 will print, and start the trackers that only the first has."""
    if "accelerate" in sys.modules:
        _hand_over_logs(sys.modules["accelerate"])


@contextlib.contextmanager
def counting(ranks: int) -> Iterator[None]:
    """For a while, Accelerators and their schedulers count so many. Collectives know better."""
    accelerate, state = sys.modules["accelerate"], types.SimpleNamespace(num_processes=ranks)
    with (
        swapped(accelerate.Accelerator, num_processes=ranks),
        swapped(accelerate.scheduler, AcceleratorState=lambda: state),
    ):
        yield
