"""Measures reknit beside torchrun: the step, the start, the stall after a kill, the idle agent.

Every trial is a job of its own with 4 ranks, and the kinds of trial take turns.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

BIN = Path(sys.executable).parent
SUBJECT = str(Path(__file__).with_name("subject.py"))
RANKS = 4
WARM_UP, STEADY, AFTER_KILL = 20, 80, 40
IDLE_SECONDS = 10
PATIENCE = 180

TORCHRUN = [str(BIN / "torchrun"), "--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1"]
REKNIT = [str(BIN / "reknit"), "run", f"--nproc-per-node={RANKS}", "--max-restarts=1"]
# For each kind of trial: its command, and the ranks it has once it has recovered (0: no kill).
TRIALS = {
    "torchrun, Gloo, no checkpoints": ([*TORCHRUN, SUBJECT, "plain"], 0),
    "torchrun, Gloo, checkpoints": ([*TORCHRUN, SUBJECT, "checkpoints"], RANKS),
    "reknit restart, Gloo, checkpoints": ([*REKNIT, SUBJECT, "checkpoints"], RANKS),
    "reknit repair": ([*REKNIT, "--on-failure=repair", SUBJECT, "job"], RANKS),
    "reknit auto": ([*REKNIT, "--on-failure=auto", SUBJECT, "job"], RANKS),
    "reknit scale-in": ([*REKNIT, "--on-failure=scale-in", SUBJECT, "job"], RANKS - 1),
}


class Commit(NamedTuple):
    time: float
    step: int
    pid: int
    ranks: int


@contextlib.contextmanager
def running(command: list[str], folder: str) -> Iterator[subprocess.Popen[bytes]]:
    # With its store shared between attempts, torchrun does not recover from a kill.
    env = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": folder}
    with open(Path(folder, "output"), "ab") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def wait_for(folder: str, enough: Callable[[list[Commit]], bool]) -> list[Commit]:
    log, deadline = Path(folder, "steps.log"), time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        rows = map(str.split, log.read_text().split("\n")[:-1] if log.exists() else [])
        commits = [Commit(float(row[0]), *map(int, row[1:])) for row in rows]
        if enough(commits):
            return commits
        time.sleep(0.2)
    sys.exit(f"a job made no progress:\n{Path(folder, 'output').read_text()[-3000:]}")


def new_steps(commits: list[Commit]) -> list[float]:
    """When each step was first committed. A step that is done again is not a new one."""
    first: dict[int, float] = {}
    for commit in sorted(commits):
        first.setdefault(commit.step, commit.time)
    return [first[step] for step in sorted(first)]


def trial(command: list[str], ranks_after: int, rng: random.Random) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with running(command, folder):
            before = wait_for(folder, lambda commits: len(new_steps(commits)) > WARM_UP + STEADY)
            times = new_steps(before)
            step = (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)
            result = {"first step": times[0] - began, "step": step}
            if not ranks_after:
                return result
            time.sleep(rng.random() * step)
            killed = time.monotonic()
            os.kill(rng.choice(sorted({commit.pid for commit in before})), signal.SIGKILL)

            def recovered(commits: list[Commit]) -> bool:
                later = [c for c in commits if c.time > killed and c.ranks == ranks_after]
                return len(new_steps(later)) > AFTER_KILL

            times = new_steps(wait_for(folder, recovered))
    longest = max(later - earlier for earlier, later in itertools.pairwise(times) if later > killed)
    return result | {"stall": longest - step}


def idle_cost() -> dict[str, tuple[float, float]]:
    """Megabytes and percent of a core, for each of reknit's own processes, while a job trains."""

    def used(pid: int) -> float:
        stats = (task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(stat.split()[0]) for stat in stats) / 1e9

    def ticks(pid: int) -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
        return max(used(pid), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"))

    def megabytes(pid: int) -> float:
        return (
            int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            * os.sysconf("SC_PAGE_SIZE")
            / 1e6
        )

    with (
        tempfile.TemporaryDirectory() as folder,
        running([str(BIN / "reknit"), "agent", "--socket=agent.sock"], folder) as agent,
        running([*REKNIT, "--agent=agent.sock", SUBJECT, "job"], folder) as keeper,
    ):
        worker = wait_for(folder, lambda commits: len(new_steps(commits)) > WARM_UP)[0].pid
        runner = int(Path(f"/proc/{worker}/stat").read_text().rsplit(")", 1)[1].split()[1])
        pids = {"agent": agent.pid, "runner": runner, "keeper": keeper.pid}
        before = {name: ticks(pid) for name, pid in pids.items()}
        time.sleep(IDLE_SECONDS)
        return {
            name: (megabytes(pid), (ticks(pid) - before[name]) / IDLE_SECONDS * 100)
            for name, pid in pids.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures reknit beside torchrun.")
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rng = parser.parse_args().rounds, random.Random(0)
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        for name, (command, ranks_after) in TRIALS.items():
            result = trial(command, ranks_after, rng)
            shown = ", ".join(
                f"{measure} {value * 1000:.1f} ms" for measure, value in result.items()
            )
            print(f"round {number + 1}, {name}: {shown}", file=sys.stderr)
            for measure, value in result.items():
                samples[measure][name].append(value * 1000)

    plain, checkpointed = list(TRIALS)[:2]
    for measure, peer in (("stall", checkpointed), ("step", plain), ("first step", plain)):
        print(f"\n| {measure} | median (ms) | range (ms) | torchrun's ÷ this |\n|---|--:|--:|--:|")
        for name, values in samples[measure].items():
            median = statistics.median(values)
            ratio = statistics.median(samples[measure][peer]) / median
            print(
                f"| {name} | {median:.1f} | {min(values):.1f} to {max(values):.1f} | {ratio:.2f} |"
            )
    print("\n| idle process | resident (MB) | % of a core |\n|---|--:|--:|")
    for name, (memory, load) in idle_cost().items():
        print(f"| {name} | {memory:.1f} | {load:.2f} |")


if __name__ == "__main__":
    main()
