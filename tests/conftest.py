import fcntl
import gc
import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import REKNIT, Launcher
from operating import Operator


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests' modules import PyTorch, half of whose time would go to the collector."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def launch(tmp_path, request):
    launcher = Launcher(tmp_path, cold=bool(request.node.get_closest_marker("cold")))
    yield launcher
    launcher.close()


@pytest.fixture
def operator():
    return Operator()


@pytest.fixture
def agent(launch, tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "agent.sock"
    config = launch.script(
        f"socket: {socket}\nmax_restarts: 1\nevents: events.jsonl\n", "agent.yaml"
    )

    def start():
        run = launch.command(REKNIT, "agent", "--config", config)
        run.until(lambda: "listens at" in run.stderr, "the agent's start")
        return run

    start.flag, start.config = f"--agent {socket}", config
    return start


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives the folder of a job that only the first process to ask for that key runs."""
    launcher, shared = Launcher(tmp_path_factory.mktemp("once")), tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared

    def result(key, run):
        name = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        with open(shared / name, "a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            note.seek(0)
            if not (folder := note.read()):
                note.write(folder := str(run(launcher).folder))
        return SimpleNamespace(folder=Path(folder))

    yield result
    launcher.close()


@pytest.fixture(scope="session")
def fault_free(once):
    """The result of the test trainer without faults."""
    from training import Trained, train  # pytest's first process has no need of PyTorch.

    return lambda **settings: Trained(
        once(settings, lambda launch: train(launch, "stop", **settings).finish())
    )
