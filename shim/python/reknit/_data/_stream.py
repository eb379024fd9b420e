"""Batches from iterable datasets: one cursor for each shard, committed with the step."""

from __future__ import annotations

import copy
import json
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from reknit._basics import _seeds
from reknit._native import UsageError
from reknit._state import _codec

# Each replica's cursors go to all others in every step.
MAX_CURSOR_BYTES = 1_000_000


class Stream:
    """Fills ``shard.batch`` from iterables, as the ``data`` of ``job.steps``.

    ``factory(shard, shards)`` gives one shard's batches, the same each time it is called. If that
    iterable or its iterator has ``state_dict`` and ``load_state_dict``, a worker that takes the
    shard over goes on from that state. Otherwise it reads past the batches that are used up.
    The loop ends when any shard has no batch left.
    """

    def __init__(self, factory: Callable[[int, int], Iterable[Any]]) -> None:
        if not callable(factory):
            raise UsageError(
                "reknit.Stream takes a function of (shard, shards) that gives that shard's batches"
            )
        self.factory = factory


class _Cursor(NamedTuple):
    taken: int = 0
    # The source's state after those batches, if it has one.
    state: Any = None
    is_last: bool = False


def _has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


class _Reader:
    """It keeps a batch until its step commits, and reads one ahead to know the last."""

    def __init__(self, stream: Stream, seed: int, shard: int, shards: int, cursor: _Cursor) -> None:
        self._place = seed, "stream", shard
        _seeds.seed_all(*self._place)
        source: Any = stream.factory(shard, shards)
        if cursor.state is not None and _has_state(source):
            source.load_state_dict(_codec.from_json(cursor.state))
        self._iterator: Any = iter(source)
        self._keeper = next(filter(_has_state, (source, self._iterator)), None)
        if cursor.state is not None and not _has_state(source):
            self._iterator.load_state_dict(_codec.from_json(cursor.state))
        self._read = 0 if cursor.state is None else cursor.taken
        self._ahead: deque[tuple[Any, _Cursor]] = deque()

    def after(self, cursor: _Cursor) -> tuple[Any, _Cursor] | None:
        while self._read < cursor.taken + 2:
            _seeds.seed_all(*self._place, self._read)
            try:
                batch = next(self._iterator)
            except StopIteration:
                break
            self._read += 1
            if self._read > cursor.taken:
                state = None if self._keeper is None else self._keeper.state_dict()
                state = state if state is None else _codec.to_json(state, "a stream's state_dict()")
                self._ahead.append((batch, _Cursor(self._read, state)))
        while self._ahead and self._ahead[0][1].taken <= cursor.taken:
            self._ahead.popleft()
        if not self._ahead:
            return None
        batch, following = self._ahead[0]
        # The step may come again, after its first try has changed the tensors.
        return copy.deepcopy(batch), following._replace(is_last=len(self._ahead) == 1)


class StreamFeed:
    """One loop's use of its Stream. Every worker knows the cursors of all shards."""

    def __init__(self, stream: Stream, shards: int, seed: int) -> None:
        self._stream, self._seed = stream, seed
        self._cursors = [_Cursor()] * shards
        self._readers: dict[int, _Reader] = {}
        self._moved: dict[int, _Cursor] = {}
        self.is_used_up = False

    def from_the_start(self) -> StreamFeed:
        """Another use of the stream, which leaves this one's cursors alone."""
        return StreamFeed(self._stream, len(self._cursors), self._seed)

    def begin_step(self, share: list[int]) -> None:
        self._moved = {}
        self._readers = {shard: self._readers[shard] for shard in share if shard in self._readers}

    def batch(self, step: int, share: list[int], shard: int) -> Any:
        cursor = self._cursors[shard]
        if shard not in self._readers:
            self._readers[shard] = _Reader(
                self._stream, self._seed, shard, len(self._cursors), cursor
            )
        found = self._readers[shard].after(cursor)
        if found is None:
            raise UsageError(
                f"the stream of shard {shard} has no batch after its first {cursor.taken}; "
                "its factory must give at least one, and the same ones each time"
            )
        batch, self._moved[shard] = found
        return batch

    def before_vote(self, gather: Callable[[bytes], list[bytes]]) -> None:
        mine = json.dumps(list(self._moved.items())).encode()
        if len(mine) > MAX_CURSOR_BYTES:
            raise UsageError(
                f"the states of this replica's streams take {len(mine)} bytes, "
                f"and {MAX_CURSOR_BYTES} is the most; "
                "keep positions in state_dict(), and no buffers of samples"
            )
        self._moved = {s: _Cursor(*c) for theirs in gather(mine) for s, c in json.loads(theirs)}

    def on_commit(self) -> None:
        for shard, cursor in self._moved.items():
            self._cursors[shard] = cursor
            self.is_used_up |= cursor.is_last

    def state_dict(self) -> list[list[Any]]:
        return [list(cursor) for cursor in self._cursors]

    def load_state_dict(self, cursors: list[list[Any]]) -> None:
        if len(cursors) != len(self._cursors):
            raise UsageError(
                f"the checkpoint has a stream of {len(cursors)} shards, but the Job has "
                f"{len(self._cursors)}; give shards={len(cursors)}"
            )
        self._cursors, self._readers = [_Cursor(*cursor) for cursor in cursors], {}
        self.is_used_up = any(cursor.is_last for cursor in self._cursors)

    def close(self) -> None:
        self._readers = {}
