"""Short scripts of a reknit.Job on an accelerator: the simulated one, or a GPU if one is named."""

import textwrap

import pytest

from harness import DEVICE, SCRIPTS
from small_jobs import PRELUDE

ACCELERATOR = "sim" if DEVICE == "cpu" else DEVICE
LIBRARY = {"sim": "SIMCL", "cuda": "NCCL", "xpu": "XCCL", "npu": "HCCL"}[ACCELERATOR]
LOGGED = {"REKNIT_LOG": "info"}
simulated_only = pytest.mark.simulated

_SET_UP = f"""
sys.path.insert(0, {str(SCRIPTS)!r})
from devices import use_device
device = use_device({ACCELERATOR!r})

def once(name):
    return not os.path.exists(name) and not pathlib.Path(name).touch()

def inject(fault, seat):
    if os.environ["RANK"] == str(seat) and once(f"injected-{{fault}}"):
        pathlib.Path(f"sim-{{fault}}-{{seat}}").touch()

def die_once"""


def job(body):
    prelude = (
        PRELUDE.replace("def die_once", _SET_UP)
        .replace("Linear(4, 1)", "Linear(4, 1).to(device)")
        .replace("randn(2, 4)", "randn(2, 4, device=device)")
    )
    return prelude + textwrap.dedent(body)
