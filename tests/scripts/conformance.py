"""Makes seeded random calls on the backend that its argument names, and saves what each gave.

Under `reknit` every result is also checked against arithmetic, since Gloo refuses some calls.
"""

import functools
import os
import random
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import reknit  # noqa: F401
from devices import use_device

warnings.simplefilter("ignore")
BACKEND, ROUNDS = sys.argv[1], int(sys.argv[2])
dist.init_process_group(BACKEND)
IS_REFERENCE = BACKEND == "gloo"
IS_DELEGATED = os.environ.get("REKNIT_PLANE") == "gloo"
DEVICE = use_device(sys.argv[3] if sys.argv[3:] else "cpu").type
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
# Only the native plane takes these.
EXTRA = [] if IS_DELEGATED or DEVICE != "cpu" else [torch.int16]
COMBINE = {
    "SUM": (torch.add, [*FLOATS, *INTEGERS, torch.int16, torch.bool, torch.complex64]),
    "AVG": (torch.add, [*FLOATS, torch.int64]),
    "PRODUCT": (torch.mul, FLOATS + INTEGERS),
    "MIN": (torch.minimum, [*FLOATS, *INTEGERS, torch.bool]),
    "MAX": (torch.maximum, [*FLOATS, *INTEGERS, torch.bool]),
    "BAND": (torch.bitwise_and, [*INTEGERS, torch.bool]),
    "BOR": (torch.bitwise_or, [*INTEGERS, torch.bool]),
    "BXOR": (torch.bitwise_xor, [*INTEGERS, torch.bool]),
}
SHAPES = [(), (0,), (1,), (7,), (3, 0), (5, 3), (2, 3, 4), (9000,), (70_001,), (3, 100_003)]
CASES = []


class Case:
    """One call's random choices, which every rank makes alike."""

    def __init__(self, seed, ranks, group):
        self.random, self.seed, self.group = random.Random(seed), seed, group
        self.size, self.rank = len(ranks), dist.get_rank(group)
        self.op_name = self.random.choice(list(COMBINE))
        self.op, dtypes = getattr(ReduceOp, self.op_name), COMBINE[self.op_name][1]
        self.dtype = self.random.choice(dtypes)
        self.shape = self.random.choices(SHAPES, [3] * 8 + [1, 1])[0]
        self.root = self.random.randrange(self.size)
        self.source = ranks[self.root]
        self.is_async = self.random.random() < 0.5
        # Gloo reads a strided tensor as if it were contiguous.
        self.is_strided = self.random.random() < 0.3 and not IS_REFERENCE
        self.ranks = range(self.size)

    def is_possible(self):
        is_bitwise_on_gpu = DEVICE != "cpu" and self.op_name.startswith("B")
        return not (self.dtype == torch.int16 and not EXTRA) and not is_bitwise_on_gpu

    def data(self, rank, part=0, shape=None):
        """Small whole numbers, whose sums and products are exact in any order."""
        generator = torch.Generator().manual_seed(hash((self.seed, rank, part)))
        values = torch.randint(0, 4, self.shape if shape is None else shape, generator=generator)
        values = values.to(self.dtype).to(DEVICE)
        return torch.stack([values, values], -1)[..., 0] if self.is_strided else values

    def mine(self, part=0, shape=None):
        return self.data(self.rank, part, shape)

    def blank(self, shape=None):
        return self.data(-1, 0, shape)

    def reduced(self, part=0, shape=None):
        parts = [self.data(rank, part, shape) for rank in self.ranks]
        total = functools.reduce(COMBINE[self.op_name][0], parts)
        rounding = None if total.is_floating_point() else "trunc"
        return total.div(self.size, rounding_mode=rounding) if self.op_name == "AVG" else total

    def rows(self, *place):
        return (random.Random(hash((self.seed, *place))).choice([0, 1, 2, 50, 70_000]), 2)

    def call(self, function, *args, **options):
        work = function(*args, group=self.group, async_op=self.is_async, **options)
        if self.is_async:
            work.wait()


case = CASES.append


@case
def all_reduce(c):
    c.call(dist.all_reduce, tensor := c.mine(), c.op)
    return tensor, c.reduced()


@case
def all_reduce_future(c):
    future = dist.all_reduce(tensor := c.mine(), c.op, c.group, async_op=True).get_future()
    future.wait()
    return tensor, c.reduced()


