"""Runs scripts/trainer.py, and judges what its workers wrote down."""

import json

import torch

from harness import SCRIPTS, read_lines


def train(launch, on_failure, ranks=4, flags="", **settings):
    flags = f"--on-failure {on_failure} {flags}"
    return launch(SCRIPTS / "trainer.py", json.dumps(settings), ranks=ranks, flags=flags)


def at(point, step, seat, along=None, follows=False):
    """Has the holder of `seat` kill itself, once, and with it that of the seat `along`.

    Unless it `follows` a survivor there, it may be the only one to have passed the last vote.
    """
    return {"point": point, "step": step, "seat": seat, "along": along, "follows": follows}


class Trained:
    def __init__(self, run):
        self.run = run
        self.results = [torch.load(path) for path in sorted(run.folder.glob("result-*.pt"))]
        self.state = self.results[0]["state"]
        self.steps = self.results[0]["steps"]
        self.diaries = [read_lines(path) for path in run.folder.glob("diary-*.jsonl")]
        for result in self.results:
            torch.testing.assert_close(result["state"], self.state, rtol=0, atol=0)
        assert len({result["run_id"] for result in self.results}) == 1

    def tries(self):
        return [line for diary in self.diaries for line in diary if "committed" in line]

    def sizes(self):
        """The world sizes that steps committed with, in order, without repeats."""
        by_step = {t["step"]: t["ranks"] for t in self.tries() if t["committed"]}
        sizes = [by_step[step] for step in sorted(by_step)]
        return [size for i, size in enumerate(sizes) if sizes[i - 1 : i] != [size]]

    def assert_equals(self, other):
        torch.testing.assert_close(self.state, other.state, rtol=0, atol=0)

    def assert_close_to(self, other):
        torch.testing.assert_close(self.state, other.state, rtol=0, atol=1e-4)
        self.assert_each_shard_counted_once()

    def assert_each_shard_counted_once(self):
        counts = self.state["counts"][: self.steps]
        torch.testing.assert_close(counts, torch.ones_like(counts), rtol=0, atol=1e-3)

    def assert_survivors_went_on(self, kills):
        """Only the killed were replaced, and no worker redid more than a step for each fault."""
        faults = self.run.events("fault")
        assert [fault["signal"] for fault in faults] == ["SIGKILL"] * kills
        assert not {"restart", "stop"} & set(self.run.actions())
        assert sum(event["joiner"] for event in self.run.events("worker_started")) <= kills
        for committed in self.assert_no_step_was_lost(kills):
            assert not committed or committed == list(range(committed[0], committed[-1] + 1))

    def assert_no_step_was_lost(self, faults):
        """Gives the steps that each worker committed. It redid one for each fault at most."""
        tries = [[line for line in diary if "committed" in line] for diary in self.diaries]
        assert all(sum(not line["committed"] for line in lines) <= faults for lines in tries)
        committed = [[line["step"] for line in lines if line["committed"]] for lines in tries]
        # One that was cut off may have passed a vote that the survivors had to take again.
        assert all(
            steps == sorted(steps) and len(steps) - len(set(steps)) <= faults for steps in committed
        )
        return committed
