"""A collective of Gloo's that does not end, with two ranks as threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from reknit._basics._call import Call, Members
from reknit._transport._delegated_call import DelegatedCall, Terms
from reknit._transport._libraries import Gloo, Place


@pytest.mark.parametrize("is_over", [True, False])
def test_a_late_call_is_given_up_only_after_an_abort(is_over):
    store, members = dist.HashStore(), Members("pair", (0, 1), timedelta(minutes=5))
    places = [Place(store, rank, members, torch.device("cpu"), "127.0.0.1") for rank in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        mine, peer = pool.map(Gloo, places)
    answers, stops = [], []

    def answer():
        answers.append(peer.backend.allreduce([torch.ones(1)]))

    def look():
        if not is_over and not answers:
            answer()
        return is_over

    # Its abort closes nothing, so the call misses it.
    communicator = SimpleNamespace(
        members=members, is_over=look, stop=lambda: stops.append(1), note_end=lambda _: None
    )
    tensors = [torch.ones(1)]
    call = DelegatedCall(communicator, Call("all_reduce", tensors, tensors, op="SUM"), Terms())
    call.issue(mine)
    assert (call.finish(), bool(stops)) == (not is_over, is_over)
    assert tensors[0].item() == (1 if is_over else 2)
    if is_over:
        answer()
    answers[0].wait()
