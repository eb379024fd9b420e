"""Has fewer ranks find the evaluation's loss that all would, since that picks the best model.

The Trainer divides each batch's loss by the tokens of one batch from every rank. So the ranks that
are left count those tokens first, as the seats would have had them.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from reknit._adapters import _accelerate
from reknit._basics._swaps import swapped
from reknit._data._passes import share_of
from reknit._data._samplers import Order, Split
from reknit._distributed import _accelerate as accelerate_state


@contextlib.contextmanager
def as_at_full_size(trainer: Any, seats: int) -> Iterator[None]:
    make, evaluate = trainer.get_eval_dataloader, trainer.evaluation_loop

    def get_eval_dataloader(*args: Any, **options: Any) -> Any:
        """A rank that is alone would get a loader that cannot be split."""
        if dist.get_world_size() > 1 or seats == 1:
            return make(*args, **options)
        with accelerate_state.counting(seats):
            loader = make(*args, **options)
        if split := _accelerate.split_of(loader, seats):
            split.set(0, 1)
            return loader
        vars(trainer).pop("_eval_dataloaders", None)
        return make(*args, **options)

    def evaluation_loop(loader: Any, *args: Any, **options: Any) -> Any:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        split = _accelerate.split_of(loader, seats)
        if not (split and ranks < seats and trainer.args.average_tokens_across_devices):
            return evaluate(loader, *args, **options)
        totals = _count_tokens(trainer, loader, split, seats)
        # Batches that only fill the last round up are dropped again.
        places = (min(at // seats, len(totals) - 1) for at in itertools.count(rank, ranks))
        with (
            accelerate_state.counting(seats),
            swapped(trainer, _get_num_items_in_batch=lambda *_: totals[next(places)]),
        ):
            return evaluate(loader, *args, **options)

    with swapped(trainer, get_eval_dataloader=get_eval_dataloader, evaluation_loop=evaluation_loop):
        yield


def _count_tokens(trainer: Any, loader: Any, split: Split, seats: int) -> list[Any]:
    rank, ranks, mine = dist.get_rank(), dist.get_world_size(), []
    batches = loader.base_dataloader
    with swapped(trainer.args, average_tokens_across_devices=False):
        for seat in share_of(seats, rank, ranks):
            split.set(seat, seats)
            with Order(batches, lambda _: None).looking_ahead():
                mine.append([trainer._get_num_items_in_batch([it], "cpu") for it in batches])
    split.set(rank, ranks)
    everyone: list[Any] = [None] * ranks
    dist.all_gather_object(everyone, mine)
    each = zip(*itertools.chain(*everyone), strict=False)
    return [
        None if None in counts else sum(counts[1:], counts[0]).to(trainer.args.device)
        for counts in each
    ]
