"""A model of many small tensors, in a plain DDP loop or in a reknit.Job, on reknit's backend.

After each step, each worker appends the time and its processor time to a file.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

import reknit

WIDTH = 8
LOG = os.open("cpu.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class Chain(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        linear = (nn.Linear(WIDTH, WIDTH) for _ in range(2000))
        norms = (nn.BatchNorm1d(WIDTH) for _ in range(800))
        self.layers = nn.ModuleList(linear if kind == "parameters" else norms)

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.layers:
            values = values + layer(values) / len(self.layers)
        return values.square().mean()


def note() -> None:
    os.write(LOG, f"{dist.get_rank()} {time.monotonic()} {time.process_time()}\n".encode())


def main(kind: str, loop: str) -> None:
    dist.init_process_group("reknit")
    model = nn.parallel.DistributedDataParallel(Chain(kind))
    optimizer = torch.optim.AdamW(model.parameters())
    while loop == "plain":
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH)).backward()
        optimizer.step()
        note()
    commit: Literal["end", "update"] = "end" if loop == "end" else "update"
    job = reknit.Job({"model": model, "optimizer": optimizer}, commit=commit)
    for step in job.steps(None):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                (model(torch.randn(4, WIDTH)) * shard.weight).backward()
            optimizer.step()
        note()


if __name__ == "__main__":
    main(*sys.argv[1:])
