"""Kills at random instants under the adapters. REKNIT_ADAPTER_KILLS says how many."""

import os
import random
import time

import pytest

from campaigns import MAX_IN_A_ROW, SEED, is_whole, victims
from fitted import ENDLESS, GLOBAL, RANKS, Fitted, assert_survivors_went_on, fit
from harness import kill

pytestmark = [pytest.mark.full, pytest.mark.parametrize("framework", ["transformers", "lightning"])]
KILLS = int(os.environ.get("REKNIT_ADAPTER_KILLS", 6))


def campaign(launch, framework, action, **settings):
    rng, settings = random.Random(SEED), {"arguments": ENDLESS[framework], **settings}
    run, killed = fit(launch, framework, action, **settings), set()
    run.until(lambda: (run.folder / "logged").exists() and run.events("forecast"), "a step")
    while len(killed) < KILLS:
        for _ in range(min(rng.randint(1, MAX_IN_A_ROW - 2), KILLS - len(killed))):
            time.sleep(rng.random() * rng.choice([0.003, 0.1, 0.5, 1.0]))
            pid = rng.choice(run.until(lambda: victims(run.events(), killed), "a victim"))
            killed.add(pid)
            kill(pid)
        run.until(lambda: is_whole(run, len(killed), RANKS), "the job to be whole again")
    (run.folder / "stop").touch()
    assert_survivors_went_on(run.finish(), KILLS)
    fitted = Fitted(run)
    reference = fit(launch, framework, stop_at=len(fitted.samples), **settings)
    return fitted, Fitted(reference.finish())


def test_campaign_of_repairs_keeps_every_bit_and_every_metric(launch, framework):
    fitted, reference = campaign(launch, framework, "repair", dropout=0.2)
    fitted.assert_equals(reference)


@pytest.mark.soak
def test_campaign_under_auto_counts_each_sample_once(launch, framework):
    fitted, reference = campaign(launch, framework, "auto")
    fitted.assert_close_to(reference, GLOBAL[framework])


@pytest.mark.soak
def test_a_joiner_fits_in_with_workers_that_have_undone_no_round(launch, framework, operator):
    def steps_logged():
        return len((run.folder / "logged").read_text().split())

    settings = {"arguments": ENDLESS[framework]}
    run = fit(launch, framework, flags=f"--rdzv-id {operator.job}", **settings)
    run.until(lambda: (run.folder / "logged").exists() and run.events("forecast"), "a step")
    operator("scale", RANKS - 1)
    operator("scale", RANKS)
    at_entry = steps_logged()
    run.until(lambda: steps_logged() > at_entry + 6, "an evaluation and a checkpoint")
    (run.folder / "stop").touch()
    assert not run.finish().events("fault")
    whole = fit(launch, framework, stop_at=len(Fitted(run).samples), **settings).finish()
    Fitted(run).assert_close_to(Fitted(whole), GLOBAL[framework])
