"""One Accelerate loop, with a Job or as it was before."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import fitting
from fitting import reach, setting

if setting("job"):
    import reknit

    torch.distributed.init_process_group("reknit")
accumulation = setting("accumulation", 3)
accelerator = Accelerator(
    cpu=True, gradient_accumulation_steps=accumulation, log_with="tensorboard", project_dir="logs"
)
accelerator.init_trackers("run")
set_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(fitting.WORDS, 8), torch.nn.Linear(8, fitting.WORDS))
optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
loader = DataLoader(fitting.rows(fitting.SAMPLES, 0), 2, shuffle=True)
model, optimizer, scheduler, loader, held_out = accelerator.prepare(
    model, optimizer, scheduler, loader, DataLoader(fitting.rows(11, 1), 2)
)


def losses(batch):
    logits, words = model(batch["input_ids"]).transpose(1, 2), batch["input_ids"]
    return torch.nn.functional.cross_entropy(logits, words, reduction="none").mean(1)


def train_on(batch):
    with accelerator.accumulate(model):
        accelerator.backward(losses(batch).mean())
        if accelerator.sync_gradients or accumulation == 1:
            accelerator.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def evaluate(index):
    reach("evaluation", index)
    with torch.no_grad():
        found = torch.cat([accelerator.gather_for_metrics(losses(batch)) for batch in held_out])
    accelerator.save_state(f"state-{index}")
    accelerator.print(f"evaluated {index}")
    assert bool(accelerator.trackers) >= accelerator.is_main_process
    if accelerator.is_main_process:
        fitting.write("evaluations", [index, found.tolist()])


if setting("job"):
    job = reknit.Job({"model": model, "optimizer": optimizer, "scheduler": scheduler})
    for step in job.steps(3 * -(-len(loader) // accumulation), data=loader):
        with step:
            for shard in step.shards():
                reach("forward", step.index)
                train_on(shard.batch)
        if step.committed and step.ends_pass:
            job.run("evaluation", lambda index=step.pass_index: evaluate(index))
else:
    for index in range(3):
        for batch in loader:
            train_on(batch)
        evaluate(index)
if accelerator.is_main_process:
    torch.save([model.state_dict(), scheduler.state_dict()], "result")
