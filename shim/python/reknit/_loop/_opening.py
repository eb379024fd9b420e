"""The checks with which a loop opens: what the script has, and that all ranks have the same."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from reknit import _torch
from reknit._checkpoint._checkpoints import Checkpoints
from reknit._data._batches import BatchesFeed
from reknit._data._passes import LoaderFeed
from reknit._distributed import _accelerate, _ddp, _mesh, _session
from reknit._native import UsageError
from reknit._state import _forgotten, _per_rank, _unrecoverable
from reknit._voting._rounds import Rounds

from ._step import Feed, Terms


def open_loop(
    rounds: Rounds,
    checkpoints: Checkpoints | None,
    terms: Terms,
    steps: tuple[int, int | None],
    feed: Feed | None,
    of_a_framework: dict[str, Any] | None,
) -> Callable[[], None]:
    """Gives what casts the opening vote. Until then, the state may still be set up."""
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
    rounds.fix_buckets()
    if _accelerate.is_in_use() and of_a_framework is None and not isinstance(feed, LoaderFeed):
        rounds.constraints.note_not_elastic(_accelerate.NOT_ELASTIC)
    if _session.is_joiner():
        return lambda: None
    if rounds.constraints.expects_equal_replicas:
        sums = {f"the state of {name!r}": n for name, n in rounds.state.fingerprints().items()}
        told = rounds.gather(json.dumps(sums).encode(), among_copies=True)
        advice = (
            f"by the mesh {_mesh.layout()} they hold copies of one part of the model, "
            "so make it from the same seed, broadcast it, "
            "declare it with Job(per_rank=...), or change --mesh"
        )
        _check_equal(list(zip(rounds.copies(), told, strict=True)), advice)
    start = checkpoints.open(start, feed is not None) if checkpoints else start
    _ddp.move_gradients_into_buckets()
    told_by_all = json.dumps(facts).encode()
    return lambda: _check_equal(rounds.open(start, told_by_all), "give every rank the same")


def _inspect(rounds: Rounds) -> None:
    state, constraints = rounds.state, rounds.constraints
    state.survey()
    others = [module for _, module in _forgotten.modules_of_the_script()]
    if found := _unrecoverable.find([*state.given, *others], constraints.is_vouched_for):
        constraints.unrecoverable, constraints.expects_equal_replicas = found.reason, False
        constraints.lost_in_a_resume = found.reason if found.is_lost_in_a_resume else None
        constraints.updates_together = True
    elif reason := _per_rank.tied_to_the_size(state.per_rank):
        constraints.own_state, constraints.updates_together = reason, _per_rank.has_zero()
        # No vouching could make it fit another size.
        constraints.not_elastic = constraints.not_elastic or reason
    elif _per_rank.is_sharded(state.parameters()):
        constraints.own_state = "the parameters are sharded over all replicas"
    constraints.expects_equal_replicas &= not constraints.own_state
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
