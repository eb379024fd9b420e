"""A job that lacks files, disk, a steady clock or decent clients goes on, or stops and says why."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import textwrap
from pathlib import Path

import pytest

from cluster import Cluster, power_off
from harness import FIXTURES, REKNIT, kill, wait_until
from small_jobs import job

full = pytest.mark.full
PLAIN = "import signal\nprint('up', flush=True)\nsignal.pause()\n"


def pair_with_a_store(launch, **options):
    cluster = Cluster(launch, 2, "--max-restarts 9 --rdzv-conf is_host=0").script(PLAIN)
    store = start_store(cluster, **options)
    for run in [cluster.start(name, "--http", "0", **options) for name in "ab"]:
        run.said("up")
    return cluster, store


def start_store(cluster, **options):
    store = cluster.command("store", "store", "--listen", cluster.endpoint, **options)
    store.until(lambda: "listens" in store.stderr, "the store")
    return store


def kill_a_worker(cluster):
    """Gives a function that waits for the restart."""
    starts = cluster["b"].stdout.count("up")
    kill(cluster["b"].pid(1))
    return lambda: [cluster[name].said("up", starts + 1) for name in "ab"]


@contextlib.contextmanager
def without_free_files(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (4, limits[1]))
    yield
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def listening_sockets(pids):
    held = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            held.add(os.readlink(path).removeprefix("socket:[").removesuffix("]"))

    def rows(table):
        return map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])

    for row in [*rows("tcp"), *rows("tcp6")]:
        if row[3] == "0A" and row[9] in held:
            yield socket.AF_INET, ("127.0.0.1", int(row[1].split(":")[1], 16))
    for row in rows("unix"):
        if int(row[3], 16) and row[6] in held:
            yield socket.AF_UNIX, row[7].replace("@", "\0", 1)


def test_silent_slow_and_senseless_clients_on_every_socket_hold_nothing_up(launch):
    cluster, store = pair_with_a_store(launch)
    pids = [pid for run in (store, *cluster.all_runs) for pid in run.processes()]
    sockets = list(listening_sockets(pids))
    # The store's; and each node's for agents, tensors, HTTP, commands and workers.
    assert len(sockets) >= 11
    with contextlib.ExitStack() as clients:
        for family, address in sockets:
            for said in (b"", b"RK", b"RKNT\0\0\xff\xff" + bytes(8), b"\xff" * 4096) * 3:
                client = clients.enter_context(socket.socket(family))
                client.connect(address)
                client.sendall(said)
        kill_a_worker(cluster)()
    assert [fault["cause"] for fault in cluster.events("fault")] == ["killed"]


def test_a_wall_clock_that_jumps_by_years_changes_nothing(launch, tmp_path):
    source, offset = FIXTURES / "clock.c", tmp_path / "offset"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "clock.so", source], check=True)
    env = {"LD_PRELOAD": str(tmp_path / "clock.so"), "CLOCK_OFFSET": str(offset)}
    cluster, _ = pair_with_a_store(launch, env=env)
    for years in (10, -10):
        offset.write_text(str(years * 366 * 86400))
        kill_a_worker(cluster)()
    faults = cluster["a"].events("fault")
    assert [fault["cause"] for fault in faults] == ["killed"] * 2
    assert int(faults[0]["time"][:4]) - int(faults[1]["time"][:4]) >= 20
    log = cluster["a"].folder / "events.jsonl"
    assert "2 faults" in launch.command(REKNIT, "report", log).finish().stderr


def test_a_store_with_a_torn_journal_returns_and_one_with_a_damaged_one_says_so(launch):
    cluster, store = pair_with_a_store(launch)
    power_off(store)
    (journal,) = cluster.folder.glob("state-store/*.journal")
    whole = journal.read_bytes()
    journal.write_bytes(damaged := whole[:20] + bytes([whole[20] ^ 1]) + whole[21:])
    refused = cluster.command("store", "store", "--listen", cluster.endpoint).finish(2)
    assert "damaged at byte 17" in refused.stderr and journal.read_bytes() == damaged
    journal.write_bytes(whole + whole[17:47])
    restarted = kill_a_worker(cluster)
    start_store(cluster)
    restarted()


@full
def test_a_recovery_waits_for_room_on_the_stores_disk(launch, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    cluster = Cluster(launch, 2, "--max-restarts 99 --rdzv-conf is_host=0").script(PLAIN)
    mount = f'mount -t tmpfs -o size=64k tmpfs {disk} && exec "$@"'
    cluster.wrapper["store"] = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    store = start_store(cluster, env={"REKNIT_STATE_DIR": str(disk)})
    for run in [cluster.start(name) for name in "ab"]:
        run.said("up")
    filler = Path(f"/proc/{store.process.pid}/root{disk}/filler")
    with pytest.raises(OSError, match="No space left"):
        filler.write_bytes(bytes(1 << 20))

    def is_told():
        return any("No space left" in run.stderr for run in cluster.all_runs)

    def starts():
        """On both nodes, or the next kill could end a worker before it has said anything."""
        return min(cluster[name].stdout.count("up") for name in "ab")

    # The journal's last page takes a few more writes.
    while not is_told():
        before, restarted = starts(), kill_a_worker(cluster)
        wait_until(lambda before=before: is_told() or starts() > before, "a restart")
    filler.unlink()
    restarted()


@full
@pytest.mark.parametrize("starved", ["agent", "runner"])
@pytest.mark.cold
def test_a_fault_with_no_free_file_loses_no_step(launch, agent, starved):
    script = job("""
        loop = reknit.Job(state, checkpoint_dir="saved", checkpoint_every=10**6)
        for step in loop.steps(None):
            with step:
                work(step)
                threading.Event().wait(0.02)
                optimizer.step()
                print("step", step.index, "of", dist.get_world_size(), flush=True)
    """)
    daemon, run = agent(), launch(script, ranks=3, flags=agent.flag)
    run.said("of 3", 9)
    pid = daemon.process.pid if starved == "agent" else run.event("started")["pid"]
    with without_free_files(pid):
        kill(run.pid(2))
        wait_until(lambda: run.events("recovered") or run.events("ended"), "an outcome")
    if run.events("ended"):
        assert "Too many open files" in run.finish(1).stderr.partition("root cause")[2]
        last = max(int(line.split()[1]) for line in run.stdout.splitlines())
        assert run.event("checkpoint_saved")["step"] == last + 1
    else:
        run.said("of 3", run.stdout.count("of 3") + 9)
        assert "restart" not in run.actions()


STARVE = """
import resource

