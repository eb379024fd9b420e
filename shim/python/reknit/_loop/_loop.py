"""A job's one loop: its edges, its steps and its end. A Job or a framework drives it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

from reknit._basics import _leaving, _progress, _seeds, _signals
from reknit._checkpoint._checkpoints import Checkpoints
from reknit._checkpoint._folder import Folder, Place
from reknit._checks import _rehearsal
from reknit._checks._audit import Audit
from reknit._checks._private_modules import PrivateModules
from reknit._data._stream import StreamFeed
from reknit._distributed import _session
from reknit._native import Interrupted, UsageError
from reknit._voting._resilient_rounds import ResilientRounds
from reknit._voting._rounds import Rounds

from . import _opening, _step
from ._last_save import LastSave
from ._rerun import Rerun
from ._step import Feed, Step, Terms

# The loop that has begun. A joiner could not tell which of two loops to enter.
_looping: Loop | None = None
# The script's other modules are looked at after each of its first steps, and then now and again.
_FIRST_STEPS, _LOOK_EVERY = 4, 32


def has_begun() -> bool:
    return _looping is not None


def close_at_exit() -> None:
    """Closes a loop that was left while something still held its iterator, or by ``sys.exit``."""
    if _looping:
        _looping._leaves()
        session, checkpoints = _looping._session, _looping._checkpoints
        is_judge = _looping.has_closed and _looping._rounds.rank == 0
        if session and checkpoints and is_judge and checkpoints.newest() is None:
            session.link.give_up("stranded", "the last checkpoint was not saved")


def save_at_exit(only_if_needed: bool) -> bool:
    """For a worker whose script has failed in the loop. Gives whether it has saved."""
    rounds = _looping._rounds if _looping and not _looping.has_closed else None
    if not (isinstance(rounds, ResilientRounds) and rounds.last_save):
        return False
    return rounds.last_save.save_if_needed() if only_if_needed else rounds.last_save.save()


class Loop:
    def __init__(
        self,
        rounds: Rounds,
        checkpoints: Checkpoints | None,
        terms: Terms,
        leaves: Callable[[], None] | None = None,
    ) -> None:
        """`leaves` is called as the script ends, in place of what a Job does then."""
        self._leaves = leaves or self._leave_at_exit
        self._rounds, self._checkpoints, self._session = rounds, checkpoints, _session.current()
        self._terms, self._rehearsal = terms, _rehearsal.current()
        self._end: int | None = None
        self._vote_to_open: Callable[[], None] = lambda: None
        self.place: Literal["set-up", "loop", "run", "closed"] = "set-up"
        # The closing vote has passed.
        self.has_closed = False
        # Its iterator was dropped in a way that an exception might have.
        self._is_left_open = False
        self._committed, self._has_warned = 0, False
        # Optimizers and schedulers that the loop has made, as the last edge found them.
        self._late: weakref.WeakSet[object] = weakref.WeakSet()
        self._audit: Audit | None = None
        self._private_modules: PrivateModules | None = None
        if isinstance(rounds, ResilientRounds) and self._session:
            self._audit = Audit(rounds, self._session, self._stop_for_drift)
            self._private_modules = PrivateModules(rounds, self._session)
            if checkpoints:
                checkpoints.verify = self._audit.compare

    def steps(self, start: int, end: int | None, feed: Feed | None) -> Iterator[Step]:
        ends = [end, self._rehearsal and start + self._rehearsal.steps]
        last = min((step for step in ends if isinstance(step, int)), default=None)

        def is_over(step: int) -> bool:
            is_used_up = isinstance(feed, StreamFeed) and feed.is_used_up
            is_at_end = is_used_up or (last is not None and step >= last)
            return is_at_end and not (self._checkpoints and self._checkpoints.rerun)

        try:
            self.open(start, end, feed)
            while True:
                index = self.reach_edge(is_over)
                if index is None:
                    if self._close(early=False):
                        return
                    continue
                if not self._save_if_due(index):
                    continue
                step = _step.given = self._begin(index, feed)
                try:
                    yield step
                except GeneratorExit:
                    self._leave(step)
                    raise
                self.finish(step)
                _step.given = step._mark = None
        finally:
            self.place = "closed"
            _progress.current().end_loop()
            if feed:
                feed.close()

    def open(
        self, start: int, end: int | None, feed: Feed | None, facts: dict[str, Any] | None = None
    ) -> None:
        """A framework gives the `facts` that all workers must have alike."""
        global _looping
        _looping = self
        if self._checkpoints and _session.is_joiner():
            self._checkpoints.open_as_joiner()
        if self._checkpoints and self._session and isinstance(self._rounds, ResilientRounds):
            self._rounds.last_save = LastSave(self._rounds, self._session, self._checkpoints)
            _signals.leave_to_runner(self._session.link)
        steps, self._end = (start, end), end
        self._vote_to_open = _opening.open_loop(
            self._rounds, self._checkpoints, self._terms, steps, feed, facts
        )

    def reach_edge(self, is_over: Callable[[int], bool]) -> int | None:
        """Gives the next step, or None at the end."""
        if self.place == "set-up":
            self._vote_to_open()
            self.place, end = "loop", self._end
            _progress.current().begin_loop(end if end is not None and end < 1 << 64 else None)
        self._audit_if_due()
        index = self._rounds.reach_edge(is_over)
        if self._private_modules:
            self._private_modules.check()
        return index

    def compare_replicas(self) -> None:
        while self._audit:
            try:
                self._audit.compare()
                return
            except Interrupted:
                self._rounds.undo()
                self._rounds.require_seat("the end of training")

    def close_after_script(self) -> None:
        """For a loop that has stayed open until now. All who ended training must get here."""
        if self.place != "loop":
            return
        self.place = "closed"
        try:
            self._rounds.commit("leave", None)
        except Interrupted:
            self._rounds.give_up("a worker was lost after training, before the script had ended")
        self.has_closed = self._rounds.close(True, lambda: None)
        _signals.take_back()

    def _audit_if_due(self) -> None:
        """It comes before the edge, where a state that is wrong could reach a joiner."""
        while self._audit:
            try:
                return self._audit.at_edge()
            except Interrupted:
                self._rounds.undo()

    def _save_if_due(self, index: int) -> bool:
        """False if a fault has come between."""
        epoch, checkpoints = self._rounds.epoch, self._checkpoints
        if checkpoints and self._rehearsal and self._rehearsal.saves_before(index):
            checkpoints.save()
            return self._rounds.is_seated and epoch == self._rounds.epoch
        return checkpoints is None or checkpoints.at_edge(index)

    def prepare_step(self, index: int) -> None:
        rounds = self._rounds
        if self._audit:
            self._audit.begin_step(index)
        if self._rehearsal:
            self._rehearsal.begin_step()
        if rounds.snapshots:
            rounds.snapshots.at_edge(index)
        rounds.constraints.begin_try()
        rounds.state.gradients.begin_step()
        rounds.begin_step(whole=self._terms.commit == "end")

    def _begin(self, index: int, feed: Feed | None) -> Step:
        rounds = self._rounds
        self.prepare_step(index)
        if self._checkpoints and self._checkpoints.rerun:
            _seeds.seed_all(self._terms.seed, index - 1, "before")
            return Rerun(index - 1, rounds, self._terms, feed, self._checkpoints)
        shards, seed, commit, losses = self._terms
        _seeds.seed_all(seed, index, "before")
        return Step(index, rounds, shards, seed, commit, feed, losses)

    def finish(self, step: Step) -> None:
        """The loop's body has run to its end."""
        if step._broken and not step.committed:
            raise RuntimeError(
                f"an exception ended step {step.index} on this rank alone, and was caught outside "
                "`with step`; catch it inside the block, or let it end the worker"
            )
        if not step._entered:
            raise UsageError(
                f"step {step.index} was not entered; write `with step:` inside the loop"
            )
        if not step.committed:
            return self._rounds.go_back()
        step._reach(Place.EDGE)
        state, self._committed = self._rounds.state, self._committed + 1
        if self._committed <= _FIRST_STEPS or self._committed % _LOOK_EVERY == 0:
            state.notice_changed_modules()
            self._warn_of_new_modules()
        # One that is made anew in each step holds no state.
        late = {made: name for name, made in state.made_in_the_loop().items()}
        for made in filter(self._late.__contains__, late):
            self._rounds.constraints.note_late_state(late[made])
        if late or self._late:
            self._late = weakref.WeakSet(late)
        self._record(step)

    def _warn_of_new_modules(self) -> None:
        if not self._has_warned and (text := self._rounds.state.replaced_modules.obstacle()):
            self._has_warned = True
            self._rounds.alert(
                "state_missing", f"joiners and resumes will be refused, since {text}"
            )

    def _record(self, step: Step) -> None:
        if self._rehearsal and step.committed:
            self._rehearsal.record(self._rounds.state, step.index, self._rounds.seat)

    def _leave(self, step: Step) -> None:
        """The script has left the loop. An exception must not wait for a vote: it is a fault."""
        if step._broken or sys.is_finalizing():
            return
        if not _leaving.is_at_break(sys._getframe(1).f_back):
            self._is_left_open = step.committed or not step._entered
            return
        if step._is_spoiled:
            self._rounds.give_up(
                f"it has left its loop in step {step.index}, which a fault spoiled"
            )
        if step._entered and not step.committed:
            print(
                f"reknit: the loop was left at step {step.index}, which did not commit; "
                "check step.committed",
                file=sys.stderr,
            )
        step._reach(Place.EDGE)
        self._record(step)
        self._close_early(must_agree=True)

    def _leave_at_exit(self) -> None:
        rounds, is_voluntary = self._rounds, _leaving.exits_of_its_own_accord()
        if self._is_left_open and is_voluntary:
            self.place = "loop"
        # An exit alone is an ordinary fault, unless it is a joiner that has missed the reason.
        is_elder = isinstance(rounds, ResilientRounds) and rounds.last_join != rounds.joined_at
        self._close_early(must_agree=is_voluntary and is_elder)

    def _close_early(self, must_agree: bool) -> None:
        rounds = self._rounds
        try:
            self._close(early=True)
        except SystemExit:
            pass  # The job is ending.
        except UsageError as error:
            if not (must_agree and isinstance(rounds, ResilientRounds)):
                return
            joined = rounds.last_join
            hint = (
                ""
                if joined is None
                else f"A worker joined at step {joined}, with the plain variables of its set-up. "
            )
            rounds.stop(
                f"rank {rounds.rank} leaves its loop before step {rounds.next_step}, but not every "
                f"rank does ({error}). {hint}Decide from step.means or step.index, "
                "and keep counters "
                "and best values in a reknit.Values in the Job's dict"
            )

    def _close(self, early: bool) -> bool:
        if self.place != "loop":
            return True
        if _step.given:
            _step.given._reach(Place.EDGE)
        self.place = "closed"
        if not self._rounds.close(early, self._compare_and_save):
            self.place = "loop"
            return False
        if self._rehearsal:
            os._exit(0)  # The code after the loop would overwrite the results of a real run.
        _signals.take_back()
        _step.given = None
        if self._checkpoints:
            self._checkpoints.close()
        self.has_closed = True
        return True

    def _compare_and_save(self) -> None:
        if self._private_modules:
            self._private_modules.check()
        if self._audit:
            self._audit.compare()
        if self._checkpoints and not self._rehearsal:
            self._checkpoints.save()

    def _stop_for_drift(self, difference: str, drifted: list[int]) -> NoReturn:
        rounds, checkpoints = self._rounds, self._checkpoints
        assert isinstance(rounds, ResilientRounds)
        step, saved = rounds.next_step or 0, None
        with contextlib.suppress(UsageError, Interrupted, SystemExit):
            checkpoints = checkpoints or self._make_checkpoints()
            checkpoints.distrusted, checkpoints.verify = drifted, lambda: False
            given = _step.given if self.place == "loop" else None
            saved = checkpoints.save(
                given._for_rerun(Place.SAVE) if given and given.committed else None
            )
        kept = f"is saved in {saved}" if saved else "could not be saved"
        rounds.stop(
            f"a joiner has drifted from the others by step {step}: {difference}. The script keeps "
            "state that reknit was not given, "
            "such as a counter or a best loss in a plain variable. "
            "Put it in the Job's dict, plain values as a reknit.Values; `reknit rehearse` tests "
            f"that. The state of the others {kept}"
        )

    def _make_checkpoints(self) -> Checkpoints:
        """For a job that keeps none, in a new folder beside rank 0."""
        rounds, terms = self._rounds, self._terms
        place = self._rehearsal.checkpoint_dir if self._rehearsal else Path.cwd()
        mine = place / time.strftime(f"reknit-saved-%Y%m%d-%H%M%S-{os.getpid()}")
        folder = Folder(Path(os.fsdecode(rounds.gather(os.fsencode(mine))[0])), keep=None)
        facts = {"shards": terms.shards, "seed": terms.seed}
        checkpoints = Checkpoints(rounds, folder.path, folder, None, facts)
        checkpoints.take_folder()
        return checkpoints
