"""Communicators that fail, hang, start slowly or cannot be aborted, and state on a device."""

import re

import pytest

from device_jobs import LIBRARY, LOGGED, job, simulated_only
from small_jobs import weights

pytestmark = pytest.mark.full


def script(fault="pass", set_up="pass", options=""):
    return job(f"""
        {set_up}
        job = reknit.Job(state, shards=3, {options})
        for step in job.steps(8):
            with step:
                if step.index == 5:
                    {fault}
                work(step)
                optimizer.step()
        print_weights()
        """)


@simulated_only
@pytest.mark.parametrize("fault", ["error", "hang"])
def test_a_failed_communicator_has_the_same_workers_redo_the_step(launch, fault):
    run = launch(script(f"inject({fault!r}, 1)"), ranks=3, flags="--hang-timeout 3s").finish()
    assert weights(run) == weights(launch(script(), ranks=3).finish())
    assert [it["cause"] for it in run.events("fault")] == ["communicator"]
    assert run.actions() == ["redo"] and len(run.events("worker_started")) == 3
    assert "connecting the same 3 ranks anew" in run.stderr


@simulated_only
def test_a_start_that_is_slower_than_the_hang_time_out_is_waited_for(launch):
    fault = "once('slowed') and pathlib.Path('sim-slow-0').write_text('6'); inject('error', 1)"
    run = launch(script(fault), ranks=3, flags="--hang-timeout 2s").finish()
    assert run.actions() == ["redo"] and run.event("recovered")["stall_ms"] > 6000


@simulated_only
def test_a_library_that_cannot_be_aborted_costs_a_restart_and_the_start_says_so(launch):
    (launch.folder / "sim-unabortable").touch()
    text = script("die_once(1)", options="checkpoint_dir='saved'")
    run = launch(
        text, ranks=3, cwd=launch.folder, flags=f"--events {launch.folder}/run0/events.jsonl"
    ).finish()
    assert re.search("will cost a restart from a checkpoint .*SIMCL cannot be aborted", run.stderr)
    assert run.actions() == ["restart"] and run.event("resumed")["step"] in (4, 5)


def test_a_large_state_moves_from_device_to_device(launch):
    set_up = "state['big'] = big = torch.nn.Embedding(3000, 1000).to(device)"
    text = script("die_once(1)", set_up).replace(
        "optimizer.step()", "optimizer.step(); big.weight.detach().add_(step.index)"
    )
    run = launch(text, ranks=3, flags="--on-failure repair", env=LOGGED).finish()
    assert re.search(
        rf"group state from seat . to 1 .*: connected 2 ranks by {LIBRARY}", run.stderr
    )
    assert run.events("alert") == run.events("warning") == [] and len(run.events("fault")) == 1


@simulated_only
def test_a_joiner_whose_state_arrives_as_garbage_is_no_copy(launch):
    set_up = "state['big'] = torch.nn.Embedding(3000, 1000).to(device)"
    text = script("die_once(1)", f"{set_up}; reknit.is_joiner() and inject('large-garbage', 1)")
    run = launch(text, ranks=2, flags="--on-failure repair").finish()
    assert run.actions() == ["repair", "repair"] and len(run.events("worker_started")) == 3
    assert weights(run) == weights(launch(script(set_up=set_up), ranks=2).finish())
    assert run.events("alert") == run.events("warning") == []


def test_all_groups_connect_side_by_side_after_a_fault(launch):
    text = job("""
        groups = [dist.new_group() for _ in range(3)]
        job = reknit.Job(state)
        for step in job.steps(3):
            with step:
                if step.index == 1:
                    die_once(1)
                for group in groups:
                    dist.all_reduce(torch.ones(1, device=device), group=group)
                    if job.epoch:  # The others must connect with no call.
                        break
        """)
    run = launch(text, ranks=2, flags="--on-failure repair", env=LOGGED).finish()
    for seat in (0, 1):
        met = re.findall(rf"seat {seat}, epoch 2, group (\d) of all seats .*: meeting", run.stderr)
        assert sorted(met) == ["1", "2", "3"]


def test_a_write_that_no_version_shows_is_not_taken_for_undone(launch):
    run = launch(
        script("model.module.weight.data.add_(1); dist.barrier(); die_once(1)"), ranks=2
    ).finish(1)
    assert "a parameter was changed before the commit point" in run.stderr


@simulated_only
def test_a_donor_without_memory_for_a_communicator_gives_through_the_host(launch):
    set_up = "state['big'] = torch.nn.Embedding(3000, 1000).to(device)"
    text = script("inject('full', 0); dist.barrier(); die_once(1)", set_up)
    run = launch(text, ranks=3, flags="--on-failure repair").finish()
    assert [it["cause"] for it in run.events("fault")] == ["killed", "communicator"]
    assert "out of memory" in run.events("fault")[1]["message"] and len(weights(run)) == 3


@simulated_only
def test_garbage_in_a_large_object_of_the_state_is_not_taken_for_undone(launch):
    set_up = "state['codes'] = codes = reknit.Values(book=torch.ones(1 << 19, device=device))"
    run = launch(script("inject('garbage', 1); dist.all_reduce(codes.book)", set_up), ranks=2)
    assert "'codes' was changed before the commit point" in run.finish(1).stderr


@simulated_only
def test_no_worker_aborts_before_all_have_heard_of_the_fault(launch):
    set_up = "link = reknit._distributed._session.current().link"
    planted = """
from simulated.library import Communicator
usual = Communicator.abort
Communicator.abort = lambda it: print(json.dumps({"epoch": link.newest_epoch})) or usual(it)
job = """
    text = script("inject('error', 1)", set_up).replace("\njob = ", planted)
    assert {it.get("epoch", 1) for it in launch(text, ranks=3).finish().printed()} == {1}


@simulated_only
def test_gradients_stay_in_their_buckets_through_a_redo_and_a_resume(launch):
    def train(fault="pass", end=8, folder=None):
        set_up = (
            "model = DDP(torch.nn.Sequential(model.module, torch.nn.Linear(1, 64)).to(device), "
            "gradient_as_bucket_view=True); optimizer = torch.optim.Adam(model.parameters()); "
            "state = {'model': model, 'optimizer': optimizer}"
        )
        text = script(fault, set_up, f"checkpoint_dir={folder and str(launch.folder / folder)!r}")
        text = text.replace("zero_grad()", "zero_grad(False)").replace("steps(8)", f"steps({end})")
        moments = "[it['exp_avg'].tolist() for it in optimizer.state.values()]"
        text = text.replace("model.module.weight[0].tolist()", moments)
        return weights(launch(text, ranks=3).finish())

    calm = train()
    assert train("inject('error', 1)") == calm
    assert train(end=5, folder="saved") != calm and train(folder="saved") == calm
