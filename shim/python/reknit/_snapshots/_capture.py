"""Copies the state as it stood at a step's edge, while the step goes on.

On the host, copy-on-write keeps each tensor as it was. A device has none, so there the copy counts
only if nothing has written to its tensors meanwhile.
"""

from __future__ import annotations

import functools
import json
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reknit import _torch
from reknit._basics import _devices, _memory, _writes
from reknit._state import _codec
from reknit._state._image import Image
from reknit._state._state import State
from reknit._state._undo import SMALL_BYTES

from . import _slots
from ._slots import Header, Slot

if TYPE_CHECKING:
    from reknit._native import SnapshotId

# A device's bytes pass through two pinned buffers of this size, which take turns.
_STAGE_BYTES = 16 << 20


@functools.cache
def _stages() -> list[Tensor]:
    options = {"dtype": torch.uint8, "device": "cpu", "pin_memory": True}
    return [torch.empty(_STAGE_BYTES, **options) for _ in range(2)]  # type: ignore[call-overload]


def _bytes_of(dense: Tensor) -> Tensor:
    return dense.reshape(-1).view(torch.uint8)


class Capture:
    def __init__(self, state: State, image: Image, id: SnapshotId) -> None:
        """For the script's thread, at the edge."""
        self._state, self._outline, self.id = state, image.outline, id
        self._watched: list[tuple[Tensor, int]] = []
        each = zip(image.tensors, image.outline["forms"], image.outline["names"], strict=True)
        self._sources = [self._hold(_codec.as_in_memory(it, form), name) for it, form, name in each]
        devices = {source.device for source in self._sources if not source.is_cpu}
        self._marks = {device: _devices.mark(device) for device in devices}
        self._writes = _writes.count()
        self._samples = state.samples.take(state.parameters()) if self._watched else []

    def _hold(self, tensor: Tensor, name: str | None) -> Tensor:
        is_of_an_update = (name or "").startswith(("parameter", "optimizer"))
        if not _memory.is_dense(tensor):
            return _memory.dense(tensor)
        if tensor.is_inference() or (tensor.nbytes <= SMALL_BYTES and not is_of_an_update):
            return tensor.clone()
        if not tensor.is_cpu:
            self._watched.append((tensor, _torch.tensors.version(tensor)))
            return tensor
        lazy = _torch.tensors.lazy_copy(tensor)
        return tensor.clone() if lazy is None else lazy

    @property
    def is_watched(self) -> bool:
        return bool(self._watched)

    def is_unwritten(self) -> bool:
        """For the script's thread, once the copy has ended."""
        samples = self._state.samples.take(self._state.parameters())
        return all(map(torch.equal, self._samples, samples)) and all(
            _torch.tensors.version(tensor) == version
            and not _writes.has_any_since(tensor, self._writes)
            for tensor, version in self._watched
        )

    def write(self, slot: Slot, seat: int) -> Header:
        """For any thread. The slot is whole once it is sealed with the header."""
        forms, text = self._outline["forms"], json.dumps(self._outline).encode()
        size, sources, self._sources = _slots.size_of(forms), self._sources, []
        body = slot.begin(size + len(text))
        pairs = list(zip(_slots.places_in(body, forms), sources, strict=True))
        for device, mark in self._marks.items():
            _from_device([it for it in pairs if it[1].device == device], device, mark)
        for place, source in pairs:
            if source.is_cpu:
                place.copy_(source)
        _memory.write(body[size:], text)
        return Header(seat, *self.id, len(body), len(text), _slots.checksum_of(body))


def _from_device(
    pairs: list[tuple[Tensor, Tensor]], device: torch.device, mark: torch.Event
) -> None:
    pieces = (
        piece
        for place, source in pairs
        if source.numel()
        for piece in zip(
            *(_bytes_of(it).split(_STAGE_BYTES) for it in (place, source)), strict=True
        )
    )
    arriving: list[tuple[Tensor, Tensor, torch.Event]] = []

    def settle() -> None:
        place, stage, filled = arriving.pop(0)
        filled.synchronize()
        place.copy_(stage)

    with _devices.using(device), _devices.side_stream(device, "snapshots") as stream:
        stream.wait_event(mark)
        for number, (place, source) in enumerate(pieces):
            stage = _stages()[number % 2][: len(source)].copy_(source, non_blocking=True)
            arriving.append((place, stage, stream.record_event()))
            if len(arriving) == 2:
                settle()
        while arriving:
            settle()
