"""A small GPT over bytes. It knows nothing of reknit."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64
VOCABULARY = 256
PADDING = 0


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each tensor is of (batch, heads, length, width)."""
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention: Callable[[Tensor, Tensor, Tensor], Tensor] = causal_attention
        # A bias on the keys has no true gradient, and Adam would make steps of its rounding noise.
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.think = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        query, key, value = (
            self.attend(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        )
        attended = self.attention(query, key, value)
        x = x + self.merge(attended.transpose(1, 2).reshape(batch, length, width))
        thought: Tensor = self.think(x)
        return torch.add(x, thought)


class SmallGPT(nn.Module):
    def __init__(
        self, width: int = 128, layers: int = 2, heads: int = 4, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, windows: Tensor, start: int = 0, reduction: str = "mean") -> Tensor:
        """The loss of predicting each byte from those before it, for windows that begin at `start`.

        Targets of PADDING count for nothing.
        """
        inputs, targets = windows[:, :-1], windows[:, 1:]
        positions = self.positions[start : start + inputs.shape[1]]
        logits = self.head(self.blocks(self.tokens(inputs) + positions))
        return functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction=reduction
        )
