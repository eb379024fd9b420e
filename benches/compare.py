"""Installs reknit's peers, runs them and reknit in turns, and gives medians, ranges and plots."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import checks
import collectives
import goodput
import many_nodes
import overhead
import peers
import recovery
import safety
import steps
import targets
import tenfold
import transfer
from figures import Figures
from jobs import HERE

PARTS = {
    "collectives": collectives.measure,
    "steps": steps.measure,
    "overhead": overhead.measure,
    "checks": checks.measure,
    "safety": safety.measure,
    "recovery": recovery.measure,
    "goodput": goodput.measure,
    "transfer": transfer.measure,
    "tenfold": tenfold.measure,
    "many_nodes": many_nodes.measure,
}
# The parts that end within 15 minutes, with their rounds.
QUICK = {"collectives": 3, "recovery": 3, "transfer": 5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=5, metavar="1..9")
    parser.add_argument("--quick", action="store_true", help="only what ends within 15 minutes")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build" / "bench")
    args, figures = parser.parse_args(), Figures()
    args.out.mkdir(parents=True, exist_ok=True)
    peers.install()
    for part, rounds in (QUICK if args.quick else dict.fromkeys(args.only, args.rounds)).items():
        print(f"{time.strftime('%X')} Measuring {part}.", file=sys.stderr)
        PARTS[part](figures, rounds)
        figures.save(args.out / "figures.json")
    report = f"{figures.markdown()}\n{targets.markdown(figures)}\n"
    (args.out / "figures.md").write_text(report, encoding="utf-8")
    print(report)
    command = [sys.executable, str(HERE / "plots.py"), str(args.out)]
    subprocess.run(command, env=os.environ | peers.ENVIRONMENT, check=True)
    print(f"The samples and the plots are in {args.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
