"""The state at a round's entry, kept so that an interrupted round can be run again from it."""

from __future__ import annotations

import itertools
import operator
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _writes
from reknit._basics._errors import Stranded
from reknit._basics._small_tensors import Packer
from reknit._distributed import _ddp

from . import _codec, _gradients
from ._module_settings import ModuleSettings
from ._state import State, Stateful, load_exactly, put_buffer, state_of

# A registered object with more tensor bytes than this is not copied outright at each step.
SMALL_BYTES = 1 << 20
_PLAIN = {Tensor, float, int, bool, type(None)}
_WAY_OUT = (
    'before the commit point, which cannot be undone; move that after it, or use Job(commit="end")'
)


def _write(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
        tensor.detach().copy_(value)
    else:
        tensor.data = value.clone()


def _is_flat(setting: object) -> bool:
    """Whether `_settings_of` copies all of it."""
    items = setting if isinstance(setting, (list, tuple)) else []
    kinds = set(map(type, items))
    return type(setting) in {*_PLAIN, str, list, tuple} and kinds <= {*_PLAIN, str} - {Tensor}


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
            _write(self._tensor, saved)


class _Values:
    """What many tensors held. Small ones are copied, which costs less than to watch them."""

    def __init__(self, state: State, owner: str, tensors: list[Tensor], must_copy: bool) -> None:
        self._owner, self._tensors = owner, tensors
        self._packer = state.packers.setdefault(f"{owner} {must_copy}", Packer(must_copy))
        self._small, self._versions = self._packer.pack(tensors), _torch.tensors.versions(tensors)
        self._others = [_Value(tensors[at], must_copy) for at in self._small.others]

    def unpacked(self) -> list[Tensor]:
        return [self._tensors[at] for at in self._small.others]

    def has_changed(self) -> bool:
        is_same = _torch.tensors.versions(self._tensors) == self._versions
        return not is_same or any(value.has_changed() for value in self._others)

    def put_back(self) -> None:
        if not self._small.is_surely_equal(self._packer.pack(self._tensors)):
            for at, value in self._small.values():
                _write(self._tensors[at], value)
        for other in self._others:
            other.put_back(self._owner)


class _Buffers:
    def __init__(self, state: State, modules: list[nn.Module]) -> None:
        # Flat lists, since a tuple for each would have Python's collector run in every step.
        self._modules = modules
        holders = list(map(_torch.tensors.own_buffers, modules))
        self._counts = list(map(len, holders))
        self._names = [name for holder in holders if holder for name in holder.keys()]  # noqa: SIM118
        self._held = _torch.tensors.buffers_in(modules)
        self._tensors = [buffer for buffer in self._held if buffer is not None]
        self._small = state.packers.setdefault("buffers", Packer(True)).pack(self._tensors)
        self._others = {at: self._tensors[at].detach().clone() for at in self._small.others}

    def put_back(self) -> None:
        each = itertools.chain(self._small.values(), self._others.items())
        values = {id(self._tensors[at]): value for at, value in each}
        modules = itertools.chain.from_iterable(map(itertools.repeat, self._modules, self._counts))
        for module, name, buffer in zip(modules, self._names, self._held, strict=True):
            put_buffer(module, name, buffer, values.get(id(buffer)))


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


class _KeptOptimizer:
    """One whose state is only tensors and numbers for each parameter, as nearly all are."""

    def __init__(self, state: State, name: str, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = list(optimizer.state)
        self._entries = list(map(dict.copy, optimizer.state.values()))
        values = itertools.chain.from_iterable(map(dict.values, self._entries))
        tensors = [value for value in values if type(value) is Tensor]
        self._values = _Values(state, repr(name), tensors, must_copy=True)

    @staticmethod
    def serves(target: Stateful) -> TypeGuard[torch.optim.Optimizer]:
        if not (
            isinstance(target, torch.optim.Optimizer) and _torch.tensors.has_plain_state(target)
        ):
            return False
        entries = target.state.values()
        values = itertools.chain.from_iterable(map(dict.values, entries))
        settings = (
            it for group in target.param_groups for key, it in group.items() if key != "params"
        )
        are_dicts = set(map(type, entries)) <= {dict}
        return are_dicts and set(map(type, values)) <= _PLAIN and all(map(_is_flat, settings))

    def is_unwritten(self) -> bool:
        return not self._values.has_changed()

    def restore(self) -> None:
        self._values.put_back()
        self._optimizer.state.clear()
        self._optimizer.state.update(
            zip(self._parameters, map(dict.copy, self._entries), strict=True)
        )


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
        self._structure = state.replaced_modules.models.structure()
        newcomers = state.replaced_modules.newcomers(self._structure)
        self._modules = state.modules + newcomers
        self._training = list(map(operator.attrgetter("training"), self._modules))
        settings = state.module_settings, ModuleSettings(newcomers)
        self._module_settings = [(it, it.read()) for it in settings]
        self._buffers = _Buffers(state, self._modules)
        self._parameters = parameters = state.parameters()
        self._requires_grad = list(map(operator.attrgetter("requires_grad"), parameters))
        new: list[Any] = list(filter(_codec.is_tensor, _torch.tensors.parameters_in(newcomers)))
        self._values = _Values(state, "a parameter", parameters + new, must_copy=whole)
        self._samples = None if whole else state.samples.take(self._values.unpacked())
        dropped = state.gradients.droppable()
        doubtful = set() if whole else state.gradients.doubtful()
        # By the ids of their parameters.
        self._gradients: dict[int, _Gradient] = {}
        self._had_dense: set[int] = set()
        for parameter in parameters:
            if (grad := parameter.grad) is None:
                continue
            if (key := id(parameter)) not in dropped:
                self._gradients[key] = _Gradient(parameter, grad, key in doubtful)
            elif not grad.is_sparse:
                self._had_dense.add(key)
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
        self._kept = [
            _KeptOptimizer(state, name, it) if _KeptOptimizer.serves(it) else _Kept(name, it, whole)
            for name, it in kept
        ]

    def look_at_gradients(self, is_before_backward: bool) -> None:
        for grad in self._gradients.values() if self._has_doubts else ():
            grad.look(is_before_backward)

    def _has_same_samples(self) -> bool:
        if not self._samples:
            return True
        present = self._state.samples.take(self._values.unpacked())
        return all(map(torch.equal, self._samples, present))

    def is_unwritten(self) -> bool:
        return not self._values.has_changed() and all(kept.is_unwritten() for kept in self._kept)

    def changed_settings(self) -> set[str]:
        changed = self._state.replaced_modules.changed_since(self._structure)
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
        self._state.replaced_modules.models.put_back(self._structure)
        for module, training in zip(self._modules, self._training, strict=True):
            module.training = training
        for module_settings, values in self._module_settings:
            module_settings.write(values)
        self._buffers.put_back()
        self._values.put_back()
        ddps = _ddp.instances()
        for parameter, requires_grad in zip(self._parameters, self._requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
            saved = (
                grad.saved(has_zeros)
                if (grad := self._gradients.get(id(parameter)))
                else _gradients.blank(parameter, has_zeros and id(parameter) in self._had_dense)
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
