"""Digests of tensors and of optimizers' settings, which are equal on replicas that are."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from reknit import _torch
from reknit._basics import _memory
from reknit._native import checksum

from . import _codec

# A device sums this many words at a time, with 16 bytes of memory for each.
_WORDS = 1 << 22
_SAMPLES = 32
_PLAIN = Tensor, torch.nn.Parameter
_SCALARS = frozenset({float, int, bool, str, type(None)})


def flat(tensor: Tensor) -> Tensor:
    """The elements that this worker holds, as they lie in memory."""
    held = _torch.tensors.local(tensor).detach()
    if held.is_sparse:
        return held.coalesce().values().reshape(-1)
    if not held.is_contiguous():
        held = held.permute(_codec.form_of(held)[2])
    return held.reshape(-1)


def weighted_sum(elements: Tensor) -> Tensor:
    """A digest that needs only a device's arithmetic. A change of any one word changes it."""
    raw = elements.contiguous().view(torch.uint8)
    words = raw.view({1: torch.uint8, 2: torch.int16}.get(elements.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=elements.device)
    for part in words.split(_WORDS):
        odd = torch.arange(1, 2 * len(part) + 1, 2, device=elements.device)
        total = total * 1_000_003 + odd.mul_(part).sum()
    return total


def begin(parts: Iterable[Tensor]) -> list[int | Tensor]:
    """Computed where each flat tensor is. The host does not wait for a device until `finish`."""
    return [_on_host(part) if part.is_cpu else weighted_sum(part) for part in parts]


def _on_host(part: Tensor) -> int:
    host = _memory.on_host(part)
    return checksum(b"", _memory.spans([host])) if host.numel() else 0


def finish(begun: list[int | Tensor]) -> list[int]:
    return list(map(int, begun))


def digests(parts: Iterable[Tensor]) -> list[int]:
    return finish(begin(parts))


def of_values(values: object) -> int:
    return checksum(repr(values).encode(errors="replace"), [])


def _is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return type(value) in _SCALARS or isinstance(value, numbers.Real)


def _plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """A number is one whatever type holds it."""
    plain = {}
    for key, value in group.items():
        if type(value) in _SCALARS:
            plain[key] = value
        elif key in ("params", "param_names"):
            plain[key] = len(value)
        elif isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1):
            plain[key] = float(value)
        elif _is_plain(value):
            plain[key] = value
    return plain


def of_settings(optimizers: Iterable[Optimizer]) -> int:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return of_values([sorted(_plain_settings(group).items()) for group in groups])


def settings(optimizers: Mapping[str, Optimizer]) -> dict[str, str]:
    """Each setting of each group, as text. Its parameters are only counted."""
    return {
        f"{name}.param_groups[{at}][{key!r}]": str(value)
        for name, optimizer in optimizers.items()
        for at, group in enumerate(optimizer.param_groups)
        for key, value in _plain_settings(group).items()
    }


def kept_for(parameter: Tensor, optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """What an optimizer keeps for a parameter: tensors, and plain values."""
    kept = optimizer.state.get(parameter)
    for key, value in kept.items() if isinstance(kept, dict) else ():
        if type(value) is Tensor:
            yield key, value
            continue
        for at, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if _codec.is_tensor(item) or _codec.is_sparse(item) or _is_plain(item):
                yield (str(key) if at is None else f"{key}[{at}]"), item


class Samples:
    """A few elements of each parameter on a device. A write through ``.data``, or by a captured
    graph, changes no version, and there is no copy-on-write to see it."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}

    def take(self, parameters: list[Tensor]) -> list[Tensor]:
        held = [_torch.tensors.local(it) for it in parameters if not it.is_cpu]
        held = [it for it in held if type(it) in _PLAIN and not (it.is_sparse or it.is_meta)]
        if (addresses := [it.data_ptr() for it in held]) != self._addresses:
            self._addresses, self._views = addresses, {}
            for elements in map(flat, held):
                views = self._views.setdefault((elements.device, elements.dtype), [])
                views.append(elements[:: len(elements) // _SAMPLES | 1])
        return [torch.cat(views).view(torch.uint8) for views in self._views.values()]


class Rotation:
    """Cuts the parameters into `length` parts of one size, each with its optimizers' state."""

    def __init__(self, parameters: list[Tensor], length: int) -> None:
        sizes = [_torch.tensors.local(parameter).numel() for parameter in parameters]
        most, filled = sum(sizes) // length + 1, 0
        # Each as the parameter, the range of its elements, and their number.
        self.parts: list[list[tuple[Tensor, int, int, int]]] = [[] for _ in range(length)]
        for parameter, size in zip(parameters, sizes, strict=True):
            start = 0
            while start < size:
                stop = min(size, start + most - filled % most)
                self.parts[filled // most].append((parameter, start, stop, size))
                filled, start = filled + stop - start, stop

    def begin(self, step: int, optimizers: list[Optimizer]) -> list[int | Tensor]:
        parts, spans, values = [], [], []
        for parameter, start, stop, size in self.parts[step % len(self.parts)]:
            kept = (item for o in optimizers for _, item in kept_for(parameter, o))
            for item in (parameter, *kept):
                if not isinstance(item, Tensor):
                    values.append(item)
                elif (
                    type(item) in _PLAIN
                    and item.is_cpu
                    and not item.is_sparse
                    and item.is_contiguous()
                ):
                    # A view for each would cost more than the hash.
                    count, width = item.numel(), item.itemsize
                    first, end = start * count // size, stop * count // size
                    if end > first:
                        spans.append((item.data_ptr() + first * width, (end - first) * width))
                else:
                    count = (elements := flat(item)).numel()
                    parts.append(elements[start * count // size : stop * count // size])
        return [*begin(parts), checksum(repr(values).encode(), spans)]
