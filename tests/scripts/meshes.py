"""Checks meshes before and after seat 3 of ring=2,ulysses=1,dp=3 is lost."""

import json
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import reknit
from kills import after_a_survivor

dist.init_process_group("reknit")
mesh = reknit.mesh("cpu")
dp, ring = mesh["dp"], mesh["ring"]
built = [group for group in dist.distributed_c10d._world.pg_map if group != dist.group.WORLD]
own = init_device_mesh("cpu", (2, 3), mesh_dim_names=("stage", "copy"))
flat = own._flatten("all")


def check(replicas):
    rank = dist.get_rank()
    stage, replica = divmod(rank, replicas)
    assert mesh.shape == (2, 1, replicas) and own.shape == (2, replicas)
    assert mesh.mesh.flatten().tolist() == flat.mesh.tolist() == list(range(2 * replicas))
    assert tuple(mesh.get_coordinate()) == (stage, 0, replica)
    assert [reknit.coordinate(name) for name in ("sp", "dp")] == [stage, replica]
    assert dp == mesh["dp"] and ring == mesh["ring"]
    for part, names in ((dp, "dp"), (ring, "ring"), (own["copy"], "copy"), (flat, "all")):
        assert part.mesh.tolist() == dist.get_process_group_ranks(part.get_group()), names
        whole = DTensor.from_local(torch.tensor([rank]), part, [Shard(0)]).full_tensor()
        assert whole.tolist() == part.mesh.tolist()
    # The last rank of the first stage, by its present number.
    dist.broadcast(sent := torch.tensor([job.seat]), replicas - 1)
    assert sent == 2
    if rank == 0:
        dist.send(torch.tensor([job.seat]), replicas)
    elif rank == replicas:
        assert dist.recv(sent) == 0 and sent == 3 - replicas


job = reknit.Job({"model": torch.nn.Identity()})
for step in job.steps(2):
    with step:
        after_a_survivor(step.index, is_victim := step.index == 1 and job.seat == 3)
        if is_victim:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        check(replicas=3 - step.index)
        groups = [[g.group_desc[len("mesh_") :], dist.get_process_group_ranks(g)] for g in built]
        print(json.dumps({"seat": job.seat, "step": step.index, "groups": groups}), flush=True)
