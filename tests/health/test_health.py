"""The sources of a node's health, its check, and what is done about a node that is ill."""

import http.server
import json
import signal
import subprocess
import sys
import threading

import pytest

from cluster import Cluster, Network, power_off
from harness import FIXTURES, PATIENT, REKNIT, ROOT, kill

full = pytest.mark.full
IDLE = "import signal\nprint('up')\nsignal.pause()\n"


def check(launch, config="", code=0, **options):
    path = launch.script(config, "node.yaml")
    run = launch.command(REKNIT, "check", "--json", "--config", path, **options).finish(code)
    found = json.loads(run.stdout)
    assert found["passed"] == (code == 0)
    return {row["name"]: (row["result"], row["message"]) for row in found["checks"]}


def test_sources_that_are_absent_are_skipped_and_listed(launch, tmp_path):
    rows = check(launch, f"kernel_log: off\nsysfs: {tmp_path}\nmin_free_disk: 1000000T\n")
    assert rows["kernel_log"] == ("skipped", "--kernel-log is off")
    assert rows["infiniband"] == ("skipped", f"{tmp_path}/class/infiniband has no ports")
    assert rows["system"][0] == "warning" and "left on the disk" in rows["system"][1]
    assert rows["sums"] == ("passed", None)
    sources = launch("pass\n", ranks=1, flags="--kernel-log off").finish().event("health_sources")
    assert "system" in sources["present"] and "kernel_log" in sources["absent"]
    error = launch("pass\n", flags="--kernel-log missing.log").finish(2).stderr
    assert "--kernel-log: cannot read missing.log" in error


def test_each_probe_says_why_it_has_failed_and_leaves_no_process(launch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:]))
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        config = f"""
            probes:
              - {{name: good, command: "sleep 600 & yes | head -c 9000000"}}
              - {{name: bad, command: "echo first; echo no disk >&2; exit 4"}}
              - {{name: stuck, command: "sleep 600 | cat", timeout: 200ms, failures: 1}}
              - {{name: flaky, command: "test -e seen || ! touch seen"}}
              - {{name: up, url: "{url}/204"}}
              - {{name: down, url: "{url}/503", needs: look}}
        """
        rows = check(launch, config, code=1)
        server.shutdown()
    assert rows["probe good"] == rows["probe flaky"] == rows["probe up"] == ("passed", None)
    assert rows["probe bad"] == ("failed", 'probe "bad" has exited with code 4: no disk')
    assert rows["probe stuck"] == ("failed", 'probe "stuck" has not ended within 200 ms')
    assert rows["probe down"] == (
        "warning",
        'probe "down" was answered with 503 Service Unavailable',
    )


def test_the_only_node_of_a_job_does_not_start_if_it_fails_its_check(launch):
    config = launch.script("probes: [{name: disk, command: 'false'}]", "node.yaml")
    run = launch(IDLE, flags=f"--config {config}").finish(1)
    assert 'failed its check: probe "disk" has exited with code 1' in run.stderr
    assert run.events("worker_started") == []


def test_a_node_that_ails_during_a_restart_stays_if_the_job_needs_it(launch):
    config = """
        probes: [{command: test ! -e broken, every: 100ms, failures: 1}]
        rules: [{cause: exited, action: restart, backoff: 1s}]
    """
    script = "import os\nif not os.path.exists('broken'): open('broken', 'w'); os._exit(1)\n" + IDLE
    run = launch(script, ranks=1, flags=f"--max-restarts 1 --config {launch.script(config, 'c')}")
    run.said("up")
    assert run.event("warning")["needs"] == "quarantine" and not run.events("node_quarantined")


def test_an_xid_replaces_the_worker_that_it_has_hit(launch, tmp_path):
    (tmp_path / "kern.log").touch()
    flags = f"--kernel-log kern.log --events {tmp_path}/run0/events.jsonl"
    run = launch(PATIENT, "xid", 1, ranks=2, flags=flags, cwd=tmp_path)
    run.event("joined")
    (fault,) = run.events("fault")
    assert (fault["seat"], fault["xid"], fault["needs"]) == (1, 31, "new_process")
    with open(tmp_path / "kern.log", "a") as log:
        log.writelines(f"NVRM: Xid (PCI:0): {xid}, pid=1 \x1b[2J\n" for xid in (43, 8, 68, 69, 79))
    warning = run.event("warning", 4)
    of_other_jobs = [(e["xid"], e["decision"]["wanted"]) for e in run.events("warning")[:3]]
    assert of_other_jobs == [(8, "report"), (68, "report"), (69, "report")]
    assert (warning["xid"], warning["decision"]["wanted"]) == (79, "report")
    assert "no worker uses that device" in warning["message"]
    run.until(lambda: "training goes on" in run.stderr, "the warning")
    assert "\x1b" not in run.stderr and len(run.events("fault")) == 1


