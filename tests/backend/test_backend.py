"""The reknit backend and the Job's interface, in real jobs."""

import json
import sys

import pytest

from harness import BIN, SCRIPTS
from small_jobs import job, the_one_error

full = pytest.mark.full


@pytest.mark.cold
def test_every_collective_gives_what_arithmetic_gives(launch):
    assert launch(SCRIPTS / "collectives.py", ranks=3).finish().stdout.count("of 3 is done") == 3


def test_a_joiner_replays_set_up_and_groups_follow_the_survivors(launch):
    run = launch(
        job("""
        names = [None] * 3
        dist.all_gather_object(names, uuid.uuid4().hex * (1 + reknit.is_joiner()))
        if not reknit.is_joiner():
            dist.broadcast(torch.zeros(2), 1)
        dist.broadcast(noise := torch.tensor([os.getpid(), 0.0]), 0)
        evens = dist.new_group([0, 2], backend="gloo")
        large = torch.nn.Parameter(torch.full((5_000_000,), float(os.getpid())))
        dist.broadcast(large.data, 0)
        optimizer.add_param_group({"params": [large]})
        print("set-up", dist.get_rank(), dist.get_world_size())
        job = reknit.Job(state, shards=3)
        epochs = []
        job.on_epoch(epochs.append)

        def count_evens():
            count = torch.ones(1)
            if job.seat != 1:
                dist.all_reduce(count, group=evens)
                ranks = dist.get_rank(), dist.get_rank(evens)
                print("evens", int(count), "seat", job.seat, "rank", *ranks)

        for step in job.steps(3):
            with step:
                work(step)
                if step.index == 1:
                    die_once(0)
                optimizer.step()
            if not step.committed or step.index == 2:
                job.run("count", count_evens)
        print("end", names, noise.tolist(), float(large.detach()[-1]), epochs[-1] == job.epoch == 2)
        """),
        ranks=3,
        flags="--on-failure repair",
    ).finish()
    lines = run.stdout.splitlines()
    assert lines.count("set-up 0 3") == 2
    assert sorted(line for line in lines if line.startswith("evens")) == [
        "evens 1 seat 2 rank 1 0",
        "evens 2 seat 0 rank 0 0",
        "evens 2 seat 2 rank 2 1",
    ]
    ends = [line for line in lines if line.startswith("end")]
    assert len(ends) == 3 and len(set(ends)) == 1 and ends[0].endswith("True")


def test_fewer_shards_than_replicas_is_one_error(launch):
    run = launch(job("reknit.Job(state, shards=2)\n"))
    assert the_one_error(run).endswith(
        "shards=2 does not fit 4 replicas; give 4 to 1048576, so that each has one"
    )


@full
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "optimizer.param_groups[0]['f'] = print\nreknit.Job(state)",
            "optimizer.state_dict()['param_groups'][0]['f'] is a builtin_function_or_method, "
            "which cannot be sent",
        ),
        (
            "state['head'] = torch.nn.Linear(1, "
            "1 + dist.get_rank())\nnext(reknit.Job(state).steps(1))",
            "the state of 'head' differs between rank 0 and rank 1",
        ),
        (
            "for step in reknit.Job(state).steps(1):\n with step: work(step); optimizer.step(); "
            "dist.barrier()",
            'use step.mean() for a metric, job.run() for a phase of its own, or Job(commit="end")',
        ),
        (
            "for step in reknit.Job(state).steps(1):\n with step, model.no_sync(): work(step)",
            "gradients that no_sync() has kept on one rank",
        ),
    ],
    ids=["state that cannot be sent", "unequal state", "a late collective", "unsynced gradients"],
)
def test_misuse_is_one_error(launch, body, message):
    assert message in the_one_error(launch(job(body + "\n"), ranks=2))


def test_a_shim_of_another_protocol_is_one_error(launch):
    run = launch("""
        import os, socket, struct
        link = socket.socket(socket.AF_UNIX)
        link.connect("\\0" + os.environ["REKNIT_WORKER_SOCKET"])
        link.sendall(struct.pack("<4sHHQ", b"RKNT", 98, 99, int(os.environ["REKNIT_WORKER_ID"])))
        while link.recv(64):
            pass
        """)
    assert (
        "one speaks protocol versions 98 to 99 and the other version 9; install the same"
        in the_one_error(run)
    )


