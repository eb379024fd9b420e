"""Makes DDP's buffers equal to rank 0's, with no wait of the host for a device."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import BroadcastOptions, ProcessGroup

from reknit import _torch
from reknit._basics import _memory

from . import _ddp

# The host's buffers travel as one tensor if there are many, and they are small on the whole.
_MANY, _MEAN_BYTES = 16, 8 << 10


class SharedBuffers:
    def __init__(self, gather_among_copies: Callable[[bytes], list[bytes]]) -> None:
        self._gather = gather_among_copies
        # Of a device's integer buffers, when they were last shared.
        self._versions: list[tuple[int, int]] = []

    def share(self, is_before_forward: bool) -> None:
        """Integers would hold the host before a forward pass. So those on a device are left out
        there, unless some rank has changed one since the last vote."""
        shared = [(ddp.process_group, _ddp.shared_buffers(ddp)) for ddp in _ddp.instances()]
        costly = [it for _, its in shared for it in its if not it.is_cpu and _holds_the_host(it)]
        if costly and is_before_forward:
            has_changed = _versions(costly) != self._versions
            if not any(self._gather(b"!" * has_changed)):
                shared = [(g, [it for it in its if not _holds_the_host(it)]) for g, its in shared]
        for group, buffers in shared:
            by_kind: dict[object, list[Tensor]] = defaultdict(list)
            for buffer in buffers:
                by_kind[buffer.is_cpu or buffer.device, buffer.dtype].append(buffer)
            for alike in by_kind.values():
                _broadcast(group, alike)
        self._versions = _versions(costly)


def _broadcast(group: ProcessGroup, buffers: list[Tensor]) -> None:
    """The backend takes any number of tensors in one broadcast, if they are of one kind."""
    options = BroadcastOptions()
    options.rootRank, options.asyncOp = 0, False
    are_many = len(buffers) >= _MANY and buffers[0].is_cpu and set(map(type, buffers)) == {Tensor}
    if are_many and sum(map(operator.attrgetter("nbytes"), buffers)) <= _MEAN_BYTES * len(buffers):
        with torch.no_grad():
            own = _torch.tensors.flatten(buffers)
        group.broadcast([theirs := own.clone()], options)
        if not torch.equal(own.view(torch.uint8), theirs.view(torch.uint8)):
            _torch.tensors.unflatten_into(buffers, theirs)
    else:
        group.broadcast(buffers, options)


def _holds_the_host(buffer: Tensor) -> bool:
    return not (buffer.is_cpu or _memory.has_floats(buffer))


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(it), 0 if it.is_inference() else _torch.tensors.version(it)) for it in buffers]
