"""The model, data and optimizer that the examples of layouts share, so that their results agree."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import reknit
from english import Windows, load_text
from small_gpt import CONTEXT, SmallGPT

# Two replicas get shares of different sizes, as three do after one of four is lost.
SHARDS = 3
BATCH_SIZE = 4


class Recipe:
    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        parser.add_argument("--steps", type=int, default=100)
        parser.add_argument("--device", default="cpu", help="or a type such as cuda")
        parser.add_argument("--checkpoint-dir", help="where to save, and to resume from")
        parser.add_argument("--checkpoint-every", type=int)
        self._args = parser.parse_args()
        self.device = torch.device(self._args.device)
        if self.device.type != "cpu":
            rank = int(os.environ.get("LOCAL_RANK", 0))
            torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        self.steps: int = self._args.steps
        dist.init_process_group("reknit")
        self.mesh = reknit.mesh(self.device.type)

    def model(self) -> SmallGPT:
        torch.manual_seed(0)
        # Each layout would draw the masks of dropout in its own way.
        return SmallGPT(width=32, dropout=0).to(self.device)

    def job(
        self, model: nn.Module, elastic: bool = False
    ) -> tuple[reknit.Job, torch.optim.Optimizer]:
        # Unlike Adam, SGD would show a gradient that is scaled wrongly. One tensor at a time, it
        # takes DTensors and plain ones together.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, foreach=False)
        job = reknit.Job(
            {"model": model, "optimizer": optimizer},
            shards=SHARDS,
            checkpoint_dir=self._args.checkpoint_dir,
            checkpoint_every=self._args.checkpoint_every,
            elastic=elastic,
        )
        return job, optimizer

    def batches(self) -> Any:
        return reknit.Batches(Windows(list(load_text().encode()), CONTEXT + 1), BATCH_SIZE)

    def log(self, job: reknit.Job, step: reknit.Step) -> None:
        if job.is_main and step.committed and step.index % 10 == 0:
            print(
                f"step {step.index:4}  loss {step.means['loss']:.4f}  ranks {dist.get_world_size()}"
            )
