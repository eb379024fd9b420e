"""Shards the parameters with FSDP2 over all ranks, so that a lost rank comes back from a snapshot.

reknit run --nproc-per-node 3 examples/train_fsdp.py
"""

from __future__ import annotations

from torch.distributed.fsdp import fully_shard

from recipe import Recipe


def main() -> None:
    recipe = Recipe(__doc__)
    model = recipe.model()
    for module in (*model.blocks, model):
        fully_shard(module)
    job, optimizer = recipe.job(model)

    for step in job.steps(recipe.steps, data=recipe.batches()):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                loss = model(shard.batch.to(recipe.device))
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
