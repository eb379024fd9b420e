"""When checkpoints are saved, and how the workers agree that one is whole.

The first replica copies its state at a step's edge, or takes that edge's snapshot in memory, and
writes it in the background. Votes carry the news.
Once one has shown that every part is written, and so that the epoch still stands, rank 0
publishes. When the job is ending there are no more votes: for each position the survivors take
turns until one has written it, and the last to finish publishes.
"""

from __future__ import annotations

import json
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reknit._basics import _progress
from reknit._basics._errors import JoinRefused
from reknit._distributed import _session
from reknit._native import Interrupted, UsageError
from reknit._state import _image
from reknit._state._image import Image
from reknit._voting._rounds import Rounds

from . import _contents, _folder, _resume, _tasks
from ._folder import Folder, Place
from ._locks import FIRST_POSITION, PUBLISHING, Locks
from ._tasks import Task

if TYPE_CHECKING:
    from reknit._native import Round, Sums

    from ._files import Contents, Part

# No name that a script gives to step.mean().
_NEWS = "\0checkpoint"
_REQUEST = "\0checkpoint request"
_CLOCK = "\0checkpoint by the clock"
_COST = "\0checkpoint's cost"
# Without `checkpoint_every`, checkpoints lie this far apart, or so far that they take this share.
LEAST_SECONDS, MOST_SHARE = 120.0, 0.01
_REPORT_SECONDS = 0.2
# Rank 0 gets this before the others' last save, if it may have state that they lack.
_HEAD_START_SECONDS = 3.0
_LOOK_SECONDS = 0.01
# A position, the number that its files bear, and what gives its state and its unfinished step.
_LastPart = tuple[int, int, Callable[[], tuple[Image, dict[str, Any] | None]]]


@dataclass
class _Flight:
    """A checkpoint on its way. All members know it alike."""

    step: int
    folder: Path
    # The replicas were found equal at that step.
    is_verified: bool = False
    # It is saved from inside the loop's body, whose rest may change the state.
    is_provisional: bool = False
    is_written: bool = False


def _format() -> Any:
    # Its import takes a second, which a joiner should not spend before it enters.
    from . import _files

    return _files


