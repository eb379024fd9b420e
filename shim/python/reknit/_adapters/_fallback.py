"""Says whether an adapter can run a script's loop, and if it cannot, why."""

from __future__ import annotations

import os
import sys

import torch.distributed as dist
from torch import nn

from reknit._basics import _progress
from reknit._distributed import _group
from reknit._distributed._group import BACKEND
from reknit._loop import _loop
from reknit._state import _codec, _per_rank, _unrecoverable

# An adapter stands in for a part of the framework's loop, so it serves only what it is tested with.
RELEASES = {
    "transformers": ("4.57", "5.27"),
    "lightning": ("2.5", "2.6"),
    "pytorch_lightning": ("2.5", "2.6"),
}


def other_release(package: str) -> str | None:
    version, known = str(sys.modules[package].__version__), RELEASES[package]
    if ".".join(version.split(".")[:2]) in known:
        return None
    return f"{package} {version} (it knows {' and '.join(known)})"


def other_job() -> str | None:
    if _loop.has_begun():
        _loop.close_at_exit()
        return "a second training in one script"
    if not dist.is_initialized() and os.environ["WORLD_SIZE"] == "1":
        dist.init_process_group(BACKEND)
    if _group.world() is None:
        return "a process group that was made before the framework was imported"
    return None


def own_state(model: nn.Module, *others: object, may_be_sharded: bool = False) -> str | None:
    found = _unrecoverable.find([model, *others], is_vouched_for=False)
    if reason := found.reason if found else _per_rank.tied_to_the_size([]):
        return f"this script, in which {reason}"
    if not may_be_sharded and _per_rank.is_sharded(model.parameters()):
        return "a model that the script has sharded by itself"
    return (
        None
        if _codec.can_encode(model.state_dict())
        else "a model that holds other than plain tensors"
    )


def announce(what: str) -> None:
    _progress.current().train_without_job()
    if os.environ["RANK"] == "0":
        print(
            f"reknit: the adapter does not support {what}, so the framework runs its own loop, "
            "and a fault stops every worker",
            file=sys.stderr,
        )
