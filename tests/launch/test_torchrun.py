"""The same scripts under torchrun and under reknit run.

docs/reference/torchrun-differences.md lists what may differ.
"""

import json
import re
import socket
import sys

import pytest

from harness import BIN, REKNIT, SCRIPTS, kill

pytestmark = pytest.mark.full
MIRROR = SCRIPTS / "mirror.py"
ADDED = {
    "REKNIT_JOINER",
    *(f"REKNIT_WORKER_{name}" for name in ("SOCKET", "ID", "SCRATCH", "PLANE", "SOURCES")),
    *(f"REKNIT_WORKER_SNAPSHOT_{name}" for name in ("MEMORY", "EVERY")),
}
# The tests' own, and those that are made up anew for each run.
OWN = {"TEST_MARK", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCHELASTIC_ERROR_FILE"}
MADE_UP = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}


def both(launch, *args, code=0, env=None, is_cold=False):
    runs = [
        launch.command(BIN / "torchrun", *args, env=env),
        launch.command(REKNIT, "run", *args, env=env, cold=is_cold),
    ]
    assert runs[0].process.wait() == code, runs[0].stderr
    runs[1].finish(code)
    return runs


def seen(run, ignored):
    views = {
        path.name: json.loads(path.read_text().replace(str(run.folder), "."))
        for path in run.folder.glob("seen-*")
    }
    for view in views.values():
        assert view["environment"].keys() >= MADE_UP | {"TORCHELASTIC_ERROR_FILE"}
        view["environment"] = {
            k: v for k, v in view["environment"].items() if k not in ignored | ADDED | OWN
        }
    return views


def log_files(run):
    def name(path):
        return re.sub(r"^(\w+?)_\w{8}/", r"\1_*/", str(path.relative_to(run.folder / "logs")))

    files = [path for path in run.folder.glob("logs/**/*") if path.is_file()]
    return {name(path): sorted(path.read_text().splitlines()) for path in files}


def shown(run):
    return sorted(run.stdout.splitlines()), sorted(
        line for line in run.stderr.splitlines() if "mirror err" in line
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--nproc_per_node=2", "--role", "trainer", "--max-restarts=3", MIRROR], {}),
        (
            ["--standalone", "--virtual-local-rank", MIRROR],
            {"PET_NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "5,7"},
        ),
        (["--signals-to-handle=SIGTERM,SIGUSR1", "-m", "mirror"], {"PYTHONPATH": str(SCRIPTS)}),
    ],
    ids=["flags", "variables", "module"],
)
def test_workers_find_the_same_environment_and_arguments(launch, flags, env):
    theirs, ours = both(
        launch,
        *flags,
        "-m",
        "--nnodes",
        "-r",
        "3",
        "",
        "a b",
        "rank=${local_rank}",
        env=env,
        is_cold=True,
    )
    assert seen(ours, MADE_UP) == seen(theirs, MADE_UP) != {}


@pytest.mark.cold
def test_a_named_meeting_place_reaches_the_workers_warm_cold_or_without_python(launch):
    flags = [
        "--master-addr=localhost",
        f"--master-port={free_port()}",
        "--rdzv-id=mine",
        "--nproc-per-node=2",
    ]
    theirs = launch.command(BIN / "torchrun", *flags, MIRROR)
    assert theirs.process.wait() == 0
    assert (
        seen(launch.command(REKNIT, "run", *flags, MIRROR).finish(), set())
        == seen(theirs, set())
        != {}
    )
    for cold in (["--no-warm-start"], ["--no-python", sys.executable, "-u"]):
        ours, differs = (
            launch.command(REKNIT, "run", *flags, *cold, MIRROR).finish(),
            {"TORCHELASTIC_USE_AGENT_STORE"},
        )
        assert seen(ours, differs) == seen(theirs, differs)


@pytest.mark.parametrize(
    "flags",
    [
        ["-r", "3", "-t", "0:1,1:2"],
        ["--tee=3", "--local-ranks-filter=1", "--log-line-prefix-template=${role_name}/${rank}| "],
        [
            "--tee=3",
            "--duplicate-stdout-filters=loss,, of,nothing",
            "--duplicate-stderr-filters=err of 1",
        ],
    ],
    ids=["redirects", "filter and prefix", "duplicates"],
)
def test_log_files_and_the_screen_are_the_same(launch, flags):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--rdzv-id=job"]
    theirs, ours = both(launch, *meeting, "--nproc-per-node=2", "--log-dir=logs", *flags, MIRROR)
    assert log_files(ours) == log_files(theirs) != {}
    assert shown(ours) == shown(theirs)


@pytest.mark.parametrize(("failures", "code"), [(1, 0), (2, 1)])
def test_restarts_error_files_and_exit_codes_are_the_same(launch, failures, code):
    theirs, ours = both(
        launch,
        "--max-restarts=1",
        "--log-dir=logs",
        MIRROR,
        code=code,
        env={"FAILURES": str(failures)},
    )
    assert seen(ours, MADE_UP) == seen(theirs, MADE_UP)
    for run in (theirs, ours):
        errors = sorted(run.folder.glob("logs/*/attempt_*/0/error.json"))
        assert [json.loads(path.read_text())["message"]["message"] for path in errors] == [
            "OSError: on purpose"
        ] * failures


def test_an_unknown_flag_is_a_wrong_call_for_both(launch):
    both(launch, "--no-such-flag", MIRROR, code=2)


@pytest.mark.parametrize("framework", ["ddp", "trainer", "lightning"])
def test_an_unchanged_script_loses_a_rank_restarts_and_resumes(launch, framework):
    run = launch(
        SCRIPTS / f"resume_{framework}.py", ranks=2, flags="--max-restarts 1 --shutdown-timeout 2"
    )
    run.said("step 4")
    kill(run.pid(1))
    run.finish()
    assert re.findall(r"^step (\d+)$", run.stdout, re.MULTILINE) == list("12345678")
    assert run.actions() == ["restart"] and all(
        event["warm"] for event in run.events("worker_started")
    )
