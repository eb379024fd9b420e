"""Makes DDP's buffers equal to rank 0's, with no wait of the host for a device."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.distributed import BroadcastOptions

from reknit import _torch
from reknit._basics import _memory

from . import _ddp


class SharedBuffers:
    def __init__(self, gather_among_copies: Callable[[bytes], list[bytes]]) -> None:
        self._gather = gather_among_copies
        # Of a device's integer buffers, when they were last shared.
        self._versions: list[tuple[int, int]] = []

    def share(self, is_before_forward: bool) -> None:
        """Integers would hold the host before a forward pass. So those on a device are left out
        there, unless some rank has changed one since the last vote."""
        shared = [(ddp.process_group, _ddp.shared_buffers(ddp)) for ddp in _ddp.instances()]
        costly = [it for _, buffers in shared for it in buffers if _holds_the_host(it)]
        if costly and is_before_forward:
            has_changed = _versions(costly) != self._versions
            if not any(self._gather(b"!" * has_changed)):
                shared = [(g, [it for it in its if not _holds_the_host(it)]) for g, its in shared]
        options = BroadcastOptions()
        options.rootRank, options.asyncOp = 0, False
        for group, buffers in shared:
            # The backend takes any number of tensors in one broadcast, if they are of one kind.
            for kind in dict.fromkeys((buffer.device, buffer.dtype) for buffer in buffers):
                group.broadcast([it for it in buffers if (it.device, it.dtype) == kind], options)
        self._versions = _versions(costly)


def _holds_the_host(buffer: Tensor) -> bool:
    return not (buffer.is_cpu or _memory.has_floats(buffer))


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(it), 0 if it.is_inference() else _torch.tensors.version(it)) for it in buffers]
