"""A worker's part in ``reknit rehearse``: it writes its state down after each step, and may die."""

from __future__ import annotations

import functools
import json
import os
import signal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._distributed import _ddp
from reknit._native import REHEARSAL_VARIABLE
from reknit._state import _codec, _fingerprint
from reknit._state._forgotten import parameters_of
from reknit._state._state import State

from . import _variables

# A prime, so that no row or column of a tensor falls into one sum.
_SUMS = 13
_CHUNK = _SUMS << 18


def _entry(name: str, kind: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"name": name, "kind": kind, "exact": str(value)[:200]}
    elements = _fingerprint.flat(value)
    sums = torch.zeros(_SUMS, dtype=torch.float64, device="cpu")
    for chunk in elements.split(_CHUNK):
        real = (chunk.abs() if chunk.is_complex() else chunk).to("cpu", torch.float64)
        sums += nn.functional.pad(real, (0, -len(real) % _SUMS)).view(-1, _SUMS).sum(0)
    exact = f"#{_fingerprint.digests([elements])[0]}"
    return {"name": name, "kind": kind, "exact": exact, "sums": sums.nan_to_num(0, 0, 0).tolist()}


def _leaves(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        items = [(f"{name}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        items = [(f"{name}[{at}]", item) for at, item in enumerate(value)]
    else:
        return {name: sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value}
    return {path: leaf for item in items for path, leaf in _leaves(*item).items()}


class Rehearsal:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._folder, self._kills = Path(orders["folder"]), orders["kills"]
        self.steps: int = orders["steps"]
        self.checkpoint_dir = self._folder / "checkpoints"
        self._restarts = orders["action"] == "restart"
        self._steering: _variables.Steering | None = None
        self._read_later: _variables.ReadAfterTheLoop | None = None
        self._entries: dict[str, dict[str, Any]] = {}
        self._epsilon = 0.0

    def saves_before(self, step: int) -> bool:
        """A job of one replica has no survivor to save for its restart."""
        return bool(self._restarts and step in self._kills)

    def begin_step(self) -> None:
        self._steering = self._steering or _variables.Steering()
        self._read_later = self._read_later or _variables.ReadAfterTheLoop()
        self._entries = {
            name: _entry(f"the variable {name}", "other", value)
            for name, value in self._steering.read().items()
        }

    def before_commit(self, step: int, seat: int) -> None:
        mark = self._folder / f"killed-{step}"
        if seat == 0 and step in self._kills and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def before_update(self, state: State, optimizer: torch.optim.Optimizer) -> None:
        settings = _fingerprint.settings(state.named_optimizers)
        entries = [_entry(f"{name} at the update", "setting", it) for name, it in settings.items()]
        updated = set(map(id, parameters_of(optimizer)))
        for name, parameter in state.named_parameters().items():
            if id(parameter) in updated and parameter.grad is not None:
                entries.append(_entry(f"the gradient of {name}", "gradient", parameter.grad))
                self._epsilon = max(self._epsilon, torch.finfo(parameter.dtype).eps)
        self._entries |= {entry["name"]: entry for entry in entries}

    def record(self, state: State, step: int, seat: int) -> None:
        state.reshard()
        entries = list(self._entries.values())
        trained = set(map(id, state.trained()))
        parameters = state.named_parameters()
        for owner, module in state.other_modules.all().items():
            parameters |= {f"{name} of {owner}": p for name, p in module.named_parameters()}
        for name, parameter in parameters.items():
            entries.append(
                _entry(name, "other" if id(parameter) in trained else "follower", parameter)
            )
            for owner, optimizer in state.named_optimizers.items():
                for key, item in _fingerprint.kept_for(parameter, optimizer):
                    entries.append(_entry(f"{owner}'s {key} of {name}", "other", item))
        for name, value in (state.objects | state.found).items():
            if isinstance(value, nn.Module):
                rest = {f"{name}.{key}": buffer for key, buffer in value.named_buffers()}
            else:
                is_done = isinstance(value, torch.optim.Optimizer)
                rest = {} if is_done else _leaves(name, value.state_dict())
            entries += [
                _entry(key, "other", it)
                for key, it in rest.items()
                if _codec.is_tensor(it) or not isinstance(it, Tensor)
            ]
        copies = _variables.copies_of_weights(
            [p for p in parameters.values() if id(p) in trained],
            known=[*parameters.values(), *state.tensors()],
        )
        entries += [_entry(f"the variable {name}", "other", it) for name, it in copies.items()]
        for name, digest in self._read_later.changed().items() if self._read_later else ():
            entries.append(_entry(f"the variable {name}, read after the loop,", "other", digest))
        # A hook may sum in half precision.
        has_hooks = any(map(_torch.ddp.hook_states, _ddp.instances()))
        epsilon = torch.finfo(torch.bfloat16).eps if has_hooks else self._epsilon
        record = {"step": step, "seat": seat, "epsilon": epsilon, "entries": entries}
        (draft := self._folder / f"draft-{seat}").write_text(json.dumps(record))
        draft.replace(self._folder / "records" / f"{step}-{seat}")


@functools.cache
def current() -> Rehearsal | None:
    orders = os.environ.get(REHEARSAL_VARIABLE)
    return Rehearsal(json.loads(orders)) if orders else None
