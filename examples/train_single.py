"""Trains the recipe in one process: the result that every layout must match.

python examples/train_single.py
"""

from __future__ import annotations

from recipe import Recipe


def main() -> None:
    recipe = Recipe(__doc__)
    model = recipe.model()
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
