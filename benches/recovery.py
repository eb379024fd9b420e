"""Measures the stall after a kill, beside torchrun, ft_launcher and torchft.

Every trial is a job of its own with 4 ranks, and the kinds of trial take turns.
"""

from __future__ import annotations

import itertools
import os
import random
import signal
import sys
import tempfile
import time
from typing import NamedTuple

import peers
from figures import Figures
from jobs import BIN, HERE, REKNIT, SUBJECT, Commit, firsts, running, wait_for

TABLE = "recovery (ms)"
RANKS = 4
WARM_UP, STEADY, AFTER_KILL = 20, 40, 40
FLAGS = [f"--nproc-per-node={RANKS}", "--max-restarts=1"]
QUICK = ["--standalone", "--local-addr=127.0.0.1", "--monitor-interval=0.05"]
FT_LAUNCHER = [
    *(sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher", *QUICK),
    *("--ft-restart-check-interval=0.05", "--ft-workload-check-interval=0.05"),
    *("--ft-enable-nic-monitor=false", "--ignore-missing-fault-tol-cfg"),
]


class Kind(NamedTuple):
    command: list[str]
    # Once it has recovered.
    ranks: int = RANKS
    needs_peers: bool = False
    least_trials: int = 1


def _reknit(action: str, script: str = "job") -> list[str]:
    return [*REKNIT, *FLAGS, f"--on-failure={action}", SUBJECT, script]


KINDS = {
    "torchrun": Kind([str(BIN / "torchrun"), *QUICK, *FLAGS, SUBJECT, "checkpoints"]),
    "ft_launcher": Kind([*FT_LAUNCHER, *FLAGS, SUBJECT, "checkpoints"], needs_peers=True),
    # Its stall falls on one of two values, by which of its time-outs ends it.
    "torchft": Kind([sys.executable, str(HERE / "with_torchft.py")], RANKS - 1, True, 15),
    "`restart`": Kind(_reknit("restart", "checkpoints")),
    "`repair`": Kind(_reknit("repair")),
    "`auto`": Kind(_reknit("auto"), least_trials=15),
    "`scale-in`": Kind(_reknit("scale-in"), RANKS - 1),
}


def _at_size(commits: list[Commit], ranks: int, since: float = 0) -> list[Commit]:
    return firsts([commit for commit in commits if commit.ranks == ranks and commit.time > since])


def trial(kind: Kind, rng: random.Random) -> dict[str, float]:
    env = peers.ENVIRONMENT if kind.needs_peers else None
    with tempfile.TemporaryDirectory() as folder, running(kind.command, folder, env):
        before = wait_for(folder, lambda it: len(_at_size(it, RANKS)) > WARM_UP + STEADY)
        steady = _at_size(before, RANKS)[WARM_UP:]
        step = (steady[-1].time - steady[0].time) / (len(steady) - 1)
        time.sleep(rng.random() * step)
        killed = time.monotonic()
        os.kill(rng.choice(sorted({commit.pid for commit in before})), signal.SIGKILL)
        after = wait_for(folder, lambda it: len(_at_size(it, kind.ranks, killed)) > AFTER_KILL)
    stalls: list[float] = []
    pauses: list[float] = []
    for earlier, later in itertools.pairwise(firsts(after)):
        if later.time > killed:
            lost = later.time - earlier.time - step
            (pauses if later.ranks > earlier.ranks else stalls).append(lost)
    seconds = {"stall": max(stalls), "step": step} | (
        {"pause to grow": sum(pauses)} if pauses else {}
    )
    in_ms = {name: value * 1000 for name, value in seconds.items()}
    return in_ms | {"stall ÷ step": seconds["stall"] / step}


def measure(figures: Figures, rounds: int) -> None:
    rng = random.Random(0)
    trials = {name: max(rounds, kind.least_trials) for name, kind in KINDS.items()}
    # Each kind's are spread evenly over the run.
    turns = [((at + 0.5) / count, name) for name, count in trials.items() for at in range(count)]
    for _, name in sorted(turns):
        figures.note(TABLE, name, trial(KINDS[name], rng))
