"""Trains with evaluations, sections and slow saves, all of which bear on the state.

Its arguments are the folder, the number of steps, and by how much its waits are stretched.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter
from torch.nn.parallel import DistributedDataParallel

import reknit

folder, steps, slowness = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


def write_slowly(*args, usual=FileSystemWriter.write_data):
    time.sleep(0.3 * slowness)
    return usual(*args)


def evaluate(seconds):
    time.sleep(seconds * slowness)
    score = model(torch.ones(4, 8)).detach().square().mean()
    dist.all_reduce(score)
    return float(score)


FileSystemWriter.write_data = write_slowly
dist.init_process_group("reknit")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
model, average = DistributedDataParallel(net), torch.optim.swa_utils.AveragedModel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
sums = reknit.Values(loss=0.0, score=0.0)
state = {"model": model, "optimizer": optimizer, "average": average, "sums": sums}
job = reknit.Job(state, shards=3, checkpoint_dir=folder, checkpoint_every=5)

for step in job.steps(steps, data=reknit.Batches(torch.randn(96, 8), 4)):
    with step:
        optimizer.zero_grad()
        for shard in step.shards():
            time.sleep((1.3 if step.index % 12 == 9 else 0.05) * slowness)
            loss = model(shard.batch).square().mean()
            (loss * shard.weight).backward()
            step.mean("loss", loss)
        optimizer.step()
        os.write(1, json.dumps({"step": step.index, "pid": os.getpid()}).encode() + b"\n")
        if step.index % 12 == 3:
            with job.section("upload"):
                time.sleep(1.3 * slowness)
        scheduler.step()
    if not step.committed:
        continue
    average.update_parameters(net)
    if step.index % 3 == 2:
        model.eval()
        sums.score += job.run("evaluation", lambda: evaluate(1.3 if step.index % 12 == 5 else 0.1))  # noqa: B023
        model.train()
    elif step.index % 12 == 7:
        time.sleep(1.3 * slowness)
    sums.loss += step.means["loss"]
