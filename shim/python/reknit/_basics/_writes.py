"""Which of a device's tensors a collective has written to. That changes no tensor's version."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from reknit import _torch

# By storage, the number of its last write.
_written: dict[int, int] = {}
_count = 0


def note(tensors: Iterable[Tensor]) -> None:
    global _count
    _count += 1
    for tensor in tensors:
        _written[_torch.tensors.storage_id(tensor)] = _count


def count() -> int:
    return _count


def has_any_since(tensor: Tensor, count: int) -> bool:
    if not _written or tensor.is_cpu or tensor.is_sparse:
        return False
    return _written.get(_torch.tensors.storage_id(_torch.tensors.local(tensor)), 0) > count


def forget() -> None:
    _written.clear()
