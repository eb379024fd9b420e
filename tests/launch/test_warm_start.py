"""A worker that is forked from the template must behave as a cold one would."""

import json
import os
from pathlib import Path

import pytest

from harness import PATIENT, kill

full, pytestmark = pytest.mark.full, pytest.mark.cold


@pytest.fixture
def installed(launch):
    """Makes a module look installed, so that the template may import it."""
    folder = launch.folder / "site-packages"

    def install(name, source):
        launch.script(f"import os\nLOADED_IN = os.getpid()\n{source}\n", f"site-packages/{name}.py")
        return {"PYTHONPATH": str(folder)}

    return install


SEEN = "print(heavy.VALUE, 'ahead' if heavy.LOADED_IN != os.getpid() else 'itself')\n"


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", "None ahead"),
        ("assert 'X' not in os.environ\nos.environ['X'] = 'set'", "set ahead"),
        ("os.environ.setdefault('X', 'default')", "default ahead"),
        ("os.environ['X'] = os.environ['RANK']", "0 itself"),
        ("os.environ.update(X='updated')", "updated itself"),
        ("def configure():\n    os.environ['X'] = 'called'\nconfigure()", "called itself"),
        ("import settings", "local ahead"),
        (
            "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'lib'))\nimport deeper",
            "deeper ahead",
        ),
        (
            "where = os.path.dirname(__file__)\nsys.path.insert(0, where + '/lib')\nimport deeper",
            "deeper itself",
        ),
    ],
)
def test_an_import_finds_the_environment_as_the_script_left_it(launch, installed, before, expected):
    env = installed("heavy", "VALUE = os.environ.get('X')")
    launch.script("import os\nos.environ['X'] = 'local'", "settings.py")
    launch.script("import os\nos.environ['X'] = 'deeper'", "lib/deeper.py")
    run = launch(f"import os, sys\n{before}\nimport heavy\n{SEEN}", ranks=1, env=env)
    assert run.finish().stdout == f"{expected}\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("VALUE = os.environ.get('RANK')", "heavy reads RANK as it loads"),
        (
            "import threading\nthreading.Thread(target=threading.Event().wait, "
            "daemon=True).start()\nVALUE = 0",
            "heavy starts a thread",
        ),
    ],
)
def test_an_import_that_a_fork_would_spoil_is_left_to_the_workers(
    launch, installed, source, reason
):
    run = launch(
        f"import os\nimport heavy\n{SEEN}", ranks=1, env=installed("heavy", source)
    ).finish()
    assert run.stdout == "0 itself\n" and reason in run.stderr


def test_a_flag_turns_warm_starts_off(launch, installed):
    run = launch(
        f"import os\nimport heavy\n{SEEN}",
        ranks=1,
        flags="--no-warm-start",
        env=installed("heavy", "VALUE = 1"),
    )
    assert run.finish().stdout == "1 itself\n" and not run.event("worker_started")["warm"]


def template_of(run):
    workers = {event["pid"] for event in run.events("worker_started")}
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in run.processes()}
    return min(
        pid
        for pid, command in commands.items()
        if b"_reknit_template" in command and pid not in workers
    )


def test_a_late_import_is_learned_and_a_dead_template_is_replaced(launch, installed):
    env = installed("sympy", "VALUE = 1\nopen(f'loaded-{LOADED_IN}', 'w').close()")
    source = f"import os, signal\nheavy = __import__('sympy')\n{SEEN}signal.pause()\n"
    run = launch(source, ranks=1, flags="--max-restarts 2", env=env)
    run.said("itself")
    template = template_of(run)
    run.until((run.folder / f"loaded-{template}").exists, "the template's import")
    kill(run.pid(0))
    run.said("ahead")
    kill(template)
    kill(run.pid(0))
    run.said("itself", 2)
    assert run.event("worker_started", 3)["warm"]


@full
def test_a_forked_worker_has_its_own_state_and_can_start_children(launch):
    script = """
        import json, multiprocessing, os, random, sys, threading
        import numpy, torch

        class Point:
            x = 7

        def child(point):
            return point.x, os.environ["RANK"]

        if __name__ == "__main__":
            late = "torch._dynamo" in sys.modules
            for method in ("fork", "spawn", "forkserver") if os.environ["RANK"] == "1" else ():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply(child, [Point()]) == (7, os.environ["RANK"])
                options = {"num_workers": 1, "multiprocessing_context": method}
                loader = torch.utils.data.DataLoader(range(3), **options)
                assert sum(loader) == 3
            assert threading.main_thread().native_id == os.getpid()
            draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]
            print(json.dumps([draws, sys.argv[1], torch.get_num_threads(), late]))
    """
    run = launch(script, "${local_rank}", ranks=2, env={"OMP_NUM_THREADS": "2"}).finish()
    first, second = sorted(map(json.loads, run.stdout.splitlines()), key=lambda line: line[1])
    threads = min(2, len(os.sched_getaffinity(0)))
    assert (first[1:], second[1:]) == (["0", threads, True], ["1", threads, True])
    assert all(a != b for a, b in zip(first[0], second[0], strict=True))


@full
def test_transformers_and_datasets_are_imported_ahead_and_work_in_the_fork(launch):
    script = """
        import sys
        print("transformers.trainer" in sys.modules, "datasets" in sys.modules)
        import datasets
        from transformers import Trainer

        rows = datasets.Dataset.from_dict({"x": range(1000)})
        print(sum(rows.map(lambda row: {"y": 2 * row["x"]}, num_proc=2)["y"]))
    """
    run = launch(script, ranks=1).finish()
    assert run.stdout == "True True\n999000\n" and "start slower" not in run.stderr


def test_a_joiner_is_forked_ahead_and_a_dead_standby_is_done_without(launch):
    run = launch(PATIENT, "probe", 0, ranks=2, flags="--on-failure repair")
    runner = run.event("started")["pid"]

    def standby():
        workers = {event["pid"] for event in run.events("worker_started")}
        children = Path(f"/proc/{runner}/task/{runner}/children").read_text().split()
        # The first child is the template.
        return set(map(int, children[1:])) - workers

    run.event("loop_opened")
    (waiting,) = run.until(standby, "a standby")
    kill(run.pid(1))
    run.event("joined")
    assert run.pid(1) == waiting
    (waiting,) = run.until(standby, "the next standby")
    kill(waiting)
    kill(run.pid(1))
    run.event("joined", 2)
    assert len(run.events("fault")) == 2 and run.events("worker_started")[-1]["warm"]
