"""A script for the Trainer of transformers, with many of its features."""

import os
from pathlib import Path

import torch
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import fitting
from fitting import reach, setting


class Model(GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.marks = torch.nn.Parameter(torch.zeros(fitting.SAMPLES))

    def forward(self, input_ids, labels, index, **options):
        reach("forward" if self.training else "evaluation", trainer.state.global_step)
        options.pop("use_cache", None)
        output = super().forward(input_ids, labels=labels, use_cache=False, **options)
        output.loss = fitting.marked(output.loss, self.marks, index)
        return output

    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        reach("checkpoint" if trainer.is_in_train else "save_model", trainer.state.global_step)


class Watcher(TrainerCallback):
    """It has state in a plain attribute, a module that it makes late, a file that only rank 0
    opens, and a collective."""

    def __init__(self):
        self.samples, self.file, self.average = [], None, None

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.file = open("logged", "a", buffering=1)  # noqa: SIM115

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.samples.append(fitting.samples_in(model.marks))

    def on_optimizer_step(self, args, state, control, **_):
        reach("update", state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        self.average = fitting.averaged(self.average, model.transformer)
        control.should_training_stop |= fitting.is_told_to_stop(state.global_step)

    def on_log(self, args, state, control, logs, **_):
        reach("log", state.global_step)
        if state.is_world_process_zero:
            print(state.global_step, *sorted(logs), file=self.file)


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


set_seed(0)
dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), setting("dropout", 0.0))
size = {"n_positions": fitting.LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 1}
model = Model(
    GPT2Config(vocab_size=fitting.WORDS, **size, **dropout, bos_token_id=0, eos_token_id=0)
)
arguments = {
    "output_dir": setting("folder", "out"),
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    # With 3 ranks, a pass has windows of 3, 3 and 2 micro-batches.
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 4,
    "optim": "sgd",
    "learning_rate": 0.5,
    "max_grad_norm": 0.3,
    "warmup_steps": 2,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 4,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "include_num_input_tokens_seen": True,
    "report_to": ["tensorboard"],
    "label_names": ["labels"],
}
watcher = Watcher()
trainer = Trainer(
    model,
    TrainingArguments(**arguments | setting("arguments", {})),
    train_dataset=fitting.Endless() if setting("iterable") else fitting.rows(fitting.SAMPLES, 0),
    eval_dataset=fitting.rows(12, 1),
    compute_metrics=accuracy,
    callbacks=[watcher, EarlyStoppingCallback(setting("patience", 10**6))],
)
if setting("scaled"):  # Accelerate makes a scaler only for a GPU.
    trainer.accelerator.scaler, trainer.accelerator.native_amp = fitting.scaler(), True
    trainer.accelerator.state._mixed_precision = "fp16"
folder = trainer.args.output_dir
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
trainer.save_model("model")
if trainer.is_world_process_zero():
    result = {"samples": watcher.samples, "logs": trainer.state.log_history}
    best = trainer.state.best_model_checkpoint
    torch.save(
        result
        | {
            "weights": model.state_dict() | watcher.average.state_dict(),
            "best": best and Path(best).name,
        },
        "result",
    )