@full
def test_nvml_and_infiniband_tell_of_what_goes_wrong(launch, tmp_path):
    library = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run([*library, FIXTURES / "nvml.c"], check=True)
    ports = [
        launch.script(state, f"class/infiniband/mlx5_{n}/ports/1/state")
        for n, state in enumerate(["4: ACTIVE\n", "1: DOWN\n"])
    ]
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    for number in (0, 2):
        launch.script(f"mlx5_{number}\n", f"class/infiniband_verbs/uverbs{number}/ibdev")
    unused = launch.script("4: ACTIVE\n", "class/infiniband/mlx5_2/ports/1/state")
    user = "devices = open('nvidia0', 'w'), open('uverbs0', 'w')\n" + IDLE
    run = launch(user, ranks=1, flags=f"--kernel-log off --sysfs {tmp_path}", env=env)
    run.said("up")
    illnesses = [
        (run.folder / "hot", "", "look", "GPU 0 is slowed down"),
        (run.folder / "ecc", "", "look", "uncorrected memory error"),
        (unused, "1: DOWN\n", "look", "mlx5_2 port 1 was active, and is DOWN; no worker uses"),
        (ports[0], "1: DOWN\n", "quarantine", "mlx5_0 port 1 was active, and is DOWN"),
        (run.folder / "xid", "48", "reset", "Xid 48, which needs a reset"),
        (run.folder / "lost", "", "reboot", "GPU 0 is lost"),
    ]
    for number, (file, text, needs, message) in enumerate(illnesses, 1):
        file.write_text(text)
        warning = run.event("warning", number)
        assert warning["needs"] == needs and message in warning["message"]
    assert "GPU 0 is lost" in launch("pass\n", ranks=1, env=env, cwd=run.folder).finish().stderr
    assert check(launch, code=1, env=env, cwd=run.folder)["nvml"][0] == "failed"
    rows = check(launch, env={**env, "CUDA_VISIBLE_DEVICES": ""})
    assert (rows["nvml"], rows["gpus"]) == (("passed", None), ("skipped", "PyTorch finds no GPU"))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=full), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_healthy_device_passes_its_test(launch, device):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    launch.command(
        sys.executable, ROOT / "agent/node/src/health/_reknit_devices.py", device
    ).finish()


@full
def test_a_node_whose_probe_fails_is_in_quarantine_until_it_passes(launch):
    job = Cluster(launch, 3, "--cool-down 500ms").train("auto").start_in_order("ab")
    config = launch.script("probes: [{command: test ! -e broken, every: 100ms}]", "c.yaml")
    job.start("c", "--config", config)
    job.trains_with(3)
    (job.folder / "broken").touch()
    job.trains_with(2)
    assert [job.event("node_quarantined", n)["for_ms"] for n in (1, 2)] == [500, 1000]
    (job.folder / "broken").unlink()
    job.trains_with(3)
    job.finish()
    assert [event["node"] for event in job.events("node_passed")] == ["c"]
    assert [(e["action"], e["rule"]) for e in job.events("decision")] == [
        ("quarantine", "unfit node")
    ]


@full
def test_a_node_that_keeps_failing_is_repaired_rebooted_and_set_aside_while_steps_commit(launch):
    job = Cluster(launch, 3, "--cool-down 1s").train("auto").start_in_order("ab")
    boot_id, asked = job.folder / "boot_id", job.folder / "asked"
    boot_id.write_text("first")
    flags = ("--boot-id-file", boot_id, "--reboot-command", f"touch {asked}")
    job.start("c", *flags)
    for crashes in range(1, 6):
        job.trains_with(3)
        kill(job["c"].pid(2), signal.SIGSEGV)
        if job["a"].event("decision", crashes)["action"] == "reboot":
            job["c"].until(asked.exists, "the reboot action")
            power_off(job["c"])
            job.trains_with(2)
            boot_id.write_text("second")
            job.start("c", *flags)
        if crashes < 5:
            job["a"].event("joined", crashes)
    job.trains_with(2)
    trained = job.finish()
    assert job["a"].actions() == ["auto", "auto", "reboot", "quarantine", "give-up"]
    story = [
        e["event"]
        for e in job["a"].events()
        if e.get("node") == "c" and e["event"].startswith("node_")
    ]
    assert story == [
        "node_rebooted",
        "node_seated",
        "node_quarantined",
        "node_passed",
        "node_seated",
        "node_barred",
    ]
    assert trained.sizes()[-1] == 2
    assert [len(job[name].events("worker_started")) for name in "ab"] == [1, 1]

    replay = launch.command(REKNIT, "explain", "--json", job["a"].folder / "events.jsonl").finish()
    faults = json.loads(replay.stdout)["faults"]
    assert [fault["decision"]["action"] for fault in faults] == job["a"].actions()


@full
def test_the_pair_test_finds_one_bad_node_of_six(launch):
    network = Network("abcdef")
    try:
        job = Cluster(launch, 6, "--check-timeout 3s", network=network, endpoint="10.77.0.1:29400")

        def check_all():
            return [
                job.command(n, "check", "--json", *job.flags, "--node-name", n)
                for n in network.names
            ]

        for run in check_all():
            assert json.loads(run.finish().stdout)["pairs"] == {"good": 6, "bad": [], "unknown": []}
        # As with a wrong MTU: its heartbeats pass, and tensors do not.
        chain = "type filter hook input priority 0; ip length > 1400 drop;"
        rules = f"table ip t {{ chain input {{ {chain} }}; }}"
        subprocess.run([*network.inside("d"), "nft", rules], check=True)
        for run in check_all():
            pairs = json.loads(run.finish(1).stdout)["pairs"]
            assert (pairs["good"], [bad["node"] for bad in pairs["bad"]]) == (5, ["d"])
            assert "1 of 6 nodes failed the check" in run.stderr
    finally:
        network.close()


@full
def test_after_a_fault_that_names_no_culprit_the_nodes_are_tested_in_pairs(launch):
    script = """
        import os, signal
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if os.environ["RANK"] == "1":
                raise RuntimeError("Timed out waiting 1800000ms for recv operation to complete")
            signal.pause()
    """
    job = Cluster(launch, 3, "--max-restarts 1").script(script)
    for run in [job.start(name) for name in "abc"]:
        run.finish()
    assert [(event["good"], event["bad"]) for event in job.events("nodes_tested")] == [(3, [])]
