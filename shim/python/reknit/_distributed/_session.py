"""This worker's place in its job: the plan it is in, and the way from a call to its plane."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor, strided

from reknit import _torch
from reknit._basics import _devices, _memory, _progress, _writes
from reknit._basics._call import DTYPE_NAMES, Call, Members
from reknit._native import (
    SOCKET_VARIABLE,
    WORKER_VARIABLE,
    Interrupted,
    Link,
    Plan,
    Ticket,
    UsageError,
)
from reknit._transport._delegated_call import Terms
from reknit._transport._delegated_plane import DelegatedPlane
from reknit._transport._native_plane import NativePlane
from reknit._transport._work import Work

from . import _identity
from ._call_rules import CallRules
from ._replay import Recorder, Replayer
from ._routes import Routes

_FEW = 8
_session: Session | None = None


class Session:
    def __init__(self, link: Link) -> None:
        self.link, self.seat, self.mesh, self.pid = link, link.seat, link.mesh, os.getpid()
        self.world = Members("world", tuple(range(link.full_seats)), timedelta(minutes=30))
        # The seats that hold the same state as this one.
        self.copies = self._find_copies()
        self.delegated = DelegatedPlane(link)
        # Until a joiner enters a plan, the job looks to it as if no seat were empty.
        self.epoch, self.seats = 0, list(range(link.first_ranks))
        self.replica = self.mesh.replica_of(self.seat)
        self.replicas = len(set(map(self.mesh.replica_of, self.seats)))
        self._take_up(link.plan)
        _progress.current().set_tripwire()
        for members in (self.world, self.copies):
            _progress.current().join(members.name)
        # Groups come first, since the others ask them for ranks.
        self.on_switch: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        self.rules, self._is_in_loop = CallRules(), False
        self._set_up: Recorder | Replayer | None = None
        self._in_flight: dict[int, Work] = {}
        self._look_at = _FEW
        self.routes, self.record = Routes(), link.record or b""

    def _take_up(self, plan: Plan | None) -> None:
        if plan:
            self.epoch, self.seats, replicas = plan.epoch, plan.seats, plan.replicas
            self.replica = next(at for at, seats in enumerate(replicas) if self.seat in seats)
            self.replicas = len(replicas)
            self.delegated.switch(dict(zip(self.seats, plan.workers, strict=True)))
        _progress.current().begin_epoch(self.epoch)
        self._held = set(self.seats)
        self._present: dict[str, Members] = {}
        self.native = NativePlane(
            self.link, self.epoch, lambda members: list(self.present(members).seats)
        )

    def begin_set_up(self) -> None:
        self._set_up = (
            Replayer(self.link.record, self.seat) if self.link.is_joiner else Recorder(self.seat)
        )

    def end_set_up(self, state: Callable[[], list[Tensor]], terms: dict[str, Any]) -> str | None:
        """Gives why joiners are likely to be refused. Only a founder asks for the state's tensors,
        so that a joiner keeps nobody waiting."""
        self.finish_work()
        set_up, self._set_up, identity = self._set_up, None, _identity.describe(terms)
        if isinstance(set_up, Replayer) and (other := _identity.compare(identity, set_up.identity)):
            text = f"the joiner for seat {self.seat} has {other}, compared with the job's start"
            self.link.remark("joiner_differs", 0, text)
        if isinstance(set_up, Recorder):
            self.record = set_up.finish(state(), identity)
            self.link.keep_record(self.seat, self.record)
        self.link.ready()
        self._is_in_loop = True
        self.delegated.allow_redo(True)
        return set_up.obstacle() if isinstance(set_up, Recorder) else None

    def record_passes(self, passes: list[Any]) -> None:
        """Adds the forward passes that the seat's joiners are to warm up with."""
        self.link.keep_record(self.seat, self.record + json.dumps(passes).encode())

    @property
    def recorded_passes(self) -> list[Any]:
        return self._set_up.passes if isinstance(self._set_up, Replayer) else []

    def hold_back(self) -> bool:
        """Waits until the leader lets a step go on at this size. False if it halts the epoch."""
        with _progress.Waiting():
            return self.link.hold_back(self.epoch, len(self.seats))

    def leave_loop(self) -> None:
        self._is_in_loop = False
        self.delegated.allow_redo(False)
        self.rules.watch(None)

    @property
    def is_in_loop(self) -> bool:
        return self._is_in_loop

    def set_timeout(self, timeout: timedelta) -> None:
        self.world = self.world._replace(timeout=timeout)
        self.copies = self.copies._replace(timeout=timeout)

    @property
    def is_halted(self) -> bool:
        return self.link.is_halted(self.epoch)

    def _find_copies(self) -> Members:
        seats = tuple(self.mesh.copies_of(self.seat))
        is_all = seats == self.world.seats
        return self.world if is_all else Members(f"copies of {seats[0]}", seats, self.world.timeout)

    def balance(self, digest: int) -> float:
        """This worker's part of a sum that is zero if all copies of its state give one digest."""
        copies = self.present(self.copies).seats
        return float((1 - len(copies) if copies[0] == self.seat else 1) * (digest >> 32))

    def present(self, members: Members) -> Members:
        """A group with only the seats that are held in this epoch."""
        known = self._present.get(members.name)
        if known is None or known.timeout != members.timeout:
            seats = tuple(seat for seat in members.seats if seat in self._held)
            known = self._present[members.name] = members._replace(seats=seats)
        return known

    def switch(self) -> bool:
        """Takes up the plan that the link has moved to, if that is a new one."""
        self.abandon_work()
        plan = self.link.plan
        if plan is None or (plan.epoch == self.epoch):
            return False
        self._take_up(plan)
        for callback in self.on_switch:
            callback()
        if self._is_in_loop and not plan.hold:
            self.connect_ahead()
        return True

    def connect_ahead(self) -> None:
        """A device's library takes seconds for each group, so all connect side by side."""
        for kind in {kind for *_, kind in self.routes}:
            _devices.free_cache(kind)  # The library's buffers lie outside PyTorch's allocator.
        for members, call, kind in self.routes:
            self.delegated.connect(self.epoch, self.present(members), call, _devices.home(kind))

    def all_reduce_at_once(self, members: Members, tensor: Tensor, op: str) -> bool:
        """A blocking all-reduce in a few microseconds. False if it needs all of `collective`."""
        set_up, in_backward = self._set_up, _torch.tensors.in_backward()
        if (
            type(tensor) is not Tensor
            or tensor.layout is not strided
            or not (tensor.is_cpu and tensor.is_contiguous())
            or tensor.is_neg()
            or not self.rules.has_nothing_against(members)
            or self.delegated.takes_host_tensors
            or (set_up and (in_backward or type(set_up) is not Recorder))
        ):
            return False
        self.rules.note(members, "all_reduce", in_backward)
        express, dtype = self.native.express(members), DTYPE_NAMES[tensor.dtype]
        if not express.all_reduce(tensor.data_ptr(), tensor.nbytes, dtype, op, in_backward):
            return False
        if type(set_up) is Recorder and not set_up.is_full:
            set_up.add(_name_in_record("all_reduce", dtype, members), [tensor])()
        return True

    def collective(
        self, members: Members, call: Call, background: bool = False, is_check: bool = False
    ) -> Work:
        """Takes any call of the script to its plane. A check gathers equal values."""
        kind, rules, in_backward = call.kind, self.rules, _torch.tensors.in_backward()
        if rules.skips_calls:
            for output in call.outputs if call.inputs or call.is_message else ():
                output.detach().zero_()
            return Work(call.outputs)
        rules.check_place(kind)
        rules.note(members, kind, in_backward)
        call = call._replace(inputs=_memory.plain(call.inputs), outputs=_memory.plain(call.outputs))
        dtypes = {tensor.dtype for tensor in call.inputs + call.outputs}
        if len(dtypes) > 1 and kind != "broadcast":
            raise UsageError(
                f"{kind} needs tensors of one type, but got {sorted(map(str, dtypes))}"
            )
        if members.role is None and self.mesh.replicas > 1:
            rules.check_shares(kind, in_backward, self.replicas)
        if self._set_up is None:
            return self._submit(members, call, background)

        text = _name_in_record(kind, call.dtype, members)
        # DDP's parameters, buffers and gradients need no record: a donor overwrites them.
        overwritten = (rules.is_syncing_state and kind == "broadcast") or (
            in_backward and kind == "all_reduce"
        )
        needs_record = kind not in ("barrier", "send") and not overwritten
        if isinstance(self._set_up, Recorder):
            self._set_up.receives_from_any |= call.root is None
            work = self._submit(members, call, background and (overwritten or call.is_message))
            return work.and_then(self._set_up.add(text, call.outputs)) if needs_record else work
        if kind == "barrier" and members.name == self.world.name:
            with _progress.Waiting():
                self.link.joiner_barrier()
        elif needs_record:
            is_check = is_check or (rules.is_syncing_state and kind == "all_gather")
            self._set_up.replay(text, members, call, is_check)
        return Work(call.outputs)

    def finish_work(self) -> None:
        """Waits for every call that was started, and raises if one has failed."""
        for work in list(self._in_flight.values()):
            work.wait()
        self._in_flight.clear()
        self.delegated.check_calls()

    def abandon_work(self) -> None:
        """Waits until no call touches a tensor any more."""
        for work in list(self._in_flight.values()):
            work.abandon()
        self._in_flight.clear()
        self.delegated.abandon_calls()

    def finish_collectives(self) -> None:
        """For the exit. A receive may have been posted for a message that never comes."""
        for work in list(self._in_flight.values()):
            if work.is_a_duty:
                work.abandon()

    def close(self) -> None:
        self.native.abort()
        self.delegated.abort()
        self.abandon_work()
        self.delegated.close()
        for callback in self.on_close:
            callback()

    def waiting_in(self, kind: str, members: Members) -> _progress.Waiting:
        """For a collective of reknit's own."""
        return _progress.Waiting(self._count(members, Call(kind, [], []), is_delegated=False))

    def _count(self, members: Members, call: Call, is_delegated: bool) -> Ticket:
        name, peer = members.name, None
        if call.is_message and call.root is not None and 0 <= call.root < len(members.seats):
            peer = members.seats[call.root]
            source, target = (self.seat, peer) if call.kind == "send" else (peer, self.seat)
            name = f"{name}, from seat {source} to {target}"
        timeout = None if members.is_monitored else members.timeout
        return _progress.current().call(call.kind, name, peer, timeout, is_delegated)

    def _submit(self, members: Members, call: Call, background: bool) -> Work:
        is_a_bucket = background and call.kind == "all_reduce" and _torch.tensors.in_backward()
        if is_a_bucket and self.is_halted:
            # DDP would hear of it only at the end of the pass.
            raise Interrupted("a worker was lost, so this backward pass cannot complete")
        present = self.present(members)
        is_delegated = self.delegated.takes(present, call)
        if call.kind == "barrier":
            self.delegated.check_calls()  # As NCCL's does, it comes after the device's work.
        ticket = self._count(present, call, is_delegated)
        if is_delegated:
            device = _devices.of(call.inputs[:1] + call.outputs[:1])
            if device and self.delegated.moves_directly(device.type):
                _devices.note_home(device)
                self.routes.note(members, call, device.type)
            if device and self._is_in_loop:
                _writes.note(call.outputs)
            terms = Terms(ticket, self.rules.is_checked_later(call))
            work = self.delegated.submit(self.epoch, present, call, terms)
        elif background:
            work = self.native.submit(members, call, background)
        else:
            with _progress.Waiting(ticket):
                work = self.native.submit(members, call, background)
        work.ticket = ticket
        if is_a_bucket:
            # DDP never waits for its delayed one, and counts on the order of a device's stream.
            _torch.tensors.after_backward(work.wait)
        if background:
            work.is_a_duty = call.kind != "recv"
            self._keep_in_flight(work)
        else:
            work.wait()
        return work

    def _keep_in_flight(self, work: Work) -> None:
        """Until it is waited for. Asking whether the others have ended costs each call time."""
        if len(self._in_flight) >= self._look_at:
            for other in list(self._in_flight.values()):
                other.complete_if_done()
            self._look_at = max(_FEW, 2 * len(self._in_flight))
        self._in_flight[key := id(work)] = work
        work.and_then(lambda: self._in_flight.pop(key, None))


def _name_in_record(kind: str, dtype: str, members: Members) -> str:
    return f"{kind}({dtype}) in group {members.role or members.name}"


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
