"""FSDP2, as ``fully_shard`` applies it."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn


def among(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if fsdp and isinstance(module, fsdp.FSDPModule)]


def _is_inside(function: str) -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 20)
    return any(frame.f_code.co_name == function for frame, _ in frames)


def is_reducing() -> bool:
    """Whether the collective that is being called is FSDP's reduction of gradients."""
    return _is_inside("foreach_reduce")


def is_gathering() -> bool:
    """Whether it is FSDP's gathering of parameters."""
    return _is_inside("foreach_all_gather")


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in groups or [state._fsdp_param_group] if group]


@contextlib.contextmanager
def hold_back_sync(module: Any) -> Iterator[None]:
    """Gradients are still reduced inside the replica, but not between replicas."""
    before = [(group, group.all_reduce_grads) for group in _groups(module)]
    module.set_requires_all_reduce(False, recurse=False)
    try:
        yield
    finally:
        for group, syncing in before:
            group.all_reduce_grads = syncing


def forget_pass(modules: list[Any]) -> None:
    """Leaves a forward or backward pass that was cut short, and drops its gradients."""
    for module in modules:
        for group in _groups(module):
            group._all_gather_result = None  # Waiting for it would raise again.
    for module in modules:
        state = module._get_fsdp_state()
        if state._is_root is None:
            continue
        if not hasattr(module, "reset_iter_state"):
            _reset(module, state)
        elif state._is_root:
            module.reset_iter_state()


def _reset(module: Any, state: Any) -> None:
    """For the releases that have no ``reset_iter_state``."""
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    shared = state._comm_ctx
    shared.all_gather_state = shared.reduce_scatter_state = None
    vars(shared).get("reduce_scatter_states", []).clear()
    shared.post_forward_order.clear()
    for group in _groups(module):
        group._training_state = idle
        group._post_forward_indices.clear()
        group._partial_reduce_output = group._all_reduce_state = None
        group._post_reduce_event = group._reshard_after_forward_event = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
        group._to_sharded()
