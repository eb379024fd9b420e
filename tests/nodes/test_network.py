"""Real training on nodes in network namespaces, with real partitions and a real etcd."""

import json
import signal
import ssl
import subprocess
import urllib.request
from datetime import datetime, timezone

import pytest

from cluster import Cluster, Etcd, Network, power_off, send
from harness import kill, wait_until

pytestmark = pytest.mark.full

MEMBERS = ["e0", "e1", "e2"]
FLAGS = "--node-timeout 1.8s --cool-down 1s"


@pytest.fixture
def network():
    network = Network(["a", "b", "c", *MEMBERS])
    yield network
    network.close()


class Drill:
    """Each fault must cost the job the nodes named, and end with the job whole again."""

    def __init__(self, job):
        self.job, self.last = job, ""
        job.trains_with(3)

    def loses(self, *names):
        def losses():
            logged = (event for run in self.job.all_runs for event in run.events("node_lost"))
            return [event for event in logged if event["time"] > self.last]

        event = wait_until(losses, f"the loss of {names}", every=0.05)[0]
        assert event["node"] in names, event
        return event["message"]

    def is_whole(self):
        self.job.trains_with(3)
        self.last = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    def others(self, name):
        return [other for other in "abc" if other != name]

    def kill(self, name):
        power_off(self.job[name])
        self.job.start(name)
        self.loses(name)
        self.is_whole()

    def freeze(self, name):
        send(self.job[name], signal.SIGSTOP)
        self.loses(name)
        send(self.job[name], signal.SIGCONT)
        self.is_whole()

    def partition(self, pairs, *names):
        with self.job.network.dropping(pairs):
            message = self.loses(*names)
        self.is_whole()
        return message

    def isolate(self, name, others):
        pairs = [pair for other in others for pair in [(name, other), (other, name)]]
        return self.partition(pairs, name)


def test_a_repair_on_etcd_is_exact_through_every_kind_of_fault(
    launch, network, fault_free, tmp_path_factory
):
    etcd = Etcd(launch, [(name, network.address(name)) for name in MEMBERS], network)
    flags = f"{FLAGS} --rdzv-backend etcd --during-reboot repair"
    job = Cluster(launch, 3, flags, network=network, endpoint=etcd.endpoint).train(
        "reboot", pause=0.05
    )
    drill = Drill(job.start_in_order("abc"))
    for name in "abc":
        drill.kill(name)
    starts = list(map(job.new_processes, "abc"))

    drill.freeze(job.leader())
    follower = drill.others(job.leader())[0]
    assert drill.isolate(follower, [*drill.others(follower), *MEMBERS]) == "fell silent"
    drill.isolate(job.leader(), [*drill.others(job.leader()), *MEMBERS])
    # A leader that still reaches the store must give way to the two that it cannot reach.
    drill.isolate(job.leader(), drill.others(job.leader()))
    follower = drill.others(job.leader())[0]
    drill.partition([(other, follower) for other in drill.others(follower)], follower)
    # The leader hears both of these. Only the first node has tunnels to both others.
    if job.leader() == "a":
        drill.freeze("a")
    first, second = drill.others(job.leader())
    assert "is cut off from" in drill.partition([(first, second)], first, second)
    assert list(map(job.new_processes, "abc")) == starts

    # The member that every agent talks to.
    power_off(etcd.members[0])
    drill.freeze(drill.others(job.leader())[0])
    for number in (1, 2):
        power_off(etcd.members[number])
    job.outlasts(30)
    for number in range(3):
        etcd.start(number)

    boot_id, asked = job.folder / "boot_id", job.folder / "asked"
    boot_id.write_text("first")
    reboot = ("--boot-id-file", boot_id, "--reboot-command", f"touch {asked}")
    socket = tmp_path_factory.mktemp("s") / "agent.sock"
    power_off(job.nodes.pop("c"))
    agent = job.start_apart("c", socket, *reboot)
    job.trains_with(3)
    kill(agent.process.pid)
    agent = job.start_apart("c", socket, *reboot)
    job.trains_with(3)
    kill(job["c"].pid(2))
    agent.until(asked.exists, "the reboot action")
    power_off(agent)
    power_off(job["c"])
    boot_id.write_text("second")
    job.start("c", *reboot)
    job.trains_with(3)

    trained = job.finish()
    assert trained.sizes() == [3]
    trained.assert_equals(fault_free(ranks=3, steps=trained.steps))


