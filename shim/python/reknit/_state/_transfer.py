"""Moves the state from donors to joiners: a plain description, and raw bytes with checksums.

A large state moves from device to device through their library, and all else on the native plane.
A joiner gets the description from its first donor, asks each donor for a share of the tensors, and
then receives from all at once. Every worker goes through these stages, and within each through the
plan's transfers, in the same order, so that no two wait for each other.
"""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from reknit._basics import _devices, _memory, _progress
from reknit._basics._call import Call, Members
from reknit._basics._errors import JoinRefused
from reknit._distributed._session import Session
from reknit._native import Interrupted, UsageError
from reknit._transport._delegated_call import Terms
from reknit._transport._work import Work

from . import _codec
from ._constraints import Constraints
from ._receive_buffers import Landing
from ._state import State

# With fewer bytes of parameters, further donors would cost more time than they save.
LARGE = 8 << 20
# Where tensors on a device pass through host memory, about this many bytes do at a time.
BATCH = 256 << 20
_LENGTH = struct.Struct("<Q")


class _Pair:
    """One end of the way between a donor and a joiner."""

    def __init__(self, session: Session, donor: int, joiner: int) -> None:
        self._session, self._native = session, session.native
        self._rank = int(session.seat == joiner)
        # A donor may be in a long evaluation. Should it die there, the halt ends the wait.
        timeout = timedelta.max if self._rank else session.world.timeout
        self._members = Members(f"state from seat {donor} to {joiner}", (donor, joiner), timeout)
        # What is left to move, as lists of the indices of tensors.
        self.batches: list[list[int]] = []
        self.direct: list[int] = []

    def start(self, parts: list[Tensor], source: int = 0, background: bool = True) -> Any:
        call = Call("transfer", [], parts, root=source)
        return self._native.submit(self._members, call, background)

    def tell(self, message: Any) -> None:
        text = json.dumps(message).encode()
        for data in (_LENGTH.pack(len(text)), text):
            self.start([_memory.from_bytes(data)], self._rank, background=False)

    def hear(self) -> Any:
        def receive(length: int) -> bytes:
            buffer = torch.empty(length, dtype=torch.uint8, device="cpu")
            self.start([buffer], 1 - self._rank, background=False)
            return _memory.read(buffer)

        return json.loads(receive(*_LENGTH.unpack(receive(_LENGTH.size))))

    def start_direct(self, tensor: Tensor) -> Work:
        session = self._session
        members = self._members._replace(timeout=session.world.timeout)
        call = Call("recv", [], [tensor]) if self._rank else Call("send", [tensor], [], root=1)
        return session.delegated.submit(session.epoch, members, call, Terms())

    def confirm_direct(self) -> None:
        """A donor's abort leaves its joiner garbage, and no error. But it aborts only after a halt
        or a failure of its own, and then says nothing more."""
        if self._rank:
            self.tell("received")
            self.hear()
        else:
            self.hear()
            if self._session.is_halted:
                raise Interrupted("a worker was lost, so the state has not arrived")
            self.tell("intact")
        self._session.delegated.close_group(self._members)

    def _agree_on_direct(self) -> bool:
        is_willing = not self._session.delegated.has_failed_a_transfer
        if self._rank:
            self.tell(is_willing)
            return bool(self.hear())
        self.tell(is_agreed := bool(self.hear()) and is_willing)
        return is_agreed

    def plan(self, forms: dict[int, Any], may_be_direct: bool) -> None:
        sizes = {index: _codec.bytes_of(form) for index, form in forms.items()}
        moves = self._session.delegated.moves_directly
        direct = [
            at for at, form in forms.items() if may_be_direct and sizes[at] and moves(form[3])
        ]
        if direct and self._agree_on_direct():
            _devices.free_cache(forms[direct[0]][3])
            self.direct = direct
        for index in self.direct:
            del sizes[index]
        room = 0
        for index, size in sizes.items():
            if room <= 0:
                self.batches.append([])
                room = BATCH
            self.batches[-1].append(index)
            room -= size


def repair(session: Session, state: State, pairs: list[tuple[int, int]]) -> None:
    """Has each member get the state of its donor, which differs little from its own. So one that
    is interrupted is still a copy, as long as no device's library has left garbage there."""
    for donor, member in pairs:
        if member == session.seat:
            message, tensors = _take(session, state, donor, [], may_be_direct=False)
            state.load(message["state"], tensors, with_own=False)
    if roles := [(member, True) for donor, member in pairs if donor == session.seat]:
        _give(session, state, roles, {}, may_be_direct=False)


def transfer(session: Session, state: State, constraints: Constraints) -> None:
    """Does this worker's part of the present plan's transfers, if it has one."""
    plan, seat = session.link.plan, session.seat
    transfers = plan.transfers if plan else []
    for donor, joiner, others in transfers:
        if joiner == seat:
            state.reshard()
            state.drop_gradients()
            message, tensors = _take(session, state, donor, others, may_be_direct=True)
            try:
                state.load(message["state"], tensors)
            except UsageError as error:
                raise JoinRefused(str(error)) from error
            constraints.adopt(message["constraints"])
            return session.link.load(bytes.fromhex(message["commit"]))
    helps = any(seat in others for _, _, others in transfers) and _is_large(state)
    roles = [
        (j, d == seat) for d, j, others in transfers if d == seat or (helps and seat in others)
    ]
    if roles:
        lacking = constraints.lost_in_a_resume
        more = {"constraints": constraints.shared(), "routes": session.routes.export()}
        _give(session, state, roles, {"error": lacking} if lacking else more, _is_large(state))


