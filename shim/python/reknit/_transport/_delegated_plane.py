"""The delegated plane: which calls go to NCCL or Gloo, and its communicators across epochs."""

from __future__ import annotations

import logging
import os
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from reknit._basics._call import Call, Members
from reknit._native import Link, UsageError

from ._delegate import Built, Delegate, Threads, log
from ._work import Work

_HOST = torch.device("cpu")


class DelegatedPlane:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._plane = os.environ.get("REKNIT_WORKER_PLANE", "auto")
        self.takes_host_tensors = self._plane == "gloo"
        self._delegates: dict[str, Delegate] = {}
        # By name: the idle communicators of earlier epochs, and the workers that they connect.
        self._idle: dict[str, tuple[Built, dict[int, int]]] = {}
        self._workers: dict[int, int] = {}
        self._threads = Threads()
        self._newest_epoch = 0
        self._has_news: threading.Event | None = None
        if os.environ.get("REKNIT_LOG", "").lower() in ("info", "debug", "trace"):
            log.setLevel(logging.INFO)
            log.addHandler(handler := logging.StreamHandler())
            handler.setFormatter(logging.Formatter("reknit: %(message)s"))

    def device_for(self, tensor: torch.Tensor) -> torch.device | None:
        """Where the backend for this tensor works. None if the native plane carries it."""
        if self.takes_host_tensors:
            return _HOST
        return (
            tensor.device
            if self._plane == "auto" and tensor.is_cuda and dist.is_nccl_available()
            else None
        )

    def takes(self, members: Members, call: Call) -> bool:
        """`members` has only the seats that are held."""
        tensors = call.inputs or call.outputs
        device = self.device_for(tensors[0]) if tensors else None
        if device is None:
            return False
        is_bitwise, is_float = call.op.startswith("B"), tensors[0].is_floating_point()
        if (is_bitwise and is_float) or (call.op, call.dtype) == ("AVG", "bool"):
            raise UsageError(f"{call.kind} cannot take the {call.op} of {call.dtype}")
        if is_bitwise and device != _HOST:  # NCCL has no such reductions.
            return False
        if call.root is None:
            raise UsageError(
                "a receive from any rank needs the native plane; name src, or give --plane native"
            )
        if not 0 <= call.root < len(members.seats):
            raise UsageError(
                f"{call.kind} names rank {call.root}, but the group has {len(members.seats)}"
            )
        return not (call.is_message and members.seats[call.root] == self._link.seat)

    def submit(self, epoch: int, members: Members, call: Call) -> Work:
        device = self.device_for((call.inputs or call.outputs)[0]) or _HOST
        name, seats = f"{members.name} on {device.type}", members.seats
        if call.is_message:
            # With a communicator for each direction, no send waits behind a receive.
            pair = self._link.seat, seats[call.root or 0]
            seats = pair if call.kind == "send" else pair[::-1]
            name = f"{name} from seat {seats[0]} to {seats[1]}"
        if name not in self._delegates:
            offer, _ = self._idle.pop(name, (None, None))
            delegate = Delegate(
                self._link,
                epoch,
                Members(name, seats, members.timeout),
                device,
                offer,
                self._threads,
            )
            self._delegates[name] = delegate
            self._watch(epoch)
        return Work(call.outputs, self._delegates[name].submit(call))

    def switch(self, workers: dict[int, int]) -> None:
        """Ends an epoch. `workers` are the holders of the seats in the next."""
        for name, delegate in self._delegates.items():
            if built := delegate.retire():
                self._idle[name] = (built, {s: self._workers[s] for s in delegate.members.seats})
        self._delegates, self._workers = {}, workers
        for name, (built, connected) in list(self._idle.items()):
            if not connected.items() <= workers.items():
                del self._idle[name]
                self._threads.start(built.carrier.abort)
                log.info(
                    "seat %d, group %s: closed, since a member has left", self._link.seat, name
                )

    def abort(self) -> None:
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
            self._link.await_halt(self._newest_epoch, [], timedelta.max)
            self._halt_what_is_over()

    def _halt_what_is_over(self) -> None:
        for delegate in list(self._delegates.values()):
            if self._link.await_halt(delegate.epoch, [], timedelta(0)):
                delegate.halt()
