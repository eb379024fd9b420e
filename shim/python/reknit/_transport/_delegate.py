"""One communicator of a collective library: how its members meet, and how it is kept or aborted.

Members meet in an all-gather on the native plane, on a thread. Each says which communicator it
still has, and how many calls that has seen. If all say the same they keep it. Otherwise they build
one, through a store that rank 0 serves for it alone.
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
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from reknit._basics import _devices, _progress
from reknit._basics._call import Call, Members
from reknit._native import Interrupted, Link, Ticket

from . import _libraries
from ._delegated_call import DelegatedCall, Terms
from ._issue import issue
from ._libraries import CONNECT_TIMEOUT, Gloo, Library, Place
from ._stream_waits import StreamWaits
from ._threads import Threads

log = logging.getLogger("reknit")
# Not every release of PyTorch takes an abort in the middle of a call. One that blocks must get it.
_ISSUE_SECONDS = 1.0
_SPIN_SECONDS, _NAP_SECONDS = 0.002, 0.0001
# An error with one of the first is the communicator's, unless it has one of the second.
_SIGNS_OF_A_LOSS = (
    *("connection", "broken pipe", "socket", "remote process", "network", "communicator"),
    *("system error", "async error", "operation failed"),
)
_SIGNS_OF_A_MISTAKE = "timed out", "invalid usage", "invalid argument", "out of memory"
# A worker waits so long for a halt before it raises an error of its own. Its peer outwaits that.
_BRIEFLY, _PEER_IS_LATE = timedelta(seconds=3), timedelta(seconds=5)
# By then the leader has given up any worker that has not answered its halt.
_HALT_SECONDS = 10.0


@dataclass
class Built:
    """A connected library, which may outlive the epoch that built it."""

    library: Library
    store: Any
    epoch: int
    calls: int = 0


class Shared(NamedTuple):
    """What all of a worker's communicators have in common."""

    link: Link
    threads: Threads
    stream_waits: StreamWaits
    is_closed: threading.Event
    # Hears of a failure, by its epoch and its reason. Gives whether a halt will follow.
    on_failure: Callable[[int, str], bool]


