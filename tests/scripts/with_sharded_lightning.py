"""A script for Lightning's ModelParallelStrategy, with FSDP2 over all ranks."""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import fitting
from fitting import reach


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        embedding, head = torch.nn.Embedding(fitting.WORDS, 8), torch.nn.Linear(8, fitting.WORDS)
        self.layers = torch.nn.Sequential(embedding, torch.nn.Dropout(0.2), head)
        self.losses = []

    def configure_model(self):
        for module in (self.layers[0], self.layers):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, batch):
        words = batch["input_ids"]
        return torch.nn.functional.cross_entropy(self.layers(words).flatten(0, 1), words.flatten())

    def training_step(self, batch):
        reach("forward", self.global_step)
        self.log("loss", loss := self(batch), on_epoch=True, sync_dist=True)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        reach("evaluation", self.global_step)
        self.log("val_loss", self(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        reach("checkpoint", trainer.global_step)


lightning.seed_everything(0)
ranks = int(os.environ["WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=ranks,
    strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    max_epochs=3,
    accumulate_grad_batches=3,
    logger=CSVLogger("out"),
    callbacks=[Saver("out/checkpoints", monitor="val_loss", save_top_k=2, save_last=True)],
)
loaders = DataLoader(fitting.rows(fitting.SAMPLES, 0), 2), DataLoader(fitting.rows(12, 1), 2)
trainer.fit(model := Model(), *loaders)
model.layers.reshard()
result = {
    "weights": [it.to_local() for it in model.parameters()],
    "losses": model.losses,
    "metrics": dict(trainer.callback_metrics),
}
torch.save(result, Path(f"result-{fitting.SEAT}.pt"))
