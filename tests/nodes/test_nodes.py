"""Real training on several nodes, through the faults that need no network of their own."""

import signal

import pytest

from cluster import Cluster, power_off, send, with_store
from harness import kill

full = pytest.mark.full


def test_a_repair_is_exact_through_lost_nodes_leaders_and_agents(launch, tmp_path_factory):
    job = Cluster(launch, 3, "--rdzv-conf is_host=0", seats=2).train("repair")
    with_store(job)
    job.start_in_order("ab")
    socket = tmp_path_factory.mktemp("s") / "agent.sock"
    agent = job.start_apart("c", socket)
    job.trains_with(6)

    # An agent alone: its workers keep their processes.
    kill(agent.process.pid)
    assert job.event("node_lost")["seats"] == [4, 5]
    agent = job.start_apart("c", socket)
    job.trains_with(6)
    assert job.new_processes("c") == 0

    # The leader's node, with rank 0, while a spare waits.
    job.start("d").event("node_spare")
    power_off(job["a"])
    assert job.event("node_seated", 2)["node"] == "d"
    job.trains_with(6)

    # A worker, and then the new leader in the middle of that recovery.
    leader, decisions = job.leader(), len(job["b"].events("decision"))
    kill(job["c"].pid(4))
    job["b"].event("decision", decisions + 1)
    if leader == "c":
        power_off(agent)
        job.start_apart("c", socket)
    else:
        power_off(job[leader])
        job.start(leader)
    job.trains_with(6)

    trained = job.finish()
    assert trained.sizes() == [6]
    assert job.new_processes("c") == 1
    fault_free = Cluster(launch, 3, seats=2).train("stop", steps=trained.steps, pause=0)
    trained.assert_equals(fault_free.start_in_order("abc").finish(stop=False))


def test_training_goes_on_through_a_frozen_node_and_the_stores_host(launch):
    job = Cluster(launch, 3, "--node-timeout 1.8s").train("auto").start_in_order("abc")
    job.trains_with(3)

    send(job["c"], signal.SIGSTOP)
    assert job.event("node_lost")["message"] == "fell silent"
    job.trains_with(2)
    send(job["c"], signal.SIGCONT)
    job.trains_with(3)

    power_off(job["a"])
    job["b"].until(lambda: "is away" in job["b"].stderr, "word of the store")
    job.start("a")
    job.trains_with(3)
    job.finish()
    assert len(job["b"].events("worker_started")) == 1
    assert list(job.folder.glob("state-*/*")) == []


def test_a_node_reboots_and_the_weights_are_those_of_a_run_without_faults(launch, fault_free):
    job = Cluster(launch, 3, "--during-reboot repair").train("reboot").start_in_order("ab")
    boot_id, asked = job.folder / "boot_id", job.folder / "asked"
    boot_id.write_text("first")
    # The stand-in only leaves word. The test then ends the node, as the reboot would.
    flags = ("--boot-id-file", boot_id, "--reboot-command", f'echo "$REKNIT_REBOOT_NODE" > {asked}')
    job.start("c", *flags)
    job.trains_with(3)
    kill(job["c"].pid(2))
    job["c"].until(lambda: asked.exists() and asked.read_text() == "c\n", "the reboot action")
    power_off(job["c"])
    decision = job.event("decision")
    assert (decision["action"], decision["node"], decision["meanwhile"]) == (
        "reboot",
        "c",
        "repair",
    )

    assert "told to reboot and has not yet" in job.start("c", *flags).finish(2).stderr
    boot_id.write_text("second")
    job.start("c", *flags)
    job.trains_with(3)
    trained = job.finish()
    assert "has passed its check" in job["c"].stderr
    assert trained.sizes() == [3] and list(job.folder.glob("state-c/*")) == []
    trained.assert_equals(fault_free(ranks=3, steps=trained.steps))


def test_training_goes_on_while_the_store_is_away_for_half_a_minute(launch):
    job = Cluster(launch, 3, "--rdzv-conf is_host=0").train("auto")
    store = with_store(job)
    job.start_in_order("abc").trains_with(3)
    power_off(store)
    job.outlasts(30)
    kill(job["b"].pid(1))
    job.event("decision")
    assert len(job.events("plan")) == 1
    with_store(job)
    job.event("joined")
    job.finish()