def test_the_embedded_store_and_a_scale_in_outlast_partitions(launch, network, fault_free):
    job = Cluster(launch, 3, FLAGS, network=network, endpoint=network.address("a")).train("auto")
    drill = Drill(job.start_in_order("abc"))
    for pairs in ([("a", "c"), ("b", "c"), ("c", "a"), ("c", "b")], [("c", "a")]):
        with network.dropping(pairs):
            drill.loses("c")
            job.trains_with(2)
        drill.is_whole()
    drill.kill("b")
    drill.kill("a")
    trained = job.finish()
    trained.assert_close_to(fault_free(ranks=3, steps=trained.steps))


@pytest.mark.parametrize("family", ["4", "6"])
def test_gloo_works_where_host_names_mislead(launch, network, family):
    """a's name is loopback to itself, b's resolves nowhere, and with "6" only IPv6 works."""
    job = Cluster(launch, 2, network=network, endpoint="a").script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print(total.item())
        dist.destroy_process_group()
    """)
    addresses = [network.address("a"), *[network.address6("a")] * (family == "6")]
    for name, known in [("a", ["127.0.1.1"]), ("b", addresses)]:
        hosts = launch.script("".join(f"{ip} a\n" for ip in known) + "127.0.0.1 localhost\n", name)
        # The name and the file change only inside namespaces of this node's own.
        prepare = f'hostname {name} && mount --bind {hosts} /etc/hosts && exec "$@"'
        job.wrapper[name] = ["unshare", "--uts", "--mount", "sh", "-c", prepare, "sh"]
        inside = ["-n", f"{network.prefix}-{name}"]
        network.ip(*inside, "link", "add", "aside", "up", "type", "bridge")
        network.ip(*inside, "addr", "add", "10.78.0.1/24", "dev", "aside")
        if family == "6":
            network.ip(*inside, "-4", "addr", "flush", "dev", "net")
    for run in job.start_in_order("ab").nodes.values():
        assert run.finish().stdout == "2.0\n"


def certificate(folder):
    """Writes a new one there, with its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-nodes", "-subj", "/O=test", "-newkey", "rsa:2048"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
            *("-keyout", key, "-out", cert),
        ],
        check=True,
    )
    return cert, key


def test_etcd_takes_tls_and_a_password_and_a_wrong_one_is_named(launch, tmp_path):
    cert, key = certificate(tmp_path)
    tls = ("--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert, "--client-cert-auth")
    etcd = Etcd(launch, [(None, "127.0.0.1")], scheme="https", flags=tls)
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    for path, body in [
        ("user/add", {"name": "root", "password": "right"}),
        ("role/add", {"name": "root"}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("enable", {}),
    ]:
        opener.open(f"{etcd.endpoint}/v3/auth/{path}", json.dumps(body).encode()).close()

    job = Cluster(launch, 2, "--rdzv-backend etcd --max-restarts 1", endpoint=etcd.endpoint)
    job.script(
        "import os, signal\nprint('try', os.environ['TORCHELASTIC_RESTART_COUNT'])\nsignal.pause()"
    )
    right, wrong = launch.secret("root:right\n", "right"), launch.secret("root:wrong\n", "wrong")
    files = ("--etcd-ca", cert, "--rdzv-conf", f"cert={cert},key={key}")
    assert "check --etcd-ca" in job.start("a").finish(2).stderr
    assert "check --etcd-auth-file" in job.start("a", *files).finish(2).stderr
    assert (
        "invalid user ID or password"
        in job.start("a", *files, "--etcd-auth-file", wrong).finish(2).stderr
    )
    for name in "ab":
        job.start(name, *files, "--etcd-auth-file", right)
    job["b"].said("try 0")
    # It forgets its tokens, and the watches break.
    power_off(etcd.members[0])
    etcd.start(0)
    kill(job["b"].pid(1))
    job["a"].said("try 1")


def test_a_member_of_etcd_with_a_bad_certificate_is_passed_over_and_a_rotated_one_is_read(
    launch, tmp_path
):
    cert, key = certificate(tmp_path)
    tls = ("--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert, "--client-cert-auth")
    etcd = Etcd(launch, [(None, "127.0.0.1")], scheme="https", flags=tls)
    # The same server, under a name that its certificate lacks.
    misnamed = etcd.endpoint.replace("127.0.0.1", "localhost")
    flags = f"--rdzv-backend etcd --max-restarts 1 --etcd-ca {cert} --etcd-cert {cert}"
    flags += f" --etcd-key {key}"
    job = Cluster(launch, 2, flags, endpoint=f"{misnamed},{etcd.endpoint}")
    job.script("import signal\nprint('up', flush=True)\nsignal.pause()")
    for node in [job.start("a"), job.start("b")]:
        node.said("up")

    power_off(etcd.members[0])
    certificate(tmp_path)
    etcd.start(0)
    kill(job["b"].pid(1))
    job["a"].said("up", 2)
