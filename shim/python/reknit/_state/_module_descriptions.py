"""The children of a module as plain values, and back: each by its name, or else by its recipe."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from reknit._native import UsageError
from reknit._torch.tensors import own_children

from . import _fingerprint
from ._metric_recipes import is_a_metric
from ._module_recipes import Recipes
from ._structure import Children, put_children


class Writer:
    """A module is named if every worker has it, or if it has had a place already."""

    def __init__(self, known: Mapping[str, nn.Module], names: dict[int, str]) -> None:
        self._known, self._names, self._recipes = known, dict(names), Recipes(known)
        self.obstacles: list[str] = []

    def inside(self, parent: nn.Module, path: str) -> dict[str, Any]:
        each = own_children(parent).items()
        return {name: None if it is None else self._one(it, f"{path}.{name}") for name, it in each}

    def _one(self, module: nn.Module, path: str) -> dict[str, Any]:
        described: dict[str, Any] = {"text": text_of(module)}
        # A worker that cannot make one goes without it. No weight depends on it, and a script
        # that makes it late mostly makes it again for each evaluation.
        if is_optional := is_a_metric(module):
            described["is a metric"] = True
        if name := self._names.get(id(module)):
            return described | {"name": name}
        if recipe := self._recipes.of(module):
            self._names[id(module)] = _new_name(path)
            return described | {"recipe": recipe, "children": self.inside(module, path)}
        if is_optional:
            return described
        self.obstacles.append(_cannot_make(path, described["text"]))
        return described | {"is none of": _like(self._known, described["text"])}


class Reader:
    def __init__(self, known: Mapping[str, nn.Module]) -> None:
        self._known, self._named, self._recipes = known, dict(known), Recipes(known)
        self._made: set[int] = set()

    def fill(self, parent: nn.Module, path: str, described: dict[str, Any]) -> None:
        children: Children = {}
        for name, it in described.items():
            present, place = own_children(parent).get(name), f"{path}.{name}"
            module = it and self._one(it, place, None if id(present) in self._made else present)
            if it is None or module is not None:
                children[name] = module
            elif "is a metric" not in it:
                raise UsageError(_cannot_make(place, it["text"]))
            elif present is not None:
                children[name] = present
        put_children(parent, children)

    def _one(
        self, described: dict[str, Any], path: str, spare: nn.Module | None
    ) -> nn.Module | None:
        module = self._named.get(described.get("name", ""))
        if recipe := described.get("recipe"):
            module = self._recipes.make(recipe, spare)
            if module is not None:
                self._named[_new_name(path)] = module
                self._made.add(id(module))
                self.fill(module, path, described["children"])
        if module is not None or "is none of" not in described:
            return module
        # This worker's own loop may have made it too, or the script may now make it in set-up.
        if not self._recipes.knows(spare) and text_of(spare) == described["text"]:
            return spare
        added = set(_like(self._known, described["text"])) - set(described["is none of"])
        return self._known[added.pop()] if len(added) == 1 else None


def _like(known: Mapping[str, nn.Module], text: str) -> list[str]:
    return [name for name, module in known.items() if text_of(module) == text]


def _new_name(path: str) -> str:
    return f"the new {path}"


def _cannot_make(path: str, text: str) -> str:
    return (
        f"the loop has put {text} at {path}, which a new worker cannot make; "
        "make that module before the loop, and keep it in a variable"
    )


def _floats(module: nn.Module) -> Iterator[tuple[str, float]]:
    each = sorted(vars(module).items())
    return ((name, it) for name, it in each if isinstance(it, float) and not name.startswith("_"))


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {"training": module.training, **dict(_floats(module))}


def text_of(module: nn.Module | None) -> str:
    """With those inside it. A checksum stands for what is too long for a message."""
    parts = (
        f"{type(part).__name__}({', '.join(f'{name}={it}' for name, it in _floats(part))})"
        for part in (() if module is None else module.modules())
    )
    text = ", ".join(parts) or "nothing"
    return textwrap.shorten(text, 200, placeholder=f" ... (#{_fingerprint.of_values(text):x})")
