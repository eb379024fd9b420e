"""The accelerator, whichever PyTorch has: its streams, its generators, and this worker's device."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")
# For each type, the device that holds the state. A script need not have made it the current one.
_homes: dict[str, torch.device] = {}


def built_in() -> list[str]:
    """The types of device that this PyTorch could use. Asking starts no driver."""
    accelerator = torch.accelerator.current_accelerator()
    return [HOST.type, accelerator.type] if accelerator else [HOST.type]


def default_type() -> str:
    return built_in()[-1] if torch.accelerator.is_available() else HOST.type


def _started() -> Any:
    """The accelerator's module, once the script has begun to use it."""
    kind = built_in()[-1]
    module = torch.get_device_module(kind) if kind != HOST.type else None
    return module if hasattr(module, "is_initialized") and module.is_initialized() else None  # type: ignore[union-attr]


def choose_if_unchosen(kind: str) -> None:
    if kind != HOST.type and not _started():
        rank = int(os.environ.get("LOCAL_RANK", 0))
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())


def note_home(device: torch.device) -> None:
    _homes.setdefault(device.type, device)


def home(kind: str) -> torch.device:
    """Where a tensor goes that another worker has on a device of this type."""
    if kind in _homes or kind == HOST.type:
        return _homes.get(kind, HOST)
    return torch.device(kind, torch.accelerator.current_device_index())


def of(tensors: Iterable[Tensor]) -> torch.device | None:
    """None if all are on the host."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), None)


def using(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A new thread has device 0 for its current one, and would make a context there."""
    return torch.accelerator.device_index(device.index)


def identity(device: torch.device) -> str | None:
    """Equal in two workers that share it. None if PyTorch cannot tell."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = getattr(properties(device), "uuid", None) if properties else None
    return None if uuid is None else str(uuid)


def free_cache(kind: str) -> None:
    if empty := getattr(torch.get_device_module(kind), "empty_cache", None):
        empty()


@functools.cache
def side_stream(device: torch.device, _owner: str) -> torch.Stream:
    """Streams come in turn from a pool for each priority. NCCL's own are of the usual one."""
    return torch.Stream(device, priority=-1)


def is_capturing(device: torch.device) -> bool:
    asks = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return bool(asks and asks())


def mark(device: torch.device) -> torch.Event:
    """It is reached once all is done that the current stream was given so far."""
    return torch.accelerator.current_stream(device).record_event()


def follow(device: torch.device, event: torch.Event) -> None:
    """Has the current stream wait. The host goes on."""
    torch.accelerator.current_stream(device).wait_event(event)


def finish_stream(device: torch.device) -> None:
    torch.accelerator.current_stream(device).synchronize()


def finish_all_streams(device: torch.device) -> None:
    torch.accelerator.synchronize(device)


def seed(number: int) -> None:
    if module := _started():
        module.manual_seed_all(number)


def random_states() -> list[Tensor]:
    module = _started()
    return [module.get_rng_state(home(built_in()[-1]))] if module else []
