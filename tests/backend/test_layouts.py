"""The examples of layouts, with kills, against the same training in one process."""

import json
import random
import subprocess
import sys
import time

import pytest
import torch

import checkpoints
from cluster import Cluster
from harness import DEVICE, EXAMPLES, REKNIT, SCRIPTS, Launcher, kill
from small_jobs import job, the_one_error
from training import at

full, soak = pytest.mark.full, pytest.mark.soak
STEPS = 12
LAYOUTS = {
    "tensor": ("train_tensor_parallel.py", "dp=2,tp=2", 4),
    "pipeline": ("train_pipeline.py", "dp=2,pp=2", 4),
    "hsdp": ("train_hsdp.py", "dp_replicate=2,dp_shard=2", 4),
    "sequence": ("train_sequence_parallel.py", "dp=2,ring=2,ulysses=2", 8),
    "pipeline, replicas inside": ("train_pipeline.py", "pp=2,dp=2", 4),
    "sequence, the other way round": ("train_sequence_parallel.py", "ulysses=2,ring=2,dp=2", 8),
    "stream": ("train_stream.py", "dp=2", 2),
}
MAIN = ["tensor", "pipeline", "hsdp", "sequence"]


def kills_for(ranks):
    return [at("forward", 0, 1), at("backward", 4, ranks - 1), at("after the vote", 7, 0)]


def train(launch, layout, flags="", kills=(), steps=STEPS, folder="saved"):
    example, mesh, ranks = LAYOUTS.get(layout, layout)
    args = f"--steps={steps}", f"--checkpoint-dir={folder}", f"--device={DEVICE}"
    script = SCRIPTS / "with_kills.py", json.dumps(kills), EXAMPLES / example
    return launch(*script, *args, ranks=ranks, flags=f"--mesh {mesh} {flags}")


def result(run):
    return checkpoints.trained(run.finish().folder / "saved")


def assert_same(state, other):
    torch.testing.assert_close(state, other, rtol=0, atol=0)


def assert_close(state, other):
    torch.testing.assert_close(state, other, rtol=0, atol=1e-2 if DEVICE == "cuda" else 2e-5)


def assert_only_the_killed_were_replaced(run, kills):
    assert [fault["signal"] for fault in run.events("fault")] == ["SIGKILL"] * len(kills)
    assert sum(event["joiner"] for event in run.events("worker_started")) == len(kills)


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """What plain `python` makes of an example."""
    launcher, results = Launcher(tmp_path_factory.mktemp("alone")), {}

    def state(layout="tensor"):
        example = "train_stream.py" if layout == "stream" else "train_single.py"
        if example not in results:
            args = f"--steps={STEPS}", "--checkpoint-dir=saved"
            results[example] = result(launcher.command(sys.executable, EXAMPLES / example, *args))
        return results[example]

    yield state
    launcher.close()


def check_repair(launch, alone, layout, flags="", **options):
    kills = kills_for(LAYOUTS[layout][2])
    calm = result(train(launch, layout, flags, **options))
    run = train(launch, layout, f"--on-failure repair {flags}", kills, **options)
    assert_same(result(run), calm)
    assert_only_the_killed_were_replaced(run, kills)
    return calm


@full
@pytest.mark.parametrize("layout", [*MAIN, pytest.param("stream", marks=soak)])
def test_a_layout_matches_one_process_and_repairs_bit_for_bit(launch, alone, layout):
    assert_close(check_repair(launch, alone, layout), alone(layout))


