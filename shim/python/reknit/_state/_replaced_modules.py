"""The modules that the loop has put into a model or taken out, such as another activation.

No ``state_dict`` has them, and since gradients are averaged, no weight would show that one differs.
"""

from __future__ import annotations

import textwrap
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from torch import nn

from reknit._native import UsageError
from reknit._torch.tensors import ModuleTree, are_same, own_children

from ._module_recipes import Recipes

Children: TypeAlias = dict[str, nn.Module | None]
Named: TypeAlias = Iterable[tuple[str, nn.Module]]
# Each module of the models with its children, by its id.
Structure: TypeAlias = dict[int, tuple[nn.Module, Children]]
# A module in a new place of one of these is called. Elsewhere it may be a cache.
_LISTS = nn.Sequential, nn.ModuleList


class ReplacedModules:
    def __init__(self, models: Named, others: Named) -> None:
        """`others` are the rest of the script's modules, which the loop may put into a model."""
        models = list(models)
        self._trees = [(ModuleTree(), model) for _, model in models]
        self._named = weakref.WeakValueDictionary(_by_path([*others, *models]))
        inside = _by_path(models)
        self._paths = {id(it): path for path, it in reversed(inside.items())}
        self._walked: list[list[nn.Module]] = []
        self._first = self._structure = _structure_of(inside.values())
        # A module takes the place of such an attribute, and gives it back.
        self._blanks = {
            key: [name for name, value in vars(module).items() if value is None]
            for key, (module, _) in self._first.items()
        }
        # As of the last `read`: the modules that have come into the models.
        self.newcomers: list[nn.Module] = []

    def read(self) -> Structure:
        """While no module changes, it gives the same object, and runs no Python for each."""
        walked = [tree.below(model) for tree, model in self._trees]
        if not are_same(walked, self._walked):
            self._walked = walked
            self._structure = _structure_of(module for found in walked for module in found)
            each = self._structure.items()
            self.newcomers = [module for key, (module, _) in each if key not in self._first]
        return self._structure

    def write(self, structure: Structure) -> None:
        for module, children in structure.values() if structure is not self.read() else ():
            self._put(module, children)

    def _put(self, parent: nn.Module, children: Children) -> None:
        if _has(parent, children):
            return
        own, attributes = own_children(parent), vars(parent)
        attributes |= {name: None for name in self._blanks.get(id(parent), ()) if name in own}
        for name in children:
            attributes.pop(name, None)
        own.clear()
        own.update(children)

    def changes(self, since: Structure | None = None) -> dict[str, str]:
        """For people, what is now in each place that had something else, by default in set-up."""
        found = {}
        for key, (parent, before) in (since or self._first).items():
            present = dict(own_children(parent).items())
            for name in before | present if isinstance(parent, _LISTS) else before:
                old, new = before.get(name), present.get(name)
                if old is not new and key in self._paths and _text(old) != _text(new):
                    found[f"the module {self._paths[key]}.{name}"] = _text(new)
        return found

    def state_dict(self) -> dict[str, Any]:
        changed = [it for it, children in self._first.values() if not _has(it, children)]
        if not changed:
            return {}
        recipes = Recipes(self._named)
        names = {id(module): name for name, module in self._named.items()} | self._paths

        def describe(module: nn.Module | None) -> Any:
            if module is None:
                return None
            name = names.get(id(module))
            recipe = None if name else recipes.of(module)
            children = recipe and inside(module)
            return {"text": _text(module), "name": name, "recipe": recipe, "children": children}

        def inside(parent: nn.Module) -> dict[str, Any]:
            return {name: describe(child) for name, child in own_children(parent).items()}

        keys = (self._first.keys() ^ self.read().keys()) & names.keys()
        moved = {name: self._named[name] for name in sorted(names[key] for key in keys)}
        return {
            "children": {names[id(parent)]: inside(parent) for parent in changed},
            # The modules of set-up's that have left the models, or have come in.
            "moved": {name: [it.state_dict(), _settings(it)] for name, it in moved.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        described, recipes = state.get("children", {}), Recipes(self._named)
        for key, (parent, first) in self._first.items():
            if (path := self._paths[key]) in described:
                self._fill(parent, path, described[path], recipes)
            else:
                self._put(parent, first)
        for name, (tensors, settings) in state.get("moved", {}).items():
            if name in self._named:
                self._named[name].load_state_dict(tensors)
                vars(self._named[name]).update(settings)

    def _fill(
        self, parent: nn.Module, path: str, described: dict[str, Any], recipes: Recipes
    ) -> None:
        first, children = self._first.get(id(parent)), {}
        for name, it in described.items():
            present = own_children(parent).get(name)
            try:
                children[name] = it and self._make(it, f"{path}.{name}", present, recipes)
            except UsageError:
                may_be_a_cache = first and name not in first[1] and not isinstance(parent, _LISTS)
                if not may_be_a_cache:
                    raise
                children |= {} if present is None else {name: present}
        self._put(parent, children)

    def _make(
        self, described: dict[str, Any], path: str, spare: nn.Module | None, recipes: Recipes
    ) -> nn.Module:
        if described["name"]:
            module = self._named.get(described["name"])
        elif described["recipe"]:
            if (module := recipes.make(described["recipe"], spare)) is not None:
                self._fill(module, path, described["children"], recipes)
        else:
            is_made_here_too = not recipes.knows(spare) and _text(spare) == described["text"]
            module = spare if is_made_here_too else None
        if module is None:
            raise UsageError(
                f"the loop has put {described['text']} at {path}, which a new worker cannot make; "
                "make that module before the loop, and keep it in a variable"
            )
        return module


def _by_path(roots: Named) -> dict[str, nn.Module]:
    each = (root.named_modules(prefix=name, remove_duplicate=False) for name, root in roots)
    return {path: module for named in each for path, module in named}


def _structure_of(modules: Iterable[nn.Module]) -> Structure:
    return {id(module): (module, dict(own_children(module).items())) for module in modules}


def _has(parent: nn.Module, children: Children) -> bool:
    own = own_children(parent)
    return list(own.keys()) == list(children) and are_same([*own.values()], [*children.values()])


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
