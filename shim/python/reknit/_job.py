"""The Job: a training loop whose survivors keep running."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from reknit._adapters import _accelerate
from reknit._basics import _progress, _seeds, _signals
from reknit._checkpoint import _resume
from reknit._checkpoint._checkpoints import Checkpoints
from reknit._checkpoint._folder import Place
from reknit._checks import _rehearsal
from reknit._checks._losses import Losses
from reknit._data import _batches
from reknit._data._batches import Batches, BatchesFeed, check_count
from reknit._data._passes import share_of
from reknit._data._stream import Stream, StreamFeed
from reknit._distributed import _ddp, _group, _session
from reknit._loop import _loop, _step
from reknit._loop._step import Feed, Step
from reknit._state import _unrecoverable
from reknit._state._constraints import Constraints
from reknit._state._state import State, Stateful
from reknit._voting._resilient_rounds import ResilientRounds
from reknit._voting._rounds import Rounds

from . import _backend
from ._native import MAX_SECTION_DEPTH, Interrupted, UsageError

T = TypeVar("T")
Callback = TypeVar("Callback", bound=Callable[..., object])

MAX_SHARDS = 1 << 20


class Job:
    """Holds the state that a joiner needs, and runs the loop.

    Args:
        state: Objects with ``state_dict`` and ``load_state_dict``, equal on all replicas.
        per_rank: More such objects, which differ from rank to rank.
        shards: The slices in each step's global batch; by default those of the checkpoint that
            the job resumes from, or else one for each replica.
        seed: With the step and the shard, it decides every random number in the loop.
        commit: ``"update"`` commits at the first optimizer or scaler step. ``"end"`` commits at
            the end of the block, and keeps a copy of the state to go back to.
        checkpoint_dir: A folder that all nodes share. The job resumes from it, and saves to it at
            its end, on SIGTERM, and before a restart or a stop.
        checkpoint_every: Saves in the background after every so many steps, and not by the clock.
        keep: How many checkpoints stay; all of them if None.
        elastic: Vouches that the result does not depend on the number of ranks, where reknit
            cannot tell, so that a fault may scale the job in.
        skip_nonfinite: All ranks skip the update of a step in which any loss is NaN or infinite.
    """

    def __init__(
        self,
        state: Mapping[str, Stateful],
        *,
        per_rank: Mapping[str, Stateful] | None = None,
        shards: int | None = None,
        seed: int = 0,
        commit: Literal["update", "end"] = "update",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep: int | None = 3,
        elastic: bool = False,
        skip_nonfinite: bool = False,
    ) -> None:
        self._session = session = _session.current()
        if _session.is_launched() and (session is None or _group.world() is None):
            _backend.connect()  # So that the runner reports this once, and not every worker.
            found = (
                f"the backend is {dist.get_backend()}" if dist.is_initialized() else "call it first"
            )
            raise UsageError(f'reknit.Job needs dist.init_process_group("reknit"); {found}')
        if commit not in ("update", "end"):
            raise UsageError(f'commit must be "update" or "end", not {commit!r}')
        saves = checkpoint_dir is not None
        if checkpoint_every is not None and not saves:
            raise UsageError("checkpoint_every needs a checkpoint_dir")
        every = (
            None if checkpoint_every is None else check_count("checkpoint_every", checkpoint_every)
        )
        keep = None if keep is None else check_count("keep", keep)
        if rehearsal := _rehearsal.current():
            checkpoint_dir, every = rehearsal.checkpoint_dir if saves else None, None
        _progress.current().begin_job()
        _step.has_job = True
        self._state, constraints = State(state, per_rank), Constraints(session, bool(elastic))
        if saves and any(map(_unrecoverable.is_sharded_by_fsdp1, self._state.given)):
            raise UsageError(
                "reknit cannot save the shards of FullyShardedDataParallel (FSDP1); "
                "use fully_shard, or leave checkpoint_dir out and save them yourself"
            )
        self._rounds = (
            ResilientRounds(self._state, constraints, session, saves)
            if session
            else Rounds(self._state, constraints)
        )
        replicas = self._rounds.full_replicas
        named = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().absolute()
        folder = _resume.folder_of_the_job(named, keep) if named else None
        saved = _resume.shards_of(folder) if folder and shards is None else None
        if folder and saved and saved < replicas:
            raise UsageError(
                f"the checkpoints in {folder.path} have {saved} shards, too few for {replicas} "
                f"replicas; give Job(shards={replicas}), with a smaller batch for each, "
                "or resume on fewer ranks"
            )
        self.shards = saved or (replicas if shards is None else check_count("shards", shards))
        if not replicas <= self.shards <= MAX_SHARDS:
            raise UsageError(
                f"shards={self.shards} does not fit {replicas} replicas; "
                f"give {replicas} to {MAX_SHARDS}, so that each has one"
            )
        self.seed = check_count("seed", seed, least=0)
        self._has_steps = False
        self._sections = 0
        _batches.job_shards = self.shards
        self._checkpoints: Checkpoints | None = None
        if named and folder:
            facts = {"shards": self.shards, "seed": self.seed}
            self._checkpoints = Checkpoints(self._rounds, named, folder, every, facts)
            self._state.own["checkpoints"] = self._checkpoints
            if session:
                _signals.spare_loaders()
        losses = Losses(self._rounds, bool(skip_nonfinite))
        terms = _step.Terms(self.shards, self.seed, commit, losses)
        self._loop = _loop.Loop(self._rounds, self._checkpoints, terms)

    @property
    def is_main(self) -> bool:
        """Whether this worker is rank 0 at present."""
        return self._rounds.rank == 0

    @property
    def seat(self) -> int:
        """This worker's rank at full size. It never changes."""
        return self._rounds.seat

    @property
    def epoch(self) -> int:
        """The number of the plan that this worker is in."""
        return self._rounds.epoch

    def on_epoch(self, callback: Callback) -> Callback:
        """Has `callback` called in each new epoch, with its number if it takes an argument."""
        try:
            inspect.signature(callback).bind()
        except (TypeError, ValueError):
            self._rounds.on_epoch.append(lambda: callback(self.epoch))
        else:
            self._rounds.on_epoch.append(callback)
        return callback

    def steps(
        self, n: int | None, start: int = 0, data: Batches | Stream | DataLoader[Any] | None = None
    ) -> Iterator[Step]:
        """Yields steps from `start` until step `n - 1` has committed; for ever if `n` is None."""
        if self._has_steps or (self._session and _loop.has_begun()):
            raise UsageError(
                "a job has one loop; for passes over the data, "
                "use step.pass_index and step.ends_pass"
            )
        if not (data is None or isinstance(data, (Batches, Stream)) or _accelerate.prepared(data)):
            raise UsageError(
                "data must be a reknit.Batches, a reknit.Stream or a loader that Accelerate has "
                f"prepared, not a {type(data).__qualname__}"
            )
        end = None if n is None else check_count("n", n, least=0)
        start = check_count("start", start, least=0)
        feed: Feed | None = None
        if isinstance(data, Stream):
            feed = self._state.own["stream"] = StreamFeed(data, self.shards, self.seed)
        elif isinstance(data, Batches):
            feed = BatchesFeed(data, self.shards, self.seed, end)
        elif data is not None:
            feed = _accelerate.feed_of(data, self._rounds, self.seed)
        self._has_steps = True
        return self._loop.steps(start, end, feed)

    def save(self) -> Path | None:
        """Saves the last committed step and waits for it. Every rank calls it, between steps.

        Gives the checkpoint's folder, or None if it could not be saved.
        """
        if self._checkpoints is None:
            raise UsageError("job.save() needs Job(checkpoint_dir=...)")
        if self._loop.place in ("set-up", "run") or _step.active():
            raise UsageError(
                "job.save() belongs between steps; "
                "call it in the loop, after the `with step:` block"
            )
        step = _step.given
        if step and step.committed:
            step._reach(Place.SAVE)
            saved = self._checkpoints.save(step._for_rerun(Place.SAVE))
        else:
            with self._rounds.back_at_edge() if step else contextlib.nullcontext():
                saved = self._checkpoints.save()
        if self._loop.has_closed:
            self._rounds.end_collectives()
        return saved

    def run(self, name: str, fn: Callable[[], T]) -> T:
        """Runs a collective phase that is not a step, such as an evaluation.

        After a failure the replicas that remain call `fn` again, so it must not change the state.
        """
        if self._loop.place != "loop":
            with _progress.label(name), _ddp.without_buffer_sync():
                return fn()
        step = _step.active()
        if step and not step.committed:
            raise UsageError(
                "job.run() comes before the step's commit point; "
                "call it after the `with step:` block"
            )
        if step:
            step._reach(Place.FIRST_PHASE_IN_BLOCK)
        refusal = self._rounds.refuse_collectives(None)
        self._loop.place = "run"
        try:
            while True:
                if step and not self._rounds.is_seated and self._rounds.goes_back:
                    raise Interrupted("a worker was lost, so the job goes back to a snapshot")
                self._rounds.require_seat(f"job.run({name!r})")
                try:
                    self._rounds.check()
                    self._rounds.begin_run()
                    _seeds.seed_all(self.seed, self._rounds.next_step or 0, "run", name)
                    exempt = self._rounds.constraints.exempt()
                    with _progress.label(name), _ddp.without_buffer_sync(), exempt:
                        result = fn()
                    self._rounds.commit("run", name)
                    return result
                except (Interrupted, Exception, SystemExit) as error:
                    if not self._rounds.was_interrupted(error):
                        raise
                self._rounds.leave_block()
                self._rounds.undo()
        finally:
            self._rounds.leave_block()
            self._loop.place = "loop"
            self._rounds.refuse_collectives(refusal)

    def split(self, dataset: Any) -> Subset[Any]:
        """This replica's present part of a dataset. Call it inside the function of `run`."""
        return Subset(dataset, share_of(len(dataset), self._rounds.replica, self._rounds.replicas))

    @contextlib.contextmanager
    def section(self, name: str, timeout: float | timedelta | None = None) -> Iterator[None]:
        """Labels a long phase, which one rank may enter alone.

        A worker that is still inside after `timeout` seconds counts as failed.
        """
        limit = (
            timeout
            if timeout is None or isinstance(timeout, timedelta)
            else timedelta(seconds=timeout)
        )
        if limit is not None and limit <= timedelta(0):
            raise UsageError(f"the timeout of section {name!r} must be positive, or None")
        if self._sections == MAX_SECTION_DEPTH:
            raise UsageError(f"sections nest {MAX_SECTION_DEPTH} deep at most")
        if step := _step.active():
            step._reach(Place.FIRST_PHASE_IN_BLOCK)
        if self._session:
            self._session.link.enter_section(name, limit)
        self._sections += 1
        try:
            with _progress.label(name, is_section=True, timeout=limit):
                yield
        finally:
            self._sections -= 1
            if self._session:
                self._session.link.leave_section()
