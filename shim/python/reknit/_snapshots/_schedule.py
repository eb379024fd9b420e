"""When one worker would have the next snapshot taken, and copied to another node."""

from __future__ import annotations

import os
import time
from collections import deque

# The shares of the time for which steps may wait for snapshots, and of a core that those may take.
MOST_WAIT, MOST_CPU = 0.02, 0.1
# A snapshot in every step is worth this many times as much.
FOR_EVERY_STEP = 2.5
# Copies to other nodes lie this far apart, or so far that sending takes this share of the time.
LEAST_SECONDS, MOST_SENDING = 1.0, 0.05


class Schedule:
    def __init__(self) -> None:
        setting = os.environ["REKNIT_WORKER_SNAPSHOT_EVERY"]
        self._every = None if setting == "auto" else int(setting)
        # The time that each of the latest has called for. The least counts, since the first touch
        # of memory, or another process, can slow any one.
        self._intervals = deque([0.0], maxlen=3)
        self._step, self._taken_at, self._copied_at = 0, 0.0, 0.0
        self._sending_seconds, self.is_due = 0.0, False

    def begin(self, step: int, is_copied: bool) -> None:
        self._step, self._taken_at, self.is_due = step, time.monotonic(), False
        self._copied_at = self._taken_at if is_copied else self._copied_at

    def note_cost(self, wait_seconds: float, cpu_seconds: float) -> None:
        self._intervals.append(max(wait_seconds / MOST_WAIT, cpu_seconds / MOST_CPU))

    def note_sending(self, seconds: float) -> None:
        self._sending_seconds = seconds

    def before_vote_on(self, step: int) -> None:
        steps, elapsed = step + 1 - self._step, time.monotonic() - self._taken_at
        elapsed *= FOR_EVERY_STEP if steps == 1 else 1
        self.is_due = steps >= self._every if self._every else elapsed >= min(self._intervals)

    @property
    def copy_is_due(self) -> bool:
        return self.age_of_copy >= max(LEAST_SECONDS, self._sending_seconds / MOST_SENDING)

    @property
    def age_of_copy(self) -> float:
        return time.monotonic() - self._copied_at
