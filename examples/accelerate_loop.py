"""An Accelerate loop with a Job. The lines that it has gained or changed are marked.

reknit run --nproc-per-node 4 examples/accelerate_loop.py
"""

from __future__ import annotations

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Subset

import reknit  # changed
from english import Windows, load_text
from small_gpt import SmallGPT

PASSES = 2

torch.distributed.init_process_group("reknit")  # changed
accelerator = Accelerator(cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2)
set_seed(0)
windows = Windows(list(load_text().encode()), 33)
model = SmallGPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
loader = DataLoader(Subset(windows, range(600)), batch_size=8, shuffle=True)
held_out = DataLoader(Subset(windows, range(600, 650)), batch_size=8)
model, optimizer, scheduler, loader, held_out = accelerator.prepare(
    model, optimizer, scheduler, loader, held_out
)


def losses(batch: torch.Tensor) -> torch.Tensor:
    each: torch.Tensor = model(batch, reduction="none")
    return each.view(len(batch), -1).mean(1)


def evaluate_and_save() -> None:
    model.eval()
    with torch.no_grad():
        found = [accelerator.gather_for_metrics(losses(batch)) for batch in held_out]
    model.train()
    accelerator.print(f"held-out loss {torch.cat(found).mean():.4f}")
    accelerator.save_state("accelerate-state")


job = reknit.Job({"model": model, "optimizer": optimizer, "scheduler": scheduler})  # changed
for step in job.steps(PASSES * -(-len(loader) // 2), data=loader):  # changed
    with step:  # changed
        for shard in step.shards():  # changed
            with accelerator.accumulate(model):
                accelerator.backward(losses(shard.batch).mean())  # changed
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    if step.committed and step.ends_pass:  # changed
        job.run("evaluation", evaluate_and_save)  # changed
accelerator.end_training()
