"""Trains on a stream of lines, with each token of a step counting alike however long its line is.

reknit run --nproc-per-node 2 examples/train_stream.py
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import reknit
from english import load_text
from recipe import BATCH_SIZE, Recipe
from small_gpt import CONTEXT, PADDING


class Lines:
    """One shard's lines in padded batches. Its state lets another worker go on where it stood."""

    def __init__(self, shard: int, shards: int) -> None:
        lines = [line.strip().encode()[: CONTEXT + 1] for line in load_text().splitlines()]
        self._lines, self._next = [line for line in lines if len(line) > 1][shard::shards], 0

    def __iter__(self) -> Iterator[Tensor]:
        while lines := self._lines[self._next : self._next + BATCH_SIZE]:
            self._next += len(lines)
            rows = [torch.tensor(list(line)) for line in lines]
            yield pad_sequence(rows, batch_first=True, padding_value=PADDING)

    def state_dict(self) -> dict[str, int]:
        return {"next": self._next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._next = state["next"]


def main() -> None:
    recipe = Recipe(__doc__)
    model = DistributedDataParallel(recipe.model())
    # Its own all-reduce gives the same at any number of replicas, which reknit cannot know.
    job, optimizer = recipe.job(model, elastic=True)

    for step in job.steps(recipe.steps, data=reknit.Stream(Lines)):
        with step:
            optimizer.zero_grad()
            tokens = torch.zeros((), device=recipe.device)
            for shard in step.shards():
                tokens += (shard.batch[:, 1:] != PADDING).sum()
            # Outside the shards, since replicas have different numbers of them.
            dist.all_reduce(tokens)
            for shard in step.shards():
                part = model(shard.batch.to(recipe.device), reduction="sum") / tokens
                # DDP divides by the number of replicas, and these parts are meant to be added up.
                (part * dist.get_world_size()).backward()
                step.mean("loss", part * job.shards)
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
