"""A call on a Gloo or NCCL communicator, from its issue to its result or its error."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from ._backends import Gloo, Nccl
from ._call import Call
from ._issue import issue
from ._native import Interrupted

if TYPE_CHECKING:
    from ._delegate import Delegate

# A dead peer's socket closes before the leader has said who is lost, and only it may say. After an
# error with such a word a call waits for that, and after any other only briefly.
_SIGNS_OF_A_LOSS = (
    "connection",
    "broken pipe",
    "socket",
    "remote process",
    "network",
    "communicator",
)
_BRIEFLY = timedelta(seconds=3)


class DelegatedCall:
    """Whoever waits for a call completes it."""

    def __init__(self, delegate: Delegate, call: Call) -> None:
        self._delegate, self._call = delegate, call
        gpus = [tensor.device for tensor in call.inputs + call.outputs if tensor.is_cuda]
        # It may be issued and completed by other threads.
        self._stream = torch.cuda.current_stream(gpus[0]) if gpus else None
        self._issued, self._lock = threading.Event(), threading.Lock()
        self._running: tuple[Gloo | Nccl, Any, Callable[[], bool]] | None = None
        self._error: BaseException | None = None

    def _on_its_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def issue(self, carrier: Gloo | Nccl) -> None:
        try:
            with self._on_its_stream():
                self._running = (
                    carrier,
                    *issue(carrier, self._call, self._delegate.members.timeout),
                )
        except Exception as error:
            self._error = error
        self._issued.set()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._issued.set()

    def is_done(self) -> bool:
        is_issued, running = self._issued.is_set(), self._running
        return is_issued and (
            running is None or self._delegate.is_aborted or running[1].is_completed()
        )

    def has_succeeded(self) -> bool:
        return self._issued.is_set() and self._running is None and self._error is None

    def finish(self) -> bool:
        self._issued.wait()
        with self._lock:
            if self._running:
                self._complete(*self._running)
                self._running = None
                self._delegate.note_end(self, self._error)
        return self._error is None

    def _complete(self, carrier: Gloo | Nccl, work: Any, hand_over: Callable[[], bool]) -> None:
        delegate = self._delegate
        timeout = delegate.members.timeout if self._call.is_message else None
        try:
            with self._on_its_stream():
                carrier.complete(work, timeout, delegate.is_over)
                if hand_over() and self._stream:
                    self._stream.synchronize()
        except Exception as error:
            self._error = error
            if isinstance(carrier, Nccl):
                # Its kernel may write to the tensors until the abort has returned.
                delegate.abort()
                delegate.has_stopped.wait()

    def wait(self) -> int:
        if self.finish():
            return self._call.root or 0
        assert self._error is not None
        link, epoch, members = self._delegate.link, self._delegate.epoch, self._delegate.members
        text = str(self._error).lower()
        is_a_loss = "timed out" not in text and any(sign in text for sign in _SIGNS_OF_A_LOSS)
        if link.await_halt(epoch, list(members.seats), members.timeout if is_a_loss else _BRIEFLY):
            raise Interrupted("a worker was lost, so this collective cannot complete")
        raise self._error
