"""Which folder and which checkpoint a job takes, and what it leaves of the others."""

import contextlib
import errno
import os
import pickle
import threading
import time
import types

import pytest
import torch
from torch.distributed.checkpoint.planner import WriteItemType

import checkpoints
import reknit
from harness import kill, wait_until
from reknit._checkpoint import _files, _locks
from reknit._torch.checkpoints import unpickle
from small_jobs import alerts, job, the_one_error

full = pytest.mark.full


def train(folder, steps, spoils_at=None, mask=0.0, **options):
    """Gives the steps that have run."""
    torch.manual_seed(0)
    model, ran = torch.nn.Linear(4, 2), []
    model.mask = torch.nn.Parameter(torch.tensor(mask))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = reknit.Job({"model": model, "optimizer": optimizer}, checkpoint_dir=folder, **options)
    for step in loop.steps(steps):
        with step:
            optimizer.zero_grad()
            (
                model(torch.ones(4)).sum() * (float("nan") if step.index == spoils_at else 1)
            ).backward()
            optimizer.step()
        ran.append(step.index)
        if "checkpoint_every" in options:
            loop.save()
    return ran


@pytest.fixture(autouse=True)
def no_loop_yet(monkeypatch):
    monkeypatch.setattr(reknit._loop._loop, "_looping", None)
    monkeypatch.setattr(_files, "SECOND_TRY_SECONDS", 0)


def names(*steps):
    return [f"step-{step:08}" for step in steps]


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def overwritten(path):
    path.write_bytes(path.read_bytes().replace(b"torch", b"torcx"))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("__0_0.distcp", cut_short),
        ("__0_0.distcp", overwritten),
        (".metadata", os.remove),
        ("reknit.json", cut_short),
        ("reknit-0.json", cut_short),
        ("reknit-0.json", lambda path: path.write_text(path.read_text().replace("0.1", "0.7"))),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, capsys, file, damage):
    train(tmp_path, 3, checkpoint_every=1)
    damage(tmp_path / "step-00000003" / file)
    assert train(tmp_path, 4, checkpoint_every=1) == [2, 3]
    assert checkpoints.names(tmp_path) == ["damaged-step-00000003", *names(2, 3, 4)]
    said = capsys.readouterr().err
    assert "step-00000003 is damaged" in said and "weights_only" not in said


def test_a_file_that_is_missing_only_for_a_moment_is_no_damage(tmp_path, monkeypatch):
    train(tmp_path, 2, checkpoint_every=1)
    file = tmp_path / "step-00000002" / ".metadata"
    away = file.rename(tmp_path / "away")
    monkeypatch.setattr(_files, "time", types.SimpleNamespace(sleep=lambda _: away.rename(file)))
    assert train(tmp_path, 3) == [2]


@pytest.mark.parametrize("crashes_in", [None, 1, 3])
def test_what_the_loop_does_after_job_save_is_not_lost(tmp_path, crashes_in):
    def run(folder, crashes_in=None):
        torch.manual_seed(0)
        model, seen = torch.nn.Linear(4, 1), {}
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        loop = reknit.Job({"model": model, "optimizer": optimizer}, checkpoint_dir=folder)
        with contextlib.suppress(InterruptedError):
            for step in loop.steps(4):
                with step:
                    optimizer.zero_grad()
                    model(torch.ones(4)).square().sum().backward()
                    optimizer.step()
                    seen[step.index] = model.bias.item()
                loop.save()
                if step.index == crashes_in:
                    raise InterruptedError
                optimizer.param_groups[0]["lr"] /= 2
        return seen

    calm, seen = run(tmp_path / "calm"), run(tmp_path / "saved", crashes_in)
    again = run(tmp_path / "saved")
    assert seen | again == calm and min(again, default=None) == crashes_in
    assert run(tmp_path / "saved") == {}
    last = checkpoints.read(tmp_path / "saved" / "step-00000004")
    assert last["optimizer"]["param_groups"][0]["lr"] == 0.1 / 16


def test_a_checkpoint_whose_replacement_was_cut_short_comes_back(tmp_path):
    train(tmp_path, 2)
    (tmp_path / "step-00000002").rename(tmp_path / ".replaced-step-00000002")
    assert train(tmp_path, 3) == [2]


