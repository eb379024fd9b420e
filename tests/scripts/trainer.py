"""The tests' training script. Its one argument is JSON; see `Settings`."""

import json
import os
import random
import sys
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import reknit
from devices import use_device
from kills import Kills, called_from, there_is_a_plan_after, wait_until

SHARDS = 8
MAX_STEPS = 20_000


@dataclass
class Settings:
    # With everything that makes a result hard to repeat, or else plain SGD.
    rich: bool = False
    # None: until there is a file named "stop".
    steps: int | None = 24
    loaders: int = 0
    device: str = os.environ.get("REKNIT_TEST_DEVICE", "cpu")
    ddp: dict = field(default_factory=dict)
    kills: list = field(default_factory=list)
    # Below full size, run one step and then wait for the next plan, however slow the joiners are.
    await_growth: bool = False
    # Seconds between steps, so that a test which takes long does not run up thousands of them.
    pause: float = 0
    # Seconds of processor time that each step takes beyond its own.
    work: float = 0


class Noisy(torch.utils.data.Dataset):
    """Augments its samples from all three global generators."""

    def __init__(self):
        self.x = torch.randn(200, 16, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(16) * random.random() * float(numpy.random.rand())
        return self.x[index] + 0.1 * noise, self.x[index].sum().sin()


class Net(nn.Module):
    def __init__(self, rich):
        super().__init__()
        width = 384 if rich else 32
        norm = nn.BatchNorm1d if rich else nn.LayerNorm
        layers = [nn.Linear(16, width), norm(width), nn.Tanh(), nn.Dropout(0.2)]
        self.body = nn.Sequential(
            *layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)
        )
        self.head = nn.Linear(width, 1)
        # Plain SGD moves one element for each shard of each step, by as much as that shard counted.
        self.tally = nn.Parameter(torch.zeros(1 if rich else MAX_STEPS, SHARDS))

    def forward(self, x, y, step=0, shard=0):
        error = (self.head(self.body(x)).squeeze(1) - y).square().mean()
        return error - self.tally[step % len(self.tally), shard]


class Counter:
    """A small registered object that changes before the commit point."""

    def __init__(self):
        self.steps = 0

    def state_dict(self):
        if called_from("transfer"):
            kills.at("donor")
        return {"steps": self.steps}

    def load_state_dict(self, state):
        if called_from("transfer"):
            kills.at("joiner loads")
        self.steps = state["steps"]


def wrap(net):
    options = {"bucket_cap_mb": 0.25, **settings.ddp}
    hook = options.pop("hook", None)
    if options.pop("delay", False):
        options["delay_all_reduce_named_params"] = list(net.head.named_parameters("head"))
        options["param_to_hook_all_reduce"] = net.body[0].weight
    if options.get("find_unused_parameters"):
        net.unused = nn.Linear(2, 2)
    model = DistributedDataParallel(net, **options)
    if hook:
        model.register_comm_hook(None, getattr(default_hooks, hook))
    return model


def evaluate():
    model.eval()
    total = torch.zeros(2, dtype=torch.float64, device=settings.device)
    with torch.no_grad():
        for index in job.split(range(7)):
            x = dataset.x[index : index + 1].to(settings.device)
            total += total.new_tensor([model.module.head(model.module.body(x)).item(), 1])
    kills.at("evaluation")
    dist.all_reduce(total)
    model.train()
    return total.tolist()


settings = Settings(**json.loads(sys.argv[1]))
kills = Kills(settings.kills)
kills.at("joiner starts" if reknit.is_joiner() else "first line")
dist.init_process_group("reknit")
use_device(settings.device)
full_size = dist.get_world_size()
run_id = [uuid.uuid4().hex]
dist.broadcast_object_list(run_id)
# Only DDP's first broadcast makes the ranks equal.
torch.manual_seed(kills.seat)
model = wrap(Net(settings.rich).to(settings.device))
dist.barrier()
kills.at("joiner sets up" if reknit.is_joiner() else "set-up")

LEARNING_RATE = 0.02
kind = torch.optim.AdamW if settings.rich else torch.optim.SGD
optimizer = kind(model.parameters(), lr=LEARNING_RATE / (10 if settings.rich else 1))
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 15] if settings.rich else [], 0.5)
# It starts so high, and grows so soon, that some updates are skipped.
scaler = torch.amp.GradScaler(settings.device, 2.0**125, growth_interval=2, enabled=settings.rich)
counter, dataset = Counter(), Noisy()
state = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "scaler": scaler,
    "counter": counter,
}
job = reknit.Job(state, shards=SHARDS, seed=3)
data = reknit.Batches(dataset, 3, num_workers=settings.loaders)

stepped_in = None
with open(f"diary-{os.getpid()}.jsonl", "w", buffering=1) as diary:
    for step in job.steps(settings.steps, data=data):
        kills.step = step.index
        ranks = dist.get_world_size()
        if settings.await_growth and ranks < full_size and stepped_in == job.epoch:
            wait_until(lambda: there_is_a_plan_after(job.epoch))
        stepped_in = job.epoch
        with step:
            counter.steps += 1
            busy_until = time.thread_time() + settings.work
            while time.thread_time() < busy_until:
                pass
            for shard in step.shards():
                x, y = (tensor.to(settings.device) for tensor in shard.batch)
                loss = model(x.mul_(1.5), y, step.index, shard.index)
                kills.at("forward")
                if shard.index == step.share[-1]:
                    kills.inside("collective", "wait")
                scaler.scale(loss * shard.weight).backward()
                step.mean("shard", shard.index)
            step.mean("stop", Path("stop").exists())
            if settings.rich:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            # With BatchNorm, a vote begins with the broadcast of rank 0's buffers.
            kills.inside("vote", "_submit" if settings.rich else "_vote")
            scale = scaler.get_scale()
            scaler.step(optimizer)
            kills.at("after the vote")
            scaler.update()
            scheduler.step()
            optimizer.zero_grad(set_to_none=not settings.rich)
            assert step.means["shard"] == (SHARDS - 1) / 2
        line = {"step": step.index, "committed": step.committed, "ranks": ranks}
        print(
            json.dumps(line | {"skipped": step.committed and scaler.get_scale() < scale}),
            file=diary,
        )
        kills.at("between steps")
        time.sleep(settings.pause)
        if step.ends_pass:
            print(
                json.dumps({"step": step.index, "evaluated": job.run("eval", evaluate)}), file=diary
            )
        if step.committed and step.means["stop"]:
            break

kills.step = None
kills.at("after the loop")
saved = {name: value.state_dict() for name, value in state.items()}
saved["scheduler"] = scheduler.get_last_lr()
saved["optimizer"] = saved["optimizer"]["state"]
if not settings.rich:
    saved["counts"] = saved["model"].pop("module.tally") * SHARDS / LEARNING_RATE
buckets = len(model.reducer._get_zeros_like_grad_buckets())
saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, saved)
torch.save(
    {"state": saved, "buckets": buckets, "steps": counter.steps, "run_id": run_id[0]},
    f"result-{job.seat}.pt",
)
dist.barrier()
dist.destroy_process_group()
