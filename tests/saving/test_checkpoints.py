"""Checkpoints: when they are saved, that they are whole, and what can read them."""

import json
import shlex
import sys
from signal import SIGINT, SIGTERM

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import checkpoints
from cluster import Cluster, power_off
from harness import REKNIT, SCRIPTS, Launcher, kill
from small_jobs import job, the_one_error
from training import at

full = pytest.mark.full
SCRIPT = SCRIPTS / "saver.py"


def save(launch, folder, flags="", ranks=4, **settings):
    return launch(SCRIPT, json.dumps({"folder": str(folder), **settings}), ranks=ranks, flags=flags)


def steps(run, kind):
    return [event["step"] for event in run.events(kind)]


def committed(*runs):
    return sorted({line["step"] for run in runs for line in run.printed()})


def assert_same(folder, other):
    states = [checkpoints.read(max(each.glob("step-*"))) for each in (folder, other)]
    for state in states:
        for part in (state, *state["_reknit"].values()):
            if isinstance(part, dict):
                part.get("optimizer", {}).pop("param_groups", None)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """The checkpoints of 20 steps without faults, in two replicas of two seats."""
    launcher = Launcher(tmp_path_factory.mktemp("calm"))
    run = save(launcher, launcher.folder / "saved", "--mesh dp=2,pp=2", every=3).finish()
    assert steps(run, "checkpoint_saved") == [3, 6, 9, 12, 15, 18, 20]
    yield launcher.folder / "saved"
    launcher.close()


def test_with_every_copy_of_a_shard_lost_the_job_resumes_from_a_whole_checkpoint(
    launch, calm, tmp_path
):
    assert checkpoints.names(calm) == ["step-00000015", "step-00000018", "step-00000020"]
    kills = [at("writing", None, 1), at("forward", 10, 3)]
    flags = "--mesh dp=2,pp=2 --max-restarts 1"
    run = save(launch, tmp_path / "saved", flags, every=5, kills=kills, dies_writing=10).finish()
    assert run.events("decision")[-1]["reason"].endswith("no live worker has the state of seat 1")
    assert run.actions()[-1] == "restart" and steps(run, "resumed") == [5]
    assert checkpoints.names(tmp_path / "saved") == [f"step-000000{n}" for n in (10, 15, 20)]
    assert_same(tmp_path / "saved", calm)


@full
def test_survivors_save_the_last_step_before_a_restart_and_before_a_stop(launch, calm, tmp_path):
    # No replica is whole after the first, and the second comes as the survivors pass a vote.
    kills = [at("forward", 4, 0, along=3, follows=True), at("after the vote", 11, 2)]
    flags = "--mesh dp=2,pp=2 --on-failure restart --max-restarts 1"
    run = save(launch, tmp_path / "saved", flags, kills=kills).finish(1)
    assert run.actions() == ["restart", "stop"] and steps(run, "resumed") == [4]
    assert steps(run, "checkpoint_saved") in ([4, 11], [4, 12])
    save(launch, tmp_path / "saved", "--mesh dp=2,pp=2").finish()
    assert_same(tmp_path / "saved", calm)


@full
def test_after_sigterm_it_resumes_at_the_very_next_step(launch, calm, tmp_path):
    runs = []
    # To the runner; then to every process, while the script is in a collective between steps.
    for number, everyone, step in ((SIGTERM, False, 6), (SIGTERM, True, 9), (SIGINT, True, 13)):
        settings = {"hold": step, "loaders": 1, "talks_between_steps": everyone}
        runs.append(run := save(launch, tmp_path / "saved", "--mesh dp=2,pp=2", **settings))
        run.said("holding")
        for pid in run.processes() if everyone else [run.process.pid]:
            kill(pid, number)
        run.said("halted")
        run.finish(75)
        assert steps(run, "checkpoint_saved")[-1] == committed(run)[-1] + 1 == step + everyone
        assert "Traceback" not in run.stderr
    runs.append(save(launch, tmp_path / "saved", "--mesh dp=2,pp=2").finish())
    # A step comes again if the collective after its block was cut short.
    assert [step for run in runs for step in committed(run)] == sorted([*range(20), 9, 13])
    assert_same(tmp_path / "saved", calm)


@full
def test_a_drain_that_breaks_every_replica_saves_and_waits_for_another_node(launch, calm):
    cluster = Cluster(launch, 2, "--mesh pp=2,dp=2", seats=2)
    cluster.program = [SCRIPT, json.dumps({"folder": "saved", "hold": 7})]
    cluster.start_in_order("ab")["a"].said("holding")
    kill(cluster["b"].process.pid, SIGTERM)
    cluster["b"].finish(75)
    for run in (cluster.start("c"), cluster["a"]):
        run.finish()
    assert (
        steps(cluster["a"], "resumed") == [7]
        and not cluster.events("decision")[0]["spends_restart"]
    )
    assert_same(cluster.folder / "saved", calm)


@full
def test_survivors_save_when_they_give_up_on_the_store(launch):
    cluster = Cluster(launch, 2, "--mesh dp=2,pp=2 --store-timeout 1s", seats=2)
    cluster.program = [SCRIPT, json.dumps({"folder": "saved", "hold": 7})]
    cluster.start_in_order("ab")["a"].said("holding")
    power_off(cluster["a"])
    assert "has waited 1s for the store" in cluster["b"].finish(1).stderr
    assert steps(cluster["b"], "checkpoint_saved") == [committed(cluster["b"])[-1] + 1]