def _is_large(state: State) -> bool:
    """All donors must find the same, or one would wait to be asked for its share."""
    state.reshard()
    return sum(p.numel() * p.itemsize for p in state.parameters()) >= LARGE


def _move(
    pairs: list[_Pair],
    host: Callable[[_Pair, int], Tensor],
    settle: Callable[[int, Tensor], None] | None = None,
) -> None:
    for batches in itertools.zip_longest(*(pair.batches for pair in pairs), fillvalue=[]):
        works = []
        arriving: dict[int, Tensor] = {}
        try:
            for pair, batch in zip(pairs, batches, strict=True):
                hosts = [host(pair, index) for index in batch]
                arriving.update(zip(batch, hosts, strict=True))
                works += [pair.start(hosts, background=len(pairs) > 1)] if hosts else []
        finally:
            # None may be left writing to a tensor.
            for work in works:
                work.is_success()
        for work in works:
            work.wait()
        for index, tensor in arriving.items() if settle else ():
            settle(index, tensor)  # type: ignore[misc]


def _move_directly(
    session: Session,
    pairs: list[_Pair],
    buffer: Callable[[_Pair, int], Tensor],
    settle: Callable[[int, Tensor], None] | None = None,
) -> None:
    moving = [(pair, index, buffer(pair, index)) for pair in pairs for index in pair.direct]
    works: list[Work] = []
    try:
        works += (pair.start_direct(tensor) for pair, _, tensor in moving)
    finally:
        for work in works:
            work.is_success()
    try:
        for work in works:
            work.wait()
    except Exception as error:
        session.delegated.fail_transfer(session.epoch, error)
    for pair in pairs:
        if pair.direct:
            pair.confirm_direct()
    if settle:
        for _, index, tensor in moving:
            settle(index, tensor)


def _describe(session: Session, state: State) -> tuple[dict[str, Any], list[Tensor]]:
    try:
        description, tensors = state.export()
        forms = list(map(_codec.form_of, tensors))
    except UsageError as error:
        # The state could be sent when the job began. That it no longer can must not end the donor.
        return {"error": str(error)}, []
    message = {
        "state": description,
        "forms": forms,
        "names": state.names_of(tensors),
        "is_large": _is_large(state),
        "commit": session.link.export_commit().hex(),
    }
    return message, tensors


def _give(
    session: Session,
    state: State,
    roles: list[tuple[int, bool]],
    more: dict[str, Any],
    may_be_direct: bool,
) -> None:
    """`roles` has each of its joiners, and whether it is that one's first donor."""
    pairs = [(_Pair(session, session.seat, joiner), is_first) for joiner, is_first in roles]
    state.reshard()
    firsts = [pair for pair, is_first in pairs if is_first]
    message, tensors = _describe(session, state) if firsts else ({}, [])
    offers: dict[_Pair, dict[int, Tensor]] = {}
    homes = state.homes() if len(firsts) < len(pairs) else {}
    with _progress.Waiting():
        for pair in firsts:
            pair.tell(message | more)
        for pair, is_first in pairs:
            wanted = pair.hear()
            if is_first:
                offers[pair] = {index: tensors[index] for index in wanted}
            else:
                offers[pair] = {
                    index: homes[name]
                    for index, name, form in wanted
                    if name in homes and _codec.has_form(homes[name], form)
                }
                pair.tell(list(offers[pair]))
            pair.plan({i: _codec.form_of(t) for i, t in offers[pair].items()}, may_be_direct)
        _move_directly(session, list(offers), lambda pair, index: _dense(offers[pair][index]))
        _move(list(offers), lambda pair, index: _codec.pack(offers[pair][index].detach())[1])


def _dense(tensor: Tensor) -> Tensor:
    return _memory.dense(_codec.as_in_memory(tensor, _codec.form_of(tensor)))


def _shares(sizes: list[int], names: list[str | None], donors: int) -> list[list[int]]:
    """About equal ones. Only the last, the first donor's, has what may differ between copies."""
    shares: list[list[int]] = [[] for _ in range(donors)]
    loads = [0] * donors
    is_equal = [(name or "").startswith(("parameter", "optimizer")) for name in names]
    for index in sorted(range(len(sizes)), key=lambda index: (is_equal[index], -sizes[index])):
        donor = loads.index(min(loads)) if is_equal[index] else donors - 1
        shares[donor].append(index)
        loads[donor] += sizes[index]
    return shares


def _take(
    session: Session, state: State, donor: int, others: list[int], may_be_direct: bool
) -> tuple[Any, list[Tensor]]:
    state.reshard()
    first, homes = _Pair(session, donor, session.seat), state.homes()
    with _progress.Waiting():
        message = first.hear()
        if "error" in message:
            raise JoinRefused(message["error"])
        session.routes.adopt(message.get("routes", []))
        if may_be_direct:
            session.connect_ahead()
        may_be_direct &= message["is_large"]
        forms, names = message["forms"], message["names"]
        sizes = list(map(_codec.bytes_of, forms))
        pairs = [_Pair(session, other, session.seat) for other in others if message["is_large"]]
        *shares, rest = _shares(sizes, names, len(pairs) + 1)
        for pair, share in zip(pairs, shares, strict=True):
            pair.tell([[index, names[index], forms[index]] for index in share])
            offered = pair.hear()
            pair.plan({index: forms[index] for index in offered}, may_be_direct)
            rest += set(share).difference(offered)
        first.tell(rest)
        first.plan({index: forms[index] for index in rest}, may_be_direct)
        landing = Landing(forms, names, homes)
        pairs.append(first)
        _move_directly(session, pairs, lambda _, index: landing.buffer(index, True), landing.settle)
        _move(pairs, lambda _, index: landing.buffer(index, False), landing.settle)
    return message, landing.tensors
