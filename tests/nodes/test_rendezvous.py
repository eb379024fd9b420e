"""How nodes meet and part, with scripts that have no Job, and mostly no PyTorch."""

import contextlib
import http.server
import json
import signal
import socket
import threading
from pathlib import Path

import pytest

from cluster import SECRET, Cluster, free_port, power_off
from harness import BIN, REKNIT, SCRIPTS, kill

full = pytest.mark.full

NAMES = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_RANK"
SHOW = f"""
    import json, os
    names = "{NAMES} ROLE_WORLD_SIZE MASTER_ADDR TORCHELASTIC_RUN_ID".split()
    os.write(1, json.dumps({{name: os.environ[name] for name in names}}).encode() + b"\\n")
"""
# It says where it stands, and ends when there is a file named "stop".
WAIT = """
    import os, time
    assert "REKNIT_SECRET" not in os.environ
    print("up {RANK}/{WORLD_SIZE} try {TORCHELASTIC_RESTART_COUNT}".format(**os.environ))
    while not os.path.exists("stop"):
        time.sleep(0.01)
"""


def finish(job):
    (job.folder / "stop").touch()
    return [run.finish() for run in job.nodes.values() if run.process.returncode is None]


def listening(run):
    """The addresses at which a node's processes listen, as /proc writes them."""
    links = set()
    for fd in (fd for pid in run.processes() for fd in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(FileNotFoundError):
            links.add(str(fd.readlink()))
    tables = [Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links
    ]


@full
def test_static_nodes_of_different_sizes_get_torchruns_environment(launch):
    script = launch.script(SHOW)

    def shown(*command):
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        runs = [
            launch.command(
                *command, *meeting, f"--node-rank={n}", f"--nproc-per-node={2 - n}", script
            )
            for n in (1, 0)
        ]
        return [sorted(run.finish().stdout.splitlines()) for run in runs]

    assert shown(REKNIT, "run") == shown(BIN / "torchrun")


def test_nodes_meet_in_any_order_and_a_job_without_a_secret_is_warned_once(launch):
    flags = f"--insecure --nnodes 2 --master-port {free_port()} --node-rank"
    second = launch(SHOW, ranks=1, flags=f"{flags} 1")
    second.until(lambda: "waiting for the store at 127.0.0.1" in second.stderr, "its wait")
    first = launch(SHOW, ranks=2, flags=f"{flags} 0")
    assert json.loads(second.finish().stdout)["RANK"] == "2"
    assert first.finish().stderr.count("no secret") == second.stderr.count("no secret") == 1


def test_a_spare_replaces_a_node_and_all_share_one_count_of_restarts(launch):
    job = Cluster(launch, 3, "--max-restarts 2").script(WAIT).start_in_order("abc")
    job["c"].said("up 2/3 try 0")
    job.start("d").event("node_spare")
    power_off(job["b"])
    job["d"].said("up 1/3 try 1")
    job["c"].said("up 2/3 try 1")
    kill(job["c"].pid(2))
    job["a"].said("up 0/3 try 2")
    kill(job["a"].pid(0))
    for name in "acd":
        report = job[name].finish(1).stderr
        assert (
            "root cause: rank 0 (a, pid" in report and "--max-restarts 2 allows no more" in report
        )


def test_a_script_without_a_job_starts_again_for_free_when_nodes_come_and_go(launch):
    job = Cluster(launch, "1:2", "--rdzv-conf last_call_timeout=0").script(WAIT)
    job.start("a").said("up 0/1 try 0")
    for count in (1, 2):
        job.start("b").said("up 1/2 try 0")
        job["b"].process.terminate()
        job["b"].finish(75)
        job["a"].said("up 0/1 try 0", count + 1)
    job.start("b").said("up 1/2")
    job.start("c").event("node_spare")
    assert len(finish(job)) == 3 and job["c"].stdout == ""


def test_the_drain_of_a_leader_spends_no_restart(launch):
    job = Cluster(launch, 2, "--rdzv-conf is_host=0").script(WAIT)
    job.command("store", "store", "--listen", job.endpoint)
    job.start_in_order("ab")["a"].said("up 0/2")
    # As a supervisor does that signals every process of a service.
    for pid in (job["a"].process.pid, job["a"].event("started")["pid"]):
        kill(pid, signal.SIGTERM)
    job["a"].finish(75)
    job.start("c").said("up 0/2 try 0")
    finish(job)


def test_the_drain_of_the_last_node_that_still_runs_stops_the_job(launch):
    job = Cluster(launch, 2).script(
        "import os, signal\nos.environ['RANK'] == '0' or signal.pause()"
    )
    first = job.start_in_order("ab")["a"].event("worker_started")["pid"]
    job["a"].until(lambda: not Path(f"/proc/{first}").exists(), "rank 0's end")
    job["b"].event("worker_started")
    job["b"].process.terminate()
    job["b"].finish(75)
    assert len(job["a"].finish(75).events("plan")) == 1


@pytest.mark.parametrize(("number", "names"), [(signal.SIGTERM, "abc"), (signal.SIGUSR1, "b")])
def test_a_signal_to_all_nodes_or_a_warning_to_one_reaches_every_worker(launch, number, names):
    job = Cluster(launch, 3, "--signals-to-handle SIGTERM,SIGUSR1").script(f"""
        import signal, sys
        signal.signal({int(number)}, lambda *_: sys.exit(print("saved")))
        print("up")
        signal.pause()
    """)
    for run in job.start_in_order("abc").nodes.values():
        run.said("up")
    for name in names:
        job[name].process.send_signal(number)
    assert [job[name].finish(75).stdout for name in "abc"] == ["up\nsaved\n"] * 3


def test_too_few_nodes_end_at_the_deadline_and_the_same_name_can_be_run_again(launch):
    job = Cluster(launch, 2, "--rdzv-conf is_host=0").script(WAIT)
    store = job.command("store", "store", "--listen", job.endpoint)
    alone = job.start("a", "--rdzv-conf", "is_host=0,join_timeout=1").finish(1)
    assert "only 1 of the 2 nodes" in alone.stderr
    # The first run is killed, so the store still holds its plan.
    for run in job.start_in_order("ab").nodes.values():
        run.said("up")
    power_off(store)
    for name in "ab":
        power_off(job[name])
    job.command("store", "store", "--listen", job.endpoint)
    job.start("a")
    job.start("b").said("up 1/2 try 0")
    assert len(finish(job)) == 2


def test_a_job_that_has_succeeded_is_not_run_again(launch, tmp_path_factory):
    job = Cluster(launch, "1:2", "--rdzv-conf is_host=0,last_call_timeout=0").script(SHOW)
    store = job.command("store", "store", "--listen", job.endpoint)
    assert job.start("a").finish().stdout
    assert "to begin anew, give another --rdzv-id" in job.start("a").finish(2).stderr
    for _ in range(2):
        assert job.start("a", "--rdzv-id", "none").finish().stdout

    # A supervised node notes the end, so after a reboot it needs no store to know.
    for name in ("late", "late"):
        job.nodes.pop(name, None)
        agent = job.start_apart(name, tmp_path_factory.mktemp("s") / "agent.sock")
        run = job[name].finish()
        assert run.stdout == "" and "job job has already succeeded" in run.stderr
        power_off(store)
        power_off(agent)


def test_a_node_that_does_not_fit_is_refused_and_the_job_is_not_disturbed(launch):
    job = Cluster(launch, 2).script(WAIT).start_in_order("ab")
    job["b"].said("up")
    for flags, env, reason in [
        ((), {"REKNIT_SECRET": SECRET.upper()}, "it has another secret"),
        (("--max-restarts", 1), {}, "has --max-restarts 1, but node a has no --max-restarts;"),
        (("--node-name", "a"), {}, "is named a too"),
        (("--node-name", "b"), {}, "is named b too"),
        (("--local-addr", "192.0.2.1"), {}, "is no address of this node"),
    ]:
        assert reason in job.start("c", *flags, env=env).finish(2).stderr
    with socket.create_connection(job.endpoint.split(":")) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n" + b"\xff" * 64)
    finish(job)
    assert job.events("fault") == []


def test_another_program_on_the_stores_port_is_named(launch, controller):
    job = Cluster(launch, 2, endpoint=controller[0].removeprefix("http://")).script(WAIT)
    assert "another program has port" in job.start("a").finish(2).stderr


def test_a_host_that_returns_with_a_wrong_flag_keeps_the_journal(launch):
    job = Cluster(launch, 3, "--max-restarts 1").script(WAIT).start_in_order("abc")
    job["c"].said("up")
    power_off(job["a"])
    wrong = job.start("a", "--max-restarts", 2)
    assert "--max-restarts" in wrong.finish(2).stderr
    job.start("a").said("up 0/3 try 1")
    finish(job)


def test_a_node_listens_only_at_its_local_addr(launch):
    job = Cluster(launch, 2).script(WAIT)
    job.start_in_order("b")
    job.start("a", "--local-addr", "127.0.0.9").said("up 0/2")
    assert set(listening(job["a"])) == {"0900007F"}
    finish(job)


@pytest.fixture
def controller():
    """System 1 says nothing of itself. The others list what they allow, in Redfish's two ways."""
    requests = []

    def system(**action):
        return {"Actions": {"#ComputerSystem.Reset": action}}

    resources = {
        "/cycles": system(target="/cycle", **{"@Redfish.ActionInfo": "/info"}),
        "/info": {"Parameters": [{"Name": "ResetType", "AllowableValues": ["On", "PowerCycle"]}]},
        "/only-off": system(**{"ResetType@Redfish.AllowableValues": ["On", "ForceOff"]}),
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in resources else 404)
            self.end_headers()
            self.wfile.write(json.dumps(resources.get(self.path)).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(403 if "no" in self.path else 204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_reboot_goes_to_redfish_or_a_webhook_and_one_that_fails_is_repaired_in_place(
    launch, controller
):
    url, requests = controller
    job = Cluster(launch, 4, "--on-failure reboot --max-restarts 9").script(WAIT)
    job.start_in_order("a")
    (job.folder / "login").write_bytes(b"root:calvin\r\n")
    (job.folder / "token").write_text("t0ken\n")
    for name in ("login", "token"):
        (job.folder / name).chmod(0o600)
    job.start("b", "--reboot-command", "exit 3")
    job.start("c", "--reboot-webhook", f"{url}/no", "--reboot-auth-file", "token")
    job.start(
        "d", "--reboot-redfish", f"{url}/redfish/v1/Systems/1/", "--reboot-auth-file", "login"
    )
    for seat, name in enumerate("abcd"):
        job[name].said(f"try {seat}")
        kill(job[name].pid(seat))
    job["d"].until(lambda: len(requests) == 2, "the requests")

    assert "node a has no reboot action" in job.event("decision")["reason"]
    assert [event["message"] for event in job.events("reboot_failed")] == [
        "its command exited with code 3",
        "its request was answered with 403 Forbidden",
    ]
    webhook = {"version": 1, "action": "reboot", "job": "job", "node": "c"}
    assert requests == [
        ("/no", "Bearer t0ken", webhook | {"host": socket.gethostname()}),
        (
            "/redfish/v1/Systems/1/Actions/ComputerSystem.Reset",
            "Basic cm9vdDpjYWx2aW4=",
            {"ResetType": "ForceRestart"},
        ),
    ]
    [note] = job.folder.glob("state-*/reboot-*.json")
    assert note.parent.name == "state-d" and json.loads(note.read_text())["block"] == 3


def test_redfish_is_asked_only_for_a_restart_that_it_allows(launch, controller):
    url, requests = controller
    job = Cluster(launch, 3, "--on-failure reboot --max-restarts 9").script(WAIT)
    job.start_in_order("a")
    job.start("b", "--reboot-redfish", f"{url}/only-off")
    job.start("c", "--reboot-redfish", f"{url}/cycles")
    for tries, name in enumerate("bc"):
        job[name].said(f"try {tries}")
        kill(job[name].pid(tries + 1))
    assert job["c"].until(lambda: requests, "it") == [("/cycle", None, {"ResetType": "PowerCycle"})]
    assert 'allows no restart, only ["On","ForceOff"]' in job.event("reboot_failed")["message"]


def test_with_retries_the_exit_code_is_2_only_if_the_whole_job_should_end(launch):
    job = Cluster(launch, 2, "--pod-retries 1/1").script(WAIT)
    job.start_in_order("a")
    assert "the leader refuses" in job.start("b", "--max-restarts", 7).finish(1).stderr
    job.start("b", "--pod-retries", "0/1").said("up")
    kill(job["b"].pid(1))
    job["b"].finish(1)
    assert "no retry left" in job["a"].finish(2).stderr


@full
def test_every_collective_is_right_across_nodes_and_through_tls(launch):
    job = Cluster(launch, 2, "--encrypt-data")
    job.program = [SCRIPTS / "collectives.py"]
    runs = [job.start("a"), job.start("b", "--nproc-per-node", 2)]
    assert [run.finish().stdout.count("of 3 is done") for run in runs] == [1, 2]


@full
def test_the_rank_that_raised_is_the_root_cause_on_every_node(launch):
    job = Cluster(launch, 2).script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        assert dist.get_rank() == 0, "only on this rank"
        dist.all_reduce(torch.ones(1))
    """)
    for run in job.start_in_order("ab").nodes.values():
        assert "root cause: rank 1 (b, pid" in run.finish(1).stderr
    assert "Node b shows its last output" in job["a"].stderr
