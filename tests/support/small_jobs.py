"""Short scripts of a reknit.Job, written out in the tests."""

import textwrap

PRELUDE = """
import json, os, sys, uuid, signal, pathlib, threading
import torch, torch.distributed as dist, reknit
from torch.nn.parallel import DistributedDataParallel as DDP

def die_once(seat, name="died"):
    if os.environ["RANK"] == str(seat) and not os.path.exists(name):
        pathlib.Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)

def work(step):
    optimizer.zero_grad()
    for shard in step.shards():
        (model(torch.randn(2, 4)).square().mean() * shard.weight).backward()

def print_weights():
    os.write(1, json.dumps({"weights": model.module.weight[0].tolist()}).encode() + b"\\n")

dist.init_process_group("reknit")
torch.manual_seed(0)
model = DDP(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
state = {"model": model, "optimizer": optimizer}
"""


def job(body):
    return PRELUDE + textwrap.dedent(body)


def the_one_error(run):
    run.finish(2)
    errors = [line for line in run.stderr.splitlines() if "error" in line.lower()]
    assert len(errors) == 1 and "Traceback" not in run.stderr
    assert run.events("ended")[0]["outcome"] == "bad_input"
    return errors[0]


def weights(run):
    """What each worker has printed last, by `print_weights`."""
    return [line["weights"] for line in run.printed() if "weights" in line]


def alerts(run, kind):
    return [event["message"] for event in run.events("alert") if event["kind"] == kind]
