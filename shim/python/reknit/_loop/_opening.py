"""The checks with which a loop opens: what the script has, and that all ranks have the same."""

from __future__ import annotations

import json
from typing import Any

from torch.utils.data import DataLoader

from reknit import _torch
from reknit._checkpoint._checkpoints import Checkpoints
from reknit._data._batches import BatchesFeed
from reknit._data._passes import LoaderFeed
from reknit._distributed import _accelerate, _ddp, _mesh, _session
from reknit._native import UsageError
from reknit._state import _forgotten, _unrecoverable
from reknit._voting._rounds import Rounds

from ._step import Feed, Terms


def open_loop(
    rounds: Rounds,
    checkpoints: Checkpoints | None,
    terms: Terms,
    steps: tuple[int, int | None],
    feed: Feed | None,
    of_a_framework: dict[str, Any] | None,
) -> None:
    start, end = steps
    _inspect(rounds)
    _accelerate.hand_over_logs()
    facts: dict[str, Any] = {
        "shards": terms.shards,
        "seed": terms.seed,
        "commit": terms.commit,
        "n": end,
        "kind of data": type(feed).__name__.removesuffix("Feed") if feed else None,
        **dict.fromkeys(("length of the data", "batch_size", "shuffle")),
        **(feed.terms if isinstance(feed, (BatchesFeed, LoaderFeed)) else {}),
        "checkpoint_every": checkpoints and checkpoints.every,
        "elastic": rounds.constraints.is_vouched_for,
        "skip_nonfinite": terms.losses.skips,
        **(of_a_framework or {}),
    }
    rounds.end_set_up(facts | {"state": sorted(map(str, rounds.state.objects))})
    if _accelerate.is_in_use() and of_a_framework is None and not isinstance(feed, LoaderFeed):
        rounds.constraints.note_not_elastic(_accelerate.NOT_ELASTIC)
    if _session.is_joiner():
        return
    if rounds.constraints.expects_equal_replicas:
        sums = {f"the state of {name!r}": n for name, n in rounds.state.fingerprints().items()}
        told = rounds.gather(json.dumps(sums).encode(), among_copies=True)
        advice = (
            f"by the mesh {_mesh.layout()} they hold copies of one part of the model, "
            "so make it from the same seed, broadcast it, "
            "shard it only inside a replica, or change --mesh"
        )
        _check_equal(list(zip(rounds.copies(), told, strict=True)), advice)
    start = checkpoints.open(start, feed is not None) if checkpoints else start
    _ddp.move_gradients_into_buckets()
    _check_equal(rounds.open(start, json.dumps(facts).encode()), "give every rank the same")


def _inspect(rounds: Rounds) -> None:
    state, constraints = rounds.state, rounds.constraints
    state.survey()
    others = [module for _, module in _forgotten.modules_of_the_script()]
    if found := _unrecoverable.find([*state.given, *others], constraints.is_vouched_for):
        constraints.unrecoverable, constraints.expects_equal_replicas = found.reason, False
        constraints.lost_in_a_resume = found.reason if found.is_lost_in_a_resume else None
    # A loader that is in the dict has its place in the data there.
    if not any(isinstance(value, DataLoader) for value in state.given):
        _torch.tensors.before_each_batch(constraints.on_batch)


def _check_equal(told: list[tuple[int, bytes]], advice: str) -> None:
    (first, expected), *others = ((rank, json.loads(facts)) for rank, facts in told)
    for rank, theirs in others:
        for fact in expected | theirs:
            if theirs.get(fact) != expected.get(fact):
                raise UsageError(
                    f"{fact} differs between rank {first} and rank {rank}, and must be equal; "
                    f"{advice}"
                )
