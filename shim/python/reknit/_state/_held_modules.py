"""Modules that a framework's objects hold beside the model, such as an average of its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from reknit._basics._errors import JoinRefused

from . import _codec, _forgotten
from ._state import State


def _form(module: nn.Module) -> Any:
    return type(module), [(name, it.shape) for name, it in module.named_parameters()]


class HeldModules:
    """One that training has made is made for a joiner too, if it is a copy of part of the model."""

    def __init__(self, state: State, holders: Mapping[str, object]) -> None:
        self._state, self._holders = state, holders
        # Each one that has been seen, and samples of it if set-up has made it.
        self._known: dict[str, tuple[nn.Module, list[int] | None]] = {}
        self._left_out: dict[int, nn.Module] = {}

    def _each(self) -> Iterator[tuple[str, nn.Module]]:
        for owner, holder in self._holders.items():
            for name, it in vars(holder).items():
                if issubclass(type(it), nn.Module) and id(it) not in self._left_out:
                    yield f"{owner}/{name}", it

    def _put(self, key: str, module: nn.Module | None) -> None:
        owner, _, name = key.rpartition("/")
        vars(self._holders[owner])[name] = module

    def take_in(self, are_of_set_up: bool = False) -> None:
        """Makes state of those that are new."""
        state = self._state
        for key, module in list(self._each()):
            if key in self._known and self._known[key][0] is module:
                continue
            ours = set(map(id, (*state.modules, *state.parameters())))
            is_the_models = not ours.isdisjoint(map(id, (module, *module.parameters())))
            # One that cannot be sent, such as a quantized teacher, is not trained either.
            if is_the_models or not _codec.can_encode(module.state_dict()):
                self._left_out[id(module)] = module
                continue
            self._known[key] = module, _forgotten.sample(module) if are_of_set_up else None
            state.found[key] = module
            state.other_modules.watch(key.replace("/", "."), module)

    def keep(self) -> Any:
        return dict(self._each())

    def restore(self, kept: Any) -> None:
        for key, _ in list(self._each()):
            self._put(key, kept.get(key))

    def state_dict(self) -> dict[str, Any]:
        """How to make those that training has made. The state has their tensors."""
        self.take_in()
        late = ((key, module) for key, (module, first) in self._known.items() if first is None)
        return {key: self._recipe(module) for key, module in late}

    def _recipe(self, module: nn.Module) -> list[Any]:
        alike = (at for at, it in enumerate(self._state.modules) if type(it) is type(module))
        model = next((at for at in alike if _form(self._state.modules[at]) == _form(module)), None)
        trained = [parameter.requires_grad for parameter in module.parameters()]
        return [model, trained, [it.training for it in module.modules()]]

    def load_state_dict(self, recipes: dict[str, Any]) -> None:
        for key, (model, trained, modes) in recipes.items():
            is_late = key not in self._known and key.rpartition("/")[0] in self._holders
            if is_late and model is None:
                raise JoinRefused(
                    f"training has made the module {key.replace('/', '.')}, which a new worker "
                    "lacks; make it before training begins"
                )
            if is_late and model is not None:
                self._put(key, module := copy.deepcopy(self._state.modules[model]))
                for parameter, flag in zip(module.parameters(), trained, strict=True):
                    parameter.requires_grad_(flag)
                for it, mode in zip(module.modules(), modes, strict=True):
                    it.training = mode
        self.take_in()

    def changes(self) -> dict[str, Any]:
        """For a restart, which has only the framework's checkpoint otherwise."""
        recipes, each = self.state_dict(), self._known.items()
        return {
            key: [recipes.get(key), module.state_dict()]
            for key, (module, first) in each
            if first != _forgotten.sample(module)
        }

    def load_changes(self, changes: dict[str, Any]) -> None:
        self.load_state_dict({key: recipe for key, (recipe, _) in changes.items() if recipe})
        for key in changes.keys() & self._known.keys():
            self._known[key][0].load_state_dict(changes[key][1])
