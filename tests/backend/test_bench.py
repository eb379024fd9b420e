"""reknit bench: on one node, on hosts that meet, and through a job's agents."""

import json
import subprocess

import pytest

from cluster import SECRET, Cluster, free_port, power_off
from harness import PATIENCE, REKNIT

TESTS = "all_reduce all_gather reduce_scatter alltoall broadcast reduce gather scatter sendrecv"
EVERYTHING = "-t all -b 1000 -e 5M -f 70 -n 1 -w 0 --json"


def bench(flags, code=0):
    words = [REKNIT, "bench", *flags.split()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def assert_all_right(found, nodes):
    assert found["nodes"] == nodes
    assert list(dict.fromkeys(row["test"] for row in found["results"])) == [
        *TESTS.split(),
        "barrier",
    ]
    assert all(row["wrong"] == 0 and row["time_us"] > 0 for row in found["results"])


def host(launch, at, port, flags, secret=SECRET):
    hosts = launch.script("\ufeff# two\r\n127.0.0.1:2\r\n\r\n127.0.0.2 slots=1\r\n", f"hosts{at}")
    words = f"--file {hosts} --host-index {at} --port {port} {flags}".split()
    return launch.command(REKNIT, "bench", *words, env={"REKNIT_SECRET": secret})


@pytest.mark.parametrize(
    ("dtype", "op"),
    [("fp32", "sum"), ("fp16", "prod"), ("BF16", "sum"), ("int8", "min"), ("int64", "max")],
)
def test_every_collective_is_timed_and_right(dtype, op):
    assert_all_right(json.loads(bench(f"{EVERYTHING} -p 3 -r 2 -d {dtype} -o {op}")), [3])


def test_the_columns_are_those_of_nccl_tests_and_flags_take_two_dashes():
    lines = bench("--t all_reduce_test --b 8K --e 32K --i 12K --f 1 --p 4 --n 2 --c 0").splitlines()
    columns = "size count type redop root time algbw busbw #wrong"
    assert lines[1].split()[1:] == columns.split()
    rows = [line.split() for line in lines if not line.startswith("#")]
    assert [row[:5] + row[8:] for row in rows] == [
        [str(size), str(size // 4), "float32", "sum", "-1", "N/A"] for size in (8192, 20480, 32768)
    ]


def test_the_bus_bandwidth_has_each_collectives_factor():
    factors = {"all_reduce": 1.5, "broadcast": 1, "reduce": 1, "sendrecv": 1}
    for row in json.loads(bench("-t all -b 4K -e 4K -p 4 --json"))["results"]:
        assert row["algbw"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        assert row["busbw"] == pytest.approx(row["algbw"] * factors.get(row["test"], 0.75))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-t all_reduse", "did you mean `all_reduce`"),
        ("-b 2M -e 1M", "above the last"),
        ("-e 17G", "16G"),
        ("-b 16G -e 16G -p 512", "give a smaller -e"),
        ("-b 1 -e 1M -i 1", "10000 sizes"),
        ("-f 1", "above 1"),
        ("-r 2", "with 2 ranks"),
        ("-p 0", "-p"),
        ("--multinode", "--file"),
        ("--agents --multinode 0", "leave --agents out"),
        ("--agents --port 1", "cannot be used with"),
        ("--file /nowhere", "/nowhere"),
    ],
)
def test_a_wrong_flag_is_named(flags, says):
    assert says in bench(flags, code=2)


@pytest.mark.parametrize("flags", ["", "--encrypt-data"])
def test_hosts_that_run_the_same_command_meet(launch, flags):
    port = free_port()
    runs = [host(launch, at, port, f"{EVERYTHING} {flags}") for at in range(2)]
    for run in runs:
        assert_all_right(json.loads(run.finish().stdout), [2, 1])


def test_hosts_with_other_flags_or_another_secret_say_so(launch):
    port = free_port()
    runs = [host(launch, at, port, f"-n {at + 1}") for at in range(2)]
    assert "other flags" in runs[1].finish(1).stderr
    runs[0].finish(1)
    runs = [host(launch, at, port, "", secret=f"{SECRET} {at}") for at in range(2)]
    assert "secret" in runs[0].finish(1).stderr


def test_a_host_that_dies_ends_the_others(launch):
    port = free_port()
    runs = [host(launch, at, port, "-b 8 -e 9000 -i 8 -n 500") for at in range(2)]
    runs[0].said("float32")
    power_off(runs[1])
    assert "rank 2 has ended" in runs[0].finish(1).stderr


def test_a_jobs_agents_run_it_on_their_nodes(launch, operator):
    job = Cluster(launch, 2, f"--rdzv-id {operator.job}")
    job.script("import signal\nprint('up', flush=True)\nsignal.pause()\n").start_in_order("ab")
    for name in "ab":
        job[name].said("up")
    assert_all_right(json.loads(bench(f"{EVERYTHING} --agents --job {operator.job}")), [2, 2])
    assert "with 4 ranks" in bench(f"-r 4 --agents --job {operator.job}", code=2)
    assert not job.events("fault")
