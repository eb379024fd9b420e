"""The state at a round's entry, kept so that an interrupted round can be run again from it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import _codec, _ddp, _torch
from ._errors import Stranded
from ._state import State, Stateful, load_exactly, put_buffer

# A registered object with more tensor bytes than this is not copied at each step, only watched.
SMALL_BYTES = 1 << 20
_WAY_OUT = (
    'before the commit point, which cannot be undone; move that after it, or use Job(commit="end")'
)


class _Kept:
    """One registered object."""

    def __init__(self, name: str, target: Stateful, whole: bool) -> None:
        self._name, self._target = name, target
        self._description, tensors = self._describe()
        small = whole or sum(tensor.nbytes for tensor in tensors) <= SMALL_BYTES
        self._copies = [tensor.clone() for tensor in tensors] if small else None
        self._watched = [] if small else [(tensor, _torch.version(tensor)) for tensor in tensors]

    def _describe(self) -> tuple[Any, list[Tensor]]:
        encoder = _codec.Encoder()
        return encoder.encode(
            self._target.state_dict(), f"{self._name}.state_dict()"
        ), encoder.tensors

    def restore(self) -> None:
        if self._copies is not None:
            load_exactly(self._target, _codec.decode(self._description, self._copies))
            return
        description, tensors = self._describe()
        pairs = zip(self._watched, tensors, strict=False)
        changed = any(
            _torch.version(old) != version or not torch.equal(old, new)
            for (old, version), new in pairs
        )
        if changed or repr(description) != repr(self._description):
            raise Stranded(f"{self._name!r} was changed {_WAY_OUT}")


class Snapshot:
    """With `whole`, parameters and optimizers are copied too."""

    def __init__(self, state: State, whole: bool) -> None:
        self._state = state
        self._training = [module.training for module in state.modules]
        self._buffers = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in state.modules
            for name, buffer in _torch.own_buffers(module).items()
        ]
        parameters = state.parameters()
        self._grads = [
            (p, None if p.grad is None else _torch.lazy_copy(p.grad.detach())) for p in parameters
        ]
        self._values = [(p, p.detach().clone()) for p in parameters] if whole else []
        self._versions = [] if whole else [(p, _torch.version(p)) for p in parameters]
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
        if any(_torch.version(parameter) != version for parameter, version in self._versions):
            raise Stranded(f"a parameter was changed {_WAY_OUT}")
        for module, training in zip(self._state.modules, self._training, strict=True):
            module.training = training
        for module, name, buffer, value in self._buffers:
            put_buffer(module, name, buffer, value)
        for parameter, value in self._values:
            parameter.detach().copy_(value)
        ddps = _ddp.instances()
        for parameter, grad in self._grads:
            _torch.restore_grad(ddps, parameter, grad)
        for group, settings in self._settings:
            group.update(settings)
        for kept in self._kept:
            kept.restore()
        for value in self._state.objects.values():
            if isinstance(value, torch.amp.GradScaler):
                _torch.forget_unscaling(value)
