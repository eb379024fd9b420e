"""status, events, drain, resume, scale, checkpoint and stop."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from cluster import Cluster, power_off
from harness import REKNIT, kill, read_lines
from training import Trained, train

full = pytest.mark.full

SAVER = """
    import time, torch, reknit
    torch.distributed.init_process_group("reknit")
    job = reknit.Job({"model": torch.nn.Identity()}, checkpoint_dir="saved", keep=9)
    for step in job.steps(10**6):
        with step:
            time.sleep(0.01)
        if job.is_main:
            print(f'{{"step": {step.index}}}', flush=True)
"""
PLAIN = "import os, signal\nprint('up', os.environ['WORLD_SIZE'], flush=True)\nsignal.pause()\n"


def diary_lines(cluster):
    diaries = map(read_lines, cluster.folder.glob("diary-*.jsonl"))
    return [line for diary in diaries for line in diary if "committed" in line]


def test_a_job_is_scaled_down_and_up_and_loses_no_step(launch, operator):
    run = train(launch, "auto", flags=f"--rdzv-id {operator.job}", steps=None, pause=0.02)
    pids = [seat["pid"] for seat in operator.trains_with(4)["seats"]]
    assert pids == [run.pid(seat) for seat in range(4)]
    assert "4 of 4 ranks" in operator("status").stdout
    assert "has 4 seats" in operator.refusal("scale", 5)
    assert "checkpoint_dir" in operator.refusal("checkpoint")
    assert "too few nodes" in operator.refusal("drain")
    assert "no node nowhere" in operator.refusal("drain", "nowhere")

    assert operator.json("scale", 2)["ranks"] == 2
    states = [seat["state"] for seat in operator.trains_with(2)["seats"]]
    assert states == ["member", "member", "parked", "parked"]
    run.until(lambda: not Path(f"/proc/{pids[3]}").exists(), "the parked workers' end")
    operator("scale", 4)
    assert [seat["pid"] for seat in operator.trains_with(4)["seats"]][:2] == pids[:2]
    assert "scaling to 2 ranks, on request" in operator("events").stdout
    (run.folder / "stop").touch()

    trained = Trained(run.finish())
    assert all(line["committed"] for line in trained.tries()) and not run.events("fault")
    trained.assert_each_shard_counted_once()


def test_a_checkpoint_and_a_stop_on_request_save_the_newest_step(launch, operator):
    run = launch(SAVER, ranks=2, flags=f"--rdzv-id {operator.job}")
    run.until(run.printed, "a step")
    follower = launch.command(*operator.words("events", "--follow", "--json"))
    follower.said('"plan"')
    before = run.printed()[-1]["step"]
    saved = operator.json("checkpoint")
    assert saved["step"] > before and (run.folder / saved["path"] / "reknit.json").exists()
    status = run.until(
        lambda: (it := operator.trains_with(2))["checkpoint_step"] and it, "a status"
    )
    assert status["checkpoint_step"] == saved["step"] and status["checkpoint_age_ms"] > 0
    left = (10**6 - status["step"]) * status["step_ms"]
    assert status["time_left_ms"] == pytest.approx(left, rel=1e-3)
    shown = rf"steps a second, [\d.]+ h left; checkpoint {saved['step']} is .* old"
    assert re.search(shown, operator("status").stdout)

    assert operator.json("stop")["outcome"] == "stopped"
    assert "stopped on request" in run.finish(75).stderr
    steps = [event["step"] for event in run.events("checkpoint_saved")]
    assert steps == [saved["step"], run.printed()[-1]["step"] + 1]
    assert json.loads(follower.finish().stdout.splitlines()[-1])["message"] == "stopped on request"
    assert "no job named" in operator.refusal("status")


def test_those_who_are_to_leave_are_called_back_if_the_rest_die_first(launch, operator):
    script = """
        import os, time, torch, reknit
        torch.distributed.init_process_group("reknit")
        job = reknit.Job({"model": torch.nn.Identity()})
        for step in job.steps(None):
            with step:
                if (step.index, job.seat, job.epoch) == (3, 0, 0):
                    print("waiting", flush=True)
                    while '"epoch":1' not in open("events.jsonl").read():
                        time.sleep(0.01)
                    os.kill(os.getpid(), 9)
                time.sleep(0.01)
    """
    run = launch(script, ranks=2, flags=f"--rdzv-id {operator.job}")
    run.said("waiting")
    operator("scale", 1)
    assert [seat["state"] for seat in operator.trains_with(1)["seats"]] == ["member", "parked"]
    assert run.actions() == ["auto"] and run.event("recovered")["step"] == 3


def test_a_script_without_a_job_is_started_again_without_a_drained_node(launch, operator):
    flags = f"--rdzv-id {operator.job} --rdzv-conf last_call_timeout=600"
    cluster = Cluster(launch, "1:2", flags).script(PLAIN)
    cluster.start("a"), cluster.start("b")
    cluster["a"].said("up 2")
    assert "no reknit.Job" in operator.refusal("scale", 1)
    assert "name one" in operator.refusal("drain", code=2)
    operator("drain", "b")
    cluster["a"].said("up 1")
    assert "too few nodes" in operator.refusal("drain", "a")
    operator("resume", "b")
    cluster["a"].said("up 2", 2)
    operator("stop")
    assert [run.finish(75).event("ended")["outcome"] for run in cluster.all_runs] == ["stopped"] * 2


def test_no_command_guesses_between_two_jobs_of_one_name(launch, operator):
    runs = [launch(PLAIN, ranks=1, flags=f"--rdzv-id {operator.job}") for _ in range(2)]
    for run in runs:
        run.said("up")
    operator.job = operator.refusal("stop", code=2).split("`")[-2]
    pid = operator.status()["seats"][0]["pid"]
    operator("stop")
    stopped, other = sorted(runs, key=lambda run: run.event("worker_started")["pid"] != pid)
    assert stopped.finish(75) and other.process.poll() is None


@full
def test_a_drain_and_a_size_outlast_faults_and_the_leader(launch, operator):
    cluster = Cluster(launch, 3, f"--rdzv-id {operator.job}", seats=2).train("auto")
    server = cluster.command("store", "store", "--listen", cluster.endpoint)
    server.until(lambda: "listens" in server.stderr, "the store")
    cluster.start_in_order("abc")
    operator.trains_with(6)
    operator("drain", "c")
    nodes = {node["node"]: node["state"] for node in operator.trains_with(4)["nodes"]}
    assert nodes == {"a": "seated", "b": "seated", "c": "drained"}
    assert "can hold 4 ranks" in operator.refusal("scale", 6)
    assert operator.json("resume", "c")["seats"] == [4, 5]
    operator.trains_with(6)
    operator("scale", 4)
    operator("drain", "b")
    assert [seat["rank"] for seat in operator.trains_with(4)["seats"]] == [0, 1, None, None, 2, 3]
    operator("resume", "b")
    operator("scale", 6)
    operator("scale", 5)
    operator("drain", "b")
    assert all(line["committed"] for line in diary_lines(cluster))

    kill(cluster["c"].pid(4))
    cluster["c"].event("recovered")
    operator.trains_with(3)
    power_off(cluster.nodes.pop("a"))
    status = operator.trains_with(1)
    assert status["seats"][5]["state"] == "parked"
    assert {"node": "b", "state": "drained", "seats": [], "ailment": None} in status["nodes"]
    cluster.finish()


@full
def test_a_job_that_waits_for_a_repair_is_let_go_on_by_scaling_it(launch, operator):
    cluster = Cluster(launch, 3, f"--rdzv-id {operator.job}").train("repair").start_in_order("abc")
    operator.trains_with(3)
    assert "would stand still" in operator.refusal("drain", "b")
    power_off(cluster.nodes.pop("c"))
    cluster.event("decision")
    assert "waits for a repair" in operator.refusal("drain", "b")
    operator("scale", 2)
    assert operator.status()["state"] != "waiting"
    cluster.trains_with(2)
    cluster.finish()


@full
def test_nodes_that_are_told_to_leave_save_even_if_the_store_has_gone_first(launch):
    cluster = Cluster(launch, 2, "--shutdown-timeout 15s").script(SAVER)
    store = cluster.command("store", "store", "--listen", cluster.endpoint)
    store.until(lambda: "listens" in store.stderr, "the store")
    first = cluster.start_in_order("ab")["a"]
    first.until(first.printed, "a step")
    power_off(store)
    cluster["b"].process.terminate()
    cluster["b"].event("node_draining")
    first.process.terminate()
    for run in cluster.all_runs:
        run.finish(75)
    assert cluster.events("checkpoint_saved")[-1]["step"] >= first.printed()[-1]["step"]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_every_command(shell):
    script = subprocess.check_output([REKNIT, "completions", shell], text=True)
    assert all(word in script for word in ("drill", "expect-stall", "nproc-per-node"))
    if shell == "bash":
        ask = "COMP_WORDS=(reknit dri); COMP_CWORD=1; _reknit reknit dri reknit; echo $COMPREPLY"
        assert subprocess.check_output(["bash"], input=script + ask, text=True) == "drill\n"


def test_every_command_has_an_example_in_its_help():
    top = subprocess.check_output([REKNIT, "--help"], text=True)
    listed = top.split("Commands:\n")[1].split("\n\n")[0].splitlines()
    names = [line.split()[0] for line in listed if line[2] != " " and line.split()[0] != "help"]
    assert len(names) > 15
    for name in names:
        text = subprocess.check_output([REKNIT, name, "--help"], text=True)
        assert f"reknit {name}" in text.split("Example")[1]
