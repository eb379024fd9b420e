"""Keeps a distributed PyTorch job training through failures.

Importing this package registers the ``reknit`` backend with ``torch.distributed``.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ._native import VERSION as __version__
from ._native import Interrupted, UsageError

# `python -m reknit.run` only hands over to the binary, and should not wait for PyTorch first.
if TYPE_CHECKING or not (sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == "reknit.run"):
    from . import _backend
    from ._batches import Batches
    from ._job import Job
    from ._mesh import coordinate, mesh
    from ._pulse import heartbeat
    from ._session import is_joiner
    from ._step import Shard, Step
    from ._stream import Stream
    from ._values import Values

    _backend.install()

__all__ = [
    "Batches",
    "Interrupted",
    "Job",
    "Shard",
    "Step",
    "Stream",
    "UsageError",
    "Values",
    "__version__",
    "coordinate",
    "heartbeat",
    "is_joiner",
    "mesh",
]
