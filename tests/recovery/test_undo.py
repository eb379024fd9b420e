"""An undo point of many small tensors, with no job around it."""

import copy

import pytest
import torch
from torch import nn

from reknit._basics._small_tensors import Packer
from reknit._state._state import State
from reknit._state._undo import UndoPoint


@pytest.fixture
def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 70), nn.BatchNorm1d(70), nn.Linear(70, 70))
    model.register_buffer("halves", torch.ones(3, dtype=torch.bfloat16))
    model.register_buffer("turned", torch.rand(2, 3).t())
    optimizer = torch.optim.AdamW(model.parameters())
    (state := State({"model": model, "optimizer": optimizer})).survey()
    return model, optimizer, state


def train(model, optimizer):
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def held(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def test_a_whole_update_is_taken_back_also_the_first_and_also_twice(parts):
    model, optimizer, state = parts
    for _ in range(3):
        before, kept = held(model, optimizer), UndoPoint(state, whole=True)
        for _ in range(2):
            train(model, optimizer)
            assert not kept.is_unwritten()
            kept.restore()
            torch.testing.assert_close(held(model, optimizer), before, rtol=0, atol=0)
        train(model, optimizer)


@pytest.mark.parametrize("is_between_steps", [False, True])
def test_tensors_that_get_other_memory_are_followed(parts, is_between_steps):
    model, optimizer, state = parts

    def replace():
        model[0].bias.data = torch.rand(70)
        model.halves = model.halves * 3

    UndoPoint(state, whole=False)
    if is_between_steps:
        replace()
    before, kept = held(model, optimizer), UndoPoint(state, whole=False)
    replace()
    model[1].weight.data.mul_(2)
    model.turned.add_(1)
    kept.restore()
    torch.testing.assert_close(held(model, optimizer), before, rtol=0, atol=0)


def test_what_changes_its_shape_in_place_or_lies_deep_in_a_group_is_taken_back(parts):
    model, optimizer, state = parts
    train(model, optimizer)
    UndoPoint(state, whole=True)
    model.halves.unsqueeze_(0)
    before, kept = held(model, optimizer), UndoPoint(state, whole=True)
    for layer in (model[0], model[2]):
        optimizer.state[layer.weight]["exp_avg"].data = torch.ones(2, *layer.weight.shape)
    kept.restore()
    torch.testing.assert_close(held(model, optimizer), before, rtol=0, atol=0)

    optimizer.param_groups[0]["counts"] = {"updates": 0}
    kept = UndoPoint(state, whole=True)
    optimizer.param_groups[0]["counts"]["updates"] += 1
    kept.restore()
    assert optimizer.param_groups[0]["counts"] == {"updates": 0}


def test_a_view_of_memory_that_was_freed_is_not_read():
    flat, packer = torch.ones(8), Packer(on_devices=False)
    tensors = [flat[:4], flat[4:], torch.ones(2)]
    assert packer.pack(tensors).others == []
    flat.untyped_storage().resize_(0)
    assert packer.pack(tensors).others == [0, 1]
