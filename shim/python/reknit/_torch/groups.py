"""Process groups: how they are made, and what PyTorch asks of one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d as c10d


def _caller(function: str, depth: int) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and depth > 0:
        if frame.f_code.co_name == function and frame.f_globals is vars(c10d):
            return frame
        frame, depth = frame.f_back, depth - 1
    return None


def bypass_rendezvous(backend: str, meet: Callable[[], tuple[Store, int, int] | None]) -> None:
    """Lets `meet` stand in for the meeting in ``init_process_group(backend)``, if it gives one."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers

    def handle(usual: Callable[..., Any], url: str, **options: Any) -> Any:
        caller = _caller("init_process_group", depth=6)
        met = meet() if caller and caller.f_locals["backend"] == backend else None
        return iter([met]) if met else usual(url, **options)

    for scheme in ("env", "tcp", "file"):
        handlers[scheme] = functools.partial(handle, handlers[scheme])


def before_new_group(choose_backend: Callable[[list[int], str, bool], str]) -> None:
    """Has each group ask for its backend, given its ranks and whether all ranks make it.

    The default group has no ranks.
    """
    usual = c10d._new_process_group_helper

    @functools.wraps(usual)
    def helper(
        size: int,
        rank: int,
        ranks: list[int],
        backend: str,
        store: Any,
        name: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        # Groups that only their members make get a hash for a name, and the others a count.
        chosen = choose_backend(ranks, backend, len(name) < 20)
        group, its_store = usual(size, rank, ranks, chosen, store, name, *args, **options)
        if group in c10d._world.pg_map:
            # A script that has asked for Gloo may check that it got it.
            c10d._world.pg_map[group] = (backend, c10d._world.pg_map[group][1])
        return group, its_store

    c10d._new_process_group_helper = helper  # type: ignore[assignment]


def set_members(group: dist.ProcessGroup, global_ranks: list[int]) -> None:
    if group in c10d._world.pg_group_ranks:
        c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(global_ranks)}


def objects_being_broadcast() -> list[Any] | None:
    """The list that ``broadcast_object_list`` was given, if that is what has called."""
    caller = _caller("broadcast_object_list", depth=12)
    return caller.f_locals["object_list"] if caller else None


class NamedGroup(dist.ProcessGroup):
    """The overrides that PyTorch needs from a group with no backend registered in it."""

    _name = _description = ""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    def _allgather_base(self, *args: Any, **options: Any) -> Any:
        return self.all_gather_single(*args, **options)

    def _reduce_scatter_base(self, *args: Any, **options: Any) -> Any:
        return self.reduce_scatter_single(*args, **options)

    @property
    def _device_types(self) -> list[torch.device]:
        # That one would go on to look for a backend of each device in C++.
        if _caller("_maybe_attach_flight_recorder", depth=2):
            return []
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return [torch.device("cpu"), *filter(None, [accelerator])]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    # Sends and receives of a batch need no grouping here.
    supports_coalescing = supports_splitting = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        """A communicator's own memory would go with it at the first fault."""
        return False

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> Any:
        return None


class SourcedWork(dist.Work):
    def _source_rank(self) -> int:
        return self.source_rank()


def factor_of(op: Any) -> Any:
    """What a PREMUL_SUM multiplies by."""
    return op.__getstate__()[1]


def gloo_options(device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return options


def nccl_options(timeout: timedelta, given: Any) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    if isinstance(given, dist.ProcessGroupNCCL.Options):
        options.is_high_priority_stream, options.config = (
            given.is_high_priority_stream,
            given.config,
        )
    options._timeout = timeout
    return options


def configure(backend: Any, handles: list[str], timeout: timedelta) -> None:
    """Connects a backend that was made with ``enable_reconfigure``."""
    options = c10d.ReconfigureOptions()  # type: ignore[attr-defined]
    options.handles, options.uuid, options.timeout = handles, 1, timeout
    backend.reconfigure(options).wait()


def library_of(device_type: str) -> str | None:
    return dist.Backend.default_device_backend_map.get(device_type)


def make_backend(
    name: str, store: Store, rank: int, size: int, timeout: timedelta, given: Any
) -> Any:
    """One that is registered as a plug-in, or built in as XCCL is."""
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        return getattr(dist, f"ProcessGroup{name.upper()}")(store, rank, size)
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options = c10d._DistributedBackendOptions()  # type: ignore[attr-defined]
    options.store, options.group_rank, options.group_size = store, rank, size
    options.timeout, options.global_ranks_in_group = timeout, list(range(size))
    return plugin.creator_fn(options, given)


def own_abort(backend: Any) -> Callable[[], object] | None:
    """Every backend inherits an ``abort`` that does nothing."""
    if hasattr(backend, "abort_hccl_comm"):
        return functools.partial(backend.abort_hccl_comm, "a worker was lost")
    inherited = dist.ProcessGroup, torch._C._distributed_c10d.Backend
    is_own = any("abort" in vars(kind) for kind in type(backend).__mro__ if kind not in inherited)
    return backend.abort if is_own else None


def error_of(backend: Any) -> int:
    """Zero unless its watchdog has seen an error. Few backends but NCCL have one."""
    try:
        return int(backend.get_error())
    except (AttributeError, RuntimeError):
        return 0


def all_gather_single(backend: Any) -> Any:
    return getattr(backend, "all_gather_single", None) or backend._allgather_base


def reduce_scatter_single(backend: Any) -> Any:
    return getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base


def all_gather_options() -> Any:
    return c10d.AllgatherOptions()  # type: ignore[attr-defined]
