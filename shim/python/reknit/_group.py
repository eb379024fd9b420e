"""The process group that a script holds. It stays the same object while epochs come and go."""

# PyTorch declares several forms of each collective; these are the ones that it calls itself.
# mypy: disable-error-code="override"

from __future__ import annotations

from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from . import _torch
from ._native import UsageError
from ._session import Members, Session
from ._work import Work

BACKEND = "reknit"


def _list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op(options: Any) -> str:
    op = getattr(options, "reduceOp", options)
    return "SUM" if op is None else str(getattr(op, "op", op).name)


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


class Group(_torch.NamedGroup):
    def __init__(self, session: Session, members: Members) -> None:
        seats = session.present(members)
        super().__init__(seats.index(session.seat), len(seats))
        self._session, self._members = session, members
        self._follow_plan()
        session.on_switch.append(self._follow_plan)

    def _follow_plan(self) -> None:
        seats = self._session.present(self._members)
        self._rank, self._size = seats.index(self._session.seat), len(seats)
        ranks = {seat: rank for rank, seat in enumerate(self._session.seats)}
        _torch.set_members(self, [ranks[seat] for seat in seats])

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return BACKEND

    # The names by which PyTorch's C++ asks.
    getRank, getSize, getBackendName = rank, size, name

    def _run(
        self,
        kind: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        options: Any,
        op: str = "SUM",
        root: int = 0,
    ) -> Work:
        background = getattr(options, "asyncOp", True)
        return self._session.collective(self._members, kind, inputs, outputs, op, root, background)

    def _split(self, whole: Tensor, part: Tensor, kind: str) -> list[Tensor]:
        if whole.numel() != part.numel() * self._size or not whole.is_contiguous():
            raise UsageError(
                f"{kind} needs a contiguous tensor of {self._size} x {part.numel()} elements, "
                f"but got one of shape {tuple(whole.shape)}"
            )
        return list(whole.detach().view(self._size, part.numel()).unbind())

    def barrier(self, opts: Any = None) -> Work:
        return self._run("barrier", [], [], opts)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        return self._run("all_reduce", [], _list(tensors), opts, op=_op(opts))

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        mine = (
            _list(tensors)
            if _root(opts) == self._rank
            else [t.detach().clone() for t in _list(tensors)]
        )
        return self._run("all_reduce", [], mine, opts, op=_op(opts))

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._run("broadcast", [], _list(tensors), opts, root=_root(opts))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(
            "all_gather", _list(inputs), outputs if isinstance(inputs, Tensor) else outputs[0], opts
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run("all_gather", [input], self._split(output, input, "all_gather"), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run("gather", inputs, outputs[0] if outputs else [], opts, root=_root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run("scatter", inputs[0] if inputs else [], outputs, opts, root=_root(opts))

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *_: Any, **__: Any
    ) -> Work:
        return self._run("reduce_scatter", inputs[0], outputs, opts, op=_op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(
            "reduce_scatter",
            self._split(input.contiguous(), output, "reduce_scatter"),
            [output],
            opts,
            op=_op(opts),
        )

    def shutdown(self) -> None:
        if self._follow_plan in self._session.on_switch:
            self._session.on_switch.remove(self._follow_plan)

    abort = shutdown


def _refuse(name: str) -> Any:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"the reknit backend has no {name}; it has all_reduce, reduce, broadcast, all_gather, "
            "gather, scatter, reduce_scatter, barrier and their forms for objects"
        )

    return method


for _name in (
    *("send", "recv", "recv_anysource", "alltoall", "alltoall_base", "all_to_all_single"),
    *("allreduce_coalesced", "allgather_coalesced", "gather_single", "monitored_barrier"),
):
    setattr(Group, _name, _refuse(_name))


def world() -> Group | None:
    """The default group, if it is one of reknit's."""
    default = dist.group.WORLD
    return default if isinstance(default, Group) else None