class Checkpoints:
    def __init__(
        self, rounds: Rounds, named: Path, folder: Folder, every: int | None, facts: dict[str, Any]
    ) -> None:
        """`named` is the script's ``checkpoint_dir``, which `folder` need not be."""
        self._rounds, self._folder, self.every = rounds, folder, every
        self._session, self._named = _session.current(), named
        self._of_the_job = facts
        self._token = ""
        self._locks: Locks | None = None
        # The step at which the loop began, and the places of parameters that were not finite then.
        self._start = 0
        self._never_finite: list[int] = []
        # What it takes to finish the step before the one that the job has resumed at.
        self.rerun: dict[str, Any] | None = None
        # The step whose checkpoint needs such a finish, and this worker's state as it saved that.
        self._provisional: int | None = None
        self._digest: int | None = None
        self._reported: tuple[int, bool] | None = None
        self._reported_at = self._cost = 0.0
        self._last_time, self._interval = time.monotonic(), LEAST_SECONDS
        # Compares the replicas, and gives whether they are equal.
        self.verify: Callable[[], bool] = lambda: True
        # Seats whose state is known to be wrong.
        self.distrusted: list[int] = []
        # The newest step that was saved, and the newest that was tried.
        self._saved: int | None = None
        self._tried = 0
        # An operator's request has come to this worker, and a vote has carried one to all.
        self._has_request = self._is_asked = self._is_time = False
        self._flight: _Flight | None = None
        self._task: Task | None = None
        self._newest_task: Task | None = None
        rounds.payloads.append(self)
        rounds.on_epoch.append(self.on_epoch)

    @property
    def _facts(self) -> dict[str, Any]:
        return self._of_the_job | {"replica": _contents.cut_of(self._rounds).replica}

    def state_dict(self) -> list[Any]:
        rest = [self._start, self._never_finite, self.rerun, self._provisional, self._interval]
        return [self._token, self._saved, self._tried, *rest]

    def load_state_dict(self, state: list[Any]) -> None:
        """Only a donor's counts. What a checkpoint has of this is of no use to a resume."""
        if self._rounds.next_step is None and not _session.is_joiner():
            return
        self._token, self._saved, self._tried, *rest = state
        self._start, self._never_finite, self.rerun, self._provisional, self._interval = rest
        self._flight, self._task, self._digest = None, None, None

    def open_as_joiner(self) -> None:
        run = _resume.name_of_run()
        if not (run and self._folder.is_of(run)):
            first = self._session and self._session.link.first_folder()
            theirs = "" if first in (None, str(self._folder.path)) else f", who save to {first}"
            raise JoinRefused(f"its node does not share {self._named} with the others{theirs}")
        self._locks = self._new_locks()
        self._locks.own(alone=False)

    def _new_locks(self) -> Locks:
        return Locks(self._folder.path, lambda: self._rounds.rank == 0)

    def _take_over(self) -> str:
        """Rank 0 does that for all. Workers that an earlier start of this run has left may stay."""
        folder, run = self._folder, _resume.name_of_run()
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            self._locks = self._new_locks()
            if not self._locks.own(alone=not (run and folder.is_of(run))):
                raise UsageError(
                    f"another job that is still running keeps its checkpoints in {folder.path}; "
                    "give this one another checkpoint_dir, or end that job first"
                )
            folder.mark(token := f"{run}.{uuid.uuid4().hex[:12]}", self._rounds.epoch)
        except OSError as error:
            raise UsageError(
                f"checkpoint_dir cannot be written to: {error}; give another, or mend it"
            ) from error
        self._locks.own(alone=False)
        return token

    def take_folder(self) -> None:
        """Makes the folder this job's, and checks that all ranks see it."""
        rounds = self._rounds
        mine = [self._take_over(), str(self._folder.path)] if rounds.rank == 0 else None
        self._token, first = json.loads(rounds.gather(json.dumps(mine).encode())[0])
        if not self._folder.is_marked(self._token):
            self._folder.path = Path(first)
        is_seen = self._folder.is_marked(self._token)
        told = rounds.gather(json.dumps([is_seen, str(self._named)]).encode())
        for rank, (is_seen, named) in enumerate(map(json.loads, told)):
            if not is_seen:
                raise UsageError(
                    f"rank {rank} does not see what rank 0 writes to {first}"
                    f"{'' if named == first else f', neither there nor in {named}'}; "
                    "checkpoint_dir must be one folder that all nodes share"
                )
        if rounds.rank:
            self._locks = self._new_locks()
            self._locks.own(alone=False)
        elif self._folder.path != self._named:
            text = f"checkpoint_dir is now {self._named}, but the job keeps its first, {first}"
            rounds.alert("checkpoint", text)

    def close(self) -> None:
        """Frees the folder for another job, or another loop of this script."""
        if self._locks:
            self._locks.disown()

    def read(self, step: int) -> Contents:
        path, place = self._folder.of_step(step), _contents.cut_of(self._rounds)[:2]
        contents: Contents = _format().read(path, self._rounds.state, place, self._facts)
        return contents

    def _not_finite(self) -> list[int]:
        return _contents.not_finite(_image.describe(self._rounds.state, for_checkpoints=False))

    def _is_finite(self) -> bool:
        """Set-up may have put an infinity there on purpose, as a mask."""
        return set(self._not_finite()) <= set(self._never_finite)

    def open(self, start: int, has_feed: bool) -> int:
        """Resumes from the best checkpoint, if there is one, and gives the first step."""
        rounds, folder = self._rounds, self._folder
        self.take_folder()
        self._never_finite = self._not_finite()
        if found := _resume.resume(rounds, folder, self.read, self._is_finite, has_feed):
            start, self._saved, self.rerun = found[0], found[0], found[1].facts.get("rerun")
            self._provisional = start if self.rerun else None
            self._tell_of_resume(*found)
        elif rounds.rank == 0 and rounds.epoch:
            rounds.warn(
                f"{folder.path} has no checkpoint yet, so training begins again at step {start}"
            )
        self._start = self._tried = start
        self._last_time = time.monotonic()
        self._report(self._saved)
        return start

    def _tell_of_resume(self, step: int, contents: Contents) -> None:
        rounds, path = self._rounds, contents.folder
        if rounds.state.missing:
            rounds.alert(
                "state_missing",
                f"{path} has nothing of {', '.join(rounds.state.missing)}, "
                "which begins as set-up has made it",
            )
        if rounds.rank:
            return
        rounds.remark("resumed", step, str(path))
        for name in ("shards", "seed"):
            if contents.facts[name] != self._facts[name]:
                rounds.warn(
                    f"{name} was {contents.facts[name]} and is now {self._facts[name]}, "
                    "so the samples come in another order"
                )
        if self.rerun:
            rounds.warn(
                f"the code after the commit of step {step - 1} had not ended, so that step comes "
                "once more; its update is not applied twice, and step.means are the first try's"
            )

    def _report(self, saved: int | None) -> None:
        """Tells the runner and the leader where a resume would begin."""
        news = self._start if saved is None else saved, saved is not None
        if self._session and news != self._reported:
            self._reported = news
            self._session.link.report_progress(str(self._folder.path), *news)

    def _report_saving(self) -> None:
        if self._session and time.monotonic() > self._reported_at + _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            self._session.link.report_saving()

    def on_epoch(self) -> None:
        """A checkpoint that was on its way is dropped, and so is due again."""
        self._flight, self._task, self._is_asked, self._is_time = None, None, False, False
        self._report(self._saved)
        if self._rounds.rank == 0:
            folder, token, epoch = self._folder, self._token, self._rounds.epoch
            history = self._history()

            def mark() -> None:
                # A worker that an earlier start has left behind must not take the folder back.
                if folder.is_marked(token):
                    folder.mark(token, epoch)
                    folder.remove_last_saves(token, but=history)

            self._run(None, mark, in_background=True)

    def _history(self) -> int:
        """Parts that were saved before the job went back must not be mixed with later ones."""
        return self._rounds.snapshots.restored_in if self._rounds.snapshots else 0

    def at_edge(self, step: int) -> bool:
        """Begins a checkpoint if one is due. False if a fault has come between."""
        latest = self._flight.step if self._flight else self._tried
        is_asked = (self._is_asked or self._is_time) and step > latest
        # A fault has dropped the one that was to replace a provisional checkpoint.
        is_owed = not self._flight and self._provisional not in (None, step)
        is_due = is_asked or is_owed or (self.every and step // self.every > latest // self.every)
        if not is_due and self._provisional != step:
            return True
        began = time.monotonic()
        try:
            self._settle()
            if not (is_due or self._is_outdated(step)):
                return True
            is_verified = self.verify()
        except Interrupted:
            self._rounds.undo()
            return False
        if self._is_asked and self._rounds.rank == 0:
            self._rounds.remark("saving", step, "")
        self._is_asked = self._is_time = False
        self._begin(step, is_verified, in_background=True)
        self._cost = time.monotonic() - began
        return True

    def _is_outdated(self, step: int) -> bool:
        """Whether the rest of the loop's body has changed the state since this step's checkpoint.
        If it has not, the checkpoint becomes final."""
        if self._provisional != step or self.rerun:
            return False
        has_changed = self._digest is None or self._digest != self._rounds.state.digest()
        tally = self._rounds.commit(
            "run", "a saved step", lambda: {"changed": (float(has_changed), 1)}
        )
        if tally["changed"][0]:
            return True
        self._provisional = None
        if self._rounds.rank == 0:
            self._run(None, lambda: self._folder.make_final(step), in_background=False)
        return False

    def save(self, rerun: dict[str, Any] | None = None) -> Path | None:
        """Saves the last committed step, and waits. Every member calls it. Inside that step's body,
        `rerun` is what a resume needs to finish it."""
        while self._rounds.is_seated:
            try:
                self._settle()
                step = self._rounds.next_step or 0
                if step != self._saved or (not rerun and self._is_outdated(step)):
                    self._begin(step, self.verify(), in_background=False, rerun=rerun)
                    self._digest = self._rounds.state.digest() if rerun else None
                    self._settle()
                return self.newest()
            except Interrupted:
                self._rounds.undo()
        return None

    def newest(self) -> Path | None:
        """The checkpoint of the last committed step, if there is one."""
        step = self._rounds.next_step or 0
        return self._folder.of_step(step) if step == self._saved else None

    def finds_saved(self, step: int) -> bool:
        """One that `job.save()` has left provisional gives way to a last save, which is exact."""
        if is_saved := self._folder.of_step(step).exists():
            self._report(step)
        rerun = is_saved and self._digest is not None and self._folder.rerun_of(step)
        return is_saved and not (rerun and rerun["place"] == Place.SAVE)

    def save_alone(self, step: int, go_back: Callable[[], dict[str, Any] | None]) -> None:
        """For a worker that is about to end, and can reach no other. `go_back` brings the state to
        that step, and gives what is unfinished of the one before."""

        def describe() -> tuple[Image, dict[str, Any] | None]:
            rerun = go_back()
            return _image.describe(self._rounds.state, for_checkpoints=True), rerun

        if self._rounds.constraints.lost_in_a_resume and self._rounds.rank > 0:
            self._report_saving()
            time.sleep(_HEAD_START_SECONDS)
        position = _contents.cut_of(self._rounds).position
        self._save_last(
            step, f"last-{self._history()}-{step}", [(position, self._rounds.seat, describe)]
        )

    def save_snapshot(self, step: int, parts: Iterable[tuple[int, Image]]) -> None:
        """The same from a snapshot's parts, by seat. Each seat is a position."""
        assert self._session
        if self._saved is None or self._saved < step:
            each = ((seat, seat, lambda it=image: (it, None)) for seat, image in parts)
            self._save_last(step, f"{self._session.link.newest_epoch}-snapshot", each)

    def _save_last(self, step: int, label: str, parts: Iterable[_LastPart]) -> None:
        assert self._locks and self._session
        locks, epoch, report = self._locks, self._session.link.newest_epoch, self._report_saving
        self._flight = None
        report()
        if self._newest_task:
            self._newest_task.done.wait()
        unfinished, rounds = self._folder.unfinished(self._token, label), self._rounds
        is_verified = rounds.full_replicas == 1 or bool(rounds.constraints.own_state)
        flight = _Flight(step, unfinished, is_verified)

        def go_on() -> bool:
            report()
            return True

        def work() -> None:
            format = _format()
            for position, writer, describe in parts:
                with locks.turn(FIRST_POSITION + position, report):
                    if not (format.has_part(unfinished, position) or self.finds_saved(step)):
                        image, rerun = describe()
                        self._copy(image, position, rerun, go_on).write(unfinished, writer)
            with locks.turn(PUBLISHING, report):
                positions = range(_contents.cut_of(rounds).positions)
                if all(format.has_part(unfinished, at) for at in positions):
                    self._publish(flight, epoch)
            self.finds_saved(step)

        if not self.finds_saved(step):
            self._run(flight, work, in_background=False, is_last=True)

    def news(self, round: Round) -> Sums:
        """This worker's part of a vote: a request, that its task is done, and if that failed."""
        self._has_request |= bool(self._session and self._session.link.take_request())
        news: Sums = {_REQUEST: (0.0, 1)} if self._has_request else {}
        flight, task = self._flight, self._task
        if not (flight or self.every) and time.monotonic() > self._last_time + self._interval:
            news[_CLOCK] = 0.0, 1
        if flight is None or (task and not task.done.is_set()):
            return news
        if task and not flight.is_written:
            news[_COST] = self._cost + task.cpu_seconds, 1
        return news | {_NEWS: (float(bool(task and task.has_failed)), 1)}

    def on_tally(self, round: Round, sums: Sums) -> None:
        if sums.pop(_REQUEST, None):
            self._has_request, self._is_asked = False, True
        self._is_time |= bool(sums.pop(_CLOCK, None))
        (failures, done), (cost, writers) = sums.pop(_NEWS, (0.0, 0)), sums.pop(_COST, (0.0, 0))
        flight, is_main = self._flight, self._rounds.rank == 0
        if flight is None or done < self._rounds.ranks:
            return
        self._task = None
        if writers:
            self._interval = max(LEAST_SECONDS, cost / writers / MOST_SHARE)
        if failures or flight.is_written:
            self._flight, self._tried, self._last_time = None, flight.step, time.monotonic()
            self._saved, self._is_time = self._saved if failures else flight.step, False
            self._provisional = flight.step if flight.is_provisional and not failures else None
            self._report(self._saved)
            if failures and is_main:
                self._run(None, lambda: _folder.remove(flight.folder), in_background=False)
            return
        flight.is_written, epoch = True, self._rounds.epoch
        if is_main:
            publish = lambda: self._publish(flight, epoch)  # noqa: E731
            self._task = self._run(
                flight, publish, in_background=threading.main_thread().is_alive()
            )

    @_progress.label("copy for a checkpoint")
    def _begin(
        self, step: int, is_verified: bool, in_background: bool, rerun: dict[str, Any] | None = None
    ) -> None:
        rounds = self._rounds
        unfinished = self._folder.unfinished(self._token, f"{rounds.epoch}-{step}")
        flight = self._flight = _Flight(step, unfinished, is_verified, is_provisional=bool(rerun))
        if rounds.constraints.own_state or rounds.is_first_copy(self.distrusted):

            def is_wanted() -> bool:
                if self._session and self._session.link.is_parting:
                    return False
                # A worker that has crashed must not keep the others waiting for its exit.
                return self._flight is flight and (
                    not in_background or threading.main_thread().is_alive()
                )

            def copy(image: Image) -> Part:
                return self._copy(image, position, rerun, is_wanted)

            position, snapshots = _contents.cut_of(rounds).position, rounds.snapshots
            lent = snapshots.lend(step, copy) if snapshots and in_background else None
            part = None if lent else copy(_image.describe(rounds.state, for_checkpoints=True))

            def write() -> None:
                while lent and not wait([lent], _LOOK_SECONDS).done:
                    if not is_wanted():
                        raise CancelledError
                whole = lent.result() if lent else part
                assert whole
                whole.write(flight.folder, rounds.seat)

            self._task = self._run(flight, write, in_background)

    def _copy(
        self, image: Image, position: int, rerun: dict[str, Any] | None, go_on: Callable[[], bool]
    ) -> Part:
        """The image may be another worker's, so it says itself what was never finite."""
        own = image.decode()["own"].get("checkpoints") or self.state_dict()
        facts = {"finite": set(_contents.not_finite(image)) <= set(own[4]), "rerun": rerun}
        part: Part = _format().Part(image, position, facts, go_on)
        return part

    @_progress.label("checkpoint")
    def _settle(self) -> None:
        while self._flight:
            self._rounds.finish_snapshot()
            while self._task and not self._task.done.wait(_LOOK_SECONDS):
                self._rounds.check()
            self._rounds.commit("run", "checkpoint")

    def _publish(self, flight: _Flight, epoch: int) -> None:
        step, unfinished, lacks = (
            flight.step,
            flight.folder,
            self._rounds.constraints.lost_in_a_resume,
        )
        positions = _contents.cut_of(self._rounds).positions
        facts = {"step": step, "verified": flight.is_verified, "lacks": lacks}
        index = _format().merge(unfinished, positions, self._facts | facts)
        if self._folder.publish(unfinished, step, self._token, epoch):
            self._report(step)
            _format().tidy(path := self._folder.of_step(step))
            self._rounds.remark("saved", step, str(path))
            if not index["finite"]:
                self._rounds.alert(
                    "checkpoint",
                    f"{path} has trainable parameters that are not finite; "
                    "the finite checkpoints before it are kept, and a resume takes the newest",
                    alone=True,
                )

    def _run(
        self,
        flight: _Flight | None,
        work: Callable[[], object],
        in_background: bool,
        is_last: bool = False,
    ) -> Task:
        epoch, session = self._rounds.epoch, self._session

        def is_dropped() -> bool:
            # The next epoch's rank 0 may remove the folder before this worker has switched.
            is_halted = not is_last and session is not None and session.is_halted
            return is_halted or epoch != self._rounds.epoch

        def guarded() -> bool:
            earlier = sys.exc_info()[1]
            try:
                work()
            except Exception as error:
                # One of an epoch that is over has had its folder removed, and is saved again.
                if flight and not is_dropped() and not isinstance(error, CancelledError):
                    self._rounds.remark("failed", flight.step, _tasks.reason(error, earlier))
                return False
            return True

        self._newest_task = Task(self._newest_task, guarded, in_background)
        return self._newest_task
