"""One step: its shards, its commit point, and its undoing."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reknit._basics import _progress, _seeds
from reknit._checkpoint._folder import Place
from reknit._checks import _losses, _rehearsal
from reknit._data._batches import BatchesFeed
from reknit._data._passes import LoaderFeed, share_of
from reknit._data._stream import StreamFeed
from reknit._distributed import _ddp, _mesh, _session
from reknit._native import Interrupted, UsageError
from reknit._state._forgotten import parameters_of
from reknit._state._undo import UndoPoint
from reknit._voting._rounds import Rounds

Feed: TypeAlias = BatchesFeed | StreamFeed | LoaderFeed
# At the first update, at the block's end, or where a framework says.
Commit: TypeAlias = Literal["update", "end", "call"]

_AFTER_COMMIT = (
    "comes after the step's commit point, where a failure could not be undone; use step.mean() "
    'for a metric, job.run() for a phase of its own, or Job(commit="end")'
)
# The step whose block is running.
_active: Step | None = None
# The step that the loop has given to the script, until the next edge.
given: Step | None = None
has_job = False


class Terms(NamedTuple):
    """What all steps of a loop have in common."""

    shards: int
    seed: int
    commit: Commit
    losses: _losses.Losses


def install() -> None:
    """Makes an optimizer's or a scaler's step the commit point."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: _before_update(optimizer, True))
    _losses.before_backward(_before_backward)
    usual = torch.amp.GradScaler.step

    @functools.wraps(usual)
    def step(
        scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        _before_update(optimizer, False)
        return usual(scaler, optimizer, *args, **kwargs)

    torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_update(optimizer: torch.optim.Optimizer, is_certain: bool) -> None:
    """A scaler may yet skip the update."""
    if given and given._mark and optimizer in given._rounds.state.optimizers:
        given._mark = None  # It has nothing of what an optimizer keeps.
    if _active:
        _active._before_update(optimizer, is_certain)
    elif not has_job and _session.is_launched():
        _note_no_job()


@functools.cache
def _note_no_job() -> None:
    _progress.current().train_without_job()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_backward(roots: Any) -> None:
    if given:
        given._rounds.before_pass(is_backward=True)
    if _active and not _active.committed:
        _active._rounds.check()
        _active._losses.note(_active._shard._index if _active._shard else None, roots)


def active() -> Step | None:
    return _active


class Shard:
    """One fixed slice of a step's global batch."""

    def __init__(self, index: int, weight: float, batch: list[Any]) -> None:
        self._index, self._weight, self._batch, self._current = index, weight, batch, True
        # What the script has asked for shows whether its result holds with other shares.
        self._is_weighed = self._has_given_data = False

    @property
    def index(self) -> int:
        """The shard's number."""
        self._has_given_data = True
        return self._index

    @property
    def weight(self) -> float:
        """Multiply the loss by this, and DDP's average is the mean over all shards."""
        self._check_current()
        self._is_weighed = True
        return self._weight

    @property
    def batch(self) -> Any:
        """The shard's samples, from the ``data`` of ``job.steps``."""
        self._check_current()
        if not self._batch:
            raise UsageError("shard.batch needs data: call job.steps(n, data=reknit.Batches(...))")
        self._has_given_data = True
        return self._batch[0]

    def _check_current(self) -> None:
        if not self._current:
            raise UsageError(
                f"shard {self._index} is used after step.shards() has moved on, "
                "so its seed and its "
                "gradient sync would be wrong; do the work inside `for shard in step.shards()`, "
                "or use step.share for the plain list"
            )


class Step:
    """One try at a step. Use it as ``with step:``.

    A failure before the commit point ends the block early, and the same index comes again. Where
    state has no replica, an earlier one may: `is_repeat` says that this step had committed before.
    """

    def __init__(
        self,
        index: int,
        rounds: Rounds,
        shards: int,
        seed: int,
        commit: Commit,
        feed: Feed | None,
        losses: _losses.Losses,
    ) -> None:
        self.index, self.committed, self._losses = index, False, losses
        self.is_repeat = rounds.is_repeat(index)
        # Once it has committed: what a last save goes back to, until the script is at the edge.
        self._mark: tuple[Place, UndoPoint] | None = None
        self._shard_index: int | None = None
        self._rounds, self._seed, self._commit, self._feed = rounds, seed, commit, feed
        self._entered = self._broken = False
        self._divide(shards)
        # It was interrupted, and the script's variables may hold an aborted call's garbage.
        self._is_spoiled = False
        self._epoch, self._is_dropped = rounds.epoch, False
        self._is_weighed = self._has_given_data = False
        self._uses = 0
        self._use: Generator[Shard, None, None] | None = None
        self._shard: Shard | None = None
        self._batches: dict[int, Any] = {}
        # For each name: by shard, or None outside the shards, the values given.
        self._values: dict[str, dict[int | None, list[Tensor | float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._means: dict[str, float] = {}
        self._updated: list[torch.optim.Optimizer] = []

    def _divide(self, shards: int) -> None:
        replicas = self._rounds.replicas
        self.share, self._shards = share_of(shards, self._rounds.replica, replicas), shards
        self._weight, self._even = replicas / shards, shards % replicas == 0
        if self._entered:
            self._show_start()

    def _show_start(self) -> None:
        _progress.current().begin_step(self.index, len(self.share), self._shards)

    def _show_end(self) -> None:
        _progress.current().end_step()

    @property
    def pass_index(self) -> int:
        """How many passes over the data came before this step."""
        return self.index // self._steps_per_pass()

    @property
    def ends_pass(self) -> bool:
        """Whether this is the last step of a pass over the data."""
        return (self.index + 1) % self._steps_per_pass() == 0

    @property
    def means(self) -> dict[str, float]:
        """For each name given to `mean`, the mean over all shards of all replicas."""
        if not self.committed:
            raise UsageError(
                "step.means is known only once the step has committed; check step.committed"
            )
        return self._means

    @property
    def is_finite(self) -> bool:
        """Whether every loss of this step was finite, on all ranks."""
        if not self.committed:
            raise UsageError(
                "step.is_finite is known only once the step has committed; check step.committed"
            )
        return self._is_finite

    def mean(self, name: str, value: Tensor | float) -> None:
        """Adds one number to `means`. It travels with the vote, and costs no collective."""
        if self.committed:
            raise UsageError(
                "step.mean() comes after the commit point, too late for the vote; call it before"
            )
        if isinstance(value, Tensor) and value.numel() != 1:
            raise UsageError(
                f"step.mean({name!r}) takes one number, not a tensor of shape {tuple(value.shape)}"
            )
        kept = value.detach().clone() if isinstance(value, Tensor) else float(value)
        self._values[name][self._shard._index if self._shard else None].append(kept)

    def shards(self) -> Iterator[Shard]:
        """Yields this replica's shards, each with its own seed. Only the last syncs gradients."""
        if _active is not self:
            raise UsageError("step.shards() must be used inside `with step:`")
        self._check_shards_are_done("step.shards() is used again")
        self._uses += 1
        self._use = self._each_shard(self._uses - 1)
        return self._use

    def _each_shard(self, use: int) -> Generator[Shard, None, None]:
        if not self.committed:
            self._rounds.check()
            self._drop_if_stale()
            self._rounds.constraints.hold_back_if_too_few()
            self._rounds.state.gradients.look(is_before_backward=use == 0)
            self._rounds.before_pass(is_backward=False)
            self._rounds.share_buffers(is_before_forward=True)
        self._rounds.enter_shards(self._even)
        with (
            self._rounds.constraints.watching_buffers(self._rounds.state.modules),
            _ddp.without_buffer_sync(),
            contextlib.ExitStack() as held_back,
        ):
            if len(self.share) > 1:
                self._rounds.hold_back_sync(held_back)
            for index in self.share:
                if not self.committed:
                    self._rounds.check()
                _progress.current().beat()
                self._shard_index = index
                if index == self.share[-1]:
                    held_back.close()
                    self._rounds.enter_last_shard()
                if self._feed and index not in self._batches:
                    with self._rounds.constraints.exempt():
                        self._batches[index] = self._feed.batch(self.index, self.share, index)
                _seeds.seed_all(self._seed, self.index, index, use)
                self._shard = Shard(
                    index, self._weight, [self._batches[index]] if self._feed else []
                )
                yield self._shard
                self._shard._current = False
                self._is_weighed |= self._shard._is_weighed
                self._has_given_data = (
                    self._has_given_data
                    or self._shard._has_given_data
                    or _seeds.has_drawn(self._seed, self.index, index, use)
                )
        self._rounds.enter_shards(None)
        # From here on, every replica draws the same numbers again.
        _seeds.seed_all(self._seed, self.index, "after", use)
        self._shard = self._use = self._shard_index = None

    def __enter__(self) -> Step:
        global _active
        if self._entered:
            raise UsageError("a step can be entered only once")
        if isinstance(self._feed, LoaderFeed):
            with self._rounds.constraints.exempt():
                self._divide(self._feed.load(self.index))
            self._weight = 1.0  # Accelerate's backward pass applies it.
        self._entered = True
        self._show_start()
        self._rounds.enter_block()
        self._rounds.constraints.is_in_block = True
        self._losses.begin_step()
        # DDP lets an evaluation change this, and a joiner has run none.
        for ddp in _ddp.instances():
            ddp.require_forward_param_sync = True
        if isinstance(self._feed, StreamFeed):
            self._feed.begin_step(self.share)
        _seeds.seed_all(self._seed, self.index)
        _active = self
        return self

    def __exit__(
        self, _kind: object, error: BaseException | None, _trace: TracebackType | None
    ) -> bool:
        global _active
        self._broken = True
        try:
            if error is None and not self.committed:
                self._pass_commit_point("the step's block ends")
        except Interrupted as interruption:
            error = interruption
        finally:
            _active, self._rounds.constraints.is_in_block = None, False
            self._show_end()
            self._rounds.end_update()
            self._rounds.leave_block()
            self._rounds.refuse_collectives(None)
            self._rounds.enter_shards(None)
            if self._use:
                self._use.close()
            self._batches.clear()
        is_dropped = self._is_dropped and isinstance(error, Interrupted)
        interrupted = is_dropped or (
            error is not None
            and (not self.committed or self._rounds.goes_back)
            and self._rounds.was_interrupted(error)
        )
        if error and interrupted:
            if self.committed:
                self.committed, self._mark = False, None
                self._rounds.note_torn()
            self._is_spoiled = self._rounds.may_have_garbage and not is_dropped
            self._rounds.free_activations(error)
            self._rounds.undo_step(has_failed=not is_dropped)
        self._broken = not (
            error is None or interrupted or (isinstance(error, SystemExit) and not error.code)
        )
        if error is None:
            self._reach(Place.END_OF_BLOCK)
        elif self._broken and isinstance(error, Exception) and not isinstance(error, UsageError):
            self._name_the_shard(error)
        return interrupted

    def _reach(self, place: Place) -> None:
        self._rounds.end_update()
        if self.committed and not self._mark and place <= Place.END_OF_BLOCK:
            kept = self._rounds.undo_point()
            self._mark = (place, kept) if kept else None

    def _for_rerun(self, place: Place) -> dict[str, Any]:
        """What a resume needs to finish this step from there."""
        return {"place": int(place), "means": self.means, "is_finite": self.is_finite}

    def _name_the_shard(self, error: Exception) -> None:
        if (shard := self._shard_index) is not None:
            text = f"step {self.index} has raised {type(error).__name__} in shard {shard}"
            if isinstance(self._feed, BatchesFeed):
                text += f", with {self._feed.describe(self.index, shard)}"
            self._rounds.alert("shard_failed", text, alone=True)

    def _drop_if_stale(self) -> None:
        """A fault in a ``job.run`` or a save before the block leaves this step with the shares of
        the old epoch, and perhaps in a plan that allows no step."""
        if self._epoch != self._rounds.epoch:
            if not self._is_dropped:
                self._rounds.commit("run", "a dropped step")
            self._is_dropped = True
            raise Interrupted("a worker was lost before this step's block, so it comes again")

    def _before_update(self, optimizer: torch.optim.Optimizer, is_certain: bool) -> None:
        state = self._rounds.state
        # An optimizer of tensors of its own, as in an inner loop, updates nothing that is kept.
        if optimizer not in state.optimizers:
            theirs = set(map(id, parameters_of(optimizer)))
            if theirs.isdisjoint(map(id, state.parameters())):
                return
        if optimizer not in self._updated:
            self._updated.append(optimizer)
        if not self.committed and self._commit == "update":
            is_together = self._rounds.constraints.updates_together
            if isinstance(self._feed, LoaderFeed):
                self._leave_last_shard()
            if is_together and self._rounds.snapshots:
                self._rounds.begin_update()
            self._pass_commit_point("the optimizer steps")
            # ZeRO's update ends with broadcasts, and any fault takes such a job back anyway.
            if not is_together:
                self._rounds.refuse_collectives(_AFTER_COMMIT)
        self._rounds.finish_snapshot()
        if is_certain:
            self._losses.before_update(optimizer, has_voted=self.committed)
            if rehearsal := _rehearsal.current():
                rehearsal.before_update(state, optimizer)

    def _leave_last_shard(self) -> None:
        """A framework updates from inside its last micro-batch."""
        if self._use and self._shard_index == self.share[-1]:
            next(self._use, None)

    def _check_elastic(self) -> None:
        if self._has_given_data and self._is_weighed:
            return
        if self._has_given_data and isinstance(self._feed, LoaderFeed):
            reason = "the loop does not use accelerator.accumulate() and accelerator.backward()"
            return self._rounds.constraints.note_not_elastic(reason)
        # The middle stages of a pipeline have neither data nor a loss.
        asks_for_all = "pp" not in dict(_mesh.layout().dimensions)
        if not self._uses or (asks_for_all and not self._has_given_data):
            self._rounds.constraints.note_not_elastic("the data does not come by step.shards()")
        elif asks_for_all and not self._is_weighed:
            self._rounds.constraints.note_not_elastic("the loss is not multiplied by shard.weight")

    def _pass_commit_point(self, what: str) -> None:
        if self._use:
            # The script may have caught the `Interrupted` that ended its shards.
            self._rounds.check()
        self._check_shards_are_done(what)
        self._drop_if_stale()
        self._check_elastic()
        if rehearsal := _rehearsal.current():
            rehearsal.before_commit(self.index, self._rounds.seat)
        self._vote()
        self.committed = True
        _progress.current().commit_step(self.index)

    def _vote(self) -> None:
        stream = self._feed if isinstance(self._feed, StreamFeed) else None
        if stream:
            stream.before_vote(lambda cursors: self._rounds.gather(cursors, among_copies=True))
        sums = self._rounds.commit("step", self.index, lambda: self._sums() | self._losses.news())
        self._losses.on_commit(self.index, sums)
        self._is_finite = self._losses.are_finite
        self._rounds.state.gradients.on_commit(self._updated)
        self._rounds.constraints.on_commit()
        if stream:
            stream.on_commit()
        self._means = {name: total / count for name, (total, count) in sums.items()}

    def _sums(self) -> dict[str, tuple[float, int]]:
        """For each name, this replica's sum over shards, and the number of shards."""
        sums = {}
        for name, by_shard in self._values.items():
            counts = [len(self.share) if shard is None else 1 for shard in by_shard]
            means = [sum(map(float, values)) / len(values) for values in by_shard.values()]
            sums[str(name)] = (sum(map(math.prod, zip(counts, means, strict=True))), sum(counts))
        return sums

    def _check_shards_are_done(self, what: str) -> None:
        if self._use:
            raise UsageError(
                f"{what} before step.shards() has ended, so shards would be left out; "
                "let that loop run to its end first"
            )

    def _steps_per_pass(self) -> int:
        if not isinstance(self._feed, (BatchesFeed, LoaderFeed)):
            raise UsageError(
                "passes need data of a known length: call job.steps(n, data=reknit.Batches(...))"
            )
        return self._feed.steps_per_pass


def seed_of(seed: int, phase: str) -> int:
    return _seeds.derive(seed, "phase", phase)
