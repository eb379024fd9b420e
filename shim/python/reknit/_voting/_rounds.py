"""How replicas agree on a round with no runner at all, and what every kind of round shares."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch.distributed as dist

from reknit import _torch
from reknit._distributed import _ddp, _mesh
from reknit._distributed._group import BACKEND
from reknit._snapshots._snapshots import Snapshots
from reknit._state._constraints import Constraints
from reknit._state._state import State
from reknit._state._undo import UndoPoint

if TYPE_CHECKING:
    from reknit._native import Alert, Remark, Round, Sums

T = TypeVar("T")
_last_collectives: list[dist.Work] = []


class VotePayload(Protocol):
    """Something that every vote carries news of."""

    def news(self, round: Round) -> Sums: ...

    def on_tally(self, round: Round, sums: Sums) -> None:
        """Takes its own out of the sums."""


class Rounds:
    """Under plain ``python`` or torchrun: every round commits, and nothing is ever undone."""

    def __init__(self, state: State, constraints: Constraints) -> None:
        self.state, self.constraints = state, constraints
        self.on_epoch: list[Callable[[], object]] = []
        self.next_step: int | None = None
        self.epoch = 0
        self.payloads: list[VotePayload] = []
        self._layout = _mesh.layout()
        self.seat = self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks, self.replica = self._layout.seats, self._layout.replica_of(self.seat)
        self.full_replicas = self.replicas = self._layout.replicas
        self.is_seated = True
        # Under ``reknit run``, where some state has no replica.
        self.snapshots: Snapshots | None = None

    def end_set_up(self, terms: dict[str, Any]) -> None:
        """`terms` are what a joiner must have alike."""
        self._pipelines = _torch.pipelines.Pipelines()

    def fix_buckets(self) -> None:
        for ddp in filter(_ddp.needs_fixed_buckets, _ddp.instances()):
            _ddp.rebuild(ddp)

    def is_repeat(self, step: int) -> bool:
        """Whether it had committed before the job went back to a snapshot."""
        return self.snapshots is not None and 0 <= step < self.snapshots.reached

    def finish_snapshot(self) -> None:
        """Before the state changes."""
        if self.snapshots:
            self.snapshots.finish()

    def begin_update(self) -> None:
        """Before the vote on a step whose update makes collectives."""

    def end_update(self) -> None:
        """No more of those will come."""

    @property
    def goes_back(self) -> bool:
        """Whether an interruption after the commit point is undone too, by a snapshot."""
        return False

    def gather(self, message: bytes, among_copies: bool = False) -> list[bytes]:
        """Every rank's message, or that of every rank which holds the same state as this one."""
        everyone = self._gather(message)
        return [everyone[rank] for rank in self.copies()] if among_copies else everyone

    def copies(self) -> list[int]:
        """The ranks that hold the same state as this one."""
        return self._layout.copies_of(self.seat)

    def is_first_copy(self, but: list[int]) -> bool:
        """Whether this worker comes first among those with its state, `but` for these seats."""
        return self.replica == 0

    def open(self, start: int, facts: bytes) -> list[tuple[int, bytes]]:
        """Begins a founder's loop. Gives rank 0's facts, and any that differ."""
        self.next_step = start
        return list(enumerate(self._gather(facts)))

    def reach_edge(self, is_over: Callable[[int], bool]) -> int | None:
        """Does what must be done between two steps, and gives the next one; None at the end."""
        assert self.next_step is not None
        return None if is_over(self.next_step) else self.next_step

    def begin_step(self, whole: bool) -> None:
        """At a step's edge: keeps what it takes to undo all that the loop's body does."""

    def begin_run(self) -> None:
        """The same for a ``job.run``."""

    def forget_edge(self) -> None:
        """The step has committed, and will not be undone."""

    def is_as_at_edge(self) -> bool:
        """Whether no parameter or large tensor has been written to since."""
        return True

    def undo_point(self) -> UndoPoint | None:
        """The state as it stands, where a last save may have to go back to it."""
        return None

    def enter_block(self) -> None:
        """At ``with step``."""

    def leave_block(self) -> None:
        """At the end of that block, or of the function of a ``job.run``, however it has ended."""

    def before_pass(self, is_backward: bool) -> None:
        """By now the script may have cleared the last step's gradients, or changed a setting."""

    @property
    def may_have_garbage(self) -> bool:
        """Whether the script has had a result in this round before it was checked."""
        return False

    def go_back(self) -> None:
        """At the edge after a step that did not commit: undoes what came after its block too."""

    @contextlib.contextmanager
    def back_at_edge(self) -> Iterator[None]:
        """In a step that has not committed: for a while, undoes what its body has done."""
        yield

    def check(self) -> None:
        """Raises `Interrupted` if the round can no longer commit."""

    def commit(self, round: Round, detail: object, sums: Callable[[], Sums] = dict) -> Sums:
        """Adds up the members' sums, or raises `Interrupted` if the round commits nowhere. They
        are asked for only once the device has finished, and its calls are known to be sound."""
        self.share_buffers()
        if round == "step":
            assert isinstance(detail, int)
            self.next_step = detail + 1
        totals: Sums = {}
        for theirs in self._gather(self._with_news(round, sums)):
            for name, (part, count) in theirs.items():
                total, counted = totals.get(name, (0.0, 0))
                totals[name] = (total + part, counted + count)
        for payload in self.payloads:
            payload.on_tally(round, totals)
        return totals

    def _with_news(self, round: Round, sums: Callable[[], Sums]) -> Sums:
        news = (payload.news(round).items() for payload in self.payloads)
        return sums() | {name: part for items in news for name, part in items}

    def was_interrupted(self, error: BaseException) -> bool:
        return False

    def free_activations(self, error: BaseException) -> None:
        """Of a try that `error` has ended. They would last while the next makes its own."""

    def undo(self) -> None:
        """Goes back to the round's entry, and on to the epoch that follows the fault."""

    def note_torn(self) -> None:
        """A step was interrupted after its commit point."""

    def undo_step(self, has_failed: bool) -> None:
        """Goes back to the step's edge. Unless it `has_failed`, all ranks have voted to drop it."""

    def give_up(self, reason: str) -> None:
        """Ends a worker that cannot go on, from where no exception would get out."""

    def require_seat(self, what: str) -> None:
        """Ends a worker that was set aside in a place from which it cannot get to the edge."""

    def close(self, early: bool, finish: Callable[[], object]) -> bool:
        """Ends the loop, after `finish`. False if this worker is to wait at the edge instead."""
        finish()
        self.end_collectives()
        return True

    def end_collectives(self) -> None:
        # A Gloo thread that frees a collective's tensors takes the GIL, and aborts the process if
        # the interpreter is shutting down by then. So the last collective has no tensors.
        if self.ranks > 1 and dist.get_backend() in ("gloo", BACKEND) and dist.group.WORLD:
            _last_collectives.append(dist.group.WORLD.barrier())
            _last_collectives[-1].wait()

    def remark(self, kind: Remark, step: int, text: str) -> None:
        """Tells of a checkpoint. `text` is its path, or why there is none."""
        self.warn(
            {
                "saved": f"saved {text}",
                "resumed": f"resuming at step {step}, from {text}",
                "failed": f"the checkpoint before step {step} was not saved: {text}",
            }[kind]
        )

    def alert(self, kind: Alert, text: str, alone: bool = False) -> None:
        """Rank 0 speaks for all, unless this worker knows it `alone`."""
        if alone or self.rank == 0:
            self.warn(f"warning: {text}")

    def warn(self, text: str) -> None:
        print(f"reknit: {text}", file=sys.stderr)

    def refuse_collectives(self, reason: str | None) -> str | None:
        """Gives the reason that held before."""
        return None

    def enter_shards(self, even: bool | None) -> None:
        """Says whether all replicas' shares are of one size, and None when the shards end."""

    def enter_last_shard(self) -> None:
        """Says that gradients may be synced from here on."""

    def hold_back_sync(self, stack: contextlib.ExitStack) -> None:
        """Keeps gradients inside the replica until `stack` is closed."""
        for ddp in _ddp.instances():
            stack.enter_context(_torch.ddp.hold_back_sync(ddp, _ddp.rebuild))
        for module in self.state.sharded:
            stack.enter_context(_torch.fsdp.hold_back_sync(module))
        stack.enter_context(self._pipelines.hold_back_sync())

    def share_buffers(self, is_before_forward: bool = False) -> None:
        """BatchNorm's newest statistics live only in rank 0, which may be the next to die."""
        for ddp in _ddp.instances():
            for buffer in _ddp.shared_buffers(ddp, _torch.tensors.ModuleTree()):
                ddp.process_group.broadcast(buffer.detach(), 0).wait()

    def _gather(self, mine: T) -> list[T]:
        everyone = [mine] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(everyone, mine)
        return everyone
