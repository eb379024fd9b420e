"""State as a plain description and a list of tensors. Nothing in it is ever run, as a pickle is."""

from __future__ import annotations

import collections
import json
import math
from base64 import b64decode, b64encode
from typing import Any

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _devices, _memory
from reknit._distributed import _mesh
from reknit._native import UsageError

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
        if is_tensor(value):
            return ["tensor", self._index(value)]
        if is_sparse(value):
            parts = map(self._index, _torch.tensors.sparse_parts(value.detach()))
            return ["sparse", *parts, list(value.shape), value.is_coalesced()]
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
            "hold dense and COO tensors, DTensors, NumPy arrays, numbers, text, "
            "and plain containers of those"
        )

    def _index(self, tensor: Tensor) -> int:
        key = identity(tensor)
        if key not in self._indices:
            self._indices[key] = len(self.tensors)
            self.tensors.append(tensor.detach())
        return self._indices[key]


def can_encode(value: Any) -> bool:
    try:
        Encoder().encode(value, "")
    except UsageError:
        return False
    return True


def is_tensor(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return (is_plain or _torch.tensors.is_dtensor(value)) and not (
        value.is_meta or value.is_quantized
    )


def is_sparse(value: Any) -> bool:
    return type(value) is Tensor and value.is_sparse


def identity(tensor: Tensor) -> object:
    """Equal for two objects that are one tensor."""
    held = _torch.tensors.local(tensor)
    place = _torch.tensors.storage_id(held), held.storage_offset(), held.stride()
    return place, held.shape, tensor.shape, held.dtype, held.is_conj(), held is tensor


def decode(description: Any, tensors: list[Tensor]) -> Any:
    def walk(node: Any) -> Any:
        match node:
            case ["tensor", index]:
                return tensors[index]
            case ["sparse", indices, values, shape, bool(is_coalesced)]:
                parts = tensors[indices], tensors[values], shape
                return torch.sparse_coo_tensor(
                    *parts, is_coalesced=is_coalesced, check_invariants=True
                )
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


def to_json(value: Any, path: str) -> Any:
    """For small values: their tensors' bytes are inside."""
    encoder = Encoder()
    description = encoder.encode(value, path)
    packed = map(pack, encoder.tensors)
    return [description, [[form, b64encode(_memory.read(host)).decode()] for form, host in packed]]


def from_json(whole: Any) -> Any:
    description, packed = whole
    hosts = [allocate(form) for form, _ in packed]
    for host, (_, text) in zip(hosts, packed, strict=True):
        _memory.write(host, b64decode(text))
    return decode(
        description, [unpack(form, host) for (form, _), host in zip(packed, hosts, strict=True)]
    )


def layout_of(tensor: Any) -> list[Any] | None:
    """How a DTensor is cut: its mesh, its placements, and the shape and strides of the whole."""
    if not _torch.tensors.is_dtensor(tensor):
        return None
    placements = list(map(_torch.meshes.describe_placement, tensor.placements))
    return [_mesh.name_of(tensor.device_mesh), placements, list(tensor.shape), tensor.stride()]


def form_of(tensor: Tensor) -> list[Any]:
    """All but the elements. Kernels round differently for different strides, so they are kept."""
    held = _torch.tensors.local(tensor)
    order = sorted(range(held.dim()), key=lambda dim: -held.stride()[dim])
    if held.is_contiguous() or not held.permute(order).is_contiguous():
        order = list(range(held.dim()))
    dtype, shape = str(held.dtype).removeprefix("torch."), [held.size(dim) for dim in order]
    return [dtype, shape, order, held.device.type, layout_of(tensor)]


def has_form(tensor: Tensor, form: list[Any]) -> bool:
    """`form` may have come through JSON."""
    mine = form_of(tensor)
    return mine[:4] == form[:4] and json.dumps(mine[4]) == json.dumps(form[4])


def bytes_of(form: list[Any]) -> int:
    return int(math.prod(form[1])) * dtype_named(form[0]).itemsize


def shape_of(form: list[Any]) -> list[int]:
    """That of the whole tensor."""
    _, held, order, _, layout = form
    return list(layout[2]) if layout else [held[order.index(dim)] for dim in range(len(order))]


def pack(tensor: Tensor) -> tuple[list[Any], Tensor]:
    """A tensor's form, and the elements that this worker holds, as they lie in memory."""
    form = form_of(tensor)
    return form, _memory.on_host(as_in_memory(tensor, form))


def as_in_memory(tensor: Tensor, form: list[Any]) -> Tensor:
    return _torch.tensors.local(tensor).detach().permute(form[2])


def allocate(form: list[Any], device: torch.device = _devices.HOST) -> Tensor:
    return torch.empty(form[1], dtype=dtype_named(form[0]), device=device)


def as_it_reads(in_memory: Tensor, form: list[Any]) -> Tensor:
    """The reverse of `as_in_memory`."""
    return in_memory.permute([form[2].index(dim) for dim in range(len(form[2]))])


def unpack(form: list[Any], host: Tensor) -> Tensor:
    *_, device, layout = form
    held = as_it_reads(host, form).to(_devices.home(device))
    if layout is None:
        return held
    from torch.distributed.tensor import DTensor

    mesh, placements, shape, stride = layout
    cuts = list(map(_torch.meshes.placement_from, placements))
    return DTensor.from_local(
        held, _mesh.named(mesh), cuts, shape=torch.Size(shape), stride=tuple(stride)
    )
