"""Starts the benchmarks' jobs, and reads what their workers write down."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

BIN, HERE = Path(sys.executable).parent, Path(__file__).resolve().parent
SUBJECT = str(HERE / "subject.py")
REKNIT = [str(BIN / "reknit"), "run", "--state-dir=state"]
PATIENCE = 300
ENVIRONMENT = {
    # With its store shared between attempts, torchrun does not recover from a kill.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    # Launchers set this only where a node has several workers.
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

_processes: list[subprocess.Popen[bytes]] = []


class Commit(NamedTuple):
    time: float
    step: int
    pid: int
    ranks: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(
    command: list[str], folder: str, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    env = {**os.environ, **ENVIRONMENT, "TMPDIR": folder, **(env or {})}
    with open(Path(folder, "output"), "ab") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    _processes.append(process)
    try:
        yield process
    finally:
        _processes.remove(process)
        process.terminate()
        process.wait()


def until(folder: str, look: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        if found := look():
            return found
        if all(process.poll() for process in _processes):
            break
        time.sleep(0.25)
    sys.exit(f"a job made no progress:\n{Path(folder, 'output').read_text()[-3000:]}")


def lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1] if path.exists() else []


def commits_in(folder: str) -> list[Commit]:
    rows = map(str.split, lines(Path(folder, "steps.log")))
    return [Commit(float(row[0]), *map(int, row[1:])) for row in rows]


def events_in(folder: str, kind: str) -> list[dict[str, Any]]:
    events = map(json.loads, lines(Path(folder, "events.jsonl")))
    return [event for event in events if event["event"] == kind]


def wait_for(folder: str, enough: Callable[[list[Commit]], bool]) -> list[Commit]:
    until(folder, lambda: enough(commits_in(folder)))
    return commits_in(folder)


def firsts(commits: list[Commit]) -> list[Commit]:
    """The first commit of each step. A step that is done again is not a new one."""
    first: dict[int, Commit] = {}
    for commit in sorted(commits):
        first.setdefault(commit.step, commit)
    return [first[step] for step in sorted(first)]


def new_steps(commits: list[Commit]) -> list[float]:
    return [commit.time for commit in firsts(commits)]
