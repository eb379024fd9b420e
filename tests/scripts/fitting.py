"""What the test scripts of the frameworks share. None of this imports reknit."""

import copy
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

SAMPLES, LENGTH, WORDS = 46, 8, 32
SETTINGS = json.loads(sys.argv[1])
SEAT = int(os.environ["RANK"])


def setting(name, default=None):
    return SETTINGS.get(name, default)


def reach(place, step):
    """Each of "faults" is a place, a step and a seat, and happens once."""
    for fault in setting("faults", ()):
        if (
            fault[:3] == [place, step, SEAT]
            and not (mark := Path("-".join(map(str, fault)))).exists()
        ):
            mark.touch()
            if fault[3:] == ["wait"]:
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)


def is_told_to_stop(step):
    """By a setting, or by a file that rank 0 sees."""
    told = torch.tensor(int(step == setting("stop_at") or Path("stop").exists()))
    dist.broadcast(told, 0)
    return bool(told)


def rows(count, seed):
    """Texts of several lengths, so that ranks have different numbers of tokens."""
    words = torch.randint(WORDS, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    labels = torch.where(torch.arange(LENGTH) < 3 + torch.arange(count)[:, None] % 6, words, -100)
    return [{"input_ids": words[at], "labels": labels[at], "index": at} for at in range(count)]


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(SAMPLES, 0))


def marked(loss, marks, index):
    """The same loss, whose gradient for `marks` shows which samples have counted."""
    mark = marks[index].sum() * 1e-4
    return loss + (mark - mark.detach())


def samples_in(marks):
    counts = (marks.grad / marks.grad[marks.grad > 0].min()).round().long()
    return torch.arange(len(marks)).repeat_interleave(counts).tolist()


def averaged(average, module):
    average = average or copy.deepcopy(module).requires_grad_(False)
    for mean, parameter in zip(average.parameters(), module.parameters(), strict=True):
        mean.lerp_(parameter.detach(), 0.1)
    return average


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)


def write(name, line):
    with open(name, "a") as file:
        file.write(json.dumps(line) + "\n")
