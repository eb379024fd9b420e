"""A joiner is the job that the others are, and all leave the loop together."""

import pytest

from cluster import Cluster
from harness import REKNIT, kill
from reknit._basics._errors import JoinRefused
from reknit._distributed import _identity
from small_jobs import alerts, job, the_one_error

full = pytest.mark.full


@pytest.mark.parametrize("flags", ["", pytest.param("--no-warm-start", marks=full)])
def test_a_joiner_runs_the_files_as_they_were_at_the_start(launch, flags):
    edited, moved = (launch.script("WORD = 'old'\n", f"{name}.py") for name in ("edited", "moved"))
    script = job(f"""
        import edited, moved
        for step in reknit.Job(state).steps(2):
            with step:
                work(step)
                if os.environ["RANK"] == "1" and not reknit.is_joiner():
                    pathlib.Path({str(edited)!r}).write_text("WORD = 'edited'")
                    pathlib.Path({str(moved)!r}).unlink()
                    pathlib.Path(__file__).write_text("half an edit")
                    die_once(1)
                optimizer.step()
        print(edited.WORD, moved.WORD, end=" ")
        """)
    run = launch(script, ranks=2, flags=f"--on-failure repair {flags}").finish()
    assert run.stdout.count("old") == 4 and not run.events("alert")


@full
def test_a_joiner_with_other_terms_is_refused_with_what_differs(launch):
    script = job("""
        more = int(reknit.is_joiner())
        data = reknit.Batches(torch.ones(40 + more, 4), 2)
        for step in reknit.Job(state, shards=2 + more, seed=more).steps(3 + more, data=data):
            with step:
                for shard in step.shards():
                    (model(shard.batch).sum() * shard.weight).backward()
                die_once(1)
                optimizer.step()
        """)
    run = launch(script, ranks=2, flags="--on-failure repair").finish()
    assert run.events("fault")[1]["message"] == (
        "cannot join: its shards is 3, but the job's is 2; its seed is 1, but the job's is 0; "
        "its n is 4, but the job's is 3; its length of the data is 41, but the job's is 40"
    )
    assert run.actions() == ["repair", "scale-in"] and not run.events("joined")


@full
def test_other_code_on_a_new_node_is_reported(launch):
    script = job("""
        for step in reknit.Job(state).steps(None):
            with step:
                work(step)
                step.mean("joined", reknit.is_joiner())
                optimizer.step()
            if step.committed and step.means["joined"]:
                break
        """)
    cluster = Cluster(launch, "1:2", "--rdzv-conf last_call_timeout=0").script(script)
    cluster.start("a").event("loop_opened")
    cluster.script(script + "# edited\n").start("b").finish()
    cluster["a"].finish()
    assert "has other code in the script" in alerts(cluster["b"], "joiner_differs")[0]


def test_arguments_that_differ_are_named_by_their_place():
    founder = {"terms": {"seed": 0}, "code": {"model": 1}, "arguments": ["--token", "a"]}
    joiner = founder | {"arguments": ["--token", "b"], "code": {"model": 2, "late": 3}}
    assert _identity.compare(founder, founder) is None
    assert _identity.compare(joiner, founder) == "other code in model and another argument 2"
    with pytest.raises(JoinRefused, match="its seed is 1, but the job's is 0"):
        _identity.compare(founder | {"terms": {"seed": 1}}, founder)


@pytest.mark.parametrize("leave", ["break", pytest.param("sys.exit()", marks=full)])
def test_leaving_by_a_plain_variable_after_a_join_is_an_error_with_both_sides(launch, leave):
    script = job(f"""
        count = 0
        for step in reknit.Job(state, checkpoint_dir="saved").steps(20):
            with step:
                work(step)
                if step.index == 2:
                    die_once(1)
                optimizer.step()
            if (count := count + step.committed) == 5:
                {leave}
        print("after the loop")
        """)
    run = launch(script, ranks=2, flags="--on-failure repair")
    error = the_one_error(run)
    assert "rank 0 leaves its loop before step 5" in error and "rank 1 calls" in error
    assert "joined at step 2" in error and run.stdout == ""
    assert run.event("checkpoint_saved")["step"] == 5


