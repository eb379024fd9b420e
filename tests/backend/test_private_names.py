"""What reknit._torch assumes of PyTorch's private names, so that a new release fails here first."""

import contextlib
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reknit
from reknit import _torch
from reknit._distributed import _ddp
from reknit._state import _names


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
    assert (tensor + 1).sum() == 3 and _torch.tensors.is_unwritten(tensor, copy)
    tensor.add_(1)
    later = _torch.tensors.lazy_copy(tensor)
    assert (
        copy.sum() == 0
        and not _torch.tensors.is_unwritten(tensor, copy)
        and _torch.tensors.is_unwritten(tensor, later)
        and _torch.tensors.version(tensor) != version
    )
    view = tensor.numpy()
    assert _torch.tensors.lazy_copy(tensor) is None and view.sum() == 3


def test_a_modules_own_tensors_include_those_outside_its_state_dict():
    module = nn.Linear(1, 1, bias=False)
    module.register_buffer("mask", mask := torch.ones(1), persistent=False)
    assert _torch.tensors.own_buffers(module) == {"mask": mask}
    assert _torch.tensors.parameters_in([module]) == [module.weight, None]
    root = nn.Sequential(nn.ReLU(), nn.Sequential(module, nn.BatchNorm1d(1)), module)
    below = _torch.tensors.ModuleTree().below(root)
    assert sorted(map(id, below)) == sorted(map(id, root.modules()))
    assert set(map(id, _torch.tensors.buffers_in(below))) >= set(map(id, root.buffers()))
    assert _torch.tensors.versions([torch.ones(1), torch.ones(1).add_(1)]) == [0, 1]
    optimizer = torch.optim.SGD(module.parameters())
    assert _torch.tensors.has_plain_state(optimizer)
    optimizer.register_load_state_dict_post_hook(print)
    assert not _torch.tensors.has_plain_state(optimizer)


def test_a_tree_of_modules_follows_every_change():
    leaf, listed, tree = nn.Linear(1, 1), nn.ModuleList(), _torch.tensors.ModuleTree()
    root = nn.Sequential(leaf, listed)
    for change in [
        lambda: None,
        lambda: leaf.add_module("inner", nn.ReLU()),
        lambda: (listed.append(nn.ReLU()), listed.pop(0), listed.append(nn.Tanh())),
        lambda: listed.__setitem__(0, nn.ReLU()),
        lambda: root.pop(0),
    ]:
        change()
        assert sorted(map(id, tree.below(root))) == sorted(map(id, root.modules()))
    assert tree.below(leaf) == [leaf, leaf.inner]


@pytest.mark.parametrize(
    "view", [torch.t, torch.flatten, lambda it: it[:1], lambda it: it.view(torch.int32)]
)
def test_another_form_at_the_same_address_is_seen(view):
    tensors = [torch.ones(1), torch.ones(2, 2)]
    have_their_forms = _torch.tensors.watch_forms(tensors)
    tensors[1].add_(1)
    assert have_their_forms()
    tensors[1].data = view(tensors[1])
    assert not have_their_forms()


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


def test_a_reducer_with_fixed_buckets_has_them_from_its_first_step(world):
    def hook(sizes, bucket):
        sizes.append(bucket.buffer().numel())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    net = nn.Sequential(*(nn.Linear(width, width + 1, bias=False) for width in (600, 601, 602)))
    ddp, sizes = DistributedDataParallel(net, bucket_cap_mb=1), []
    ddp.register_comm_hook(sizes, hook)
    _torch.ddp.rebuild_reducer(ddp, fix_buckets=True)
    for _ in range(3):
        ddp(torch.ones(600)).sum().backward()
    assert sizes == [602 * 603, 601 * 602, 600 * 601] * 3


def test_placements_can_be_described_and_made_again():
    from torch.distributed.tensor.placement_types import Partial, Replicate, Shard, _StridedShard

    for placement in (Shard(1), _StridedShard(0, split_factor=2), Replicate(), Partial("avg")):
        made = _torch.meshes.placement_from(_torch.meshes.describe_placement(placement))
        assert made == placement and type(made) is type(placement)


def test_a_shard_knows_its_place_in_the_whole(world):
    from torch.distributed.tensor import Shard, distribute_tensor

    spread = distribute_tensor(torch.ones(2, 3), reknit.mesh("cpu"), [Shard(1)])
    assert list(map(_torch.meshes.offsets_of, (spread, torch.ones(1)))) == [[0, 0], None]


