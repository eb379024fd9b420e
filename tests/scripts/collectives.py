"""Checks each collective of the reknit backend against plain arithmetic, on 3 ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import reknit

dist.init_process_group("reknit")
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def data(rank, shape=(5, 3), dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def everyone(*args, **options):
    return [data(rank, *args, **options) for rank in range(SIZE)]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
for op, combine, dtypes in [
    (ReduceOp.SUM, torch.add, [*FLOATS, *INTEGERS, torch.bool, torch.complex64]),
    (ReduceOp.PRODUCT, torch.mul, FLOATS + INTEGERS),
    (ReduceOp.MIN, torch.minimum, FLOATS + INTEGERS),
    (ReduceOp.MAX, torch.maximum, FLOATS + INTEGERS),
    (ReduceOp.BAND, torch.bitwise_and, INTEGERS),
    (ReduceOp.BOR, torch.bitwise_or, INTEGERS),
    (ReduceOp.BXOR, torch.bitwise_xor, INTEGERS),
]:
    for dtype in dtypes:
        for shape in [(), (0,), (70_001,)]:
            dist.all_reduce(tensor := data(RANK, shape, dtype), op)
            same(tensor, functools.reduce(combine, everyone(shape, dtype)))

dist.all_reduce(tensor := data(RANK), ReduceOp.AVG)
same(tensor, sum(everyone()) / SIZE)
dist.reduce(tensor := data(RANK), dst=1)
same(tensor, sum(everyone()) if RANK == 1 else data(RANK))

dist.all_reduce((tensor := data(RANK))[:, 1], async_op=True).wait()
same(tensor[:, 1], sum(everyone())[:, 1])
same(tensor[:, 0], data(RANK)[:, 0])
works = [dist.all_reduce(data(RANK).t(), async_op=True) for _ in range(3)]
same(torch.futures.wait_all([work.get_future() for work in works])[2][0], sum(everyone()).t())
same(
    dist.all_reduce(data(RANK), async_op=True)
    .get_future()
    .then(lambda done: done.value()[0] * 2)
    .wait(),
    sum(everyone()) * 2,
)

dist.broadcast(tensor := data(RANK, (600_000,)), src=2)
same(tensor, data(2, (600_000,)))
dist.all_gather(parts := [torch.empty(5, 3) for _ in range(SIZE)], data(RANK))
same(parts, everyone())
dist.all_gather_into_tensor(whole := torch.empty(SIZE * 5, 3), data(RANK))
same(whole, torch.cat(everyone()))
dist.reduce_scatter(tensor := torch.empty(4), list(data(RANK, (SIZE, 4))))
same(tensor, sum(everyone((SIZE, 4)))[RANK])
dist.reduce_scatter_tensor(tensor := torch.empty(1, 4), data(RANK, (SIZE, 4)))
same(tensor[0], sum(everyone((SIZE, 4)))[RANK])

texts = ["x" * 100 * rank for rank in range(SIZE)]
dist.all_gather_object(objects := [None] * SIZE, texts[RANK])
assert objects == texts
dist.broadcast_object_list(objects := [texts[RANK], {"from": RANK}], src=1)
assert objects == [texts[1], {"from": 1}]
dist.gather_object(texts[RANK], objects := [None] * SIZE if RANK == 2 else None, dst=2)
assert objects == (texts if RANK == 2 else None)
dist.scatter_object_list(objects := [None], texts if RANK == 0 else None)
assert objects == [texts[RANK]]

for backend in (None, "gloo"):
    ends = dist.new_group([0, 2], backend=backend)
    if RANK != 1:
        assert (dist.get_rank(ends), dist.get_world_size(ends)) == (RANK // 2, 2)
        dist.broadcast(tensor := data(RANK), src=2, group=ends)
        same(tensor, data(2))
        if backend:
            dist.monitored_barrier(ends)
dist.barrier()

if RANK:
    dist.send_object_list([texts[RANK]], 0)
    dist.send(data(RANK), 0, tag=1)
else:
    for source in (2, 1):
        dist.recv_object_list(objects := [None], source)
        assert objects == [texts[source]]
    for _ in range(2):
        same(data(dist.recv(tensor := data(0), tag=1)), tensor)
dist.all_reduce(tensor := data(RANK), dist._make_nccl_premul_sum(0.5))
same(tensor, sum(everyone()) / 2)

with pytest.raises(
    reknit.UsageError, match=r"calls all_reduce\(\d x float32, SUM\), but rank . calls all_reduce"
):
    dist.all_reduce(torch.zeros(RANK + 1))
with pytest.raises(
    reknit.UsageError, match=r"new_group\(\[0, [12]\]\), but rank . calls new_group"
):
    dist.new_group([0, 1] if RANK else [0, 2])
if RANK < 2:
    with pytest.raises(
        reknit.UsageError, match="sends 1 x float32 with tag 3, but rank 1 receives 2"
    ):
        [dist.send, dist.recv][RANK](torch.zeros(RANK + 1), 1 - RANK, tag=3)

# NCCL rounds a mean of integers towards zero.
dist.all_reduce(tensor := torch.tensor([5, -5]) * (RANK == 0), ReduceOp.AVG)
same(tensor, torch.tensor([1, -1]))
with pytest.raises(reknit.UsageError, match="cannot take the AVG of bool"):
    dist.all_reduce(torch.tensor(True), ReduceOp.AVG)

layer = torch.nn.Linear(1, 1)
options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
set_model_state_dict(
    layer, {} if RANK else {"weight": data(0, (1, 1)), "bias": data(0, (1,))}, options=options
)
same(layer.bias.detach(), data(0, (1,)))

dist.destroy_process_group()
dist.init_process_group("reknit")
dist.all_reduce(tensor := torch.ones(1))
print(f"rank {RANK} of {int(tensor)} is done")
