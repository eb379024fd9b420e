"""A real API server and Job controller in a network of the test's own, and a stand-in for the
kubelet that runs each container of a pod in PID and mount namespaces of its own."""

import base64
import json
import re
import subprocess

import yaml

from cluster import Etcd
from harness import BIN, DEPLOY, wait_until

NAMESPACE = "training"
PORT = 6443


def render(name, **values):
    command = ["helm", "template", name, DEPLOY / "helm/reknit", "-n", NAMESPACE, "-f", "-"]
    return subprocess.check_output(command, input=json.dumps(values), text=True)


class Kubernetes:
    def __init__(self, launch, network):
        self.launch, self.network, self.folder = launch, network, launch.folder / "kubernetes"
        self.folder.mkdir()
        self.address, key = network.address("api"), self.folder / "key.pem"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True)
        (tokens := self.folder / "tokens.csv").write_text("admin,admin,1,system:masters\n")
        etcd = Etcd(launch, [("api", "127.0.0.1")], network)
        server = self.run(
            *("kube-apiserver", "--etcd-servers", etcd.endpoint, "--cert-dir", self.folder),
            *("--advertise-address", self.address, "--secure-port", PORT, "--watch-cache=false"),
            *("--token-auth-file", tokens, "--authorization-mode", "RBAC"),
            *("--service-account-key-file", key, "--service-account-signing-key-file", key),
            *("--service-account-issuer", "test", "--service-cluster-ip-range", "10.78.0.0/24"),
        )
        self.ca, self.config = self.folder / "apiserver.crt", self.folder / "config"
        cluster = {
            "server": f"https://{self.address}:{PORT}",
            "certificate-authority": str(self.ca),
        }
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        parts = {"cluster": cluster, "context": context, "user": {"token": "admin"}}
        config = {f"{kind}s": [{"name": "it", kind: part}] for kind, part in parts.items()}
        self.config.write_text(yaml.safe_dump(config | {"current-context": "it"}))
        is_ready = lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok"  # noqa: E731
        wait_until(lambda: server.process.poll() is not None or is_ready(), "the API", every=1)
        self.run(
            *("kube-controller-manager", "--kubeconfig", self.config, "--secure-port", 0),
            *("--controllers", "job", "--leader-elect=false"),
        )
        self.kubectl("create", "namespace", NAMESPACE)
        self.kubectl(
            "label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted"
        )

    def run(self, *words):
        return self.launch.command(*self.network.inside("api"), *words)

    def kubectl(self, *words, text=None, check=True):
        flags = ["--kubeconfig", self.config, "--cache-dir", self.folder / "cache"]
        command = [*self.network.inside("api"), "kubectl", *flags, *words]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert not check or (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout.strip()

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def create(self, kind, name, **rest):
        thing = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **rest}
        self.kubectl("create", "-f", "-", text=json.dumps(thing))

    def schedule(self, index, node):
        """Binds the pod that the Job's controller has made for this index to a new node."""

        def waiting():
            pods = self.get("pods", "-l", f"batch.kubernetes.io/job-completion-index={index}")
            return [pod for pod in pods["items"] if "nodeName" not in pod["spec"]]

        name = wait_until(waiting, f"a pod for index {index}", every=0.5)[0]["metadata"]["name"]
        self.create("Node", node)
        self.create("Binding", name, target={"kind": "Node", "name": node})
        return Pod(self, self.get("pod", name), node)


class Pod:
    """`place` is its network namespace."""

    def __init__(self, kubernetes, pod, place):
        self.kubernetes, self.pod, self.place = kubernetes, pod, place
        self.name, self.folder = pod["metadata"].get("name"), kubernetes.folder / place
        self.address, self.containers = kubernetes.network.address(place), {}
        for volume in pod["spec"].get("volumes", []):
            (folder := self.folder / volume["name"]).mkdir(parents=True)
            if secret := volume.get("secret"):
                for name, text in kubernetes.get("secret", secret["secretName"])["data"].items():
                    (folder / name).write_bytes(base64.b64decode(text))
            elif "projected" in volume:
                (folder / "ca.crt").write_text(kubernetes.ca.read_text())
                (folder / "token").write_text("expired")

    def rotate_token(self):
        bound = ["--bound-object-kind", "Pod", "--bound-object-name", self.name]
        account = self.pod["spec"]["serviceAccountName"]
        (self.folder / "token/token").write_text(
            self.kubernetes.kubectl("create", "token", account, *bound)
        )

    def value(self, variable):
        source = variable.get("valueFrom", {})
        if "fieldRef" not in source:
            return variable["value"]
        found = self.pod | {"status": {"podIP": self.address}}
        for quoted, plain in re.findall(r"\['(.*?)'\]|(\w+)", source["fieldRef"]["fieldPath"]):
            found = found[quoted or plain]
        return found

    def start(self, cwd):
        spec, kubernetes = self.pod["spec"], self.kubernetes
        api = {"KUBERNETES_SERVICE_HOST": kubernetes.address, "KUBERNETES_SERVICE_PORT": str(PORT)}
        for container in spec.get("initContainers", []) + spec["containers"]:
            env = api | {it["name"]: self.value(it) for it in container.get("env", [])}
            words = "\0".join(container["command"] + container.get("args", []))
            command = re.sub(r"\$\((\w+)\)", lambda it, env=env: env[it[1]], words)
            # What it writes to these two stays in its own mount namespace.
            lines = ["mount -t tmpfs none /run"]
            for top in ("/etc", "/var/lib"):
                layers = f"lowerdir={top},upperdir=/run{top}/up,workdir=/run{top}/work"
                lines += [
                    f"mkdir -p /run{top}/up /run{top}/work",
                    f"mount -t overlay -o {layers} none {top}",
                ]
            for mount in container["volumeMounts"]:
                (folder := self.folder / mount["name"]).mkdir(parents=True, exist_ok=True)
                lines += [
                    f"mkdir -p {mount['mountPath']}",
                    f"mount --bind {folder} {mount['mountPath']}",
                ]
            script = "\n".join([*lines, f'PATH={BIN}:$PATH exec "$@"'])
            self.containers[container["name"]] = kubernetes.launch.command(
                *kubernetes.network.inside(self.place),
                *(
                    "unshare",
                    "--mount",
                    "--pid",
                    "--fork",
                    "--mount-proc",
                    "sh",
                    "-ec",
                    script,
                    "sh",
                ),
                *command.split("\0"),
                env=env,
                cwd=cwd,
            )
        return self

    def execute(self, *words):
        return self.kubernetes.launch.command(*self.kubernetes.network.inside(self.place), *words)

    def finish(self, code):
        """Waits for both containers, tells the API server, and gives the termination message."""
        self.containers["trainer"].finish(code)
        self.containers["agent"].finish(0)
        ended = [{"name": "trainer", "state": {"terminated": {"exitCode": code}}}]
        phase = "Failed" if code else "Succeeded"
        status = json.dumps({"status": {"phase": phase, "containerStatuses": ended}})
        self.kubernetes.kubectl("patch", "pod", self.name, "--subresource", "status", "-p", status)
        return (self.folder / "shared/last-word").read_text()
