"""Fine-tunes distilgpt2 under a framework's Trainer, with its own resume and nothing of reknit.

It saves one checkpoint, and writes down each step, with the CPU time outside PyTorch's own work.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from typing import Any

import lightning
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers.trainer_utils import get_last_checkpoint

FRAMEWORK, SAVED_AT = sys.argv[1], int(sys.argv[2])
BATCH, TOKENS = 2, 64
in_pytorch = 0.0


def count_as_pytorchs(owner: Any, name: str) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def timed(*args: Any, **options: Any) -> Any:
        global in_pytorch
        began = time.thread_time()
        try:
            return usual(*args, **options)
        finally:
            in_pytorch += time.thread_time() - began

    setattr(owner, name, timed)


def note(step: int) -> None:
    with open("steps.log", "a") as log:
        print(time.monotonic(), step, os.getpid(), torch.distributed.get_world_size(), file=log)
    with open(f"cpu-{os.getpid()}", "a") as log:
        print(step, time.process_time(), time.thread_time() - in_pytorch, file=log)


class Notes(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step == SAVED_AT
        note(state.global_step)


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Any:
        self.log("loss", loss := self.model(**batch).loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        note(self.global_step)
        if self.global_step == SAVED_AT:
            self.trainer.save_checkpoint("saved.ckpt")

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def main() -> None:
    count_as_pytorchs(DistributedDataParallel, "forward")
    count_as_pytorchs(torch.Tensor, "backward")
    count_as_pytorchs(torch.nn.utils, "clip_grad_norm_")
    count_as_pytorchs(sys.modules["torch.optim.adam"], "adam")
    for owner in (torch.nn.Module, torch.optim.Optimizer):
        count_as_pytorchs(owner, "zero_grad")
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    texts: Any = [{"input_ids": it, "labels": it} for it in torch.randint(50000, (4000, TOKENS))]
    if FRAMEWORK == "lightning":
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=int(os.environ["WORLD_SIZE"]),
            strategy="ddp",
            max_epochs=1,
            gradient_clip_val=1.0,
            enable_checkpointing=False,
        )
        saved = "saved.ckpt" if os.path.exists("saved.ckpt") else None
        return trainer.fit(Module(model), DataLoader(texts, BATCH), ckpt_path=saved)  # type: ignore[no-any-return]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=BATCH
    )
    transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Notes()]).train(
        get_last_checkpoint("out") if os.path.isdir("out") else None
    )


if __name__ == "__main__":
    main()
