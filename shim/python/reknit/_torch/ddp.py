"""DistributedDataParallel and its reducer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_comm_hook
from torch.nn.parallel import DistributedDataParallel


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
    vars(ddp)["_reknit_trained"] = [it for it in ddp.parameters() if it.requires_grad]


def rebuild_reducer(ddp: DistributedDataParallel, fix_buckets: bool = False) -> None:
    """Forgets a backward pass that was cut short, and the buckets that only survivors learned.

    With `fix_buckets` it learns none, and keeps those of the parameters in reverse order. DDP
    then broadcasts them, which the caller may skip since they are equal everywhere.
    """
    private: Any = ddp
    if private._delay_all_reduce_all_params:
        return
    private._remove_autograd_hooks()
    private.reducer = private.logger = None  # Its buckets are as large as the gradients.
    # The script may have frozen, thawed or made parameters since, which a reducer takes no note of.
    flags = [(parameter, parameter.requires_grad) for parameter in ddp.parameters()]
    trained = set(map(id, private._reknit_trained))
    for parameter, _ in flags:
        parameter.requires_grad_(id(parameter) in trained)
    with torch.enable_grad():
        parameters, sparse = private._build_params_for_reducer()
        # One that looks for unused parameters has such buckets, and never changes them.
        fix_buckets = fix_buckets and (ddp.static_graph or not ddp.find_unused_parameters)
        if fix_buckets:
            parameters, sparse = parameters[::-1], sparse[::-1]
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
    if fix_buckets:
        private.reducer._push_all_rebuilt_params()
        private._has_rebuilt_buckets = private.reducer._rebuild_buckets()


@contextlib.contextmanager
def hold_back_sync(
    ddp: DistributedDataParallel, rebuild: Callable[[DistributedDataParallel], None]
) -> Iterator[None]:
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
            rebuild(ddp)


def restore_grad(
    ddps: list[DistributedDataParallel], parameter: Tensor, grad: Tensor | None
) -> None:
    """Sets a gradient, in its place in DDP's buffer if it has one there. DDP rounds one that lies
    in its bucket otherwise than one that it must copy."""
    own = parameter.grad
    has_views = any(ddp.gradient_as_bucket_view for ddp in ddps)
    if has_views and own is not None and grad is not None and own.layout == grad.layout:
        grad = own.copy_(grad)
    for ddp in ddps:
        for delayed, view in zip(ddp._delay_all_reduce_params, ddp._delay_grad_views, strict=True):
            if delayed is parameter and grad is not None:
                grad = view.copy_(grad)
    parameter.grad = grad


def hook_states(ddp: DistributedDataParallel) -> list[object]:
    """The state that each of its comm hooks was registered with."""
    return [state for _, state in ddp._comm_hooks]


def updates_in_a_hook(zero: Any) -> bool:
    """Of a ZeroRedundancyOptimizer."""
    return bool(zero._overlap_with_ddp)
