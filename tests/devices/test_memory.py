"""A Job holds no more on its device than plain DDP does, in a healthy step and in a redo."""

import pytest

from device_jobs import job, simulated_only

pytestmark = [pytest.mark.full, simulated_only]
# The gradients and the activations each take 8 MiB.
SET_UP = """
    from simulated.device import machine
    layers = [it for _ in range(32) for it in (torch.nn.Linear(256, 256), torch.nn.Tanh())]
    model = DDP(torch.nn.Sequential(*layers).to(device), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    machine.take_peak_bytes()
"""


def peak(run):
    return max(line["peak"] for line in run.finish().printed())


@pytest.mark.parametrize("clears", ["first", "before the backward pass"])
def test_neither_gradients_nor_activations_are_held_twice(launch, clears):
    first, later = ["optimizer.zero_grad()", "pass"][:: 1 if clears == "first" else -1]
    end = 'print(json.dumps({"peak": machine.take_peak_bytes()}))'
    plain = f"""{SET_UP}
    for index in range(5):
        {first}
        loss = model(torch.randn(256, 256, device=device)).square().mean()
        {later}
        loss.backward()
        optimizer.step()
    {end}
    """
    with_job = f"""{SET_UP}
    job = reknit.Job({{"model": model, "optimizer": optimizer}})
    for step in job.steps(5):
        with step:
            {first}
            for shard in step.shards():
                loss = model(torch.randn(256, 256, device=device)).square().mean()
                {later}
                if step.index == 3 and job.epoch == 0:
                    inject("error", 1)
                    dist.all_reduce(torch.ones(1, dtype=torch.int64, device=device))
                (loss * shard.weight).backward()
            optimizer.step()
    {end}
    """
    run = launch(job(with_job), ranks=2)
    assert peak(run) < 1.02 * peak(launch(job(plain), ranks=2)) and run.actions() == ["redo"]
