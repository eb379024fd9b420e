"""The script's plain variables that a rehearsal compares, since they bear on the result.

Most variables do not, and differ in any joiner: a clock, a list of losses, the last batch.
"""

from __future__ import annotations

import ast
import linecache
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _frames
from reknit._native import checksum
from reknit._state import _codec, _fingerprint

_DEPTH = 3
# A copy of the weights may have buffers too. A much longer container is data.
_ITEMS_PER_PARAMETER = 64
# Of any other container, only the length and the last items count.
_LAST_ITEMS = 256


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, (ast.Name, ast.Attribute))
    }


def _compared(tree: ast.AST) -> set[str]:
    """By order, with or without a margin. ``n > 0`` only guards a division."""
    sides = [
        side
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
        and not ast.unparse(node).endswith(" > 0")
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


def names_after(source: str, line: int) -> set[str]:
    """Those that a function, or else the module, reads after its statement that has `line`."""
    tree = ast.parse(source)
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around:
        return set()
    scope = next((it for it in reversed(around) if isinstance(it, ast.FunctionDef)), tree)
    end = around[-1].end_lineno or 0
    names = (node for node in ast.walk(scope) if isinstance(node, ast.Name))
    return {it.id for it in names if it.lineno > end and isinstance(it.ctx, ast.Load)}


def _contents(value: Any, depth: int = _DEPTH) -> object:
    """What a variable holds, without the addresses that no other worker has."""
    kind = type(value)
    if _codec.is_tensor(value):
        return _fingerprint.digests([_fingerprint.flat(value)])
    if issubclass(kind, (int, float, str)):
        return value
    if kind.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return checksum(value.tobytes(), [])
    if kind.__module__ == "__main__" and not issubclass(kind, (nn.Module, dict, list, tuple)):
        value = _frames.attributes(value)
    if depth and issubclass(type(value), (dict, list, tuple, deque)):
        items = deque(value.values() if isinstance(value, dict) else value, _LAST_ITEMS)
        return [len(value), *(_contents(item, depth - 1) for item in items)]
    return None


class ReadAfterTheLoop:
    """Variables that set-up has made, that the loop changes, and that later code reads."""

    def __init__(self) -> None:
        self._names = {
            name
            for frame in _frames.of_the_script()
            for name in names_after(
                "".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno
            )
        }
        self._first = self._read()

    def _read(self) -> dict[str, str]:
        found = ((name, it) for name, it in _frames.variables() if name in self._names)
        return {name: repr(_contents(value)) for name, value in found}

    def changed(self) -> dict[str, str]:
        return {
            name: f"#{_fingerprint.of_values(now):x}"
            for name, now in self._read().items()
            if now != self._first.get(name, now)
        }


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
