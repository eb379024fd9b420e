"""The benchmarks' training script: a plain DDP loop, one with checkpoints, or a reknit.Job.

All do the same work in a step, on the small GPT or on distilgpt2. Each worker appends to a file
when it commits.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
from english import Windows, load_text
from small_gpt import CONTEXT, SmallGPT

__all__ = ["SHARDS", "SmallGPT", "batch", "note"]

SHARDS, BATCH = 4, 2
CHECKPOINT = Path("checkpoint.pt")
WINDOWS = Windows(list(load_text().encode()), CONTEXT + 1).pieces
LOG = os.open("steps.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def batch(step: int, shard: int) -> Tensor:
    start = (step * SHARDS + shard) * BATCH % (len(WINDOWS) - BATCH)
    return WINDOWS[start : start + BATCH]


def note(step: int, ranks: int) -> None:
    os.write(LOG, f"{time.monotonic()} {step} {os.getpid()} {ranks}\n".encode())


class DistilGPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # By name, or every job's template would import it ahead.
        models = importlib.import_module("transformers").AutoModelForCausalLM
        self.model = models.from_pretrained("distilbert/distilgpt2").train()

    def forward(self, windows: Tensor) -> Tensor:
        loss: Tensor = self.model(windows[:1], labels=windows[:1]).loss
        return loss


def set_up(backend: str) -> tuple[DistributedDataParallel, torch.optim.Optimizer]:
    dist.init_process_group(backend)
    torch.manual_seed(0)
    model = DistributedDataParallel(DistilGPT2() if "distilgpt2" in sys.argv else SmallGPT())
    return model, torch.optim.AdamW(model.parameters())


def train_plain(checkpoints: bool) -> None:
    model, optimizer = set_up("gloo")
    step = 0
    if CHECKPOINT.exists():
        step, weights, moments = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while True:
        optimizer.zero_grad()
        model(batch(step, dist.get_rank())).backward()
        optimizer.step()
        if checkpoints and dist.get_rank() == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "partial.pt")
            os.replace("partial.pt", CHECKPOINT)
        note(step, dist.get_world_size())
        step += 1


def train_job() -> None:
    import reknit

    model, optimizer = set_up("reknit")
    folder = "saved" if "saves" in sys.argv else None
    job = reknit.Job({"model": model, "optimizer": optimizer}, shards=SHARDS, checkpoint_dir=folder)
    for step in job.steps(None):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                (model(batch(step.index, shard.index)) * shard.weight).backward()
            optimizer.step()
            note(step.index, dist.get_world_size())


if __name__ == "__main__":
    if sys.argv[1] == "job":
        train_job()
    else:
        train_plain(checkpoints=sys.argv[1] == "checkpoints")
