"""Shards the parameters with FSDP2 inside each of two replicas.

reknit run --nproc-per-node 4 --mesh dp_replicate=2,dp_shard=2 examples/train_hsdp.py
"""

from __future__ import annotations

from torch.distributed.fsdp import fully_shard

import reknit
from recipe import Recipe


def main() -> None:
    recipe = Recipe(__doc__)
    model, mesh = recipe.model(), recipe.mesh
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["dp_replicate", "dp_shard"])
    job, optimizer = recipe.job(model)

    for step in job.steps(recipe.steps, data=recipe.batches()):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                # All ranks of a replica get the shard's batch, and each takes its part.
                part = shard.batch.chunk(mesh["dp_shard"].size())[reknit.coordinate("dp_shard")]
                loss = model(part.to(recipe.device))
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
