"""A group and a call, in the terms that every plane takes."""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class Members(NamedTuple):
    """A group, in terms that no epoch changes."""

    # No other group of the job has it.
    name: str
    seats: tuple[int, ...]
    timeout: timedelta
    # Its name in the record of a set-up, if the same position in another replica has one like it.
    role: str | None = None
    # The script expects its time-out, and may catch the error.
    is_monitored: bool = False
    # What the script has given as `pg_options`.
    options: object = None


class Call(NamedTuple):
    """A call that works in place has only `outputs`, and a send has only `inputs`."""

    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    op: str = "SUM"
    # The root or the peer, by its rank in the group. None for a receive from any rank.
    root: int | None = 0
    tag: int = 0

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def dtype(self) -> str:
        dtypes = {tensor.dtype for tensor in self.inputs + self.outputs}
        return DTYPE_NAMES[dtypes.pop()] if len(dtypes) == 1 else "uint8"


class Pending(Protocol):
    def is_done(self) -> bool: ...

    def finish(self) -> bool:
        """Waits until the tensors are no longer in use, and says whether the call succeeded."""

    def wait(self) -> int:
        """Raises if the call has failed. For a receive, gives the rank that has sent."""
