"""A call in flight, and its future."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reknit import _torch
from reknit._basics import _devices, _progress
from reknit._basics._call import Pending
from reknit._native import Ticket

_NAP_SECONDS = 0.0005


@_torch.graphs.never_compiled
class Work(_torch.groups.SourcedWork):
    """Holds the tensors of a call until it is done."""

    def __init__(
        self, outputs: list[Tensor], pending: Pending | None = None, held: object = None
    ) -> None:
        super().__init__()
        self.pending = pending
        self.ticket: Ticket | None = None
        self._outputs, self._held = outputs, held
        self._then: list[Callable[[], object]] = []
        self._source = 0
        # Whether a peer would miss it if this worker exited first.
        self.is_a_duty = True
        self._future: _Future | None = None
        self._lock = threading.RLock()
        # On a device: where the stream stood once the first wait had put the result in place.
        self._is_ready: torch.Event | None = None

    @staticmethod
    def of_all(works: list[Work]) -> Work:
        if len(works) == 1:
            return works[0]
        return Work([output for work in works for output in work._outputs], _All(works))

    def giving(self, outputs: list[Tensor]) -> Work:
        """Makes `outputs` its result, as the script knows them."""
        self._outputs = outputs
        return self

    def and_then(self, action: Callable[[], object]) -> Work:
        """Has `action` run once the call has succeeded, before any wait for it returns."""
        with self._lock:
            if self.pending:
                self._then.append(action)
            else:
                action()
        return self

    def wait(self, timeout: object = None) -> bool:
        """Raises `Interrupted` if the call failed, and does so each time it is called."""
        if pending := self.pending:
            with self._waiting():
                self._source = pending.wait()
        with self._lock:
            actions, self._then = self._then, []
            for action in actions:
                action()
            if device := _devices.of(self._outputs):
                # Whoever waits next may do so on another stream.
                if self._is_ready:
                    _devices.follow(device, self._is_ready)
                elif self.pending:
                    self._is_ready = _devices.mark(device)
            self.pending = self._held = None
            future, self._future = self._future, None
        if future:
            future.set_result(self._outputs)
        return True

    def _waiting(self) -> contextlib.AbstractContextManager[None]:
        return _progress.Waiting(self.ticket) if self.ticket else contextlib.nullcontext()

    def abandon(self) -> None:
        """Waits until its tensors are no longer in use, and has PyTorch let go of it."""
        self.is_success()
        _torch.tensors.forget_functional_work(self._outputs)

    def source_rank(self) -> int:
        self.wait()
        return self._source

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        pending = self.pending
        return (pending is None or pending.is_done()) and self.wait()

    def complete_if_done(self) -> None:
        """One that has failed is left for whoever waits for it."""
        if (pending := self.pending) and pending.is_done() and pending.finish():
            self.wait()

    def is_success(self) -> bool:
        pending = self.pending
        if pending is None:
            return True
        with self._waiting():
            return pending.finish()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future:
                return self._future
            future = self._future = _Future(self.wait)
        # DDP waits for its futures in C++, where an error would lose its type and the buckets'
        # order would depend on a thread. So the thread of the backward pass completes them, just
        # before DDP looks.
        if _torch.tensors.in_backward():
            if not _torch.tensors.after_backward(self.wait):
                self.wait()
        elif self.pending is None:
            self.wait()
        else:
            threading.Thread(target=self._complete, args=(future,), daemon=True).start()
        return future

    def _complete(self, future: _Future) -> None:
        try:
            # Any earlier, it would hold the default stream up, or the script's own wait.
            while _devices.of(self._outputs) and (it := self.pending) and not it.is_done():
                time.sleep(_NAP_SECONDS)
            self.wait()
        except BaseException as error:
            # Only for those who wait in C++. The future's own methods raise the error itself.
            if not future.done():
                future.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))


class _All:
    """The calls of a coalesced collective."""

    def __init__(self, works: list[Work]) -> None:
        self._works = works

    def is_done(self) -> bool:
        return all((pending := work.pending) is None or pending.is_done() for work in self._works)

    def finish(self) -> bool:
        return min((work.is_success() for work in self._works), default=True)

    def wait(self) -> int:
        for work in self._works:
            work.wait()
        return 0


@_torch.graphs.never_compiled
class _Future(torch.futures.Future[Any]):
    """Whoever asks for the result, or chains work to it, completes it on their own thread.

    So a callback that starts a collective does so at the same point on every rank.
    """

    def __init__(self, complete: Callable[[], object]) -> None:
        super().__init__()
        self._complete: Callable[[], object] | None = complete

    def wait(self) -> Any:
        if self._complete:
            self._complete()
        return super().wait()

    def then(
        self, callback: Callable[[torch.futures.Future[Any]], Any]
    ) -> torch.futures.Future[Any]:
        """In a backward pass the callback runs at its end, so that the call overlaps the pass."""

        def complete() -> None:
            self.wait()
            # Called here, an `Interrupted` from the callback's own collectives keeps its type.
            following.set_result(callback(self))
            following._complete = None  # It would keep the tensors until a garbage collection.

        following = _Future(complete)
        is_early = not self.done() and _torch.tensors.in_backward()
        if not (is_early and _torch.tensors.after_backward(following.wait)):
            complete()
        return following
