"""The stages and schedules of ``torch.distributed.pipelining``."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch


def _copied(value: Any) -> Any:
    """Containers are new, and the modules, groups and tensors in them are the same."""
    if isinstance(value, dict):
        fresh = copy.copy(value)
        fresh.update({key: _copied(item) for key, item in value.items()})
        return fresh
    if type(value) in (list, tuple, set):
        return type(value)(map(_copied, value))
    is_record = dataclasses.is_dataclass(value) or type(value).__name__ == "_RecvInfo"
    return copy.copy(value) if is_record else value


class Pipelines:
    """Those that exist when the loop begins."""

    def __init__(self) -> None:
        self._stages: list[Any] = []
        self._kept: list[tuple[Any, dict[str, Any]]] = []
        package = sys.modules.get("torch.distributed.pipelining")
        if package is None:
            return
        kinds = package.stage._PipelineStageBase, package.schedules._PipelineSchedule
        # Nothing else knows them: they have no state_dict, and so are not in the Job's dict.
        found = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
        self._stages = [thing for thing in found if isinstance(thing, kinds[0])]
        for stage in self._stages:
            stage._prepare_forward_infra = functools.partial(_without_a_trace, stage)
        self._kept = [(thing, _copied(vars(thing))) for thing in found]

    def start_over(self) -> None:
        """Makes them what a joiner's are, so that all stages meet and infer their shapes again."""
        for thing, attributes in self._kept:
            vars(thing).clear()
            vars(thing).update(_copied(attributes))

    @contextlib.contextmanager
    def hold_back_sync(self) -> Iterator[None]:
        """Each ``schedule.step`` would sync the gradients and divide them, also earlier shards'."""
        for stage in self._stages:
            stage.scale_grads = stage.perform_reduce_grad = lambda *_, **__: None
            stage.backward_maybe_with_nosync = functools.partial(_never_the_last, stage)
        try:
            yield
        finally:
            for stage in self._stages:
                del stage.scale_grads, stage.perform_reduce_grad, stage.backward_maybe_with_nosync


def _never_the_last(stage: Any, kind: str, arguments: Any, last_backward: bool = False) -> Any:
    return type(stage).backward_maybe_with_nosync(stage, kind, arguments, last_backward=False)


def _without_a_trace(stage: Any, *args: Any, **options: Any) -> Any:
    """Shapes are inferred by a forward pass, which comes again in each epoch.

    It must not make DDP expect a backward pass. In older releases it also draws random numbers and
    changes buffers.
    """
    module, device = stage.submod, torch.device(stage.device)
    is_kept = hasattr(stage, "_pre_metadata_inference_backup")
    buffers = [] if is_kept else [(buffer, buffer.clone()) for buffer in module.buffers()]
    is_host = device.type == "cpu"
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    with (
        torch.random.fork_rng([])
        if is_host
        else torch.random.fork_rng([device], device_type=device.type),
        module.no_sync() if is_ddp else contextlib.nullcontext(),
    ):
        result = type(stage)._prepare_forward_infra(stage, *args, **options)
    for buffer, value in buffers:
        buffer.detach().copy_(value)
    return result