@case
def all_reduce_coalesced(c):
    c.call(dist.all_reduce_coalesced, tensors := [c.mine(0), c.mine(1, (3,))], c.op)
    return tensors, [c.reduced(0), c.reduced(1, (3,))]


@case
def all_reduce_sparse(c):
    c.dtype, c.op_name = torch.float32, "SUM"
    c.call(dist.all_reduce, tensor := c.mine(0, (6, 2)).to_sparse(c.random.choice([1, 2])))
    return tensor.to_dense(), c.reduced(0, (6, 2))


@case
def reduce(c):
    c.call(dist.reduce, tensor := c.mine(), c.source, c.op)
    return (tensor, c.reduced()) if c.rank == c.root else ([], [])


@case
def broadcast(c):
    c.call(dist.broadcast, tensor := c.mine(), c.source)
    return tensor, c.data(c.root)


@case
def all_gather(c):
    c.call(dist.all_gather, parts := [c.blank() for _ in c.ranks], c.mine())
    return parts, [c.data(rank) for rank in c.ranks]


@case
def all_gather_uneven(c):
    if IS_REFERENCE:
        return None
    parts = [c.blank(c.rows(rank)) for rank in c.ranks]
    c.call(dist.all_gather, parts, c.mine(0, c.rows(c.rank)))
    return parts, [c.data(rank, 0, c.rows(rank)) for rank in c.ranks]


@case
def all_gather_tensor(c):
    first, *rest = shape = c.shape or (1,)
    c.call(dist.all_gather_into_tensor, whole := c.blank((c.size * first, *rest)), c.mine(0, shape))
    return whole, torch.cat([c.data(rank, 0, shape) for rank in c.ranks])


@case
def all_gather_coalesced(c):
    parts = [[c.blank(), c.blank((3,))] for _ in c.ranks]
    c.call(dist.all_gather_coalesced, parts, [c.mine(0), c.mine(1, (3,))])
    return parts, [[c.data(rank, 0), c.data(rank, 1, (3,))] for rank in c.ranks]


@case
def gather(c):
    parts = [c.blank() for _ in c.ranks] if c.rank == c.root else None
    c.call(dist.gather, c.mine(), parts, c.source)
    return (parts, [c.data(rank) for rank in c.ranks]) if parts else ([], [])


@case
def scatter(c):
    parts = [c.mine(rank) for rank in c.ranks] if c.rank == c.root else None
    c.call(dist.scatter, tensor := c.blank(), parts, c.source)
    return tensor, c.data(c.root, c.rank)


@case
def reduce_scatter(c):
    c.call(dist.reduce_scatter, tensor := c.blank(), [c.mine(rank) for rank in c.ranks], c.op)
    return tensor, c.reduced(c.rank)


@case
def reduce_scatter_uneven(c):
    if IS_REFERENCE:
        return None
    parts = [c.mine(rank, c.rows(rank)) for rank in c.ranks]
    c.call(dist.reduce_scatter, tensor := c.blank(c.rows(c.rank)), parts, c.op)
    return tensor, c.reduced(c.rank, c.rows(c.rank))


@case
def reduce_scatter_tensor(c):
    first, *rest = shape = c.shape or (1,)
    whole = (c.size * first, *rest)
    c.call(dist.reduce_scatter_tensor, tensor := c.blank(shape), c.mine(0, whole), c.op)
    return tensor, c.reduced(0, whole)[c.rank * first : (c.rank + 1) * first]


@case
def coalescing_manager(c):
    c.dtype, c.op_name = torch.float32, "SUM"
    gathered, scattered = [c.blank((c.size * n,)) for n in (2, 5)], [c.blank((n,)) for n in (2, 5)]
    with dist._coalescing_manager(c.group):
        for n, whole in zip((2, 5), gathered, strict=True):
            dist.all_gather_into_tensor(whole, c.mine(n, (n,)), group=c.group)
    with dist._coalescing_manager(c.group):
        for n, part in zip((2, 5), scattered, strict=True):
            dist.reduce_scatter_tensor(part, c.mine(n, (c.size * n,)), group=c.group)
    return gathered + scattered, [
        *(torch.cat([c.data(rank, n, (n,)) for rank in c.ranks]) for n in (2, 5)),
        *(c.reduced(n, (c.size * n,)).chunk(c.size)[c.rank] for n in (2, 5)),
    ]


@case
def all_to_all(c):
    c.call(dist.all_to_all, parts := [c.blank() for _ in c.ranks], [c.mine(to) for to in c.ranks])
    return parts, [c.data(rank, c.rank) for rank in c.ranks]


