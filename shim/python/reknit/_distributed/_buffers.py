"""Makes DDP's buffers equal to rank 0's, with no wait of the host for a device."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed import BroadcastOptions, ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from reknit import _torch
from reknit._basics import _memory
from reknit._basics._small_tensors import Packer
from reknit._torch.tensors import ModuleTree

from . import _ddp

# The host's buffers travel as one tensor if there are many, and they are small on the whole.
_MANY, _MEAN_BYTES = 16, 8 << 10


class SharedBuffers:
    def __init__(self, gather_among_copies: Callable[[bytes], list[bytes]]) -> None:
        self._gather = gather_among_copies
        # Of a device's integer buffers, when they were last shared.
        self._versions: list[tuple[int, int]] = []
        self._known: weakref.WeakKeyDictionary[nn.Module, tuple[ModuleTree, Packer]]
        self._known = weakref.WeakKeyDictionary()

    def share(self, is_before_forward: bool) -> None:
        """Integers would hold the host before a forward pass. So those on a device are left out
        there, unless some rank has changed one since the last vote."""
        shared = [(ddp.process_group, self._share_small(ddp)) for ddp in _ddp.instances()]
        costly = [it for _, its in shared for it in its if _holds_the_host(it)]
        if costly and is_before_forward:
            has_changed = _versions(costly) != self._versions
            if not any(self._gather(b"!" * has_changed)):
                shared = [(g, [it for it in its if not _holds_the_host(it)]) for g, its in shared]
        for group, buffers in shared:
            # The backend takes any number of tensors in one broadcast, if they are of one kind.
            for kind in dict.fromkeys((buffer.device, buffer.dtype) for buffer in buffers):
                _broadcast(group, [it for it in buffers if (it.device, it.dtype) == kind])
        self._versions = _versions(costly)

    def _share_small(self, ddp: DistributedDataParallel) -> list[Tensor]:
        """Gives the buffers that are left to share."""
        tree, packer = self._known.setdefault(ddp, (ModuleTree(), Packer(on_devices=False)))
        buffers = _ddp.shared_buffers(ddp, tree)
        if len(buffers) < _MANY:
            return buffers
        if not (pack := packer.pack(buffers)).others:
            [(_, own)] = pack.parts
            _broadcast(ddp.process_group, [theirs := own.clone()])
            if not torch.equal(own, theirs):
                packer.unpack(theirs)
            return []
        on_host = list(filter(operator.attrgetter("is_cpu"), buffers))
        if not _are_many_and_small(on_host):
            return buffers
        _broadcast_as_one(ddp.process_group, on_host)
        return [it for it in buffers if not it.is_cpu]


def _broadcast(group: ProcessGroup, tensors: list[Tensor]) -> None:
    options = BroadcastOptions()
    options.rootRank, options.asyncOp = 0, False
    group.broadcast(tensors, options)


def _are_many_and_small(buffers: list[Tensor]) -> bool:
    """All ranks find the same, however their buffers lie in memory."""
    if len(buffers) < _MANY or not set(map(type, buffers)) <= {Tensor, nn.Parameter}:
        return False
    return sum(map(operator.attrgetter("nbytes"), buffers)) <= _MEAN_BYTES * len(buffers)


def _broadcast_as_one(group: ProcessGroup, buffers: list[Tensor]) -> None:
    """It matches the broadcast of a rank that has all of them in one pack."""
    hosts = list(map(_memory.on_host, buffers))
    _broadcast(group, [_memory.as_bytes(it) for it in hosts if it.numel()])
    _memory.copy_back(zip(buffers, hosts, strict=True))


def _holds_the_host(buffer: Tensor) -> bool:
    return not (buffer.is_cpu or _memory.has_floats(buffer))


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(it), 0 if it.is_inference() else _torch.tensors.version(it)) for it in buffers]
