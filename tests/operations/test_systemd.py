"""The agent as a service: its own job, its notes to systemd, and the units in deploy/."""

import os
import re
import signal
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from harness import DEPLOY, PATIENCE, REKNIT, kill, read_lines, wait_until

full = pytest.mark.full

ECHO = """
    import os, sys, time
    print("up", *sys.argv[1:], os.environ.get("NOTIFY_SOCKET"), flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.02)
"""


def test_the_agent_says_when_it_is_ready_alive_reloading_and_stopping(launch, agent):
    manager, name = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), uuid.uuid4().hex
    manager.bind(f"\0{name}")
    manager.settimeout(PATIENCE)

    def notes_until(wanted):
        notes = []
        while wanted not in notes:
            notes += manager.recv(4096).decode().splitlines()
        return notes

    as_systemd = "JOURNAL_STREAM=$(stat -Lc %d:%i /dev/stderr) WATCHDOG_PID=$$"
    words = ["sh", "-c", f'{as_systemd} exec "$@"', "sh", REKNIT, "agent", "--config", agent.config]
    daemon = launch.command(*words, env={"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "300000"})
    notes_until("READY=1")
    assert Path(agent.flag.split()[1]).is_socket()
    for _ in range(3):
        notes_until("WATCHDOG=1")
    agent.config.write_text(agent.config.read_text() + "on_failure: never\n")
    daemon.process.send_signal(signal.SIGHUP)
    notes = "\n".join(notes_until("READY=1"))
    assert re.search(r"RELOADING=1\nMONOTONIC_USEC=\d+\n.*STATUS=the old policy stays", notes, re.S)
    daemon.process.terminate()
    notes_until("STOPPING=1")
    lines = daemon.finish().stderr.splitlines()
    assert all(re.match("<[46]>(?!reknit:)", line) for line in lines)
    assert lines[-1].startswith("<4>the old policy stays")


def test_an_agent_runs_the_job_in_its_file_and_the_next_one_takes_it_over(launch, tmp_path_factory):
    text = f"script: {launch.script(ECHO)}\nargs: [--lr, 'a, b', '']\nevents: events.jsonl\n"
    config, state = launch.script(text, "job.yaml"), tmp_path_factory.mktemp("s")
    words = [REKNIT, "agent", "--config", config, "--state-dir", state, "--http", "off"]
    first = launch.command(*words, env={"NOTIFY_SOCKET": "@nobody"})
    first.said("up --lr a, b  None")
    first.process.terminate()
    assert first.process.wait(PATIENCE) == 0
    second = launch.command(*words, cwd=first.folder)
    wait_until(lambda: first.events("agent_back"), "the next agent")
    config.write_text(text + "max_restarts: 1\n")
    second.process.send_signal(signal.SIGHUP)
    wait_until(lambda: first.events("policy_reloaded"), "the reload")
    kill(first.events("worker_started")[0]["pid"])
    wait_until(lambda: first.stdout.count("up") == 2, "a restart that the new file allows")
    (first.folder / "stop").touch()
    assert second.finish().stdout == "" and first.leftovers() == []
    assert [len(first.events(kind)) for kind in ("started", "fault", "ended")] == [1, 1, 1]

    config.write_text("script: missing.py\n")
    assert "no missing.py here" in launch.command(REKNIT, "config", "check", config).finish().stdout
    assert "there is no script" in launch.command(*words).finish(2).stderr


def units_in(folder, *replacements):
    folder.mkdir(parents=True)
    for unit in (DEPLOY / "systemd").glob("*.service"):
        text = unit.read_text()
        for old, new in [("/opt/reknit/bin/reknit", REKNIT), *replacements]:
            text = text.replace(old, new)
        (folder / unit.name).write_text(text)
    return list(folder.iterdir())


@full
def test_systemd_finds_nothing_wrong_with_the_units(launch):
    verify = launch.command("systemd-analyze", "verify", *units_in(launch.folder / "units"))
    assert verify.finish().stderr == verify.stdout == ""
    text = (DEPLOY / "systemd/job.yaml").read_text().replace("/etc/reknit/", "")
    launch.secret("a secret for the tests alone", "secret")
    config = launch.script(text, "job.yaml")
    launch.command(REKNIT, "config", "check", config, cwd=launch.folder).finish()


@pytest.fixture
def control_group(launch):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"]
    own = re.search("^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.M)
    if not (roots and own and os.access(roots[0] / own[1], os.W_OK)):
        pytest.skip("systemd cannot run without a control group of its own")
    (group := roots[0] / own[1] / f"reknit-test-{uuid.uuid4().hex}").mkdir()
    yield group

    def is_empty():
        pids = [pid for file in group.rglob("cgroup.procs") for pid in file.read_text().split()]
        return not [kill(int(pid)) for pid in pids]

    wait_until(is_empty, "an empty group")
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)


@full
def test_under_systemd_the_agent_comes_and_goes_and_the_workers_stay(launch, control_group):
    """A user's manager, with a /run and a control group of its own. It has no other user to be."""
    log = launch.folder / "log"
    units = units_in(
        launch.folder / "units",
        ("User=reknit", f"StandardOutput=append:{log}"),
        ("/etc/reknit/", "/run/user/"),
        # The checkout may be in /tmp.
        ("PrivateTmp=yes", f"PrivateTmp=yes\nBindReadOnlyPaths={DEPLOY.parent}"),
        ("WatchdogSec=30s", "WatchdogSec=5s\nWatchdogSignal=SIGKILL"),
    )
    (units[0].parent / "default.target").write_text("[Unit]\nWants=reknit-runner.service\n")
    for needed in ("basic", "shutdown"):
        (units[0].parent / f"{needed}.target").write_text("[Unit]\nDescription=Nothing\n")
    launch.script("script: /run/user/script.py\nevents: events.jsonl\nhttp: off\n", "job.yaml")
    launch.script(ECHO)
    set_up = f"""
        mount -t tmpfs none /run; mount -t tmpfs none /sys/fs/cgroup
        mount -t cgroup2 none /sys/fs/cgroup
        mkdir -p /run/systemd/system /run/user; cp ../job.yaml ../script.py /run/user
        ln -s /run/user/systemd/inaccessible /run/systemd
        SYSTEMD_UNIT_PATH={units[0].parent} exec /lib/systemd/systemd --user --log-target=console
    """
    places = ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
    manager = launch.command(
        *("unshare", "--mount", "--cgroup", "sh", "-ec", set_up),
        env={"TMPDIR": "/tmp", **dict.fromkeys(places, "/run/user")},
        preexec_fn=lambda: (control_group / "cgroup.procs").write_text(str(os.getpid())),
    )

    def systemctl(*words):
        inside = [
            "nsenter",
            "-m",
            "-t",
            str(manager.process.pid),
            "env",
            "XDG_RUNTIME_DIR=/run/user",
        ]
        return subprocess.check_output([*inside, "systemctl", "--user", *words], text=True).strip()

    def events(kind):
        path = Path(f"/proc/{manager.process.pid}/root/run/user/reknit-job/events.jsonl")
        return [event for event in read_lines(path) if event["event"] == kind]

    def show(unit, name):
        return systemctl("show", f"reknit-{unit}", "-P", name)

    manager.until(lambda: log.exists() and "up None" in log.read_text(), "the worker")
    assert show("agent", "ActiveState") == "active" and "starts" in show("agent", "StatusText")
    systemctl("reload", "reknit-agent")
    manager.until(lambda: events("policy_reloaded"), "the reload")
    systemctl("restart", "reknit-agent")
    manager.until(lambda: events("agent_back"), "the agent's return")
    kill(int(show("agent", "MainPID")), signal.SIGSTOP)
    manager.until(lambda: len(events("agent_back")) == 2, "the watchdog")
    assert show("agent", "NRestarts") == "1" and len(events("worker_started")) == 1
    systemctl("stop", "reknit-runner")
    assert [end["exit_code"] for end in events("ended")] == [75] and not events("fault")
    systemctl("stop", "reknit-agent")
    assert show("runner", "Result") == show("agent", "Result") == "success"
