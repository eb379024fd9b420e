"""docs/guides/slurm.md, with a controller and three nodes."""

import contextlib
import json

import pytest

from harness import read_lines, wait_until
from machines import Machines
from observing import Diary, commands

NODES = ["n1", "n2", "n3"]
CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/{tracker}
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
ReturnToService=2
# These shorten the waits for a lost node and for a requeued job.
SlurmdTimeout=20
AuthInfo=cred_expire=10
NodeName=n[1-3] CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, machines, user):
        self.machines, self.head, self.user = machines, machines["head"], user
        self.diary = Diary(machines.shared)

    def as_user(self, script):
        run = f"PATH=/shared/venv/bin:$PATH runuser -u {self.user} --"
        return self.head(f"cd /shared; {run} {script}")

    def submit(self, *flags):
        """The guide's command, on these CPUs."""
        command = commands("slurm", "Slurm")[0].split()
        at = command.index("deploy/slurm/train.sbatch")
        own = ["--nodes 3 --time 1:00:00 --parsable --output out", *flags, f"/source/{command[at]}"]
        words = ["env HOME=/tmp", command[0], *own, "--nproc-per-node 1 --node-timeout 10s"]
        self.job = self.as_user(" ".join(words + command[at + 1 :]))

    def field(self, name):
        return self.head(f"squeue --noheader --states all --jobs {self.job} --Format {name}")

    def ends_as(self, state):
        active = ("PENDING", "RUNNING", "COMPLETING")
        wait_until(lambda: self.field("State") not in active, "the job's end", every=1)
        assert self.field("State") == state

    def events(self, kind):
        logged = read_lines(self.machines.shared / f"events-{self.job}-n1.jsonl")
        return [event for event in logged if event["event"] == kind]

    def assert_saved_its_last_step(self):
        end = self.events("ended")[-1]
        assert (end["exit_code"], end["step_on_disk"]) == (75, self.diary.last_step() + 1)


@pytest.fixture
def slurm(request):
    with Machines(["head", *NODES]) as machines:
        for name, machine in machines.all.items():
            machine.boot()
            machine.write("/etc/slurm/slurm.conf", CONFIG.format(tracker=request.param))
            machine.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")
            machine(f"systemctl start munge {'slurmctld' if name == 'head' else 'slurmd'}")
        head = machines["head"]
        head.provide_pytorch("/shared/venv")
        head("python3 -m venv /shared/venv; /shared/venv/bin/pip install /source/dist/*.whl")
        head.until("[[ $(sinfo --noheader --format '%t %D') == 'idle 3' ]]")
        try:
            # In a user namespace, root cannot move another user's process to a v1 control group.
            yield Slurm(machines, "root" if request.param == "cgroup" else "nobody")
        finally:
            with contextlib.suppress(FileNotFoundError):
                print((machines.shared / "out").read_text())


@pytest.mark.parametrize("slurm", ["cgroup"], indirect=True)
def test_the_job_trains_through_a_killed_worker_and_a_lost_node(slurm):
    slurm.submit()
    pids = slurm.diary.trains_with(3)
    status = slurm.as_user(f"srun --jobid {slurm.job} --overlap -N1 reknit status --json")
    assert json.loads(status)["ranks"] == 3
    slurm.machines["n2"](f"kill -KILL {pids[1]}")
    wait_until(lambda: slurm.events("joined"), "the new worker")
    slurm.machines["n3"].power_off()
    slurm.head.until("sinfo --noheader --nodes n3 --format %T | grep -q down")
    assert slurm.diary.trains_with(2)[0] == pids[0]
    slurm.diary.stop()
    slurm.ends_as("COMPLETED")
    slurm.diary.assert_each_step_counted_once()


@pytest.mark.parametrize("slurm", ["cgroup", "linuxproc", "pgid"], indirect=True)
def test_it_saves_and_goes_on_at_the_time_limit_and_saves_on_scancel(slurm):
    diary = slurm.diary
    slurm.submit()
    diary.trains_with(3)
    slurm.head(f"scontrol update job {slurm.job} TimeLimit=3")
    wait_until(lambda: slurm.events("ended"), "the time limit")
    slurm.assert_saved_its_last_step()
    slurm.head.until(f"scontrol show job {slurm.job} | grep -q JobState=PENDING")
    slurm.head(f"scontrol update job {slurm.job} TimeLimit=60")
    diary.trains_with(3)
    assert slurm.field("RestartCnt") == "1"

    diary.begin_a_long_step()
    slurm.as_user(f"scancel {slurm.job}")
    slurm.ends_as("CANCELLED")
    assert len(slurm.events("ended")) == 2
    slurm.assert_saved_its_last_step()
    diary.assert_each_step_counted_once()
