"""How replicas agree on a round: through the runner's protocol, or with no runner at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import BroadcastOptions

from . import _ddp, _torch, _transfer
from ._group import BACKEND
from ._native import Interrupted, UsageError
from ._session import Session
from ._snapshot import Snapshot
from ._state import State

if TYPE_CHECKING:
    from ._native import Round, Sums, Tally

T = TypeVar("T")
_last_collectives: list[dist.Work] = []


class Rounds:
    """Under plain ``python`` or torchrun: every round commits, and nothing is ever undone."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.on_epoch: list[Callable[[], object]] = []
        self.next_step: int | None = None
        self.epoch = 0
        self.seat = self.replica = self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.full_replicas = self.replicas = dist.get_world_size() if dist.is_initialized() else 1

    def open(self, start: int, facts: bytes) -> list[tuple[int, bytes]]:
        """Ends set-up. Gives rank 0's facts and any that differ, and none to a joiner."""
        self.next_step = start
        return list(enumerate(self._gather(facts)))

    def reach_edge(self, end: int | None) -> int | None:
        """Does what must be done between two steps, and gives the next one; None at the end."""
        assert self.next_step is not None
        return None if end is not None and self.next_step >= end else self.next_step

    def begin(self, whole: bool) -> None:
        """Begins a step or a ``job.run``, keeping what `undo` would need."""

    def check(self) -> None:
        """Raises `Interrupted` if the round can no longer commit."""

    def commit(self, round: Round, detail: object, sums: Sums | None = None) -> Sums:
        """Adds up the members' sums, or raises `Interrupted` if the round commits nowhere."""
        self.share_buffers()
        if round == "step":
            assert isinstance(detail, int)
            self.next_step = detail + 1
        totals: Sums = {}
        for theirs in self._gather(sums or {}):
            for name, (part, count) in theirs.items():
                total, counted = totals.get(name, (0.0, 0))
                totals[name] = (total + part, counted + count)
        return totals

    def was_interrupted(self, error: BaseException) -> bool:
        return False

    def undo(self) -> None:
        """Goes back to the round's entry, and on to the epoch that follows the fault."""

    def require_seat(self, what: str) -> None:
        """Ends a worker that was set aside in a place from which it cannot get to the edge."""

    def close(self, early: bool) -> None:
        """Ends the loop."""
        # A Gloo thread that frees a collective's tensors takes the GIL, and aborts the process if
        # the interpreter is shutting down by then. So the last collective has no tensors.
        if self.replicas > 1 and dist.get_backend() in ("gloo", BACKEND) and dist.group.WORLD:
            _last_collectives.append(dist.group.WORLD.barrier())
            _last_collectives[-1].wait()

    def refuse_collectives(self, reason: str | None) -> str | None:
        """Gives the reason that held before."""
        return None

    def enter_shards(self, even: bool | None) -> None:
        """Says whether all replicas' shares are of one size, and None when the shards end."""

    def share_buffers(self) -> None:
        """BatchNorm's newest statistics live only in rank 0, which may be the next to die."""
        for ddp in _ddp.instances():
            if buffers := _ddp.shared_buffers(ddp):
                self._broadcast(ddp.process_group, buffers)

    def _broadcast(self, group: dist.ProcessGroup, buffers: list[Tensor]) -> None:
        for buffer in buffers:
            group.broadcast(buffer.detach(), 0).wait()

    def _gather(self, mine: T) -> list[T]:
        everyone = [mine] * self.replicas
        if self.replicas > 1:
            dist.all_gather_object(everyone, mine)
        return everyone


