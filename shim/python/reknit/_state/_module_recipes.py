"""A module without its children, as its class, attributes and parameters. No constructor is run."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from reknit._torch.tensors import own_attributes, own_children, own_parameters, parameters_in

from . import _codec


class Recipes:
    """What cannot be sent, such as a hook or a function, is copied from one of the `known` modules
    that has the same. Those are the ones that every worker has, by their names."""

    def __init__(self, known: Mapping[str, nn.Module]) -> None:
        self._known = dict(known)
        self._their_parameters = set(map(id, parameters_in(self._known.values()))) - {id(None)}

    def knows(self, module: nn.Module | None) -> bool:
        return any(module is it for it in self._known.values())

    def of(self, module: nn.Module) -> dict[str, Any] | None:
        """None if no known module has what it takes, or if it shares a parameter with one."""
        attributes, parameters = own_attributes(module), dict(own_parameters(module).items())
        sent = {name: it for name, it in attributes.items() if _codec.can_encode(it)}
        rest = {name: it for name, it in attributes.items() if name not in sent}
        of_its_class = (it for it in self._known.items() if type(it[1]) is type(module))
        like = next((name for name, it in of_its_class if rest and _has_all(it, rest)), None)
        is_apart = self._their_parameters.isdisjoint(map(id, parameters.values()))
        if (rest and not like) or not is_apart or not _codec.can_encode(parameters):
            return None
        return {
            "class": _name(type(module)),
            "like": like,
            "attributes": sent,
            "parameters": {
                name: None if it is None else [it, it.requires_grad]
                for name, it in parameters.items()
            },
        }

    def make(self, recipe: dict[str, Any], spare: nn.Module | None) -> nn.Module | None:
        """Out of `spare` if that fits, since the script may hold it. None if this worker cannot."""
        present = None if spare is None or self.knows(spare) else self.of(spare)
        fits = present and all(present[key] == recipe[key] for key in ("class", "like"))
        module = spare if fits else _blank(recipe, self._known)
        if module is not None:
            vars(module).update(recipe["attributes"])
            own = own_parameters(module)
            for name, it in recipe["parameters"].items():
                own[name] = it and _parameter(own.get(name), *it)
        return module


def _blank(recipe: dict[str, Any], known: Mapping[str, nn.Module]) -> nn.Module | None:
    if recipe["like"]:
        like = known.get(recipe["like"])
        left_out = () if like is None else (own_children(like), own_parameters(like))
        return copy.deepcopy(like, {id(it): {} for it in left_out})
    kinds = {kind for kind in _subclasses(nn.Module) if _name(kind) == recipe["class"]}
    if len(kinds) != 1:
        return None
    module = object.__new__(kinds.pop())
    nn.Module.__init__(module)
    return module


def _parameter(present: nn.Parameter | None, value: Tensor, requires_grad: bool) -> nn.Parameter:
    if present is None or (present.shape, present.dtype) != (value.shape, value.dtype):
        return nn.Parameter(value, requires_grad)
    present.detach().copy_(value)
    present.requires_grad = requires_grad
    return present


def _has_all(module: nn.Module, attributes: dict[str, Any]) -> bool:
    with contextlib.suppress(Exception):  # Some have no answer to ==, as a list of tensors.
        own = vars(module)
        return all(_unbound(own[name]) == _unbound(it) for name, it in attributes.items())
    return False


def _unbound(value: Any) -> Any:
    """A module may keep its own method, wrapped, as a metric of torchmetrics does."""
    return getattr(inspect.unwrap(value), "__func__", value) if callable(value) else value


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
