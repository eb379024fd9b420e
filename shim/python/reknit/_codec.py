"""State as a plain description and a list of tensors. Nothing in it is ever run, as a pickle is."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, nn

from . import _memory, _torch
from ._native import UsageError

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

MAX_DEPTH = 64
_SEQUENCES: dict[str, type] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_MAPPINGS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES: dict[str, type | None] = {kind.__name__: kind for kind in (int, float, list, dict)} | {
    "": None
}


class Encoder:
    """Describes values. A tensor that is met twice, as a tied weight is, is listed once."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._indices: dict[object, int] = {}

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if depth > MAX_DEPTH:
            raise UsageError(
                f"{path[:200]} is nested more than {MAX_DEPTH} deep, or contains itself"
            )
        if (
            kind in (Tensor, nn.Parameter)
            and value.layout == torch.strided
            and not (value.is_meta or value.is_quantized)
        ):
            return ["tensor", self._index(value)]
        if kind in _SEQUENCES.values() or kind is collections.deque:
            items = [self.encode(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(value)]
            if kind in (set, frozenset):
                items.sort(key=repr)
            return [kind.__name__, items, getattr(value, "maxlen", None)]
        factory = getattr(getattr(value, "default_factory", None), "__name__", "")
        if kind in _MAPPINGS.values() or (
            kind is collections.defaultdict and factory in _FACTORIES
        ):
            pairs = [
                [
                    self.encode(key, f"a key of {path}", depth + 1),
                    self.encode(item, f"{path}[{key!r}]", depth + 1),
                ]
                for key, item in value.items()
            ]
            # A module's state dict carries the versions of its parts as an attribute.
            return [
                kind.__name__,
                pairs,
                factory,
                self.encode(getattr(value, "__dict__", None) or None, path, depth + 1),
            ]
        if kind in (torch.dtype, torch.device):
            return [
                kind.__name__,
                value.type if kind is torch.device else str(value).removeprefix("torch."),
            ]
        if kind in (bytes, complex):
            return [kind.__name__, value.hex() if kind is bytes else repr(value)]
        if (
            numpy
            and isinstance(value, (numpy.ndarray, numpy.generic))
            and value.dtype.kind in "biufc"
        ):
            data = self._index(_memory.from_bytes(value.tobytes()))
            return [
                "numpy",
                data,
                value.dtype.str,
                list(value.shape),
                isinstance(value, numpy.generic),
            ]
        raise UsageError(
            f"{path} is a {kind.__qualname__}, which cannot be sent to a joiner; a state_dict may "
            "hold dense tensors, NumPy arrays, numbers, text, and plain containers of those"
        )

    def _index(self, tensor: Tensor) -> int:
        key = (
            _torch.storage_id(tensor),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.is_conj(),
        )
        if key not in self._indices:
            self._indices[key] = len(self.tensors)
            self.tensors.append(tensor.detach())
        return self._indices[key]


def decode(description: Any, tensors: list[Tensor]) -> Any:
    def walk(node: Any) -> Any:
        match node:
            case ["tensor", index]:
                return tensors[index]
            case ["deque", items, limit]:
                return collections.deque(map(walk, items), limit)
            case [kind, items, None] if kind in _SEQUENCES:
                return _SEQUENCES[kind]([walk(item) for item in items])
            case [kind, pairs, str(factory), attributes]:
                mapping = (
                    _MAPPINGS[kind]()
                    if kind in _MAPPINGS
                    else collections.defaultdict(_FACTORIES[factory])
                )
                for key, item in pairs:
                    mapping[walk(key)] = walk(item)
                if attributes:
                    vars(mapping).update(walk(attributes))
                return mapping
            case ["dtype", name]:
                return dtype_named(name)
            case ["device", name]:
                return torch.device(name)
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["complex", text]:
                return complex(text)
            case ["numpy", index, dtype, shape, is_scalar]:
                array = numpy.frombuffer(_memory.read(tensors[index]), dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case list():
                raise ValueError(f"unknown kind of state: {node[:1]}")
        return node

    return walk(description)


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown type of tensor: {name}")
    return dtype


def pack(tensor: Tensor) -> tuple[list[Any], Tensor]:
    """A tensor's form, and its elements on the host in the order in which they lie in memory.

    Kernels round differently for different strides, so a joiner's must be its donor's.
    """
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    if tensor.is_contiguous() or not tensor.permute(order).is_contiguous():
        order = list(range(tensor.dim()))
    host = _memory.on_host(tensor.permute(order))
    return [
        str(tensor.dtype).removeprefix("torch."),
        list(host.shape),
        order,
        tensor.device.type,
    ], host


def allocate(form: list[Any]) -> Tensor:
    return torch.empty(form[1], dtype=dtype_named(form[0]), device="cpu")


def unpack(form: list[Any], host: Tensor) -> Tensor:
    _, _, order, device = form
    return host.permute([order.index(dim) for dim in range(len(order))]).to(device)
