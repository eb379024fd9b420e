"""Runs an example with kills: `with_kills.py KILLS EXAMPLE [ARGS]`, where KILLS is JSON.

Below full size it runs one step and then waits for the next plan, however slow the joiners are.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
from torch.optim.optimizer import register_optimizer_step_post_hook

import reknit
from devices import use_device
from kills import Kills, there_is_a_plan_after, wait_until

kills, sys.argv = Kills(json.loads(sys.argv[1])), sys.argv[2:]
use_device(next((it[9:] for it in sys.argv if it.startswith("--device=")), "cpu"))
usual_steps = reknit.Job.steps


def steps(job, *args, **options):
    stepped_in = None
    for step in usual_steps(job, *args, **options):
        if (
            dist.get_world_size() < reknit._distributed._mesh.layout().seats
            and stepped_in == job.epoch
        ):
            wait_until(lambda: there_is_a_plan_after(job.epoch))
        kills.step, stepped_in = step.index, job.epoch
        yield step
        if step.committed:
            print(json.dumps({"step": step.index, "ranks": dist.get_world_size()}), flush=True)


def after_a_layer(module, _inputs, output):
    if isinstance(module, torch.nn.GELU):
        kills.at("forward")
        if output.requires_grad:
            output.register_hook(lambda _: kills.at("backward"))


reknit.Job.steps = steps
torch.nn.modules.module.register_module_forward_hook(after_a_layer)
register_optimizer_step_post_hook(lambda *_: kills.at("after the vote"))
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
