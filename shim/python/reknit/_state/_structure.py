"""Which modules the models consist of, at one time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from torch import nn

from reknit._torch.tensors import ModuleTree, are_same, own_children, own_parameters

Children: TypeAlias = dict[str, nn.Module | None]


class Node:
    """One module as it was."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.children = module, dict(own_children(module).items())
        # A parametrization changes the class, and moves a parameter into a new child.
        self.kind, self._parameters = type(module), dict(own_parameters(module).items())
        # A child takes the place of such an attribute, and must give it back.
        self._stand_ins = {n: it for n, it in vars(module).items() if it is None or callable(it)}

    def has_changed(self) -> bool:
        return not _has(self.module, self.children)

    def put_back(self) -> None:
        module = self.module
        if not self.has_changed():
            return
        vars(module).update(
            {n: it for n, it in self._stand_ins.items() if n in own_children(module)}
        )
        put_children(module, self.children)
        if type(module) is not self.kind:
            object.__setattr__(module, "__class__", self.kind)
            own_parameters(module).clear()
            own_parameters(module).update(self._parameters)


# By the ids of the modules.
Structure: TypeAlias = dict[int, Node]


class Models:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._trees = [(ModuleTree(), model) for model in models]
        self._walked: list[list[nn.Module]] = []
        self._structure: Structure = {}

    def structure(self) -> Structure:
        """While no module changes, it gives the same object, and runs no Python for each."""
        walked = [tree.below(model) for tree, model in self._trees]
        if not are_same(walked, self._walked):
            self._walked = walked
            self._structure = {id(module): Node(module) for found in walked for module in found}
        return self._structure

    def changed(self, structure: Structure) -> Structure:
        """The nodes of an earlier structure whose modules now have other children."""
        if structure is self.structure():
            return {}
        return {key: node for key, node in structure.items() if node.has_changed()}

    def put_back(self, structure: Structure) -> None:
        for node in self.changed(structure).values():
            node.put_back()


def _has(parent: nn.Module, children: Children) -> bool:
    own = own_children(parent)
    return list(own.keys()) == list(children) and are_same([*own.values()], [*children.values()])


def put_children(parent: nn.Module, children: Children) -> None:
    if not _has(parent, children):
        for name in children:
            vars(parent).pop(name, None)
        own_children(parent).clear()
        own_children(parent).update(children)
