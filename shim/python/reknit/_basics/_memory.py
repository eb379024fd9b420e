"""Tensors as the raw bytes that the native plane moves."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor

from reknit import _torch
from reknit._native import UsageError


def plain(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors that hold the bytes of these, which must be dense."""
    if all(type(t) is Tensor and t.layout == torch.strided and t.is_cpu for t in tensors):
        return tensors
    for tensor in tensors:
        if _torch.tensors.is_dtensor(tensor):
            raise UsageError(
                "a collective takes no DTensor; give it to_local(), or use redistribute()"
            )
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            raise UsageError(
                "the reknit backend takes dense tensors, "
                "and sparse ones only to all_reduce their SUM"
            )
    return list(map(_torch.tensors.local, tensors))


def joined(tensors: list[Tensor]) -> Tensor | None:
    """A flat view of tensors that lie end to end in one storage, if they do."""
    if not tensors or not all(is_dense(t) and t.numel() for t in tensors):
        return None
    first, end = tensors[0], tensors[0].storage_offset()
    storage = _torch.tensors.storage_id(first)
    for tensor in tensors:
        if (_torch.tensors.storage_id(tensor), tensor.storage_offset(), tensor.dtype) != (
            storage,
            end,
            first.dtype,
        ):
            return None
        end += tensor.numel()
    return first.as_strided((end - first.storage_offset(),), (1,))


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements lie in memory in order, and as they read."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def dense(tensor: Tensor) -> Tensor:
    """Its elements in order on its own device, copied only if they must be."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def has_floats(tensor: Tensor) -> bool:
    """Real or complex ones. Any other element may serve as an index."""
    return tensor.is_floating_point() or tensor.is_complex()


def on_host(tensor: Tensor) -> Tensor:
    """The tensor itself if its bytes lie in order in host memory, and otherwise such a copy."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise UsageError("reknit moves dense tensors only, not sparse, quantized or meta ones")
    if tensor.is_cpu and is_dense(tensor):
        return tensor
    return dense(tensor).cpu()


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, whose writes change no version."""
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def spans(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


def read(tensor: Tensor) -> bytes:
    host = on_host(tensor)
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def from_bytes(data: bytes) -> Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    write(tensor, data)
    return tensor


def write(tensor: Tensor, data: bytes) -> None:
    host = on_host(tensor)
    ctypes.memmove(host.data_ptr(), data, min(host.nbytes, len(data)))
    copy_back([(tensor, host)])


def copy_back(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Brings results from what `on_host` gave to the tensors that it was given."""
    for tensor, host in pairs:
        if host is not tensor:
            tensor.detach().copy_(host)
