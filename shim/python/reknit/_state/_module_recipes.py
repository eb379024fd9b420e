"""A module as its class, attributes and parameters, from which another worker makes it again.

No constructor is run. What cannot be sent, such as a hook or a function, is copied from a *known*
module that has the same: one that set-up has made, and that every worker has under one name.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

from torch import Tensor, nn

from reknit._torch.graphs import is_compilers_own
from reknit._torch.tensors import own_attributes, own_parameters, parameters_in

from . import _codec, _metric_recipes

# Of objects inside objects. Further down, two are taken to differ.
_DEEPEST = 16
_WHAT_A_BLANK_HAS = ("class", "like", "reductions", "copied")
# The attributes of these classes are programs, which a checkpoint must not choose.
_RUNS_GRAPHS = re.compile(r"torch\.(fx|export|jit|_)")


class Recipes:
    """For one state, since it remembers which parameters are tied."""

    def __init__(self, known: Mapping[str, nn.Module]) -> None:
        self._known = dict(known)
        self._their_parameters = set(map(id, parameters_in(self._known.values()))) - {id(None)}
        # By the ids of the tensors that were sent.
        self._made: dict[int, nn.Parameter] = {}
        self._class_named = functools.cache(_class_named)

    def knows(self, module: nn.Module | None) -> bool:
        return any(module is it for it in self._known.values())

    def of(self, module: nn.Module) -> dict[str, Any] | None:
        """Without its children. None if it needs a known module and none fits, or if it shares a
        parameter with one."""
        attributes, parameters = own_attributes(module), dict(own_parameters(module).items())
        sent = {name: it for name, it in attributes.items() if _can_send(it)}
        rest = attributes.keys() - sent
        kind, like = type(module), None
        is_named = self._class_named(_name(kind)) is not None
        reductions = None
        if is_named and rest <= _metric_recipes.FUNCTIONS:
            reductions = _metric_recipes.reductions_of(module)
        if reductions is None and (rest or not is_named):
            alike = (it for it in self._known.items() if type(it[1]) is kind)
            needed = rest - _made_by_each_copy(module)
            like = next((n for n, it in alike if _Likeness(module, it).holds_for(needed)), None)
            if like is None:
                return None
        is_apart = self._their_parameters.isdisjoint(map(id, parameters.values()))
        if not (is_apart and _codec.can_encode(parameters)):
            return None
        return {
            "class": _name(kind),
            "like": like,
            "reductions": reductions,
            "copied": sorted(rest),
            "attributes": sent,
            "parameters": {
                name: None if it is None else [it, it.requires_grad]
                for name, it in parameters.items()
            },
        }

    def make(self, recipe: dict[str, Any], spare: nn.Module | None) -> nn.Module | None:
        """Out of `spare` if that fits, since the script may hold it. None if this worker cannot."""
        present = None if spare is None or self.knows(spare) else self.of(spare)
        fits = present and all(present[key] == recipe[key] for key in _WHAT_A_BLANK_HAS)
        if (module := spare if fits else self._blank(recipe)) is None:
            return None
        for name in own_attributes(module).keys() - recipe["copied"]:
            del vars(module)[name]
        vars(module).update(recipe["attributes"])
        own = own_parameters(module)
        made = {
            n: it and self._parameter(own.get(n), *it) for n, it in recipe["parameters"].items()
        }
        own.clear()
        own.update(made)
        return module

    def _blank(self, recipe: dict[str, Any]) -> nn.Module | None:
        if (like := self._known.get(recipe["like"])) is not None:
            # PyTorch copies no tensor that has a graph, as `weight_norm` leaves one.
            values = (it for part in like.modules() for it in vars(part).values())
            results = (it for it in values if isinstance(it, Tensor) and not it.is_leaf)
            return copy.deepcopy(like, {id(it): it.detach().clone() for it in results})
        if recipe["like"] or (kind := self._class_named(recipe["class"])) is None:
            return None
        module = object.__new__(kind)
        nn.Module.__init__(module)
        if recipe["reductions"] is not None:
            _metric_recipes.give_functions(module, recipe["reductions"])
        return module

    def _parameter(self, own: nn.Parameter | None, value: Tensor, is_trained: bool) -> nn.Parameter:
        if id(value) not in self._made:
            is_taken = any(own is it for it in self._made.values())
            if own is None or is_taken or (own.shape, own.dtype) != (value.shape, value.dtype):
                own = nn.Parameter(value, is_trained)
            else:
                own.detach().copy_(value)
                own.requires_grad = is_trained
            self._made[id(value)] = own
        return self._made[id(value)]


def _can_send(value: object) -> bool:
    """A list of a module's own parameters, as an LSTM keeps, must go on holding those."""
    has_parameters = type(value) is list and any(isinstance(it, nn.Parameter) for it in value)
    return not has_parameters and _codec.can_encode(value)


def _made_by_each_copy(module: nn.Module) -> set[str]:
    """The attributes that its class leaves out of a copy, and then makes again."""
    with contextlib.suppress(RuntimeError):  # One with a parametrization does not say.
        return set(vars(module)) - set(cast(Any, module).__getstate__())
    return set()


class _Likeness:
    """Whether what one module holds could be a deep copy of what another holds."""

    def __init__(self, one: nn.Module, other: nn.Module) -> None:
        self._modules = one, other
        self._places = [
            {id(part): at for at, part in enumerate((*it.modules(), *it.parameters()))}
            for it in self._modules
        ]

    def holds_for(self, names: set[str]) -> bool:
        one, other = map(vars, self._modules)
        return all(name in other and self._are_alike(one[name], other[name], 0) for name in names)

    def _are_alike(self, one: Any, other: Any, depth: int) -> bool:
        if isinstance(one, (nn.Module, nn.Parameter)):
            return self._places[0].get(id(one), -1) == self._places[1].get(id(other))
        if type(one) is not type(other) or depth > _DEEPEST:
            return False
        if isinstance(one, Tensor):
            return one.device == other.device and one.equal(other)
        if isinstance(one, Mapping):
            one, other = list(one.items()), list(other.items())
        if isinstance(one, (list, tuple)):
            each = (self._are_alike(a, b, depth + 1) for a, b in zip(one, other, strict=False))
            return len(one) == len(other) and all(each)
        if one is other or is_compilers_own(one):
            return True
        with contextlib.suppress(Exception):  # It cannot be copied, or is a function.
            parts = (it.__reduce_ex__(4) for it in (one, other))
            return (one == other) is True or self._are_alike(next(parts), next(parts), depth + 1)
        return False


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _class_named(name: str) -> type[nn.Module] | None:
    """Among those that are there already, if just one has that name."""
    kinds = {kind for kind in _subclasses(nn.Module) if _name(kind) == name}
    return kinds.pop() if len(kinds) == 1 and not _RUNS_GRAPHS.match(name) else None


def _subclasses(kind: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
