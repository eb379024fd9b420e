"""Changes one element of one rank's parameters or optimizer state, again and again, by a seed."""

import json
import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reknit

FLIPS, APART = 8, 160
dist.init_process_group("reknit")
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(32, 16), nn.Linear(16, 1))
net[0].to(memory_format=torch.channels_last)
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
job = reknit.Job({"model": model, "optimizer": optimizer})
chance = random.Random(int(sys.argv[1]))
due = {APART * number + chance.randrange(1, 50) for number in range(FLIPS)}

for step in job.steps(FLIPS * APART):
    if step.index in due:
        seat, (name, parameter) = chance.randrange(3), chance.choice(list(net.named_parameters()))
        tensor = chance.choice([parameter.detach(), *optimizer.state[parameter].values()])
        place, bit = tuple(map(chance.randrange, tensor.shape)), chance.randrange(16, 24)
        if job.seat == seat:
            tensor.view(torch.int32)[place] ^= 1 << bit
            print(json.dumps({"step": step.index, "seat": seat, "name": name}), flush=True)
    with step:
        optimizer.zero_grad()
        for shard in step.shards():
            ((model(torch.randn(2, 2, 4, 4)) - 1).square().mean() * shard.weight).backward()
        optimizer.step()

torch.save([net.state_dict(), optimizer.state_dict()["state"]], f"result-{job.seat}.pt")
