"""Kills at random instants, where state has no replica. REKNIT_SNAPSHOT_KILLS says how many."""

import os
import random
import time

import pytest

from campaigns import MAX_IN_A_ROW, SEED
from harness import kill
from unreplicated import assert_same, bytes_in, commits, joiners, states, steps_of, train

KILLS = int(os.environ.get("REKNIT_SNAPSHOT_KILLS", 8))
# So wide that a copy takes a good part of a step.
SETTINGS = {"width": 20_000}


def is_whole(run, kills):
    kinds = [event["event"] for event in run.events() if event["event"] in ("fault", "recovered")]
    assert kinds.count("fault") <= kills, "a worker has failed by itself"
    return kinds.count("fault") == kills and kinds[-1] == "recovered"


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["fsdp", *(pytest.param(it, marks=pytest.mark.soak) for it in ("zero", "tp", "single"))]
)
def test_campaign_of_kills_changes_no_bit_and_takes_no_more_memory(launch, kind):
    rng, killed, sizes = random.Random(SEED), set(), []
    run = train(launch, kind, **SETTINGS)
    run.until(lambda: any(line["step"] > 5 for line in commits(run)), "snapshots with no gradients")

    def victims():
        return sorted({event["pid"] for event in run.events("worker_started")} - killed)

    while len(killed) < KILLS:
        for _ in range(min(rng.randint(1, MAX_IN_A_ROW - 2), KILLS - len(killed))):
            time.sleep(rng.random() * rng.choice([0.003, 0.1, 0.3, 0.6]))
            killed.add(pid := rng.choice(run.until(victims, "a victim")))
            kill(pid)
        run.until(lambda: is_whole(run, len(killed)), "the job to be whole again")
        sizes.append(bytes_in(run))
    (run.folder / "stop").touch()
    assert set(run.finish().actions()) == {"repair"} and joiners(run) == KILLS
    assert max(event["steps_redone"] for event in run.events("went_back")) <= 1
    assert 0 < sizes[-1] <= 1.01 * max(sizes[: len(sizes) // 2 + 1])
    own = sum(it.nbytes for s in states(run) for it in (*s["weights"], *s["moments"]))
    assert sizes[-1] < 2.15 * own
    assert_same(run, train(launch, kind, steps=steps_of(run), **SETTINGS).finish())
