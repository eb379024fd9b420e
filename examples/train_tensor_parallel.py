"""Splits each layer's large matrices over two ranks, in two replicas.

reknit run --nproc-per-node 4 --mesh dp=2,tp=2 examples/train_tensor_parallel.py
"""

from __future__ import annotations

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from recipe import Recipe


def average_gradients(model: nn.Module, replicas: dist.ProcessGroup) -> None:
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    shards = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]
    for work in [dist.all_reduce(shard, group=replicas, async_op=True) for shard in shards]:
        assert work is not None
        work.wait()
    for shard in shards:
        shard.div_(replicas.size())


def main() -> None:
    recipe = Recipe(__doc__)
    model, mesh = recipe.model(), recipe.mesh
    for block in model.blocks:
        plan = {
            "attend.1": ColwiseParallel(output_layouts=Replicate()),
            "think.1": ColwiseParallel(),
            "think.3": RowwiseParallel(),
        }
        parallelize_module(block, mesh["tp"], plan)
    # Its own all-reduce gives the same at any number of replicas, which reknit cannot know.
    job, optimizer = recipe.job(model, elastic=True)

    for step in job.steps(recipe.steps, data=recipe.batches()):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                loss = model(shard.batch.to(recipe.device))
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            average_gradients(model, mesh.get_group("dp"))
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
