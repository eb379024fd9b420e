"""Random numbers that depend on where in the job they are drawn, and not on who draws them."""

from __future__ import annotations

import hashlib
import random

import torch

from . import _devices, _memory

try:
    import numpy.random
except ImportError:
    numpy = None  # type: ignore[assignment]


def derive(*place: int | str) -> int:
    """A 63-bit seed. Results depend on it, so its value for a place must never change."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def has_drawn(*place: int | str) -> bool:
    """Whether a global generator has moved since it was seeded for `place`, as it then is again."""

    def states() -> list[object]:
        tensors = [torch.get_rng_state(), *_devices.random_states()]
        of_numpy = numpy.random.get_state(legacy=False)["state"]["pos"] if numpy else 0
        return [random.getstate(), of_numpy, *map(_memory.read, tensors)]

    before = states()
    seed_all(*place)
    return states() != before


def seed_all(*place: int | str) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch."""
    seed = derive(*place)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy:
        # Both are Mersenne twisters, and would draw the same bits from the same low word.
        numpy.random.seed(seed >> 31)
    _devices.seed(seed)
