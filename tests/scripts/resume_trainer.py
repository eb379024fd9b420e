"""Hugging Face's Trainer with its own checkpoints. It knows nothing of reknit."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        while state.global_step == 4 and checkpoint is None:
            time.sleep(1)  # The test kills a rank here.

    def on_save(self, args, state, control, **_):
        torch.distributed.barrier()
        if state.is_world_process_zero:
            print(f"step {state.global_step}")


arguments = TrainingArguments(
    ".",
    max_steps=8,
    save_steps=1,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
)
config = GPT2Config(
    vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 256
checkpoint = get_last_checkpoint(".")
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=checkpoint)
