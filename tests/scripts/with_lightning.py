"""A script for the Trainer of Lightning, with many of its features."""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader
from torchmetrics import Accuracy

import fitting
from fitting import reach, setting


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = not setting("manual")
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(fitting.WORDS, 8),
            torch.nn.Dropout(setting("dropout", 0.0)),
            torch.nn.Linear(8, fitting.WORDS),
        )
        self.marks = torch.nn.Parameter(torch.zeros(fitting.SAMPLES))
        self.accuracy = Accuracy("multiclass", num_classes=fitting.WORDS)
        self.samples, self.losses = [], []

    def forward(self, batch):
        logits, words = self.layers(batch["input_ids"]).flatten(0, 1), batch["input_ids"].flatten()
        return torch.nn.functional.cross_entropy(logits, words), logits, words

    def training_step(self, batch):
        reach("forward", self.global_step)
        loss, logits, words = self(batch)
        self.accuracy(logits, words)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("own_loss", loss)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        loss = fitting.marked(loss, self.marks, batch["index"])
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            reach("update", self.global_step - 1)
        return loss

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        reach("update", self.global_step)

    def on_before_optimizer_step(self, optimizer):
        self.samples.append(fitting.samples_in(self.marks))

    def validation_step(self, batch):
        reach("evaluation", self.global_step)
        self.losses.append(self(batch)[0])

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.losses).mean(), sync_dist=True)
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)
        schedules = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedules.ExponentialLR(optimizer, 0.95), "interval": "epoch"},
        ]


class Watcher(Callback):
    """It has a file that only rank 0 opens, and a collective. It also reads the gradients,
    and averages the weights after each batch."""

    file = None

    def __init__(self):
        self.average = None

    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            self.file = open("logged", "a", buffering=1)  # noqa: SIM115

    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        self.average = fitting.averaged(self.average, module.layers)
        if (number + 1) % trainer.accumulate_grad_batches and not trainer.is_last_batch:
            return
        reach("log", trainer.global_step)
        trainer.should_stop |= fitting.is_told_to_stop(trainer.global_step)
        module.log("gradient", module.layers[2].weight.grad.norm())
        module.log("given", outputs["loss"] + batch["index"].sum())
        if trainer.is_global_zero:
            print(trainer.global_step, file=self.file)


class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        reach("checkpoint", trainer.global_step)


lightning.seed_everything(0)
model, folder = Model(), setting("folder", "out")
saver = Saver(f"{folder}/checkpoints", monitor="val_loss", save_top_k=2, save_last=True)
automatic = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3}
arguments = {
    "accelerator": "cpu",
    "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
    "strategy": "ddp",
    "max_epochs": 4,
    "log_every_n_steps": 1,
    "logger": [CSVLogger(folder, "csv"), TensorBoardLogger(folder, "board")],
    "callbacks": [
        watcher := Watcher(),
        EarlyStopping("val_loss", patience=setting("patience", 10**6)),
        saver,
    ],
    **({} if setting("manual") else automatic),
}
if setting("scaled"):
    arguments["plugins"] = MixedPrecision("16-mixed", "cpu", fitting.scaler())
trainer = lightning.Trainer(**arguments | setting("arguments", {}))
trainer.loggers[0].log_hyperparams({"before": "fit"})
data = fitting.Endless() if setting("iterable") else fitting.rows(fitting.SAMPLES, 0)
trainer.fit(
    model,
    DataLoader(data, 2, shuffle=not setting("iterable"), num_workers=setting("loaders", 0)),
    DataLoader(fitting.rows(12, 1), 2),
    ckpt_path="last",
)
reach("save_model", trainer.global_step)
trainer.save_checkpoint("model/final.ckpt")
if trainer.is_global_zero:
    result = {"samples": model.samples, "best": Path(saver.best_model_path).name}
    torch.save(result | {"weights": model.state_dict() | watcher.average.state_dict()}, "result")
