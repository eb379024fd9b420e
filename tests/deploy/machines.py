"""Machines for the tests: containers that boot Debian with systemd as init.

Each has its own users, processes, mounts, network, host name and control groups. Its root is an
ordinary user outside, so the kernel refuses whatever would reach this machine: a sysctl, a mount, a
firewall rule, a reboot. Its network leads only to the other machines of its test.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

from cluster import Network
from harness import BIN, ROOT, wait_until

FOLDER = Path(os.environ.get("DEPLOY_DIR", "/var/tmp/reknit-deploy"))
# The user outside who is root inside.
FIRST_USER, USERS = 1 << 30, 1 << 16
# Containers share the kernel's boot id, so each boot writes one of its own here.
BOOT_ID = "/run/boot-id"
PATH = "/usr/local/bin:/usr/bin:/usr/sbin:/opt/cluster/bin"


def give_to_machines(folder):
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, FIRST_USER, FIRST_USER)
    return folder


def control_groups(pid):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for _, top, kind, options, *_ in mounts:
            is_v1 = kind == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
            if is_v1 if controllers else kind == "cgroup2":
                yield Path(top + path)


class Machines:
    """The machines of one test. All have the checkout at /source, and write to one /shared."""

    def __init__(self, names):
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=FOLDER))
        self.folder.chmod(0o755)
        self.shared = give_to_machines(self.folder / "shared")
        self.shared.chmod(0o777)
        shutil.copy(Path(__file__).with_name("train.py"), self.shared)
        self.network = Network([])
        self.addresses = {name: f"10.77.0.{at + 1}" for at, name in enumerate(names)}
        self.all = {name: Machine(self, name) for name in names}

    def __getitem__(self, name):
        return self.all[name]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in self.all.values():
            if machine.is_on:
                print(machine("journalctl --no-pager -n 60", check=False))
            machine.power_off()
        self.network.close()
        shutil.rmtree(self.folder)


class Machine:
    def __init__(self, machines, name):
        self.machines, self.name, self.folder = machines, name, machines.folder / name
        self.address, self.id = machines.addresses[name], f"reknit-{uuid.uuid4().hex[:8]}"
        self.init = None
        # Only a folder that was given to the machines can be written to.
        self.mounts = {
            "/shared": machines.shared,
            "/source": ROOT,
            "/opt/pytorch": FOLDER / "pytorch",
            "/opt/cluster": BIN.parent / "cluster",
        }
        for part in ("upper", "upper/etc", "work", "rootfs"):
            give_to_machines(self.folder / part)
        hosts = "".join(f"{address} {name}\n" for name, address in machines.addresses.items())
        (self.folder / "upper/etc/hosts").write_text(f"127.0.0.1 localhost\n{hosts}")

    def runc(self, *words):
        return ["runc", "--root", self.folder / "runc", *words]

    def describe(self):
        def mount(path, kind, *options, source=None):
            return {"destination": path, "type": kind, "source": source or kind, "options": options}

        mounts = [
            mount("/proc", "proc"),
            mount("/sys", "sysfs"),
            mount("/sys/fs/cgroup", "cgroup"),
            *(mount(path, "tmpfs", "mode=755") for path in ("/dev", "/run")),
            mount("/dev/pts", "devpts", "newinstance", "ptmxmode=0666"),
            mount("/dev/shm", "tmpfs", "mode=1777"),
            *(mount(path, "bind", "rbind", source=str(it)) for path, it in self.mounts.items()),
        ]
        # They count only in its own namespaces.
        names = subprocess.check_output(["setpriv", "--list-caps"], text=True).split()
        rights = [f"CAP_{name.upper()}" for name in names if name != "sys_boot"]
        users = [{"containerID": 0, "hostID": FIRST_USER, "size": USERS}]
        spaces = ("user", "pid", "mount", "network", "uts", "ipc", "cgroup")
        return {
            "ociVersion": "1.0.2",
            "hostname": self.name,
            "root": {"path": "rootfs"},
            "mounts": mounts,
            "process": {
                "args": [
                    "sh",
                    "-ec",
                    f"cat /proc/sys/kernel/random/uuid >{BOOT_ID}; exec /sbin/init",
                ],
                "cwd": "/",
                "env": [f"PATH={PATH}", "HOME=/root", "container=other"],
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), rights),
            },
            "linux": {
                "namespaces": [{"type": kind} for kind in spaces],
                "uidMappings": users,
                "gidMappings": users,
                "cgroupsPath": self.id,
            },
        }

    def boot(self):
        self.power_off()
        (self.folder / "config.json").write_text(json.dumps(self.describe()))
        script = f"""
            mount -t overlay -o lowerdir={FOLDER}/machine,upperdir=upper,workdir=work none rootfs
            "$@" create --pid-file pid {self.id} </dev/null >console 2>&1 || ! cat console
        """
        in_own_mounts = ["unshare", "--mount", "sh", "-ec", script, "sh", *self.runc()]
        subprocess.run(in_own_mounts, cwd=self.folder, check=True)
        pid = (self.folder / "pid").read_text()
        self.init = os.pidfd_open(int(pid))
        for group in control_groups(pid):
            assert group.name == self.id
            for path in [group, *group.iterdir()]:
                os.chown(path, FIRST_USER, FIRST_USER)
        network, port = self.machines.network, f"port{pid}"
        wire = ["type", "veth", "peer", "name", "net", "netns", pid]
        network.ip("-n", network.prefix, "link", "add", port, "up", "master", "hub", *wire)
        for words in (f"addr add {self.address}/24 dev net", "link set net up"):
            subprocess.run(["nsenter", "--target", pid, "--net", "ip", *words.split()], check=True)
        subprocess.run(self.runc("start", self.id), check=True)
        self.until("[[ $(systemctl is-system-running --wait) =~ running|degraded ]]")
        return self

    @property
    def is_on(self):
        return self.init is not None and not select.select([self.init], [], [], 0)[0]

    def power_off(self):
        """Pulls its cable first, so that the others get no word from its kernel."""
        if self.is_on:
            self("ip link set net down")
            signal.pidfd_send_signal(self.init, signal.SIGKILL)
            wait_until(lambda: not self.is_on, f"the end of {self.name}")
        if self.init is not None:
            os.close(self.init)
            self.init = None
            subprocess.run(self.runc("delete", "--force", self.id), check=True)

    def run(self, script, text=""):
        command = self.runc("exec", self.id, "bash", "-ec", script)
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=900)

    def __call__(self, script, text="", check=True):
        """Runs commands as root, and gives their output."""
        done = self.run(script, text)
        assert done.returncode == 0 or not check, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def until(self, script):
        wait_until(lambda: self.run(script).returncode == 0, script, patience=300, every=0.5)

    def write(self, path, text):
        self(f"install -Dm644 <(cat) {path}", text)

    def provide_pytorch(self, venv):
        """Lets pip find it installed, since the machine can download nothing."""
        self.write(f"{venv}/lib/python3.11/site-packages/pytorch.pth", "/opt/pytorch\n")
