"""What a kill costs a fine-tune under an adapter, and under torchrun with its own resume."""

from __future__ import annotations

import argparse
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from pathlib import Path

from figures import Figures
from jobs import BIN, HERE, REKNIT, Commit, firsts, running, wait_for

RANKS, SAVED_AT, KILLED_AT = 2, 2, 27
# The steps at full size after a recovery that still count towards its cost.
SETTLING = 3
LAUNCHERS = {
    "torchrun": [str(BIN / "torchrun"), "--standalone", "--max-restarts=1"],
    "auto": [*REKNIT, "--adapter=auto"],
    "repair": [*REKNIT, "--adapter=auto", "--on-failure=repair"],
}


def trial(framework: str, launcher: str, rng: random.Random) -> dict[str, float]:
    script = [str(HERE / "tuned.py"), framework, str(SAVED_AT)]
    command = [*LAUNCHERS[launcher], f"--nproc-per-node={RANKS}", *script]
    with tempfile.TemporaryDirectory() as folder, running(command, folder):
        before = wait_for(folder, lambda commits: any(it.step == KILLED_AT for it in commits))
        calm = firsts(before)[SAVED_AT + 3 :]
        step = statistics.median(b.time - a.time for a, b in itertools.pairwise(calm))
        pids = sorted({it.pid for it in before})
        lines = Path(folder, f"cpu-{pids[0]}").read_text().splitlines()[SAVED_AT + 3 :]
        first, *_, last = ([float(word) for word in line.split()] for line in lines)
        time.sleep(rng.random() * step)
        os.kill(rng.choice(pids), signal.SIGKILL)

        def settled(commits: list[Commit]) -> Commit | None:
            new = {it.step for it in commits if it.pid not in pids and it.step > KILLED_AT}
            last = sorted(new)[SETTLING - 1 : SETTLING]
            return next((it for it in firsts(commits) if [it.step] == last), None)

        end = settled(wait_for(folder, lambda commits: settled(commits) is not None))
        assert end
    outside = last[2] - first[2]
    return {
        "a kill (s)": end.time - calm[-1].time - (end.step - calm[-1].step) * step,
        "a step (s)": step,
        "CPU time outside PyTorch (ms)": 1000 * outside / (last[0] - first[0]),
        "of the step's (%)": 100 * outside / (last[1] - first[1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3, metavar="1..9")
    args, figures, rng = parser.parse_args(), Figures(), random.Random(0)
    frameworks = ("transformers", "lightning")
    for _, framework, launcher in itertools.product(range(args.rounds), frameworks, LAUNCHERS):
        figures.note(framework, launcher, trial(framework, launcher, rng))
    print(figures.markdown())
    for framework, action in itertools.product(frameworks, ("auto", "repair")):
        theirs, ours = (figures.median(framework, it, "a kill (s)") for it in ("torchrun", action))
        print(
            f"{framework}: a kill costs torchrun {theirs / ours:.1f} times what it costs {action}"
        )


if __name__ == "__main__":
    main()
