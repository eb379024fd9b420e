"""Drills against live jobs, and their files."""

import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from cluster import Cluster
from harness import EXAMPLES, wait_until
from operating import MARKUP
from supervisor import supervised
from training import Trained, train

full = pytest.mark.full
PLAIN = "import signal\nprint('up', flush=True)\nsignal.pause()\n"


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] == "T"


def test_a_drill_shows_its_effect_asks_and_is_judged(launch, operator, tmp_path):
    run = train(launch, "repair", 2, f"--rdzv-id {operator.job}", steps=None, pause=0.02)
    node = operator.trains_with(2)["node"]
    shown = operator("drill", "kill", "--rank", 1, "--dry-run").stdout
    assert f"pid {run.pid(1)}" in shown and "waiting while seat 1 is repaired" in shown
    assert "--yes" in operator.refusal("drill", "kill", "--rank", 1, code=2)
    assert "--force" in operator.refusal("drill", "kill", "--node", node, "--yes", code=2)
    assert "--force" in operator.refusal("drill", "agent-crash", "--rank", 0, "--yes", code=2)
    assert "only node" in operator.refusal("drill", "partition", "--rank", 0, "--yes", code=2)
    assert "no rank 2" in operator.refusal("drill", "kill", "--rank", 2, "--yes", code=2)
    assert not run.events("fault")

    expect = "faults: [{fault: kill, rank: 1}]\nexpect: {action: scale-in, final_size: same}"
    file = launch.script(f"name: '{MARKUP}'\n{expect}\n", "drill.yaml")
    verdict = operator.json("drill", file, "--yes", "--junit", tmp_path / "junit.xml", code=1)
    assert [check["name"] for check in verdict["checks"] if not check["passed"]] == ["action"]
    assert (verdict["actions"], verdict["steps_lost"], verdict["final_size"]) == (["repair"], 0, 2)
    assert verdict["longest_stall_ms"] == pytest.approx(run.event("recovered")["stall_ms"])
    kinds = [entry["event"] for entry in verdict["timeline"]]
    assert kinds == ["drill", "fault", "decision", "joined", "recovered"]
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("name"), suite.get("tests"), suite.get("failures")) == (MARKUP, "3", "1")
    assert suite.find("testcase[failure]").get("name") == "action"
    (run.folder / "stop").touch()
    Trained(run.finish()).assert_survivors_went_on(kills=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_drill_that_is_interrupted_undoes_its_fault(launch, operator, number):
    run = launch(PLAIN, ranks=2, flags=f"--rdzv-id {operator.job} --hang-timeout off")
    run.said("up", 2)
    words = operator.words("drill", "freeze", "--rank", 1, "--for", "1h", "--yes", "--force")
    drill = launch.command(*words)
    drill.until(lambda: is_stopped(run.pid(1)), "the freeze")
    drill.process.send_signal(number)
    drill.finish(130 if number == signal.SIGINT else -number)
    wait_until(lambda: not is_stopped(run.pid(1)), "the thaw")
    assert not run.events("fault")


def test_a_leader_that_has_planned_on_while_it_was_cut_off_returns(launch, operator):
    flags = f"--rdzv-id {operator.job} --node-timeout 2s --max-restarts 9"
    cluster = Cluster(launch, "2:3", f"{flags} --rdzv-conf last_call_timeout=600").script(PLAIN)
    for run in [cluster.start(name) for name in "abc"]:
        run.said("up")
    operator("drill", "partition", "--node", "leader", "--for", "9s", "--yes", "--expect-size", 3)
    operator("stop")
    assert [run.finish(75).event("ended")["outcome"] for run in cluster.all_runs] == ["stopped"] * 3


def test_only_a_forced_drill_ends_a_job_and_none_hits_a_node_that_refuses(launch, operator):
    guarded = launch(PLAIN, ranks=1, flags=f"--rdzv-id {operator.job} --no-drills")
    guarded.said("up")
    words = ["drill", "kill", "--rank", 0, "--yes", "--force"]
    assert "--no-drills" in operator.refusal(*words, code=2)
    operator("stop")
    run = launch(PLAIN, ranks=1, flags=f"--rdzv-id {operator.job}")
    run.said("up")
    slow = ["drill", "slow", "--rank", 0, "--for", "200ms", "--yes", "--expect-steps-lost", 0]
    assert operator.json(*slow, code=1)["steps_lost"] is None
    assert operator.json(*words, "--expect-action", "stop")["actions"] == ["stop"]
    run.finish(1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("faults:\n  - fault: kil\n    rank: 1", "d.yaml:2: fault: unknown fault `kil`; did you"),
        ("faults:\n  - fault: kill", "d.yaml:2: a fault hits a `rank` or a `node`"),
        ("faults:\n  - {fault: kill, rank: 1, for: 5s}", "only freeze, slow and partition"),
        ("faults:\n  - {fault: kill, rank: 1, times: 1001}", "1000 faults at most"),
        ("faults: [{fault: kill, rank: 1}]\nexpect:\n  stall: 1s", "d.yaml:3: unknown key `stall`"),
        ("nnodes: 2", "d.yaml:1: unknown key `nnodes`"),
        ("\ufeffFaults:\r\n\r\n  - Fault: KILL\r\n    Rank: Random \r\n", "no job named"),
        ("faults:\n\t- fault: kill", "d.yaml:2: this line has a tab"),
    ],
)
def test_a_drills_file_is_read_as_people_save_it_or_refused(launch, operator, text, problem):
    (file := launch.folder / "d.yaml").write_bytes(text.encode())
    assert problem in operator("drill", file, code=None).stderr


@full
def test_every_example_passes_against_a_job_of_two_nodes(launch, operator, tmp_path_factory):
    flags = f"--rdzv-id {operator.job} --node-timeout 4s --straggler-window 4s"
    cluster = Cluster(launch, 2, flags).train("auto", work=0.01)
    store = cluster.command("store", "store", "--listen", cluster.endpoint)
    store.until(lambda: "listens" in store.stderr, "the store")
    with supervised(cluster, "ab", tmp_path_factory.mktemp("s")):
        operator.trains_with(2)
        flip, *drills = sorted(
            (EXAMPLES / "drills").glob("*.yaml"), key=lambda it: "flip" not in it.stem
        )
        assert "three equal replicas" in operator.refusal("drill", flip, "--yes", code=2)
        verdicts = {path.stem: operator.json("drill", path, "--yes") for path in drills}
        cluster.finish()
    told = {name: [entry["event"] for entry in it["timeline"]] for name, it in verdicts.items()}
    assert "node_leads" in told["partition"] and "node_rebooted" in told["reboot"]
    assert "node_lost" in told["agent-crash"] and "fault" not in told["slow"]
    assert told["random"].count("drill") == 3
