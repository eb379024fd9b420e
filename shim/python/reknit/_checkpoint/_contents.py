"""How a job's state is cut into a checkpoint's parts, and whether a part's weights are finite."""

from __future__ import annotations

from typing import NamedTuple

import torch

from reknit._distributed import _mesh
from reknit._state._image import Image
from reknit._voting._rounds import Rounds


class Cut(NamedTuple):
    position: int
    positions: int
    # The dimensions inside a replica, as a checkpoint names them.
    replica: str


def cut_of(rounds: Rounds) -> Cut:
    """State that is each rank's own is saved as if the replicas were shards of one."""
    layout = _mesh.layout()
    inside = [(n, size) for n, size in layout.dimensions if n not in ("dp", "dp_replicate")]
    place = layout.position_of(rounds.seat), layout.seats // layout.replicas
    if rounds.constraints.own_state:
        inside, place = [("dp_shard", rounds.replicas), *inside], (rounds.seat, rounds.ranks)
    return Cut(*place, ",".join(f"{name}={size}" for name, size in inside if size > 1))


def not_finite(image: Image) -> list[int]:
    """The places of such parameters among those that are trained."""
    trained = image.decode()["requires_grad"]
    held = ((at, image.tensors[index]) for at, index in image.parameters().items() if trained[at])
    return sorted(at for at, tensor in held if not torch.isfinite(tensor).all())
