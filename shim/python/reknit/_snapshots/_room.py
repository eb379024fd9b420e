"""Whether snapshots fit: into the node's memory, its control groups' limits, and the setting."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from reknit import _torch
from reknit._state._forgotten import parameters_of
from reknit._state._state import State

# This share of a limit stays free, or as much as the snapshots take if that is less.
MARGIN = 0.1
# For each version of control groups: the mount, the limit, the use, and the prefix of its counts.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _counts(path: Path | str, unit: int = 1) -> dict[str, int]:
    lines = (line.replace(":", " ").split() for line in Path(path).read_text().splitlines())
    return {it[0]: int(it[1]) * unit for it in lines if len(it) > 1 and it[1].isdecimal()}


def _limits() -> Iterator[tuple[str, int, int]]:
    """Each as its name, its size, and what is left of it. The kernel can drop cached files."""
    node = _counts("/proc/meminfo", 1024)
    yield "the node", node["MemTotal"], node["MemAvailable"]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for kind in _CGROUPS.keys() & controllers.split(","):
            mount, most, used, prefix = _CGROUPS[kind]
            for folder in (Path(f"{mount}{it}") for it in (Path(own), *Path(own).parents)):
                with contextlib.suppress(OSError, ValueError):  # It has no limit.
                    limit, stat = int((folder / most).read_text()), _counts(folder / "memory.stat")
                    cached = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                    left = limit - int((folder / used).read_text()) + cached
                    yield "its control group", limit, left


def _size(count: float) -> str:
    power = 3 if count >= 1 << 30 else 2 if count >= 1 << 20 else 1
    return f"{max(count, 0) / 1024**power:.1f} {'KMG'[power - 1]}iB"


def moments_to_come(state: State) -> tuple[int, int]:
    """The bytes that optimizers will add in the first step, as Adam's two moments: in all, and
    with the gradients on the host."""
    moments = on_host = 0
    for optimizer in state.optimizers:
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        count = int(bool(optimizer.defaults.get("momentum"))) if is_sgd else 2
        # One that only wraps another, as ZeRO does, keeps none.
        count *= getattr(optimizer, "optim", None) not in state.optimizers
        for parameter in parameters_of(optimizer) if not optimizer.state else ():
            held = _torch.tensors.local(parameter)
            size = held.nbytes * parameter.requires_grad
            moments, on_host = moments + count * size, on_host + (count + 1) * size * held.is_cpu
    return moments, on_host


class Room:
    def __init__(self, workers: int, saves: bool) -> None:
        """`workers` are those of this node. Each takes the others to need as much as it does."""
        setting = os.environ["REKNIT_WORKER_SNAPSHOT_MEMORY"]
        self._most = None if setting == "auto" else int(setting)
        self._workers, self._saves = workers, saves
        self._peak_of_set_up = _counts("/proc/self/status", 1024)["VmHWM"]

    @property
    def is_turned_off(self) -> bool:
        return self._most == 0

    def lack(self, slots: int, size: int, held: int, to_come: int = 0) -> str | None:
        """The arithmetic, if they do not fit. The worker has `held` of them already, and training
        will take `to_come` more."""
        workers = self._workers
        need = workers * slots * size
        ranks = "1 rank" if workers == 1 else f"{workers} ranks"
        total = f"{ranks} x {slots} slots x {_size(size)} = {_size(need)}"
        if self._most is not None and need > self._most:
            return f"{total}, and --snapshot-memory allows {_size(self._most)}"
        own = _counts("/proc/self/status", 1024)
        # A step takes more than is in use at its edge, and a checkpoint is one more copy.
        in_a_step = own["VmHWM"] - own["VmRSS"] if own["VmHWM"] > self._peak_of_set_up else 0
        reserved = workers * (to_come + in_a_step + self._saves * size)
        for name, limit, left in _limits():
            free, margin = left + workers * held, min(limit * MARGIN, need)
            if need + reserved + margin > free:
                return (
                    f"{total}, and {name} has {_size(free)} free, of which training needs "
                    f"{_size(reserved)} and {_size(margin)} is a margin"
                )
        return None
