"""Measures real jobs of up to 32 nodes on loopback, and simulates larger ones from those."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from figures import Figures
from jobs import HERE, REKNIT, commits_in, events_in, free_port, running, until, wait_for
from nodes import family

TABLE, SIMULATED = "nodes on loopback", "simulated"
SIZES = [4, 16, 32]
CONNECTIONS, OF_A_VOTE = "connections", "a vote's message in both agents (µs)"
# By the names of the threads.
AT_THE_LEADER = {"agent": "a leader's message (µs)", "links": "on its link's thread (µs)"}
# In each step of voter.py, with its vote.
PASSES = 100
# A leader sends each node 8 beats in this time, and each is answered.
NODE_TIMEOUT, BEATS = 0.4, 8
SECONDS = 4
ESTABLISHED = "01"


@contextlib.contextmanager
def _job(nodes: int, words: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Gives its folder and each node's first process. The first node leads, and hosts the store."""
    flags = [*REKNIT, f"--nnodes={nodes}", f"--master-port={free_port()}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        first = [*flags, "--events=events.jsonl", *words]
        started = [stack.enter_context(running(first, folder))]
        until(folder, lambda: events_in(folder, "waiting"))
        for rank in range(1, nodes):
            started.append(
                stack.enter_context(running([*flags, f"--node-rank={rank}", *words], folder))
            )
        yield folder, [process.pid for process in started]
        # All at once, or each would drain by itself.
        for process in started:
            process.terminate()


def _connections(node: int) -> int:
    tables = (Path("/proc/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table)
    sockets = {f"socket:[{row[9]}]" for row in rows if row[3] == ESTABLISHED}
    files = {os.readlink(it) for pid in family(node) for it in Path(f"/proc/{pid}/fd").iterdir()}
    return len(sockets & files)


def _seconds(nodes: list[int], thread: str = "") -> float:
    """The processor time of those nodes' threads whose names begin so."""
    tasks = (
        it for node in nodes for pid in family(node) for it in Path(f"/proc/{pid}/task").iterdir()
    )
    named = (it for it in tasks if (it / "comm").read_text().startswith(thread))
    return sum(int((it / "schedstat").read_text().split()[0]) for it in named) / 1e9


def _votes(figures: Figures, size: int) -> None:
    with _job(size, ["--node-timeout=60s", str(HERE / "voter.py")]) as (folder, nodes):
        steps, before = len(wait_for(folder, lambda it: len(it) > 3)), _seconds(nodes)
        relayed = _seconds(nodes, "plane")
        time.sleep(SECONDS)
        spent, relayed = _seconds(nodes) - before, _seconds(nodes, "plane") - relayed
        messages = (len(commits_in(folder)) - steps) * PASSES * 2 * (size - 1)
        values = {
            CONNECTIONS: float(max(map(_connections, nodes[1:]))),
            OF_A_VOTE: relayed / messages * 1e6,
            "with the workers' spinning (µs)": spent / messages * 1e6,
        }
    figures.note(TABLE, str(size), values)


def _heartbeats(figures: Figures, size: int) -> None:
    words = [f"--node-timeout={NODE_TIMEOUT}", "--no-python", "sleep", "infinity"]
    with _job(size, words) as (folder, nodes):
        until(folder, lambda: events_in(folder, "worker_started"))
        before = {it: _seconds(nodes[:1], it) for it in AT_THE_LEADER}
        time.sleep(SECONDS)
        spent = {it: _seconds(nodes[:1], it) - before[it] for it in AT_THE_LEADER}
        if events_in(folder, "node_lost"):
            sys.exit("the machine is too busy to time heartbeats")
    messages = SECONDS / NODE_TIMEOUT * BEATS * 2 * (size - 1)
    figures.note(TABLE, str(size), {AT_THE_LEADER[it]: spent[it] / messages * 1e6 for it in spent})


def measure(figures: Figures, _rounds: int) -> None:
    for size in SIZES:
        _votes(figures, size)
        _heartbeats(figures, size)
    *leaders, agents = (
        figures.median(TABLE, str(SIZES[-1]), it) for it in (*AT_THE_LEADER.values(), OF_A_VOTE)
    )
    # A worker spins as it waits, so its own time says nothing of a message. Two workers read it and
    # write it once between them, as each of the two agents does.
    costs = *leaders, agents * 1.5
    run = ["cargo", "run", "--release", "--locked", "--quiet", "--package=reknit-sim"]
    for line in subprocess.check_output([*run, *map(str, costs)], cwd=HERE, text=True).splitlines():
        nodes, column, value = line.split("\t")
        figures.add(SIMULATED, nodes, column, float(value))