@full
@pytest.mark.parametrize("line", ["[][step.index] = 1", "del {}[0]", "_ = torch.ones(2) and 1"])
def test_an_exception_after_the_block_is_no_break(launch, line):
    script = job(f"""
        for step in reknit.Job(state).steps(3):
            with step:
                work(step)
                optimizer.step()
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                {line}
        """)
    run = launch(script, ranks=1, flags="--max-restarts 1 --on-failure restart").finish()
    assert run.actions() == ["restart"] and run.event("fault")["stage"] == "training"


@full
def test_a_loop_whose_iterator_a_function_holds_is_closed_at_exit(launch):
    script = job("""
        def main():
            steps = reknit.Job(state).steps(9)
            for step in steps:
                with step:
                    work(step)
                    optimizer.step()
                break
        main()
        """)
    assert launch(script, ranks=2).finish().events("loop_closed")


@full
def test_misuse_inside_a_library_names_both_lines(launch):
    library = "import torch.distributed as dist\n\ndef sync():\n    dist.barrier()\n"
    folder = launch.script(library, "site-packages/tool/ops.py").parent.parent
    script = job("""
        import tool.ops
        for step in reknit.Job(state).steps(1):
            with step:
                optimizer.step()
                tool.ops.sync()
        """)
    line = script.splitlines().index("        tool.ops.sync()") + 1
    error = the_one_error(launch(script, ranks=1, env={"PYTHONPATH": str(folder)}))
    assert error.startswith(f"error: script.py:{line}, in tool/ops.py:4: barrier comes after")


def test_a_new_leader_leaves_the_seats_empty_that_a_rule_has_emptied(launch, agent, operator):
    agent.config.write_text(
        agent.config.read_text() + "rules: [{name: r, signal: SIGUSR1, action: scale-in}]\n"
    )
    first = agent()
    script = job("""
        for step in reknit.Job(state).steps(None):
            with step:
                work(step)
                threading.Event().wait(0.02)
                optimizer.step()
        """)
    run = launch(script, ranks=3, flags=f"{agent.flag} --rdzv-id {operator.job}")
    run.event("forecast")
    kill(run.pid(1), 10)
    run.event("recovered")
    kill(first.process.pid)
    run.event("agent_lost")
    agent()
    assert [seat["state"] for seat in operator.trains_with(2)["seats"]][1] == "vacant"
    kill(run.pid(2))
    assert run.event("joined")["seat"] == 2
    assert [it["seat"] for it in run.events("worker_started") if it["joiner"]] == [2]
    operator("stop")
    run.finish(75)


@full
def test_a_joiners_slow_first_step_and_the_finding_of_a_hang_count_as_stalls(launch):
    script = job("""
        import time
        job, is_first = reknit.Job(state), True
        for step in job.steps(None):
            with step:
                if step.index == 2 and job.seat == 1 and not reknit.is_joiner():
                    with job.section("stuck", timeout=1):
                        signal.pause()
                time.sleep(2 * (reknit.is_joiner() and is_first))
                is_first = False
                work(step)
                step.mean("joined", reknit.is_joiner())
                optimizer.step()
            if step.committed and step.means["joined"]:
                break
        """)
    run = launch(script, ranks=2).finish()
    assert run.event("recovered")["phases_ms"]["detect"] >= 1000
    wait = run.event("grown")["stall_ms"]
    assert wait > 1500
    page = launch.command(REKNIT, "report", run.folder / "events.jsonl", "-o", "-").finish().stdout
    longest = max(wait, run.event("recovered")["stall_ms"])
    assert f'id="longest">{longest / 1000:.1f} s<' in page
