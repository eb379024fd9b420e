"""Runs the test scripts of the frameworks, and reads what they leave."""

import csv
import json
import os

import pytest
import torch

from harness import SCRIPTS, TORCHRUN

RANKS = 3
SCRIPT = {"transformers": "with_trainer.py", "lightning": "with_lightning.py"}
# With these settings, both scripts have 3 steps in a pass and 12 in all.
STEPS = 12
# The metrics that do not depend on which rank has had which samples.
GLOBAL = {
    "transformers": ["loss", "grad_norm", "learning_rate", "eval_loss", "num_input_tokens_seen"],
    "lightning": ["val_loss", "gradient"],
}
# With these they train until they are told to stop, and spend much of that time in evaluations.
ENDLESS = {
    "transformers": {"num_train_epochs": 10**5, "learning_rate": 0.02},
    "lightning": {"max_epochs": 10**5},
}
_CLOCKED = ("runtime", "_per_second")


def fit(launch, framework, action="auto", ranks=RANKS, flags="", **settings):
    flags = f"--adapter auto --on-failure {action} {flags}"
    return launch(SCRIPTS / SCRIPT[framework], json.dumps(settings), ranks=ranks, flags=flags)


def fit_under_torchrun(launch, framework, **settings):
    script, flags = SCRIPTS / SCRIPT[framework], ("--standalone", "--nproc-per-node", RANKS)
    # The runner gives torchrun's very behaviour, with one import of the framework for all workers.
    if not os.environ.get("REKNIT_TEST_COLD"):
        return launch(script, json.dumps(settings), ranks=RANKS)
    return launch.command(TORCHRUN, *flags, script, json.dumps(settings))


class Fitted:
    def __init__(self, run, folder=None):
        self.folder = folder or run.folder / "out"
        result = torch.load(run.folder / "result", weights_only=False)
        self.weights, self.samples, self.best = (
            result[it] for it in ("weights", "samples", "best")
        )
        assert any((run.folder / "model").glob("*.[sc]*")), "the model was not saved"
        self.history, self.logged = result.get("logs"), set((run.folder / "logged").open())

    def board(self):
        """What TensorBoard shows, by name and step. A lost rank 0 may have logged a value twice."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        shown = {}
        for path in sorted(self.folder.rglob("events.out.*"), key=os.path.getmtime):
            for event in LegacyEventFileLoader(str(path)).Load():
                for it in event.summary.value:
                    if it.HasField("simple_value") and not it.tag.endswith(_CLOCKED):
                        shown[it.tag, event.step] = it.simple_value
        return shown

    def table(self):
        """The same of the Trainer's history, or of the CSV files."""
        rows = self.history or [
            row for path in self.folder.rglob("metrics.csv") for row in csv.DictReader(path.open())
        ]
        return {
            (name, int(row["step"])): float(value)
            for row in rows
            for name, value in row.items()
            if value != "" and not name.endswith(_CLOCKED)
        }

    def files(self):
        """Those of the checkpoints and the logs."""
        paths = (it for it in self.folder.rglob("*") if it.is_file())
        ours = ("events.out", "rng_state", "reknit_position", ".lock", "hparams")
        return {str(it.relative_to(self.folder)) for it in paths if not it.name.startswith(ours)}

    def assert_equals(self, other):
        assert self.samples == other.samples
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=0)
        assert set(self.table().items()) ^ set(other.table().items()) == set()
        assert set(self.board().items()) ^ set(other.board().items()) == set() != other.board()
        assert (self.best, self.files(), self.logged) == (other.best, other.files(), other.logged)

    def assert_close_to(self, other, metrics=()):
        assert self.samples == other.samples != []
        torch.testing.assert_close(self.weights, other.weights, rtol=1e-4, atol=1e-5)
        mine, theirs = self.table(), other.table()
        assert mine.keys() == theirs.keys() and self.board().keys() == other.board().keys()
        compared = {key: value for key, value in theirs.items() if key[0] in metrics}
        assert {name for name, _ in compared} == set(metrics)
        assert {key: mine[key] for key in compared} == pytest.approx(compared, rel=1e-4)


def assert_survivors_went_on(run, faults):
    assert len(run.events("fault")) == faults
    assert set(run.actions()) <= {"auto", "repair", "scale-in"}
    assert len([it for it in run.events("worker_started") if not it["joiner"]]) == RANKS