@full
def test_a_join_is_refused_if_set_up_was_too_large_to_record(launch):
    run = launch(
        job("""
        dist.all_reduce(torch.ones(5_000_000))
        for step in reknit.Job(state).steps(3):
            with step:
                work(step)
                die_once(1)
                optimizer.step()
        print("ranks", dist.get_world_size())
        """),
        ranks=2,
        flags="--on-failure repair",
    ).finish()
    assert "has 20000000 bytes, and only 16777216 are recorded" in run.events("fault")[1]["message"]
    assert run.actions() == ["repair", "scale-in"] and run.stdout == "ranks 1\n"


@full
def test_an_interrupted_step_is_undone_and_reaches_the_script_as_interrupted(launch):
    run = launch(
        job("""
        import torch.distributed._functional_collectives as functional
        state["teacher"] = teacher = torch.nn.Linear(1, 1).requires_grad_(False)
        before = teacher.bias.item()
        for step in reknit.Job(state).steps(4):
            with step:
                assert model.training and model.module.bias.requires_grad
                teacher.bias.data.add_(1)
                try:
                    for shard in step.shards():
                        loss = model(torch.ones(4)).sum()
                        if step.index == 2:
                            dist.barrier()  # Or rank 0 may still be in the last step's vote.
                            die_once(1)
                        # PyTorch still holds the second's work when the wait for the first fails.
                        pair = [torch.ones(1), torch.ones(1)]
                        pair = functional.all_reduce_coalesced(pair, "sum", dist.group.WORLD)
                        assert pair[0] + pair[1] == 4
                        loss.backward()
                except reknit.Interrupted:
                    print("interrupted")
                    model.eval().requires_grad_(False)
                    raise
                optimizer.step()
        print(round(teacher.bias.item() - before, 3))
        """),
        ranks=2,
        flags="--on-failure repair",
    ).finish()
    assert run.stdout.split() == ["interrupted", "4.0", "4.0"]


@full
def test_an_interrupted_collective_between_steps_leads_to_a_restart(launch):
    run = launch(
        job("""
        for step in reknit.Job(state).steps(3):
            with step:
                work(step)
                optimizer.step()
            dist.barrier()
            die_once(1)
            dist.barrier()
        """),
        ranks=3,
        flags="--max-restarts 1",
    ).finish()
    assert run.actions()[-1] == "restart" and "Traceback" not in run.stderr


@full
def test_an_exception_between_steps_is_a_fault_like_any_other(launch):
    run = launch(
        job("""
        side = dist.new_group()
        job = reknit.Job(state, shards=3)
        for step in job.steps(4):
            with step:
                dist.barrier(side)
                work(step)
                optimizer.step()
            if step.index == 1 and job.seat == 2:
                raise OSError("no space")
        """),
        ranks=3,
        flags="--on-failure scale-in",
    ).finish()
    assert [fault["message"] for fault in run.events("fault")] == ["raised OSError: no space"]


@full
def test_a_step_that_always_fails_stops_the_job(launch):
    run = launch(
        job("""
        for step in reknit.Job(state).steps(4):
            with step:
                work(step)
                assert step.index != 2 or 0 not in step.share, "a bad sample"
                optimizer.step()
        """),
        ranks=2,
        flags="--on-failure repair",
    ).finish(1)
    assert run.actions() == ["repair", "repair", "stop"]
    assert "step 2 failed 3 times running" in run.stderr


@full
def test_a_section_that_overruns_is_a_fault(launch):
    run = launch(
        job("""
        job = reknit.Job(state)
        for step in job.steps(2):
            if job.seat == 0:
                with job.section("upload", timeout=0.2):
                    signal.pause()
            with step:
                work(step)
        """),
        ranks=2,
        flags="--on-failure scale-in",
    ).finish()
    assert [fault["message"] for fault in run.events("fault")] == [
        'ran past the time-out of section "upload"'
    ]


@full
def test_the_same_script_runs_under_python_and_torchrun(launch):
    script = launch.script(
        job("""
        job = reknit.Job(state, shards=4)
        for step in job.steps(5):
            with step:
                work(step)
                step.mean("share", len(step.share))
                optimizer.step()
        if job.is_main:
            print([step.means["share"], *model.module.weight[0].tolist()])
        """)
    )
    runs = [
        launch.command(sys.executable, script),
        launch.command(BIN / "torchrun", "--nproc-per-node=2", script),
        launch(script, ranks=4),
    ]
    alone, two, four = (json.loads(run.finish().stdout) for run in runs)
    assert [alone[0], two[0], four[0]] == [4, 2, 1]
    assert two[1:] == pytest.approx(alone[1:], abs=1e-6) and four[1:] == pytest.approx(
        alone[1:], abs=1e-6
    )
