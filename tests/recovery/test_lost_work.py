"""How far a survivor goes on with a step that can no longer commit."""

import pytest

from harness import SCRIPTS

DOOMED_PASS = f"""
    import os, sys, torch, torch.distributed as dist, reknit
    sys.path.insert(0, {str(SCRIPTS)!r})
    from kills import after_a_survivor, wait_until
    from torch import nn
    from reknit._distributed import _session
    dist.init_process_group("reknit")
    first, *_, last = layers = nn.Sequential(*(nn.Linear(600, 600) for _ in range(4)))
    model, reached = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1), []

    def lose_a_worker(place):
        if place == sys.argv[1] and step.index == 3 and dist.get_world_size() == 2:
            # A survivor that is not here yet would rightly give up at an earlier place.
            after_a_survivor(place, is_victim := dist.get_rank() == 1)
            if is_victim:
                os.kill(os.getpid(), 9)
            wait_until(lambda: _session.current().is_halted)

    last.weight.register_hook(lambda _: (reached.append("last"), lose_a_worker("backward"))[1])
    first.weight.register_hook(lambda _: reached.append("first"))
    for step in reknit.Job(dict(model=model)).steps(5):
        reached.clear()
        with step:
            model.zero_grad()
            for shard in step.shards():
                loss = model(torch.randn(1, 600)).sum() * shard.weight
                lose_a_worker("forward")
                loss.backward()
        if not step.committed:
            print("given up after", reached)
"""


@pytest.mark.parametrize(("place", "reached"), [("forward", []), ("backward", ["last"])])
def test_a_backward_pass_that_cannot_commit_is_given_up_early(launch, place, reached):
    run = launch(DOOMED_PASS, place, ranks=2, flags="--on-failure scale-in")
    run.finish()
    assert run.stdout.count("given up") == run.stdout.count(f"given up after {reached}") == 1
