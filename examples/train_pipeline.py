"""Cuts the model into two pipeline stages, each with DDP over two replicas.

reknit run --nproc-per-node 4 --mesh dp=2,pp=2 examples/train_pipeline.py
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import reknit
from recipe import Recipe
from small_gpt import SmallGPT

MICROBATCHES = 2


class Half(nn.Module):
    """Its parameters keep the names that they have in the whole, and so in a checkpoint."""

    def __init__(self, whole: SmallGPT, stage: int) -> None:
        super().__init__()
        self.is_first = stage == 0
        self.blocks = nn.ModuleDict({str(stage): whole.blocks[stage]})
        if self.is_first:
            self.tokens, self.positions = whole.tokens, whole.positions
        else:
            self.head = whole.head

    def forward(self, x: Tensor) -> Any:
        (block,) = self.blocks.values()
        return block(self.tokens(x) + self.positions) if self.is_first else self.head(block(x))


def main() -> None:
    recipe = Recipe(__doc__)
    mesh, number = recipe.mesh, reknit.coordinate("pp")
    if mesh["pp"].size() != 2:
        raise reknit.UsageError("this model has two stages; give --mesh dp=2,pp=2")
    half = Half(recipe.model(), number)
    model = DistributedDataParallel(half, process_group=mesh.get_group("dp"))
    stage = PipelineStage(model, number, 2, recipe.device, group=mesh.get_group("pp"))
    weight = 1.0

    # The schedule runs the backward pass, so the shard's weight goes into its loss.
    def weighted_loss(logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) * weight

    schedule = Schedule1F1B(stage, MICROBATCHES, weighted_loss)
    job, optimizer = recipe.job(model)

    for step in job.steps(recipe.steps, data=recipe.batches()):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                windows, weight = shard.batch.to(recipe.device), shard.weight
                if stage.is_first:
                    schedule.step(windows[:, :-1].contiguous())
                else:
                    losses: list[Tensor] = []
                    schedule.step(target=windows[:, 1:], losses=losses)
                    step.mean("loss", sum(losses) / len(losses) / weight)
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
