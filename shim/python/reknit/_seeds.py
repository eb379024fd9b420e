"""Random numbers that depend on where in the job they are drawn, and not on who draws them."""

from __future__ import annotations

import hashlib
import random

import torch

try:
    import numpy.random
except ImportError:
    numpy = None  # type: ignore[assignment]


def derive(*place: int | str) -> int:
    """A 63-bit seed. Results depend on it, so its value for a place must never change."""
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(*place: int | str) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch."""
    seed = derive(*place)
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy:
        # Both are Mersenne twisters, and would draw the same bits from the same low word.
        numpy.random.seed(seed >> 31)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
