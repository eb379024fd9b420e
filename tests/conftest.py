import json

import pytest

from harness import REKNIT, Launcher
from operating import Operator
from training import Trained, train


@pytest.fixture
def launch(tmp_path, request, monkeypatch):
    if request.node.get_closest_marker("full"):
        monkeypatch.setenv("TEST_HASTY", "1")
    launcher = Launcher(tmp_path)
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
def fault_free(tmp_path_factory):
    """The result of the test trainer without faults, run once for each setting."""
    launcher, results = Launcher(tmp_path_factory.mktemp("fault_free")), {}

    def result(**settings):
        key = json.dumps(settings, sort_keys=True)
        if key not in results:
            results[key] = Trained(train(launcher, "stop", **settings).finish())
        return results[key]

    yield result
    launcher.close()
