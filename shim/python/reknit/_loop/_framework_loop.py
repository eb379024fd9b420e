"""The loop for a framework that owns it: begin, commit, go back, and where it stands."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Protocol

from torch.optim import Optimizer

from reknit._basics import _progress, _signals
from reknit._checkpoint import _framework_saves
from reknit._checkpoint._framework_saves import FrameworkSaves
from reknit._checks._losses import Losses
from reknit._data._passes import Member
from reknit._distributed import _accelerate, _ddp, _group, _session
from reknit._native import UsageError
from reknit._state._attributes import Attributes
from reknit._state._constraints import Constraints
from reknit._state._held_modules import HeldModules
from reknit._state._state import State, Stateful
from reknit._state._undo import UndoPoint
from reknit._voting._resilient_rounds import ResilientRounds
from reknit._voting._rounds import Rounds

from . import _loop, _step
from ._framework_rounds import FrameworkStep, Phase
from ._last_save import LastSave

# A callback may be slow once in a while, so no time-out is learned for a phase. This is PyTorch's.
PHASE_TIMEOUT = timedelta(minutes=30)
# What one rank does alone after training, the others wait for.
_REST_TIMEOUT = timedelta(days=30)


class Part(Stateful, Protocol):
    """State that goes back by its own means."""

    def keep(self) -> Any: ...
    def restore(self, kept: Any, /) -> None: ...


class FrameworkLoop:
    """Lets a framework run its own loop as a series of rounds, each of which commits or is undone.

    Args:
        state: Objects with ``state_dict`` and ``load_state_dict``, as for a Job.
        plain: Objects whose plain attributes are state too. One says which round comes next.
        seed: With the step and the shard, it decides every random number in the loop.
        commit: With ``"end"``, a step may update the weights before it commits.
        folder: Where the framework keeps its checkpoints.
        save: Writes a checkpoint with no help from another rank, and gives its path.
    """

    def __init__(
        self,
        state: Mapping[str, Stateful],
        plain: Mapping[str, object],
        *,
        seed: int = 0,
        commit: Literal["call", "end"] = "call",
        folder: str | os.PathLike[str] | None = None,
        save: Callable[[], str | os.PathLike[str]] | None = None,
    ) -> None:
        self._session = session = _session.current()
        if _session.is_launched() and (session is None or _group.world() is None):
            raise UsageError('reknit.FrameworkLoop needs dist.init_process_group("reknit")')
        if (folder is None) != (save is None):
            raise UsageError("give reknit.FrameworkLoop both folder and save, or neither")
        if session and _loop.has_begun():
            raise UsageError("a job has one loop, and this script has begun another")
        _progress.current().begin_job()
        _step.has_job = True
        self._state, constraints = State(state), Constraints(session, False)
        constraints.is_a_frameworks = True
        self._rounds = rounds = (
            ResilientRounds(self._state, constraints, session, save is not None)
            if session
            else Rounds(self._state, constraints)
        )
        self._terms = _step.Terms(self.seats, seed, commit, Losses(rounds, False))
        self._loop = _loop.Loop(rounds, None, self._terms, leaves=self._leave)
        self._attributes = Attributes(plain)
        self._modules = HeldModules(self._state, self._attributes.holders())
        self._parts: dict[str, Part] = {"attributes": self._attributes, "modules": self._modules}
        self._before_vote: list[Callable[[], None]] = []
        # What the parts held at the edge, while a round is open, and the state as training ended.
        self._kept: dict[str, Any] | None = None
        self._at_end: UndoPoint | None = None
        # The phases that have been seen to write to large tensors, and so need a copy of those.
        self._writers: set[str] = set()
        self._rest, self._start = contextlib.ExitStack(), 0
        self._saves: FrameworkSaves | None = None
        if session and folder is not None and save:
            self._save = save
            self._saves = FrameworkSaves(rounds, Path(folder), self._save_alone, self._changes)
            _signals.spare_loaders()

    @property
    def index(self) -> int:
        """The number of the next step."""
        return self._start if self._rounds.next_step is None else self._rounds.next_step

    @property
    def is_repeat(self) -> bool:
        """Whether the job may have been here before it went back to a snapshot."""
        return self._rounds.is_repeat(self.index - 1)

    @property
    def seats(self) -> int:
        """The job's number of replicas at full size."""
        return self._rounds.full_replicas

    @property
    def member(self) -> Member:
        """This worker's rank at present, the number of ranks, and the membership epoch."""
        return Member(self._rounds.replica, self._rounds.replicas, self._rounds.epoch)

    @staticmethod
    def checkpoint_of_this_run() -> str | None:
        """After a restart: the checkpoint that the framework should resume from."""
        return _framework_saves.checkpoint_of_this_run()

    def needs_all_ranks(self, reason: str) -> None:
        """Says that the result depends on the number of ranks, so that a fault means a repair."""
        self._rounds.constraints.note_not_elastic(reason)

    def at_any_size(self) -> contextlib.AbstractContextManager[None]:
        """For collectives in a step whose result holds with any number of ranks, and for reading
        data. Any other collective across ranks makes the script need all of them."""
        return self._rounds.constraints.exempt()

    def add_part(
        self, name: str, part: Part, before_vote: Callable[[], None] | None = None
    ) -> None:
        """Adds state before `open`. `before_vote` is called in each round, and may `gather`."""
        self._parts[name] = part
        self._before_vote += [before_vote] if before_vote else []

    def gather(self, message: bytes) -> dict[int, bytes]:
        """Every worker's message, by seat."""
        seats = self._session.seats if self._session else range(self._rounds.ranks)
        return dict(zip(seats, self._rounds.gather(message), strict=True))

    def keep_gradients(self, updated: list[Optimizer] | None) -> None:
        """Before a phase that may read the gradients of the last update, and then with None."""
        self._state.gradients.keep_for_reading(updated)

    def warn(self, text: str) -> None:
        self._rounds.alert("state_missing", text)

    def open(self, start: int = 0, has_resumed: bool = False, **terms: Any) -> None:
        """Ends set-up. `terms` are plain values that every worker must have alike."""
        rounds, session = self._rounds, self._session
        self._state.own |= self._parts
        if not _session.is_joiner():
            self._attributes.compare(rounds.gather)
            if len(set(rounds.gather(str(start).encode()))) > 1:
                raise UsageError(
                    "the ranks resume at different steps; keep the checkpoints in one folder "
                    "that all nodes share"
                )
        if self._saves and session and isinstance(rounds, ResilientRounds):
            rounds.last_save = LastSave(rounds, session, self._saves)
            _signals.leave_to_runner(session.link)
        self._loop.open(start, None, None, terms)
        self._start = start
        if rounds.snapshots:
            self._attributes.share_all()
        if self._saves and rounds.constraints.own_state:
            raise UsageError(
                f"no rank can save alone, since {rounds.constraints.own_state}; "
                "give reknit.FrameworkLoop neither folder nor save"
            )
        self._modules.take_in(are_of_set_up=True)
        if self._saves and not _session.is_joiner():
            self._saves.report(start, has_resumed)
            if has_resumed and (changes := _framework_saves.state_of_this_run()):
                self._attributes.load_state_dict(changes)
                self._modules.load_changes(changes["modules"])
                self._state.replaced_modules.load_state_dict(changes["replaced modules"])

    def begin(self, is_over: Callable[[], bool]) -> bool:
        """Call it before each round. Here workers join, and take the state that says what is next.

        False once training `is_over`.
        """
        while self._loop.reach_edge(lambda _: is_over()) is not None:
            if not (self._saves and self._saves.is_asked):
                return True
            self._saves.is_asked = False
            with self.phase("checkpoint"):
                self._save_on_request(self._saves)
        self._end()
        return False

    def _save_on_request(self, saves: FrameworkSaves) -> None:
        """What the framework notes of its checkpoints must not differ on rank 0 afterwards."""
        assert self._session
        if self._rounds.rank == 0:
            with self._session.rules.skipping_calls():
                saves.save_on_request(self.index, self._save)
            self._restore()

    @contextlib.contextmanager
    def step(self) -> Iterator[FrameworkStep]:
        """After a fault the block ends early, and all state is as it was at `begin`."""
        self._modules.take_in()
        self._loop.prepare_step(self.index)
        step = FrameworkStep(self.index, self._rounds, self._terms, self._vote)
        step.numbers = self._attributes.numbers
        with self._trying(step):
            yield step
        self._loop.finish(step)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The same for what is no step, such as logging, an evaluation or a checkpoint."""
        rounds = self._rounds
        self._modules.take_in()
        rounds.begin_step(whole=name in self._writers)
        phase = Phase(self.index, rounds, self._terms._replace(commit="call"), self._vote)
        phase.name, phase._seed = name, _step.seed_of(self._terms.seed, name)
        with (
            self._trying(phase),
            _progress.label(name, is_section=True, timeout=PHASE_TIMEOUT),
            _ddp.without_buffer_sync(),
            rounds.constraints.exempt(),
        ):
            yield
            if name not in self._writers and not rounds.is_as_at_edge():
                self._writers.add(name)
        if not phase.committed:
            rounds.go_back()

    def saved(self, checkpoint: str | os.PathLike[str], is_exact: bool = True) -> None:
        """The worker that has written a checkpoint in a phase says so, for a restart's sake."""
        if self._saves:
            self._saves.note(os.fspath(checkpoint), self.index, is_exact)

    @contextlib.contextmanager
    def _trying(self, step: _step.Step) -> Iterator[None]:
        self._kept = {name: part.keep() for name, part in self._parts.items()}
        _step.given = step
        with step:
            yield
        if not step.committed:
            self._restore()
        _step.given = self._kept = None

    def _restore(self) -> None:
        for name, kept in (self._kept or {}).items():
            self._parts[name].restore(kept)

    def _vote(self) -> None:
        for callback in self._before_vote:
            callback()

    def _changes(self) -> Any:
        return self._attributes.changes() | {
            "modules": self._modules.changes(),
            "replaced modules": self._state.replaced_modules.state_dict(),
        }

    def _save_alone(self) -> str | os.PathLike[str]:
        assert self._session
        if self._at_end:
            self._at_end.restore(is_at_edge=True)
        self._restore()
        if world := _group.world():
            world.go_on_alone()
        _accelerate.follow(0, 1)
        with self._session.rules.skipping_calls():
            return self._save()

    def _end(self) -> None:
        """The rest of the script saves the model, so the job stays open until that is done."""
        self._loop.compare_replicas()
        _progress.current().end_loop()
        if self._session is None:
            self._loop.place = "closed"
            return self._rounds.end_collectives()
        self._kept = {name: part.keep() for name, part in self._parts.items()}
        self._at_end = self._rounds.undo_point()
        self._session.leave_loop()
        _ddp.forget()
        self._rest.enter_context(_progress.label("after training", True, _REST_TIMEOUT))

    def _leave(self) -> None:
        """As the script ends. A fault since training ended has it run again, from a checkpoint."""
        if self._kept is None or _step.given:
            return  # It has not come to the end, and so is a fault.
        self._rest.close()
        self._loop.close_after_script()
        if self._saves and self._loop.has_closed and self._rounds.rank == 0:
            self._saves.remove_note()
