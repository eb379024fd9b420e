"""Copies thousands of small tensors with one call, since a call for each would cost more than
their bytes do."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A larger one costs less as a lazy copy.
_MOST_BYTES = 8 << 10
_PLACE: list[Callable[[Tensor], object]] = [
    *(Tensor.data_ptr, Tensor.is_contiguous),
    *map(operator.attrgetter, ("shape", "dtype")),
]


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


class Packer:
    """Keeps a view of each small tensor for as long as it is given the same tensors."""

    def __init__(self, on_devices: bool) -> None:
        self._on_devices = on_devices
        self._ids: list[int] = []
        self._small: list[Tensor] = []
        self._memory = self._locate()
        self._views: list[tuple[list[_Member], list[Tensor]]] = []
        self._others: list[int] = []

    def pack(self, tensors: list[Tensor]) -> Pack:
        ids = list(map(id, tensors))
        # Its view keeps a tensor's old memory, so an equal address is that same memory.
        if ids != self._ids or self._locate() != self._memory:
            self._ids = ids
            self._sort(tensors)
        return Pack([(members, torch.cat(views)) for members, views in self._views], self._others)

    def unpack(self, packed: Tensor) -> None:
        """Writes into the tensors of the last `pack`, which were on one device. As a collective's
        write does, it changes no version."""
        [(_, views)] = self._views
        with torch.inference_mode():
            torch.split_with_sizes_copy(packed, list(map(Tensor.numel, views)), out=views)

    def _locate(self) -> list[list[object]]:
        return [list(map(ask, self._small)) for ask in _PLACE]

    def _sort(self, tensors: list[Tensor]) -> None:
        by_device: dict[torch.device, tuple[list[_Member], list[Tensor]]] = {}
        self._small, self._others = [], []
        for at, tensor in enumerate(tensors):
            if not self._is_small(tensor):
                self._others.append(at)
                continue
            members, views = by_device.setdefault(tensor.device, ([], []))
            members.append(_Member(at, tensor.shape, tensor.dtype))
            views.append(tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
            self._small.append(tensor)
        self._views, self._memory = list(by_device.values()), self._locate()

    def _is_small(self, tensor: Tensor) -> bool:
        return (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.layout == torch.strided
            and (tensor.is_cpu or (self._on_devices and not tensor.is_meta))
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            and 0 < tensor.nbytes <= _MOST_BYTES
            and tensor.is_contiguous()
            and tensor.data_ptr() != 0
        )
