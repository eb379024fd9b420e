"""Asks a DataLoader's own samplers for the batches of any seat, in any pass over the data."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from reknit._basics import _memory, _progress

_INNER = ("batch_sampler", "sampler")


def _chain(loader: DataLoader[Any]) -> Iterator[Any]:
    """The samplers from the outermost one inwards."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        inner = (getattr(sampler, name, None) for name in _INNER)
        # Lightning wraps a sampler as the data set of a DistributedSampler.
        wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        sampler = next((it for it in inner if it is not None), wrapped)


class Split:
    """The sampler that gives each rank its part: PyTorch's, or Accelerate's."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._is_pytorchs = sampler, isinstance(sampler, DistributedSampler)

    @staticmethod
    def of(loader: DataLoader[Any], sizes: Container[int]) -> Split | None:
        """None unless a sampler splits the data among one of these numbers of ranks."""
        for sampler in _chain(loader):
            if isinstance(sampler, DistributedSampler):
                # A subclass may have used the rank as it was made.
                is_known = type(sampler).__module__.startswith(("torch.", "lightning"))
                return Split(sampler) if is_known and sampler.num_replicas in sizes else None
            if type(sampler).__name__ == "BatchSamplerShard":
                return Split(sampler) if sampler.num_processes in sizes else None
        return None

    def set(self, rank: int, ranks: int) -> None:
        sampler = self._sampler
        if not self._is_pytorchs:
            sampler.process_index, sampler.num_processes = rank, ranks
            return
        rounded = math.floor if sampler.drop_last else math.ceil
        sampler.rank, sampler.num_replicas = rank, ranks
        sampler.num_samples = rounded(len(sampler.dataset) / ranks)
        sampler.total_size = sampler.num_samples * ranks


class Order:
    """A sampler may draw from a generator that runs on from pass to pass. So each pass is drawn
    from where the one before has left the generators, whatever else has used them."""

    def __init__(self, loader: DataLoader[Any], set_pass: Callable[[int], object]) -> None:
        self._loader, self._set_pass = loader, set_pass
        # One with a seed of its own seeds its generator anew for each pass.
        owners = [loader, *(it for it in _chain(loader) if not hasattr(it, "initial_seed"))]
        found = (getattr(owner, "generator", None) for owner in owners)
        self._generators = [it for it in found if isinstance(it, torch.Generator)]
        # The generators' states at the start of a pass. All ranks should have rank 0's first.
        self.starts = {0: self._states()}
        self._draws = True

    def _states(self) -> Any:
        numpy = sys.modules.get("numpy.random")
        generators = [torch.default_generator, *self._generators]
        states = [_memory.read(generator.get_state()) for generator in generators]
        return random.getstate(), numpy and pickle.dumps(numpy.get_state()), states

    def _set_states(self, states: Any) -> None:
        random.setstate(states[0])
        if states[1]:
            sys.modules["numpy.random"].set_state(pickle.loads(states[1]))
        generators = [torch.default_generator, *self._generators]
        for generator, state in zip(generators, states[2], strict=True):
            generator.set_state(_memory.from_bytes(state))

    @contextlib.contextmanager
    def _drawing(self, states: Any) -> Iterator[None]:
        before = self._states()
        self._set_states(states)
        try:
            yield
        finally:
            self._set_states(before)

    def looking_ahead(self) -> contextlib.AbstractContextManager[None]:
        """Whatever reads the loader in the block leaves its generators where they are."""
        return self._drawing(self._states())

    def of_pass(self, index: int) -> list[Any]:
        """The indices of each batch, for the rank that the loader is set to."""
        while self._draws and index not in self.starts:
            self._draw(max(at for at in self.starts if at < index))
        return self._draw(index)

    @_progress.label("order of the samples")
    def _draw(self, index: int) -> list[Any]:
        loader = self._loader
        self._set_pass(index)
        with self._drawing(self.starts[index if self._draws else 0]):
            # A DataLoader first draws the seed of its processes.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            before = self._states()
            batches = list(next(_chain(loader)))
            self._draws = self._draws and self._states() != before
            near = {at: it for at, it in self.starts.items() if at in (0, index)}
            self.starts = near | {index + 1: self._states()}
        return batches
