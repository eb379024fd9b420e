"""The state at a round's entry, kept so that an interrupted round can be run again from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _writes
from reknit._basics._errors import Stranded
from reknit._distributed import _ddp

from . import _codec, _gradients
from ._state import State, Stateful, load_exactly, put_buffer, state_of

# A registered object with more tensor bytes than this is not copied outright at each step.
SMALL_BYTES = 1 << 20
_WAY_OUT = (
    'before the commit point, which cannot be undone; move that after it, or use Job(commit="end")'
)


class _Value:
    """What one tensor held. It is copied if it must be, or if that is free, and else watched."""

    __slots__ = ("_copy", "_lazy", "_tensor", "_version", "_writes")

    def __init__(self, tensor: Tensor, must_copy: bool) -> None:
        self._tensor, self._copy = tensor, _torch.tensors.lazy_copy(tensor)
        self._lazy, self._version = self._copy is not None, _torch.tensors.version(tensor)
        self._writes = _writes.count()
        if must_copy:
            self.copy()

    def has_changed(self) -> bool:
        is_same = _torch.tensors.version(self._tensor) == self._version
        return not is_same or _writes.has_any_since(self._tensor, self._writes)

    def copy(self) -> None:
        if self._copy is None and not self.has_changed():
            self._copy = self._tensor.detach().clone()

    def saved(self, owner: str) -> Tensor:
        if self._copy is not None:
            return self._copy
        if self.has_changed():
            raise Stranded(f"{owner} was changed {_WAY_OUT}")
        return self._tensor

    def put_back(self, owner: str) -> None:
        saved = self.saved(owner)
        if saved is not self._tensor and not (
            self._lazy and _torch.tensors.is_unwritten(self._tensor, saved)
        ):
            self._tensor.detach().copy_(saved)


class _Gradient:
    """One that the script may be about to clear is only watched, so that it is not held twice."""

    def __init__(self, parameter: Tensor, grad: Tensor, is_doubtful: bool) -> None:
        self._parameter, self._is_doubtful = parameter, is_doubtful and not grad.is_sparse
        self._value: _Value | None = _Value(grad, must_copy=not self._is_doubtful)
        self._is_zeroed = False

    def look(self, is_about_to_change: bool) -> None:
        """The script will clear it again in a step that comes again."""
        if not (self._is_doubtful and self._value):
            return
        grad = self._parameter.grad
        self._is_zeroed = (
            grad is not None and self._value.has_changed() and not _torch.tensors.local(grad).any()
        )
        if grad is None or self._is_zeroed:
            self._value = None
        elif is_about_to_change:
            self._is_doubtful = False
            self._value.copy()

    def saved(self, has_zeros: bool) -> Tensor | None:
        self.look(is_about_to_change=False)
        if self._value:
            return self._value.saved("a gradient")
        return _gradients.blank(self._parameter, has_zeros or self._is_zeroed)


class _Kept:
    """One registered object."""

    def __init__(self, name: str, target: Stateful, whole: bool) -> None:
        self._name, self._target = name, target
        encoder = _codec.Encoder()
        self._description = encoder.encode(state_of(target), f"{name}.state_dict()")
        self._is_small = sum(tensor.nbytes for tensor in encoder.tensors) <= SMALL_BYTES
        self._values = [
            _Value(tensor, must_copy=whole or self._is_small) for tensor in encoder.tensors
        ]

    def is_unwritten(self) -> bool:
        return self._is_small or not any(value.has_changed() for value in self._values)

    def restore(self) -> None:
        tensors = [value.saved(repr(self._name)) for value in self._values]
        load_exactly(self._target, _codec.decode(self._description, tensors))


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A copy that no change of the group reaches."""
    return {
        key: value.clone()
        if isinstance(value, Tensor)
        else value[:]
        if type(value) is list
        else value
        for key, value in group.items()
    }


