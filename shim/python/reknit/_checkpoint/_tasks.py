"""Work on the folder of checkpoints, in the background or not, and why it may have failed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable


class Task:
    """Work on the folder. Each waits for the one before."""

    def __init__(self, before: Task | None, work: Callable[[], bool], in_background: bool) -> None:
        self.done, self.has_failed, self.cpu_seconds = threading.Event(), False, 0.0

        def run() -> None:
            try:
                if before:
                    before.done.wait()
                began = time.thread_time()
                self.has_failed = not work()
                self.cpu_seconds = time.thread_time() - began
            finally:
                self.done.set()

        threading.Thread(target=run, name="reknit-save").start() if in_background else run()


def reason(error: BaseException, earlier: BaseException | None) -> str:
    """PyTorch's writer hides a full disk behind an error of its own. `earlier` is the script's."""
    cause: BaseException | None = error
    while cause and cause is not earlier and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return str(error if cause in (None, earlier) else cause)
