"""One snapshot on its way, in a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from reknit._native import Shelf

from ._capture import Capture
from ._slots import Header, Slot

# What follows on that thread. It is given None if the snapshot has come to nothing.
Sequel = Callable[[tuple[Slot, Header] | None], None]


class Taking:
    def __init__(
        self,
        capture: Capture | None,
        place: tuple[Shelf, list[Slot], int],
        before: Taking | None,
        sequels: list[Sequel],
    ) -> None:
        """`place` ends with the seat. What came `before` may still be reading a slot."""
        self._capture, self._place, self._before, self._sequels = capture, place, before, sequels
        self._is_copied, self._is_judged, self._is_sealed = (threading.Event() for _ in range(3))
        self.is_spoiled, self.cpu_seconds = False, 0.0
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="reknit-snapshot", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        taken = None
        try:
            if self._before:
                self._before.has_ended(None)
            self._before = None
            taken = self._take(self._capture) if self._capture else None
        except Exception as error:
            self.error = error
        finally:
            self._is_copied.set()
            self._is_sealed.set()
        for sequel in self._sequels:
            sequel(taken)

    def _take(self, capture: Capture) -> tuple[Slot, Header] | None:
        (shelf, slots, seat), began, part = self._place, time.thread_time(), None
        if (number := shelf.claim()) is None:
            return None
        try:
            header = capture.write(slots[number], seat)
            self.cpu_seconds = time.thread_time() - began
            self._is_copied.set()
            if capture.is_watched and self._is_judged.wait() and self.is_spoiled:
                return None
            slots[number].seal(header)
            part = header.part
            return slots[number], header
        finally:
            shelf.set(number, part)

    @property
    def is_finished(self) -> bool:
        return self._is_judged.is_set()

    def finish(self) -> None:
        """For the script's thread, before it changes the state or votes. Sequels may go on."""
        self._is_copied.wait()
        capture = self._capture
        try:
            self.is_spoiled = True
            self.is_spoiled = bool(capture and capture.is_watched and not capture.is_unwritten())
        finally:
            self._is_judged.set()
        self._is_sealed.wait()
        self._capture = None

    def give_up(self) -> None:
        """For a worker that is ending, and may not be able to ask its device."""
        self.is_spoiled |= not self.is_finished
        self._is_judged.set()

    def has_ended(self, timeout: float | None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()
