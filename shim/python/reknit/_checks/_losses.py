"""Finds the first rank and shard whose loss is not finite, before the sum hides where it was."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from reknit import _torch
from reknit._native import Interrupted
from reknit._state._forgotten import parameters_of
from reknit._state._state import put_buffer
from reknit._voting._rounds import Rounds

if TYPE_CHECKING:
    from reknit._native import Sums

_COUNT = "\0losses that are not finite"
_MOST_ALERTS = 20


def before_backward(note: Callable[[Any], None]) -> None:
    usual = torch.autograd.backward

    @functools.wraps(usual)
    def backward(tensors: Any, *args: Any, **options: Any) -> None:
        note(tensors)
        usual(tensors, *args, **options)

    torch.autograd.backward = backward


class Losses:
    """A loss is a single number at which a backward pass begins."""

    def __init__(self, rounds: Rounds, skips: bool) -> None:
        self._rounds, self.skips = rounds, skips
        self._losses: list[tuple[int | None, Tensor]] = []
        self._buffers: list[tuple[torch.nn.Module, str, Tensor, Tensor]] = []
        self._alerts = 0
        self.are_finite = self._were_finite = True

    def begin_step(self) -> None:
        self._losses, self.are_finite = [], True
        modules = self._rounds.state.modules if self.skips else []
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in _torch.tensors.own_buffers(module).items()
            if buffer is not None
        ]

    def note(self, shard: int | None, roots: Any) -> None:
        for root in roots if isinstance(roots, (list, tuple)) else [roots]:
            if isinstance(root, Tensor) and root.numel() == 1 and root.is_floating_point():
                self._losses.append((shard, _torch.tensors.local(root).detach()))

    def _first_bad(self) -> tuple[int | None, str] | None:
        for shard, loss in self._losses:
            value = float(loss) if loss.numel() else 0.0
            # A scaler tries its factor out, and overflows are part of that.
            if math.isnan(value) or (math.isinf(value) and not self._rounds.state.is_scaled):
                return shard, str(value)
        return None

    def news(self) -> Sums:
        return {_COUNT: (0.0, 1)} if self._first_bad() else {}

    def on_commit(self, step: int, sums: Sums) -> None:
        """Takes its own out of the sums."""
        self.are_finite = sums.pop(_COUNT, None) is None
        if not self.are_finite:
            # After a halt it is the next round that fails.
            with contextlib.suppress(Interrupted):
                self._tell(step, self._rounds.gather(json.dumps(self._first_bad()).encode()))
            for buffer in self._buffers:
                put_buffer(*buffer)
        self._losses, self._buffers, self._were_finite = [], [], self.are_finite

    def _tell(self, step: int, told: list[bytes]) -> None:
        bad = [(rank, *found) for rank, it in enumerate(told) if (found := json.loads(it))]
        if not self._were_finite or self._alerts == _MOST_ALERTS:
            return
        self._alerts += 1
        rank, shard, value = bad[0]
        where = "" if shard is None else f", shard {shard}"
        others = f", and not finite on {len(bad) - 1} more" if len(bad) > 1 else ""
        then = (
            "all ranks skip this update"
            if self.skips or self._rounds.state.is_scaled
            else "Job(skip_nonfinite=True) would have all ranks skip such an update"
        )
        text = f"in step {step} the loss is {value} on rank {rank}{where}{others}; {then}"
        self._rounds.alert("loss_not_finite", text)

    def before_update(self, optimizer: torch.optim.Optimizer, has_voted: bool) -> None:
        """An optimizer leaves a parameter without a gradient, and its state, as they are."""
        if self.skips and not has_voted:
            self.are_finite = not any(self._rounds.gather(b"!" if self._first_bad() else b""))
        if self.skips and not self.are_finite:
            for parameter in parameters_of(optimizer):
                parameter.grad = None
