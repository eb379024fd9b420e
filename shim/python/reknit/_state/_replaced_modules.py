"""The modules that the loop has put into a model or taken out, such as another activation.

No ``state_dict`` has them, and since gradients are averaged, no weight would show that one differs.
"""

from __future__ import annotations

import textwrap
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import nn

from reknit._native import UsageError
from reknit._torch.tensors import own_children

from ._module_recipes import Recipes
from ._structure import Children, Models, Structure, put_children

Named: TypeAlias = Iterable[tuple[str, nn.Module]]
# A module in a new place of one of these is called. Elsewhere it may be one rank's cache.
_LISTS = nn.Sequential, nn.ModuleList


class ReplacedModules:
    def __init__(self, models: Named, others: Named) -> None:
        """`others` are the rest of the script's modules, which the loop may put into a model."""
        models = list(models)
        self.models = Models(model for _, model in models)
        self._known = weakref.WeakValueDictionary(_by_path([*others, *models]))
        self._paths = {id(it): path for path, it in reversed(_by_path(models).items())}
        self._first = self.models.structure()

    def newcomers(self) -> list[nn.Module]:
        """Those that have come into the models."""
        if (present := self.models.structure()) is self._first:
            return []
        return [node.module for key, node in present.items() if key not in self._first]

    def changes(self) -> dict[str, str]:
        """For people, what is now in each place in which set-up had something else."""
        found = {}
        for key, node in self._first.items():
            before, present = node.children, dict(own_children(node.module).items())
            for name in before | present if isinstance(node.module, _LISTS) else before:
                old, new = before.get(name), present.get(name)
                if old is not new and _text(old) != _text(new):
                    found[f"the module {self._paths[key]}.{name}"] = _text(new)
        return found

    def changed_since(self, structure: Structure) -> set[str]:
        """For people, the modules that have other children."""
        nodes = structure.items() if structure is not self.models.structure() else ()
        paths = (self._paths.get(key, "a new one") for key, node in nodes if node.has_changed())
        return {f"the modules in {path}" for path in paths}

    def state_dict(self) -> dict[str, Any]:
        return self._describe()[0]

    def obstacle(self) -> str | None:
        """Why a new worker could not load this state, if it could not."""
        return next(iter(self._describe()[1]), None) if self.newcomers() else None

    def _describe(self) -> tuple[dict[str, Any], list[str]]:
        changed = {key: node for key, node in self._first.items() if node.has_changed()}
        if not changed:
            return {}, []
        names = {id(module): name for name, module in self._known.items()} | self._paths
        keys = (self._first.keys() ^ self.models.structure().keys()) & names.keys()
        moved = {name: self._known[name] for name in sorted(names[key] for key in keys)}
        writer = _Writer(self._known, names)
        parents = {names[key]: node.module for key, node in changed.items()}
        parents |= {name: it for name, it in moved.items() if id(it) not in self._first}
        for key, node in changed.items():
            if type(node.module) is not node.kind:
                writer.obstacles.append(_other_class(names[key], type(node.module).__name__))
        return {
            "parents": {
                name: {"class": type(it).__name__, "children": writer.inside(it, name)}
                for name, it in parents.items()
            },
            # The modules of set-up's that have left the models, or have come in.
            "moved": {name: [it.state_dict(), _settings(it)] for name, it in moved.items()},
        }, writer.obstacles

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parents = state.get("parents", {})
        for key, node in self._first.items():
            if self._paths[key] not in parents:
                node.put_back()
        reader = _Reader(self._known)
        for name, described in parents.items():
            if (parent := self._known.get(name)) is None:
                raise UsageError(f"the loop has changed {name}, which set-up does not make here")
            if described["class"] != type(parent).__name__:
                raise UsageError(_other_class(name, described["class"]))
            reader.fill(parent, name, described["children"])
        for name, (tensors, settings) in state.get("moved", {}).items():
            if name in self._known:
                self._known[name].load_state_dict(tensors)
                vars(self._known[name]).update(settings)


class _Writer:
    """A module is named if every worker has it, or if it has had a place already."""

    def __init__(self, known: Mapping[str, nn.Module], names: dict[int, str]) -> None:
        self._known, self._names, self._recipes = known, dict(names), Recipes(known)
        self.obstacles: list[str] = []

    def inside(self, parent: nn.Module, path: str) -> dict[str, Any]:
        each = own_children(parent).items()
        return {name: None if it is None else self._one(it, f"{path}.{name}") for name, it in each}

    def _one(self, module: nn.Module, path: str) -> dict[str, Any]:
        described: dict[str, Any] = {"text": _text(module)}
        if name := self._names.get(id(module)):
            return described | {"name": name}
        if recipe := self._recipes.of(module):
            self._names[id(module)] = _new_name(path)
            return described | {"recipe": recipe, "children": self.inside(module, path)}
        # No weight depends on it, and a script that makes it late makes it for each evaluation.
        if any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__):
            return described | {"is a metric": True}
        self.obstacles.append(_cannot_make(path, described["text"]))
        return described | {"is none of": _like(self._known, described["text"])}


class _Reader:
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
        if not self._recipes.knows(spare) and _text(spare) == described["text"]:
            return spare
        added = set(_like(self._known, described["text"])) - set(described["is none of"])
        return self._known[added.pop()] if len(added) == 1 else None


def _like(known: Mapping[str, nn.Module], text: str) -> list[str]:
    return [name for name, module in known.items() if _text(module) == text]


def _new_name(path: str) -> str:
    return f"the new {path}"


def _cannot_make(path: str, text: str) -> str:
    return (
        f"the loop has put {text} at {path}, which a new worker cannot make; "
        "make that module before the loop, and keep it in a variable"
    )


def _other_class(path: str, kind: str) -> str:
    return (
        f"the loop has turned {path} into a {kind}, which a new worker cannot do; "
        "do that before the loop"
    )


def _by_path(roots: Named) -> dict[str, nn.Module]:
    each = (root.named_modules(prefix=name, remove_duplicate=False) for name, root in roots)
    return {path: module for named in each for path, module in named}


def _floats(module: nn.Module) -> Iterator[tuple[str, float]]:
    each = sorted(vars(module).items())
    return ((name, it) for name, it in each if isinstance(it, float) and not name.startswith("_"))


def _settings(module: nn.Module) -> dict[str, Any]:
    return {"training": module.training, **dict(_floats(module))}


def _text(module: nn.Module | None) -> str:
    """With those inside it, as far as a line of a message goes."""
    parts = (
        f"{type(part).__name__}({', '.join(f'{name}={it}' for name, it in _floats(part))})"
        for part in (() if module is None else module.modules())
    )
    return textwrap.shorten(", ".join(parts) or "nothing", 200)
