"""Trains with state that has no replica. Each worker keeps a diary, and saves its own state."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import reknit
from devices import use_device
from kills import Kills

SETTINGS = json.loads(sys.argv[1])
setting = SETTINGS.get
kind, kills = setting("kind"), Kills(setting("kills", []))
dist.init_process_group("reknit")
DEVICE = use_device(setting("device", "cpu"))
torch.manual_seed(0)
width = setting("width", 12)
layers = nn.Linear(7, width), nn.Tanh(), nn.Dropout(setting("dropout", 0.1)), nn.Linear(width, 5)
model, per_rank = nn.Sequential(*layers).to(DEVICE), {}
if kind == "fsdp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
elif kind == "tp":
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, reknit.mesh(DEVICE.type)["tp"], plan)
elif kind != "single":
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
if kind == "powersgd":
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    compression = hooks.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(compression, hooks.powerSGD_hook)
elif kind == "declared":
    per_rank = {"history": (history := reknit.Values(mean=0.0))}
if kind == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
seen = reknit.Values(losses=0.0)
job = reknit.Job(
    {"model": model, "optimizer": optimizer, "seen": seen},
    per_rank=per_rank,
    shards=setting("shards"),
    commit=setting("commit", "update"),
    checkpoint_dir=setting("folder"),
    checkpoint_every=setting("every"),
)


def kill_inside(owner, name, point):
    usual = getattr(owner, name)

    def method(*args, **options):
        kills.at(point)
        return usual(*args, **options)

    setattr(owner, name, method)


if setting("kills"):
    from reknit._snapshots import _moves, _slots
    from reknit._state import _state

    kill_inside(_slots, "checksum_of", "snapshot")
    kill_inside(_state.State, "load", "restore")
    kill_inside(_moves.Mover, "_receive", "copy")
    if kind == "zero":
        kill_inside(optimizer, "_sync_params", "update")


def loss_of(inputs):
    return (model(inputs) - inputs[:, :5].sin()).square().mean()


def evaluate():
    kills.at("evaluation")
    with torch.no_grad():
        dist.all_reduce(loss := loss_of(torch.ones(2, 7, device=DEVICE)))
    return float(loss)


def write(**line):
    with open(f"diary-{os.getpid()}.jsonl", "a") as diary:
        diary.write(json.dumps(line) + "\n")


evaluation = setting("evaluation")
for step in job.steps(setting("steps")):
    with step:
        optimizer.zero_grad()
        if setting("clamps"):
            for parameter in model.parameters():
                parameter.data.mul_(0.999)
        time.sleep(setting("pause", 0))
        for shard in step.shards():
            kills.at("forward")
            loss = loss_of(torch.randn(4, 7).to(DEVICE))
            if kind == "declared":
                history.mean += 0.1 * (loss.item() - history.mean)
                loss = loss * (1 + history.mean)
            (loss * shard.weight).backward()
            step.mean("loss", loss)
        step.mean("stops", Path("stop").exists())
        optimizer.step()
        kills.at("after the vote")
        scheduler.step()
        if evaluation == "inside" and step.index % 3 == 2:
            seen.losses += job.run("evaluation", evaluate)
    # A snapshot is begun before the next step's block.
    kills.step = step.index + step.committed
    write(
        step=step.index,
        committed=step.committed,
        repeat=step.is_repeat,
        ranks=dist.get_world_size(),
    )
    if not step.committed:
        continue
    seen.losses += step.means["loss"]
    if evaluation == "outside" and step.index % 3 == 2:
        seen.losses += job.run("evaluation", evaluate)
    if step.means["stops"]:
        break


def local(value):
    return getattr(value, "to_local", lambda: value)().detach().cpu()


for module in model.modules():
    getattr(module, "reshard", lambda: None)()
kept = getattr(optimizer, "optim", optimizer).state.values()
state = {
    "weights": [local(it) for it in model.parameters()],
    "moments": [local(it) for each in kept for it in each.values()],
    "numbers": [seen.losses, optimizer.param_groups[0]["lr"], scheduler.last_epoch],
}
torch.save(state, f"result-{job.seat}.pt")
