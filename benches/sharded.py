"""Fine-tunes distilgpt2 under FSDP2 over all ranks, and writes down each step.

With `job` it has a reknit.Job, and with `plain` it resumes by torch.distributed.checkpoint.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import reknit
from reknit._snapshots import _snapshots, _taking

MODE, SAVED_AT = sys.argv[1], int(sys.argv[2])
BATCH, TOKENS = 2, 64
# In seconds, of all snapshots so far.
spent: dict[str, float] = {"wait": 0.0, "cpu": 0.0}


def count(owner: Any, name: str, holds_the_step_up: bool) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def timed(*args: Any, **options: Any) -> Any:
        wall, cpu = time.monotonic(), time.thread_time()
        try:
            return usual(*args, **options)
        finally:
            spent["wait"] += (time.monotonic() - wall) * holds_the_step_up
            spent["cpu"] += time.thread_time() - cpu

    setattr(owner, name, timed)


@functools.cache
def senders() -> list[Path]:
    """Before the first step, the only other threads that have worked have sent the first copies."""
    threads = Path("/proc/self/task").iterdir()
    return [it for it in threads if (it / "comm").read_text().startswith("reknit-comm")]


def train(model: Any, step: int) -> None:
    seed = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    tokens = torch.randint(50000, (BATCH, TOKENS), generator=seed)
    model(input_ids=tokens, labels=tokens).loss.backward()


def note(step: int, optimizer: Any) -> None:
    with open("steps.log", "a") as log:
        print(time.monotonic(), step, os.getpid(), dist.get_world_size(), file=log)
    kept = (it for parameter, each in optimizer.state.items() for it in (parameter, *each.values()))
    size = sum(getattr(it, "_local_tensor", it).nbytes for it in kept)
    sent = sum(int((it / "schedstat").read_text().split()[0]) for it in senders() if it.exists())
    with open(f"costs-{os.getpid()}", "a") as log:
        cpu = spent["cpu"] + sent / 1e9
        print(step, time.monotonic(), spent["wait"], time.process_time(), cpu, size, file=log)


def with_a_job(model: Any, optimizer: Any) -> None:
    for name in ("at_edge", "news", "on_commit"):
        count(_snapshots.Snapshots, name, holds_the_step_up=True)
    count(_taking.Taking, "_run", holds_the_step_up=False)
    job = reknit.Job({"model": model, "optimizer": optimizer})
    for step in job.steps(None):
        senders()
        with step:
            optimizer.zero_grad()
            train(model, step.index)
            optimizer.step()
        if step.committed:
            note(step.index + 1, optimizer)


def plainly(model: Any, optimizer: Any) -> None:
    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    start = SAVED_AT if Path("saved/.metadata").exists() else 0
    if start:
        dcp.load(saved := state(), checkpoint_id="saved")  # type: ignore[attr-defined]
        loaded = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(model, optimizer, **loaded)
    for step in range(start, sys.maxsize):
        optimizer.zero_grad()
        train(model, step)
        optimizer.step()
        note(step + 1, optimizer)
        if step + 1 == SAVED_AT:
            dcp.save(state(), checkpoint_id="saved")  # type: ignore[attr-defined]


def main() -> None:
    dist.init_process_group("reknit" if MODE == "job" else "gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    (with_a_job if MODE == "job" else plainly)(model, optimizer)


if __name__ == "__main__":
    main()
