"""Locks in the folder of checkpoints, which the kernel frees when their worker dies."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

# Each lock is one byte of a file. All workers of the job that owns the folder share the first.
_OWNER, PUBLISHING, FIRST_POSITION = 0, 1, 2
# The workers of a job that was just killed may take this long to be gone.
_LAST_BREATH_SECONDS = 5.0
_LONGEST_TURN_SECONDS = 600.0
_LOOK_SECONDS, _BEAT_SECONDS = 0.05, 0.5
_ALONE, _SHARED = fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_SH | fcntl.LOCK_NB


class Locks:
    """They are POSIX locks, which NFS passes to its server and no forked loader inherits."""

    def __init__(self, folder: Path, is_first: Callable[[], bool]) -> None:
        """`is_first` says whether this worker speaks for its job at present."""
        self._file = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._are_supported, self._heartbeat = True, folder / ".heartbeat"
        self._is_owner, self._is_first = threading.Event(), is_first

    def _take(self, byte: int, kind: int) -> bool:
        try:
            fcntl.lockf(self._file, kind, 1, byte)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            self._are_supported = False
        return True

    def own(self, alone: bool) -> bool:
        """With `alone`, only if no other process does. A later call without it lets others in."""
        deadline = time.monotonic() + _LAST_BREATH_SECONDS
        while not self._take(_OWNER, _ALONE if alone else _SHARED):
            if time.monotonic() > deadline:
                return False
            time.sleep(_LOOK_SECONDS)
        if self._are_supported:
            return True
        if alone:
            return not self._hears_a_heartbeat()
        if not self._is_owner.is_set():
            self._is_owner.set()
            threading.Thread(target=self._beat, name="reknit-folder", daemon=True).start()
        return True

    def _beat(self) -> None:
        """Stands in for the lock on a file system that has none. It needs no clocks that agree."""
        while self._is_owner.is_set():
            if self._is_first():
                with contextlib.suppress(OSError):
                    self._heartbeat.write_text(uuid.uuid4().hex)
            time.sleep(_BEAT_SECONDS)

    def _hears_a_heartbeat(self) -> bool:
        if not self._heartbeat.exists():
            return False
        first, deadline = self._heartbeat.read_bytes(), time.monotonic() + _LAST_BREATH_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS)
            if self._heartbeat.read_bytes() != first:
                return True
        return False

    def disown(self) -> None:
        self._is_owner.clear()
        self._take(_OWNER, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def turn(self, byte: int, while_waiting: Callable[[], object]) -> Iterator[None]:
        """It saves work, and nothing depends on it. So a holder that is stuck is passed over."""
        deadline = time.monotonic() + _LONGEST_TURN_SECONDS
        while not self._take(byte, _ALONE) and time.monotonic() < deadline:
            while_waiting()
            time.sleep(_LOOK_SECONDS)
        try:
            yield
        finally:
            self._take(byte, fcntl.LOCK_UN)
