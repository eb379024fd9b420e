"""A collective in flight, and its future."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _memory, _torch
from ._native import Pending


class Work(dist.Work):
    """Holds the tensors of a collective until it is done."""

    def __init__(
        self,
        outputs: list[Tensor],
        pending: Pending | None = None,
        staged: list[Tensor] | None = None,
        inputs: list[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.pending = pending
        self._outputs, self._staged, self._inputs = outputs, staged, inputs
        self._future: _Future | None = None
        self._lock = threading.RLock()

    def wait(self, timeout: object = None) -> bool:
        """Raises `Interrupted` if the collective failed, and does so each time it is called."""
        if self.pending:
            self.pending.wait()
        with self._lock:
            if self._staged:
                _memory.copy_back(zip(self._outputs, self._staged, strict=True))
            self.pending = self._staged = self._inputs = None
            future, self._future = self._future, None
        if future:
            future.set_result(self._outputs)
        return True

    def is_completed(self) -> bool:
        return (self.pending is None or self.pending.is_done()) and self.wait()

    def is_unfinished(self) -> bool:
        """Whether it is running, has failed, or has yet to hand its result over."""
        pending = self.pending
        return pending is not None and not (pending.is_done() and pending.finish() and self.wait())

    def is_success(self) -> bool:
        return self.pending is None or self.pending.finish()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future:
                return self._future
            future = self._future = _Future(self)
        # DDP waits for its futures in C++, where an error would lose its type and the buckets'
        # order would depend on a thread. So the thread of the backward pass completes them, just
        # before DDP looks.
        if _torch.in_backward():
            if not _torch.after_backward(self.wait):
                self.wait()
        elif self.pending is None:
            self.wait()
        else:
            threading.Thread(target=self._complete, args=(future,), daemon=True).start()
        return future

    def _complete(self, future: _Future) -> None:
        try:
            self.wait()
        except BaseException as error:
            # Only for those who wait in C++. The future's own methods raise the error itself.
            if not future.done():
                future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))


class _Future(torch.futures.Future[Any]):
    """Whoever asks for the result, or chains work to it, completes it on their own thread.

    So a callback that starts a collective does so at the same point on every rank.
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def wait(self) -> Any:
        self._work.wait()
        return super().wait()

    def then(
        self, callback: Callable[[torch.futures.Future[Any]], Any]
    ) -> torch.futures.Future[Any]:
        self.wait()
        # Called here, an `Interrupted` from the callback's own collectives keeps its type.
        following: torch.futures.Future[Any] = torch.futures.Future()
        following.set_result(callback(self))
        return following
