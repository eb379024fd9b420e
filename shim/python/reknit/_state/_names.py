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


def _without_wrappers(root: nn.Module, key: str) -> str:
    module: object = root
    kept = []
    for name in key.split("."):
        if not (isinstance(module, nn.Module) and name == _torch.tensors.unwrapped(module)):
            kept.append(name)
        module = getattr(module, name, None)
    return ".".join(kept)


def of_parameters(
    parameters: Iterable[Tensor], objects: Mapping[str, object], others: Iterable[nn.Module]
) -> dict[str, Tensor]:
    names: dict[int, str] = {}
    roots = [(f"{name}.", root) for name, root in objects.items()]
    for prefix, root in roots + [("", module) for module in others]:
        for key, parameter in root.named_parameters() if isinstance(root, nn.Module) else ():
            names.setdefault(id(parameter), prefix + _without_wrappers(root, key))  # type: ignore[arg-type]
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


def canonical(objects: Mapping[str, object], states: dict[str, Any]) -> dict[str, Any]:
    """Modules lose the prefixes of their wrappers, and optimizers name their parameters."""
    named = dict(states)
    parameters: dict[int, str] = {}
    for name, root in objects.items():
        if isinstance(root, nn.Module):
            named[name] = {_without_wrappers(root, k): v for k, v in states[name].items()}
            for key, parameter in root.named_parameters():
                parameters.setdefault(id(parameter), _without_wrappers(root, key))
    for name, optimizer in objects.items():
        state = states[name]
        if (
            isinstance(optimizer, torch.optim.Optimizer)
            and {"state", "param_groups"} <= state.keys()
        ):
            own = [p for group in optimizer.param_groups for p in group["params"]]
            keys = [parameters.get(id(p), str(at)) for at, p in enumerate(own)]
            if len(set(keys)) == len(keys):
                named[name] = state | {
                    "state": {
                        keys[at] if isinstance(at, int) else at: v
                        for at, v in state["state"].items()
                    },
                    "param_groups": [
                        g | {"params": [keys[at] for at in g["params"]]}
                        for g in state["param_groups"]
                    ],
                }
    return {name: _without_sparse(state) for name, state in named.items()}
