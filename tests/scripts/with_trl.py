"""TRL's SFTTrainer with LoRA, in bfloat16, until it stops early."""

import datasets
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    TrainerCallback,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

import fitting


class Faults(TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        fitting.reach("forward", state.global_step)

    def on_evaluate(self, args, state, control, **_):
        fitting.reach("evaluation", state.global_step)


def texts(count, seed):
    rows = fitting.rows(count, seed)
    return datasets.Dataset.from_list([{"input_ids": it["input_ids"].tolist()} for it in rows])


set_seed(0)
words = Tokenizer(models.WordLevel({str(at): at for at in range(fitting.WORDS)}, "0"))
size = {"vocab_size": fitting.WORDS, "n_embd": 8, "n_layer": 1, "n_head": 1}
arguments = SFTConfig(
    "out",
    use_cpu=True,
    bf16=True,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    num_train_epochs=50,
    logging_steps=3,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
)
trainer = SFTTrainer(
    GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0)),
    arguments,
    train_dataset=texts(fitting.SAMPLES, 0),
    eval_dataset=texts(12, 1),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0"),
    peft_config=LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"),
    callbacks=[EarlyStoppingCallback(2, early_stopping_threshold=100), Faults()],
)
trainer.train()
trainer.save_model("model")
if trainer.is_world_process_zero():
    torch.save(trainer.state.log_history, "result")
