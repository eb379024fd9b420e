"""Jobs of several nodes on this machine: on loopback, or each in a network namespace of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import uuid

from harness import REKNIT, SCRIPTS, kill, read_lines, wait_until
from training import Trained

SECRET = "a secret for the tests alone"
_held_ports = []


def free_port():
    """Bound but not listening, so that the kernel gives it to nobody but a server that asks."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    _held_ports.append(held)
    return held.getsockname()[1]


def send(run, number):
    """Signals every process of a node, as a power cut or a frozen machine would hit them."""
    pids = run.processes()
    # Stopped first, so that none of them sees another die.
    for signal_number in (signal.SIGSTOP, number):
        for pid in pids:
            kill(pid, signal_number)


def power_off(run):
    send(run, signal.SIGKILL)
    run.process.wait()


def with_store(job):
    """Runs the store apart from the nodes, so that none of them is special."""
    store = job.command("store", "store", "--listen", job.endpoint)
    store.until(lambda: "listens at" in store.stderr, "the store's start")
    return store


class Cluster:
    """The nodes of one job. They share a working directory, as over a network file system."""

    def __init__(self, launch, nnodes, flags="", seats=1, network=None, endpoint=None):
        self.launch, self.seats, self.network = launch, seats, network
        self.folder = launch.folder / f"job-{uuid.uuid4().hex[:4]}"
        self.folder.mkdir()
        self.endpoint = endpoint or f"127.0.0.1:{free_port()}"
        meeting = f"--nnodes {nnodes} --rdzv-backend c10d --rdzv-endpoint {self.endpoint}"
        # On two cores, only a test that is about silence should count on a short time-out.
        self.flags = f"{meeting} --rdzv-id job --node-timeout 30s {flags}".split()
        self.program, self.nodes, self.all_runs = [], {}, []
        # For each node, a command that its own are run under.
        self.wrapper = {}

    def train(self, on_failure, **settings):
        self.flags += ["--on-failure", on_failure]
        settings = {"steps": None, "pause": 0.02, **settings}
        self.program = [SCRIPTS / "trainer.py", json.dumps(settings)]
        return self

    def script(self, source):
        self.program = [self.launch.script(source)]
        return self

    def command(self, name, *words, env=None):
        inside = [*(self.network.inside(name) if self.network else []), *self.wrapper.get(name, [])]
        events = self.launch.folder / f"run{len(self.launch.runs)}" / "events.jsonl"
        env = {
            "REKNIT_EVENTS": str(events),
            "REKNIT_STATE_DIR": str(self.folder / f"state-{name}"),
            "REKNIT_SECRET": SECRET,
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        return self.launch.command(*inside, REKNIT, *words, env=env, cwd=self.folder)

    def start(self, name, *flags, env=None):
        words = [
            "--nproc-per-node",
            self.seats,
            *self.flags,
            "--node-name",
            name,
            *flags,
            *self.program,
        ]
        self.nodes[name] = run = self.command(name, "run", *words, env=env)
        self.all_runs.append(run)
        return run

    def start_in_order(self, names):
        """The first hosts the store and leads. Seats go by name."""
        for name in names:
            self.start(name).until(lambda name=name: len(self[name].events()) > 3, "its hello")
        return self

    def start_apart(self, name, socket, *flags):
        """Gives the agent of a node whose runner is a process of its own."""
        settings = ["--socket", socket, "--node-name", name, *self.flags, *flags]
        if name not in self.nodes:
            words = ["--nproc-per-node", self.seats, "--agent", socket, *self.program]
            self.nodes[name] = self.command(name, "run", *words)
            self.all_runs.append(self[name])
        return self.command(name, "agent", *settings)

    def __getitem__(self, name):
        return self.nodes[name]

    def events(self, kind):
        """What any node has logged, each once."""
        found = {}
        for run in self.all_runs:
            seen = {}
            for event in run.events(kind):
                text = json.dumps({**event, "time": None})
                seen[text] = seen.get(text, 0) + 1
                found.setdefault((text, seen[text]), event)
        return sorted(found.values(), key=lambda event: event["time"])

    def event(self, kind, count=1):
        return wait_until(lambda: self.events(kind)[count - 1 :], f"{count} x {kind}")[0]

    def leader(self):
        logged = (event for run in self.all_runs for event in run.events("node_leads"))
        return max(logged, key=lambda event: event["time"])["node"]

    def new_processes(self, name):
        """The joiners on a node, but for those that replace one set aside inside job.run()."""
        faults = [fault for fault in self[name].events("fault") if fault["node"] == name]
        joiners = [event for event in self[name].events("worker_started") if event["joiner"]]
        return len(joiners) - sum(fault["cause"] == "stranded" for fault in faults)

    def tries(self):
        diaries = map(read_lines, self.folder.glob("diary-*.jsonl"))
        return [line for diary in diaries for line in diary if line.get("committed")]

    def trains_with(self, ranks):
        """Waits until a step that has not begun yet commits with this many ranks."""
        last = max((line["step"] for line in self.tries()), default=-1)
        wait_until(
            lambda: any(t["step"] > last + 2 and t["ranks"] == ranks for t in self.tries()),
            f"a step with {ranks} ranks",
            every=0.1,
        )

    def outlasts(self, seconds):
        """Waits until steps have kept committing for this long."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.trains_with(len(self.nodes) * self.seats)

    def finish(self, stop=True):
        if stop:
            (self.folder / "stop").touch()
        for run in self.nodes.values():
            if run.process.returncode is None:
                run.finish()
        trained = Trained(self)
        assert not {"restart", "stop"} & {event["action"] for event in self.events("decision")}
        trained.assert_no_step_was_lost(len(self.events("plan")))
        trained.assert_each_shard_counted_once()
        return trained


class Network:
    """Namespaces joined by a bridge, which is in one of its own. Nothing leads out of them."""

    def __init__(self, names):
        self.prefix = f"reknit-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self.names = list(names)
        self.ip("netns", "add", self.prefix)
        self.ip("-n", self.prefix, "link", "add", "hub", "up", "type", "bridge")
        for number, name in enumerate(self.names):
            space = f"{self.prefix}-{name}"
            self.ip("netns", "add", space)
            self.ip("-n", space, "link", "set", "lo", "up")
            wire = ["type", "veth", "peer", "name", "net", "netns", space]
            self.ip("-n", self.prefix, "link", "add", f"port{number}", "up", "master", "hub", *wire)
            self.ip("-n", space, "link", "set", "net", "up")
            self.ip("-n", space, "addr", "add", f"{self.address(name)}/24", "dev", "net")
            self.ip("-n", space, "addr", "add", f"{self.address6(name)}/64", "dev", "net", "nodad")

    def ip(self, *words):
        subprocess.run(["ip", *words], check=True)

    def address(self, name):
        return f"10.77.0.{self.names.index(name) + 1}"

    def address6(self, name):
        return f"fd77::{self.names.index(name) + 1}"

    def inside(self, name):
        return ["ip", "netns", "exec", f"{self.prefix}-{name}"]

    @contextlib.contextmanager
    def dropping(self, pairs):
        """Each pair is (from, to). The packets vanish where they arrive, so no sender is told."""
        for to in {to for _, to in pairs}:
            sources = ", ".join(self.address(source) for source, other in pairs if other == to)
            chain = f"type filter hook input priority 0; ip saddr {{ {sources} }} drop;"
            rules = f"table ip cut {{ chain input {{ {chain} }}; }}"
            subprocess.run([*self.inside(to), "nft", rules], check=True)
        yield
        for to in {to for _, to in pairs}:
            subprocess.run([*self.inside(to), "nft", "delete table ip cut"], check=True)

    def close(self):
        for space in [self.prefix, *(f"{self.prefix}-{name}" for name in self.names)]:
            subprocess.run(["ip", "netns", "delete", space], check=False)


class Etcd:
    """A member at each (namespace, address)."""

    def __init__(self, launch, places, network=None, scheme="http", flags=()):
        self.launch, self.network, self.flags = launch, network, flags
        self.places, self.members = places, {}
        self.clients = [f"{scheme}://{address}:{free_port()}" for _, address in places]
        self.peers = [f"http://{address}:{free_port()}" for _, address in places]
        self.endpoint = ",".join(self.clients)
        for number in range(len(places)):
            self.start(number)
        for run in self.members.values():
            run.until(lambda run=run: "serving" in run.stderr, "etcd's start")

    def start(self, number):
        client, peer = self.clients[number], self.peers[number]
        everyone = ",".join(f"m{at}={url}" for at, url in enumerate(self.peers))
        self.members[number] = self.launch.command(
            *(self.network.inside(self.places[number][0]) if self.network else []),
            *("etcd", "--name", f"m{number}", "--data-dir", self.launch.folder / f"etcd{number}"),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", everyone, *self.flags),
        )
