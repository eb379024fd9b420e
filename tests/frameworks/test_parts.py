"""The parts of the adapters that need no framework."""

import collections
import json
import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from reknit._data._passes import Indexed, Iterated, Member, Place
from reknit._state._attributes import Attributes


def test_attributes_go_back_in_place_and_leave_an_open_file_alone(tmp_path):
    history, sums = [1], collections.defaultdict(list, loss=[2])
    it = types.SimpleNamespace(
        history=history, sums={"train": sums}, total=torch.ones(2), file=None
    )
    attributes = Attributes({"it": it})
    kept = attributes.keep()
    with open(tmp_path / "log", "w") as it.file:
        history.append(2)
        sums["loss"].append(3)
        it.total += 1
        it.new = 5
        attributes.restore(kept)
        assert it.history is history and history == [1] and sums == {"loss": [2]}
        assert it.total.tolist() == [1, 1] and not hasattr(it, "new") and not it.file.closed


def test_a_joiner_keeps_what_is_each_ranks_own_and_the_disk_gets_no_secret():
    ranks = [types.SimpleNamespace(rank=at, count=0, key="secret") for at in range(3)]
    donor, other, joiner = (Attributes({"it": it}) for it in ranks)
    donor.compare(lambda mine: [mine, json.dumps(other._first).encode()])
    ranks[0].count = 7
    joiner.load_state_dict(donor.state_dict())
    assert (ranks[2].rank, ranks[2].count) == (2, 7)
    assert donor.changes() == joiner.changes() == {"values": {"it/count": 7}}


@pytest.fixture
def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_any_number_of_ranks_share_the_batches_of_all_seats(alone, ranks):
    def loader(seat):
        return DataLoader(range(37), 2, sampler=DistributedSampler(range(37), 4, seat))

    def batches_of(seat):
        (own := loader(seat)).sampler.set_epoch(3)
        return [batch.tolist() for batch in own][3:]

    found = []
    for rank in range(ranks):
        own = loader(0)
        window = Indexed(own, own.sampler.set_epoch, 4, 0).window(
            Place(3, 3), 3, Member(rank, ranks, 0)
        )
        assert (window.size, window.seats, window.ends_pass) == (2, 4, True)
        found += [batch.tolist() for batch in window.batches]
    assert found == [batch for seat in range(4) for batch in batches_of(seat)]


def test_a_samplers_generator_runs_on_from_pass_to_pass(alone):
    def loader():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(
            range(9), 9, sampler=WeightedRandomSampler([1] * 9, 9, generator=generator)
        )

    own, data = loader(), Indexed(loader(), lambda _: None, 1, 0)
    passes = [next(iter(own)).tolist() for _ in range(4)]
    for index in (2, 3, 3, 0):
        assert data.window(Place(index, 0), 1, Member(0, 1, 0)).batches[0].tolist() == passes[index]


def test_an_iterable_is_read_from_any_place_and_a_window_can_come_again():
    class Counting:
        def __iter__(self):
            return iter(range(7))

    data = Iterated(Counting(), lambda _: None, is_collective=False)
    windows = [data.window(Place(0, start), 3, Member(0, 1, 0)) for start in (3, 3, 6, 0, 7)]
    assert [(it.batches, it.ends_pass) for it in windows] == [
        ([3, 4, 5], False), ([3, 4, 5], False), ([6], True), ([0, 1, 2], False), ([], True),
    ]  # fmt: skip