class Delegate:
    """A group's communicator in one epoch. That of a pair carries messages from its first seat."""

    def __init__(
        self,
        shared: Shared,
        epoch: int,
        members: Members,
        device: torch.device,
        offer: Built | None,
        is_a_pair: bool,
    ) -> None:
        self._shared, self._link, self._is_a_pair = shared, shared.link, is_a_pair
        self.epoch, self.members, self.device = epoch, members, device
        self._lock, self._issuing = threading.Lock(), threading.Lock()
        self._built = offer
        self._line: list[DelegatedCall] | None = []
        self._unfinished: set[DelegatedCall] = set()
        self._failure: BaseException | None = None
        self.is_aborted = self._is_reported = False
        self.cannot_abort = _name_if_stuck(offer.library) if offer else None
        self._has_met, self._has_no_line = threading.Event(), threading.Event()
        self._has_stopped = threading.Event()
        self._began = time.monotonic()
        self._meeting = self._link.open(epoch, members.name, list(members.seats), members.timeout)
        shared.threads.start(self._connect)

    def submit(self, call: Call, terms: Terms) -> DelegatedCall:
        """A device's collectives must be launched in the script's order, and so wait here. Other
        calls wait in line, since their ranks may come to their communicators in any order."""
        if not (self._has_no_line.is_set() or self._is_a_pair or self.device == _devices.HOST):
            with _progress.Waiting(terms.ticket):
                self._has_met.wait()
            with _progress.Waiting():
                self._has_no_line.wait()
        pending = DelegatedCall(self, call, terms)
        with self._lock:
            if self._failure:
                pending.fail(self._failure)
                return pending
            self._unfinished.add(pending)
            if self._line is not None:
                pending.put_in_line()
                self._line.append(pending)
                return pending
        self._issue(pending)
        return pending

    def note_end(self, pending: DelegatedCall) -> None:
        """A call that has failed stays, since it leaves the communicator in no known state."""
        with self._lock:
            self._unfinished.discard(pending)

    def check_later(self, ticket: Ticket | None) -> None:
        self._shared.stream_waits.add(ticket, self)

    def is_over(self) -> bool:
        """A peer may have aborted once the epoch is halted, which leaves garbage and no error."""
        return self.is_aborted or self._link.is_halted(self.epoch)

    def _has_failed(self) -> bool:
        built = self._built
        return built is not None and built.library.has_failed()

    def look_for_a_failure(self) -> None:
        if self._has_no_line.is_set() and not self.is_over() and self._has_failed():
            self._report("its library reports an error")

    def _report(self, reason: str) -> None:
        if not self._link.is_halted(self.epoch):
            reason = f"group {self.members.name}: {reason}"
            self._is_reported = self._shared.on_failure(self.epoch, reason)

    def poll(self, has_ended: Callable[[], bool]) -> None:
        """Waits on the host, and raises unless the call has really succeeded."""
        looked, waited = time.monotonic(), 0.0
        while not (has_ended() or self.is_over() or self._has_failed()):
            # The time in which the job is suspended does not count.
            before, looked = looked, time.monotonic()
            waited += min(looked - before, 1.0)
            if waited > self.members.timeout.total_seconds():
                raise TimeoutError(f"a call has not ended within {self.members.timeout}")
            time.sleep(0 if waited < _SPIN_SECONDS else _NAP_SECONDS)
        if self.is_over() or self._has_failed():
            raise ConnectionError("its library reports an error, or the communicator was aborted")

    def await_end(self, has_ended: Callable[[], bool]) -> None:
        try:
            self.poll(has_ended)
        except Exception as error:
            self.stop_for(error)
            self.raise_for(error)

    def raise_for(self, error: BaseException) -> NoReturn:
        """A dead peer's socket closes before the leader, who alone may, has said who is lost."""
        if is_a_loss := _is_a_loss(error):
            self._report(str(error))
        patience = self.members.timeout if is_a_loss else _BRIEFLY
        if self._link.await_halt(self.epoch, list(self.members.seats), patience):
            raise Interrupted("a worker was lost, so this collective cannot complete")
        raise error

    def halt(self) -> None:
        """Refuses further calls, and aborts the communicator unless it is idle and sound."""
        with self._lock:
            self._failure = self._failure or Interrupted("a worker was lost")
            is_idle = self._line is None and all(p.has_succeeded() for p in self._unfinished)
        if not (is_idle and self._shared.stream_waits.are_passed(self)) or self._has_failed():
            self.abort()

    def abort(self) -> None:
        """Returns at once, since NCCL's abort may wait for another communicator's kernel."""
        with self._lock:
            self._failure = failure = self._failure or ConnectionError("it was aborted")
            built, waiting = self._built, self._line or []
            was_aborted, self.is_aborted, self._line = self.is_aborted, True, None
        self._meeting.abort()
        self._has_met.set()
        self._has_no_line.set()
        for pending in waiting:
            pending.fail(failure)
        if not was_aborted:
            self._shared.threads.start(lambda: self._stop(built))

    def stop(self) -> None:
        """Aborts it, and waits until its kernels have ended."""
        self.abort()
        self._has_stopped.wait()

    def stop_for(self, error: BaseException) -> None:
        if _is_a_loss(error):
            self._report(str(error))
        self.stop()

    def _await_next_plan(self) -> None:
        """An aborted kernel may pass its garbage on. A plan shows that every peer has heard of the
        halt, and so trusts no more results."""
        link, deadline = self._link, time.monotonic() + _HALT_SECONDS
        while link.newest_epoch <= self.epoch and time.monotonic() < deadline:
            is_out = link.is_parting or link.plan is None  # The halt is over then too.
            if is_out or self._shared.is_closed.wait(_NAP_SECONDS * 5):
                return

    def _stop(self, built: Built | None) -> None:
        is_a_fault = self._is_reported or self._link.is_halted(self.epoch)
        if built and built.library.is_on_stream and is_a_fault:
            self._await_next_plan()
        is_locked = self._issuing.acquire(timeout=_ISSUE_SECONDS)
        try:
            if built:
                built.library.abort()
                self._log(f"aborted {built.library.name} after {built.calls} calls")
        finally:
            self._has_stopped.set()
            if is_locked:
                self._issuing.release()

    def retire(self) -> Built | None:
        """Ends its epoch, and gives the library if that can serve another."""
        self.halt()
        with self._lock:
            built, self._built = self._built, None
            self._unfinished.clear()
        return None if self.is_aborted else built

    def _log(self, phase: str) -> None:
        log.info(
            "seat %d, epoch %d, group %s: %s", self._link.seat, self.epoch, self.members.name, phase
        )

    def _issue(self, pending: DelegatedCall) -> None:
        with self._issuing:
            built = self._built
            if built is None or self.is_aborted:
                return pending.fail(self._failure or Interrupted("a worker was lost"))
            built.calls += 1
            pending.issue(built.library)

    def _connect(self) -> None:
        with _devices.using(self.device):
            try:
                self._meet()
            except BaseException as error:
                # A peer that fails as it connects closes its sockets first, and then says why.
                if _is_a_loss(error) and not self.is_aborted:
                    with contextlib.suppress(SystemExit):
                        self._link.await_halt(self.epoch, [], _PEER_IS_LATE)
                with self._lock:
                    self._failure = self._failure or error.with_traceback(None)
                return self.abort()
            while True:
                with self._lock:
                    if not self._line:
                        self._line = None
                        return self._has_no_line.set()
                    pending = self._line.pop(0)
                self._issue(pending)

    def _meet(self) -> None:
        self._log("meeting")
        offer, host = self._built, self._link.host or "127.0.0.1"
        rank, size = self.members.seats.index(self._link.seat), len(self.members.seats)
        kind = _libraries.for_device(self.device.type) or Gloo
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        with socket.create_server((host, 0), family=family, backlog=size) as listener:
            mine = {
                "has": offer and [offer.epoch, offer.calls],
                "device": kind.device_key(self.device),
                "store": [host, listener.getsockname()[1]],
            }
            everyone = [
                json.loads(said) for said in self._meeting.exchange(json.dumps(mine).encode())
            ]
            self._has_met.set()
            if offer and all(theirs["has"] == mine["has"] for theirs in everyone):
                return self._log(f"kept {offer.library.name} from epoch {offer.epoch}")
            if offer:
                self._built = None
                offer.library.abort()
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
        devices = [theirs["device"] for theirs in everyone if theirs["device"]]
        if len(set(devices)) < len(devices):
            kind = Gloo
            if rank == 0:
                log.warning(
                    "ranks of group %s share a device, so it uses Gloo, through host memory",
                    self.members.name,
                )
        self._build(kind(Place(store, rank, self.members, self.device, host)), store)

    def _build(self, library: Library, store: Any) -> None:
        with self._lock:
            self._built = None if self.is_aborted else Built(library, store, self.epoch)
            self.cannot_abort = _name_if_stuck(library)
        try:
            if self._built and library.is_on_stream:
                self._make_first_call(library)
        finally:
            if self.is_aborted:  # There may have been nothing to abort while it connected.
                library.abort()
        milliseconds = (time.monotonic() - self._began) * 1000
        self._log(f"connected {library.size} ranks by {library.name} in {milliseconds:.0f} ms")

    def _make_first_call(self, library: Library) -> None:
        """It waits until the peers' devices are connected, and no abort may end that."""
        with _devices.side_stream(self.device, self.members.name):
            one = [torch.zeros(1, device=self.device)]
            message = Call("recv", [], one) if library.rank else Call("send", one, [], root=1)
            with self._issuing:
                library.connect(lambda: self.is_aborted)
                call = message if self._is_a_pair else Call("all_reduce", [], one)
                work = issue(library, call, self.members.timeout).work
            self.poll(work.is_completed)


def _is_a_loss(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, ConnectionError) or (
        any(sign in text for sign in _SIGNS_OF_A_LOSS)
        and not any(sign in text for sign in _SIGNS_OF_A_MISTAKE)
    )


def _name_if_stuck(library: Library) -> str | None:
    return None if library.can_abort else library.name
