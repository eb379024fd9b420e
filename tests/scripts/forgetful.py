"""Has many ordinary habits at once, and a Job that is given little. Its argument is JSON."""

import copy
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

import reknit
from kills import Kills, there_is_a_plan_after, wait_until

settings = json.loads(sys.argv[1])
kills = Kills(settings.get("kills", []))
dist.init_process_group("reknit")
torch.manual_seed(0)
net = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Flatten(), nn.Linear(8, 4), nn.Linear(4, 1))
average = copy.deepcopy(net)
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(net[0].parameters(), 0.05, momentum=0.5)
rates = optimizer.param_groups[0]
schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
# None of these three is in the dict, and neither is the average.
head_optimizer = torch.optim.Adam(net[3].parameters(), 0.01)
head_schedule = lr_scheduler.LambdaLR(head_optimizer, lambda step: 1 / (1 + step))
scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
progress = reknit.Values(steps=0, epoch=0)
job = reknit.Job(
    {"model": model, "optimizer": optimizer, "schedule": schedule, "progress": progress},
    shards=6,
    checkpoint_dir=settings.get("folder"),
)

# Whatever a callback sets must outlast the undoing of a step.
job.on_epoch(lambda epoch: setattr(progress, "epoch", epoch))


def evaluate():
    kills.at("evaluation")
    dist.barrier()


stepped_in = None
for step in job.steps(16):
    if dist.get_world_size() < 3 and stepped_in == job.epoch:
        wait_until(lambda: there_is_a_plan_after(job.epoch))
    kills.step, stepped_in = step.index, job.epoch
    assert progress.epoch == job.epoch
    progress.steps += 1
    job.run("evaluation", evaluate)
    with step:
        model.zero_grad(set_to_none=False)
        if step.index == 5:
            optimizer.add_param_group({"params": net[2].parameters(), "lr": 0.02})
        if progress.steps == 12:
            rates["lr"] *= 2
        for shard in step.shards():
            kills.at("forward")
            loss = (model(torch.randint(9, (4, 2))) - 1).square().mean()
            scaler.scale(loss * shard.weight / 100).backward()
        scaler.step(head_optimizer)
        optimizer.step()
        scaler.update()
        head_schedule.step()
    schedule.step()
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), net.parameters(), strict=True):
            mean.lerp_(weight, 0.1)
    if step.committed and step.index == settings.get("stop"):
        break

result = [net.state_dict(), average.state_dict(), scaler.get_scale(), progress.steps]
torch.save(result, f"result-{job.seat}.pt")
