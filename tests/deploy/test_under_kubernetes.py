"""docs/guides/kubernetes.md, on a cluster of one machine."""

import json

import pytest
import yaml

from harness import wait_until
from machines import FOLDER, Machines, give_to_machines
from observing import Diary, commands

API = "10.96.0.1"
IMAGE = "localhost/reknit:0.1.0"
# The first three options are for a root that is none outside.
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
sandbox_image = "localhost/pause:latest"
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d"}
"""
ADDRESSES = {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "10.0.0.0/8"}]}
PODS = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "isGateway": True,
    "ipam": ADDRESSES,
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "failSwapOn": False,
    "failCgroupV1": False,
}
START = f"""
    cd /etc/kubernetes; ip address add {API}/32 dev lo
    openssl genrsa -out key 2048; echo admin,admin,1,system:masters >tokens
    start() {{ systemd-run --same-dir --unit $1 -p Delegate=yes /opt/cluster/bin/"$@"; }}
    systemctl start etcd containerd
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir . --secure-port 443 \\
        --advertise-address {API} --service-cluster-ip-range 10.96.0.0/24 --watch-cache=false \\
        --token-auth-file tokens --authorization-mode RBAC --service-account-issuer test \\
        --service-account-key-file key --service-account-signing-key-file key
    tar -C /images -c . | ctr --namespace k8s.io images import -
    kubectl config set-cluster it --server https://{API} --certificate-authority $PWD/apiserver.crt
    kubectl config set-credentials it --token admin
    kubectl config set-context it --cluster it --user it; kubectl config use-context it
    timeout 100 sh -c 'until kubectl get --raw /readyz; do sleep 1; done'
    start kube-controller-manager --kubeconfig ~/.kube/config --secure-port 0 \\
        --leader-elect=false --root-ca-file apiserver.crt
    start kube-scheduler --kubeconfig ~/.kube/config --secure-port 0 --leader-elect=false
    start kubelet --kubeconfig ~/.kube/config --config kubelet.json
    kubectl label namespace default pod-security.kubernetes.io/enforce=restricted
"""
VOLUME = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}


class Cluster:
    def __init__(self, machine):
        self.machine = machine

    def kubectl(self, words, text=""):
        return self.machine(f"kubectl {words}", text)

    def get(self, words):
        return json.loads(self.kubectl(f"get {words} -o json"))

    def create(self, kind, name, spec):
        thing = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.kubectl("create -f -", json.dumps(thing))

    def helm(self, verb, name, values):
        values = {"image": IMAGE, "agent": {"resources": {"requests": {"cpu": "100m"}}}} | values
        return self.machine(
            f"helm {verb} {name} /source/deploy/helm/reknit -f -", json.dumps(values)
        )

    def pods(self, job, phase="Running"):
        pods = self.get(f"pods -l job-name={job} --sort-by .metadata.name")["items"]
        return [pod for pod in pods if pod["status"]["phase"] == phase]

    def names(self, job):
        return [pod["metadata"]["name"] for pod in self.pods(job)]

    def exit_codes(self, job):
        states = (
            pod["status"]["containerStatuses"][0]["state"] for pod in self.pods(job, "Failed")
        )
        return sorted(state["terminated"]["exitCode"] for state in states)

    def status(self, pod):
        return json.loads(self.kubectl(f"exec {pod} -- reknit status --json"))

    def ends_as(self, job, condition):
        self.kubectl(f"wait job/{job} --for condition={condition} --timeout 5m")


@pytest.fixture(scope="module")
def machines():
    with Machines(["node"]) as machines:
        node = machines["node"]
        node.mounts["/images"] = FOLDER / "layout"
        node.mounts["/var/lib/containerd"] = give_to_machines(FOLDER / "containerd")
        node.mounts["/var/lib/kubelet"] = give_to_machines(node.folder / "kubelet")
        node.boot()
        node.write("/etc/containerd/config.toml", CONTAINERD)
        node.write("/etc/cni/net.d/pods.conf", json.dumps(PODS))
        node.write("/etc/kubernetes/kubelet.json", json.dumps(KUBELET))
        node(START)
        node.until("kubectl wait node/node --for condition=Ready && kubectl get sa default")
        cluster, size = Cluster(node), {"storage": "1Gi"}
        cluster.create(
            "PersistentVolume",
            "saved",
            VOLUME | {"capacity": size, "hostPath": {"path": "/shared"}},
        )
        cluster.create("PersistentVolumeClaim", "saved", VOLUME | {"resources": {"requests": size}})
        yield machines


@pytest.fixture
def cluster(machines):
    node = machines["node"]
    yield Cluster(node)
    print(node("kubectl get pods; kubectl get events | tail -n 40", check=False))
    print(node("kubectl logs -l job-name --all-containers --prefix --tail 40 2>&1", check=False))
    node("helm list --short | xargs -r helm uninstall --cascade foreground --wait")


def on_the_volume(script, **config):
    """The guide's values, on CPUs."""
    values = yaml.safe_load(commands("kubernetes", "Start a job", "yaml")[0])
    del values["image"], values["trainer"]["resources"]
    config = {"script": f"/saved/{script}", "nproc_per_node": 1, "node_timeout": "10s", **config}
    return values | {"nodes": 2, "spares": 0, "config": config}


