"""A loss that is not finite: who is named, and how all ranks skip the update."""

import pytest
import torch

import reknit
from reknit._distributed import _ddp
from small_jobs import alerts, job, weights


def test_the_first_rank_and_shard_are_named_and_all_skip_the_update(launch):
    script = job("""
        for step in reknit.Job(state, shards=6, skip_nonfinite=True).steps(4):
            before = model.module.weight.clone()
            with step:
                optimizer.zero_grad()
                for shard in step.shards():
                    x = torch.randn(4) * (torch.nan if step.index == 2 and shard.index >= 3 else 1)
                    (model(x).square().sum() * shard.weight).backward()
                optimizer.step()
            assert step.is_finite == (step.index != 2) != torch.equal(before, model.module.weight)
        print_weights()
        """)
    run = launch(script, ranks=3).finish()
    assert alerts(run, "loss_not_finite") == [
        "in step 2 the loss is nan on rank 1, shard 3, and not finite on 1 more; "
        "all ranks skip this update"
    ]
    assert torch.tensor(weights(run)).isfinite().all()


@pytest.mark.parametrize("commit", ["update", "end"])
@pytest.mark.parametrize("skips", [True, False])
def test_a_skipped_step_leaves_buffers_and_moments_alone(monkeypatch, capsys, commit, skips):
    monkeypatch.setattr(_ddp, "_made", [])
    model = torch.nn.BatchNorm1d(1)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    for step in reknit.Job(state, commit=commit, skip_nonfinite=skips).steps(3):
        with step:
            optimizer.zero_grad()
            model(torch.randn(4, 1) / (step.index != 1)).square().sum().backward()
            optimizer.step()
    assert model.weight.isfinite() == model.running_mean.isfinite() == skips
    assert optimizer.state[model.weight]["step"] == 3 - skips
    assert capsys.readouterr().err.count("in step 1 the loss is nan on rank 0") == 1
