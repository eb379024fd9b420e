"""Every use of a name that PyTorch keeps private; see tests/test_private_names.py."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import Store, _register_comm_hook
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

# Process groups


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
    """Has each ``new_group`` ask for its backend, given its ranks and whether all ranks call it."""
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
        if ranks:
            # Groups that only their members make get a hash for a name, and the others a count.
            backend = choose_backend(ranks, backend, len(name) < 20)
        return usual(size, rank, ranks, backend, store, name, *args, **options)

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


# Autograd and tensors


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], object]) -> bool:
    """Has `callback` run at the end of the backward pass; False if its last node has run."""
    if torch._C._current_autograd_node() is None:
        return False
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]
    return True


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one tensor. Unlike its address, asking does not count as a write."""
    return int(tensor.untyped_storage()._cdata)


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that costs nothing unless one of the two is written to, where that can be had."""
    # A write moves the original, which a CUDA graph or a NumPy view of it would not follow.
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.untyped_storage().resizable():
        try:
            return torch._lazy_clone(tensor.detach())
        except RuntimeError:
            pass
    return None


def is_unwritten(tensor: Tensor) -> bool:
    """Whether a tensor has not been written to since its last `lazy_copy`."""
    return bool(torch._C._is_cow_tensor(tensor))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


# DistributedDataParallel


def around_ddp_state_sync(
    context: Callable[[DistributedDataParallel], contextlib.AbstractContextManager[None]],
) -> None:
    """Wraps the calls in which DDP sends rank 0's parameters or buffers to the others."""

    def wrap(usual: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(usual)
        def method(ddp: DistributedDataParallel, *args: Any, **options: Any) -> None:
            with context(ddp):
                usual(ddp, *args, **options)

        return method

    for name in ("__init__", "_distributed_broadcast_coalesced"):
        setattr(DistributedDataParallel, name, wrap(getattr(DistributedDataParallel, name)))


def note_trained_parameters(ddp: DistributedDataParallel) -> None:
    vars(ddp)["_reknit_trained"] = [parameter.requires_grad for parameter in ddp.parameters()]


def rebuild_reducer(ddp: DistributedDataParallel) -> None:
    """Forgets a backward pass that was cut short, and the buckets that only survivors learned."""
    private: Any = ddp
    if private._delay_all_reduce_all_params:
        return
    private._remove_autograd_hooks()
    # The script may have frozen or thawed parameters since, which changes nothing for a reducer.
    flags = [(parameter, parameter.requires_grad) for parameter in ddp.parameters()]
    for (parameter, _), trained in zip(flags, private._reknit_trained, strict=True):
        parameter.requires_grad_(trained)
    with torch.enable_grad():
        parameters, sparse = private._build_params_for_reducer()
        names = private._build_debug_param_to_name_mapping(parameters)
        private._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    for parameter, flag in flags:
        parameter.requires_grad_(flag)
    private._has_rebuilt_buckets = False
    for hook, state in private._comm_hooks:
        _register_comm_hook(private.reducer, state, hook)
    if ddp.mixed_precision is not None:
        private.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    if getattr(ddp, "_require_manual_backward_finalization", False):
        private.reducer._set_manual_finalization_required(True)
    if ddp.static_graph:
        ddp.static_graph = False
        private._set_static_graph()


@contextlib.contextmanager
def hold_back_sync(ddp: DistributedDataParallel) -> Iterator[None]:
    """``no_sync``, also for the two options of DDP that it does not cover."""
    private: Any = ddp
    # A static graph counts the hooks of its first backward pass, which must be a synced one.
    first_pass = ddp.static_graph and not private._static_graph_delay_allreduce_enqueued
    if first_pass:
        private._static_graph_delay_allreduce_enqueued = True
    # The hook of delay_all_reduce_named_params fires in every backward pass.
    parameters = ddp.parameters() if private._delay_all_reduce_params else ()
    hooks = [hooks for parameter in parameters if (hooks := parameter._backward_hooks)]
    delayed = [(h, key) for h in hooks for key in h if h[key] == private._delayed_all_reduce_hook]
    for registered, key in delayed:
        registered[key] = lambda grad: grad
    syncing, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, False
    try:
        yield
    finally:
        ddp.require_backward_grad_sync = syncing
        for registered, key in delayed:
            registered[key] = private._delayed_all_reduce_hook
        if first_pass:
            rebuild_reducer(ddp)


def restore_grad(
    ddps: list[DistributedDataParallel], parameter: Tensor, grad: Tensor | None
) -> None:
    """Sets a gradient, in its place in DDP's buffer if it is one of the delayed ones."""
    for ddp in ddps:
        for delayed, view in zip(ddp._delay_all_reduce_params, ddp._delay_grad_views, strict=True):
            if delayed is parameter and grad is not None:
                grad = view.copy_(grad)
    parameter.grad = grad