@case
def all_to_all_single(c):
    shape = (c.size, *c.shape)
    c.call(dist.all_to_all_single, whole := c.blank(shape), c.mine(0, shape))
    return whole, torch.stack([c.data(rank, 0, shape)[c.rank] for rank in c.ranks])


@case
def all_to_all_uneven(c):
    sent = [c.mine(to, c.rows(c.rank, to)) for to in c.ranks]
    expected = [c.data(rank, c.rank, c.rows(rank, c.rank)) for rank in c.ranks]
    whole = c.blank((sum(map(len, expected)), 2))
    c.call(dist.all_to_all_single, whole, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    return whole, torch.cat(expected)


@case
def send_and_receive_by_tag(c):
    if c.size == 1:
        return None
    after, before, tags = (c.rank + 1) % c.size, (c.rank - 1) % c.size, [3, 1, 2]
    sends = [dist.isend(c.mine(tag), group=c.group, group_dst=after, tag=tag) for tag in tags]
    got = {tag: c.blank() for tag in tags}
    # NCCL has no tags.
    for tag in sorted(tags) if DEVICE == "cpu" else tags:
        dist.recv(got[tag], group=c.group, group_src=before, tag=tag)
    for send in sends:
        send.wait()
    return [got[tag] for tag in tags], [c.data(before, tag) for tag in tags]


@case
def batch_isend_irecv(c):
    others = [rank for rank in c.ranks if rank != c.rank]
    got = [c.blank() for _ in others]
    ops = [
        dist.P2POp(dist.irecv, t, group=c.group, group_peer=r)
        for t, r in zip(got, others, strict=True)
    ]
    ops += [dist.P2POp(dist.isend, c.mine(r), group=c.group, group_peer=r) for r in others]
    for work in dist.batch_isend_irecv(ops) if ops else ():
        work.wait()
    return got, [c.data(rank, c.rank) for rank in others]


@case
def functional_collectives(c):
    c.dtype, c.op_name, shape = (
        c.random.choice(FLOATS),
        c.random.choice(["SUM", "MAX"]),
        (c.size, 3),
    )
    # Older releases take only contiguous tensors here.
    name, group, c.is_strided = c.op_name.lower(), c.group, False
    got = [
        functional.all_reduce(c.mine(0, shape), name, group),
        functional.all_gather_tensor(c.mine(0, shape), 1, group),
        functional.reduce_scatter_tensor(c.mine(0, shape), name, 0, group),
        functional.all_to_all_single(c.mine(0, shape), None, None, group),
        functional.broadcast(c.mine(0, shape), c.root, group),
        *functional.all_reduce_coalesced([c.mine(1, shape)], name, group),
    ]
    everyone = [c.data(rank, 0, shape) for rank in c.ranks]
    return [tensor + 0 for tensor in got], [
        c.reduced(0, shape),
        torch.cat(everyone, 1),
        c.reduced(0, shape)[c.rank : c.rank + 1],
        torch.stack([theirs[c.rank] for theirs in everyone]),
        everyone[c.root],
        c.reduced(1, shape),
    ]


def run(function, c):
    if not IS_REFERENCE:
        got, expected = function(c) or (None, None)
        # A mean of three is rounded, and not by everyone at the same point.
        exact = {} if c.op_name == "AVG" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(got, expected, **exact)
        return got
    # Gloo ends the process for some of what it does not take, or adds truth values as numbers.
    if c.dtype == torch.int16 or (c.dtype, c.op_name) == (torch.bool, "SUM"):
        return None
    try:
        return (function(c) or [None])[0]
    except (RuntimeError, ValueError, TypeError, IndexError):
        return None


chooser, everyone, results = random.Random(0), range(dist.get_world_size()), {}
subsets = [sorted(chooser.sample(everyone, min(size, len(everyone)))) for size in (1, 2, 2, 3, 3)]
groups = [(list(everyone), dist.group.WORLD)] * 3 + [(s, dist.new_group(s)) for s in subsets]
for seed, function in enumerate(CASES * ROUNDS):
    ranks, group = chooser.choice(groups)
    if DEVICE == "sim" and function.__name__ == "all_reduce_sparse":
        continue  # That device has no sparse tensors.
    if dist.get_rank() in ranks and (c := Case(seed, ranks, group)).is_possible():
        try:
            results[function.__name__, seed] = run(function, c)
        except BaseException:
            print(function.__name__, vars(c), file=sys.stderr)
            raise
torch.save(results, f"results-{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