def test_zero_says_where_it_updates(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for overlaps in (False, True):
        weights = nn.Linear(1, 1).parameters()
        zero = ZeroRedundancyOptimizer(weights, torch.optim.Adam, overlap_with_ddp=overlaps)
        assert _torch.ddp.updates_in_a_hook(zero) == overlaps


def test_fsdp_trains_on_after_a_backward_pass_that_was_cut_short(world):
    from torch.distributed.fsdp import fully_shard

    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    for module in (*net, net):
        fully_shard(module, mesh=reknit.mesh("cpu"))

    def gradients():
        net(torch.ones(2)).sum().backward()
        grads = [_torch.tensors.local(parameter.grad) for parameter in net.parameters()]
        net.zero_grad()
        return grads

    expected = gradients()
    (hidden := torch.ones(2, requires_grad=True)).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net(hidden).sum().backward()
    _torch.fsdp.forget_pass(_torch.fsdp.among(net.modules()))
    net.zero_grad()
    torch.testing.assert_close(gradients(), expected)


def test_wrappers_are_left_out_of_a_checkpoints_names(world):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    net = nn.ModuleDict({"module": checkpoint_wrapper(nn.Linear(1, 1, bias=False))})
    net = torch.compile(DistributedDataParallel(net))
    assert list(
        _names.canonical(_names.naming({"net": net}), {"net": net.state_dict()})["net"]
    ) == ["module.weight"]


def test_nccls_options_and_calls_have_the_names_that_are_used():
    given = dist.ProcessGroupNCCL.Options()
    given.is_high_priority_stream, given.config.max_ctas = True, 7
    options = _torch.groups.nccl_options(timedelta(seconds=5), given)
    assert options.is_high_priority_stream and options.config.max_ctas == 7
    options.config.blocking = 0
    assert (
        options.config.blocking == 0 and len(dist.ProcessGroupNCCL.get_runtime_nccl_version()) == 3
    )
    for name in ("eager_connect_single_device", "get_error", "abort", "alltoall_base"):
        assert hasattr(dist.ProcessGroupNCCL, name)
    if hasattr(dist, "ProcessGroupNCCL2"):
        assert "device_id" in dist.ProcessGroupNCCL2.__init__.__doc__
        options.enable_reconfigure = True
        assert hasattr(dist.ProcessGroupNCCL2, "get_reconfigure_handle")
        # Gloo is connected by the same calls, and needs no GPU.
        device = dist.ProcessGroupGloo.create_device("127.0.0.1")
        of_gloo = _torch.groups.gloo_options(device, timedelta(seconds=5))
        of_gloo.enable_reconfigure = True
        gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, of_gloo)
        _torch.groups.configure(gloo, [gloo.get_reconfigure_handle()], timedelta(seconds=5))
        gloo.allreduce([torch.ones(1)]).wait()
    assert _torch.groups.all_gather_single(dist.ProcessGroupNCCL)
    assert _torch.groups.reduce_scatter_single(dist.ProcessGroupNCCL)


def test_only_an_abort_of_a_backends_own_counts():
    class Own(dist.ProcessGroup):
        def abort(self):
            pass

    class Inherited(dist.ProcessGroup):
        pass

    assert _torch.groups.own_abort(Own(0, 1)) and not _torch.groups.own_abort(Inherited(0, 1))


def test_only_the_activations_of_newer_nodes_are_freed():
    weight = torch.ones(2, requires_grad=True)
    older = weight.tanh()
    since = _torch.tensors.next_node_number()
    saved = weakref.ref((newer := (older * 2).sin()).grad_fn._saved_self.untyped_storage())
    assert saved() is not None
    _torch.tensors.free_activations([newer], since)
    assert saved() is None
    older.sum().backward()


def test_a_loaders_iterator_tells_of_each_batch(monkeypatch):
    kind, seen = torch.utils.data.dataloader._BaseDataLoaderIter, []
    monkeypatch.setattr(kind, "__next__", kind.__next__)
    _torch.tensors.before_each_batch(lambda it: seen.append(_torch.tensors.has_given_batches(it)))
    assert len(list(torch.utils.data.DataLoader(range(2)))) == 2 and seen == [False, True, True]


def test_the_state_of_a_comm_hook_can_be_reached(world):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    ddp.register_comm_hook(state := object(), lambda state, bucket: None)
    assert _torch.ddp.hook_states(ddp) == [state]


def test_a_sparse_tensor_gives_its_parts_uncoalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch.tensors.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]
