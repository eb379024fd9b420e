"""DDP's buffers, where there are so many that they travel as one tensor."""

SCRIPT = """
    import torch, torch.distributed as dist, reknit
    from torch import nn
    dist.init_process_group("reknit")
    layers = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(8)))
    layers.register_buffer("square", torch.zeros(2, 2))
    model = nn.parallel.DistributedDataParallel(layers)
    for step in reknit.Job({"model": model}).steps(4):
        with step:
            for shard in step.shards():
                model(torch.randn(4, 3)).sum().backward()
            own = torch.arange(4.0).view(2, 2) + dist.get_rank()
            # From here on it lies in another order on one rank.
            layers.square = own.t().contiguous().t() if step.index > 1 and dist.get_rank() else own
        held = torch.cat([it.flatten().double() for it in layers.buffers()])
        dist.all_gather(both := [held.clone(), held.clone()], held)
        assert torch.equal(*both) and layers.square.tolist() == [[0, 1], [2, 3]]
        assert layers[0].num_batches_tracked == step.index + 1 and layers[0].running_mean.any()
"""


def test_many_small_buffers_become_those_of_rank_0_however_they_lie_in_memory(launch):
    launch(SCRIPT, ranks=2).finish()
