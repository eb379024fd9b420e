"""Compiles device.cpp. No worker may do that: it takes longer than a test lets one stand still."""

import hashlib
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).resolve().with_name("device.cpp")
_KEY = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
BUILT = SOURCE.parents[3] / "build" / "simulated" / f"{_KEY}.so"

if __name__ == "__main__" and not BUILT.exists():
    BUILT.parent.mkdir(parents=True, exist_ok=True)
    home, unfinished = Path(torch.__file__).parent, BUILT.with_suffix(".part")
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"
    subprocess.run(["g++", *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
    unfinished.rename(BUILT)
