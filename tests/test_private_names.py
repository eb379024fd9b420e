"""What reknit._torch assumes of PyTorch's private names, so that a new release fails here first."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from reknit import _ddp, _torch


@pytest.fixture
def world(monkeypatch):
    """With no launcher's variables, only `bypass_rendezvous` lets this succeed."""
    monkeypatch.delenv("RANK", raising=False)
    dist.init_process_group("reknit")
    yield
    dist.destroy_process_group()


def test_other_backends_still_meet_as_usual(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="RANK expected"):
        dist.init_process_group("gloo")


def test_new_group_asks_for_its_backend(world, monkeypatch):
    c10d, asked = dist.distributed_c10d, []
    monkeypatch.setattr(c10d, "_new_process_group_helper", c10d._new_process_group_helper)
    _torch.groups.before_new_group(lambda *question: asked.append(question) or "gloo")
    assert dist.get_backend(dist.new_group([0])) == "reknit"
    dist.new_group([0], use_local_synchronization=True)
    assert asked == [([0], "reknit", True), ([0], "reknit", False)]


def test_a_groups_members_can_be_renumbered(world):
    _torch.groups.set_members(group := dist.new_group([0]), [5, 0])
    assert dist.get_process_group_ranks(group) == [5, 0] and dist.get_rank(group) == 1


def test_the_objects_of_a_broadcast_can_be_reached(world, monkeypatch):
    seen, objects = [], ["id"]
    monkeypatch.setattr(
        dist.distributed_c10d,
        "broadcast",
        lambda *_, **__: seen.append(_torch.groups.objects_being_broadcast()),
    )
    dist.broadcast_object_list(objects, src=0)
    assert len(seen) == 2 and seen[1] is objects and _torch.groups.objects_being_broadcast() is None


def test_a_group_without_a_backend_has_a_name():
    group = _torch.groups.NamedGroup(0, 1)
    group._set_group_name("7")
    group._set_group_desc("side")
    assert (group.group_name, group.group_desc) == ("7", "side")


def test_a_callback_runs_at_the_end_of_the_backward_pass_and_its_error_keeps_its_type():
    def last():
        assert (
            _torch.tensors.in_backward()
            and not _torch.tensors.after_backward(last)
            and leaf.grad is not None
        )
        raise KeyboardInterrupt

    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda grad: grad if _torch.tensors.after_backward(last) else 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        leaf.sum().backward()
    assert not _torch.tensors.in_backward()


def test_a_lazy_copy_keeps_the_old_value_and_a_write_is_seen():
    tensor = torch.zeros(3)
    copy, version = _torch.tensors.lazy_copy(tensor), _torch.tensors.version(tensor)
    assert (
        _torch.tensors.storage_id(tensor)
        == _torch.tensors.storage_id(tensor[1:])
        != _torch.tensors.storage_id(copy)
    )
    assert (tensor + 1).sum() == 3 and _torch.tensors.is_unwritten(tensor)
    tensor.add_(1)
    assert (
        copy.sum() == 0
        and not _torch.tensors.is_unwritten(tensor)
        and _torch.tensors.version(tensor) != version
    )
    view = tensor.numpy()
    assert _torch.tensors.lazy_copy(tensor) is None and view.sum() == 3


def test_a_modules_own_tensors_include_those_outside_its_state_dict():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("mask", mask := torch.ones(1), persistent=False)
    assert _torch.tensors.own_buffers(module) == {"mask": mask}
    assert _torch.tensors.own_parameters(module) == {"weight": module.weight, "bias": None}


def test_a_scaler_can_unscale_again():
    scaler, weight = torch.amp.GradScaler("cpu", 4.0), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    _torch.tensors.forget_unscaling(scaler)
    scaler.unscale_(optimizer)
    assert weight.grad == 0.25


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_new_reducer_keeps_its_hook_and_its_parameters(world, static_graph):
    def hook(sizes, bucket):
        sizes.append(bucket.buffer().numel())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    ddp, sizes = DistributedDataParallel(nn.Linear(2, 1), static_graph=static_graph), []
    assert ddp in _ddp.instances()
    ddp.register_comm_hook(sizes, hook)
    ddp(torch.ones(2))  # Its backward pass never comes.
    ddp.requires_grad_(False)
    _torch.ddp.rebuild_reducer(ddp)
    ddp.requires_grad_(True)
    for _ in range(2):
        for context in (_torch.ddp.hold_back_sync(ddp, _ddp.rebuild), contextlib.nullcontext()):
            with context:
                ddp(torch.ones(2)).sum().backward()
    assert sizes == [3, 3] and ddp.module.bias.grad == 4


def test_delayed_gradients_are_held_back_and_restored_in_their_buffer(world, monkeypatch):
    net, calls = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), []
    delayed = {
        "delay_all_reduce_named_params": [("1.bias", net[1].bias)],
        "param_to_hook_all_reduce": net[0].weight,
    }
    ddp = DistributedDataParallel(net, **delayed)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, **_: calls.append(tensor.item()))
    _torch.ddp.restore_grad([ddp], net[1].bias, torch.tensor([10.0]))
    with _torch.ddp.hold_back_sync(ddp, _ddp.rebuild):
        ddp(torch.ones(1)).sum().backward()
    ddp(torch.ones(1)).sum().backward()
    assert calls == [12]
