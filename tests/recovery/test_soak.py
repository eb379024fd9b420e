"""Three nodes train under a random mix of every drill, with faults that overlap recoveries.

REKNIT_SOAK_FAULTS says how many, and REKNIT_SOAK_SEED which.
"""

import collections
import copy
import os
import random
from pathlib import Path

import pytest
import torch
import yaml

import judge
from cluster import Cluster
from harness import SCRIPTS
from supervisor import supervised

pytestmark = pytest.mark.full
FAULTS = int(os.environ.get("REKNIT_SOAK_FAULTS", 10))
SEED = int(os.environ.get("REKNIT_SOAK_SEED", 1))
WEIGHTS = {"kill": 50, "freeze": 18, "agent-crash": 12, "slow": 10, "partition": 9, "reboot": 1}
# Fewer than the faults in a row at which reknit takes a step or a seat to be hopeless.
MAX_IN_A_ROW = 8
# Memory is compared from here on, when caches have filled.
WARM_UP = 100
# The built-in rules would soon give up a node that fails so often.
POLICY = """
cool_down: 0
rules:
  - {cause: needs_reboot, action: reboot}
  - {cause: [frozen, unresponsive], action: repair}
"""


def kinds(rng):
    """Each of them early on, so that a short run has all."""
    drawn = rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=FAULTS)
    return [*rng.sample(list(WEIGHTS), len(WEIGHTS)), *drawn][:FAULTS]


def episode(kinds, rng):
    """One node is spared, to keep a copy of the state. Seat 0 and its agent never die."""
    spared, faults, at = rng.choice("aaabc"), [], 0
    for kind in kinds:
        can_be_hit = "abc" if kind in ("slow", "partition") else "bc"
        target = {"node": rng.choice(can_be_hit.replace(spared, ""))}
        if spared == "a" and kind in ("kill", "freeze", "slow") and rng.random() < 0.8:
            target = {"rank": rng.randint(1, 3)}
        lasts = {"for": f"{rng.randint(200, 4000)}ms"}
        lasts = lasts if kind in ("freeze", "slow", "partition") else {}
        faults.append({"fault": kind, "at": f"{at}ms", **target, **lasts})
        at += int(rng.random() * rng.choice([10, 100, 500, 2000]))
    return {"faults": faults, "expect": {"steps_lost": 0, "final_size": 6}}


def held(pid):
    """Bytes, open files and threads."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return [pages * 4096, *(len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("fd", "task"))]


def assert_level(samples):
    """Compares the least of the first and of the last tenth: an epoch's buffers come and go."""
    tenth = max(len(samples) // 10, 1)
    for name in samples[0]:
        least = [
            list(map(min, zip(*(sample[name] for sample in samples[at:][:tenth]), strict=True)))
            for at in [*range(0, len(samples) - tenth, tenth), -tenth]
        ]
        early, late = least[0], least[-1]
        print(f"{name}: bytes, files and threads in each tenth: {least}")
        assert late[0] - early[0] < 4 << 20 and late[1] <= early[1] + 8 and late[2] <= early[2] + 4


def test_no_guarantee_breaks_under_a_mix_of_every_drill(launch, operator, tmp_path_factory):
    rng, policy = random.Random(SEED), launch.script(POLICY, "policy.yaml")
    cluster = Cluster(launch, 3, f"--rdzv-id {operator.job} --node-timeout 2s", seats=2)
    cluster.program = [SCRIPTS / "soaked.py"]
    store = cluster.command("store", "store", "--listen", cluster.endpoint)
    store.until(lambda: "listens" in store.stderr, "the store")
    left, samples = kinds(rng), []
    with supervised(cluster, "abc", tmp_path_factory.mktemp("s"), "--config", policy) as agents:
        operator.trains_with(6)
        operator("checkpoint")  # A worker's first one loads code, whenever it comes.
        lasting = {
            "store": store.process.pid,
            "agent": agents["a"].process.pid,
            "runner": cluster["a"].event("started")["pid"],
            "worker": cluster["a"].pid(0),
        }
        while left:
            count = rng.randint(MAX_IN_A_ROW // 2, MAX_IN_A_ROW)
            file = launch.script(yaml.safe_dump(episode(left[:count], rng)), f"{len(left)}.yaml")
            print(operator("drill", file, "--yes").stdout, flush=True)
            del left[:count]
            if FAULTS - len(left) >= WARM_UP:
                samples.append({name: held(pid) for name, pid in lasting.items()})
        operator("stop")
        for run in cluster.nodes.values():
            run.finish(75)
    assert not [pid for run in cluster.all_runs for pid in run.processes()]
    # On a busy machine, the judge's tiny steps would mostly wait for their other threads.
    torch.set_num_threads(1)
    records = judge.read(cluster.folder)
    saved = int(max((cluster.folder / "saved").glob("step-*")).name.removeprefix("step-"))
    actions = collections.Counter(event["action"] for event in cluster["a"].events("decision"))
    print(
        f"{FAULTS} faults, {judge.judge(records, saved)} steps, {len(records)} workers; {actions}"
    )
    assert not {"restart", "stop"} & set(actions)
    if samples[1:]:
        assert_level(samples)
    assert_the_judge_sees_tampering(records, saved, f"record-{lasting['worker']}")


def assert_the_judge_sees_tampering(records, saved, founder):
    # It begins with a try and a commit for each step.
    changes = {
        "one history": lambda lines: lines[2].update(rank=1),
        "one step redone at most": lambda lines: lines[4].update(step=0),
        "same samples": lambda lines: lines[2]["share"].pop(),
        "equal on all survivors": lambda lines: lines[3].update(digest="0"),
        "same result": lambda lines: lines[3].update(probe=lines[3]["probe"] + 1e-8),
    }
    for guarantee, change in changes.items():
        change(lines := copy.deepcopy(records[founder]))
        with pytest.raises(judge.Broken, match=guarantee):
            judge.judge(records | {founder: lines}, saved)
    with pytest.raises(judge.Broken, match="nothing committed is lost"):
        judge.judge(records, saved - 1)
