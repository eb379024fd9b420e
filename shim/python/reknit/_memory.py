"""Tensors as the raw bytes that the native plane moves."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch
from torch import Tensor

from ._native import UsageError


def on_host(tensor: Tensor) -> Tensor:
    """The tensor itself if its bytes lie in order in host memory, and otherwise such a copy."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise UsageError(
            "the reknit backend takes dense tensors only, not sparse, quantized or meta ones"
        )
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()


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