def starve_the_runner_and_die(seat):
    if os.environ["RANK"] == str(seat):
        resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (4, 4))
        die_once(seat)
    dist.barrier()
"""


def starving(body):
    return job(STARVE + textwrap.dedent(body))


@full
@pytest.mark.cold
def test_a_starved_runners_workers_save_every_position(launch):
    script = starving("""
        for step in reknit.Job(state, checkpoint_dir="saved", checkpoint_every=99).steps(9):
            with step:
                work(step)
                if step.index == 2:
                    starve_the_runner_and_die(3)
                optimizer.step()
    """)
    run = launch(script, flags="--mesh dp=2,tp=2").finish(1)
    assert [saved["step"] for saved in run.events("checkpoint_saved")] == [2]


@full
@pytest.mark.cold
def test_a_step_that_was_cut_short_after_its_commit_point_is_saved_as_unfinished(launch):
    script = starving("""
        loop = reknit.Job(state, checkpoint_dir="saved", checkpoint_every=99)
        for step in loop.steps(9):
            with step:
                work(step)
                optimizer.step()
                loop.run("evaluation", lambda: starve_the_runner_and_die(2))
    """)
    run = launch(script, ranks=3, flags="--max-restarts 0").finish(1)
    assert "Too many open files" in run.stderr
    assert json.loads((run.folder / "saved/step-00000001/reknit.json").read_text())["rerun"]


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("config check /dev/zero", "65536 bytes at most"),
        ("drill /dev/zero", "65536 bytes at most"),
        ("bench --file /dev/zero", "65536 bytes at most"),
        ("check --secret-file /dev/zero", "1048576 bytes"),
        ("report /dev/zero", "bytes at most"),
        ("explain /dev/zero", "bytes at most"),
        ("config check deep.yaml", "1000 brackets"),
        ("config check aliases.yaml", "repetition limit"),
        ("config check rules.yaml", "256"),
        ("plan --mesh dp=1048576,tp=2", "1048576 at most"),
        ("run --nproc-per-node 1025 x.py", "1024"),
        ("run --nnodes 16385 x.py", "16384"),
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory_and_time(launch, command, says):
    launch.script("args: " + "[" * 30_000, "deep.yaml")
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30)]
    launch.script("\n".join(["a0: &a0 x", *levels]), "aliases.yaml")
    launch.script("rules:\n" + "- {action: stop}\n" * 257, "rules.yaml")

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    run = launch.command(REKNIT, *command.split(), cwd=launch.folder, preexec_fn=cap)
    assert says in run.finish(2).stderr
