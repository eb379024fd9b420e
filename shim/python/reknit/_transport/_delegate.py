"""One Gloo or NCCL communicator: how its members meet, and how it is kept or aborted.

Members meet in an all-gather on the native plane, on a thread, while their first calls wait in
line. Each says which communicator it still has, and how many calls that has seen. If all say the
same they keep it. Otherwise they build one, through a store that rank 0 serves for it alone.
"""

from __future__ import annotations

import contextlib
import json
import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reknit._basics._call import Call, Members
from reknit._native import Interrupted, Link

from ._issue import issue
from ._libraries import CONNECT_TIMEOUT, Gloo, Nccl

log = logging.getLogger("reknit")
# Not every release of PyTorch takes an abort in the middle of a call. One that blocks must get it.
_ISSUE_SECONDS = 1.0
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


@dataclass
class Built:
    """A connected backend, which may outlive the epoch that built it."""

    carrier: Gloo | Nccl
    store: Any
    epoch: int
    calls: int = 0


class Threads:
    """Those that connect and abort. None may want the GIL once the interpreter is shutting down."""

    def __init__(self) -> None:
        self._live: set[threading.Thread] = set()

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="reknit-delegate", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
            return work()
        self._live.add(thread)
        self._live.difference_update(
            [thread for thread in list(self._live) if not thread.is_alive()]
        )

    def join(self) -> None:
        deadline = time.monotonic() + 2 * CONNECT_TIMEOUT.total_seconds()
        while self._live:
            self._live.pop().join(deadline - time.monotonic())


class Delegate:
    """A group's communicator in one epoch."""

    def __init__(
        self,
        link: Link,
        epoch: int,
        members: Members,
        device: torch.device,
        offer: Built | None,
        threads: Threads,
    ) -> None:
        self.link, self.epoch, self.members, self.device = link, epoch, members, device
        self._lock = threading.Lock()
        self._built = offer
        self._line: list[DelegatedCall] | None = []
        self._unfinished: set[DelegatedCall] = set()
        self._failure: BaseException | None = None
        self.is_aborted = False
        self._began = time.monotonic()
        self._meeting = link.open(epoch, members.name, list(members.seats), members.timeout)
        self._threads = threads
        self._issuing, self.has_stopped = threading.Lock(), threading.Event()
        threads.start(self._connect)

    def submit(self, call: Call) -> DelegatedCall:
        pending = DelegatedCall(self, call)
        with self._lock:
            if self._failure:
                pending.fail(self._failure)
                return pending
            self._unfinished.add(pending)
            if self._line is not None:
                self._line.append(pending)
                return pending
        self._issue(pending)
        return pending

    def note_end(self, pending: DelegatedCall, error: BaseException | None) -> None:
        with self._lock:
            # A call that has failed stays, since it leaves the communicator in no known state.
            if error is None:
                self._unfinished.discard(pending)

    def halt(self) -> None:
        """Refuses further calls, and aborts the communicator unless it is idle."""
        with self._lock:
            self._failure = self._failure or Interrupted("a worker was lost")
            is_idle = self._line is None and all(p.has_succeeded() for p in self._unfinished)
        if not is_idle:
            self.abort()

    def is_over(self) -> bool:
        """A peer may have aborted once the epoch is halted, which leaves garbage and no error."""
        return self.is_aborted or self.link.is_halted(self.epoch)

    def abort(self) -> None:
        """Returns at once, since NCCL's abort may wait for another communicator's kernel."""
        with self._lock:
            self._failure = failure = self._failure or Interrupted("a worker was lost")
            built, waiting = self._built, self._line or []
            was_aborted, self.is_aborted, self._line = self.is_aborted, True, None
        self._meeting.abort()
        for pending in waiting:
            pending.fail(failure)
        if not was_aborted:
            self._threads.start(lambda: self._stop(built))

    def _stop(self, built: Built | None) -> None:
        is_locked = self._issuing.acquire(timeout=_ISSUE_SECONDS)
        try:
            if built:
                built.carrier.abort()
                self._log(f"aborted {built.carrier.name} after {built.calls} calls")
        finally:
            self.has_stopped.set()
            if is_locked:
                self._issuing.release()

    def retire(self) -> Built | None:
        """Ends its epoch, and gives the backend if that can serve another."""
        self.halt()
        with self._lock:
            built, self._built = self._built, None
            self._unfinished.clear()
        return None if self.is_aborted else built

    def _log(self, phase: str) -> None:
        log.info(
            "seat %d, epoch %d, group %s: %s", self.link.seat, self.epoch, self.members.name, phase
        )

    def _issue(self, pending: DelegatedCall) -> None:
        with self._issuing:
            built = self._built
            if built is None or self.is_aborted:
                return pending.fail(Interrupted("a worker was lost"))
            built.calls += 1
            pending.issue(built.carrier)

    def _connect(self) -> None:
        try:
            self._meet()
        except BaseException as error:
            with self._lock:
                self._failure = self._failure or error
            return self.abort()
        while True:
            with self._lock:
                if not self._line:
                    self._line = None
                    return
                pending = self._line.pop(0)
            self._issue(pending)

    def _meet(self) -> None:
        self._log("meeting")
        offer, host = self._built, self.link.host or "127.0.0.1"
        rank, size = self.members.seats.index(self.link.seat), len(self.members.seats)
        is_cuda = self.device.type == "cuda"
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host, 0), family=family, backlog=size) as listener:
            mine = {
                "has": offer and [offer.epoch, offer.calls],
                "gpu": str(torch.cuda.get_device_properties(self.device).uuid) if is_cuda else None,
                "store": [host, listener.getsockname()[1]],
            }
            everyone = [
                json.loads(said) for said in self._meeting.exchange(json.dumps(mine).encode())
            ]
            if offer and all(theirs["has"] == mine["has"] for theirs in everyone):
                return self._log(f"kept {offer.carrier.name} from epoch {offer.epoch}")
            if offer:
                self._built = None
                offer.carrier.abort()
            self._log("connecting")
            address, port = everyone[0]["store"]
            store = dist.TCPStore(  # type: ignore[attr-defined]
                address,
                port,
                is_master=rank == 0,
                timeout=CONNECT_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener.detach() if rank == 0 else None,
            )
        gpus = {theirs["gpu"] for theirs in everyone} - {None}
        if is_cuda and len(gpus) < size and rank == 0:
            log.warning(
                "ranks of group %s share a GPU, which NCCL refuses, so it uses Gloo",
                self.members.name,
            )
        carrier = (
            Nccl(store, rank, size, self.device, self.members.timeout)
            if len(gpus) == size
            else Gloo(store, rank, size, host)
        )
        with self._lock:
            is_late = self.is_aborted
            self._built = None if is_late else Built(carrier, store, self.epoch)
        if is_late:
            return carrier.abort()
        if isinstance(carrier, Nccl):
            with self._issuing:
                carrier.connect()
            if self.is_aborted:  # It had nothing to abort while this connected.
                return carrier.abort()
        milliseconds = (time.monotonic() - self._began) * 1000
        self._log(f"connected {size} ranks by {carrier.name} in {milliseconds:.0f} ms")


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
