"""Autograd, tensors, modules and loaders."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Interrupted


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], object]) -> bool:
    """Has `callback` run at the end of the backward pass; False if its last node has run."""
    if torch._C._current_autograd_node() is None:
        return False
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]
    return True


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which this thread makes them."""
    return int(torch._C._autograd._get_sequence_nr())


@functools.cache
def _saved_by(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def free_activations(tensors: Iterable[Tensor], since: int) -> None:
    """Of the nodes behind these that were made from that number on. None can run afterwards."""
    nodes: list[Any] = []
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # A view may have lost track of its base.
            nodes.append(tensor.grad_fn)
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen or node._sequence_nr() < since:
            continue
        seen.add(node)
        nodes += [before for before, _ in node.next_functions]
        for name in _saved_by(type(node)):  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # The backward pass has freed them already.
                saved = getattr(node, name)
                for one in saved if isinstance(saved, tuple) else [saved]:
                    with contextlib.suppress(RuntimeError):  # Or it is none, or has hooks.
                        one.register_hooks(lambda _: None, lambda nothing: nothing)


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """Equal for views of one tensor. Unlike its address, asking does not count as a write."""
    return int(tensor.untyped_storage()._cdata)


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that costs nothing unless one of the two is written to, where that can be had."""
    # A write moves the original, which a CUDA graph or a NumPy view of it would not follow.
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if is_plain and tensor.is_cpu and tensor.untyped_storage().resizable():
        try:
            return torch._lazy_clone(tensor.detach())
        except RuntimeError:
            pass
    return None


def is_unwritten(tensor: Tensor, copy: Tensor) -> bool:
    """Whether a tensor has not been written to since this `lazy_copy` of it."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(copy))


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """A scripted module has something else, which can only be read."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """All but its children and parameters."""
    return {
        name: it for name, it in vars(module).items() if name not in ("_modules", "_parameters")
    }


def _held(modules: Iterable[nn.Module], kind: str, view: str = "values") -> list[Any]:
    """With no Python code for each, since a model may have thousands and this runs in each step.
    A scripted module has something else in the place of each dict."""
    holders = filter(None, map(operator.attrgetter(kind), modules))
    return list(itertools.chain.from_iterable(map(operator.methodcaller(view), holders)))


def parameters_in(modules: Iterable[nn.Module]) -> list[nn.Parameter | None]:
    return _held(modules, "_parameters")


def buffers_in(modules: Iterable[nn.Module]) -> list[Tensor | None]:
    return _held(modules, "_buffers")


def are_same(some: list[Any], others: list[Any]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


class ModuleTree:
    """Walks a tree of modules again only when it has changed."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._parents: list[nn.Module] = []
        self._children: list[Any] = []
        self._places: tuple[list[str], list[int]] = [], []
        self._empty_dicts: list[Any] = []

    def below(self, root: nn.Module) -> list[nn.Module]:
        """Those of ``root.modules()``, level by level."""
        is_same = are_same([root, *_held(self._parents, "_modules")], self._children)
        if not is_same or self._places != self._present_places() or any(self._empty_dicts):
            self._walk(root)
        return self._modules

    def _present_places(self) -> tuple[list[str], list[int]]:
        """The children's names, and how many each parent has."""
        counts = map(len, map(operator.attrgetter("_modules"), self._parents))
        return _held(self._parents, "_modules", "keys"), list(counts)

    def _walk(self, root: nn.Module) -> None:
        found, level = {id(root): root}, [root]
        while level:
            level = [
                it for it in _held(level, "_modules") if it is not None and id(it) not in found
            ]
            found.update(zip(map(id, level), level, strict=True))
        self._modules = list(found.values())
        # A list of modules replaces its dict as it loses one.
        lists = nn.ModuleList, nn.Sequential
        self._parents = [it for it in self._modules if it._modules or isinstance(it, lists)]
        self._children = [root, *_held(self._parents, "_modules")]
        self._places = self._present_places()
        self._empty_dicts = [it._modules for it in self._modules if not it._modules]


def watch_forms(tensors: list[Tensor]) -> Callable[[], bool]:
    """Gives one call that is true only if none has another type, shape or order since. It may be
    false for less, such as autocast."""
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guard.check, *tensors)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(operator.attrgetter("_version"), tensors))


def has_plain_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its ``state_dict`` is only its groups and ``state``, and loading does no more."""
    kinds = ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(torch.optim.Optimizer, name)
        for name in ("state_dict", "load_state_dict")
    ) and not any(getattr(optimizer, f"_optimizer_{kind}_hooks", True) for kind in kinds)


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def is_dtensor(value: object) -> bool:
    # Importing the module takes a second, and nothing is one before that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """A DTensor's shard, the result of a functional collective, or else the tensor itself."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    is_async = type(tensor).__name__ == "AsyncCollectiveTensor"
    result: Tensor = tensor.trigger_wait() if is_async else tensor
    return result


def forget_functional_work(outputs: Iterable[Tensor]) -> None:
    """PyTorch holds the work of a functional collective until its result is waited for."""
    c10d: Any = torch._C._distributed_c10d
    for output in outputs if c10d._get_work_registry_size() else ():
        with contextlib.suppress(Exception, Interrupted):
            torch.ops._c10d_functional.wait_tensor(output)


def unwrapped(module: nn.Module) -> str | None:
    """The name of the child that `module` only wraps, and that checkpoints name in its place."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return "module"
    return next(
        (n for n in ("_orig_mod", "_checkpoint_wrapped_module") if n in module._modules), None
    )


def as_a_loader_starts(action: Callable[[], None]) -> None:
    """Has each forked process of a DataLoader run `action`, once it has its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    usual = handling._set_worker_signal_handlers

    def set_handlers() -> None:
        usual()
        action()

    handling._set_worker_signal_handlers = set_handlers


def before_each_batch(action: Callable[[Any], None]) -> None:
    """Has the iterator of every DataLoader call `action` with itself."""
    kind: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    usual = kind.__next__

    def following(iterator: Any) -> Any:
        action(iterator)
        return usual(iterator)

    kind.__next__ = following


def has_given_batches(iterator: Any) -> bool:
    """Whether a DataLoader's iterator has, since its present pass began."""
    return bool(iterator._num_yielded)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values as they are, since coalescing them would change later sums."""
    return tensor._indices(), tensor._values()
