"""Copies thousands of small tensors with one call, since a call for each would cost more than
their bytes do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._native import Pieces

from . import _memory

# A larger one costs less as a lazy copy.
_MOST_BYTES = 8 << 10


class _Member(NamedTuple):
    at: int
    shape: torch.Size
    dtype: torch.dtype


class Pack(NamedTuple):
    """The values of the small ones among some tensors, which are known by their places."""

    # For each device: its tensors, and their bytes end to end.
    parts: list[tuple[list[_Member], Tensor]]
    # The places of the tensors that are not in it.
    others: list[int]

    def values(self) -> Iterator[tuple[int, Tensor]]:
        for members, packed in self.parts:
            sizes = [it.shape.numel() * it.dtype.itemsize for it in members]
            for (at, shape, dtype), piece in zip(members, packed.split(sizes), strict=True):
                # The copy is aligned for its type.
                yield at, piece.clone().view(dtype).view(shape)

    def is_surely_equal(self, other: Pack) -> bool:
        """It never waits for a device."""
        return len(self.parts) == len(other.parts) and all(
            members is theirs and packed.is_cpu and torch.equal(packed, their_bytes)
            for (members, packed), (theirs, their_bytes) in zip(
                self.parts, other.parts, strict=True
            )
        )


class _Small:
    """The small tensors of one device."""

    def __init__(self, tensors: dict[int, Tensor]) -> None:
        self.members = [_Member(at, it.shape, it.dtype) for at, it in tensors.items()]
        self._tensors = list(tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._surely_have_their_forms = _torch.tensors.watch_forms(self._tensors)
        self._size = sum(it.nbytes for it in self._tensors)
        # A view keeps its tensor's old memory, so an equal address is that same memory.
        self._on_host, self._views = None, [it.data for it in self._tensors]
        if self._tensors[0].is_cpu:
            self._on_host = Pieces(_memory.spans(self._views))
        else:
            self._views = list(map(_memory.as_bytes, self._views))

    def have_moved(self) -> bool:
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return True
        return not self._surely_have_their_forms() and not all(
            (it.shape, it.dtype) == (shape, dtype) and it.is_contiguous()
            for it, (_, shape, dtype) in zip(self._tensors, self.members, strict=True)
        )

    def read(self) -> Tensor:
        if not self._on_host:
            return torch.cat(self._views)
        packed = torch.empty(self._size, dtype=torch.uint8, device="cpu")
        self._on_host.gather(*_memory.spans([packed]))
        return packed

    def write(self, packed: Tensor) -> None:
        assert self._on_host
        self._on_host.scatter(*_memory.spans([packed]))


class Packer:
    """Knows where the small tensors lie, for as long as it is given the same tensors."""

    def __init__(self, on_devices: bool) -> None:
        self._on_devices = on_devices
        self._ids: list[int] = []
        self._small: list[_Small] = []
        self._others: list[int] = []

    def pack(self, tensors: list[Tensor]) -> Pack:
        ids = list(map(id, tensors))
        if ids != self._ids or any(it.have_moved() for it in self._small):
            self._ids = ids
            self._sort(tensors)
        return Pack([(it.members, it.read()) for it in self._small], self._others)

    def unpack(self, packed: Tensor) -> None:
        """Writes into the tensors of the last `pack`, which were the host's and have not moved. As
        a collective's write does, it changes no version."""
        [small] = self._small
        small.write(packed)

    def _sort(self, tensors: list[Tensor]) -> None:
        by_device: dict[torch.device, dict[int, Tensor]] = {}
        self._others = []
        for at, tensor in enumerate(tensors):
            if self._is_small(tensor):
                by_device.setdefault(tensor.device, {})[at] = tensor
            else:
                self._others.append(at)
        self._small = list(map(_Small, by_device.values()))

    def _is_small(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and (tensor.is_cpu or (self._on_devices and not tensor.is_meta))
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            and 0 < tensor.nbytes <= _MOST_BYTES
            and tensor.is_contiguous()
            and _has_its_memory(tensor)
        )


def _has_its_memory(tensor: Tensor) -> bool:
    """A script that offloads may have freed it."""
    end = int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
    return tensor.data_ptr() != 0 and end <= tensor.untyped_storage().nbytes()
