"""Fine-tunes distilgpt2 in passes over a text, with an evaluation after each. Needs transformers.

reknit run --nproc-per-node 2 examples/finetune_distilgpt2.py
"""

from __future__ import annotations

import argparse
import math

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import reknit
from english import Windows, load_text

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on English text.")
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--samples", type=int, default=64, help="how many windows to train on")
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--text", help="a text file [default: Python's language reference]")
    parser.add_argument("--save", help="a folder for the tuned model")
    args = parser.parse_args()

    dist.init_process_group("reknit")
    tokens = AutoTokenizer.from_pretrained(MODEL)(load_text(args.text), verbose=False)["input_ids"]
    windows = Windows(tokens, 32)
    held_out = Subset(windows, range(len(windows) - 8, len(windows)))
    training = Subset(windows, range(min(args.samples, len(windows) - len(held_out))))
    data = reknit.Batches(training, batch_size=1, shards=args.shards)
    steps = args.passes * len(data)

    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    job = reknit.Job(
        {"model": model, "optimizer": optimizer, "scheduler": scheduler}, shards=args.shards
    )

    def perplexity() -> float:
        model.eval()
        total = torch.zeros(2)
        with torch.no_grad():
            for batch in DataLoader(job.split(held_out)):
                total += torch.tensor([model(batch, labels=batch).loss.item(), 1])
        dist.all_reduce(total)
        model.train()
        return math.exp(total[0] / total[1])

    for step in job.steps(steps, data=data):
        with step:
            for shard in step.shards():
                loss = model(shard.batch, labels=shard.batch).loss
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if job.is_main:
                print(f"step {step.index:3}  loss {step.means['loss']:.4f}")
        if step.committed and step.ends_pass:
            result = job.run("evaluation", perplexity)
            if job.is_main:
                print(f"pass {step.pass_index}  held-out perplexity {result:.2f}")

    if job.is_main and args.save:
        model.module.save_pretrained(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
