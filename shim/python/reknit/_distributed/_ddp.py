"""Knows every DistributedDataParallel of this worker, whether or not the Job was given it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from reknit import _torch

from . import _session

_made: list[weakref.ref[DistributedDataParallel]] = []


def install() -> None:
    _torch.ddp.around_ddp_state_sync(_syncing_state)
    no_sync = DistributedDataParallel.no_sync

    @functools.wraps(no_sync)
    def noted(ddp: DistributedDataParallel) -> Any:
        if session := _session.current():
            session.rules.note_no_sync(True)
        return no_sync(ddp)

    DistributedDataParallel.no_sync = noted  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def _syncing_state(ddp: DistributedDataParallel) -> Iterator[None]:
    session = _session.current()
    with session.rules.syncing_state() if session else contextlib.nullcontext():
        yield
    adopt(ddp)


def adopt(ddp: DistributedDataParallel) -> None:
    if ddp not in instances():
        _made.append(weakref.ref(ddp))
        _torch.ddp.note_trained_parameters(ddp)


def forget() -> None:
    """Training is over, and the script may free them or their group."""
    _made.clear()


def instances() -> list[DistributedDataParallel]:
    """In the order in which they were made, which is the same on every rank."""
    return [ddp for reference in _made if (ddp := reference()) is not None]


def rebuild(ddp: DistributedDataParallel) -> None:
    """Gives it a new reducer."""
    session = _session.current()
    with session.rules.skipping_calls() if session else contextlib.nullcontext():
        _torch.ddp.rebuild_reducer(ddp, needs_fixed_buckets(ddp))


def move_gradients_into_buckets() -> None:
    """Those of a resume, so that its first step rounds as any other does."""
    for ddp in instances():
        if ddp.gradient_as_bucket_view and any(it.grad is not None for it in ddp.parameters()):
            rebuild(ddp)


def needs_fixed_buckets(ddp: DistributedDataParallel) -> bool:
    """Gloo and NCCL sum in an order that depends on them, and PowerSGD keeps its state by them."""
    session = _session.current()
    is_delegated = session and any(map(session.delegated.device_for, ddp.parameters()))
    return bool(is_delegated or power_sgd_states(ddp))


def power_sgd_states(ddp: DistributedDataParallel) -> list[object]:
    return [it for it in _torch.ddp.hook_states(ddp) if type(it).__name__ == "PowerSGDState"]


def shared_buffers(ddp: DistributedDataParallel, tree: _torch.tensors.ModuleTree) -> list[Tensor]:
    """The buffers that DDP keeps equal to rank 0's."""
    if not ddp.broadcast_buffers:
        return []
    if ignored := ddp.parameters_to_ignore:
        return [buffer for name, buffer in ddp.module.named_buffers() if name not in ignored]
    buffers = _torch.tensors.buffers_in(tree.below(ddp.module))
    return list({id(it): it for it in buffers if it is not None}.values())


@contextlib.contextmanager
def without_buffer_sync() -> Iterator[None]:
    """Ranks with shares of different sizes run different numbers of forward passes, so a pass
    must not be a collective."""
    syncing = [ddp for ddp in instances() if ddp.broadcast_buffers]
    for ddp in syncing:
        ddp.broadcast_buffers = False
    try:
        yield
    finally:
        for ddp in syncing:
            ddp.broadcast_buffers = True
