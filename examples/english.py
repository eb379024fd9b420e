"""Real English text that needs no download: the language reference that comes with Python."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import Dataset


def load_text(path: str | None = None) -> str:
    """The file at `path`, or else about 500 kB of the Python Software Foundation's prose."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read()


class Windows(Dataset[Tensor]):
    """A sequence of tokens, cut into pieces of `length`."""

    def __init__(self, tokens: list[int], length: int) -> None:
        self.pieces = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, index: int) -> Tensor:
        return self.pieces[index]
