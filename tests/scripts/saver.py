"""Trains with checkpoints. Its one argument is JSON; see `Settings`.

The two positions of a replica have different models under the same names.
"""

import contextlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint.filesystem
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reknit
from kills import Kills, wait_until


@dataclass
class Settings:
    folder: str
    every: int | None = None
    keep: int = 3
    loaders: int = 0
    kills: list = field(default_factory=list)
    # Seat 1 comes to the point "writing" in this step's checkpoint, and seat 3 waits for that.
    dies_writing: int | None = None
    # In this step, or after it, rank 0 waits until the job is halted. It does so once.
    hold: int | None = None
    talks_between_steps: bool = False
    # After this step it saves, and then fills the disk.
    fills_disk: int | None = None


def hold():
    if step.index == settings.hold and job.is_main and not Path("held").exists():
        Path("held").touch()
        print("holding", flush=True)
        wait_until(lambda: reknit._distributed._session.current().is_halted)
        print("halted", flush=True)


def write_data(writer, *args):
    written = usual_write_data(writer, *args)
    if str(writer.path).endswith(f"-{settings.dies_writing}") and job.seat == 1:
        kills.at("writing")
    return written


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass


settings = Settings(**json.loads(sys.argv[1]))
kills, writer = Kills(settings.kills), torch.distributed.checkpoint.filesystem.FileSystemWriter
usual_write_data, writer.write_data = writer.write_data, write_data
mesh = reknit.mesh("cpu")
torch.manual_seed(reknit.coordinate("pp"))
net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1))
model = DistributedDataParallel(net, process_group=mesh.get_group("dp"))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
job = reknit.Job(
    {"model": model, "optimizer": optimizer, "scheduler": scheduler},
    shards=3,
    elastic=True,
    checkpoint_dir=settings.folder,
    checkpoint_every=settings.every,
    keep=settings.keep,
)
data = reknit.Batches(torch.randn(100, 8), 4, num_workers=settings.loaders)

for step in job.steps(20, data=data):
    kills.step = step.index
    with step:
        # Gradients add up over two steps, so those of every other checkpoint are state too.
        for shard in step.shards():
            if step.index == settings.dies_writing and job.seat == 3:
                wait_until(Path("killed-0").exists)
            kills.at("forward")
            (model(shard.batch).square().mean() * shard.weight).backward()
        if not settings.talks_between_steps:
            hold()
        if step.index % 2:
            optimizer.step()
            kills.at("after the vote")
            scheduler.step()
            optimizer.zero_grad()
    if step.committed:
        print(json.dumps({"step": step.index}), flush=True)
    if settings.talks_between_steps:
        hold()
        dist.barrier()
    if step.index == settings.fills_disk and job.save() and job.is_main:
        fill(Path(settings.folder).parent)
