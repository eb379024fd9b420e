"""Finds state that the script has left out of the Job's dict."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit._basics import _frames

from . import _codec, _fingerprint

# In the order of their making, which is the same in every worker.
_made: list[weakref.ref[Any]] = []


def install() -> None:
    """Not every subclass calls ``__init__``, but all come through ``__new__``."""

    def make(kind: type, *_args: Any, **_options: Any) -> Any:
        made: Any = object.__new__(kind)
        _made[:] = [reference for reference in _made if reference() is not None]
        _made.append(weakref.ref(made))
        return made

    for kind in (Optimizer, LRScheduler, GradScaler):
        kind.__new__ = staticmethod(make)  # type: ignore[assignment]


def newest() -> object:
    """It changes whenever another is made."""
    return _made[-1] if _made else None


def alive() -> list[Any]:
    """Every optimizer, scheduler and scaler."""
    return [made for reference in _made if (made := reference()) is not None]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def among(candidates: Iterable[Any], known: list[Any], parameters: list[Tensor]) -> dict[str, Any]:
    """Those that bear on `parameters` and are not `known`, by names that all workers give them."""
    ours = set(map(id, parameters))
    found: list[Any] = []
    for made in candidates:
        optimizer = made if isinstance(made, Optimizer) else getattr(made, "optimizer", None)
        if isinstance(made, GradScaler):
            matters = made.is_enabled()
        else:
            matters = optimizer is not None and not ours.isdisjoint(
                map(id, parameters_of(optimizer))
            )
        if matters and not any(_is_same(made, other) for other in known + found):
            found.append(made)
    counts: Counter[str] = Counter()
    named = {}
    for made in found:
        kind = type(made).__name__
        counts[kind] += 1
        named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = made
    return named


def _is_same(one: Any, other: Any) -> bool:
    """A framework's optimizer may only wrap PyTorch's."""
    are_optimizers = isinstance(one, Optimizer) and isinstance(other, Optimizer)
    return one is other or (are_optimizers and one.state is other.state)


class Sendable:
    """A scheduler without the attributes that cannot be sent, such as a function or arguments."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, state = scheduler, scheduler.state_dict()
        self._left_out = {key for key, value in state.items() if not _codec.can_encode(value)}

    def state_dict(self) -> dict[str, Any]:
        return {k: v for k, v in self.scheduler.state_dict().items() if k not in self._left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.scheduler.state_dict() if self._left_out else {}
        self.scheduler.load_state_dict(own | state)


def is_held_by(made: Any, holders: Iterable[object]) -> bool:
    """Whether it is a part of one of `holders`, whose ``state_dict`` then most likely has it."""
    made = made.scheduler if isinstance(made, Sendable) else made
    parts = (part for holder in holders for part in _frames.attributes(holder).values())
    return any(made is it for part in parts for it in (part if type(part) is list else [part]))


class OtherModules:
    """The script's modules that are no part of the state, such as a teacher or an average of the
    weights. One counts as state once it is seen to change."""

    def __init__(self, known: Iterable[Tensor]) -> None:
        self._watched: dict[str, tuple[weakref.ref[nn.Module], list[int]]] = {}
        ours = set(map(id, known))
        for name, module in modules_of_the_script():
            own = _tensors_of(module)
            if own and ours.isdisjoint(map(id, own)):
                ours.update(map(id, own))
                self.watch(name, module)

    def watch(self, name: str, module: nn.Module) -> None:
        if not any(reference() is module for reference, _ in self._watched.values()):
            self._watched[f"the module `{name}`"] = weakref.ref(module), sample(module)

    def all(self) -> dict[str, nn.Module]:
        modules = {name: reference() for name, (reference, _) in self._watched.items()}
        return {name: module for name, module in modules.items() if module is not None}

    def changed(self, known: Container[str]) -> dict[str, nn.Module]:
        """Of those that are not `known` to."""
        others = ((name, module) for name, module in self.all().items() if name not in known)
        return {name: it for name, it in others if sample(it) != self._watched[name][1]}

    def digests_in_turn(self, turn: int, found: dict[str, Any]) -> dict[str, int]:
        """Of one parameter of each module that has changed, which is thereby `found`."""
        digests = {}
        for name, module in self.all().items():
            parameters = list(filter(_codec.is_tensor, module.parameters()))
            if parameters:
                at = turn % len(parameters)
                digest = _sample_of([parameters[at]])[0]
                if name in found or [digest] != self._watched[name][1][at : at + 1]:
                    found[name], digests[name] = module, digest
        return digests


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return list(filter(_codec.is_tensor, (*module.parameters(), *module.buffers())))


def sample(module: nn.Module) -> list[int]:
    return _sample_of(_tensors_of(module))


def _sample_of(tensors: list[Tensor]) -> list[int]:
    return _fingerprint.digests(_fingerprint.flat(it)[:256] for it in tensors)


def modules_of_the_script() -> Iterator[tuple[str, nn.Module]]:
    return ((name, it) for name, it in _frames.variables() if issubclass(type(it), nn.Module))
