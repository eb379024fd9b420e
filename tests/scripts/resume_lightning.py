"""Lightning with its own checkpoints. It knows nothing of reknit."""

import os
import time

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("last.ckpt")
        self.print(f"step {self.global_step}")
        while self.global_step == 4 and checkpoint is None:
            time.sleep(1)  # The test kills a rank here.

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


checkpoint = "last.ckpt" if os.path.exists("last.ckpt") else None
quiet = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=8, **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 4)), ckpt_path=checkpoint)