def test_a_checkpoints_metadata_runs_no_code_and_the_last_one_is_not_touched(tmp_path):
    class Attack:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "attacked"),)

    train(tmp_path, 1)
    (tmp_path / "step-00000001" / ".metadata").write_bytes(pickle.dumps(Attack()))
    with pytest.raises(reknit.UsageError, match=r"names posix\.mkdir.*Nothing was changed"):
        train(tmp_path, 2)
    assert checkpoints.names(tmp_path) == names(1)


def test_finite_checkpoints_outlast_those_that_are_not_and_are_resumed_from(tmp_path):
    options = {"checkpoint_every": 1, "keep": 2, "mask": float("-inf")}
    train(tmp_path, 7, spoils_at=3, **options)
    assert checkpoints.names(tmp_path) == names(2, 3, 7)
    assert train(tmp_path, 5, **options) == [3, 4]
    assert checkpoints.names(tmp_path) == ["not-finite-step-00000007", *names(4, 5)]


def test_with_no_interval_it_saves_by_the_clock_and_less_often_if_that_is_dear(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(reknit._checkpoint._checkpoints, "LEAST_SECONDS", 0.0)
    model = torch.nn.Linear(1, 1)
    loop = reknit.Job({"model": model}, checkpoint_dir=tmp_path, keep=None)
    for step in loop.steps(None):
        with step:
            time.sleep(0.001)
        if loop._checkpoints._saved:
            break
    assert checkpoints.names(tmp_path)[0] == "step-00000001"
    assert loop._checkpoints._interval >= 100 * loop._checkpoints._cost > 0


def test_without_locks_a_folder_is_taken_for_as_long_as_its_owner_lives(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(_locks.fcntl, "lockf", refuse)
    monkeypatch.setattr(_locks, "_BEAT_SECONDS", 0.01)
    first, second = (_locks.Locks(tmp_path, lambda: True) for _ in "ab")
    assert first.own(alone=True) and first.own(alone=False)
    wait_until((tmp_path / ".heartbeat").exists, "a heartbeat")
    assert not second.own(alone=True)
    first.disown()
    wait_until(lambda: all(it.name != "reknit-folder" for it in threading.enumerate()), "its end")
    monkeypatch.setattr(_locks, "_LAST_BREATH_SECONDS", 0.1)
    assert second.own(alone=True)


@full
def test_a_second_job_is_refused_and_after_a_crash_fewer_ranks_keep_the_shards(launch):
    script = job("""
        job = reknit.Job(state, checkpoint_dir="../saved")
        for step in job.steps(3):
            with step:
                work(step)
                optimizer.step()
            if step.index == 1:
                job.save()
            elif step.index == 2 and sys.argv[1:]:
                print("saved", flush=True)
                signal.pause()
        print(job.shards, "shards")
    """)
    first = launch(script, "waits", ranks=2)
    first.said("saved", 2)
    assert "another job that is still running" in the_one_error(launch(script, ranks=1))
    for pid in first.processes():
        kill(pid)
    assert launch(script, ranks=1).finish().stdout == "2 shards\n"
    assert "have 2 shards, too few for 3 replicas" in the_one_error(launch(script, ranks=3))


@full
def test_a_job_whose_script_names_a_new_folder_each_time_keeps_its_first(launch):
    script = job("""
        job = reknit.Job(state, checkpoint_dir=f"saved-{uuid.uuid4()}")
        for step in job.steps(6):
            with step:
                work(step)
                optimizer.step()
            if step.index == 1:
                die_once(1)
            if step.index == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                raise OSError
    """)
    run = launch(script, ranks=2, flags="--on-failure repair").finish()
    assert run.events("joined") and run.event("resumed")["step"] == 4
    assert len(list(run.folder.glob("saved-*"))) == 1
    assert "the job keeps its first" in alerts(run, "checkpoint")[0]


def test_an_enum_is_read_as_debian_12s_python_pickles_it_and_no_other_attribute_is(tmp_path):
    def read(kind, name):
        attribute = type("Attribute", (), {"__reduce__": lambda _: (getattr, (kind, name))})
        (tmp_path / "file").write_bytes(pickle.dumps(attribute()))
        return unpickle(tmp_path / "file")

    assert read(WriteItemType, "TENSOR") is WriteItemType.TENSOR
    for kind, name in [(WriteItemType, "__class__"), (torch.Size, "count")]:
        with pytest.raises(pickle.UnpicklingError, match="asks for the attribute"):
            read(kind, name)
