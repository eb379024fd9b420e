"""Measures what two safe defaults cost: encryption between nodes, and being ready to save."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

from collectives import reknit_bench
from figures import Figures, size_name
from jobs import REKNIT, SUBJECT, free_port, new_steps, running, wait_for

ENCRYPTION, SAVING = "encryption, 2 nodes of 2 ranks (ms)", "a checkpoint_dir, 4 ranks (ms)"
WAYS = {"encrypted": "--encrypt-data", "plain": "--no-encrypt-data"}
SIZES = [8 << 10, 1 << 20, 64 << 20]
WARM_UP, STEADY = 20, 150


def _all_reduce(size: int, flag: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (hosts := Path(folder, "hosts")).write_text("127.0.0.1\n127.0.0.2\n")
        command = [*reknit_bench(size), flag, f"--file={hosts}", f"--port={free_port()}"]
        with running([*command, "--host-index=1"], folder):
            (row,) = json.loads(subprocess.check_output([*command, "--host-index=0"]))["results"]
    return float(row["time_us"] / 1000)


def _step(nodes: int, flags: list[str], arguments: list[str]) -> float:
    size = f"--nnodes={nodes} --master-port={free_port()} --nproc-per-node={4 // nodes}".split()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for node in range(nodes):
            command = [*REKNIT, *size, *flags, f"--node-rank={node}", SUBJECT, "job", *arguments]
            stack.enter_context(running(command, folder))
        times = new_steps(wait_for(folder, lambda it: len(new_steps(it)) > WARM_UP + STEADY))
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP) * 1000


def measure(figures: Figures, rounds: int) -> None:
    for size, _, (way, flag) in itertools.product(SIZES, range(rounds), WAYS.items()):
        figures.add(ENCRYPTION, f"all-reduce of {size_name(size)}", way, _all_reduce(size, flag))
    for _, (way, flag) in itertools.product(range(rounds), WAYS.items()):
        figures.note(ENCRYPTION, "a step of the small GPT", {way: _step(2, [flag], [])})
    for _, (way, words) in itertools.product(range(rounds), [("with", ["saves"]), ("without", [])]):
        figures.note(SAVING, "a step of the small GPT", {way: _step(1, [], words)})
