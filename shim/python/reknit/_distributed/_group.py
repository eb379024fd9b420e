"""The process group that a script holds. It stays the same object while epochs come and go."""

# PyTorch declares several forms of each collective; these are the ones that it calls itself.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reknit import _torch
from reknit._basics import _progress
from reknit._basics._call import Call, Members
from reknit._native import UsageError
from reknit._transport._work import Work

from ._session import Session

BACKEND = "reknit"
_OP_NAMES = {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}  # type: ignore[call-overload]
# Whoever asks for a blocking call does not look at its work: NCCL gives none at all.
_DONE = Work([])


def _list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _reduction(options: Any, tensors: list[Tensor]) -> tuple[str, Any]:
    """The name of the operation, and what each rank first multiplies by, if anything."""
    op = getattr(options, "reduceOp", options)
    name = "SUM" if op is None else str(getattr(op, "op", op).name)
    if name not in ("SUM", "AVG", "PREMUL_SUM") and any(t.is_complex() for t in tensors):
        raise UsageError(f"complex numbers have no {name} here; use SUM or AVG")
    return ("SUM", _torch.groups.factor_of(op)) if name == "PREMUL_SUM" else (name, None)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@_torch.graphs.never_compiled
class Group(_torch.groups.NamedGroup):
    def __init__(self, session: Session, members: Members) -> None:
        seats = session.present(members).seats
        super().__init__(seats.index(session.seat), len(seats))
        self._session, self._members = session, members
        # The answers that compiled graphs hold as constants.
        self._compiled_in: dict[str, int] = {}
        self._follow_plan()
        _progress.current().join(members.name)
        session.routes.add_group(members)
        session.on_switch.insert(0, self._follow_plan)

    def _follow_plan(self) -> None:
        seats = self._session.present(self._members).seats
        self._rank, self._size = seats.index(self._session.seat), len(seats)
        ranks = {seat: rank for rank, seat in enumerate(self._session.seats)}
        _torch.groups.set_members(self, [ranks[seat] for seat in seats])
        if not self._compiled_in.items() <= {("rank", self._rank), ("size", self._size)}:
            self._compiled_in.clear()
            torch.compiler.reset()

    def rank(self) -> int:
        if _torch.graphs.is_asking():
            self._compiled_in["rank"] = self._rank
        return self._rank

    def size(self) -> int:
        if _torch.graphs.is_asking():
            self._compiled_in["size"] = self._size
        return self._size

    def go_on_alone(self) -> None:
        """For a last save by a framework's code, which writes only on rank 0."""
        self._rank, self._size = 0, 1

    def name(self) -> str:
        return BACKEND

    def _run(self, call: Call, options: Any = None) -> Work:
        return self._session.collective(self._members, call, getattr(options, "asyncOp", True))

    def _parts(self, whole: Tensor, sizes: list[int], kind: str) -> tuple[list[Tensor], Tensor]:
        """A tensor's elements in one run for each rank, and the contiguous tensor they lie in."""
        if whole.numel() != sum(sizes) or len(sizes) != self._size:
            self._session.rules.note(self._members, kind)  # The script may count on the full size.
            raise UsageError(
                f"{kind} on {self._size} ranks needs a tensor of {' + '.join(map(str, sizes[:8]))}"
                f"{' + ...' * (len(sizes) > 8)} elements, but got one of shape {tuple(whole.shape)}"
            )
        dense = _torch.tensors.local(whole).detach().contiguous()
        return list(dense.view(-1).split(sizes)), dense

    def _run_into(self, whole: Tensor, dense: Tensor, call: Call, options: Any) -> Work:
        work = self._run(call, options).giving([whole])
        return work if whole.is_contiguous() else work.and_then(lambda: whole.detach().copy_(dense))

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Call("barrier", [], []), opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Its error names every rank that has not come in time."""
        # Ranks may give different time-outs, so each call gets a communicator of its own.
        name = f"{self._members.name}, monitored"
        members = self._members._replace(
            name=name, timeout=timeout or self._members.timeout, is_monitored=True
        )
        self._session.native.renew(members)
        self._session.collective(members, Call("barrier", [], []))

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        if (
            type(opts) is dist.AllreduceOptions
            and not opts.asyncOp
            and type(tensors) is list
            and len(tensors) == 1
            and self._session.all_reduce_at_once(
                self._members,
                tensors[0],
                _OP_NAMES[int(opts.reduceOp.op)],  # type: ignore[arg-type, union-attr]
            )
        ):
            return _DONE
        return self._reduce("all_reduce", _list(tensors), opts, 0)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        is_root = _root(opts) == self._rank
        mine = [tensor if is_root else tensor.detach().clone() for tensor in _list(tensors)]
        return self._reduce("reduce", mine, opts, _root(opts)).giving(_list(tensors))

    def _reduce(self, kind: str, tensors: list[Tensor], options: Any, root: int) -> Work:
        op, factor = _reduction(options, tensors)
        works = []
        for tensor in tensors:
            if factor is not None:
                tensor.detach().mul_(factor)
            if tensor.is_sparse and (kind, op) == ("all_reduce", "SUM"):
                self._sum_sparse(tensor)
            else:
                works.append(self._run(Call(kind, [], [_real(tensor)], op, root), options))
        return Work.of_all(works).giving(tensors)

    def _sum_sparse(self, tensor: Tensor) -> None:
        mine = tensor.detach().coalesce()
        counts = torch.empty(self._size, dtype=torch.int64, device="cpu")
        self.all_gather_single(counts, counts.new_tensor([len(mine.values())])).wait()
        gathered = []
        for rows in (mine.indices().t(), mine.values()):
            gathered.append(rows.new_empty(int(counts.sum()), *rows.shape[1:]))
            self.allgather(list(gathered[-1].split(counts.tolist())), rows).wait()
        total = torch.sparse_coo_tensor(
            gathered[0].t(), gathered[1], mine.shape, check_invariants=False
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._run(Call("broadcast", [], _list(tensors), root=_root(opts)), opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = outputs if isinstance(inputs, Tensor) else outputs[0]
        if len({part.numel() for part in parts}) > 1:
            return self.alltoall(parts, _list(inputs) * self._size, opts)
        self._check_list("all_gather", parts, _list(inputs)[0])
        return self._run(Call("all_gather", _list(inputs), parts), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        parts, dense = self._parts(output, [input.numel()] * self._size, "all_gather")
        return self._run_into(output, dense, Call("all_gather", [input], parts), opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        each = zip(zip(*outputs, strict=True), inputs, strict=True)
        return Work.of_all([self.allgather(list(parts), input, opts) for parts, input in each])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return Work.of_all([self.all_gather_single(*pair, opts) for pair in pairs])

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = outputs[0] if outputs else []
        if _root(opts) == self._rank:
            self._check_list("gather", parts, inputs[0])
        return self._run(Call("gather", inputs, parts, root=_root(opts)), opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if _root(opts) != self._rank:
            return self.gather([], [input], opts)
        parts, dense = self._parts(output, [input.numel()] * self._size, "gather")
        return self._run_into(output, dense, Call("gather", [input], parts, root=self._rank), opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = inputs[0] if inputs else []
        if _root(opts) == self._rank:
            self._check_list("scatter", parts, outputs[0])
        return self._run(Call("scatter", parts, outputs, root=_root(opts)), opts)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *_: Any, **__: Any
    ) -> Work:
        parts, (output,) = inputs[0], outputs
        sizes = [part.numel() for part in parts]
        if len(set(sizes)) > 1 and len(parts) == self._size and sizes[self._rank] == output.numel():
            total = torch.cat([part.detach().flatten() for part in parts])
            mine = total.split(sizes)[self._rank].view(output.shape)
            return (
                self._reduce("all_reduce", [total], opts, 0)
                .and_then(lambda: output.detach().copy_(mine))
                .giving(outputs)
            )
        self._check_list("reduce_scatter", parts, output)
        op, factor = _reduction(opts, outputs)
        parts = [_real(part if factor is None else part.detach() * factor) for part in parts]
        return self._run(Call("reduce_scatter", parts, [_real(output)], op), opts).giving(outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        parts, _ = self._parts(input, [output.numel()] * self._size, "reduce_scatter")
        return self.reduce_scatter([output], [parts], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return Work.of_all([self.reduce_scatter_single(*pair, opts) for pair in pairs])

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Call("all_to_all", inputs, outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        def parts(tensor: Tensor, rows: list[int]) -> tuple[list[Tensor], Tensor]:
            rows = rows or [len(tensor) // self._size] * self._size
            row = math.prod(tensor.shape[1:])
            return self._parts(tensor, [count * row for count in rows], "all_to_all")

        (inputs, _), (outputs, dense) = parts(input, input_rows), parts(output, output_rows)
        return self._run_into(output, dense, Call("all_to_all", inputs, outputs), opts)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:
        return Work.of_all(
            [self._run(Call("send", [t], [], root=dstRank, tag=tag)) for t in tensors]
        )

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int = 0) -> Work:
        return Work.of_all(
            [self._run(Call("recv", [], [t], root=srcRank, tag=tag)) for t in tensors]
        )

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _check_list(self, kind: str, parts: list[Tensor], one: Tensor) -> None:
        sizes = [part.numel() for part in parts]
        if sizes != [one.numel()] * self._size:
            self._session.rules.note(self._members, kind)
            raise UsageError(
                f"{kind} needs {self._size} tensors of {one.numel()} elements, one for each rank, "
                f"but got {sizes[:16]}"
            )

    def set_timeout(self, timeout: timedelta) -> None:
        """It holds from the next epoch on, or from the group's first call."""
        self._members = self._members._replace(timeout=timeout)

    def shutdown(self) -> None:
        if self._follow_plan in self._session.on_switch:
            self._session.on_switch.remove(self._follow_plan)

    # The names by which PyTorch's C++ and its older releases ask.
    getRank, getSize, getBackendName, abort = rank, size, name, shutdown
    allreduce_coalesced, alltoall_base = allreduce, all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single


def world() -> Group | None:
    """The default group, if it is one of reknit's."""
    default = dist.group.WORLD
    return default if isinstance(default, Group) else None
