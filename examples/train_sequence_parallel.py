"""Splits each sequence over four ranks, with Ulysses x Ring attention, in two replicas.

reknit run --nproc-per-node 8 --mesh dp=2,ring=2,ulysses=2 examples/train_sequence_parallel.py

With ``ulysses`` before ``ring`` in the mesh, the groups are cut the other way round.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import reknit
from recipe import Recipe
from small_gpt import CONTEXT


class Regroup(torch.autograd.Function):
    """Ulysses: cuts one dimension over the group, and makes another whole."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup, cut: int, join: int) -> Tensor:
        context.back = group, join, cut
        parts = torch.stack(x.chunk(group.size(), cut))
        dist.all_to_all_single(received := torch.empty_like(parts), parts, group=group)
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return Regroup.apply(grad, *context.back), None, None, None


class Pass(torch.autograd.Function):
    """Ring: hands a tensor on to the next rank, and gives that of the one before."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup, way: int) -> Tensor:
        context.back = group, -way
        x, rank, size = x.contiguous(), group.rank(), group.size()
        received = torch.empty_like(x)
        send = dist.P2POp(dist.isend, x, group=group, group_peer=(rank + way) % size)
        receive = dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - way) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return received

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return Pass.apply(grad, *context.back), None, None


def attend(ulysses: dist.ProcessGroup, ring: dist.ProcessGroup, *projections: Tensor) -> Tensor:
    """Causal attention for some heads over one stretch, as keys and values go round the ring."""
    whole = Regroup.apply(torch.stack(projections), ulysses, 2, 3)
    query, passing = whole[0], whole[1:]
    places = torch.arange(query.shape[2], device=query.device)
    highest = total = weighted = query.new_zeros(())
    for turn in range(ring.size()):
        passing = Pass.apply(passing, ring, 1) if turn else passing
        lead = (ring.rank() - (ring.rank() - turn) % ring.size()) * len(places)
        scores = query @ passing[0].transpose(2, 3) / math.sqrt(query.shape[3])
        scores = scores.masked_fill(places > places[:, None] + lead, -math.inf)
        # The softmax is summed up block by block, below the highest score so far.
        higher = scores.detach().amax(3, keepdim=True).maximum(highest)
        fade, shares = (highest - higher).exp(), (scores - higher).exp()
        total = total * fade + shares.sum(3, keepdim=True)
        weighted, highest = weighted * fade + shares @ passing[1], higher
    attended: Tensor = Regroup.apply(weighted / total, ulysses, 2, 1)
    return attended


def main() -> None:
    recipe = Recipe(__doc__)
    ulysses, ring = recipe.mesh.get_group("ulysses"), recipe.mesh.get_group("ring")
    gpt = recipe.model()
    for block in gpt.blocks:
        block.attention = functools.partial(attend, ulysses, ring)  # type: ignore[assignment]
    # Every rank has all parameters, so gradients are averaged over replicas and stretches alike.
    model = DistributedDataParallel(gpt)
    length = CONTEXT // (ulysses.size() * ring.size())
    start = (reknit.coordinate("ring") * ulysses.size() + reknit.coordinate("ulysses")) * length
    job, optimizer = recipe.job(model)

    for step in job.steps(recipe.steps, data=recipe.batches()):
        with step:
            optimizer.zero_grad()
            for shard in step.shards():
                loss = model(shard.batch[:, start : start + length + 1].to(recipe.device), start)
                (loss * shard.weight).backward()
                step.mean("loss", loss)
            optimizer.step()
        recipe.log(job, step)


if __name__ == "__main__":
    main()
