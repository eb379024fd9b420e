"""Learns whether the script clears the gradients that an update has used, as nearly all do.

Those need neither be kept for a step that comes again, nor be sent or saved.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.optim import Optimizer

from reknit import _torch

from ._forgotten import parameters_of

# DDP replaces the gradients once by itself, as it builds its buckets.
_STEPS_TO_LEARN = 2
_MARK = "reknit_version"


class SpentGradients:
    def __init__(self) -> None:
        self._updated: list[Optimizer] = []
        self._uncleared: list[Tensor] = []
        self._is_watching = self._are_read = False
        # In how many steps all were cleared; whether by zeros; whether one ever was not.
        self._cleared, self.are_zeroed, self._are_used = 0, False, False

    def state_dict(self) -> list[int]:
        return [self._cleared, self.are_zeroed, self._are_used]

    def load_state_dict(self, state: list[int]) -> None:
        self._cleared, self.are_zeroed, self._are_used = state[0], bool(state[1]), bool(state[2])
        self._updated, self._uncleared, self._is_watching = [], [], False

    def droppable(self) -> set[int]:
        """The ids of the parameters whose gradients, if they have any, the next step will clear."""
        return set() if self._is_in_doubt() else self._spent()

    def doubtful(self) -> set[int]:
        """The same for those of which that is not known yet."""
        return self._spent() if self._is_in_doubt() else set()

    def _is_in_doubt(self) -> bool:
        return self._are_read or self._cleared < _STEPS_TO_LEARN

    def keep_for_reading(self, updated: list[Optimizer] | None) -> None:
        """While a round follows the update whose hooks may read them, and then with None."""
        self._are_read = updated is not None
        self._updated = self._updated or updated or []

    def _spent(self) -> set[int]:
        if self._are_used:
            return set()
        return set(map(id, itertools.chain.from_iterable(map(parameters_of, self._updated))))

    def begin_step(self) -> None:
        if self._are_used:
            self._uncleared = []
        elif self._cleared < _STEPS_TO_LEARN:
            spent = (p for optimizer in self._updated for p in parameters_of(optimizer))
            self._uncleared = [parameter for parameter in spent if parameter.grad is not None]
        else:  # One stands for all of its group from here on.
            firsts = (p for o in self._updated for g in o.param_groups for p in g["params"][:1])
            self._uncleared = [parameter for parameter in firsts if parameter.grad is not None]
        self._is_watching = bool(self._uncleared)
        for parameter in self._uncleared:
            vars(parameter.grad)[_MARK] = _torch.tensors.version(parameter.grad)  # type: ignore[arg-type]

    def look(self, is_before_backward: bool) -> None:
        self._uncleared = [
            p for p in self._uncleared if not self._is_cleared(p, is_before_backward)
        ]

    def _is_cleared(self, parameter: Tensor, is_before_backward: bool) -> bool:
        grad = parameter.grad
        if grad is None or _MARK not in vars(grad):
            return True
        if not is_before_backward or vars(grad)[_MARK] == _torch.tensors.version(grad):
            return False
        is_zeroed = self._cleared >= _STEPS_TO_LEARN or not _torch.tensors.local(grad).any()
        self.are_zeroed |= is_zeroed
        return is_zeroed

    def on_commit(self, updated: list[Optimizer]) -> None:
        """`updated` may still grow, since the first update is the commit point."""
        self.look(is_before_backward=False)
        self._are_used |= bool(self._uncleared)
        self._cleared = min(self._cleared + self._is_watching, _STEPS_TO_LEARN)
        self._updated, self._uncleared = updated, []


def blank(parameter: Tensor, is_a_tensor: bool) -> Tensor | None:
    """What stands in for a gradient that was dropped."""
    return torch.zeros_like(parameter) if is_a_tensor else None


def is_dense(grad: Tensor | None) -> bool:
    return grad is not None and not grad.is_sparse
