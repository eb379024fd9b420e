"""An ordinary script for the Trainer of transformers. It knows nothing of reknit.

reknit run --nproc-per-node 2 --adapter auto examples/with_transformers.py
"""

from __future__ import annotations

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from english import Windows, load_text

set_seed(0)
texts = [{"input_ids": it, "labels": it} for it in Windows(list(load_text().encode()), 32).pieces]
size = {"vocab_size": 256, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
trainer = Trainer(
    GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0)),
    TrainingArguments(
        "trained",
        use_cpu=not torch.accelerator.is_available(),
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        max_steps=100,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
    ),
    train_dataset=texts[64:],
    eval_dataset=texts[:64],
)
trainer.train()
trainer.save_model()
