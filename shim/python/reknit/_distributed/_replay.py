"""The record of a founder's set-up, and its replay by a joiner.

A joiner runs the script from its first line while its peers are in the middle of training. Its
collectives reach nobody: each gives the result that it gave when the job began. A joiner
on a new node replays another seat's record, which serves for results that all ranks get alike.
"""

from __future__ import annotations

import json
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from reknit import _torch
from reknit._basics import _memory
from reknit._basics._call import Call, Members
from reknit._basics._errors import JoinRefused

MAX_BYTES = 16 << 20
MAX_CALLS = 20_000
_OWN_RESULTS = ("gather", "scatter", "reduce", "reduce_scatter", "all_to_all", "recv")
_OVERWRITTEN, _TOO_LARGE = -1, -2


@dataclass
class _Entry:
    call: str
    sizes: list[int]
    site: int
    # The length of the result, or why there is none.
    length: int
    result: bytes = b""


def _site() -> int:
    """Tells one line of the script from another, by the way it was reached."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        # reknit's own frames differ between a record and a replay, and a warm and a cold start.
        ours = str(frame.f_globals.get("__package__")).partition(".")[0] == "reknit"
        if not ours and not os.path.basename(frame.f_code.co_filename).startswith("_reknit_"):
            lines.append(frame.f_lineno or 0)
        frame = frame.f_back
    return hash(tuple(lines))


class Recorder:
    def __init__(self, seat: int) -> None:
        self._seat = seat
        self._entries: list[_Entry] = []
        self._bytes, self.receives_from_any = 0, False
        # Each is held, so that no other tensor gets its storage's id before the state is known.
        self._large: list[tuple[_Entry, list[Tensor]]] = []

    @property
    def is_full(self) -> bool:
        """A script with no Job never ends its set-up, and must not pay for this for ever."""
        return len(self._entries) >= MAX_CALLS

    def add(self, call: str, outputs: list[Tensor]) -> Callable[[], None]:
        """Notes a call, and gives what records its result once that is there."""
        sizes = [tensor.nbytes for tensor in outputs]
        entry = _Entry(call, sizes, _site(), sum(sizes))
        if self.is_full:
            return lambda: None
        self._entries.append(entry)

        def record() -> None:
            if self._bytes + entry.length <= MAX_BYTES:
                self._bytes += entry.length
                entry.result = b"".join(map(_memory.read, outputs))
                return
            entry.length = _TOO_LARGE
            if call.startswith(("broadcast", "scatter")):
                self._large.append((entry, outputs))

        return record

    def finish(self, state: Iterable[Tensor], identity: dict[str, Any]) -> bytes:
        """`state` is all that a donor will overwrite, and so needs no record."""
        storages = {_torch.tensors.storage_id(tensor) for tensor in state}
        for entry, outputs in self._large:
            if all(_torch.tensors.storage_id(tensor) in storages for tensor in outputs):
                entry.length = _OVERWRITTEN
        calls = [[e.call, e.sizes, e.site, e.length] for e in self._entries]
        index = json.dumps([calls, identity]).encode()
        return b"".join(
            [struct.pack("<II", self._seat, len(index)), index, *(e.result for e in self._entries)]
        )

    def obstacle(self) -> str | None:
        """Once it is finished: why a joiner that makes the same calls would be refused."""
        for entry in self._entries:
            if entry.length == _TOO_LARGE:
                return (
                    f"{entry.call} in set-up has {sum(entry.sizes)} bytes, "
                    f"and only {MAX_BYTES} are "
                    "recorded; put that data in the Job's dict, "
                    "or skip the call if reknit.is_joiner()"
                )
        if self.is_full:
            return f"set-up makes over {MAX_CALLS} calls; skip some if reknit.is_joiner()"
        if self.receives_from_any:
            return "set-up receives from any rank; name src, or skip it if reknit.is_joiner()"
        return None


class Replayer:
    def __init__(self, record: bytes | None, seat: int) -> None:
        if record is None:
            raise JoinRefused("no node has a record of the set-up")
        self._source, length = struct.unpack_from("<II", record)
        self._seat = seat
        calls, self.identity = json.loads(record[8 : 8 + length])
        self._entries = [_Entry(*fields) for fields in calls]
        at = 8 + length
        for entry in self._entries:
            entry.result = record[at : at + max(entry.length, 0)]
            at += len(entry.result)
        self.passes: list[Any] = json.loads(record[at:] or "[]")
        self._next = 0
        self._object_sizes: list[int] | None = None

    def replay(self, call: str, members: Members, made: Call, is_check: bool) -> None:
        entry, outputs = self._find(call), made.outputs
        if made.root is None:
            raise JoinRefused(
                "its set-up receives from any rank; name src, or skip it if reknit.is_joiner()"
            )
        is_root = members.seats[made.root] == self._seat
        # Inside a replica, the same position of another replica got the same.
        is_own = made.kind in _OWN_RESULTS and members.role is None
        if made.kind == "reduce" and not is_root:
            return
        if self._source != self._seat and outputs and is_own and entry.length != _OVERWRITTEN:
            raise JoinRefused(
                f"{call} in set-up gives each seat its own result, and this node has only seat "
                f"{self._source}'s; use all_gather or broadcast, or skip it if reknit.is_joiner()"
            )
        if is_check and entry.length > 0:
            # The job may have begun with fewer ranks than a joiner sees.
            entry.result = entry.result[: entry.sizes[0]] * len(outputs)
            entry.sizes = entry.sizes[:1] * len(outputs)
        if entry.length == _TOO_LARGE:
            raise JoinRefused(
                f"the result of {call} in set-up has {sum(entry.sizes)} bytes, "
                f"and only {MAX_BYTES} "
                "are recorded in all; put that data in the Job's dict, or skip the call "
                "if reknit.is_joiner()"
            )
        if is_root and made.kind == "broadcast" and self._replace_objects(entry):
            return
        sizes = [tensor.nbytes for tensor in outputs]
        if sizes != entry.sizes:
            raise JoinRefused(
                f"{call} in set-up gave {entry.sizes} bytes at the start, "
                f"but is now asked for {sizes}; skip it if reknit.is_joiner()"
            )
        at = 0
        for tensor in outputs if entry.length != _OVERWRITTEN else ():
            _memory.write(tensor, entry.result[at : at + tensor.nbytes])
            at += tensor.nbytes

    def _find(self, call: str) -> _Entry:
        """The next entry from this very line, so that a joiner may skip calls.

        Failing that the next one in order, since a new node may have an edited script.
        """
        site, later = _site(), range(self._next, len(self._entries))
        at = next((at for at in later if self._entries[at].site == site), self._next)
        if at >= len(self._entries) or self._entries[at].call != call:
            recorded = (
                self._entries[at].call
                if at < len(self._entries)
                else f"no more (or over {MAX_CALLS})"
            )
            raise JoinRefused(
                f"its set-up calls {call} where the seat's first holder called {recorded}"
            )
        self._next = at + 1
        return self._entries[at]

    def _replace_objects(self, entry: _Entry) -> bool:
        """The source of ``broadcast_object_list`` keeps its own objects, such as a new run id.

        A joiner must have those that were sent. The sizes come in one broadcast, the pickles in
        the next.
        """
        objects = _torch.groups.objects_being_broadcast()
        if objects is None:
            return False
        sizes, self._object_sizes = self._object_sizes, None
        if sizes is None:
            self._object_sizes = [size for (size,) in struct.iter_unpack("=q", entry.result)]
            return False
        at = 0
        for index, size in enumerate(sizes):
            objects[index] = pickle.loads(entry.result[at : at + size])
            at += size
        return True
