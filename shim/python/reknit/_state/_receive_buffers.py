"""Where a joiner receives each tensor: in its own if that fits, so it holds no second copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from reknit import _torch
from reknit._basics import _devices, _memory

from . import _codec


class Landing:
    def __init__(self, forms: list[Any], names: list[str | None], homes: dict[str, Tensor]) -> None:
        self._forms = forms
        # Views of the joiner's own, with their dimensions in the order in which they are sent.
        self._places: dict[int, Tensor] = {}
        self.tensors: list[Any] = [None] * len(forms)
        indices = {name: index for index, name in enumerate(names)}
        taken: dict[int, list[range]] = {}
        for name, home in homes.items():
            index = indices.get(name)
            if index is None or not _codec.has_form(home, forms[index]):
                continue
            place = _codec.as_in_memory(home, forms[index])
            if not _memory.is_dense(place) or place.is_inference():
                continue
            # Two that share memory here may be apart in the donor.
            start = place.storage_offset() * place.itemsize
            others = taken.setdefault(_torch.tensors.storage_id(place), [])
            if all(other.stop <= start or start + place.nbytes <= other.start for other in others):
                others.append(range(start, start + place.nbytes))
                self._places[index], self.tensors[index] = place, home.detach()

    def buffer(self, index: int, is_direct: bool) -> Tensor:
        """Memory for a tensor's bytes: the host's, unless they come from device to device."""
        place, form = self._places.get(index), self._forms[index]
        if place is not None and (place.is_cpu or is_direct):
            return place
        return _codec.allocate(form, _devices.home(form[3]) if is_direct else _devices.HOST)

    def settle(self, index: int, buffer: Tensor) -> None:
        place = self._places.get(index)
        if place is None:
            self.tensors[index] = _codec.unpack(self._forms[index], buffer)
            return
        if place is not buffer:
            place.copy_(buffer)
        # Caches such as autocast's go by it.
        torch.autograd.graph.increment_version(place)
