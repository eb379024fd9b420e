"""The functions that a metric of torchmetrics holds, by name, so that it can have a recipe.

That library's private names for them are used only here.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

from torch import nn

# The attributes that `give_functions` sets.
FUNCTIONS = frozenset(
    ("_reductions", "distributed_available_fn", "update", "compute", "_update_signature")
)


def is_a_metric(module: nn.Module) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__)


def reductions_of(module: nn.Module) -> dict[str, str] | None:
    """For each of a metric's states, how the ranks' are combined. None for any other module, and
    for a metric that has its own way, or holds a module, which may be a whole network."""
    if not is_a_metric(module) or list(module.children()):
        return None
    own, names = vars(module), {id(it): name for name, it in _reductions().items()}
    found = {state: names.get(id(it), "") for state, it in own["_reductions"].items()}
    is_usual = own["distributed_available_fn"] is _is_distributed()
    return found if is_usual and all(found.values()) else None


def joined_states(metric: nn.Module) -> list[str]:
    """Those that the ranks put end to end."""
    return [name for name, it in vars(metric)["_reductions"].items() if it is _reductions()["cat"]]


def give_functions(blank: nn.Module, reductions: dict[str, str]) -> None:
    """As for a metric that is unpickled, which wraps its own `update` and `compute` again."""
    functions = {state: _reductions()[name] for state, name in reductions.items()}
    cast(Any, blank).__setstate__(
        {"_reductions": functions, "distributed_available_fn": _is_distributed()}
    )


@functools.cache
def _reductions() -> dict[str, Callable[..., Any] | None]:
    """A closed list, since a checkpoint must not choose what code runs."""
    library = importlib.import_module("torchmetrics.utilities.data")
    names = ("sum", "mean", "max", "min", "cat")
    return {"none": None, **{name: getattr(library, f"dim_zero_{name}") for name in names}}


def _is_distributed() -> object:
    return importlib.import_module("torchmetrics.metric").jit_distributed_available
