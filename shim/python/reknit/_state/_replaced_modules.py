"""The modules that the loop has put into a model or taken out, such as another activation.

No ``state_dict`` has them, and since gradients are averaged, no weight would show that one differs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, TypeAlias

from torch import nn

from reknit._native import UsageError
from reknit._torch.tensors import own_children

from ._module_descriptions import Reader, Writer, settings_of, text_of
from ._structure import Models, Structure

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

    def newcomers(self, present: Structure) -> list[nn.Module]:
        """Those that have come into the models since set-up."""
        if present is self._first:
            return []
        return [node.module for key, node in present.items() if key not in self._first]

    def changes(self) -> dict[str, str]:
        """For people, what is now in each place in which set-up had something else."""
        found = {}
        for key, node in self._first.items():
            before, present = node.children, dict(own_children(node.module).items())
            for name in before | present if isinstance(node.module, _LISTS) else before:
                old, new = before.get(name), present.get(name)
                if old is not new and text_of(old) != text_of(new):
                    found[f"the module {self._paths[key]}.{name}"] = text_of(new)
        return found

    def changed_since(self, structure: Structure) -> set[str]:
        """For people, the modules that have other children."""
        paths = (self._paths.get(key, "a new one") for key in self.models.changed(structure))
        return {f"the modules in {path}" for path in paths}

    def state_dict(self) -> dict[str, Any]:
        return self._describe()[0]

    def obstacle(self) -> str | None:
        """Why a new worker could not load this state, if it could not."""
        has_newcomers = self.newcomers(self.models.structure())
        return next(iter(self._describe()[1]), None) if has_newcomers else None

    def _describe(self) -> tuple[dict[str, Any], list[str]]:
        if not (changed := self.models.changed(self._first)):
            return {}, []
        names = {id(module): name for name, module in self._known.items()} | self._paths
        keys = (self._first.keys() ^ self.models.structure().keys()) & names.keys()
        moved = {name: self._known[name] for name in sorted(names[key] for key in keys)}
        writer = Writer(self._known, names)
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
            "moved": {name: [it.state_dict(), settings_of(it)] for name, it in moved.items()},
        }, writer.obstacles

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parents = state.get("parents", {})
        for key, node in self._first.items():
            if self._paths[key] not in parents:
                node.put_back()
        if not parents:
            return
        reader = Reader(self._known)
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


def _other_class(path: str, kind: str) -> str:
    return (
        f"the loop has turned {path} into a {kind}, which a new worker cannot do; "
        "do that before the loop"
    )


def _by_path(roots: Named) -> dict[str, nn.Module]:
    each = (root.named_modules(prefix=name, remove_duplicate=False) for name, root in roots)
    return {path: module for named in each for path, module in named}
