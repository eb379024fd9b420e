"""Plugs the ``reknit`` backend into ``torch.distributed``."""

from __future__ import annotations

import multiprocessing
import os
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from reknit._basics import _devices, _memory
from reknit._basics._call import Call, Members
from reknit._distributed import _accelerate, _ddp, _group, _mesh, _session
from reknit._distributed._group import BACKEND, Group
from reknit._loop import _step
from reknit._state import _forgotten
from reknit._transport import _libraries

from . import _ending, _torch
from ._native import UsageError

_GROUP_TEXT_BYTES = 256
# The path of a Unix socket has 107 bytes at most, with the name that multiprocessing gives it.
_SOCKET_FOLDER_BYTES = 80
# How many groups of each list of seats this worker has made.
_made: Counter[tuple[int, ...]] = Counter()


def install() -> None:
    dist.Backend.register_backend(
        BACKEND, _create_group, extended_api=True, devices=_devices.built_in()
    )
    _torch.groups.bypass_rendezvous(BACKEND, _meet)
    _torch.groups.before_new_group(_choose_backend)
    _ddp.install()
    _forgotten.install()
    _mesh.install()
    _step.install()


def _empty_store() -> Any:
    return dist.HashStore()  # type: ignore[attr-defined]


def _meet() -> tuple[Any, int, int] | None:
    """Under ``reknit run`` nobody is waited for, since a joiner's peers are elsewhere."""
    if _session.is_launched():
        session = connect()
        return _empty_store(), session.seats.index(session.seat), len(session.seats)
    return None if "RANK" in os.environ else (_empty_store(), 0, 1)


def connect() -> _session.Session:
    if _session.current() is None:
        _ending.install()
        # A killed worker cannot remove the sockets of its loader processes, but its runner can.
        settings = vars(multiprocessing.current_process())["_config"]
        if len(os.fsencode(scratch := os.environ["REKNIT_WORKER_SCRATCH"])) <= _SOCKET_FOLDER_BYTES:
            settings.setdefault("tempdir", scratch)
    return _session.connect()


def _create_group(options: Any, backend_options: object) -> Any:
    if not _session.is_launched():
        return dist.ProcessGroupGloo(
            options.store, options.group_rank, options.group_size, options.timeout
        )
    session = connect()
    if not options.global_ranks_in_group:
        session.set_timeout(options.timeout)
        _accelerate.hand_over_logs()
        return Group(session, session.world._replace(options=backend_options))
    seats = tuple(session.seats[rank] for rank in options.global_ranks_in_group)
    if planned := _mesh.group_being_made():
        label, seats = planned
        name = f"{label} of seat {seats[0]}"
    else:
        is_all = list(seats) == session.seats
        # A group of all takes in the seats of nodes that come later.
        seats = session.world.seats if is_all else seats
        _made[seats] += 1
        label = f"{_made[seats]} of positions {[session.mesh.position_of(s) for s in seats]}"
        name = f"{_made[seats]} of {'all seats' if is_all else f'seats {list(seats)}'}"
    is_in_one_replica = len(set(map(session.mesh.replica_of, seats))) == 1
    role = label if is_in_one_replica else None
    return Group(session, Members(name, seats, options.timeout, role, options=backend_options))


def _choose_backend(ranks: list[int], backend: str, all_ranks_call: bool) -> str:
    """Any other backend would connect to peers, which a joiner's set-up must not do."""
    session = _session.current()
    if backend == BACKEND and not _session.is_launched():
        return _libraries.stock_backend() or backend
    if session is None or _group.world() is None:
        return backend
    if session.is_in_loop:
        raise UsageError(
            "new_group was called inside job.steps(), where a joiner would miss it; "
            "call it before the loop"
        )
    if all_ranks_call:
        is_all = list(ranks) == list(range(len(session.seats)))
        text = "new_group(all ranks)" if is_all else f"new_group({ranks})"
        if len(text) > _GROUP_TEXT_BYTES:
            text = f"{text[:200]}... #{hash(tuple(ranks))})"
        mine = _memory.from_bytes(text.ljust(_GROUP_TEXT_BYTES).encode())
        asked = [torch.empty_like(mine) for _ in session.seats]
        session.collective(session.world, Call("all_gather", [mine], asked), is_check=True)
        for rank, theirs in enumerate(_memory.read(tensor).decode().rstrip() for tensor in asked):
            if theirs != text:
                raise UsageError(
                    f"rank {dist.get_rank()} calls {text}, but rank {rank} calls {theirs}; "
                    "every rank must make the same groups in the same order"
                )
    return dist.Backend(BACKEND)
