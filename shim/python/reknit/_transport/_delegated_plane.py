"""The delegated plane: which calls go to a library, and its communicators across epochs."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from datetime import timedelta
from typing import NoReturn

import torch

from reknit._basics import _devices, _progress
from reknit._basics._call import Call, Members
from reknit._native import Interrupted, Link, UsageError

from . import _libraries
from ._delegate import Built, Delegate, Shared, log
from ._delegated_call import Terms
from ._stream_waits import StreamWaits
from ._threads import Threads
from ._work import Work

# How often a device's communicators are looked at.
_LOOK_EVERY = timedelta(milliseconds=100)


class DelegatedPlane:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._plane = os.environ.get("REKNIT_WORKER_PLANE", "auto")
        self.takes_host_tensors = self._plane == "gloo"
        self._delegates: dict[str, Delegate] = {}
        # By name: the idle communicators of earlier epochs, and the workers that they connect.
        self._idle: dict[str, tuple[Built, dict[int, int]]] = {}
        self._workers: dict[int, int] = {}
        self._threads, self._stream_waits = Threads(), StreamWaits()
        self._is_closed = threading.Event()
        self._shared = Shared(
            link, self._threads, self._stream_waits, self._is_closed, self._on_failure
        )
        self._can_redo, self._failed_epoch = False, -1
        # A transfer of state through a library has failed here, so the next takes host memory.
        self.has_failed_a_transfer = False
        self._without_library: set[str] = set()
        self._newest_epoch = 0
        self._has_news: threading.Event | None = None
        if os.environ.get("REKNIT_LOG", "").lower() in ("info", "debug", "trace"):
            log.setLevel(logging.INFO)
            log.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("reknit: %(message)s"))

    def device_for(self, tensor: torch.Tensor) -> torch.device | None:
        """Where the backend for this tensor works. None if the native plane carries it."""
        if self.takes_host_tensors:
            return _devices.HOST
        if tensor.is_cpu or self._plane != "auto":
            return None
        if _libraries.for_device(kind := tensor.device.type):
            return tensor.device
        if kind not in self._without_library and self._link.seat == 0:
            log.warning("PyTorch has no library for %s, whose calls pass through host memory", kind)
        self._without_library.add(kind)
        return None

    def moves_directly(self, kind: str) -> bool:
        """Whether tensors on this type of device reach a peer without host memory."""
        return self._plane == "auto" and _libraries.for_device(kind) is not None

    def takes(self, members: Members, call: Call) -> bool:
        """`members` has only the seats that are held."""
        tensors = call.inputs or call.outputs
        device = self.device_for(tensors[0]) if tensors else None
        if device is None:
            return False
        is_bitwise, is_float = call.op.startswith("B"), tensors[0].is_floating_point()
        if (is_bitwise and is_float) or (call.op, call.dtype) == ("AVG", "bool"):
            raise UsageError(f"{call.kind} cannot take the {call.op} of {call.dtype}")
        if is_bitwise and device != _devices.HOST:  # NCCL has no such reductions.
            return False
        if device != _devices.HOST and _devices.is_capturing(device):
            raise UsageError(
                f"{call.kind} is being captured in a graph, which would outlive its communicator; "
                "capture only the computation"
            )
        if call.root is None:
            raise UsageError(
                "a receive from any rank needs the native plane; name src, or give --plane native"
            )
        if not 0 <= call.root < len(members.seats):
            raise UsageError(
                f"{call.kind} names rank {call.root}, but the group has {len(members.seats)}"
            )
        return not (call.is_message and members.seats[call.root] == self._link.seat)

    def submit(self, epoch: int, members: Members, call: Call, terms: Terms) -> Work:
        device = self.device_for((call.inputs or call.outputs)[0]) or _devices.HOST
        return Work(call.outputs, self._delegate(epoch, members, call, device).submit(call, terms))

    def connect(self, epoch: int, members: Members, call: Call, device: torch.device) -> None:
        """Begins to build the communicator that a call of this kind will need."""
        with contextlib.suppress(Interrupted):
            self._delegate(epoch, members, call, device)

    def _delegate(self, epoch: int, members: Members, call: Call, device: torch.device) -> Delegate:
        name, seats = f"{members.name} on {device.type}", members.seats
        if call.is_message:
            # With a communicator for each direction, no send waits behind a receive.
            pair = self._link.seat, seats[call.root or 0]
            seats = pair if call.kind == "send" else pair[::-1]
            name = f"{name} from seat {seats[0]} to {seats[1]}"
        if name not in self._delegates:
            offer, _ = self._idle.pop(name, (None, None))
            members = Members(name, seats, members.timeout, options=members.options)
            self._delegates[name] = Delegate(
                self._shared, epoch, members, device, offer, call.is_message
            )
            self._watch(epoch)
        return self._delegates[name]

    @property
    def cannot_abort(self) -> str | None:
        """The name of a library in use whose calls no survivor could leave."""
        return next(filter(None, (it.cannot_abort for it in self._delegates.values())), None)

    @property
    def stream_waits(self) -> int:
        """How many results the script has had before they were checked."""
        return self._stream_waits.count

    def check_calls(self) -> None:
        self._stream_waits.check()

    def abandon_calls(self) -> None:
        """Waits until no kernel of a call that was cut short, or that follows one, is left."""
        if not self._stream_waits.abandon():
            for delegate in self._on_devices():
                delegate.halt()
        self._halt_what_is_over()
        aborted = [it for it in self._on_devices() if it.is_aborted and not it.cannot_abort]
        for delegate in aborted:
            delegate.stop()
        for device in {delegate.device for delegate in aborted}:
            _devices.finish_all_streams(device)
        self._stream_waits.forget()

    def allow_redo(self, is_allowed: bool) -> None:
        """In a Job's loop, the leader answers a failed communicator with a new epoch."""
        self._can_redo = is_allowed

    def _on_failure(self, epoch: int, reason: str) -> bool:
        if self._can_redo and epoch > self._failed_epoch:
            self._failed_epoch = epoch
            self._link.report_broken(epoch, reason.partition("\n")[0])
        return self._can_redo

    def fail_transfer(self, epoch: int, error: Exception) -> NoReturn:
        """Such as for lack of memory for one more communicator, which must not end a donor."""
        self.has_failed_a_transfer = True
        self._on_failure(epoch, f"the transfer of state: {error}")
        with _progress.Waiting():
            self._link.await_halt(epoch, [], timedelta.max)
        raise Interrupted("the state has not arrived")

    def close_group(self, members: Members) -> None:
        for name in [name for name in self._delegates if name.startswith(f"{members.name} on ")]:
            self._delegates.pop(name).abort()

    def _on_devices(self) -> list[Delegate]:
        return [it for it in list(self._delegates.values()) if it.device != _devices.HOST]

    def switch(self, workers: dict[int, int]) -> None:
        """Ends an epoch. `workers` are the holders of the seats in the next."""
        for name, delegate in self._delegates.items():
            if built := delegate.retire():
                self._idle[name] = (built, {s: self._workers[s] for s in delegate.members.seats})
        self._delegates, self._workers = {}, workers
        for name, (built, connected) in list(self._idle.items()):
            if not connected.items() <= workers.items():
                del self._idle[name]
                self._threads.start(built.library.abort)
                log.info(
                    "seat %d, group %s: closed, since a member has left", self._link.seat, name
                )

    def abort(self) -> None:
        """For a worker that is about to end."""
        self._can_redo = False
        self._is_closed.set()
        for delegate in list(self._delegates.values()):
            delegate.halt()

    def close(self) -> None:
        self.switch({})
        self._threads.join()

    def _watch(self, epoch: int) -> None:
        self._newest_epoch = epoch
        if self._has_news is None:
            self._has_news = threading.Event()
            threading.Thread(
                target=self._halt_in_time, args=(self._has_news,), name="reknit-abort", daemon=True
            ).start()
        self._has_news.set()

    def _halt_in_time(self, has_news: threading.Event) -> None:
        while has_news.wait():
            has_news.clear()
            epoch = self._newest_epoch
            while not self._link.await_halt(epoch, [], self._look_every()):
                self._look()
            self._halt_what_is_over()

    def _look_every(self) -> timedelta:
        return timedelta.max if self.takes_host_tensors or self._is_closed.is_set() else _LOOK_EVERY

    def _look(self) -> None:
        """The script may be blocked in the device's driver, where it would see no error."""
        with contextlib.suppress(RuntimeError):  # The script meets that one too.
            for delegate in self._on_devices():
                with _devices.using(delegate.device):
                    delegate.look_for_a_failure()
            for delegate in self._on_devices()[:1]:
                with _devices.using(delegate.device):
                    self._stream_waits.show()

    def _halt_what_is_over(self) -> None:
        for delegate in list(self._delegates.values()):
            if self._link.await_halt(delegate.epoch, [], timedelta(0)):
                delegate.halt()
