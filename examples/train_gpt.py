"""Trains a small GPT on English text with stock DDP.

reknit run --nproc-per-node 4 examples/train_gpt.py
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import reknit
from english import Windows, load_text
from small_gpt import CONTEXT, SmallGPT


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT on English text.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--log-every", type=int, default=20)
    parser.add_argument("--text", help="a text file [default: Python's language reference]")
    parser.add_argument("--save", help="where to put the final weights")
    args = parser.parse_args()

    dist.init_process_group("reknit")
    torch.manual_seed(0)
    model = DistributedDataParallel(SmallGPT())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    job = reknit.Job(
        {"model": model, "optimizer": optimizer, "scheduler": scheduler}, shards=args.shards
    )
    data = reknit.Batches(Windows(list(load_text(args.text).encode()), CONTEXT + 1), batch_size=1)

    for step in job.steps(args.steps, data=data):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                loss = model(shard.batch)
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            optimizer.step()  # the commit point
            scheduler.step()
            if job.is_main and step.index % args.log_every == 0:
                print(
                    f"step {step.index:4}  loss {step.means['loss']:.4f}  "
                    f"ranks {dist.get_world_size()}"
                )

    if job.is_main and args.save:
        torch.save(model.module.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