@full
def test_a_full_disk_leaves_the_last_checkpoint_intact(launch, calm, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    settings = json.dumps({"folder": str(disk / "saved"), "every": 5, "keep": 1, "fills_disk": 8})
    train = [REKNIT, "run", "--nproc-per-node=4", "--mesh=dp=2,pp=2", "--events=events.jsonl"]
    inside = (
        f"mount -t tmpfs -o size=8m tmpfs {disk} && {shlex.join([*train, str(SCRIPT), settings])};"
        f" code=$?; cp -r {disk}/saved {tmp_path}; exit $code"
    )
    run = launch.command("unshare", "--mount", "sh", "-c", inside).finish(1)
    assert committed(run)[-1] == 19 and "the last checkpoint was not saved" in run.stderr
    assert set(steps(run, "checkpoint_failed")) == {10, 15, 20}
    assert all("No space left" in event["message"] for event in run.events("checkpoint_failed"))
    assert checkpoints.names(tmp_path / "saved") == ["step-00000009"]
    assert steps(save(launch, tmp_path / "saved", "--mesh dp=2,pp=2").finish(), "resumed") == [9]
    assert_same(tmp_path / "saved", calm)


@full
def test_a_folder_that_the_ranks_do_not_share_is_found_out_at_the_start(launch):
    script = job(
        """
        os.makedirs(disk := f"disk-{dist.get_rank() // 2}", exist_ok=True)
        os.chdir(disk)
        next(reknit.Job(state, checkpoint_dir="/proc/self/cwd/saved").steps(1))
        """
    )
    assert "rank 2 does not see what rank 0 writes to " in the_one_error(launch(script, ranks=3))


@full
def test_another_world_size_and_plain_pytorch_can_load_it(launch, tmp_path):
    script = job(f"""
        model.module.register_buffer("mask", torch.ones(2), persistent=False)
        state["optimizer"] = optimizer = torch.optim.Adam(model.parameters())
        job = reknit.Job(state, shards=4, checkpoint_dir={str(tmp_path / "saved")!r})
        for step in job.steps(None):
            with step:
                work(step)
                optimizer.step()
            if step.index == 1:
                assert (job.save() / ".metadata").exists()
            if step.index == int(sys.argv[1]):
                break
        torch.save([model.module.state_dict(), optimizer.state_dict()["state"]], f"{{job.seat}}.pt")
        """)
    assert steps(launch(script, 3, ranks=3).finish(), "checkpoint_saved") == [2, 4]
    run = launch.command(sys.executable, launch.script(script), 5).finish()
    assert "resuming at step 4" in run.stderr

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path / "saved/step-00000006")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    loaded = [model.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(loaded, torch.load(run.folder / "0.pt"), rtol=0, atol=0)
    assert loaded[1][0]["step"] == 6


@full
def test_joiners_enter_while_checkpoints_are_on_their_way(launch, calm, tmp_path):
    kills = [at("forward", step, seat) for step, seat in ((2, 0), (6, 3), (9, 1), (13, 2))]
    flags = "--mesh dp=2,pp=2 --on-failure repair"
    run = save(launch, tmp_path / "saved", flags, every=1, kills=kills).finish()
    assert len(run.events("fault")) == len(kills) and not run.events("checkpoint_failed")
    assert checkpoints.names(tmp_path / "saved") == [f"step-000000{n}" for n in (18, 19, 20)]
    assert_same(tmp_path / "saved", calm)


@full
def test_a_checkpoint_that_is_removed_under_a_halted_writer_is_no_failure(launch):
    script = job("""
        import shutil, time
        from torch.distributed.checkpoint import FileSystemWriter as Writer
        usual, writers = Writer.write_data, []
        def until(condition):
            while not condition():
                time.sleep(0.01)
        def write_data(writer, *args):
            if not os.path.exists("writing"):
                writers.append(threading.current_thread())
                pathlib.Path("writing").touch()
                until(lambda: reknit._distributed._session.current().is_halted)
                shutil.rmtree(writer.path)
            return usual(writer, *args)
        Writer.write_data = write_data

        job = reknit.Job(state, checkpoint_dir="saved", checkpoint_every=2)
        for step in job.steps(4):
            with step:
                if step.index == 2:
                    until(lambda: os.path.exists("writing"))
                    die_once(1)
                    for writer in writers:
                        writer.join()
                work(step)
                optimizer.step()
        """)
    run = launch(script, ranks=2, flags="--on-failure scale-in").finish()
    assert steps(run, "checkpoint_saved") == [2, 4] and not run.events("checkpoint_failed")


@full
def test_survivors_that_cannot_go_on_save_and_so_do_those_of_a_loop_left_by_break(launch):
    script = job("""
        from torch.distributed.checkpoint import FileSystemWriter as Writer
        usual = Writer.write_data
        def write_data(writer, *args):
            if str(writer.path).endswith("-4"):
                die_once(1, "died in the last checkpoint")
            return usual(writer, *args)
        Writer.write_data = write_data

        job = reknit.Job(state, checkpoint_dir="saved")
        for step in job.steps(None):
            with step:
                work(step)
                optimizer.step()
            if step.index == 1:
                dist.barrier()
                die_once(0)
                dist.barrier()
            if step.committed and step.index == 3:
                break
        """)
    run = launch(script, flags="--mesh dp=2,tp=2 --max-restarts 1").finish()
    # The first is written anew once the rest of its step has run.
    assert steps(run, "resumed") == [2] and steps(run, "checkpoint_saved") == [2, 2, 4]
