"""A slot of the runner's memory: a header, the tensors' bytes, and then the outline as JSON."""

from __future__ import annotations

import json
import mmap
import os
import struct
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from reknit._basics import _memory
from reknit._native import Shelf, checksum
from reknit._state import _codec
from reknit._state._image import Image

if TYPE_CHECKING:
    from reknit._native import SnapshotId

OFF, LOCAL, COPIED = range(3)
# The first word says that the rest is whole. It is cleared first, and set last.
_WORD, _FIELDS = struct.Struct("<Q"), struct.Struct("<7Q")
_STEPS_AT, _BODY_AT, _ALIGNMENT = 64, 4096, 64
# Pages that are never written take no memory, so an outline may grow for free.
_SLACK = 1 << 16


class Header(NamedTuple):
    seat: int
    epoch: int
    commit: int
    step: int
    length: int
    text_length: int
    checksum: int

    @property
    def part(self) -> tuple[int, SnapshotId]:
        return self.seat, (self.epoch, self.commit, self.step)

    def pack(self) -> bytes:
        return _FIELDS.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> Header:
        return cls(*_FIELDS.unpack_from(data))


HEADER_BYTES = _FIELDS.size


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def size_of(forms: list[Any]) -> int:
    return sum(_aligned(_codec.bytes_of(form)) for form in forms)


def places_in(body: Tensor, forms: list[Any]) -> list[Tensor]:
    """For each tensor, with its dimensions in the order in which they lie in memory."""
    places, at = [], 0
    for form in forms:
        size = _codec.bytes_of(form)
        places.append(body[at : at + size].view(_codec.dtype_named(form[0])).view(form[1]))
        at += _aligned(size)
    return places


def checksum_of(body: Tensor) -> int:
    return checksum(b"", _memory.spans([body]))


class Slot:
    def __init__(self, shelf: Shelf, seat: int, number: int) -> None:
        self._file = shelf.open(seat, number)
        weakref.finalize(self, os.close, self._file).atexit = False
        self._mapped = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size

    def header(self) -> Header | None:
        """None unless it holds a whole part."""
        data = os.pread(self._file, _WORD.size + HEADER_BYTES, 0)
        return Header.unpack(data[_WORD.size :]) if data.startswith(_WORD.pack(1)) else None

    def _body(self, length: int) -> Tensor:
        if len(self._mapped) < _BODY_AT + length:
            self._mapped = torch.frombuffer(mmap.mmap(self._file, 0), dtype=torch.uint8)
        return self._mapped[_BODY_AT : _BODY_AT + length]

    def body(self, header: Header) -> Tensor:
        return self._body(header.length)

    def begin(self, length: int) -> Tensor:
        """Gives up what it holds, and gives memory to write to."""
        os.pwrite(self._file, _WORD.pack(0), 0)
        # It shrinks too, since only the first snapshots need to hold gradients.
        if not 0 <= self.size - _BODY_AT - length <= 2 * _SLACK:
            os.ftruncate(self._file, _BODY_AT + length + _SLACK)
        return self._body(length)

    def seal(self, header: Header) -> None:
        os.pwrite(self._file, header.pack(), _WORD.size)
        os.pwrite(self._file, _WORD.pack(1), 0)

    def free(self) -> None:
        os.pwrite(self._file, _WORD.pack(0), 0)
        self._mapped = torch.empty(0, dtype=torch.uint8, device="cpu")
        os.ftruncate(self._file, _BODY_AT)

    def is_intact(self, header: Header) -> bool:
        return checksum_of(self.body(header)) == header.checksum

    def image(self, header: Header) -> Image:
        """Its tensors are views of the slot."""
        body = self.body(header)
        outline = json.loads(_memory.read(body[header.length - header.text_length :]))
        forms = outline["forms"]
        return Image(outline, list(map(_codec.as_it_reads, places_in(body, forms), forms)))

    def note_steps(self, committed: int) -> None:
        """So that a job whose workers have all died still knows how far it had come."""
        os.pwrite(self._file, _WORD.pack(committed), _STEPS_AT)

    def noted_steps(self) -> int:
        return int.from_bytes(os.pread(self._file, _WORD.size, _STEPS_AT), "little")


def slots_of(shelf: Shelf, seat: int) -> list[Slot]:
    count = shelf.slots_of(seat, LOCAL if shelf.holder is None else COPIED)
    return [Slot(shelf, seat, number) for number in range(count)]
