"""A worker's state as a plain outline and its own part of each tensor.

A worker that lacks the objects, or holds other shards of them, can still make a checkpoint of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from reknit import _torch

from . import _codec, _names
from ._receive_buffers import Landing
from ._state import State


class Image(NamedTuple):
    outline: dict[str, Any]
    tensors: list[Tensor]

    def decode(self) -> Any:
        """With a plain shard in the place of each DTensor."""
        return _codec.decode(self.outline["state"], self.tensors)

    def parameters(self) -> dict[int, int]:
        """For each place among the state's parameters, that among the tensors."""
        each = ((str(name).split(), index) for index, name in enumerate(self.outline["names"]))
        return {int(words[1]): index for words, index in each if words[0] == "parameter"}


def describe(state: State, for_checkpoints: bool) -> Image:
    """It copies nothing."""
    description, tensors = state.export()
    outline = {
        "state": description,
        "forms": list(map(_codec.form_of, tensors)),
        "names": state.names_of(tensors),
    }
    if for_checkpoints:
        outline["naming"] = _names.naming(state.objects)
        outline["offsets"] = list(map(_torch.meshes.offsets_of, tensors))
    return Image(outline, list(map(_torch.tensors.local, tensors)))


def load(state: State, image: Image) -> None:
    """The state shares no memory with the image afterwards."""
    forms = image.outline["forms"]
    _torch.fsdp.forget_pass(state.sharded)
    for scaler in state.scalers:
        _torch.tensors.forget_unscaling(scaler)
    state.reshard()
    state.drop_gradients()
    landing = Landing(forms, image.outline["names"], state.homes())
    for index, (form, tensor) in enumerate(zip(forms, image.tensors, strict=True)):
        buffer = landing.buffer(index, is_direct=True)
        landing.settle(index, buffer.copy_(_codec.as_in_memory(tensor, form)))
    state.load(image.outline["state"], landing.tensors)
