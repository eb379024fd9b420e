"""Turns a call into one that every library takes: flat tensors, on the backend's device."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reknit import _torch
from reknit._basics import _memory
from reknit._basics._call import Call

from ._gloo_work import gloo_work
from ._libraries import Gloo, Library

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")


class _Flat:
    """Tensors end to end. Where they lie so on the device already, only `must_copy` copies."""

    def __init__(
        self,
        tensors: list[Tensor],
        device: torch.device,
        dtype: torch.dtype,
        load: bool,
        must_copy: bool = False,
    ) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self.sizes = [tensor.nbytes // dtype.itemsize for tensor in tensors]
        in_place = None if must_copy else _memory.joined(self._tensors)
        self.is_copy = in_place is None or in_place.device != device
        if in_place is None or self.is_copy:
            self.whole = torch.empty(sum(self.sizes), dtype=dtype, device=device)
            for tensor, part in self._pairs() if load else ():
                part.copy_(tensor)
        else:
            self.whole = in_place.view(dtype)

    def parts(self) -> list[Tensor]:
        return list(self.whole.split(self.sizes))

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._tensors, self.parts(), strict=True) if self._tensors else ()
        return [(t, part.view(t.dtype).view(t.shape)) for t, part in pairs if t.numel()]

    def unload(self) -> None:
        for tensor, part in self._pairs() if self.is_copy else ():
            tensor.copy_(part)


class Issued(NamedTuple):
    work: Any
    # Puts the result in place, and says whether that took a copy.
    hand_over: Callable[[], bool]


def issue(library: Library, call: Call, timeout: timedelta) -> Issued:
    backend, kind, is_gloo = library.backend, call.kind, isinstance(library, Gloo)
    dtype = call.outputs[0].dtype if kind in _REDUCTIONS else torch.uint8
    source = _Flat(call.inputs, library.device, dtype, load=True)
    # A call that was left behind may start much later, and first copy its own input to its output.
    must_copy = is_gloo and bool(call.inputs) and kind not in _REDUCTIONS
    target = _Flat(call.outputs, library.device, dtype, load=not call.inputs, must_copy=must_copy)
    # Not every release of Gloo takes a mean, or adds truth values as `or` does.
    is_mean = is_gloo and call.op == "AVG"
    op = "SUM" if is_mean else "MAX" if (dtype, call.op) == (torch.bool, "SUM") else call.op

    def options(blank: Any) -> Any:
        blank.timeout = timeout
        for name, value in (("reduceOp", getattr(dist.ReduceOp, op)), ("rootRank", call.root)):
            if hasattr(blank, name):
                setattr(blank, name, value)
        return blank

    result = target.whole
    if kind == "reduce_scatter" and is_gloo:
        total = source.whole.clone()
        result = total.split(source.sizes)[library.rank]
        work = backend.allreduce([total], options(dist.AllreduceOptions()))
    elif kind == "reduce_scatter":
        scatter = _torch.groups.reduce_scatter_single(backend)
        work = scatter(result, source.whole, options(dist.ReduceScatterOptions()))
    elif kind == "all_reduce":
        work = backend.allreduce([result], options(dist.AllreduceOptions()))
    elif kind == "reduce":
        work = backend.reduce([result], options(dist.ReduceOptions()))
    elif kind == "broadcast":
        work = backend.broadcast([result], options(dist.BroadcastOptions()))
    elif kind == "all_gather":
        gather = _torch.groups.all_gather_single(backend)
        work = gather(result, source.whole, options(_torch.groups.all_gather_options()))
    elif kind == "gather":
        parts = [target.parts()] if call.outputs else []
        work = backend.gather(parts, [source.whole], options(dist.GatherOptions()))
    elif kind == "scatter":
        parts = [source.parts()] if call.inputs else []
        work = backend.scatter([result], parts, options(dist.ScatterOptions()))
    elif kind == "all_to_all":
        sizes = target.sizes, source.sizes
        work = backend.alltoall_base(result, source.whole, *sizes, options(dist.AllToAllOptions()))
    elif kind == "send":
        work = backend.send([source.whole], 1, call.tag)
    else:
        work = backend.recv([result], 0, call.tag)

    def hand_over(_held: _Flat = source) -> bool:
        if is_mean:
            result.div_(library.size, rounding_mode=None if dtype.is_floating_point else "trunc")
        if result is not target.whole:
            target.whole.copy_(result)
        target.unload()
        return target.is_copy

    if isinstance(library, Gloo):
        work = gloo_work(library, work, call, timeout)
    # The call may end outside that mode, where such a tensor cannot be written.
    if any(tensor.is_inference() for tensor in (result, *call.outputs)):
        return Issued(work, torch.inference_mode()(hand_over))
    return Issued(work, hand_over)
