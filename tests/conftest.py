import json

import pytest

from harness import Launcher
from training import Trained, train


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()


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
