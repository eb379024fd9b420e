"""Scripts that a scale-in would change, or that cannot be recovered, and what the start says."""

import signal
import textwrap

import pytest
import torch

import checkpoints
from cluster import Cluster, power_off
from harness import kill
from small_jobs import alerts, job, the_one_error, weights

full = pytest.mark.full
BY_RANK = """
optimizer.zero_grad()
model(torch.full((4,), float(os.environ["RANK"]))).square().mean().backward()
"""
GATHERS = """
optimizer.zero_grad()
for shard in step.shards():
    mine = model(torch.randn(2, 4))
    everyone = [torch.empty_like(mine) for _ in range(3)]
    dist.all_gather(everyone, mine.detach())
    ((mine @ torch.cat(everyone).T).logsumexp(1).mean() * shard.weight).backward()
"""
UNWEIGHED = """
optimizer.zero_grad()
for shard in step.shards():
    model(torch.randn(2, 4)).square().mean().backward()
"""


def training(work="work(step)", set_up="", kill_in=3, steps=6, options=""):
    return job(f"""
{textwrap.dedent(set_up)}
for step in reknit.Job(state, {options}).steps({steps}):
    with step:
        if step.index == {kill_in} and sys.argv[1:] == ["kill"]:
            die_once(1)
{textwrap.indent(work, " " * 8)}
        optimizer.step()
print_weights()
""")


def forecasts(run):
    return [line for line in run.stderr.splitlines() if "a lost rank will" in line]


@pytest.mark.parametrize(
    ("work", "kill_in", "reason"),
    [
        (BY_RANK, 3, "the data does not come by step.shards()"),
        pytest.param(GATHERS, 0, "calls all_gather across replicas", marks=full),
        pytest.param(UNWEIGHED, 0, "the loss is not multiplied by shard.weight", marks=full),
    ],
    ids=["data by rank", "a collective, before any step has shown it", "no weight"],
)
def test_auto_repairs_where_a_scale_in_would_change_the_result(launch, work, kill_in, reason):
    script = launch.script(training(work, kill_in=kill_in))
    calm, hit = launch(script, ranks=3), launch(script, "kill", ranks=3)
    assert weights(hit.finish()) == weights(calm.finish()) and len(weights(hit)) == 3
    (line,) = forecasts(calm)
    assert "will cost a repair" in line and reason in line and "elastic=True" in line


@full
@pytest.mark.parametrize("thawed_in", [0, 3])
def test_running_statistics_are_kept_from_a_scale_in(launch, thawed_in):
    script = launch.script(
        job(f"""
        net = torch.nn.Sequential(torch.nn.BatchNorm1d(4, affine=False), torch.nn.Linear(4, 1))
        model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), 0.1)
        for step in reknit.Job({{"model": model, "optimizer": optimizer}}).steps(6):
            net.train(step.index >= {thawed_in})
            with step:
                if step.index == 3 and sys.argv[1:] == ["kill"]:
                    die_once(1)
                work(step)
                optimizer.step()
        os.write(1, json.dumps({{"weights": net[0].running_mean.tolist()}}).encode() + b"\\n")
        """)
    )
    calm, hit = launch(script, ranks=3), launch(script, "kill", ranks=3)
    assert weights(hit.finish()) == weights(calm.finish()) and len(weights(hit)) == 3
    assert "the buffer BatchNorm1d.running_mean changes with each shard" in forecasts(hit)[-1]


@full
def test_a_scale_in_that_is_asked_for_is_obeyed_with_a_warning_unless_vouched_for(launch):
    asked = launch(training(BY_RANK), "kill", ranks=3, flags="--on-failure scale-in").finish()
    assert "2 of 3 ranks, as was asked. That may change" in alerts(asked, "resized")[0]
    assert "warning: that may change the result" in forecasts(asked)[0]
    vouched = launch(training(BY_RANK, options="elastic=True"), "kill", ranks=3).finish()
    assert vouched.actions()[0] == "auto" and not vouched.events("alert")


@full
def test_with_no_repair_in_time_the_job_saves_and_fails(launch):
    script = training(BY_RANK, steps=None, options="checkpoint_dir='saved'")
    cluster = Cluster(launch, 2, "--join-timeout 2s --max-restarts 3").script(script)
    cluster.start_in_order("ab")["a"].event("forecast")
    power_off(cluster["b"])
    assert "no repair has come within --join-timeout" in cluster["a"].finish(1).stderr
    assert cluster["a"].actions() == ["repair", "stop"]
    assert cluster["a"].event("checkpoint_saved")["step"] == cluster["a"].event("fault")["step"]


