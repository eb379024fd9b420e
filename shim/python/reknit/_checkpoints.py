"""When checkpoints are saved, and how the workers agree that one is whole.

The first replica copies its state at a step's edge and writes it in the background. Votes carry
the news. Once one has shown that every part is written, and so that the epoch still stands, rank 0
publishes. When the job is ending there are no more votes: for each position the first survivor to
claim it writes, and the last to finish publishes.
"""

from __future__ import annotations

import json
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _checkpoint_folder, _mesh, _pulse, _session
from ._checkpoint_folder import Folder
from ._constraints import OWN_LOADER
from ._errors import JoinRefused
from ._native import Interrupted, UsageError
from ._rounds import Rounds

if TYPE_CHECKING:
    from ._native import Round, Sums

# No name that a script gives to step.mean().
_NEWS = "\0checkpoint"
_REQUEST = "\0checkpoint request"
_LOOK_SECONDS = 0.01


@dataclass
class _Flight:
    """A checkpoint on its way. All members know it alike."""

    step: int
    folder: Path
    # The replicas were found equal at that step.
    is_verified: bool = False
    is_written: bool = False


class _Task:
    """Work on the folder. Each waits for the one before."""

    def __init__(self, before: _Task | None, work: Callable[[], bool], in_background: bool) -> None:
        self.done, self.has_failed = threading.Event(), False

        def run() -> None:
            try:
                if before:
                    before.done.wait()
                self.has_failed = not work()
            finally:
                self.done.set()

        threading.Thread(target=run, name="reknit-save").start() if in_background else run()


def _format() -> Any:
    # Its import takes a second, which a joiner should not spend before it enters.
    from . import _checkpoint_format

    return _checkpoint_format


