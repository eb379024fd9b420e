"""What train.py has written down, and the commands that a guide gives."""

import re

import pytest

from harness import ROOT, read_lines, wait_until


def commands(guide, heading, language="sh"):
    """The blocks of code under that heading."""
    section = (ROOT / f"docs/guides/{guide}.md").read_text().split(f"# {heading}\n")[1]
    return re.findall(rf"```{language}\n(.*?)```", section.split("\n## ")[0], re.S)


class Diary:
    def __init__(self, folder):
        self.folder = folder

    def lines(self):
        return read_lines(self.folder / "diary.jsonl")

    def commits(self):
        return [line for line in self.lines() if line["committed"]]

    def redone(self):
        return {line["step"] for line in self.lines() if not line["committed"]}

    def last_step(self):
        return max((line["step"] for line in self.commits()), default=-1)

    def trains_with(self, ranks):
        """Waits until a step that has not begun yet commits with so many. Gives their pids."""
        last = self.last_step()

        def pids():
            lines = [it for it in self.commits() if it["step"] > last + 2 and it["ranks"] == ranks]
            found = {line["seat"]: line["pid"] for line in lines}
            return len(found) == ranks and found

        return wait_until(pids, f"a step with {ranks} ranks", patience=400, every=0.2)

    def begin_a_long_step(self):
        """It lasts until `end_the_long_step`."""
        (self.folder / "long-step").touch()
        wait_until(lambda: list(self.folder.glob("in-long-step-*")), "the long step")

    def end_the_long_step(self):
        for path in self.folder.glob("*long-step*"):
            path.unlink()

    def stop(self):
        (self.folder / "stop").touch()

    def assert_each_step_counted_once(self):
        commits = self.commits()
        assert {line["step"] for line in commits} == set(range(self.last_step() + 1))
        assert len({(line["step"], line["seat"]) for line in commits}) == len(commits)
        for line in commits:
            steps = line["step"] + 1
            assert line["weight"] == pytest.approx(steps * (steps - 1) / 2 + steps * 5.5, rel=1e-9)
