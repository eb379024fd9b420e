"""Knows the state that is each rank's own, although the mesh has replicas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from reknit import _torch
from reknit._distributed import _ddp, _mesh

from . import _forgotten, _unrecoverable

# The rest of the hook's state is settings, and its group.
_OF_POWER_SGD = (
    *("iter", "error_dict", "p_memory_dict", "q_memory_dict", "next_stats_report"),
    *("total_numel_before_compression", "total_numel_after_compression"),
)


class PowerSGD:
    """The state of DDP's hook, which has no ``state_dict``."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        kept = {name: getattr(self._state, name) for name in _OF_POWER_SGD}
        return kept | {"rng": self._state.rng.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _OF_POWER_SGD:
            setattr(self._state, name, state[name])
        self._state.rng.set_state(state["rng"])


def hooks() -> dict[str, PowerSGD]:
    states = (state for ddp in _ddp.instances() for state in _ddp.power_sgd_states(ddp))
    return {f"the state of PowerSGD {at}": PowerSGD(state) for at, state in enumerate(states)}


def has_zero() -> bool:
    return any(map(_unrecoverable.is_zero, _forgotten.alive()))


def is_sharded(parameters: Iterable[Tensor]) -> bool:
    """Whether any is cut across replicas, as by ``fully_shard`` over all ranks."""
    spread: list[Any] = list(filter(_torch.tensors.is_dtensor, parameters))
    cuts = {
        (it.device_mesh, dimension)
        for it in spread
        for dimension, placement in enumerate(it.placements)
        if not placement.is_replicate()
    }
    # In set-up, a rank is its seat.
    groups = (dist.get_process_group_ranks(mesh.get_group(dimension)) for mesh, dimension in cuts)
    return any(len(set(map(_mesh.layout().replica_of, ranks))) > 1 for ranks in groups)


def tied_to_the_size(declared: list[str]) -> str | None:
    """Why each rank has state that no other number of ranks could take up."""
    if declared:
        return f"{declared[0]!r} is each rank's own"
    if has_zero():
        return "ZeroRedundancyOptimizer has state of each rank's own"
    return "DDP's PowerSGD hook has state of each rank's own" if hooks() else None
