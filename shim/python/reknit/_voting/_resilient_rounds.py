"""How replicas agree on a round under ``reknit run``, where any round may fail."""

from __future__ import annotations

import contextlib
import os
import re
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from torch import Tensor

from reknit import _torch
from reknit._basics import _frames, _progress, _writes
from reknit._distributed import _accelerate, _ddp
from reknit._distributed._buffers import SharedBuffers
from reknit._distributed._session import Session
from reknit._native import Interrupted, UsageError
from reknit._snapshots._snapshots import Snapshots
from reknit._state import _transfer, _unrecoverable, _warm_up
from reknit._state._constraints import Constraints
from reknit._state._state import State
from reknit._state._undo import UndoPoint

from ._rounds import Rounds

if TYPE_CHECKING:
    from reknit._native import Alert, Remark, Round, Sums, Tally

# How much later than a peer's abort the halt that caused it may come.
_HALT_IS_LATE = timedelta(seconds=1)


class Saver(Protocol):
    def save(self) -> bool: ...

    def save_if_needed(self) -> bool: ...


class ResilientRounds(Rounds):
    """Under ``reknit run``."""

    def __init__(
        self, state: State, constraints: Constraints, session: Session, saves: bool
    ) -> None:
        super().__init__(state, constraints)
        self._session, self._link, self._saves = session, session.link, saves
        # For a job that keeps checkpoints, from the start of its loop.
        self.last_save: Saver | None = None
        # The state at the edge of a step that has yet to commit, and at the entry of a job.run.
        self._at_edge: UndoPoint | None = None
        self._at_run: UndoPoint | None = None
        # FSDP1 frees and replaces its parameters' memory, which an undo point must not share.
        self._can_undo = not _unrecoverable.fsdp1_in(state.given)
        self._keeps_whole = False
        self._edge_step: int | None = None
        # The settings that interrupted tries of this step have changed.
        self._undone: set[str] = set()
        # The step at which the loop began here, and those at which this worker and any last joined.
        self.first_step = 0
        self.joined_at: int | None = None
        self.last_join: int | None = None
        # The leader has said that the present round committed nowhere.
        self._failed = False
        # Its state is that of no step's edge, until it has gone back to a snapshot.
        self.is_torn = False
        # As they stood when the present round began.
        self._first_node = self._stream_waits = 0
        self._passes: _warm_up.PassRecorder | None = None
        self._buffers = SharedBuffers(lambda mine: self.gather(mine, among_copies=True))
        self._follow_session()
        # A joiner is in no plan until it has entered one.
        self.is_seated = not self._link.is_joiner
        self._link.announce_job(saves)

    def _follow_session(self) -> None:
        session = self._session
        self.epoch, self.seat, self.rank = (
            session.epoch,
            session.seat,
            session.seats.index(session.seat),
        )
        self.replica, self.replicas = session.replica, session.replicas
        self.ranks, self.is_seated = len(session.seats), True

    def end_set_up(self, terms: dict[str, Any]) -> None:
        super().end_set_up(terms)
        constraints = self.constraints
        if self._link.is_joiner:
            _warm_up.warm_up(self.state, self._session)
        else:
            self._passes = _warm_up.PassRecorder(self.state, self._session)
        constraints.cannot_join = self._session.end_set_up(self.state.tensors, terms)
        constraints.on_alert = lambda text: self.alert("resized", text)
        if self.full_replicas > 1:
            self._session.rules.watch(constraints.on_call)
        if self.is_seated:
            constraints.on_epoch()
        if (constraints.own_state or self.full_replicas == 1) and not constraints.unrecoverable:
            self.snapshots = Snapshots(self._session, self.state, constraints, self._saves)

    def gather(self, message: bytes, among_copies: bool = False) -> list[bytes]:
        session = self._session
        members = session.copies if among_copies else session.world
        with session.waiting_in("exchange", members):
            return session.native.communicator(members).exchange(message)

    def copies(self) -> list[int]:
        session = self._session
        return list(map(session.seats.index, session.present(session.copies).seats))

    def is_first_copy(self, but: list[int]) -> bool:
        seats = self._session.present(self._session.copies).seats
        return next((seat for seat in seats if seat not in but), None) == self.seat

    def open(self, start: int, facts: bytes) -> list[tuple[int, bytes]]:
        self.first_step = start
        if self.snapshots:
            self.snapshots.open(start, self.gather)
        return self._vote("open", start, dict, facts)[1]

    def reach_edge(self, is_over: Callable[[int], bool]) -> int | None:
        while True:
            step = self._link.next_step
            if self.is_seated and step is not None and is_over(step):
                return None
            with _progress.Waiting():
                edge = self._link.edge()
            if edge == "go":
                return step
            if edge == "save":
                self._part()
            try:
                if edge == "vote":
                    self.commit("edge", None)
                    continue
                self._session.switch()
                self.is_seated = True
                if edge != "switched":
                    self._enter(goes_back=edge == "join")
            except Interrupted:
                self.undo()
            else:
                self._take_up_epoch()

    @_progress.label("transfer of state")
    def _enter(self, goes_back: bool) -> None:
        """Where state has no replica, all come in from outside the last plan, or none does."""
        plan = self._link.plan
        joiners = [joiner for _, joiner, _ in plan.transfers] if plan else []
        on_entered = None
        if self.snapshots and goes_back:
            self.is_torn, self._undone = True, set()
            on_entered = self.snapshots.restore(self.gather)
        else:
            _transfer.transfer(self._session, self.state, self.constraints)
        if joiners:
            self.last_join = self._link.next_step
        if self._session.seat in joiners:
            self.joined_at, self._undone = self.last_join, set()
        self.commit("enter", None)
        if on_entered:
            self.is_torn = False
            on_entered()

    def begin_update(self) -> None:
        self._link.set_updating(True)

    def end_update(self) -> None:
        if self.constraints.updates_together:
            self._link.set_updating(False)

    @property
    def goes_back(self) -> bool:
        is_torn = self.is_torn or (self.constraints.updates_together and self.is_seated)
        return self.snapshots is not None and is_torn

    def note_torn(self) -> None:
        self.is_torn = True

    def _keep(self, whole: bool) -> UndoPoint | None:
        return UndoPoint(self.state, whole) if self._can_undo else None

    def begin_step(self, whole: bool) -> None:
        _writes.forget()
        self._at_edge, self._keeps_whole = self._keep(whole), whole
        self._edge_step, self._first_node = self.next_step, _torch.tensors.next_node_number()

    def begin_run(self) -> None:
        self._session.rules.note_no_sync(False)
        self._at_run = self._keep(whole=False)
        self._begin_unchecked_calls()

    def forget_edge(self) -> None:
        self._at_edge, self._undone = None, set()

    def is_as_at_edge(self) -> bool:
        return self._at_edge is None or self._at_edge.is_unwritten()

    def can_go_back(self, step: int) -> bool:
        """Whether it has the state at the edge before this step."""
        return self._at_edge is not None and self._edge_step == step

    def undo_point(self) -> UndoPoint | None:
        return self._keep(whole=False) if self._saves else None

    def enter_block(self) -> None:
        self._session.rules.note_no_sync(False)
        self.state.reshard()
        self._begin_unchecked_calls()

    def _begin_unchecked_calls(self) -> None:
        self._session.rules.check_later("floats")
        self._stream_waits = self._session.delegated.stream_waits

    def leave_block(self) -> None:
        self._session.rules.check_later("none")

    def before_pass(self, is_backward: bool) -> None:
        for kept in filter(None, (self._at_edge, self._at_run)):
            kept.look_at_gradients(is_backward)
        if self._undone and self._at_edge:
            # A step may change something only for its passes, and put it back before the vote.
            self._undone -= self._at_edge.changed_settings()

    @property
    def may_have_garbage(self) -> bool:
        return self._session.delegated.stream_waits > self._stream_waits

    def go_back(self) -> None:
        kept, self._at_edge = self._at_edge, None
        if kept:
            kept.restore(is_at_edge=True)

    @contextlib.contextmanager
    def back_at_edge(self) -> Iterator[None]:
        present = UndoPoint(self.state, self._keeps_whole) if self._at_edge else None
        if self._at_edge:
            self._at_edge.restore(is_at_edge=True)
        yield
        if present:
            present.restore()

    def check(self) -> None:
        if self._session.is_halted:
            raise Interrupted("a worker was lost, so this step cannot commit")

    def commit(self, round: Round, detail: object, sums: Callable[[], Sums] = dict) -> Sums:
        # The state has moved before the entry vote, so that must change none of it.
        if round == "enter":
            return self._vote(round, detail, dict, b"")[0]
        totals = self._vote(round, detail, lambda: self._with_news(round, sums), b"")[0]
        for payload in self.payloads:
            payload.on_tally(round, totals)
        return totals

    def _check_redone(self) -> None:
        """A step that comes again must change what its first try has."""
        changed = self._at_edge.changed_settings() if self._undone and self._at_edge else set()
        for name in sorted(self._undone - changed):
            raise UsageError(
                f"step {self.next_step} changed {name} before a fault, "
                "but not when it was run again, "
                "so the script remembers that in a plain variable; "
                "keep it in a reknit.Values in the "
                "Job's dict, or go by step.index"
            )

    def _vote(self, round: Round, detail: object, sums: Callable[[], Sums], facts: bytes) -> Tally:
        session = self._session
        try:
            self.check()
            if round == "step":
                if session.rules.holds_gradients_back:
                    raise UsageError(
                        "this step would commit gradients that no_sync() has kept on one rank, "
                        "where a fault would lose them; "
                        "accumulate within a step, with Job(shards=...)"
                    )
                self._check_redone()
                self.constraints.hold_back_if_too_few()
                session.rules.check_later("all")
                self.share_buffers()
            session.finish_work()
            self.leave_block()
            ballot = sums() | (self.snapshots.news(round, detail) if self.snapshots else {})
            world = session.native.communicator(session.world)
            with session.waiting_in("vote", session.world):
                tally = self._link.vote(world, round, detail, ballot, facts)
        except Interrupted:
            self.leave_block()
            with _progress.Waiting():
                told = None if self._failed else self._link.verdict()
            if told is None:
                self._failed = True
                raise
            tally = told
        self._at_run, self.next_step = None, self._link.next_step
        if self.snapshots:
            self.snapshots.on_commit(round, self.next_step or 0)
        if round == "step":
            self.forget_edge()
            if self._passes:
                self._passes.on_commit()
        return tally

    def was_interrupted(self, error: BaseException) -> bool:
        cause: BaseException | None = error
        # PyTorch turns an error in a callback into a RuntimeError, whose text names the type.
        name = rf"\b{Interrupted.__name__}: "
        while cause and not (isinstance(cause, Interrupted) or re.search(name, str(cause))):
            cause = cause.__cause__ or cause.__context__
        if cause is None and self.may_have_garbage and isinstance(error, (Exception, SystemExit)):
            # An assertion may have met the garbage. An error of the script's own will come again.
            return self._link.await_halt(self.epoch, [], _HALT_IS_LATE) and self._session.is_halted
        return (
            cause is not None
            and isinstance(error, (Interrupted, Exception))
            and self._session.is_halted
        )

    def free_activations(self, error: BaseException) -> None:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        tensors = (it for _, it in _frames.variables() if issubclass(type(it), Tensor))
        _torch.tensors.free_activations(tensors, since=self._first_node)

    def undo(self) -> None:
        self._await_verdict()
        self._restore_run()
        if not self._at_edge:
            return self._switch()
        # The loop's body goes on as it stands, and its step will be dropped. What the callbacks of
        # the new epoch change belongs to the edge that it then goes back to.
        present = UndoPoint(self.state, self._keeps_whole)
        self._at_edge.restore()
        self._switch_at_edge()
        present.restore()

    def undo_step(self, has_failed: bool) -> None:
        if has_failed:
            self._await_verdict()
        self._session.abandon_work()
        if self._at_edge:
            self._undone |= self._at_edge.changed_settings() if has_failed else set()
            self._at_edge.restore()
        self._switch_at_edge() if has_failed else self._start_over()

    def _switch_at_edge(self) -> None:
        """What the callbacks of the new epoch change stays."""
        self._at_edge = None
        self._switch()
        self._at_edge = self._keep(self._keeps_whole)

    def _await_verdict(self) -> None:
        self.finish_snapshot()
        if not self._failed and self.is_seated:
            # This worker never voted, so the round cannot have committed.
            with _progress.Waiting():
                self._link.verdict()
        self._failed = False

    def _switch(self) -> None:
        if self._session.switch():
            self._take_up_epoch()
        if self._link.plan is None or self._link.is_parting:
            # It must not act as rank 0 on its way to the edge.
            self.rank, self.is_seated = -1, False
            # The others go back to a snapshot, so no save needs this state.
            self.is_torn |= self.snapshots is not None and self._link.plan is None

    def go_back_alone(self) -> None:
        """As `undo`, with no halt to end the calls in flight."""
        self._session.native.abort()
        self._session.delegated.abort()
        self._restore_run()
        self.go_back()

    def _restore_run(self) -> None:
        self._session.abandon_work()
        kept, self._at_run = self._at_run, None
        if kept:
            kept.restore()

    def require_seat(self, what: str) -> None:
        if not self.is_seated:
            # An exception would not get out of a loop that `break` is closing.
            with contextlib.suppress(SystemExit):
                if self._link.is_parting:
                    self._part()
                if self._is_a_keeper():
                    self.save_alone()
                self._link.give_up("stranded", f"it was set aside in the middle of {what}")
            os._exit(1)

    def give_up(self, reason: str) -> NoReturn:
        with contextlib.suppress(SystemExit):
            self.save_alone()
            self._link.give_up("stranded", reason)
        os._exit(1)

    def _is_a_keeper(self) -> bool:
        """Whether it holds state for a job in which no replica is whole."""
        return self._link.plan is None and self._link.next_step is not None

    def save_alone(self) -> None:
        if self.last_save:
            self.last_save.save()

    def _part(self) -> NoReturn:
        self.save_alone()
        self._link.report_saved()
        with _progress.Waiting():
            self._link.await_end()

    def stop(self, message: str) -> NoReturn:
        """Ends the job for a mistake of the script's, from where no exception would get out."""
        with contextlib.suppress(SystemExit):
            if self.last_save:
                self.last_save.save_if_needed()
            self._link.give_up("bad_input", message)
        os._exit(1)

    def close(self, early: bool, finish: Callable[[], object]) -> bool:
        self._at_edge = None
        while self.is_seated:
            try:
                # A worker that leaves alone must be known as such, and not as one that compares.
                self.commit("leave", None)
                finish()
                self.commit("close", early)
                with _progress.Waiting():
                    self.is_seated = self._link.leave()
                break
            except Interrupted:
                self.undo()
        if not self.is_seated:
            if early:
                self.require_seat("the end of its loop")
            return False
        self._session.leave_loop()
        if self.snapshots:
            self.snapshots.free()
        if self._session.switch():
            self._take_up_epoch()
        if self.seat != 0:
            self.alert(
                "resized",
                f"the loop has ended without seat 0, so seat {self.seat} is rank 0. Whatever "
                "only the first rank 0 has kept to itself, such as an average or a "
                "best value, is gone; and no worker runs code that a stored rank of 0 guards",
            )
        return True

    def alert(self, kind: Alert, text: str, alone: bool = False) -> None:
        if alone or self.rank == 0:
            self.remark(kind, self.next_step or 0, text)

    def remark(self, kind: Remark | Alert, step: int, text: str) -> None:
        with contextlib.suppress(SystemExit):  # The job may be ending already.
            self._link.remark(kind, step, text)

    def refuse_collectives(self, reason: str | None) -> str | None:
        return self._session.rules.refuse(reason)

    def enter_shards(self, even: bool | None) -> None:
        self._session.rules.enter_shards(even)

    def enter_last_shard(self) -> None:
        self._session.rules.enter_last_shard()

    def _take_up_epoch(self) -> None:
        self._follow_session()
        self.next_step = self._link.next_step
        self.constraints.on_epoch()
        _accelerate.follow(self.rank, self.ranks)
        self._start_over()
        with _progress.label("on_epoch"):
            for callback in self.on_epoch:
                callback()

    def _start_over(self) -> None:
        """Forgets a pass that was cut short."""
        for ddp in _ddp.instances():
            _ddp.rebuild(ddp)
            ddp.require_forward_param_sync = True
        self._pipelines.start_over()

    def share_buffers(self, is_before_forward: bool = False) -> None:
        self._buffers.share(is_before_forward)