@full
def test_a_restart_on_fewer_ranks_would_change_the_result_too(launch):
    script = job("""
        for step in reknit.Job(state).steps(None):
            with step:
                work(step)
                optimizer.step()
            while step.committed and dist.get_world_size() == 2:
                dist.all_reduce(torch.ones(1))
                print("summing", flush=True)
        """)
    cluster = Cluster(launch, "1:2", "--max-restarts 3").script(script)
    cluster.start_in_order("ab")["a"].said("summing")
    power_off(cluster["b"])
    assert "restart" not in cluster["a"].finish(1).actions()
    assert "may depend on the number of ranks" in cluster["a"].events("decision")[-1]["reason"]


LOCAL_SGD = """
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
hook = local.PostLocalSGDState(None, dist.group.WORLD, start_localSGD_iter=2)
model.register_comm_hook(hook, local.post_localSGD_hook)
"""
FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel
model = FullyShardedDataParallel(torch.nn.Linear(4, 1), device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
state = {"model": model, "optimizer": optimizer}
"""
# It reads ahead, after the commit point.
LOADER = """
batches = iter(torch.utils.data.DataLoader(torch.ones(99, 4)))
optimizer.register_step_post_hook(lambda *_: next(batches))
"""


@full
@pytest.mark.parametrize(
    ("set_up", "name"),
    [
        (LOCAL_SGD, "PostLocalSGD"),
        (FSDP1, "FSDP1"),
        (LOADER, "DataLoader"),
    ],
    ids=["post-localSGD", "FSDP1", "a loader"],
)
def test_state_that_cannot_be_recovered_trains_until_a_fault(launch, tmp_path, set_up, name):
    saves = "" if name == "FSDP1" else f"checkpoint_dir={str(tmp_path / 'saved')!r}"
    script = launch.script(training(set_up=set_up, kill_in=4, options=saves))
    run = launch(script, "kill", ranks=2, flags="--max-restarts 1").finish(1)
    assert "will end the job" in forecasts(run)[-1] and name in forecasts(run)[-1]
    assert run.actions() == ["stop"] and name in run.event("decision")["reason"]
    assert run.event("fault")["step"] in (3, 4)
    if name in ("PostLocalSGD", "DataLoader"):
        assert name in the_one_error(launch(script, ranks=2))
        assert len(checkpoints.names(tmp_path / "saved")) == 1


@full
def test_the_start_says_when_set_up_is_too_large_for_a_joiner(launch):
    run = launch(training(set_up="dist.broadcast(torch.ones(5_000_000), 0)"), ranks=2).finish()
    (line,) = forecasts(run)
    assert "if joiners are refused, since broadcast(float32) in group world in set-up has" in line


@pytest.mark.parametrize(
    ("flags", "cost"), [("", "end the job"), ("--max-restarts 1", "cost a restart from the script")]
)
def test_the_start_says_what_a_fault_costs_without_a_job(launch, flags, cost):
    run = launch("import signal\nsignal.pause()\n", ranks=2, flags=flags)
    run.event("forecast")
    kill(run.process.pid, signal.SIGINT)
    (line,) = forecasts(run.finish(75))
    assert f"will {cost}" in line and "with a reknit.Job" in line


@full
def test_a_job_that_is_only_named_is_none(launch):
    script = job("""
        if os.environ.get("ELASTIC"):
            reknit.Job(state)
        for index in range(20):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            if index == 15:
                die_once(1)
        """)
    run = launch(script, ranks=2).finish(1)
    assert run.event("fault")["stage"] == "no_job" and run.actions() == ["stop"]


@full
def test_accelerate_follows_the_ranks(launch):
    script = job("""
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)
        job = reknit.Job(state, shards=3)
        for step in job.steps(4):
            with step:
                work(step)
                if step.index == 2:
                    die_once(0)
                ranks = len(accelerator.gather(torch.ones(1)))
                optimizer.step()
        if accelerator.is_main_process:
            torch.save(ranks, f"model-{job.seat}.pt")
        """)
    run = launch(script, ranks=3, flags="--on-failure scale-in").finish()
    assert [(it.name, torch.load(it)) for it in run.folder.glob("*.pt")] == [("model-1.pt", 2)]
    assert "has ended without seat 0" in alerts(run, "resized")[-1]
