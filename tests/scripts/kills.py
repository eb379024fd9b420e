"""Lets a worker kill itself at a named point of its script."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path


def wait_until(condition):
    while not condition():
        time.sleep(0.002)


def events():
    log = Path(os.environ.get("REKNIT_EVENTS", "events.jsonl"))
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def there_is_a_plan_after(epoch):
    return any(e["event"] == "plan" and e["epoch"] > epoch for e in events())


def called_from(function, frame=None):
    frame = frame or sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def after_a_survivor(place, is_victim):
    """Holds the victim until another worker is here. Only then is the step before committed."""
    mark = Path(f"reached-{place}")
    wait_until(mark.exists) if is_victim else mark.touch()


class Kills:
    def __init__(self, kills):
        self.kills = [(Path(f"killed-{number}"), kill) for number, kill in enumerate(kills)]
        self.seat = int(os.environ.get("RANK", 0))
        self.step = None

    def _due(self, point):
        for mark, kill in self.kills:
            if kill["point"] == point and kill["step"] in (None, self.step) and not mark.exists():
                yield mark, kill["seat"] in (None, self.seat), kill

    @staticmethod
    def _die(mark, along=None):
        with contextlib.suppress(FileExistsError):  # Another worker was first.
            mark.touch(exist_ok=False)
            if along is not None:
                # Both are stopped first, so that neither answers the halt for the other.
                started = [e for e in events() if e["event"] == "worker_started"]
                pids = f"{[e['pid'] for e in started if e['seat'] == along][-1]} {os.getpid()}"
                os.system(f"kill -STOP {pids}; kill -KILL {pids}")
            os.kill(os.getpid(), signal.SIGKILL)

    def at(self, point):
        due = list(self._due(point))
        for mark, mine, kill in due:
            if kill.get("follows") and self.seat != kill["along"]:
                after_a_survivor(mark.name, mine)
            if mine:
                self._die(mark, kill.get("along"))

    def inside(self, point, function):
        """The victim dies while it waits in `function` for the others, who come only afterwards."""
        for mark, mine, _ in self._due(point):
            if mine:
                threading.Thread(target=self._die_inside, args=(mark, function)).start()
            else:
                wait_until(mark.exists)

    def _die_inside(self, mark, function):
        main = threading.main_thread()
        status = Path(f"/proc/self/task/{main.native_id}/status")

        def blocked():
            here = called_from(function, sys._current_frames()[main.ident])
            return here and "(sleeping)" in status.read_text()

        wait_until(blocked)
        self._die(mark)
