"""Runs compiled graphs while dp=4,tp=2 loses its first replica in each step."""

import os
import signal

import torch
import torch._dynamo.testing
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import reknit
from kills import after_a_survivor

mesh = reknit.mesh("cpu")
dp, rows = mesh["dp"], torch.arange(8.0).view(4, 2)
sharded = distribute_tensor(rows, mesh["tp"], [Shard(0)])
counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")


@torch.compile(backend=counter, fullgraph=True)
def my_row(sharded):
    return (sharded * 2).full_tensor()[reknit.coordinate("dp")] + reknit.coordinate("tp")


@torch.compile(backend="eager", fullgraph=True)
def as_the_mesh_says(x):
    return x * dp.size() + dp.get_local_rank()


@torch.compile(backend="eager", fullgraph=True)
def as_the_world_says(x):
    return x * dist.get_world_size() + dist.get_rank()


job = reknit.Job({"model": torch.nn.Identity()})
for step in job.steps(4):
    with step:
        after_a_survivor(step.index, is_victim := job.seat == 2 * (step.index - 1))
        if is_victim:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        replicas, (replica, position) = 4 - step.index, divmod(dist.get_rank(), 2)
        assert my_row(sharded).tolist() == (rows[replica] * 2 + position).tolist()
        # Each of the others joins in a step later, since it may make every graph be compiled again.
        assert step.index > 1 or counter.frame_count == 1
        if step.index >= 1:
            assert as_the_mesh_says(torch.tensor(10)) == 10 * replicas + replica
        if step.index >= 2:
            assert as_the_world_says(torch.tensor(10)) == 20 * replicas + dist.get_rank()
print("done")
