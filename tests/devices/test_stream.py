"""The host waits once in a step, and no garbage gets past that wait."""

import pytest

from device_jobs import ACCELERATOR, LIBRARY, LOGGED, job, simulated_only
from harness import SCRIPTS
from small_jobs import weights

pytestmark = pytest.mark.full
LAYERS = "Linear(8, 32), torch.nn.BatchNorm1d(32), Linear(32, 32), Linear(32, 8)"
LAYOUTS = {
    "ddp": ("dp=4", "net = DDP(net, bucket_cap_mb=0.001)"),
    "a comm hook": (
        "dp=4",
        "net = DDP(net, bucket_cap_mb=0.001); net.register_comm_hook(None, fp16_compress_hook)",
    ),
    "hsdp": (
        "dp_replicate=2,dp_shard=2",
        "[fully_shard(part, mesh=reknit.mesh()) for part in (net[0], net[2], net[3], net)]",
    ),
    "tensor parallelism": (
        "dp=2,tp=2",
        "parallelize_module(net, reknit.mesh()['tp'], {'2': Columns(), '3': Rows()}); "
        "replicate(net, device_mesh=reknit.mesh()['dp'])",
    ),
}


@simulated_only
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_host_waits_once_in_a_step_and_uses_only_its_own_device(launch, layout):
    mesh, wrap = LAYOUTS[layout]
    layers = LAYERS if mesh == "dp=4" else LAYERS.replace("BatchNorm1d(32)", "Tanh()")
    script = job(f"""
        from simulated.device import machine
        from torch.nn import Linear
        from torch.distributed._composable.replicate import replicate
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel as Columns
        from torch.distributed.tensor.parallel import RowwiseParallel as Rows, parallelize_module
        del model, optimizer, state
        net = torch.nn.Sequential({layers}).to(device)
        {wrap}
        optimizer = torch.optim.AdamW(net.parameters())
        waits = []
        for step in reknit.Job({{"net": net, "optimizer": optimizer}}, shards=8).steps(12):
            waits.append(machine.waits())
            with step:
                optimizer.zero_grad()
                for shard in step.shards():
                    loss = net(torch.randn(4, 8, device=device)).square().mean()
                    (loss * shard.weight).backward()
                    step.mean("loss", loss)
                optimizer.step()
        assert machine.used_devices() == 1 << int(os.environ["LOCAL_RANK"])
        print(json.dumps({{"waits": [b - a for a, b in zip(waits[4:], waits[5:])]}}))
        """)
    run = launch(script, flags=f"--mesh {mesh} --on-failure stop", env=LOGGED).finish()
    assert run.printed() == [{"waits": [1] * 7}] * 4 and f"ranks by {LIBRARY}" in run.stderr


TRAINS = """
    job = reknit.Job(state, shards=2)
    for step in job.steps(4):
        with step:
            if step.index == 3:
                {before}
            work(step)
            {after}
            optimizer.step()
    print_weights()
"""


def train(launch, before="pass", after="pass", planted="", **options):
    script = job(planted) + job(TRAINS.format(before=before, after=after)).removeprefix(job(""))
    return launch(script, ranks=2, **options).finish()


@simulated_only
def test_without_the_check_before_the_vote_garbage_reaches_the_weights(launch):
    planted = """
        from reknit._transport._delegated_plane import DelegatedPlane
        DelegatedPlane.check_calls = DelegatedPlane._look = lambda plane: None
        reknit._transport._delegate.Delegate._has_failed = lambda delegate: False
    """
    calm = weights(train(launch))
    spoil = "pathlib.Path(f'sim-garbage-{job.seat}').touch() if job.epoch == 0 else None"
    assert weights(train(launch, spoil)) == calm
    assert weights(train(launch, spoil, planted=planted))[0] != calm[0]


@simulated_only
def test_an_assertion_that_meets_garbage_costs_no_worker(launch):
    after = "assert model.module.weight.grad.abs().max() < 1e6"
    run = train(launch, "inject('garbage', 1)", after)
    assert run.actions() == ["redo"] and weights(run) == weights(train(launch))


@simulated_only
def test_garbage_reaches_no_mean_no_result_of_a_run_and_no_index(launch):
    script = job("""
        def total(dtype, fault):
            if job.seat == 1 and once(fault):
                pathlib.Path("sim-garbage-1").touch()
            dist.all_reduce(ones := torch.ones((), dtype=dtype, device=device))
            return ones

        job = reknit.Job(state)
        for step in job.steps(3):
            with step:
                step.mean("total", total(torch.float32, "mean"))
                if (index := total(torch.int64, "index").item()) != 2:
                    os.abort()
            if step.committed:
                assert step.means["total"] == 2
                assert job.run("sum", lambda: total(torch.float32, "run").item()) == 2
        """)
    assert launch(script, ranks=2).finish().actions() == ["redo"] * 3


@simulated_only
def test_a_loop_that_garbage_has_left_does_not_end_the_job(launch):
    script = job("""
        for step in reknit.Job(state, checkpoint_dir="saved").steps(5):
            with step:
                if step.index == 2:
                    inject("garbage", 1)
                work(step)
                if not model.module.weight.grad.abs().max() < 1e6:
                    break
                optimizer.step()
        print(step.index)
        """)
    assert launch(script, ranks=2).finish().stdout.split() == ["4", "4"]


def test_a_rank_that_reads_a_result_is_not_blamed_for_the_one_it_waits_for(launch):
    script = job("""
        job = reknit.Job(state)
        for step in job.steps(6):
            with step:
                if step.index == 4 and job.seat == 2 and once("hung"):
                    threading.Event().wait()
                dist.all_reduce(total := torch.ones((), device=device))
                total.item()
        """)
    run = launch(script, ranks=3, flags="--hang-timeout 3s").finish()
    assert [(it["seat"], it["waiters"]) for it in run.events("fault")] == [(2, 2)]


def test_every_call_gives_what_arithmetic_gives(launch):
    run = launch(SCRIPTS / "conformance.py", "reknit", 4, ACCELERATOR, env=LOGGED)
    assert f"connected 4 ranks by {LIBRARY}" in run.finish().stderr