class UndoPoint:
    """With `whole`, parameters and optimizers are copied too."""

    def __init__(self, state: State, whole: bool) -> None:
        self._state = state
        state.reshard()
        self._training = [module.training for module in state.modules]
        self._module_settings = state.module_settings.read()
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in state.modules
            for name, buffer in _torch.tensors.own_buffers(module).items()
        ]
        parameters, dropped = state.parameters(), state.gradients.droppable()
        doubtful = set() if whole else state.gradients.doubtful()
        self._samples = None if whole else state.samples.take(parameters)
        self._had_dense = [id(p) in dropped and _gradients.is_dense(p.grad) for p in parameters]
        self._parameters = [
            (
                p,
                p.requires_grad,
                _Value(p, must_copy=whole),
                None
                if id(p) in dropped or p.grad is None
                else _Gradient(p, p.grad, id(p) in doubtful),
            )
            for p in parameters
        ]
        self._has_doubts = bool(doubtful)
        self._groups = {
            name: [(group, _settings_of(group)) for group in optimizer.param_groups]
            for name, optimizer in state.named_optimizers.items()
        }
        others = (nn.Module,) if whole else (nn.Module, torch.optim.Optimizer)
        kept = [(name, it) for name, it in state.objects.items() if not isinstance(it, others)]
        kept[:0] = [
            (name, it) for name, it in state.found.items() if not isinstance(it, others[1:])
        ]
        self._kept = [_Kept(name, value, whole) for name, value in kept]

    def look_at_gradients(self, is_before_backward: bool) -> None:
        for *_, grad in self._parameters if self._has_doubts else ():
            if grad:
                grad.look(is_before_backward)

    def _has_same_samples(self) -> bool:
        if not self._samples:
            return True
        present = self._state.samples.take([parameter for parameter, *_ in self._parameters])
        return all(map(torch.equal, self._samples, present))

    def is_unwritten(self) -> bool:
        has_changed = any(entry.has_changed() for _, _, entry, _ in self._parameters)
        return not has_changed and all(kept.is_unwritten() for kept in self._kept)

    def changed_settings(self) -> set[str]:
        changed = set()
        for name, groups in self._groups.items():
            present = self._state.named_optimizers[name].param_groups
            if len(present) != len(groups):
                changed.add(f"{name}.param_groups")
            for at, (group, (_, before)) in enumerate(zip(present, groups, strict=False)):
                numbers = (key for key, value in before.items() if isinstance(value, (int, float)))
                changed |= {
                    f"{name}.param_groups[{at}][{key!r}]"
                    for key in numbers
                    if group.get(key) != before[key]
                }
        return changed

    def restore(self, is_at_edge: bool = False) -> None:
        """Until the edge, zeros stand for the gradients that were dropped, which a log may read."""
        has_zeros = self._state.gradients.are_zeroed or not is_at_edge
        _torch.fsdp.forget_pass(self._state.sharded)
        if not self._has_same_samples():
            raise Stranded(f"a parameter was changed {_WAY_OUT}")
        for module, training in zip(self._state.modules, self._training, strict=True):
            module.training = training
        self._state.module_settings.write(self._module_settings)
        for module, name, buffer, value in self._buffers:
            put_buffer(module, name, buffer, value)
        ddps = _ddp.instances()
        each = zip(self._parameters, self._had_dense, strict=True)
        for (parameter, requires_grad, entry, grad), had_dense in each:
            entry.put_back("a parameter")
            parameter.requires_grad_(requires_grad)
            saved = (
                grad.saved(has_zeros)
                if grad
                else _gradients.blank(parameter, has_zeros and had_dense)
            )
            _torch.ddp.restore_grad(ddps, parameter, saved)
        for name, groups in self._groups.items():
            self._state.named_optimizers[name].param_groups[:] = [group for group, _ in groups]
            for group, settings in groups:
                group.clear()
                group.update(_settings_of(settings))
        for kept in self._kept:
            kept.restore()
        for scaler in self._state.scalers:
            _torch.tensors.forget_unscaling(scaler)