def _reason(error: BaseException) -> str:
    """PyTorch's writer hides a full disk behind an error of its own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return str(cause or error)


class Checkpoints:
    def __init__(
        self, rounds: Rounds, folder: Folder, every: int | None, facts: dict[str, Any]
    ) -> None:
        self._rounds, self._folder, self.every = rounds, folder, every
        layout = _mesh.layout()
        inside = [
            f"{n}={size}"
            for n, size in layout.dimensions
            if size > 1 and n not in ("dp", "dp_replicate")
        ]
        self._facts = facts | {"replica": ",".join(inside)}
        self._position, self._positions = (
            layout.position_of(rounds.seat),
            layout.seats // layout.replicas,
        )
        self._token = ""
        # Compares the replicas, and gives whether they are equal.
        self.verify: Callable[[], bool] = lambda: True
        # Seats whose state is known to be wrong.
        self.distrusted: list[int] = []
        # The newest step that was saved, and the newest that was tried.
        self._saved: int | None = None
        self._tried = 0
        # An operator's request has come to this worker, and a vote has carried one to all.
        self._has_request = self._is_asked = False
        self._flight: _Flight | None = None
        self._task: _Task | None = None
        self._newest_task: _Task | None = None
        rounds.riders.append(self)
        rounds.on_epoch.append(self.on_epoch)

    def state_dict(self) -> list[Any]:
        return [self._token, self._saved, self._tried]

    def load_state_dict(self, state: list[Any]) -> None:
        self._token, self._saved, self._tried = state
        self._flight, self._task, self._is_asked = None, None, False

    def check_as_joiner(self) -> None:
        if not self._folder.is_marked():
            raise JoinRefused(f"its node does not share {self._folder.path} with the others")

    def take_folder(self) -> int | None:
        """Checks that all ranks see one folder, and gives the step of its newest checkpoint."""
        rounds, folder, found = self._rounds, self._folder, None
        if rounds.rank == 0:
            token = uuid.uuid4().hex[:12]
            try:
                folder.mark(token, rounds.epoch)
                found = [token, max(folder.steps(), default=None)]
            except OSError as error:
                raise UsageError(
                    f"checkpoint_dir cannot be written to: {error}; give another, or mend it"
                ) from error
        token, step = json.loads(rounds.gather(json.dumps(found).encode())[0])
        sees = rounds.gather(b"yes" if folder.is_marked(token) else b"")
        if not all(sees):
            raise UsageError(
                f"rank {sees.index(b'')} does not see what rank 0 writes to {folder.path}; "
                "checkpoint_dir must be one folder that all nodes share, and no other job's"
            )
        self._token = token
        return None if step is None else int(step)

    def open(self, start: int, has_feed: bool) -> int:
        """Resumes from the newest checkpoint, if there is one, and gives the first step."""
        rounds, folder, step = self._rounds, self._folder, self.take_folder()
        token = self._token  # The checkpoint has that of its own start.
        if step is not None:
            self._check_resumable(folder.of_step(step), has_feed)
            saved = _format().load(folder.of_step(step), rounds.state, self._position, self._facts)
            if rounds.state.missing:
                rounds.alert(
                    "state_missing",
                    f"{folder.of_step(step)} has nothing of {', '.join(rounds.state.missing)}, "
                    "which begins as set-up has made it",
                )
            if rounds.rank == 0:
                rounds.remark("resumed", step, str(folder.of_step(step)))
                for name in ("shards", "seed"):
                    if saved[name] != self._facts[name]:
                        rounds.warn(
                            f"{name} was {saved[name]} and is now {self._facts[name]}, "
                            "so the samples come in another order"
                        )
        elif rounds.rank == 0 and rounds.epoch:
            rounds.warn(
                f"{folder.path} has no checkpoint yet, so training begins again at step {start}"
            )
        start = start if step is None else step
        self.load_state_dict([token, step, start])
        return start

    def _check_resumable(self, path: Path, has_feed: bool) -> None:
        constraints = self._rounds.constraints
        lacks = constraints.lost_in_a_resume or _format().lacks(path)
        is_excused = has_feed or constraints.is_vouched_for
        if lacks and not (is_excused and lacks.startswith(OWN_LOADER)):
            raise UsageError(
                f"a resume from {path} would change the result, since {lacks}. To go on from its "
                "weights, load it with torch.distributed.checkpoint, "
                "and give another checkpoint_dir"
            )

    def on_epoch(self) -> None:
        """A checkpoint that was on its way is dropped, and so is due again."""
        self._flight, self._task, self._is_asked = None, None, False
        if self._rounds.rank == 0:
            folder, token, epoch = self._folder, self._token, self._rounds.epoch

            def mark() -> None:
                # A worker that an earlier start has left behind must not take the folder back.
                if folder.is_marked(token):
                    folder.mark(token, epoch)

            self._run(None, mark, in_background=True)

    def at_edge(self, step: int) -> bool:
        """Begins a checkpoint if one is due. False if a fault has come between."""
        latest = self._flight.step if self._flight else self._tried
        is_asked = self._is_asked and step > latest
        if is_asked or (self.every and step // self.every > latest // self.every):
            try:
                self._settle()
                is_verified = self.verify()
            except Interrupted:
                self._rounds.undo()
                return False
            if self._is_asked and self._rounds.rank == 0:
                self._rounds.remark("saving", step, "")
            self._is_asked = False
            self._begin(step, is_verified, in_background=True)
        return True

    def save(self) -> Path | None:
        """Saves the last committed step, and waits. Every member calls it."""
        while self._rounds.is_seated:
            try:
                self._settle()
                step = self._rounds.next_step or 0
                if step != self._saved:
                    self._begin(step, self.verify(), in_background=False)
                    self._settle()
                return self.newest()
            except Interrupted:
                self._rounds.undo()
        return None

    def newest(self) -> Path | None:
        """The checkpoint of the last committed step, if there is one."""
        step = self._rounds.next_step or 0
        return self._folder.of_step(step) if step == self._saved else None

    @_pulse.label("checkpoint")
    def save_alone(self, step: int, epoch: int) -> None:
        """For a worker that is about to end, and can reach no other."""
        self._flight = None
        if self._newest_task:
            self._newest_task.done.wait()
        unfinished = self._folder.unfinished(self._token, f"last-{step}")
        flight = _Flight(step, unfinished, is_verified=self._rounds.full_replicas == 1)

        def claim(name: object) -> bool:
            try:
                os.close(os.open(unfinished / f"claim-{name}", os.O_CREAT | os.O_EXCL, 0o644))
            except (FileExistsError, FileNotFoundError):
                return False
            return True

        def work() -> None:
            unfinished.mkdir(exist_ok=True)
            if not claim(self._position):
                return
            _format().Part(self._rounds.state, self._position).write(unfinished, lambda: True)
            if self._is_whole(unfinished) and claim("whole"):
                self._publish(flight, epoch)

        if not self._folder.of_step(step).exists():
            self._run(flight, work, in_background=False, is_last=True)

    def _is_whole(self, unfinished: Path) -> bool:
        try:
            return bool(_format().has_all_parts(unfinished, self._positions))
        except FileNotFoundError:  # Another has found it whole, and moved it.
            return False

    def news(self, round: Round) -> Sums:
        """This worker's part of a vote: a request, that its task is done, and if that failed."""
        session = _session.current()
        self._has_request |= bool(session and session.link.take_request())
        news: Sums = {_REQUEST: (0.0, 1)} if self._has_request else {}
        if self._flight is None or (self._task and not self._task.done.is_set()):
            return news
        return news | {_NEWS: (float(bool(self._task and self._task.has_failed)), 1)}

    def on_tally(self, round: Round, sums: Sums) -> None:
        if sums.pop(_REQUEST, None):
            self._has_request, self._is_asked = False, True
        failures, done = sums.pop(_NEWS, (0.0, 0))
        flight, is_main = self._flight, self._rounds.rank == 0
        if flight is None or done < self._rounds.ranks:
            return
        self._task = None
        if failures or flight.is_written:
            self._flight, self._tried = None, flight.step
            self._saved = self._saved if failures else flight.step
            if failures and is_main:
                self._run(
                    None, lambda: _checkpoint_folder.remove(flight.folder), in_background=False
                )
            return
        flight.is_written, epoch = True, self._rounds.epoch
        if is_main:
            publish = lambda: self._publish(flight, epoch)  # noqa: E731
            self._task = self._run(
                flight, publish, in_background=threading.main_thread().is_alive()
            )

    @_pulse.label("copy for a checkpoint")
    def _begin(self, step: int, is_verified: bool, in_background: bool) -> None:
        rounds = self._rounds
        flight = self._flight = _Flight(
            step, self._folder.unfinished(self._token, f"{rounds.epoch}-{step}"), is_verified
        )
        if rounds.is_first_copy(self.distrusted):
            part = _format().Part(rounds.state, self._position)

            def is_wanted() -> bool:
                # A worker that has crashed must not keep the others waiting for its exit.
                return self._flight is flight and (
                    not in_background or threading.main_thread().is_alive()
                )

            self._task = self._run(
                flight, lambda: part.write(flight.folder, is_wanted), in_background
            )

    @_pulse.label("checkpoint")
    def _settle(self) -> None:
        while self._flight:
            while self._task and not self._task.done.wait(_LOOK_SECONDS):
                self._rounds.check()
            self._rounds.commit("run", "checkpoint")

    def _publish(self, flight: _Flight, epoch: int) -> None:
        step, unfinished, lacks = (
            flight.step,
            flight.folder,
            self._rounds.constraints.lost_in_a_resume,
        )
        facts = {"step": step, "verified": flight.is_verified, "lacks": lacks}
        _format().merge(unfinished, self._positions, self._facts | facts)
        if self._folder.publish(unfinished, step, self._token, epoch):
            _format().tidy(self._folder.of_step(step))
            self._rounds.remark("saved", step, str(self._folder.of_step(step)))

    def _run(
        self,
        flight: _Flight | None,
        work: Callable[[], object],
        in_background: bool,
        is_last: bool = False,
    ) -> _Task:
        epoch, session = self._rounds.epoch, _session.current()

        def is_dropped() -> bool:
            # The next epoch's rank 0 may remove the folder before this worker has switched.
            is_halted = not is_last and session is not None and session.is_halted
            return is_halted or epoch != self._rounds.epoch

        def guarded() -> bool:
            try:
                work()
            except Exception as error:
                # One of an epoch that is over has had its folder removed, and is saved again.
                if flight and not is_dropped() and not isinstance(error, CancelledError):
                    self._rounds.remark("failed", flight.step, _reason(error))
                return False
            return True

        self._newest_task = _Task(self._newest_task, guarded, in_background)
        return self._newest_task
