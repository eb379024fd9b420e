"""Knows which objects only rank 0 has set up, since another worker may become rank 0."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from reknit._distributed import _session


def by_name(objects: Iterable[Any]) -> dict[str, Any]:
    """By names that all workers give them, even if some have further ones."""
    counts: Counter[str] = Counter()
    named = {}
    for it in objects:
        counts[kind := type(it).__name__] += 1
        named[f"{kind} {counts[kind]}"] = it
    return named


def _filled(target: object) -> set[str]:
    return {name for name, value in vars(target).items() if value is not None}


class RankZero:
    """All ranks make it together, in set-up."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        dist.broadcast_object_list(first := [{name: _filled(it) for name, it in objects.items()}])
        self._of_rank_zero: dict[str, set[str]] = first[0]

    def not_set_up(self) -> list[Any]:
        """Those that lack an attribute which the first rank 0 had, such as an open file."""
        each = self._objects.items()
        return [it for name, it in each if self._of_rank_zero.get(name, set()) - _filled(it)]

    @staticmethod
    @contextlib.contextmanager
    def setting_up(target: object) -> Iterator[None]:
        """While its start hooks run again on this worker alone. They only add what it lacks."""
        session = _session.current()
        assert session
        before = {name: vars(target)[name] for name in _filled(target)}
        with session.rules.skipping_calls():
            yield
        vars(target).update(before)
