"""State under the names that ``torch.distributed.checkpoint.state_dict`` gives it.

That module would make an optimizer without state take a step, so it is not used here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reknit import _torch

from . import _codec


def _wrappers(root: nn.Module) -> list[str]:
    """The paths of the modules that another only wraps, the innermost first."""
    each = root.named_modules(remove_duplicate=False)
    children = ((path, _torch.tensors.unwrapped(module)) for path, module in each)
    return [f"{path}.{child}.".removeprefix(".") for path, child in children if child][::-1]


def _without(wrappers: list[str], key: str) -> str:
    for path in wrappers:
        if key.startswith(path):
            key = path[: path.rfind(".", 0, -1) + 1] + key.removeprefix(path)
    return key


def of_parameters(
    parameters: Iterable[Tensor], objects: Mapping[str, object], others: Iterable[nn.Module]
) -> dict[str, Tensor]:
    names: dict[int, str] = {}
    roots = [(f"{name}.", root) for name, root in objects.items()]
    for prefix, root in roots + [("", module) for module in others]:
        if isinstance(root, nn.Module):
            wrappers = _wrappers(root)
            for key, parameter in root.named_parameters():
                names.setdefault(id(parameter), prefix + _without(wrappers, key))
    named: dict[str, Tensor] = {}
    for at, tensor in enumerate(filter(_codec.is_tensor, parameters)):
        name = names.get(id(tensor))
        named[name if name and name not in named else f"parameter {at}"] = tensor
    return named


def _without_sparse(value: Any) -> Any:
    """PyTorch's checkpoints have no form for them, so reknit keeps their parts by itself."""
    if type(value) is not dict:
        return value
    return {key: _without_sparse(it) for key, it in value.items() if not _codec.is_sparse(it)}


def naming(objects: Mapping[str, object]) -> dict[str, Any]:
    """What `canonical` must know of the objects, as plain values."""
    wrappers, keys = {}, {}
    parameters: dict[int, str] = {}
    for name, root in objects.items():
        if isinstance(root, nn.Module):
            wrappers[name] = _wrappers(root)
            for key, parameter in root.named_parameters():
                parameters.setdefault(id(parameter), _without(wrappers[name], key))
    for name, optimizer in objects.items():
        if isinstance(optimizer, torch.optim.Optimizer):
            own = (p for group in optimizer.param_groups for p in group["params"])
            keys[name] = [parameters.get(id(p), str(at)) for at, p in enumerate(own)]
    return {"wrappers": list(wrappers.items()), "keys": list(keys.items())}


def canonical(naming: dict[str, Any], states: dict[str, Any]) -> dict[str, Any]:
    """Modules lose the prefixes of their wrappers, and optimizers name their parameters."""
    named = dict(states)
    for name, wrappers in naming["wrappers"]:
        named[name] = {_without(wrappers, key): value for key, value in states[name].items()}
    for name, keys in naming["keys"]:
        state = states[name]
        if {"state", "param_groups"} <= state.keys() and len(set(keys)) == len(keys):
            named[name] = state | {
                "state": {
                    keys[at] if isinstance(at, int) else at: v for at, v in state["state"].items()
                },
                "param_groups": [
                    g | {"params": [keys[at] for at in g["params"]]} for g in state["param_groups"]
                ],
            }
    return {name: _without_sparse(state) for name, state in named.items()}
