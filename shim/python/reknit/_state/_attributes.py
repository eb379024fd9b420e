"""The plain attributes of a framework's objects, as state that no ``state_dict`` declares.

A callback counts in an attribute, and a module collects its outputs in a list. Numbers, text,
tensors and plain containers go back with a round that fails, and reach a joiner. Anything else,
such as an open file, stays as it is.
"""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _memory
from reknit._native import UsageError, checksum

from . import _codec
from ._undo import SMALL_BYTES

_SCALARS = frozenset({type(None), bool, int, float, str, tuple})
_CONTAINERS = (list, dict, set, collections.deque)
# A container that set-up has filled beyond this is data. Only a smaller one is looked into.
MOST_ITEMS, _FEW_ITEMS, _DEEPEST = 1 << 16, 64, 4
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


class Only(NamedTuple):
    """An object of which only these attributes count."""

    target: object
    names: Collection[str]


class AllBut(NamedTuple):
    """An object of which these attributes do not count."""

    target: object
    names: Collection[str]


class _Kept(NamedTuple):
    """A value that may be changed in place, and what it held."""

    value: Any
    held: Any
    inner: list[_Kept]


def _is_plain(value: object) -> bool:
    kind = type(value)
    is_number = kind.__module__ == "numpy" and kind.__name__ != "ndarray"
    return kind in _SCALARS or kind is Tensor or is_number or isinstance(value, _CONTAINERS)


def _keep_inside(values: Collection[Any], depth: int = 0) -> list[_Kept]:
    kept = []
    for value in values:
        if type(value) is Tensor and _codec.is_tensor(value) and value.nbytes <= SMALL_BYTES:
            kept.append(_Kept(value, value.detach().clone(), []))
        elif isinstance(value, _CONTAINERS):
            held = dict(value) if isinstance(value, dict) else list(value)
            items = held.values() if isinstance(held, dict) else held
            # A list grows by what is appended, and its items stay as they are.
            is_nested = len(held) <= _FEW_ITEMS and depth < _DEEPEST and isinstance(held, dict)
            kept.append(_Kept(value, held, _keep_inside(items, depth + 1) if is_nested else []))
    return kept


def _refill(container: Any, items: Any) -> None:
    """In place, since the script may hold it too."""
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(items)


def _put_back(kept: list[_Kept]) -> None:
    for value, held, inner in kept:
        if not isinstance(value, Tensor):
            _refill(value, held)
        elif not (value.is_inference() or value.requires_grad or 0 in value.stride()):
            value.resize_as_(held).copy_(held)
        _put_back(inner)


def _digest(value: Any) -> int | None:
    """None for one that cannot be sent."""
    encoder = _codec.Encoder()
    with contextlib.suppress(UsageError):
        description = json.dumps(encoder.encode(value, "an attribute")).encode()
        return checksum(description, _memory.spans(list(map(_memory.on_host, encoder.tensors))))
    return None


class Attributes:
    def __init__(self, objects: Mapping[str, object]) -> None:
        self._objects = {
            name: it
            if isinstance(it, (Only, AllBut))
            else AllBut(it, _OF_ANY_MODULE if isinstance(it, nn.Module) else ())
            for name, it in objects.items()
        }
        self._left_out: set[tuple[str, str]] = set()
        self._left_out = {
            place
            for place, value in self._each()
            if isinstance(value, _CONTAINERS) and len(value) > MOST_ITEMS
        }
        self._first = self._digests()
        # What set-up has made differently on some rank is each rank's own, as a stored rank is.
        self._own: set[str] = set()

    def _each(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for owner, it in self._objects.items():
            attributes = vars(it.target)
            for name in it.names if isinstance(it, Only) else attributes.keys() - it.names:
                is_there = name in attributes and (owner, name) not in self._left_out
                if is_there and _is_plain(attributes[name]):
                    yield (owner, name), attributes[name]

    def _digests(self) -> dict[str, int | None]:
        return {"/".join(place): _digest(value) for place, value in self._each()}

    def compare(self, gather: Callable[[bytes], list[bytes]]) -> None:
        """Founders call this together, to learn which attributes are each rank's own."""
        first, *others = map(json.loads, gather(json.dumps(self._first).encode()))
        self._own = {key for theirs in others for key, _ in theirs.items() ^ first.items()}

    def share_all(self) -> None:
        """Where each rank's state goes only to its own seat, none need be left out."""
        self._own = set()

    def holders(self) -> dict[str, object]:
        """The objects of which any attribute may count."""
        return {name: it.target for name, it in self._objects.items() if isinstance(it, AllBut)}

    def numbers(self) -> dict[str, object]:
        """Of those objects. A tensor is known by its version, which costs no wait for a device."""
        return {
            f"{owner}.{name}": (id(it), _torch.tensors.version(it)) if type(it) is Tensor else it
            for (owner, name), it in self._each()
            if isinstance(self._objects[owner], AllBut)
            and (type(it) in (int, float) or (type(it) is Tensor and not it.is_inference()))
        }

    def keep(self) -> Any:
        values = dict(self._each())
        return values, _keep_inside(values.values())

    def restore(self, kept: Any) -> None:
        values, inside = kept
        for place, _ in list(self._each()):
            if place not in values:
                del vars(self._objects[place[0]].target)[place[1]]
        for (owner, name), value in values.items():
            attributes = vars(self._objects[owner].target)
            if value is not None or _is_plain(attributes.get(name)):
                attributes[name] = value
        _put_back(inside)

    def state_dict(self) -> dict[str, Any]:
        digests = self._digests()
        values = {
            key: value
            for place, value in self._each()
            if (key := "/".join(place)) not in self._own and digests[key] is not None
        }
        return {
            "values": values,
            "own": sorted(self._own),
            "first": self._first,
            "all": sorted(digests),
        }

    def changes(self) -> dict[str, Any]:
        """The same with only what training has changed, which keeps a secret off the disk."""
        state = self.state_dict()
        values = state["values"].items()
        return {"values": {key: it for key, it in values if _digest(it) != self._first.get(key)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._own, self._first = set(state.get("own", self._own)), state.get("first", self._first)
        # Those that were made since, in a worker that goes back.
        for owner, name in [place for place, _ in self._each()] if "all" in state else ():
            if f"{owner}/{name}" not in (*state["all"], *self._first):
                del vars(self._objects[owner].target)[name]
        for key, value in state["values"].items():
            owner, _, name = key.rpartition("/")
            if owner not in self._objects:
                continue
            attributes = vars(self._objects[owner].target)
            present = attributes.get(name)
            if isinstance(present, _CONTAINERS) and type(present) is type(value):
                _refill(present, value)
            elif _is_plain(present):
                attributes[name] = value