def test_the_guides_first_job_completes(cluster):
    _, *lines, top = commands("kubernetes", "Start a job")[0].splitlines()
    assert top.endswith("reknit top")
    said = cluster.machine("\n".join(["cd /source", *lines]).replace("REGISTRY", "localhost"))
    cluster.ends_as("gpt", "Complete")
    assert "reknit:" in said and len(cluster.pods("gpt", "Succeeded")) == 2
    assert "step  180" in cluster.kubectl("logs -l job-name=gpt --tail -1")


def test_the_job_trains_through_each_fault_saves_when_suspended_and_completes(machines, cluster):
    diary, node, values = Diary(machines.shared), machines["node"], on_the_volume("train.py")
    cluster.helm("install", "gpt", values)
    pids = diary.trains_with(2)
    first, second = cluster.names("gpt")

    def count(pod, kind):
        logged = cluster.kubectl(f"exec {pod} -- reknit events --json").splitlines()
        return [json.loads(line)["event"] for line in logged].count(kind)

    def recovers(pod, fault):
        before = count(pod, "joined")
        fault()
        wait_until(lambda: count(pod, "joined") > before, "a joiner", every=1)
        return diary.trains_with(2)

    kill = f"exec {second} -- sh -c 'kill -KILL {pids[1]}'"
    pids_after = recovers(first, lambda: cluster.kubectl(kill))
    assert pids_after[0] == pids[0] and pids_after[1] != pids[1]

    # The leader's sidecar, so that the other agent takes over through the API server.
    statuses = {pod: cluster.status(pod) for pod in (first, second)}
    follower, leader = sorted(
        statuses, key=lambda pod: statuses[pod]["node"] == statuses[pod]["leader"]
    )
    agent = cluster.get(f"pod {leader}")["status"]["initContainerStatuses"][-1]["containerID"]
    crash = f"ctr --namespace k8s.io tasks kill --signal SIGKILL {agent.split('//')[1]}"
    assert recovers(follower, lambda: node(crash)) == pids_after
    assert cluster.status(leader)["leader"] == statuses[follower]["node"]

    record, secret = cluster.get("configmap gpt-ledger"), cluster.get("secret gpt")["data"]
    cluster.helm("upgrade", "gpt", values | {"annotations": {"upgraded": "yes"}})
    assert cluster.get("configmap gpt-ledger")["binaryData"] == record["binaryData"]
    # As Argo CD does it, with no look at the cluster.
    rendered = cluster.helm("template", "gpt", values)
    cluster.kubectl("apply --server-side --force-conflicts --field-manager helm -f -", rendered)
    assert cluster.get("configmap gpt-ledger")["binaryData"] == record["binaryData"]
    assert cluster.get("secret gpt")["data"] == secret

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        cluster.kubectl(f"create --raw {path} -f -", json.dumps(eviction))

    # More often than an index may fail, and the oldest pod each time.
    redone = diary.redone()
    for take in [lambda pod: cluster.kubectl(f"delete pod {pod}"), evict] * 2 + [evict]:
        leaver, stayer = cluster.names("gpt")
        recovers(stayer, lambda take=take, leaver=leaver: take(leaver))
    assert diary.redone() == redone
    assert [name.split("-")[1] for name in cluster.names("gpt")] == ["5", "6"]

    diary.begin_a_long_step()
    suspend, resume = commands("kubernetes", "Stop a job")
    node(suspend)
    node.until("[[ -z $(kubectl get pods -o name) ]]")
    diary.end_the_long_step()
    node(resume)
    diary.trains_with(2)
    diary.stop()
    cluster.ends_as("gpt", "Complete")
    diary.assert_each_step_counted_once()

    # Pods that start after the success train nothing.
    lines = diary.lines()
    cluster.kubectl("delete job gpt --cascade=foreground")
    cluster.kubectl("apply -f - -l app.kubernetes.io/name", rendered)
    cluster.ends_as("gpt", "Complete")
    assert diary.lines() == lines


