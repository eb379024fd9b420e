"""Trains until there is a file `stop`. Its one weight is a sum that shows every step and shard."""

import json
import os
import time

import torch
import torch.distributed as dist

import reknit

os.chdir(os.path.dirname(__file__))
dist.init_process_group("reknit")
layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
job = reknit.Job({"model": model, "optimizer": optimizer}, shards=12, checkpoint_dir="saved")
for step in job.steps(None):
    with step:
        optimizer.zero_grad()
        for shard in step.shards():
            value = torch.tensor([step.index + shard.index], dtype=torch.float64)
            (model(value).sum() * shard.weight).backward()
            step.mean("stop", os.path.exists("stop"))
        time.sleep(0.1)
        while os.path.exists("long-step"):
            open(f"in-long-step-{job.seat}", "w").close()
            time.sleep(0.1)
        optimizer.step()
    line = {"step": step.index, "committed": step.committed, "ranks": dist.get_world_size()}
    line |= {"seat": job.seat, "pid": os.getpid(), "weight": layer.weight.item()}
    with open("diary.jsonl", "a") as diary:
        diary.write(json.dumps(line) + "\n")
    if step.committed and step.means["stop"]:
        break
