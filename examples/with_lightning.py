"""An ordinary script for Lightning, on two workers. It knows nothing of reknit.

reknit run --nproc-per-node 2 --adapter auto examples/with_lightning.py
"""

from __future__ import annotations

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from english import Windows, load_text
from small_gpt import SmallGPT


class LanguageModel(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.gpt = SmallGPT(width=64)

    def training_step(self, batch: Tensor) -> Tensor:
        loss: Tensor = self.gpt(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.gpt(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


lightning.seed_everything(0)
windows = Windows(list(load_text().encode()), 33)
trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=10)
trainer.fit(
    LanguageModel(),
    DataLoader(Subset(windows, range(64, 864)), batch_size=8, shuffle=True),
    DataLoader(Subset(windows, range(64)), batch_size=8),
)
trainer.save_checkpoint("trained.ckpt")