def test_a_pod_that_is_refused_leaves_the_job_running(machines, cluster):
    (machines.shared / "idle.py").write_text(
        "import signal\nprint('up', flush=True)\nsignal.pause()"
    )
    values = on_the_volume("idle.py") | {"spares": 1}
    cluster.helm("install", "idle", values)
    cluster.machine.until("kubectl wait job/idle --for jsonpath={.status.ready}=3")
    cluster.machine.until("[[ $(kubectl logs -l job-name=idle --tail -1 | grep -cx up) == 2 ]]")
    names = cluster.names("idle")
    [spare] = [pod for pod in names if "up" not in cluster.kubectl(f"logs {pod}").splitlines()]
    cluster.helm("upgrade", "idle", values | {"config": values["config"] | {"max_restarts": 7}})
    cluster.kubectl(f"delete pod {spare}")
    wait_until(lambda: cluster.exit_codes("idle"), "the refusal", every=1)
    assert cluster.exit_codes("idle") == [1]
    cluster.helm("upgrade", "idle", values)
    cluster.machine.until("kubectl wait job/idle --for jsonpath={.status.ready}=3")
    assert set(names) - set(cluster.names("idle")) == {spare}


@pytest.mark.parametrize(("script", "codes"), [("fails.py", {1, 2}), ("missing.py", {2})])
def test_a_job_that_cannot_succeed_fails(machines, cluster, script, codes):
    (machines.shared / "fails.py").write_text("raise ValueError")
    cluster.helm("install", "bad", on_the_volume(script) | {"retriesPerIndex": 1})
    cluster.ends_as("bad", "Failed")
    assert set(cluster.exit_codes("bad")) == codes


def test_a_wrong_value_fails_a_new_job_but_not_one_that_is_running(machines, cluster):
    (machines.shared / "waits.py").write_text("import signal\nsignal.pause()")
    right, wrong = (on_the_volume("waits.py", node_timeout=it) for it in ("10s", "soon"))
    cluster.helm("install", "new", wrong)
    cluster.ends_as("new", "Failed")
    assert "node_timeout" in cluster.kubectl("logs job/new --all-containers --ignore-errors")

    cluster.helm("install", "old", right | {"spares": 1})
    all_ready = "kubectl wait job/old --for jsonpath={.status.ready}=3"
    cluster.machine.until(all_ready)
    cluster.helm("upgrade", "old", wrong | {"spares": 1})
    leaver, *stayers = cluster.names("old")
    cluster.kubectl(f"delete pod {leaver}")
    newest = "-l job-name=old,batch.kubernetes.io/job-completion-index=3"
    cluster.machine.until(f"kubectl logs {newest} -c agent | grep -q node_timeout")
    cluster.helm("upgrade", "old", right | {"spares": 1})
    cluster.machine.until(all_ready)
    assert set(stayers) < set(cluster.names("old"))


def test_the_image_can_compile(machines, cluster):
    source = "import torch\nprint(torch.compile(lambda x: x * 2 + 1)(torch.ones(1)).item())"
    (machines.shared / "compiles.py").write_text(source)
    cluster.helm("install", "compiles", on_the_volume("compiles.py") | {"nodes": 1})
    cluster.ends_as("compiles", "Complete")
    assert "3.0" in cluster.kubectl("logs job/compiles").splitlines()
