"""A reknit.Job beside stock PyTorch under torchrun: steps on a GPU, peak memory, and a joiner."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BIN, WORKER = Path(sys.executable).parent, str(Path(__file__).with_name("layers.py"))
TORCHRUN = f"{BIN}/torchrun", "--standalone"
# Cold, so that its workers have touched as many of PyTorch's pages as torchrun's.
REKNIT = f"{BIN}/reknit", "run", "--no-warm-start"
WARM_UP, TRIALS = 10, 2


def tries(ranks: int, flags: tuple[str, ...], *args: str, is_stock: bool) -> list[dict[str, Any]]:
    launcher = TORCHRUN if is_stock else (*REKNIT, *flags)
    command = *launcher, f"--nproc-per-node={ranks}", WORKER, *args, *["--stock"] * is_stock
    # So that a tensor which is freed is given back at once.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]


def steps(device: str, width: int) -> None:
    print("| | a step (ms) | stock | ratio | peak (MB) | stock | ratio |\n|---|" + "--:|" * 6)
    layouts = {"DDP": (2, (), ()), "HSDP": (4, ("--mesh=dp_replicate=2,dp_shard=2",), ("--hsdp",))}
    for name, (ranks, flags, more) in layouts.items():
        args = "--model=dense", f"--device={device}", f"--width={width}", *more
        found: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for _, is_stock in itertools.product(range(TRIALS), found):
            lines = tries(ranks, flags, *args, is_stock=is_stock)
            step = (lines[-1]["at"] - lines[WARM_UP]["at"]) / (len(lines) - 1 - WARM_UP)
            found[is_stock].append((step * 1000, max(line["peak"] for line in lines) / 1e6))
        ours, theirs = ([min(it) for it in zip(*found[key], strict=True)] for key in found)
        cells = (f"{a:.1f} | {b:.1f} | {a / b:.3f}" for a, b in zip(ours, theirs, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def memory(device: str) -> None:
    args = "--model=wide", f"--device={device}", "--steps=7"
    stock = max(line["peak"] for line in tries(2, (), *args, is_stock=True))
    ours = tries(2, ("--on-failure=repair",), *args, "--kill-at=4", is_stock=False)
    print("| rank 0 | peak (MB) | ÷ plain DDP |\n|---|--:|--:|")
    for name, lines in {
        "plain DDP": [{"peak": stock}],
        "healthy": ours[:4],
        "redo": ours[4:],
    }.items():
        peak = max(line["peak"] for line in lines)
        print(f"| {name} | {peak / 1e6:,.0f} | {peak / stock:.3f} |", flush=True)


def joiner(device: str, width: int) -> None:
    args = "--model=compiled", f"--device={device}", f"--width={width}"
    flags = "--nproc-per-node=2", "--events=events.jsonl"
    env = os.environ | {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = *REKNIT, *flags, WORKER, *args, "--steps=1000000", "--kill-at=20"
        job = subprocess.Popen(command, cwd=folder, env=env, stdout=output)
        log = Path(folder, "events.jsonl")
        while job.poll() is None and not (log.exists() and '"grown"' in log.read_text()):
            time.sleep(0.5)
        time.sleep(2)
        Path(folder, "stop").touch()
        if job.wait():
            sys.exit("the job has failed")
        events = {it["event"]: it for it in map(json.loads, log.read_text().splitlines())}
        output.seek(0)
        lines = [json.loads(line) for line in output if line.startswith("{")]
    waits = [(later["at"] - earlier["at"]) * 1000 for earlier, later in itertools.pairwise(lines)]
    entry = max(at for at, line in enumerate(lines) if line["ranks"] == 1)
    phases = events["joined"]["phases_ms"]
    figures = {
        "The joiner's start, with its compilation": phases["start"],
        "The survivor's longest wait for a step, from the entry on": max(waits[entry:]),
        "The transfer": phases["transfer"],
        "A step": statistics.median(waits[entry:]),
    }
    print("| | ms |\n|---|--:|", *(f"| {it} | {ms:,.0f} |" for it, ms in figures.items()), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["steps", "memory", "joiner"])
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    width = 256 if given.device == "cpu" else 4096
    if "steps" in given.parts:
        steps(given.device, width)
    if "memory" in given.parts:
        memory(given.device)
    if "joiner" in given.parts:
        joiner(given.device, width)
