"""Runs scripts/unreplicated.py, and judges what its workers leave."""

import json
import os
from pathlib import Path

import torch

from harness import DEVICE, SCRIPTS, read_lines

RANKS = {"single": 1, "tp": 2, "fsdp": 3, "zero": 2, "powersgd": 2, "declared": 2}


def program(kind, **settings):
    return [SCRIPTS / "unreplicated.py", json.dumps({"kind": kind, "device": DEVICE, **settings})]


def train(launch, kind, flags="", ranks=None, options=None, **settings):
    flags = f"--snapshot-every 1 {flags} {'--mesh tp=2' if kind == 'tp' else ''}"
    return launch(
        *program(kind, **settings), ranks=ranks or RANKS[kind], flags=flags, **options or {}
    )


def states(run):
    found = [torch.load(path) for path in sorted(run.folder.glob("result-*.pt"))]
    assert found and all(state["moments"] for state in found)
    return found


def assert_same(run, other):
    torch.testing.assert_close(states(run), states(other), rtol=0, atol=0)


def commits(run):
    lines = (line for path in run.folder.glob("diary-*.jsonl") for line in read_lines(path))
    return [line for line in lines if line["committed"]]


def steps_of(run):
    """How many it has trained, once it has ended."""
    return states(run)[0]["numbers"][-1]


def joiners(run):
    return sum(event["joiner"] for event in run.events("worker_started"))


def slots(run):
    """The memory that the runner keeps, as files."""
    files = Path(f"/proc/{run.event('started')['pid']}/fd").iterdir()
    return [it for it in files if it.exists() and "reknit-snapshot" in os.readlink(it)]


def bytes_in(run):
    return sum(it.stat().st_blocks * 512 for it in slots(run))
