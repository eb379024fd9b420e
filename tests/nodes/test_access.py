"""Who may join a job, and what others can read of it."""

import os
import sys

import pytest

from cluster import Cluster, Network, free_port
from harness import REKNIT

IDLE = "import signal\nprint('up')\nsignal.pause()\n"


def test_nodes_that_share_a_home_need_no_set_up_and_a_stranger_is_told_what_to_copy(
    launch, tmp_path
):
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"

    def node(home, more=""):
        return launch(
            IDLE, ranks=1, flags=f"{flags} {more}", env={"XDG_CONFIG_HOME": str(tmp_path / home)}
        )

    ours = [node("ours"), node("ours")]
    for run in ours:
        run.said("up")
    secret = tmp_path / "ours/reknit/secret"
    assert secret.stat().st_mode & 0o777 == 0o600
    error = node("theirs").finish(2).stderr
    assert "it has another secret" in error and str(tmp_path / "theirs/reknit/secret") in error
    said = lambda: [run.stderr for run in ours if "is refused" in run.stderr]  # noqa: E731
    assert f"{secret}; copy one node's file" in ours[0].until(said, "the host's word")[0]
    assert "it has a secret, and this node has none" in node("ours", "--insecure").finish(2).stderr
    secret.chmod(0o644)
    assert f"chmod 600 {secret}" in node("ours").finish(2).stderr
    assert not any(run.events("fault") for run in ours)


@pytest.mark.full
def test_tensors_and_objects_between_machines_are_encrypted_unless_all_turn_that_off(launch):
    script = """
        import reknit, torch.distributed as dist
        dist.init_process_group("reknit")
        dist.all_gather_object([None] * 2, "confidential" * 100)
    """
    sniffer = """
        import socket
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        print("listening", flush=True)
        while b"the end" not in (packet := tap.recv(1 << 16)):
            if b"confidential" in packet:
                print("seen", flush=True)
    """
    end = (
        "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'the end', ('10.77.0.1', 9))"
    )
    network = Network("ab")
    try:
        for flags, is_seen in (("", False), ("--no-encrypt-data", True)):
            tap = launch.command(
                *network.inside("a"), sys.executable, launch.script(sniffer, "tap.py")
            )
            tap.said("listening")
            job = Cluster(launch, 2, flags, network=network, endpoint="10.77.0.1:29400").script(
                script
            )
            for run in [job.start(name) for name in "ab"]:
                run.finish()
            launch.command(*network.inside("b"), sys.executable, "-c", end).finish()
            assert ("seen" in tap.finish().stdout) == is_seen
    finally:
        network.close()


@pytest.mark.full
@pytest.mark.parametrize(("flag", "status"), [("", "403"), ("--public-status", "200")])
def test_status_is_not_served_to_other_machines_unless_that_is_asked_for(launch, flag, status):
    ask = """
        import http.client
        for path in ("/healthz", "/status"):
            (client := http.client.HTTPConnection("10.77.0.1", 9477)).request("GET", path)
            print(client.getresponse().status)
    """
    network = Network("ab")
    try:
        flags = ["--http", "10.77.0.1:9477", *flag.split()]
        launch.command(*network.inside("a"), REKNIT, "run", *flags, launch.script(IDLE)).said("up")
        asked = launch.command(*network.inside("b"), sys.executable, launch.script(ask, "ask.py"))
        assert asked.finish().stdout.split() == ["200", status]
    finally:
        network.close()


@pytest.mark.full
def test_root_may_open_a_secret_to_the_jobs_group_and_log_files_are_private(launch):
    (secret := launch.script("x" * 32, "secret")).chmod(0o640)
    os.chown(secret, 0, 65534)
    run = launch("pass\n", ranks=1, flags=f"--secret-file {secret} -r 3").finish()
    assert [it.stat().st_mode & 0o777 for it in run.tmp.glob("reknit-logs-*/*")] == [0o700]


@pytest.mark.full
def test_status_is_not_served_to_another_user_of_the_node(launch):
    ask = """
        import http.client, os, sys
        for user in (0, 65534):
            os.setuid(user)
            client = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
            client.request("GET", "/status")
            print(client.getresponse().status)
    """
    port = free_port()
    launch.command(REKNIT, "run", "--http", port, launch.script(IDLE)).said("up")
    asked = launch.command(sys.executable, launch.script(ask, "ask.py"), port)
    assert asked.finish().stdout.split() == ["200", "403"]