@full
def test_the_job_grows_and_shrinks_by_nodes_and_loses_no_step_to_it(launch):
    job = Cluster(launch, "2:3", "--rdzv-conf last_call_timeout=0.1").train("auto")
    job.start_in_order("ab").trains_with(2)
    for _ in range(3):
        job.start("c")
        job.trains_with(3)
        job["c"].process.terminate()
        assert "this node has left the job" in job["c"].finish(75).stderr
        job.trains_with(2)
    job.start("c")
    job.trains_with(3)
    job.start("d").event("node_spare")
    job.start("e").event("node_spare")

    # The leader leaves, and its store stays.
    job["a"].process.terminate()
    job["a"].until(lambda: "serves the store" in job["a"].stderr, "its drain")
    job.event("joined", 5)
    host = job.nodes.pop("a")
    trained = job.finish()
    host.finish(75)
    assert job.events("fault") == [] and all(line["committed"] for line in trained.tries())
    seats = {member["node"]: member["seat"] for member in job.events("plan")[-1]["members"]}
    assert seats == {"d": 0, "b": 1, "c": 2}
    assert job["e"].events("worker_started") == []


@full
@pytest.mark.soak
def test_a_node_that_keeps_being_lost_cools_down_and_one_that_stays_away_is_given_up(launch):
    job = Cluster(launch, 2, "--cool-down 1s --join-timeout 20s").train("repair")
    job.start_in_order("ab")
    for _ in range(3):
        job.trains_with(2)
        power_off(job["b"])
        job.start("b")
    job.trains_with(2)
    assert len(job.events("node_cooling_down")) == 1
    power_off(job["b"])
    assert job.event("node_given_up")["seats"] == [1]
    job.trains_with(1)
    assert job.finish().sizes() == [2, 1]


@full
def test_training_goes_on_for_as_long_as_the_stores_host_takes_to_reboot(launch):
    job = Cluster(launch, 2, "--store-timeout 3s").train("reboot")
    boot_id, asked = job.folder / "boot_id", job.folder / "asked"
    boot_id.write_text("first")
    flags = ("--boot-id-file", boot_id, "--reboot-command", f"touch {asked}")
    job.start("a", *flags).event("waiting")
    job.start("b")
    job.trains_with(2)
    kill(job["a"].pid(0))
    job["a"].until(asked.exists, "the reboot action")
    # As init does when the machine goes down.
    job["a"].process.terminate()
    job.nodes.pop("a").finish(75)
    job.outlasts(4)
    boot_id.write_text("second")
    job.start("a", *flags)
    job.trains_with(2)
    job.finish()


@full
def test_without_the_stores_host_the_job_stops_and_says_what_would_help(launch):
    job = Cluster(launch, 3, "--store-timeout 2s").train("auto").start_in_order("abc")
    job.trains_with(3)
    power_off(job["a"])
    for name in "bc":
        last = job[name].finish(1).stderr.splitlines()[-1]
        assert f"the store at {job.endpoint}" in last
        assert "`reknit store`" in last and "--rdzv-backend etcd" in last


def test_a_job_that_may_grow_large_loses_a_worker_and_its_leader(launch):
    """Its agents batch their messages and do not follow the ledger. Its large sum needs tunnels
    that the tree of four nodes lacks."""
    job = Cluster(launch, "4:65", "--rdzv-conf is_host=0,last_call_timeout=0").script("""
        import json, torch, torch.distributed as dist, reknit
        dist.init_process_group("reknit")
        for step in reknit.Job({"nothing": torch.nn.Identity()}, elastic=True).steps(None):
            with step:
                dist.all_reduce(ones := torch.ones(100_000))
                step.mean("one", 1)
            if step.committed:
                assert ones.eq(dist.get_world_size()).all() and step.means["one"] == 1
                print(json.dumps({"ranks": dist.get_world_size()}), flush=True)
    """)
    with_store(job)
    d = job.start_in_order("abcd")["d"]
    d.said('"ranks": 4')
    kill(job["b"].pid(1))
    d.event("joined")
    printed = len(d.printed())
    power_off(job["a"])
    d.until(lambda: d.event("node_lost") and d.events("recovered")[1:], "the second recovery")
    d.until(lambda: {"ranks": 3} in d.printed()[printed:], "a step without the leader's node")
    assert job.leader() != "a" and d.actions() == ["auto", "auto"]
