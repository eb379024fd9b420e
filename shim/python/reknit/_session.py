"""This worker's place in its job: the plan it is in, and the communicators of that epoch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from torch import Tensor

from . import _memory, _torch
from ._native import SOCKET_VARIABLE, WORKER_VARIABLE, Communicator, Link, UsageError
from ._replay import Recorder, Replayer
from ._work import Work

_session: Session | None = None


class Members(NamedTuple):
    """A group, in terms that no epoch changes."""

    name: str
    seats: tuple[int, ...]
    timeout: timedelta


class Session:
    def __init__(self, link: Link) -> None:
        self.link, self.seat, self.pid = link, link.seat, os.getpid()
        self.world = Members("world", tuple(range(link.full_seats)), timedelta(minutes=30))
        # Until a joiner enters a plan, the job looks to it as if it were at full size.
        plan = link.plan
        self.epoch, self.seats = (plan.epoch, plan.seats) if plan else (0, list(self.world.seats))
        self.replica = link.seat * link.full_replicas // link.full_seats
        self.replicas = len(plan.replicas) if plan else link.full_replicas
        self.on_switch: list[Callable[[], None]] = []
        # Why no collective may be called at present.
        self.refusal: str | None = None
        self.in_loop = False
        self.syncing_state = False
        # The script has entered DDP's no_sync, and no gradients have been reduced since.
        self.gradients_held_back = False
        # Inside step.shards(), whether all replicas have shares of one size.
        self.even_shares: bool | None = None
        self._set_up: Recorder | Replayer | None = None
        self._communicators: dict[str, Communicator] = {}
        self._in_flight: list[Work] = []

    def begin_set_up(self) -> None:
        self._set_up = (
            Replayer(self.link.record, self.seat) if self.link.is_joiner else Recorder(self.seat)
        )

    def end_set_up(self, state: Callable[[], list[Tensor]]) -> None:
        """Only a founder asks for the state's tensors, so that a joiner keeps nobody waiting."""
        set_up, self._set_up = self._set_up, None
        self.link.ready(set_up.finish(state()) if isinstance(set_up, Recorder) else None)
        self.in_loop = True

    @property
    def is_halted(self) -> bool:
        return self.link.is_halted(self.epoch)

    def present(self, members: Members) -> list[int]:
        """The seats of a group that are held in this epoch."""
        held = set(self.seats)
        return [seat for seat in members.seats if seat in held]

    def switch(self) -> bool:
        """Takes up the plan that the link has moved to, if that is a new one."""
        self.abandon_work()
        plan = self.link.plan
        if plan is None or (plan.epoch == self.epoch):
            return False
        self.epoch, self.seats, self.replicas = plan.epoch, plan.seats, len(plan.replicas)
        self.replica = next(at for at, seats in enumerate(plan.replicas) if self.seat in seats)
        self._communicators.clear()
        for callback in self.on_switch:
            callback()
        return True

    def communicator(self, members: Members) -> Communicator:
        if members.name not in self._communicators:
            opened = self.link.open(
                self.epoch, members.name, self.present(members), members.timeout
            )
            self._communicators[members.name] = opened
        return self._communicators[members.name]

    def collective(
        self,
        members: Members,
        kind: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        op: str = "SUM",
        root: int = 0,
        background: bool = False,
        is_check: bool = False,
    ) -> Work:
        """Every collective of the script comes through here. A check gathers equal values."""
        if self.refusal:
            raise UsageError(f"{kind} {self.refusal}")
        dtypes = {tensor.dtype for tensor in inputs + outputs}
        if len(dtypes) > 1 and kind != "broadcast":
            raise UsageError(
                f"{kind} needs tensors of one type, but got {sorted(map(str, dtypes))}"
            )
        dtype = str(dtypes.pop()).removeprefix("torch.") if len(dtypes) == 1 else "uint8"
        if _torch.in_backward():
            self.gradients_held_back = False
        elif self.even_shares is not None and kind != "broadcast":
            self._check_shares(kind)
        if self._set_up is None:
            return self._submit(members, kind, inputs, outputs, dtype, op, root, background)

        call = f"{kind}({dtype}) in group {members.name}"
        # DDP's parameters, buffers and gradients need no record: a donor overwrites them.
        overwritten = (self.syncing_state and kind == "broadcast") or (
            _torch.in_backward() and kind == "all_reduce"
        )
        if isinstance(self._set_up, Recorder):
            work = self._submit(
                members, kind, inputs, outputs, dtype, op, root, background and overwritten
            )
            if kind != "barrier" and not overwritten:
                self._set_up.add(call, outputs)
            return work
        if kind == "barrier":
            if members.name == self.world.name:
                self.link.joiner_barrier()
        elif not overwritten:
            is_root = kind == "broadcast" and members.seats[root] == self.seat
            is_check = is_check or (self.syncing_state and kind == "all_gather")
            self._set_up.replay(call, outputs, is_root, is_check)
        return Work(outputs)

    def _check_shares(self, kind: str) -> None:
        problem = (
            f"{kind} inside step.shards() needs shares of one size on all replicas, "
            "which a scale-in "
            "does not keep; use step.mean(), call it after that loop, "
            "or run with --on-failure repair"
        )
        if not self.even_shares:
            raise UsageError(problem)
        if self.replica == 0:
            warnings.warn(problem, stacklevel=1)

    def finish_work(self) -> None:
        """Waits for every collective that was started, and raises if one has failed."""
        for work in self._in_flight:
            work.wait()
        self._in_flight.clear()

    def abandon_work(self) -> None:
        """Waits until no collective touches a tensor any more."""
        for work in self._in_flight:
            work.is_success()
        self._in_flight.clear()

    def abort(self) -> None:
        for communicator in self._communicators.values():
            communicator.abort()
        self.abandon_work()

    def _submit(
        self,
        members: Members,
        kind: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        dtype: str,
        op: str,
        root: int,
        background: bool,
    ) -> Work:
        inputs, staged = list(map(_memory.on_host, inputs)), list(map(_memory.on_host, outputs))
        spans = _memory.spans(inputs), _memory.spans(staged)
        pending = self.communicator(members).submit(kind, *spans, dtype, op, root, background)
        work = Work(outputs, pending, staged, inputs)
        if pending is None:
            work.wait()
        else:
            self._in_flight = [w for w in self._in_flight if w.is_unfinished()] + [work]
        return work


def is_launched() -> bool:
    """Whether this process was started by ``reknit run``."""
    return WORKER_VARIABLE in os.environ


def current() -> Session | None:
    return _session


def connect() -> Session:
    global _session
    if _session is None:
        _session = Session(Link(os.environ[SOCKET_VARIABLE], int(os.environ[WORKER_VARIABLE])))
        _session.begin_set_up()
    return _session


def is_joiner() -> bool:
    """Whether this worker takes a seat in a job that is already running.

    It stays true for the worker's whole life.
    """
    return os.environ.get("REKNIT_JOINER") == "1"
