"""Lets a Job take its data from a loader that Hugging Face Accelerate has prepared.

The Accelerator then accumulates over the rank's shards, however many those are at present.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from reknit._data._passes import Indexed, Iterated, LoaderFeed, Member, can_be_indexed
from reknit._data._samplers import Split
from reknit._distributed import _accelerate
from reknit._loop import _step
from reknit._loop._step import Step
from reknit._native import UsageError
from reknit._voting._rounds import Rounds


def prepared(loader: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and issubclass(type(loader), module.DataLoaderAdapter)


def _is_sharded(loader: Any) -> bool:
    return prepared(loader) and type(loader).__name__ == "DataLoaderShard"


def _set_pass(loader: Any, index: int) -> None:
    inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
    for it in (loader, inner):
        if hasattr(it, "set_epoch"):
            it.set_epoch(index)  # type: ignore[union-attr]


def split_of(loader: Any, seats: int) -> Split | None:
    return Split.of(loader.base_dataloader, range(1, seats + 1)) if _is_sharded(loader) else None


def passes_of(loader: Any, seats: int, seed: int) -> Indexed | Iterated:
    set_pass = functools.partial(_set_pass, loader)
    plain = loader.base_dataloader if _is_sharded(loader) else loader
    if can_be_indexed(plain):
        return Indexed(plain, set_pass, seats, seed)
    return Iterated(loader, set_pass, is_collective=prepared(loader))


def feed_of(loader: Any, rounds: Rounds, seed: int) -> LoaderFeed:
    if not dist.is_initialized():
        raise UsageError('a prepared loader as data needs dist.init_process_group("reknit")')
    data = passes_of(loader, rounds.full_replicas, seed)
    if not isinstance(data, Indexed):
        raise UsageError(
            "a prepared loader serves as data only with a map-style data set, and without "
            "dispatch_batches or use_stateful_dataloader; give an iterable one as reknit.Stream"
        )
    if not data.length:
        raise UsageError("the loader has no batch; lower batch_size, or turn drop_last off")
    if data.not_elastic:
        rounds.constraints.note_not_elastic(data.not_elastic)
    gradients, accelerate = loader.gradient_state, sys.modules["accelerate"]

    def on_shard(batch: Any, is_last: bool) -> Any:
        gradients._set_sync_gradients(is_last)
        return accelerate.utils.send_to_device(batch, loader.device) if loader.device else batch

    _install(rounds)
    return LoaderFeed(
        data,
        gradients.num_steps,
        lambda: Member(rounds.replica, rounds.replicas, rounds.epoch),
        on_shard,
    )


def _around(kind: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The function gets the usual method before that method's own arguments."""

    def put(function: Callable[..., Any]) -> None:
        usual = getattr(kind, name)
        wrapper = functools.wraps(usual)(lambda *args, **named: function(usual, *args, **named))
        setattr(kind, name, wrapper)

    return put


def _open_step() -> Step | None:
    step = _step.active()
    return step if step and isinstance(step._feed, LoaderFeed) else None


def _install(rounds: Rounds) -> None:
    accelerate = sys.modules["accelerate"]
    accumulating: set[Step] = set()

    @_around(accelerate.Accelerator, "_do_sync")
    def do_sync(usual: Any, accelerator: Any) -> None:
        accumulating.clear()
        accumulating.add(step) if (step := _open_step()) else usual(accelerator)

    @_around(accelerate.Accelerator, "backward")
    def backward(usual: Any, accelerator: Any, loss: Any, **options: Any) -> None:
        step = _open_step()
        if step and isinstance(step._feed, LoaderFeed):
            step._is_weighed |= step in accumulating
            loss = loss * (rounds.replicas / step._feed.window.seats)
        usual(accelerator, loss, **options)

    def clip(usual: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
        """A script that does not accumulate has no reason to ask whether gradients are whole."""
        is_early = _open_step() and not accelerator.sync_gradients
        is_skipped = is_early and accelerator.gradient_accumulation_steps == 1
        return None if is_skipped else usual(accelerator, *args, **options)

    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _around(accelerate.Accelerator, name)(clip)

    @_around(accelerate.scheduler.AcceleratedScheduler, "step")
    def step_scheduler(usual: Any, scheduler: Any, *args: Any, **options: Any) -> None:
        """It steps once for each rank, and counts each micro-batch that makes no update."""
        step, gradients = _open_step(), scheduler.gradient_state
        if step and isinstance(step._feed, LoaderFeed) and scheduler.step_with_optimizer:
            if not gradients.sync_gradients:
                return
            if gradients.adjust_scheduler:
                scheduler.scheduler._step_count += step._feed.window.size - 1
        with _accelerate.counting(rounds.full_replicas):
            usual(scheduler, *args, **options)

    @_around(accelerate.data_loader.DataLoaderShard, "__iter__")
    def iterate(usual: Any, loader: Any) -> Any:
        """One for an evaluation is split among the ranks that there are."""
        if split := split_of(loader, rounds.full_replicas):
            split.set(rounds.replica, rounds.replicas)
        return usual(loader)
