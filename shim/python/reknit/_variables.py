"""The script's plain variables that a rehearsal compares, since they bear on the result.

Most variables do not, and differ in any joiner: a clock, a list of losses, the last batch.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from . import _codec, _frames, _torch

_DEPTH = 3
# A copy of the weights may have buffers too. A much longer container is data.
_ITEMS_PER_PARAMETER = 64


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, (ast.Name, ast.Attribute))
    }


def _compared(tree: ast.AST) -> set[str]:
    """By order, with or without a margin."""
    sides = [
        side
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
        for side in (node.left, *node.comparators)
    ]
    return _names(side.left if isinstance(side, ast.BinOp) else side for side in sides)


def steering_names(source: str) -> set[str]:
    """Of best values, which an ``if`` compares and then sets, and of counters with a limit."""
    tree, names = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.If):
            parts = (part for line in node.body for part in ast.walk(line))
            stored = (it for it in parts if isinstance(getattr(it, "ctx", None), ast.Store))
            names |= _compared(node.test) & _names(stored)
    counters = _names(node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign))
    return names | (counters & _compared(tree))


class Steering:
    """Numbers that set-up has made and that the script decides by, as in early stopping."""

    def __init__(self) -> None:
        files = {frame.f_code.co_filename for frame in _frames.of_the_script()}
        files |= {str(_frames.attributes(it).get("__file__")) for it in list(sys.modules.values())}
        names = {
            name
            for file in files
            if file.endswith(".py") and _frames.is_the_scripts(file)
            for name in steering_names("".join(linecache.getlines(file)))
        }
        self._names = {
            name
            for name, value in _frames.variables()
            if name.rpartition(".")[2] in names and isinstance(value, (int, float, type(None)))
        }

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in _frames.variables() if name in self._names}


def _tensors_in(name: str, value: Any, most: int, depth: int) -> Iterator[tuple[str, Tensor]]:
    if _codec.is_tensor(value):
        yield name, value
    elif issubclass(type(value), nn.Module):
        yield from (
            (f"{name}.{key}", it) for key, it in value.named_parameters() if _codec.is_tensor(it)
        )
    elif depth and issubclass(type(value), (dict, list, tuple)) and len(value) <= most:
        for at, (key, item) in enumerate(
            value.items() if isinstance(value, dict) else enumerate(value)
        ):
            # A key may be an address, which no other worker has.
            yield from _tensors_in(
                f"{name}[{key if type(key) is str else at!r}]", item, most, depth - 1
            )


def _memory_of(tensor: Tensor) -> int:
    return _torch.tensors.local(tensor).untyped_storage().data_ptr()


def copies_of_weights(parameters: list[Tensor], known: Iterable[Tensor]) -> dict[str, Tensor]:
    """The tensors of each variable that has the shapes of half of the `parameters` or more, as an
    average or the best weights do. Views of `known` tensors are left out."""
    shapes, seen = (
        {p.shape for p in parameters},
        set(map(_memory_of, filter(_codec.is_tensor, known))),
    )
    copies: dict[str, Tensor] = {}
    for name, value in _frames.variables():
        tensors = _tensors_in(name, value, _ITEMS_PER_PARAMETER * len(parameters), _DEPTH)
        own = {key: it for key, it in tensors if it.shape in shapes and _memory_of(it) not in seen}
        if (
            name not in own
            and 2 * len({it.shape for it in own.values()}) >= len(shapes)
            and 2 * len(own) >= len(parameters)
        ):
            copies |= own
    return copies
