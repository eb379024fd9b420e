"""Trains the small GPT with and without kills, and compares the weights. `make demo` runs it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

STEPS = 100
# After which step to kill, and the holders of which seats.
REPAIR_KILLS = {20: [2], 40: [0], 70: [1, 3]}
AUTO_KILLS = {20: [0], 60: [3]}
AUTO_TOLERANCE = 1e-3


def train(folder: Path, on_failure: str, kills: dict[int, list[int]]) -> dict[str, torch.Tensor]:
    events, weights = folder / f"{on_failure}.jsonl", folder / f"{on_failure}.pt"
    command = [
        sys.executable,
        "-m",
        "reknit.run",
        "--nproc-per-node=4",
        f"--on-failure={on_failure}",
    ]
    command += [f"--events={events}", str(Path(__file__).with_name("train_gpt.py"))]
    command += [f"--steps={STEPS}", "--log-every=10", f"--save={weights}"]
    killed = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        for line in job.stdout:
            print(line, end="", flush=True)
            for seat in kills.get(int(line.split()[1]), []):
                started = [
                    json.loads(event)
                    for event in events.read_text().splitlines()
                    if "worker_started" in event
                ]
                pid = [event["pid"] for event in started if event["seat"] == seat][-1]
                print(f"$ kill -9 {pid}", flush=True)
                os.kill(pid, signal.SIGKILL)
                killed += 1
    if job.returncode != 0 or killed != sum(map(len, kills.values())):
        sys.exit(f"the run ended with code {job.returncode} after {killed} kills")
    result: dict[str, torch.Tensor] = torch.load(weights)
    return result


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        print("== 4 ranks, no faults", flush=True)
        expected = train(Path(name), "stop", {})
        print("\n== --on-failure repair: the survivors wait for a joiner", flush=True)
        repaired = train(Path(name), "repair", REPAIR_KILLS)
        print("\n== --on-failure auto: the survivors go on, and grow again", flush=True)
        scaled = train(Path(name), "auto", AUTO_KILLS)

    count = sum(weights.numel() for weights in expected.values())
    changed = sum(
        int((repaired[key].view(torch.int32) != expected[key].view(torch.int32)).sum())
        for key in expected
    )
    gap = max(float((scaled[key] - expected[key]).abs().max()) for key in expected)
    print("\n== the final weights, against the run without faults")
    print(f"repair: {changed} of {count} differ in any bit")
    print(f"auto:   the largest difference is {gap:.1e}, from the order of summation")
    sys.exit(
        0
        if changed == 0 and gap < AUTO_TOLERANCE
        else "the weights differ by more than they should"
    )


if __name__ == "__main__":
    main()
