"""Starts jobs, waits for what they say, and checks that they leave nothing behind."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

import _reknit_zygote as zygote

BIN = Path(sys.executable).parent
REKNIT, TORCHRUN = str(BIN / "reknit"), str(BIN / "torchrun")
ROOT = Path(__file__).parents[2]
SCRIPTS, FIXTURES = ROOT / "tests" / "scripts", ROOT / "tests" / "fixtures"
EXAMPLES, DEPLOY, PATIENT = ROOT / "examples", ROOT / "deploy", ROOT / "benches" / "patient.py"
# Nothing waits this long unless something hangs.
DEVICE = os.environ.get("REKNIT_TEST_DEVICE", "cpu")
PATIENCE = float(os.environ.get("REKNIT_TEST_PATIENCE", 180))


def wait_until(condition, what, patience=PATIENCE, every=0.005):
    """It looks less often the longer it waits, to leave the processor to the jobs."""
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < patience, f"gave up waiting for {what}"
        time.sleep(max(every, min(waited / 20, 0.05)))
    return found


def read_lines(path):
    """The whole lines of a JSON Lines file that may still be written to."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def by_zygote(command, env):
    """The command as the zygote takes it. None if that would save nothing, or change something."""
    scripts = [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)]
    uses_torch = any(
        re.search(r"(import|from) .*\b(torch|reknit)\b", it.read_text()) for it in scripts
    )
    # PyTorch may read any other variable as it loads.
    if not uses_torch or any(
        not re.match("REKNIT_.*|OMP_NUM_THREADS=1$", "=".join(it)) for it in env.items()
    ):
        return None
    if command[0] == TORCHRUN:
        return [sys.executable, *command]
    is_a_run = (REKNIT, "run") in itertools.pairwise(command) and "--pid" not in command
    return command if is_a_run or command[0] == sys.executable else None


class Run:
    """One command, with a working and a temporary directory of its own."""

    def __init__(self, folder, command, env=None, cwd=None, cold=False, **options):
        command = list(map(str, command))
        forked = None if cold or options else by_zygote(command, env or {})
        self.folder = folder
        folder.mkdir(parents=True)
        # The paths of sockets must be short, which pytest's are not.
        self.tmp = Path(tempfile.mkdtemp(prefix="test-"))
        self.mark = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PET_", "REKNIT_"))}
        own = {"TEST_MARK": self.mark, "TMPDIR": str(self.tmp)}
        env = {**inherited, **own, "XDG_CONFIG_HOME": str(folder.parent / "config"), **(env or {})}
        if plane := os.environ.get("REKNIT_TEST_PLANE"):
            env.setdefault("REKNIT_PLANE", plane)
        env.setdefault("REKNIT_STATE_DIR", str(folder / "state"))
        with (
            open(os.devnull) as nothing,
            open(folder / "stdout", "wb") as out,
            open(folder / "stderr", "wb") as err,
        ):
            options = {"stdin": nothing, "stdout": out, "stderr": err, **options}
            start = zygote.Process if forked else subprocess.Popen
            self.process = start(forked or command, cwd=cwd or folder, env=env, **options)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def events(self, kind=None):
        return [e for e in read_lines(self.folder / "events.jsonl") if kind in (None, e["event"])]

    def until(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"the job ended before {what}\n{self.stderr}"
            return found

        return wait_until(holds, what)

    def event(self, kind, count=1):
        return self.until(lambda: self.events(kind)[count - 1 :], f"{count} x {kind}")[0]

    def printed(self):
        """The flat JSON objects in its output. A worker may be killed before its line's end."""
        return [json.loads(found) for found in re.findall(r'\{"[^{}]*\}', self.stdout)]

    def said(self, text, count=1):
        self.until(lambda: self.stdout.count(text) >= count, f"{count} x {text!r}")

    def pid(self, seat):
        """The seat's live holder, whose event may come after its first output."""

        def live():
            pids = [e["pid"] for e in self.events("worker_started") if e["seat"] == seat]
            return [pid for pid in pids[-1:] if Path(f"/proc/{pid}").exists()]

        return self.until(live, f"a holder of seat {seat}")[0]

    def actions(self):
        return [event["action"] for event in self.events("decision")]

    def processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def leftovers(self):
        files = [*self.tmp.glob("reknit-????????????"), *self.tmp.glob("pymp-*")]
        return self.processes() + files

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.stderr
        assert self.leftovers() == []
        return self

    def close(self):
        for pid in self.processes():
            kill(pid)
        self.process.wait()
        shutil.rmtree(self.tmp, ignore_errors=True)


class Launcher:
    def __init__(self, folder, cold=False):
        self.folder, self.runs = folder, []
        self.cold = cold or bool(os.environ.get("REKNIT_TEST_COLD"))

    def script(self, source, name="script.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def secret(self, text, name):
        (path := self.script(text, name)).chmod(0o600)
        return path

    def command(self, *command, **options):
        options.setdefault("cold", self.cold)
        self.runs.append(Run(self.folder / f"run{len(self.runs)}", command, **options))
        return self.runs[-1]

    def __call__(self, script, *args, ranks=4, flags="", **options):
        """`reknit run`, with a path or with the script's text."""
        script = self.script(script) if "\n" in str(script) else script
        flags = ["--nproc-per-node", ranks, "--events", "events.jsonl", *flags.split()]
        return self.command(REKNIT, "run", *flags, script, *args, **options)

    def close(self):
        for run in self.runs:
            print(f"--- {run.folder}\n{run.stdout[-3000:]}\n{run.stderr[-6000:]}")
            run.close()
