"""Kills at random instants. REKNIT_CAMPAIGN_KILLS says how many, REKNIT_CAMPAIGN_SEED which."""

import os
import random
import time
from collections import Counter
from pathlib import Path

import pytest

from campaigns import MAX_IN_A_ROW, SEED, is_whole, victims
from cluster import Cluster, power_off
from harness import PATIENT, kill
from training import Trained, train

pytestmark = pytest.mark.full
KILLS = int(os.environ.get("REKNIT_CAMPAIGN_KILLS", 40))


def campaign(run, kills, rng):
    run.until(lambda: any(path.stat().st_size for path in run.folder.glob("diary-*")), "a step")
    killed = set()
    while len(killed) < kills:
        for _ in range(min(rng.randint(1, MAX_IN_A_ROW), kills - len(killed))):
            # Most kills land within the recovery from the one before.
            time.sleep(rng.random() * rng.choice([0.003, 0.05, 0.3, 0.8]))
            pid = rng.choice(run.until(lambda: victims(run.events(), killed), "a victim"))
            killed.add(pid)
            kill(pid)
        run.until(lambda: is_whole(run, len(killed)), "the job to be whole again")
    runner = run.events("started")[0]["pid"]
    assert len(list(Path(f"/proc/{runner}/fd").iterdir())) < 64
    (run.folder / "stop").touch()
    trained = Trained(run.finish())
    trained.assert_survivors_went_on(kills)
    return trained


def test_repair_keeps_every_bit(launch, fault_free):
    run = train(launch, "repair", steps=None, rich=True, loaders=1)
    trained = campaign(run, KILLS // 2, random.Random(SEED))
    trained.assert_equals(fault_free(steps=trained.steps, rich=True))


@pytest.mark.simulated
def test_repair_keeps_every_bit_on_a_device_whose_communicators_fail_too(launch, fault_free):
    settings, rng = {"rich": True, "device": "sim"}, random.Random(SEED + 3)
    run, killed, errors = train(launch, "repair", steps=None, **settings), set(), 0

    def is_steady():
        events = [it["event"] for it in run.events()][::-1]
        deaths = [it for it in run.events("fault") if it["cause"] == "killed"]
        is_over = "recovered" in events and events.index("recovered") < events.index("fault")
        return is_over and len(deaths) == len(killed) and not list(run.folder.glob("sim-*"))

    run.until(lambda: any(path.stat().st_size for path in run.folder.glob("diary-*")), "a step")
    while len(killed) + errors < KILLS:
        before = len(run.events("fault"))
        for _ in range(min(rng.randint(1, MAX_IN_A_ROW), KILLS - len(killed) - errors)):
            time.sleep(rng.random() * rng.choice([0.003, 0.05, 0.3, 0.8]))
            if rng.random() < 0.5:
                killed.add(
                    pid := rng.choice(run.until(lambda: victims(run.events(), killed), "one"))
                )
                kill(pid)
            else:
                errors += 1
                (run.folder / f"sim-{rng.choice(['error', 'garbage'])}-{rng.randrange(4)}").touch()
        run.until(lambda: len(run.events("fault")) > before and is_steady(), "a step")  # noqa: B023
    (run.folder / "stop").touch()
    trained = Trained(run.finish())
    print(f"{len(killed)} kills and {errors} errors led to {Counter(run.actions())}")
    assert "redo" in run.actions() and not {"restart", "stop"} & set(run.actions())
    assert len(run.events("worker_started")) == 4 + len(killed) and trained.sizes() == [4]
    trained.assert_equals(fault_free(steps=trained.steps, **settings))


def test_auto_counts_every_shard_once(launch):
    trained = campaign(
        train(launch, "auto", steps=None), KILLS - KILLS // 2, random.Random(SEED + 1)
    )
    trained.assert_each_shard_counted_once()


@pytest.mark.soak
def test_repair_keeps_every_bit_across_nodes(launch, tmp_path_factory):
    """Workers and agents die, the leader's too. Node a's workers are spared, to keep a copy."""
    job = Cluster(launch, 3, "--rdzv-conf is_host=0 --cool-down 0", seats=2)
    job.train("repair", pause=0).command("store", "store", "--listen", job.endpoint)
    sockets, rng = tmp_path_factory.mktemp("s"), random.Random(SEED + 2)
    agents = {name: job.start_apart(name, sockets / name) for name in "bc"}
    job.event("waiting")
    job.start("a")
    for _ in range(KILLS // 6):
        job.trains_with(6)
        for _ in range(3):
            time.sleep(rng.random() * rng.choice([0.003, 0.05, 0.3]))
            seat = rng.randrange(2, 6)
            name = "abc"[seat // 2]
            if rng.random() < 0.5:
                kill(
                    [e for e in job[name].events("worker_started") if e["seat"] == seat][-1]["pid"]
                )
            else:
                power_off(agents[name])
                agents[name] = job.start_apart(name, sockets / name)
    job.trains_with(6)
    assert len(list(Path(f"/proc/{job['a'].event('started')['pid']}/fd").iterdir())) < 64
    trained = job.finish()
    assert trained.sizes() == [6] and len(job["a"].events("worker_started")) == 2
    fault_free = Cluster(launch, 3, seats=2).train("stop", steps=trained.steps, pause=0)
    trained.assert_equals(fault_free.start_in_order("abc").finish(stop=False))


@pytest.mark.soak
def test_memory_and_open_files_stay_level_over_500_recoveries(launch):
    run = launch(PATIENT, "probe", 0, ranks=3)
    watched = [run.event("started")["pid"], run.pid(0)]

    def held(pid):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return [pages * 4096, *(len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("fd", "task"))]

    samples = []
    run.until((run.folder / "ill").exists, "some steps")
    for recovery in range(1, 501):
        kill(run.pid(1 + recovery % 2))
        run.until(lambda: len(run.events("decision")) >= recovery, "a decision")  # noqa: B023
        run.until(lambda: run.events()[-1]["event"] == "joined", "the job's full size")
        samples.append([held(pid) for pid in watched])
    for early, late in zip(samples[99], samples[-1], strict=True):
        print(f"bytes, files and threads after 100 recoveries: {early}; after 500: {late}")
        assert late[0] - early[0] < 4 << 20 and late[1] <= early[1] + 8 and late[2] <= early[2] + 4