class ResilientRounds(Rounds):
    """Under ``reknit run``."""

    def __init__(self, state: State, session: Session) -> None:
        super().__init__(state)
        self._session, self._link = session, session.link
        self.full_replicas = session.link.full_replicas
        self._snapshot: Snapshot | None = None
        # The leader has said that the present round committed nowhere.
        self._failed = False
        self._follow_session()
        self._link.announce_job()

    def _follow_session(self) -> None:
        session = self._session
        self.epoch, self.seat, self.rank = (
            session.epoch,
            session.seat,
            session.seats.index(session.seat),
        )
        self.replica, self.replicas = session.replica, session.replicas

    def open(self, start: int, facts: bytes) -> list[tuple[int, bytes]]:
        self._session.end_set_up(self.state.tensors)
        return [] if self._link.is_joiner else self._vote("open", start, {}, facts)[1]

    def reach_edge(self, end: int | None) -> int | None:
        while True:
            step = self._link.next_step
            if step is not None and end is not None and step >= end:
                return None
            edge = self._link.edge()
            if edge == "go":
                return step
            try:
                if edge == "vote":
                    self.commit("edge", None)
                    continue
                self._session.switch()
                if edge == "enter":
                    _transfer.transfer(self._session, self.state)
                    self.commit("enter", None)
            except Interrupted:
                self.undo()
            else:
                self._take_up_epoch()

    def begin(self, whole: bool) -> None:
        self._session.gradients_held_back = False
        self._snapshot = Snapshot(self.state, whole)

    def check(self) -> None:
        if self._session.is_halted:
            raise Interrupted("a worker was lost, so this step cannot commit")

    def commit(self, round: Round, detail: object, sums: Sums | None = None) -> Sums:
        return self._vote(round, detail, sums or {}, b"")[0]

    def _vote(self, round: Round, detail: object, sums: Sums, facts: bytes) -> Tally:
        session = self._session
        try:
            self.check()
            session.finish_work()
            if round == "step":
                if session.gradients_held_back:
                    raise UsageError(
                        "this step would commit gradients that no_sync() has kept on one rank, "
                        "where a fault would lose them; "
                        "accumulate within a step, with Job(shards=...)"
                    )
                self.share_buffers()
            tally = self._link.vote(session.communicator(session.world), round, detail, sums, facts)
        except Interrupted:
            told = None if self._failed else self._link.verdict()
            if told is None:
                self._failed = True
                raise
            tally = told
        self._snapshot, self.next_step = None, self._link.next_step
        return tally

    def was_interrupted(self, error: BaseException) -> bool:
        cause: BaseException | None = error
        # PyTorch turns an error in a callback into a RuntimeError, and keeps only its text.
        while (
            cause
            and not isinstance(cause, Interrupted)
            and "Interrupted: a worker was lost" not in str(cause)
        ):
            cause = cause.__cause__ or cause.__context__
        return (
            cause is not None
            and isinstance(error, (Interrupted, Exception))
            and self._session.is_halted
        )

    def undo(self) -> None:
        if not self._failed:
            # This worker never voted, so the round cannot have committed.
            self._link.verdict()
        self._failed = False
        self._session.abandon_work()
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.restore()
        if self._session.switch():
            self._take_up_epoch()
        elif self._link.plan is None:
            self.rank = -1  # It is set aside, and must not act as rank 0 on its way to the edge.

    def require_seat(self, what: str) -> None:
        if self._link.plan is None:
            # An exception would not get out of a loop that `break` is closing.
            with contextlib.suppress(SystemExit):
                self._link.give_up("stranded", f"the job went on without it in {what}")
            os._exit(1)

    def close(self, early: bool) -> None:
        self._snapshot = None
        while True:
            try:
                self.commit("close", early)
                break
            except Interrupted:
                self.undo()
                self.require_seat("the end of its loop")
        self._link.leave()
        self._session.in_loop = False
        if self._session.switch():
            self._take_up_epoch()

    def refuse_collectives(self, reason: str | None) -> str | None:
        before, self._session.refusal = self._session.refusal, reason
        return before

    def enter_shards(self, even: bool | None) -> None:
        self._session.even_shares = even

    def _take_up_epoch(self) -> None:
        self._follow_session()
        self.next_step = self._link.next_step
        for ddp in _ddp.instances():
            _torch.rebuild_reducer(ddp)
            ddp.require_forward_param_sync = True
        for callback in self.on_epoch:
            callback()

    def _broadcast(self, group: dist.ProcessGroup, buffers: list[Tensor]) -> None:
        # The backend takes any number of tensors in one broadcast.
        options = BroadcastOptions()
        options.rootRank, options.asyncOp = 0, False
        group.broadcast(buffers, options)
