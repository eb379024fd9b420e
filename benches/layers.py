"""A worker for the benchmarks of devices: one model, with a reknit.Job or with stock PyTorch.

Rank 0 prints a line of JSON for each try at a step.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reknit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", choices=["dense", "wide", "compiled"], required=True)
parser.add_argument("--device", default="cpu")
parser.add_argument("--stock", action="store_true")
parser.add_argument("--hsdp", action="store_true")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--kill-at", type=int, help="rank 1 dies there, before its backward pass")
args = parser.parse_args()
on_device = args.device != "cpu"


class Scale(nn.Module):
    """Its gradient and its activation take 4 MiB each, and almost no time."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1 << 20))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).tanh()


class Stack(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer(input)
        return input.square().mean()


def take_peak_bytes() -> int:
    if on_device:
        peak: int = torch.accelerator.max_memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        return peak
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024


def make_model() -> nn.Module:
    torch.manual_seed(0)
    if args.model == "wide":
        model: nn.Module = Stack(*(Scale() for _ in range(120)))
    else:
        width = args.width
        blocks = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
            for _ in range(12)
        )
        model = Stack(*blocks)
    model.to(args.device)
    if args.model == "compiled":
        model.compile()
    if not args.hsdp:
        return nn.parallel.DistributedDataParallel(model)
    shape, names = (2, dist.get_world_size() // 2), ("dp_replicate", "dp_shard")
    mesh = init_device_mesh(args.device, shape, mesh_dim_names=names)
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh)
    return model


def train(weights: Iterator[float], index: int) -> None:
    global loss  # As in most scripts, it outlives its step.
    optimizer.zero_grad()
    for weight in weights:
        shape = (1 << 20,) if args.model == "wide" else (4 * args.width, args.width)
        loss = model(torch.randn(shape, device=args.device))
        if index == args.kill_at:
            if os.environ["RANK"] == "1" and not reknit.is_joiner():
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
        (loss * weight).backward()
    optimizer.step()


@contextlib.contextmanager
def measured(index: int) -> Iterator[None]:
    yield
    if index == args.steps - 1 and on_device:
        torch.accelerator.synchronize()
    if os.environ["RANK"] == "0":
        line = {
            "step": index,
            "at": time.monotonic(),
            "ranks": dist.get_world_size(),
            "peak": take_peak_bytes(),
        }
        print(json.dumps(line), flush=True)


if on_device:
    count = torch.accelerator.device_count()
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % count)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > count:
        # NCCL takes several ranks on one GPU if it believes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
dist.init_process_group(
    dist.get_default_backend_for_device(args.device) if args.stock else "reknit"
)
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
loss: Tensor
take_peak_bytes()
if args.stock:
    for index in range(args.steps):
        with measured(index):
            train(iter([1.0]), index)
else:
    for step in reknit.Job({"model": model, "optimizer": optimizer}, elastic=True).steps(
        args.steps
    ):
        with measured(step.index), step:
            step.mean("stop", Path("stop").exists())
            train((shard.weight for shard in step.shards()), step.index)
        if step.committed and step.means["stop"]:
            break
dist.destroy_process_group()
