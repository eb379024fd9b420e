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
    from reknit._basics._progress import heartbeat
    from reknit._data._batches import Batches
    from reknit._data._stream import Stream
    from reknit._distributed._mesh import coordinate, mesh
    from reknit._distributed._session import is_joiner
    from reknit._loop._framework_loop import FrameworkLoop
    from reknit._loop._step import Shard, Step
    from reknit._state._values import Values

    from . import _backend
    from ._job import Job

    _backend.install()

__all__ = [
    "Batches",
    "FrameworkLoop",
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
