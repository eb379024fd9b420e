"""What snapshots in memory cost a sharded fine-tune, and what a kill costs it beside torchrun."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figures
from jobs import (
    BIN,
    HERE,
    REKNIT,
    Commit,
    commits_in,
    events_in,
    firsts,
    free_port,
    running,
    wait_for,
)

RANKS, SAVED_AT, KILLED_AT = 4, 2, 27
# The steps after a recovery that still count towards its cost.
SETTLING = 3
TORCHRUN = [str(BIN / "torchrun"), "--standalone", "--max-restarts=1", f"--nproc-per-node={RANKS}"]


def script(mode: str) -> list[str]:
    return [str(HERE / "sharded.py"), mode, str(SAVED_AT)]


def calm_step(folder: str) -> float:
    before = wait_for(folder, lambda commits: sum(it.step == KILLED_AT for it in commits) == RANKS)
    calm = firsts(before)[SAVED_AT + 3 :]
    return statistics.median(b.time - a.time for a, b in itertools.pairwise(calm))


def cost_of_a_kill(folder: str, step: float, rng: random.Random) -> float:
    """Just after a commit, it waits for a part of a step, and kills a random rank."""
    before = commits_in(folder)
    last, pids = firsts(before)[-1], {it.pid for it in before}
    time.sleep(rng.random() * step)
    os.kill(
        rng.choice([it.pid for it in before if it.step == last.step - 1][-RANKS:]), signal.SIGKILL
    )

    def settled(commits: list[Commit]) -> Commit | None:
        new = sorted({it.step for it in commits if it.pid not in pids and it.step > last.step})
        return next(
            (it for it in firsts(commits) if [it.step] == new[SETTLING - 1 : SETTLING]), None
        )

    end = settled(wait_for(folder, lambda commits: settled(commits) is not None))
    assert end
    return end.time - last.time - (end.step - last.step) * step


def memory(folder: str) -> int:
    """Of the slots that the runners keep. It counts the pages that were ever written."""
    files = (
        it for e in events_in(folder, "started") for it in Path(f"/proc/{e['pid']}/fd").iterdir()
    )
    slots = (it for it in files if it.exists() and "reknit-snapshot" in os.readlink(it))
    return sum(it.stat().st_blocks * 512 for it in slots)


def costs(folder: str) -> tuple[dict[str, float], float]:
    """Without a fault, over all ranks; and the bytes of the state."""
    totals, state = [0.0] * 4, 0.0
    for path in Path(folder).glob("costs-*"):
        lines = path.read_text().splitlines()[SAVED_AT + 3 : KILLED_AT]
        first, *_, last = ([float(word) for word in line.split()] for line in lines)
        totals = [total + b - a for total, a, b in zip(totals, first[1:], last[1:], strict=False)]
        state += last[-1]
    wall, wait, cpu, copying = totals
    found = {
        "waiting (%)": 100 * wait / wall,
        "CPU time of copying (%)": 100 * copying / (cpu - copying),
    }
    return found | {"memory / state": memory(folder) / state}, state


def under_reknit(figures: Figures, nodes: int, kills: int, rng: random.Random) -> None:
    command = [*REKNIT, f"--nproc-per-node={RANKS // nodes}", "--events=events.jsonl"]
    meeting = [
        f"--nnodes={nodes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
    ]
    row = "reknit, one node" if nodes == 1 else "reknit, two nodes"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as jobs:
        for node in range(nodes):
            own = [*meeting, f"--node-name={node}", "--node-timeout=30s"] if nodes > 1 else []
            jobs.enter_context(running([*command, *own, *script("job")], folder))
        step = calm_step(folder)
        found, state = costs(folder)
        figures.note("FSDP2", row, {"a step (s)": step, **found})
        for _ in range(kills):
            cost = cost_of_a_kill(folder, step, rng)
            redone = events_in(folder, "went_back")[-1]["steps_redone"]
            figures.note("FSDP2", row, {"a kill (s)": cost, "steps redone": redone})
        figures.note("FSDP2", row, {"memory / state": memory(folder) / state})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=1, metavar="1..9")
    parser.add_argument("--kills", type=int, choices=range(1, 101), default=5, metavar="1..100")
    args, figures, rng = parser.parse_args(), Figures(), random.Random(0)
    for _ in range(args.rounds):
        under_reknit(figures, 1, args.kills, rng)
        under_reknit(figures, 2, 1, rng)
        with (
            tempfile.TemporaryDirectory() as folder,
            running([*TORCHRUN, *script("plain")], folder),
        ):
            step = calm_step(folder)
            found = {"a step (s)": step, "a kill (s)": cost_of_a_kill(folder, step, rng)}
            figures.note("FSDP2", "torchrun", found)
    print(figures.markdown())
    theirs, ours = (
        figures.median("FSDP2", it, "a kill (s)") for it in ("torchrun", "reknit, one node")
    )
    print(f"a kill costs torchrun {theirs / ours:.1f} times what it costs reknit")


if __name__ == "__main__":
    main()
