"""The Helm chart, and the examples for Kubeflow and Slurm, on stand-ins. See tests/deploy."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from cluster import Network, free_port
from harness import BIN, DEPLOY, ROOT, read_lines, wait_until
from kubernetes import NAMESPACE, Kubernetes, render

full = pytest.mark.full

TRAINER = """
    import json, os, time, torch, reknit
    torch.distributed.init_process_group("reknit")
    job = reknit.Job({"model": torch.nn.Identity()})
    for step in job.steps(None):
        with step:
            time.sleep(0.05)
            for _ in step.shards():
                step.mean("stop", os.path.exists("stop"))
        if job.seat == 0:
            print(json.dumps({"step": step.index, "committed": step.committed}), flush=True)
        if step.committed and step.means["stop"]:
            break
"""
SIZE = "import os\nprint('rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])\n"


@pytest.fixture
def kubernetes(launch):
    network = Network(["api", "n0", "n1", "n2", "n3"])
    try:
        yield Kubernetes(launch, network)
    finally:
        network.close()


@full
def test_the_charts_pods_train_through_a_kill_a_deletion_and_a_reboot(launch, kubernetes):
    kubectl, work = kubernetes.kubectl, launch.folder
    stores = [{"etcdEndpoints": ["a:2379"]}, {"statefulSet": True}]
    for values in [{}, {"nodes": 1}, *({"spares": 1, "store": store} for store in stores)]:
        kubectl("apply", "--dry-run=server", "-f", "-", text=render("other", **values))
    values = {"labels": {"a": "b"}, "runtimeClassName": "nvidia", "hostNetwork": True}
    unrestricted = render("other", trainer={"capabilities": ["IPC_LOCK"]}, **values)
    kubectl("apply", "--dry-run=server", "-n", "default", "-f", "-", text=unrestricted)
    for wrong in [
        {"saveSeconds": "2m"},
        {"node": 4},
        {"minNodes": 3},
        {"config": {"rdzv_id": "A"}},
    ]:
        with pytest.raises(subprocess.CalledProcessError):
            render("other", **wrong)
    config = {"script": str(launch.script(TRAINER)), "nproc_per_node": 1, "node_timeout": "30s"}
    config |= {"termination_log": "/run/reknit/last-word", "events": "/run/reknit/events.jsonl"}
    kubectl("apply", "-f", "-", text=render("gpt", config=config, reboot=True))
    account = f"--as=system:serviceaccount:{NAMESPACE}:gpt"
    for beyond in (
        "get secrets",
        "get secrets/gpt-config",
        "create configmaps",
        "delete pods",
        "list pods",
        "get nodes",
        "create pods -n default",
    ):
        assert kubectl("auth", "can-i", *beyond.split(), account, check=False) == "no"

    first, second = (kubernetes.schedule(at, f"n{at}").start(work) for at in (0, 1))
    assert not first.containers["settings"].finish().stderr
    for pod in (first, second):
        agent = pod.containers["agent"]
        agent.until(lambda agent=agent: "cannot be watched" in agent.stderr, "a refused token")
        pod.rotate_token()
    trainer = first.containers["trainer"]
    trainer.until(trainer.printed, "a step")
    for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
        sidecar = first.pod["spec"]["initContainers"][-1]
        address = f"{first.address}:{sidecar['ports'][0]['containerPort']}"
        code = f"import http.client as h; c = h.HTTPConnection('{address}'); "
        code += (
            f"c.request('GET', '{sidecar[kind]['httpGet']['path']}'); print(c.getresponse().status)"
        )
        assert second.execute(sys.executable, "-c", code).finish().stdout == "200\n"

    def drill(*words):
        return first.execute(BIN / "reknit", "drill", *words, "--yes", "--expect-size", "same")

    def replace(pod, index):
        assert "stopped on this node by SIGTERM" in pod.finish(75)
        (pod := kubernetes.schedule(index, f"n{index}")).rotate_token()
        return pod.start(work)

    def logged(kind):
        return [e for e in read_lines(first.folder / "shared/events.jsonl") if e["event"] == kind]

    drill("kill", "--node", "n1/1").finish()
    redone = [line for line in trainer.printed() if not line["committed"]]
    kubectl("delete", "pod", second.name, "--wait=false")
    third = replace(second, 2)
    wait_until(lambda: logged("joined")[1:], "the new pod's entry")
    assert [line for line in trainer.printed() if not line["committed"]] == redone

    reboot = drill("reboot", "--node", "n2/2", "--expect-action", "reboot")
    fourth = replace(third, 3)
    reboot.finish()
    assert kubernetes.get("node", "n2")["metadata"]["labels"] == {"reknit/needs-reboot": "true"}
    (work / "stop").touch()
    assert first.finish(0) == fourth.finish(0) == "the job has succeeded\n"
    steps = [line["step"] for line in trainer.printed() if line["committed"]]
    assert steps == list(range(len(steps)))
    events = kubernetes.get("events", "--field-selector", "source=reknit")["items"]
    told = [(event["reason"], event["type"], event["involvedObject"]["name"]) for event in events]
    assert told.count(("Fault", "Warning", second.name)) == 1
    assert ("NodeDraining", "Normal", second.name) in told
    kubectl("wait", "job/gpt", "--for", "condition=SuccessCriteriaMet", "--timeout", "3m")


@full
def test_the_chart_passes_its_values_on_and_keeps_a_webhooks_url_in_a_secret():
    def objects(**values):
        return {it["kind"]: it for it in yaml.safe_load_all(render("gpt", **values)) if it}

    def trainer(**values):
        return objects(**values)["Job"]["spec"]["template"]["spec"]["containers"][0]

    assert "t0ken" not in render("gpt", config={"webhook": "http://localhost/t0ken"})
    assert trainer()["resources"] == {"requests": {"memory": "2Gi"}}
    own = {"resources": {"limits": {"memory": "9Gi"}}, "capabilities": ["IPC_LOCK"]}
    assert trainer(trainer=own)["resources"] == own["resources"]
    assert trainer(trainer=own)["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    shm = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}
    own = objects(trainer=shm, volumes=[{"name": "shm", "emptyDir": {"sizeLimit": "1Gi"}}])
    assert json.dumps(own["Job"]).count('"name": "shm"') == 2 and "/dev/shm" in str(trainer())
    render("gpt", podSecurityContext={"runAsUser": 0, "runAsNonRoot": False})
    for wrong in {"podSecurityContext": {"runAsUser": 0}}, {"trainer": {"resources": {"cpu": 1}}}:
        with pytest.raises(subprocess.CalledProcessError):
            render("gpt", **wrong)
    marks = {"labels": {"a": "1"}, "annotations": {"b": "2"}, "podAnnotations": {"c": "3"}}
    job = objects(runtimeClassName="nvidia", hostNetwork=True, **marks)["Job"]
    pod = job["spec"]["template"]
    assert job["metadata"]["labels"]["a"] == pod["metadata"]["labels"]["a"] == "1"
    assert (job["metadata"]["annotations"], pod["metadata"]["annotations"]["c"]) == (
        {"b": "2"},
        "3",
    )
    assert (pod["spec"]["runtimeClassName"], pod["spec"]["hostNetwork"]) == ("nvidia", True)
    keys = json.loads((ROOT / "docs/config.schema.json").read_text())["properties"]
    assert (DEPLOY / "helm/reknit/config-keys.txt").read_text().split() == sorted(keys)
    for wrong in ({"max_restart": 3}, {"nnodes": 4}, {"nproc-per-node": 1}, {"rdzv_id": "a..b"}):
        with pytest.raises(subprocess.CalledProcessError):
            render("gpt", config=wrong)
    # As after `helm upgrade --reuse-values` from a chart that lacked them.
    assert "NetworkPolicy" in objects(**dict.fromkeys([*marks, "networkPolicy"]))
    assert "StatefulSet" not in objects() and "NetworkPolicy" in objects()


def test_the_command_for_kubeflow_meets_by_the_variables_that_it_sets(launch):
    _, job = yaml.safe_load_all((DEPLOY / "kubeflow/trainjob.yaml").read_text())
    name, *words, _ = job["spec"]["trainer"]["command"]
    words.append(launch.script(SIZE))
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_ADDR": "localhost"}
    env |= {"PET_MASTER_PORT": str(free_port())}
    runs = [launch.command(BIN / name, *words, env=env | {"PET_NODE_RANK": n}) for n in "01"]
    assert [run.finish().stdout for run in runs] == ["rank 0 of 2\n", "rank 1 of 2\n"]


def test_the_batch_script_needs_no_address(launch):
    """`srun` and `hostname` are stand-ins, so this tries the script and not Slurm."""
    srun = """\
        #!/bin/bash
        while [[ $1 == -* ]]; do shift; done
        SLURMD_NODENAME=a "$@" & SLURMD_NODENAME=b "$@" && wait $!
    """
    for name, text in {"srun": srun, "hostname": "#!/bin/sh\necho localhost\n"}.items():
        launch.script(text, f"bin/{name}").chmod(0o755)
    env = {"PATH": f"{launch.folder / 'bin'}:{BIN}:{os.environ['PATH']}"}
    env |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "a"}
    words = ["bash", DEPLOY / "slurm/train.sbatch", "--nproc-per-node", 1, launch.script(SIZE)]
    run = launch.command(*words, env=env).finish()
    assert "rank 0 of 2" in run.stdout and "rank 1 of 2" in run.stdout
    assert "no secret" not in run.stderr and len(list(run.folder.glob("events-*"))) == 2
