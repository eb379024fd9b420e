"""A job that does nothing but vote and make small collectives."""

from __future__ import annotations

import os
import time

import torch
import torch.distributed as dist

import reknit

BARRIERS = 96

dist.init_process_group("reknit")
value, values = torch.zeros(16), torch.zeros(16 * dist.get_world_size())
with open("steps.log", "a", buffering=1) as log:
    for step in reknit.Job({"nothing": torch.nn.Identity()}).steps(None):
        with step:
            dist.all_reduce(value)
            dist.broadcast(value, dist.get_world_size() - 1)
            dist.all_gather_into_tensor(values, value)
            for _ in range(BARRIERS):
                dist.barrier()
        if dist.get_rank() == 0:
            print(time.monotonic(), step.index, os.getpid(), dist.get_world_size(), file=log)
