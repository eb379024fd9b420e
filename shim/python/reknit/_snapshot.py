"""The state at a round's entry, kept so that an interrupted round can be run again from it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from . import _codec, _ddp, _torch
from ._errors import Stranded
from ._state import State, Stateful, load_exactly, put_buffer

# A registered object with more tensor bytes than this is not copied outright at each step.
SMALL_BYTES = 1 << 20
_WAY_OUT = (
    'before the commit point, which cannot be undone; move that after it, or use Job(commit="end")'
)


class _Value:
    """What one tensor held. It is copied if it must be, or if that is free, and else watched."""

    __slots__ = ("_copy", "_lazy", "_tensor", "_version")

    def __init__(self, tensor: Tensor, must_copy: bool) -> None:
        self._tensor, self._copy = tensor, _torch.tensors.lazy_copy(tensor)
        self._lazy, self._version = self._copy is not None, _torch.tensors.version(tensor)
        if must_copy and not self._lazy:
            self._copy = tensor.detach().clone()

    def saved(self, owner: str) -> Tensor:
        if self._copy is not None:
            return self._copy
        if _torch.tensors.version(self._tensor) != self._version:
            raise Stranded(f"{owner} was changed {_WAY_OUT}")
        return self._tensor

    def put_back(self, owner: str) -> None:
        saved = self.saved(owner)
        if saved is not self._tensor and not (
            self._lazy and _torch.tensors.is_unwritten(self._tensor)
        ):
            self._tensor.detach().copy_(saved)


class _Kept:
    """One registered object."""

    def __init__(self, name: str, target: Stateful, whole: bool) -> None:
        self._name, self._target = name, target
        encoder = _codec.Encoder()
        self._description = encoder.encode(target.state_dict(), f"{name}.state_dict()")
        small = whole or sum(tensor.nbytes for tensor in encoder.tensors) <= SMALL_BYTES
        self._values = [_Value(tensor, must_copy=small) for tensor in encoder.tensors]

    def restore(self) -> None:
        tensors = [value.saved(repr(self._name)) for value in self._values]
        load_exactly(self._target, _codec.decode(self._description, tensors))


class Snapshot:
    """With `whole`, parameters and optimizers are copied too."""

    def __init__(self, state: State, whole: bool) -> None:
        self._state = state
        state.reshard()
        self._training = [module.training for module in state.modules]
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in state.modules
            for name, buffer in _torch.tensors.own_buffers(module).items()
        ]
        parameters = state.parameters()
        self._parameters = [
            (
                p,
                p.requires_grad,
                _Value(p, must_copy=whole),
                None if p.grad is None else _Value(p.grad, must_copy=True),
            )
            for p in parameters
        ]
        self._settings = [
            (
                group,
                {
                    key: value.clone() if isinstance(value, Tensor) else value
                    for key, value in group.items()
                },
            )
            for optimizer in (() if whole else state.optimizers)
            for group in optimizer.param_groups
        ]
        self._kept = [
            _Kept(name, value, whole)
            for name, value in state.objects.items()
            if not isinstance(value, nn.Module if whole else (nn.Module, torch.optim.Optimizer))
        ]

    def restore(self) -> None:
        _torch.fsdp.forget_pass(self._state.sharded)
        for module, training in zip(self._state.modules, self._training, strict=True):
            module.training = training
        for module, name, buffer, value in self._buffers:
            put_buffer(module, name, buffer, value)
        ddps = _ddp.instances()
        for parameter, requires_grad, entry, grad in self._parameters:
            entry.put_back("a parameter")
            parameter.requires_grad_(requires_grad)
            _torch.ddp.restore_grad(ddps, parameter, grad.saved("a gradient") if grad else None)
        for group, settings in self._settings:
            group.update(settings)
        for kept in self._kept:
            kept.restore()
        for target in self._state.objects.values():
            if isinstance(target, torch.amp.GradScaler):
                _torch.tensors.forget_unscaling(target)
