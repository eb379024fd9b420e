"""docs/guides/systemd.md, on two machines."""

import json

import pytest
import yaml

from harness import DEPLOY, wait_until
from machines import BOOT_ID, Machines
from observing import Diary, commands

EVENTS = "/var/lib/reknit-job/events.jsonl"


def test_a_machine_can_change_nothing_outside():
    with Machines(["a"]) as machines:
        a = machines["a"].boot()
        for path in ("/proc/sys/vm/overcommit_memory", "/proc/sysrq-trigger", "/source/README.md"):
            a(f"[[ ! -w {path} ]]")
        assert "sys_boot" not in a("setpriv --dump")
        assert a("ip route").split(" dev ")[::2] == ["10.77.0.0/24"]


@pytest.fixture
def machines():
    with Machines(["a", "b"]) as machines:
        once, install, start = commands("systemd", "Install the units")
        secret = once.removeprefix("make wheel\n").strip()
        job = yaml.safe_load((DEPLOY / "systemd/job.yaml").read_text())
        job |= {"script": "/shared/train.py", "args": [], "nproc_per_node": 1, "nnodes": 2}
        job |= {"rdzv_endpoint": "a:29400", "reboot_command": "systemctl reboot"}
        job |= {"max_reboots_at_once": 1, "node_timeout": "10s", "boot_id_file": BOOT_ID}
        for machine in machines.all.values():
            machine.boot().provide_pytorch("/opt/reknit")
            machine(
                f"cd /shared; [[ -e secret ]] || {{ cp -r /source/{{deploy,dist}} .; {secret}; }}"
            )
            machine(f"cd /shared; {install}")
            machine.write("/etc/reknit/job.yaml", yaml.safe_dump(job))
            machine.write(
                "/etc/systemd/system/reknit-runner.service.d/override.conf",
                "[Service]\nReadWritePaths=/shared\n",
            )
            machine("cp /shared/deploy/systemd/50-reknit-reboot.rules /etc/polkit-1/rules.d/")
            machine(start)
        yield machines


def events(machine, kind):
    logged = map(json.loads, machine(f"cat {EVENTS}").splitlines())
    return [event for event in logged if event["event"] == kind]


def test_the_job_trains_through_a_kill_a_restart_a_shutdown_and_a_reboot(machines):
    a, b, diary = machines["a"], machines["b"], Diary(machines.shared)
    pids = diary.trains_with(2)
    assert b(f"ps -o user= -p {pids[1]}") == "reknit"
    assert "2 of 2 ranks" in b("sudo reknit status")
    b(f"kill -KILL {pids[1]}")
    b.until("journalctl -u reknit-runner -p warning | grep -q 'killed by SIGKILL'")
    pids_after = diary.trains_with(2)
    assert pids_after[0] == pids[0] and pids_after[1] != pids[1]

    b("systemctl reload reknit-agent")
    wait_until(lambda: events(b, "policy_reloaded"), "the reload", every=0.5)
    b("systemctl restart reknit-agent")
    wait_until(lambda: events(b, "agent_back"), "the agent's return", every=0.5)
    assert diary.trains_with(2) == pids_after

    redone = diary.redone()
    b("systemctl stop reknit-runner")
    diary.trains_with(1)
    b("systemctl start reknit-runner")
    diary.trains_with(2)
    b("systemctl poweroff", check=False)
    wait_until(lambda: not b.is_on, "the shutdown")
    diary.trains_with(1)
    b.boot()
    diary.trains_with(2)
    assert diary.redone() == redone

    a("systemd-run reknit drill reboot --node b --yes")
    wait_until(lambda: not b.is_on, "the reboot")
    b.boot()
    assert diary.trains_with(2)[0] == pids[0]
    assert [event["node"] for event in events(a, "node_rebooted")] == ["b"]

    a("sudo reknit stop")
    for machine in (a, b):
        machine.until("[[ $(systemctl show reknit-runner -P ActiveState) == inactive ]]")
    assert events(a, "ended")[-1]["step_on_disk"] == diary.last_step() + 1
    diary.assert_each_step_counted_once()
