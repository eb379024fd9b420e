"""Gloo does not wake a call whose bytes are under way as its socket closes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness import PATIENCE, wait_until
from reknit._basics._call import Call, Members
from reknit._transport._delegated_call import DelegatedCall, Terms
from reknit._transport._gloo_work import _left_behind
from reknit._transport._issue import issue
from reknit._transport._libraries import Gloo, Place
from small_jobs import job

TIMEOUT = timedelta(minutes=5)


def test_survivors_leave_a_large_transfer_that_a_kill_has_cut(launch):
    script = job("""
        job, large = reknit.Job(state), torch.zeros(128 << 20, dtype=torch.uint8)
        cuts = [(kind, victim) for kind in ("message", "broadcast") for victim in (0, 1)]
        for step in job.steps(len(cuts)):
            with step:
                kind, victim = cuts[step.index]
                dist.all_gather_object(pids := [0, 0], os.getpid())
                large.fill_(1 - job.seat)
                if kind == "message":
                    call = dist.irecv(large, 0) if job.seat else dist.isend(large, 1)
                else:
                    call = dist.broadcast(large, 0, async_op=True)
                if job.seat and not os.path.exists(mark := f"cut-{step.index}"):
                    pathlib.Path(mark).touch()
                    while not large[0]:
                        pass
                    os.kill(pids[victim], signal.SIGKILL)
                call.wait()
                assert large[-1]
                work(step)
                optimizer.step()
        """)
    run = launch(script, ranks=2, flags="--plane gloo --on-failure repair").finish()
    assert run.actions() == ["repair"] * 4


@pytest.fixture
def pair():
    """Two ranks in this process."""
    store, members = dist.HashStore(), Members("pair", (0, 1), TIMEOUT)
    places = [Place(store, rank, members, torch.device("cpu"), "127.0.0.1") for rank in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(Gloo, places))


def pending(library, call, is_over):
    """Its abort closes nothing, so the call misses it."""
    communicator = SimpleNamespace(
        members=Members("pair", (0, 1), TIMEOUT),
        is_over=is_over,
        stop=lambda: setattr(library, "closed_at", 0),
        note_end=lambda _: None,
    )
    (delegated := DelegatedCall(communicator, call, Terms())).issue(library)
    return delegated


def test_a_late_call_is_waited_for_while_nothing_is_aborted(pair):
    mine, answers = torch.ones(1), []

    def answer():
        answers.append(pair[1].backend.allreduce([torch.ones(1)]) if len(answers) == 3 else None)

    assert pending(pair[0], Call("all_reduce", [], [mine]), answer).finish() and mine.item() == 2


@pytest.mark.parametrize("kind", ["all_gather", "all_to_all"])
def test_a_call_that_was_left_behind_writes_to_no_tensor(pair, kind):
    def call():
        inputs = list(torch.ones(1 if kind == "all_gather" else 2, 1))
        return Call(kind, inputs, list(torch.zeros(2, 1)))

    assert not pending(pair[0], mine := call(), lambda: True).finish()
    issue(pair[1], call(), TIMEOUT).work.await_end(lambda: None)
    wait_until(
        lambda: any(it.is_completed() for it in _left_behind if it._library is pair[0]), kind
    )
    assert not any(mine.outputs)


def test_a_call_from_inference_mode_may_end_outside_it(pair):
    with torch.inference_mode():
        calls = [Call("all_gather", [torch.ones(1)], list(torch.zeros(2, 1))) for _ in pair]
        started = [pending(*it, lambda: False) for it in zip(pair, calls, strict=True)]
    assert all(it.finish() for it in started) and all(calls[0].outputs)


def test_a_last_save_can_end_a_call_in_which_the_script_is_held(pair):
    script, ends = threading.current_thread(), []

    def is_over():
        if threading.current_thread() is script and not ends:
            ends.append(saver.submit(call.finish).result(PATIENCE))
        return True

    with ThreadPoolExecutor(1) as saver:
        call = pending(pair[0], Call("all_reduce", [], [torch.ones(1)]), is_over)
        assert not call.finish() and ends == [False]
    pair[1].backend.allreduce([torch.ones(1)]).wait()
