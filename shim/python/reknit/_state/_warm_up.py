"""Lets a joiner compile and allocate before it enters, while the others train on.

A founder notes how its first steps call the compiled modules. A joiner makes the same calls,
forward and backward, with ones for floats. Other tensors may be indices, and keep their values. It
runs no step of the script's, whose code might log or save.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zlib
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reknit import _torch
from reknit._basics import _devices, _memory, _progress
from reknit._distributed import _ddp
from reknit._distributed._session import Session
from reknit._native import UsageError

from . import _codec, _forgotten
from ._state import State, put_buffer

# Dynamo compiles again when it first sees a shape or a number change.
_STEPS = 3
_MOST_PASSES, _MOST_BYTES = 8, 1 << 19


def _compiled_modules(state: State) -> dict[str, nn.Module]:
    """The outermost ones, by names that all workers give them."""
    named = [(repr(name), it) for name, it in state.objects.items()]
    found: dict[nn.Module, str] = {}
    for name, it in named + list(_forgotten.modules_of_the_script()):
        if isinstance(it, nn.Module) and _torch.graphs.has_compiled_parts(it):
            found.setdefault(it, name)
    inner = {part for root in found for part in root.modules() if part is not root}
    return {name: root for root, name in found.items() if root not in inner}


class PassRecorder:
    def __init__(self, state: State, session: Session) -> None:
        self._session, self._steps, self._is_new = session, 0, False
        self._seen: list[Any] = []
        self._passes: list[Any] = []
        self._stops = [
            _torch.graphs.before_calls(module, functools.partial(self._note, name, module))
            for name, module in _compiled_modules(state).items()
        ]

    def _note(self, name: str, module: nn.Module, *arguments: Any) -> None:
        encoder, kinds = _codec.Encoder(), _devices.built_in()
        with contextlib.suppress(UsageError):  # An argument cannot be described.
            described = {
                "module": name,
                "arguments": encoder.encode(arguments, name),
                "tensors": [
                    [_codec.form_of(it), it.requires_grad] for it in _originals(arguments, encoder)
                ],
                "training": module.training,
                "syncs buffers": any(ddp.broadcast_buffers for ddp in _ddp.instances()),
                "grad": torch.is_grad_enabled(),
                "autocast": {
                    kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
                    for kind in kinds
                    if torch.is_autocast_enabled(kind)
                },
            }
            if len(self._seen) < _MOST_PASSES and described not in self._seen:
                self._seen.append(described)
                whole = described | {"values": list(map(_values_of, encoder.tensors))}
                if len(json.dumps(whole)) <= _MOST_BYTES:
                    self._passes.append(whole)
                    self._is_new = True

    def on_commit(self) -> None:
        if self._is_new:
            self._is_new = False
            self._session.record_passes(self._passes)
        self._steps += 1
        while self._stops and self._steps >= _STEPS:
            self._stops.pop()()


def _values_of(tensor: Tensor) -> str | None:
    if _memory.has_floats(tensor):
        return None
    return b64encode(zlib.compress(_memory.read(_codec.pack(tensor)[1]), 1)).decode()


def _tensor_of(form: list[Any], values: str | None) -> Tensor:
    host = _codec.allocate(form).fill_(1)
    if values:
        _memory.write(host, zlib.decompress(b64decode(values)))
    return _codec.unpack(form, host)


def _originals(arguments: Any, encoder: _codec.Encoder) -> list[Tensor]:
    """The encoder's are detached."""
    given = filter(_codec.is_tensor, _torch.graphs.tensors_in(arguments))
    by_identity = {_codec.identity(tensor): tensor for tensor in given}
    return [by_identity.get(_codec.identity(tensor), tensor) for tensor in encoder.tensors]


def warm_up(state: State, session: Session) -> None:
    """A kernel's failed assertion ends a joiner. The seat's next one then does without."""
    begun = Path(f"{os.environ['REKNIT_WORKER_SOURCES']}-warm-up-{session.seat}")
    if session.recorded_passes and not begun.exists():
        begun.touch()
        _run_all(state, session)
        if device := _devices.of(state.parameters()):
            _devices.finish_stream(device)
        begun.unlink()


def _run_all(state: State, session: Session) -> None:
    modules = _compiled_modules(state)
    for described in session.recorded_passes:
        if (root := modules.get(described["module"])) is None:
            continue
        modes = [(part, part.training) for part in root.modules()]
        buffers = [
            (part, name, buffer, None if buffer is None else buffer.detach().clone())
            for part in root.modules()
            for name, buffer in _torch.tensors.own_buffers(part).items()
        ]
        # A model may refuse such inputs. It then compiles in its first step.
        with (
            _progress.label("warm-up"),
            session.rules.skipping_calls(),
            contextlib.suppress(Exception),
        ):
            _run(root, described)
        _torch.fsdp.forget_pass(state.sharded)
        state.reshard()
        root.zero_grad()
        for part, training in modes:
            part.training = training
        for buffer in buffers:
            put_buffer(*buffer)


def _run(root: nn.Module, described: dict[str, Any]) -> None:
    tensors = [
        _tensor_of(form, values).requires_grad_(wants_grad)
        for (form, wants_grad), values in zip(
            described["tensors"], described["values"], strict=True
        )
    ]
    args, options = _codec.decode(described["arguments"], tensors)
    if root.training != described["training"]:
        root.train(described["training"])
    with torch.set_grad_enabled(described["grad"]), contextlib.ExitStack() as stack:
        if not described["syncs buffers"]:
            stack.enter_context(_ddp.without_buffer_sync())
        for kind, dtype in described["autocast"].items():
            stack.enter_context(torch.autocast(kind, _codec.dtype_named(dtype)))
        outputs = _torch.graphs.tensors_in(root(*args, **options))
    if roots := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(roots, list(map(torch.zeros_like, roots)))
