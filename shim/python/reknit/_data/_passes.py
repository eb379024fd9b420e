"""A framework's DataLoader, read from any place in any pass, as a step that comes again needs.

A step takes a *window* of micro-batches from each seat. Each micro-batch is one shard.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from reknit._basics import _progress, _seeds

from ._samplers import Order, Split

# A longer sampler stands for an endless one, whose order could not be listed.
MOST_BATCHES = 50_000_000
_KEPT_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class Place(NamedTuple):
    pass_index: int
    # How many of each seat's micro-batches come before it in that pass.
    start: int


class Member(NamedTuple):
    rank: int
    ranks: int
    epoch: int


class Window(NamedTuple):
    # The micro-batches of each seat: none if the pass is over.
    size: int
    # The seats that the step's samples come from.
    seats: int
    # This rank's share, in order.
    batches: list[Any]
    ends_pass: bool


def share_of(count: int, replica: int, replicas: int) -> list[int]:
    """One replica's part of `count` things. The parts are in order, and differ by one at most."""
    return list(range(count * replica // replicas, count * (replica + 1) // replicas))


def can_be_indexed(loader: object) -> bool:
    # A subclass may do anything as it iterates.
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return False
    try:
        return len(loader) <= MOST_BATCHES
    except TypeError:
        return False


class _Collated(Dataset[Any]):
    """Runs in the loader processes. Each of its items is one micro-batch."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.dataset, self._collate, self._seed = loader.dataset, loader.collate_fn, seed
        self._is_batched = loader.batch_sampler is not None

    def __getattr__(self, name: str) -> Any:
        """A ``worker_init_fn`` may look for its data set's attributes."""
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, order: tuple[tuple[int, ...], Any]) -> Any:
        place, indices = order
        _seeds.seed_all(self._seed, "batch", *place)
        if not self._is_batched:
            return self._collate(self.dataset[indices])
        at_once = getattr(self.dataset, "__getitems__", None)
        return self._collate(at_once(indices) if at_once else [self.dataset[i] for i in indices])


def _unchanged(batch: Any) -> Any:
    return batch


class Indexed:
    """For a loader whose sampler names the samples. All ranks make it together, in set-up."""

    is_collective = False

    def __init__(
        self, loader: DataLoader[Any], set_pass: Callable[[int], object], seats: int, seed: int
    ) -> None:
        self._split = Split.of(loader, (dist.get_world_size(), seats))
        self._order, self._seats, self._seat = Order(loader, set_pass), seats, dist.get_rank()
        self.not_elastic = (
            None
            if self._split or seats == 1
            else "the DataLoader's sampler cannot give another rank's samples"
        )
        if self._split:
            self._split.set(self._seat, seats)
            dist.broadcast_object_list(first := [self._order.starts])
            self._order.starts = first[0]
        self.length: int | None = len(loader)
        self._orders: dict[tuple[int, int], list[Any]] = {}
        self._next: tuple[Place, int, int, int] | None = None
        self._loaded: Iterator[Any] = iter(())
        self._loader = DataLoader(
            _Collated(loader, seed),
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            **{name: getattr(loader, name) for name in _KEPT_OPTIONS},
        )

    def window(self, place: Place, size: int, member: Member) -> Window:
        """It loads ahead, and starts over when the guess was wrong."""
        assert self.length is not None
        wanted = place, size, member.rank, member.ranks
        if wanted != self._next:
            self._next = wanted
            self._loaded = iter(self._loader)
        taken = max(0, min(size, self.length - place.start))
        count = len(self._share(taken, *wanted[2:]))
        self._next, batches = wanted, list(itertools.islice(self._loaded, count))
        self._next = Place(place.pass_index, place.start + taken), *wanted[1:]
        seats = self._seats if self._split else member.ranks
        return Window(taken, seats, batches, place.start + taken >= self.length)

    def _share(self, size: int, rank: int, ranks: int) -> list[tuple[int, int]]:
        """For each micro-batch, its seat and its place in the window."""
        if not self._split:
            return [(self._seat, at) for at in range(size)]
        return [divmod(shard, size) for shard in share_of(self._seats * size, rank, ranks)]

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        """The loader's sampler: this rank's micro-batches, from the next to the pass's end."""
        assert self._next and self.length is not None
        (index, first), size, rank, ranks = self._next
        for start in range(first, self.length, size):
            for seat, at in self._share(min(size, self.length - start), rank, ranks):
                yield (index, seat, start + at), self._order_of(index, seat)[start + at]

    def _order_of(self, index: int, seat: int) -> list[Any]:
        if (index, seat) not in self._orders:
            if self._split:
                self._split.set(seat, self._seats)
            self._orders = {key: it for key, it in self._orders.items() if key[0] == index}
            self._orders[index, seat] = self._order.of_pass(index)
        return self._orders[index, seat]

    def close(self) -> None:
        """Ends the loader processes."""
        del self._loaded, self._loader


class Iterated:
    """For any other loader. A worker gets to a place by reading its pass from the start."""

    not_elastic: str | None = "an iterable data set cannot give another rank's samples"

    def __init__(
        self, loader: Iterable[Any], set_pass: Callable[[int], object], is_collective: bool
    ) -> None:
        """One that `is_collective` is read by all ranks together, so all start over for one."""
        self._loader, self._set_pass, self.is_collective = loader, set_pass, is_collective
        try:
            self.length: int | None = len(loader) if isinstance(loader, Sized) else None
        except (TypeError, NotImplementedError):
            self.length = None
        # Ranks draw alike just where the script has seeded them alike.
        self._seed = torch.initial_seed()
        self._loaded: Iterator[Any] = iter(())
        # What has been read and may be needed again, and the place of its first.
        self._held: list[Any] = []
        self._place: Place | None = None
        self._epoch = 0

    def window(self, place: Place, size: int, member: Member) -> Window:
        at, is_stale = self._place, self.is_collective and member.epoch != self._epoch
        if at is None or at.pass_index != place.pass_index or at > place or is_stale:
            self._set_pass(place.pass_index)
            _seeds.seed_all(self._seed, "pass", place.pass_index)
            self._loaded, self._held, at = iter(self._loader), [], Place(place.pass_index, 0)
        self._place, self._epoch = place, member.epoch
        read = at.start + len(self._held)
        del self._held[: place.start - at.start]
        # One more than the window shows whether that is the last.
        end = place.start + size + 1
        for number in range(read, end if self.length is None else min(end, self.length)):
            _progress.current().beat()
            _seeds.seed_all(self._seed, "batch", place.pass_index, number)
            batch = list(itertools.islice(self._loaded, 1))
            if not batch:
                break
            self._held += batch if number >= place.start else []
        batches = self._held[:size]
        return Window(len(batches), member.ranks, batches, len(self._held) <= size)

    def close(self) -> None:
        del self._loaded


class LoaderFeed:
    """Such a loader as the ``data`` of ``job.steps``."""

    def __init__(
        self, data: Indexed, size: int, member: Callable[[], Member], on_shard: Callable[..., Any]
    ) -> None:
        """`on_shard` gets each batch and whether it is the rank's last, and gives the batch."""
        assert data.length is not None
        self._data, self._size, self._length = data, size, data.length
        self._member, self._on_shard = member, on_shard
        self.steps_per_pass = -(-data.length // size)
        self.terms = {"length of the data": data.length, "batch_size": size}
        self.window = Window(0, 0, [], False)

    def load(self, step: int) -> int:
        """Gives the step's number of shards."""
        index, steps = divmod(step, self.steps_per_pass)
        place = Place(index, steps * self._size)
        self.window = self._data.window(place, self._size, self._member())
        return self.window.size * self.window.seats

    def batch(self, step: int, share: list[int], shard: int) -> Any:
        return self._on_shard(self.window.batches[shard - share[0]], shard == share[-1])

    def close(self) -> None:
        self._data.close()
