"""Knows the wrappers and hooks whose state reknit cannot read, and so is lost with its rank."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from reknit import _torch
from reknit._distributed import _ddp

from . import _forgotten

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."


class Unrecoverable(NamedTuple):
    # It completes "but ..., which reknit cannot recover".
    reason: str
    # A checkpoint would lack it too.
    is_lost_in_a_resume: bool = True


def _is_a(value: object, module: str, name: str) -> bool:
    """Nothing is one before its module is imported, which may take a second."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_zero(value: object) -> bool:
    return _is_a(
        value, "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"
    )


def fsdp1_in(values: Iterable[object]) -> list[Any]:
    modules = (m for value in values if isinstance(value, nn.Module) for m in value.modules())
    return [m for m in modules if _is_a(m, "torch.distributed.fsdp", "FullyShardedDataParallel")]


def is_sharded_by_fsdp1(value: object) -> bool:
    return any(module.sharding_strategy.name != "NO_SHARD" for module in fsdp1_in([value]))


def find(objects: list[object], is_vouched_for: bool) -> Unrecoverable | None:
    if wrappers := fsdp1_in(objects):
        reason = "FullyShardedDataParallel (FSDP1) has state of each rank's own"
        return Unrecoverable(reason, any(map(is_sharded_by_fsdp1, wrappers)))
    if any(is_zero(it) and _torch.ddp.updates_in_a_hook(it) for it in _forgotten.alive()):
        return Unrecoverable("ZeroRedundancyOptimizer updates inside DDP (overlap_with_ddp)")
    for state in (state for ddp in _ddp.instances() for state in _torch.ddp.hook_states(ddp)):
        kind = type(state).__name__
        if kind == "PostLocalSGDState":
            return Unrecoverable("DDP's PostLocalSGD hook has state of each rank's own")
        is_constant = state is None or isinstance(state, (dist.ProcessGroup, int, float, str))
        is_known = type(state).__module__.startswith(_HOOKS) or any(state is it for it in objects)
        if not (is_constant or is_known or is_vouched_for):
            return Unrecoverable(f"a comm hook of DDP keeps a {kind} that is not in the Job's dict")
    return None
