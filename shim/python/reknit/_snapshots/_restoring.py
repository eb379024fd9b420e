"""Takes all workers back to the newest snapshot of which every part exists."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from reknit._native import Shelf
from reknit._state._image import Image

from ._moves import Mover
from ._slots import Slot

if TYPE_CHECKING:
    from reknit._native import SnapshotId


class Found(NamedTuple):
    id: SnapshotId
    level: int
    # This worker's own part.
    image: Image
    commits: list[bytes]
    # How many steps had committed.
    reached: int
    is_from_copies: bool


def find(
    shelf: Shelf,
    slots: list[Slot],
    seat: int,
    mover: Mover,
    gather: Callable[[bytes], list[bytes]],
    obstacle: str | None,
) -> Found:
    """Every member calls it. All raise LookupError if there is none, or any has an `obstacle`."""
    while True:
        headers = [slot.header() for slot in slots]
        for number, header in enumerate(headers):
            shelf.set(number, header.part if header else None)
        parts, commit = [it.part for it in headers if it], shelf.export_commit().hex()
        told = gather(json.dumps([parts, commit, slots[0].noted_steps(), obstacle]).encode())
        held, commits, steps, obstacles = zip(*map(json.loads, told), strict=True)
        if reason := next(filter(None, obstacles), None):
            raise LookupError(reason)
        id, level, moves = shelf.choose([[(of, tuple(id)) for of, id in parts] for parts in held])
        needed = {(seat, id), *((part, id) for part, source, _ in moves if source == seat)}
        each = zip(slots, headers, strict=True)
        damaged = [slot for slot, it in each if it and it.part in needed and not slot.is_intact(it)]
        for slot in damaged:
            slot.free()
        if not any(gather(b"!" * len(damaged))):
            break
    mover.move(id, moves, with_record=True)
    slot, header = next((s, it) for s in slots if (it := s.header()) and it.part == (seat, id))
    is_from_copies = any(part == target for part, _, target in moves)
    reached, image = max(*steps, header.step), slot.image(header)
    return Found(id, level, image, list(map(bytes.fromhex, commits)), reached, is_from_copies)
