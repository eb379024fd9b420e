"""A worker's snapshots, from the loop's opening to its end.

At a step's edge the state is copied into a slot, while the step computes. The step's vote waits for
that, so whoever passes it knows that all have that snapshot, and may write over the one before.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

from reknit._basics import _progress
from reknit._basics._errors import JoinRefused, Stranded
from reknit._distributed._session import Session
from reknit._native import Interrupted, Shelf, UsageError
from reknit._state import _image
from reknit._state._constraints import Constraints
from reknit._state._image import Image
from reknit._state._state import State

from . import _restoring, _room, _slots
from ._capture import Capture
from ._moves import Mover
from ._schedule import Schedule
from ._slots import COPIED, LOCAL, OFF, Header, Slot
from ._taking import Sequel, Taking

if TYPE_CHECKING:
    from reknit._native import Round, SnapshotId, Sums

T = TypeVar("T")
Gather = Callable[[bytes], list[bytes]]
# The room is checked again when the state has grown by this much.
_GROWTH = 1.05
_LOOK_SECONDS = 0.01


class Snapshots:
    def __init__(
        self, session: Session, state: State, constraints: Constraints, saves: bool
    ) -> None:
        self._session, self._state, self._constraints = session, state, constraints
        # A framework writes its checkpoints itself.
        self._saves, self._schedule = saves and not constraints.is_a_frameworks, Schedule()
        # A joiner has none until it is in a plan.
        self._shelf: Shelf | None = None
        # The level that this worker has room for, and what it has to say if that is the lower.
        self._affordable, self._complaint = OFF, ""
        self._checked_size = 0
        self._taking: Taking | None = None
        self._taken: SnapshotId | None = None
        self._reported_copy: SnapshotId | None = None
        self._edge_seconds, self._is_sending = 0.0, False
        # The script writes to a device's tensors before the commit point.
        self._copies_at_once = False
        # The most steps that had committed before the job went back, and the epoch that it did in.
        self.reached = self.restored_in = 0
        session.on_close.append(self._on_close)

    @property
    def _level(self) -> int:
        return self._constraints.snapshots or OFF

    def _attach(self) -> Shelf:
        if self._shelf is None:
            shelf = self._session.link.shelf()
            self._slots = _slots.slots_of(shelf, self._session.seat)
            self._room = _room.Room(len(shelf.neighbours), self._saves)
            self._shelf = shelf
        return self._shelf

    def open(self, step: int, gather: Gather) -> None:
        """Founders take the first before the opening vote, and copy it too."""
        shelf, seat = self._attach(), self._session.seat
        moments, to_come = _room.moments_to_come(self._state)
        own = _slots.size_of(self._describe().outline["forms"]) + moments
        sizes = list(map(int, gather(str(own).encode())))
        self._affordable = OFF if self._room.is_turned_off else LOCAL + (shelf.holder is not None)
        self._check_room(max(sizes[it] for it in (seat, *shelf.guests)), to_come)
        told = list(map(json.loads, gather(json.dumps([self._affordable, seat]).encode())))
        self._constraints.snapshots, first = min(told)
        self._affordable, self._complaint = self._level, self._complaint if first == seat else ""
        self._complain(step)
        if self._level:
            self._take(step, self._level == COPIED, [], with_record=True)
            self._await_the_end()
        self._checked_size = 0  # Only a step shows how much memory training takes.
        self._constraints.tell()

    def _describe(self) -> Image:
        image = _image.describe(self._state, for_checkpoints=self._saves)
        image.outline["constraints"] = self._constraints.shared()
        image.outline["routes"] = self._session.routes.export()
        return image

    def _check_room(self, size: int, to_come: int = 0) -> bool:
        """Gives whether the level may stay."""
        shelf, held, before = self._attach(), sum(it.size for it in self._slots), self._affordable
        self._checked_size = size
        while self._affordable:
            slots = shelf.slots_of(self._session.seat, self._affordable)
            if not (lack := self._room.lack(slots, size, held, to_come)):
                break
            self._lower(self._affordable - 1, f"they would take {lack}")
        return self._affordable == before

    def _lower(self, level: int, reason: str) -> None:
        self._affordable = level
        self._complaint = (
            f"snapshots stay on their own node, since with copies {reason}; "
            "so a lost node's state is lost"
            if level
            else f"no snapshots are kept in memory, since {reason}; so a lost rank's state is lost"
        )

    def _complain(self, step: int) -> None:
        if self._complaint:
            self._session.link.remark("snapshots", step, self._complaint)
            self._complaint = ""

    def at_edge(self, step: int) -> None:
        """Begins one if all have found it due."""
        if self._level and self._attach().wishes()[0]:
            self._take_once(step, [])

    def lend(self, step: int, reader: Callable[[Image], T]) -> Future[T] | None:
        """Every member calls it at an edge. It has `reader` called with that edge's snapshot, in
        the background. None if there will be none."""
        future: Future[T] = Future()

        def sequel(taken: tuple[Slot, Header] | None) -> None:
            try:
                if taken is None:
                    raise OSError("the snapshot that it was to be written from has failed")
                future.set_result(reader(taken[0].image(taken[1])))
            except Exception as error:
                future.set_exception(error)

        is_free = self._level and not self._is_sending
        return future if is_free and self._take_once(step, [sequel]) else None

    def _take_once(self, step: int, sequels: list[Sequel]) -> bool:
        shelf = self._attach()
        if self._taken == shelf.id_before(step):
            return False
        return self._take(step, shelf.wishes()[1], sequels)

    def _take(
        self, step: int, copies: bool, sequels: list[Sequel], with_record: bool = False
    ) -> bool:
        """Gives whether it has begun. The others wait to hear of a copy even if it has not."""
        self.finish()
        shelf, began = self._attach(), time.thread_time()
        self._schedule.begin(step, copies)
        self._taken = id = shelf.id_before(step)
        capture = self._capture(id)
        if copies:
            mover, self._is_sending = self._mover(), True
            sequels = [*sequels, lambda taken: self._send(mover, id, bool(taken), with_record)]
        place = shelf, self._slots, self._session.seat
        self._taking = Taking(capture, place, self._taking, sequels)
        self._edge_seconds = time.thread_time() - began
        if self._copies_at_once:
            self.finish()
        return capture is not None

    def _capture(self, id: SnapshotId) -> Capture | None:
        try:
            image = self._describe()
        except UsageError as error:
            self._lower(OFF, str(error))
            return None
        size = _slots.size_of(image.outline["forms"])
        has_room = size <= self._checked_size * _GROWTH or self._check_room(size)
        return Capture(self._state, image, id) if has_room else None

    def _mover(self) -> Mover:
        return Mover(self._session, self._attach(), self._slots)

    def _send(self, mover: Mover, id: SnapshotId, has_its_part: bool, with_record: bool) -> None:
        try:
            if mover.all_have(has_its_part):
                began = time.monotonic()
                mover.move(id, mover.to_holders(), with_record)
                self._schedule.note_sending(time.monotonic() - began)
        except (Interrupted, SystemExit):
            pass
        except Exception as error:
            self._session.link.report_broken(id[0], f"a snapshot was not copied: {error}")
        finally:
            self._is_sending = False

    def finish(self) -> None:
        """Waits until the state may change."""
        taking, began = self._taking, time.monotonic()
        if taking is None or taking.is_finished:
            return
        with _progress.label("snapshot"):
            taking.finish()
        self._copies_at_once |= taking.is_spoiled
        self._schedule.note_cost(self._edge_seconds + time.monotonic() - began, taking.cpu_seconds)
        if taking.error:
            self._lower(OFF, f"one could not be taken ({taking.error})")

    def _await_the_end(self) -> None:
        """A halt ends any sending."""
        self.finish()
        with _progress.Waiting():
            while self._taking and not self._taking.has_ended(_LOOK_SECONDS):
                pass

    def news(self, round: Round, detail: object) -> Sums:
        if not self._level:
            return {}
        self.finish()
        if round == "leave":
            self._await_the_end()
        elif round == "step":
            assert isinstance(detail, int)
            self._schedule.before_vote_on(detail)
        if (lacking := self._constraints.lost_in_a_resume) and self._affordable:
            self._lower(OFF, lacking)
        is_due = self._schedule.is_due and not self._is_sending
        return self._attach().news(is_due, self._schedule.copy_is_due, self._affordable)

    def on_commit(self, round: Round, next_step: int) -> None:
        if not self._level:
            return
        shelf, is_first = self._attach(), self._session.seat == 0
        if round == "step":
            self._slots[0].note_steps(next_step)
        if (level := shelf.wishes()[2]) < self._level:
            self._constraints.snapshots = self._affordable = level
            self._constraints.tell()
            self._complain(next_step)
            self._await_the_end()
            for number in shelf.trim():
                self._slots[number].free()
        elif is_first and (copied := shelf.copied()) and copied != self._reported_copy:
            self._reported_copy = copied
            shelf.report_copy(copied[2], timedelta(seconds=self._schedule.age_of_copy))

    def restore(self, gather: Gather) -> Callable[[], None]:
        """Every member calls it. Gives what to call once all have voted that they have."""
        self._await_the_end()
        has_trained, session = self._taken is not None, self._session
        shelf, constraints = self._attach(), self._constraints
        try:
            with _progress.Waiting():
                found = _restoring.find(
                    shelf,
                    self._slots,
                    session.seat,
                    self._mover(),
                    gather,
                    constraints.lost_in_a_resume,
                )
        except LookupError as error:
            constraints.snapshots = OFF
            constraints.tell()
            raise Stranded(str(error)) from error
        self._taken, step = found.id, found.id[2]
        session.routes.adopt(found.image.outline["routes"])
        session.connect_ahead()
        self._load(found.image, has_trained)
        constraints.adopt(found.image.outline["constraints"])
        constraints.snapshots = self._affordable = found.level
        self._schedule.begin(step, is_copied=found.is_from_copies)
        shelf.go_back(found.commits, step)

        def on_entered() -> None:
            self.reached, self.restored_in = max(self.reached, found.reached), session.epoch
            if session.seat == 0:
                shelf.report_going_back(step, found.reached, found.is_from_copies)

        return on_entered

    def _load(self, image: Image, has_trained: bool) -> None:
        """A survivor that holds what the snapshot knows nothing of makes way for a new worker."""
        state = self._state
        try:
            if has_trained:
                state.notice_changed_modules()
            _image.load(state, image)
        except (KeyError, ValueError, RuntimeError) as error:
            reason = f"the snapshot does not fit its state ({type(error).__name__}: {error})"
            raise (Stranded if has_trained else JoinRefused)(reason) from error
        if has_trained and (newer := [*state.missing, *state.made_in_the_loop()]):
            raise Stranded(f"{newer[0]} is newer than the snapshot, and cannot go back to it")

    @property
    def step_to_save(self) -> int | None:
        """That of the snapshot which the leader wants on disk, since the job is ending."""
        id = self._shelf.to_save if self._shelf else None
        return id[2] if id else None

    def parts_to_save(self) -> Iterator[tuple[int, Image]]:
        """All that this node has of it, by seat, beginning with this worker's."""
        shelf, seat = self._attach(), self._session.seat
        for holder in sorted(shelf.neighbours, key=lambda other: other != seat):
            for slot in _slots.slots_of(shelf, holder):
                header = slot.header()
                if header and header.part[1] == shelf.to_save and slot.is_intact(header):
                    yield header.seat, slot.image(header)

    def free(self) -> None:
        """The loop has ended for good."""
        self._await_the_end()
        self._constraints.snapshots = OFF
        for slot in self._slots if self._shelf else ():
            slot.free()

    def _on_close(self) -> None:
        """No thread may be left reading a tensor that the interpreter is about to free."""
        if self._taking:
            self._taking.give_up()
            self._taking.has_ended(None)
