"""Batches that depend only on the step and the shard, loaded by a real DataLoader."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from reknit._basics import _seeds
from reknit._native import UsageError

# The shards of this worker's Job, once there is one. `len()` needs them before the loop does.
job_shards: int | None = None
_MOST_NAMED = 64
_OURS = ("sampler", "batch_sampler", "generator", "persistent_workers", "drop_last", "in_order")


def check_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value.__index__())


class Batches:
    """Fills ``shard.batch`` from a map-style dataset, as the ``data`` of ``job.steps``.

    `batch_size` is per shard. A last partial global batch is dropped. Give `shards` only to ask for
    ``len()`` before the Job is made. Other options, such as ``num_workers``, are the DataLoader's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shards: int | None = None,
        **loader_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise UsageError("reknit.Batches needs a dataset with __len__ and __getitem__")
        for name in loader_options.keys() & _OURS:
            raise UsageError(
                f"reknit.Batches sets {name} itself, so that no sample is skipped or repeated; "
                "leave it out"
            )
        self.dataset, self.shuffle = dataset, shuffle
        self.batch_size = check_count("batch_size", batch_size)
        self._collate = collate_fn or default_collate
        self._shards = shards if shards is None else check_count("shards", shards)
        self._loader_options = loader_options

    def __len__(self) -> int:
        """The number of steps in one pass over the dataset."""
        shards = self._shards or job_shards
        if shards is None:
            raise UsageError(
                "len() of Batches depends on the shards; make the Job first, "
                "or give Batches(shards=...)"
            )
        return len(self.dataset) // (self.batch_size * shards)


class _Collated(Dataset[Any]):
    """Runs in the loader processes. Each of its items is one shard's batch."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed

    def __getitem__(self, order: tuple[int, list[int]]) -> Any:
        pass_index, indices = order
        samples = []
        for index in indices:
            _seeds.seed_all(self.seed, "sample", pass_index, index)
            samples.append(self.dataset[index])
        return self.collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


class BatchesFeed:
    """One loop's use of its Batches. It loads ahead, and starts over when the guess was wrong."""

    def __init__(self, batches: Batches, shards: int, seed: int, end: int | None) -> None:
        if batches._shards not in (None, shards):
            raise UsageError(
                f"Batches was given {batches._shards} shards, but the Job has {shards}"
            )
        self.steps_per_pass = len(batches)
        # What decides the samples, and so must be equal on all ranks.
        self.terms = {
            "length of the data": len(batches.dataset),
            "batch_size": batches.batch_size,
            "shuffle": bool(batches.shuffle),
        }
        if self.steps_per_pass == 0:
            raise UsageError(
                f"the dataset has {len(batches.dataset)} samples, "
                f"fewer than one step's {shards} shards x "
                f"{batches.batch_size}; lower batch_size or shards"
            )
        self._batches, self._shards, self._seed, self._end = batches, shards, seed, end
        self._order: tuple[int, torch.Tensor] | None = None
        self._next: tuple[int, list[int], int] = (0, [], 0)
        self._loader = DataLoader(
            _Collated(batches.dataset, batches._collate, seed),
            batch_size=None,
            sampler=self,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            persistent_workers=batches._loader_options.get("num_workers", 0) > 0,
            **batches._loader_options,
        )
        # This starts the loader processes, which a joiner had better do before others wait for it.
        self._loaded = iter(self._loader)

    def batch(self, step: int, share: list[int], shard: int) -> Any:
        # A step that comes again is loaded again, since its first try may have changed the tensors.
        if (step, share, shard) != self._next:
            self._next = (step, share, shard)
            self._loaded = iter(self._loader)
        batch = next(self._loaded)
        self._next = (step + 1, share, share[0]) if shard == share[-1] else (step, share, shard + 1)
        return batch

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        """The loader's sampler: this replica's shards, from the next one on."""
        first, share, shard = self._next
        steps = itertools.count(first) if self._end is None else range(first, self._end)
        places = (
            (step, s)
            for step in (steps if share else ())
            for s in share
            if (step, s) >= (first, shard)
        )
        return itertools.starmap(self._samples, places)

    def _samples(self, step: int, shard: int) -> tuple[int, list[int]]:
        pass_index, step_in_pass = divmod(step, self.steps_per_pass)
        size = self._batches.batch_size
        start = (step_in_pass * self._shards + shard) * size
        if not self._batches.shuffle:
            return pass_index, list(range(start, start + size))
        if self._order is None or self._order[0] != pass_index:
            generator = torch.Generator().manual_seed(
                _seeds.derive(self._seed, "order", pass_index)
            )
            self._order = (
                pass_index,
                torch.randperm(len(self._batches.dataset), generator=generator, device="cpu"),
            )
        return pass_index, self._order[1][start : start + size].tolist()

    def describe(self, step: int, shard: int) -> str:
        samples = self._samples(step, shard)[1]
        more = f" and {len(samples) - _MOST_NAMED} more" if len(samples) > _MOST_NAMED else ""
        return f"the samples {samples[:_MOST_NAMED]}{more}"

    def close(self) -> None:
        """Ends the loader processes."""
        del self._loaded, self._loader
