"""The threads that connect and abort communicators."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ._libraries import CONNECT_TIMEOUT


class Threads:
    """None may want the GIL once the interpreter is shutting down."""

    def __init__(self) -> None:
        self._live: set[threading.Thread] = set()

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="reknit-delegate", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
            return work()
        self._live.add(thread)
        self._live.difference_update(
            [thread for thread in list(self._live) if not thread.is_alive()]
        )

    def join(self) -> None:
        deadline = time.monotonic() + 2 * CONNECT_TIMEOUT.total_seconds()
        while self._live:
            self._live.pop().join(deadline - time.monotonic())
