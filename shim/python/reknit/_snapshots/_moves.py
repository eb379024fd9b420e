"""Moves parts of a snapshot between nodes, on communicators of their own.

It does not show on the progress page, so that any thread may do it.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reknit._basics import _memory
from reknit._basics._call import Call, Members
from reknit._distributed._session import Session
from reknit._native import Shelf
from reknit._transport._work import Work

from ._slots import HEADER_BYTES, Header, Slot

if TYPE_CHECKING:
    from reknit._native import Move, SnapshotId

_LENGTH = struct.Struct("<Q")


class Mover:
    """For one epoch."""

    def __init__(self, session: Session, shelf: Shelf, slots: list[Slot]) -> None:
        self._session, self._native = session, session.native
        self._shelf, self._slots = shelf, slots

    def all_have(self, has_its_part: bool) -> bool:
        """Every member calls it."""
        everyone = self._session.world._replace(name="snapshots")
        return all(self._native.communicator(everyone).exchange(b"!" * has_its_part))

    def to_holders(self) -> list[Move]:
        """This worker's share in a copy of every part."""
        seat, holder = self._session.seat, self._shelf.holder
        own = [] if holder is None else [(seat, seat, holder)]
        return own + [(guest, guest, seat) for guest in self._shelf.guests]

    def move(self, id: SnapshotId, moves: list[Move], with_record: bool) -> None:
        """The record of a seat's set-up goes along, since a joiner on a new node needs that too."""
        seat, sending = self._session.seat, []
        try:
            for move in (it for it in moves if it[1] == seat):
                sending += self._send(id, move, with_record and move[0] == seat)
            for move in (it for it in moves if it[2] == seat):
                self._receive(id, move)
        finally:
            # None may be left reading a slot.
            for work in sending:
                work.is_success()
        for work in sending:
            work.wait()

    def _start(self, move: Move, data: Tensor, is_sending: bool) -> Work:
        name, timeout = f"snapshots from seat {move[1]} to {move[2]}", self._session.world.timeout
        call = Call("transfer", [], [data], root=0)
        return self._native.submit(Members(name, move[1:], timeout), call, is_sending)

    def _send(self, id: SnapshotId, move: Move, with_record: bool) -> list[Work]:
        number = self._shelf.find((move[0], id))
        header = None if number is None else self._slots[number].header()
        assert header and number is not None
        record = self._session.record if with_record else b""
        texts = filter(None, (header.pack() + _LENGTH.pack(len(record)), record))
        pieces = [*map(_memory.from_bytes, texts), self._slots[number].body(header)]
        return [self._start(move, piece, is_sending=True) for piece in pieces]

    def _receive(self, id: SnapshotId, move: Move) -> None:
        def receive(length: int) -> bytes:
            buffer = torch.empty(length, dtype=torch.uint8, device="cpu")
            self._start(move, buffer, is_sending=False)
            return _memory.read(buffer)

        first = receive(HEADER_BYTES + _LENGTH.size)
        header, (length,) = Header.unpack(first), _LENGTH.unpack_from(first, HEADER_BYTES)
        if length:
            self._session.link.keep_record(header.seat, receive(length))
        number, part = self._shelf.claim_to_receive(id), None
        assert number is not None
        try:
            self._start(move, self._slots[number].begin(header.length), is_sending=False)
            self._slots[number].seal(header)
            part = header.part
        finally:
            self._shelf.set(number, part)
