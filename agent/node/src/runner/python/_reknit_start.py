"""Runs a script or a module as ``__main__``, as the interpreter itself would.

A cold worker runs this file. A warm one is forked from the template and then calls `run`.
It needs only the standard library, so that the binary serves any Python environment.
"""

from __future__ import annotations

import builtins
import faulthandler
import importlib.machinery
import json
import os
import runpy
import signal
import sys
import types
from typing import NamedTuple

import _reknit_adapter
from _reknit_sources import Sources

# The interpreter frees a module that leaves sys.modules, and this one's frames are still running.
_replaced: list[types.ModuleType] = []


class Call(NamedTuple):
    """What the runner asks for, on the command line."""

    program: str
    args: list[str]
    module: bool
    warm: bool
    numa_binding: str | None
    adapter: str

    @classmethod
    def from_argv(cls) -> Call:
        return cls(sys.argv[2], sys.argv[3:], **json.loads(sys.argv[1]))

    def take_place(self) -> None:
        """Sets the arguments and the import path to the program's."""
        sys.argv = ["-m" if self.module else self.program, *self.args]
        sys.orig_argv = [sys.executable, "-u", *["-m"] * self.module, self.program, *self.args]
        here = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [entry for entry in sys.path if entry not in (here, os.path.realpath(here))]
        if self.folder() not in sys.path[:1] and not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, self.folder())

    def folder(self) -> str:
        if self.module:
            return os.getcwd()
        if os.path.isdir(self.program) or self.program.endswith((".zip", ".pyz")):
            return os.path.abspath(self.program)
        return os.path.dirname(os.path.realpath(self.program))


def run(call: Call) -> None:
    call.take_place()
    stack_file = os.path.join(os.environ["REKNIT_WORKER_SCRATCH"], "stack")
    stacks = os.open(stack_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(signal.SIGURG, stacks, all_threads=True)

    _seed_a_rehearsal()
    if call.adapter != "off":
        _reknit_adapter.install(call.adapter)
    main = types.ModuleType("__main__")
    main.__dict__.update(__builtins__=builtins, __annotations__={})
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # The alias that multiprocessing made when it was imported.
        sys.modules["__mp_main__"] = main
    try:
        _execute(call, main)
    except SystemExit as error:
        # Python tells exit handlers nothing of it, and the shim must know why the loop was left.
        vars(sys)["reknit_exit"] = error
        raise
    except (Exception, KeyboardInterrupt) as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        # As Python leaves them. By these an exit handler knows that the script has failed.
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(1 if isinstance(error, Exception) else 128 + signal.SIGINT)


def _seed_a_rehearsal() -> None:
    """Its trials must begin alike. Later workers get other numbers, as they would in the job."""
    is_first = os.environ["REKNIT_JOINER"] == os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if "REKNIT_WORKER_REHEARSAL" in os.environ and is_first:
        seeders = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}
        for module in seeders.keys() & sys.modules.keys():
            getattr(sys.modules[module], seeders[module])(int(os.environ["RANK"]))


def _execute(call: Call, main: types.ModuleType) -> None:
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls
    path, sources = os.path.abspath(call.program), Sources()
    sources.install()
    if call.module:
        run_as_main(call.program)
    elif call.folder() == path:
        run_as_main("__main__", alter_argv=False)
    elif path.endswith(".pyc"):
        runpy.run_path(path, run_name="__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
        source = sources.read("__main__", path)
        exec(compile(source, path, "exec", dont_inherit=True), main.__dict__)


_FIND_CPUS = """
import inspect, os, sys
from torch.numa import binding
bind = binding._maybe_apply_numa_binding_to_current_process
index = next(iter(inspect.signature(bind).parameters))
options = binding.NumaOptions(affinity_mode=binding.AffinityMode(sys.argv[1]))
bind(**{index: int(sys.argv[2])}, numa_options=options)
print(*os.sched_getaffinity(0))
"""


def _bind_near_device(mode: str) -> None:
    """Asks another process for the CPUs, so that the script is still the first to import torch."""
    import subprocess

    command = [sys.executable, "-c", _FIND_CPUS, mode, os.environ["LOCAL_RANK"]]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    if found.returncode != 0:
        reason = found.stderr.strip().rsplit("\n", 1)[-1]
        sys.exit(f"--numa-binding cannot find the CPUs near this worker's GPU: {reason}")
    os.sched_setaffinity(0, map(int, found.stdout.splitlines()[-1].split()))


if __name__ == "__main__":
    _call = Call.from_argv()
    if _call.numa_binding:
        _bind_near_device(_call.numa_binding)
    run(_call)