@full
@pytest.mark.parametrize("layout", [pytest.param(n, marks=[soak] * ("way" in n)) for n in LAYOUTS])
def test_a_layout_scales_in_and_grows_again(launch, alone, layout):
    ranks = LAYOUTS[layout][2]
    run = train(launch, layout, kills=(kills := kills_for(ranks)))
    assert_close(result(run), alone(layout))
    assert_only_the_killed_were_replaced(run, kills)
    sizes = dict(sorted((line["step"], line["ranks"]) for line in run.printed()))
    assert list(sizes.values()).count(ranks // 2) >= 3 and sizes[STEPS - 1] == ranks


@full
@soak
def test_fsdp_over_all_ranks_matches_one_process_through_kills(launch, alone):
    run = train(launch, ("train_fsdp.py", "dp=3", 3), kills=(kills := kills_for(3)))
    assert_close(result(run), alone())
    assert_only_the_killed_were_replaced(run, kills)


@full
@soak
@pytest.mark.parametrize("layout", MAIN)
def test_a_layout_repairs_bit_for_bit_on_gloo(launch, alone, layout):
    assert_close(check_repair(launch, alone, layout, "--plane gloo"), alone())


@full
def test_with_no_whole_replica_the_survivors_keep_the_state_until_one_is(launch, alone):
    run = train(launch, "tensor", "--on-failure scale-in", [at("forward", 3, 0, along=3)])
    assert_close(result(run), alone())
    assert_only_the_killed_were_replaced(run, [0, 3])
    assert run.events("decision")[-1]["reason"].endswith("no replica is whole")


@full
def test_a_job_starts_with_the_nodes_that_make_a_replica_and_takes_the_others_in(launch, alone):
    flags = "--mesh dp=auto,tp=2 --rdzv-conf last_call_timeout=0"
    cluster = Cluster(launch, "1:4", flags)
    example = EXAMPLES / "train_tensor_parallel.py", f"--steps={STEPS}", "--checkpoint-dir=saved"
    cluster.program = [SCRIPTS / "with_kills.py", "[]", *example]
    cluster.start("a").event("waiting")
    cluster.start("b").said('"ranks": 2')
    for run in (cluster.start("c"), cluster.start("d"), cluster["a"], cluster["b"]):
        run.finish()
    assert cluster["d"].printed()[-1] == {"step": STEPS - 1, "ranks": 4}
    assert_close(checkpoints.trained(cluster.folder / "saved"), alone())


@full
def test_a_checkpoint_resumes_with_its_shards_cut_anew(launch, alone, tmp_path):
    saved = tmp_path / "saved"
    train(launch, "hsdp", steps=4, folder=saved).finish()
    run = train(launch, ("train_tensor_parallel.py", "dp=1,tp=4", 4), steps=8, folder=saved)
    assert [event["step"] for event in run.finish().events("resumed")] == [4]
    args = f"--steps={STEPS}", f"--checkpoint-dir={saved}"
    assert (
        "at step 8"
        in launch.command(sys.executable, EXAMPLES / "train_single.py", *args).finish().stderr
    )
    assert_close(checkpoints.trained(tmp_path / "saved"), alone())


def plan(*args):
    return subprocess.run([REKNIT, "plan", *args], capture_output=True, text=True)


def test_plan_shows_the_groups_before_and_after_a_loss():
    assert plan("--mesh", "dp=3,tp=2", "--lose", "3").stdout == (
        "dp=3,tp=2: 6 ranks in 3 replicas\n"
        "order  group  seats    ranks\n"
        "    1  dp     0, 2, 4  0, 2, 4\n"
        "    2  dp     1, 3, 5  1, 3, 5\n"
        "    3  tp     0, 1     0, 1\n"
        "    4  tp     2, 3     2, 3\n"
        "    5  tp     4, 5     4, 5\n"
        "\n"
        "without seat 3: 4 ranks in 2 replicas, with seat 2 waiting for a repair\n"
        "order  group  seats  ranks\n"
        "    1  dp     0, 4   0, 2\n"
        "    2  dp     1, 5   1, 3\n"
        "    3  tp     0, 1   0, 1\n"
        "    4  tp     4, 5   2, 3\n"
    )
    lost = plan("--mesh", "dp=2,tp=2", "--lose", "1,3").stdout
    assert lost.endswith("no copy is left of seats 1, 3, so the job must restart\n")
    assert plan("--mesh", "tp=2", "--lose", "1").stdout.endswith("goes back to a snapshot\n")


def test_a_mesh_that_does_not_multiply_out_is_refused_with_the_arithmetic(launch):
    run = launch("raise SystemExit(3)\n", flags="--mesh dp=2,tp=3").finish(2)
    assert "the mesh dp=2,tp=3 has 2 x 3 = 6 seats, but the job has 4" in run.stderr


@full
def test_a_dimension_that_the_mesh_lacks_is_one_error(launch):
    error = the_one_error(launch(job('reknit.mesh("cpu")["tp"]\n'), ranks=1))
    assert "the script asks its mesh for ('tp',), but --mesh is dp=1; give" in error


def test_workers_build_the_planned_groups_and_their_mesh_follows_a_scale_in(launch, tmp_path):
    (config := tmp_path / "job.yaml").write_text("mesh:\n  ring: 2\n  ulysses: 1\n  dp: 3\n")
    flags = f"--config {config} --on-failure scale-in"
    run = launch(SCRIPTS / "meshes.py", ranks=6, flags=flags).finish()
    planned = json.loads(plan("--config", config, "--lose", "3", "--json").stdout)
    assert sorted(line["seat"] for line in run.printed() if line["step"]) == [1, 2, 4, 5]
    for line in run.printed():
        groups = planned["after" if line["step"] else "before"]["groups"]
        mine = [[g["dimension"], g["ranks"]] for g in groups if line["seat"] in g["seats"]]
        assert line["groups"] == mine


@full
def test_compiled_graphs_stay_right_when_ranks_are_renumbered(launch):
    flags = "--mesh dp=4,tp=2 --on-failure scale-in"
    run = launch(SCRIPTS / "compiled.py", ranks=8, flags=flags).finish()
    assert run.stdout.count("done") == 2 and len(run.events("fault")) == 3


@full
def test_a_ddp_model_that_is_compiled_as_a_whole_is_repaired_bit_for_bit(launch):
    script, flags = SCRIPTS / "compiled_ddp.py", "--on-failure repair"
    calm, hit = [launch(script, kind, ranks=2, flags=flags) for kind in ("calm", "kill")]
    assert calm.finish().stdout == hit.finish().stdout != "" and hit.actions() == ["repair"]


@full
@soak
@pytest.mark.parametrize("plane", ["native", "gloo"])
@pytest.mark.parametrize("layout", MAIN)
def test_kills_at_random_instants_change_no_bit(launch, layout, plane):
    flags, steps, chance = f"--on-failure repair --plane {plane}", 120, random.Random(0)
    run = train(launch, layout, flags, steps=steps)
    run.until(run.printed, "a step")
    kills = 0
    while run.printed()[-1]["step"] < steps - 30:
        time.sleep(chance.random() * 0.1)
        kill(run.pid(chance.randrange(LAYOUTS[layout][2])))
        run.event("recovered", kills := kills + 1)
    assert_same(result(run), result(train(launch, layout, flags, steps=steps)))
    assert_only_the_killed_were_replaced(run, range(kills))
    assert kills >= 5
