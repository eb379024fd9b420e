"""Does imports ahead of the workers, and notices one that a forked worker could not inherit."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _reknit_scan import Import, Preset, Scan

# Packages that are worth having ahead wherever the script imports them.
HEAVY = frozenset(
    {"accelerate", "datasets", "diffusers", "numpy", "pandas", "peft", "reknit", "scipy", "sklearn"}
    | {"sympy", "timm", "torch", "torchaudio", "torchmetrics", "torchvision", "transformers"}
    | {"lightning", "lightning_fabric", "pytorch_lightning", "trl"}
)
# Packages that are known to read the rank as they load. Trying them would only waste a start.
RANKED = frozenset(["deepspeed"])
# These read a rank as they load too, but only into one place, which `tell_the_rank` mends.
_KEEPS_THE_RANK = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
# Native libraries read variables like these as they load, where no trace can see it.
_NATIVE = (
    *("ATEN_", "BLIS_", "C10_", "DNNL_", "GLOG_", "GOMP_", "KMP_", "LD_", "MALLOC_", "MKL_"),
    *("NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "TORCH_", "CUDA_", "HIP_"),
)
# What every job with an optimizer, a DataLoader or a collective imports in the middle of its run.
_WITH_TORCH = (
    "torch._dynamo",
    "torch.distributed",
    "numpy.random",
    "torch.profiler._cupti_monitor",
)
# It comes with pyarrow, and so with datasets and pandas. jemalloc takes its locks before a fork,
# and the child gives memory back without the thread.
_FORK_SAFE_THREAD = b"jemalloc_bg_thd"


class Tainted(Exception):
    """An import has made this process unfit to fork from."""

    def __init__(self, module: str, reason: str) -> None:
        super().__init__(f"{module} {reason}")
        self.module = module


def package_of(module: str) -> str:
    return module.split(".", maxsplit=1)[0]


def tell_the_rank() -> None:
    """In a new worker."""
    for name in sys.modules.keys() & _KEEPS_THE_RANK.keys():
        sys.modules[name].rank_zero_only.rank = int(os.environ[_KEEPS_THE_RANK[name]])


class Preloader:
    def __init__(self, scan: Scan, own: set[str], banned: list[str]) -> None:
        self.scan = scan
        self.own = own
        self.banned = {*banned, *RANKED}
        self.packages: set[str] = set()
        self.presets: dict[str, str | None] = {}

    def load(self) -> None:
        late = list(self.scan.late)
        for at, item in enumerate(self.scan.in_order):
            if isinstance(item, Preset):
                self.presets.setdefault(item.key, os.environ.get(item.key))
                if not (item.only_if_unset and item.key in os.environ):
                    os.environ[item.key] = item.value
            elif self._is_banned(item.module):
                # What follows may depend on it, so it is all late, and presets may not have run.
                if package_of(item.module) not in RANKED:
                    self.scan.volatile = None
                for rest in self.scan.in_order[at:]:
                    if isinstance(rest, Import):
                        late.append(rest)
                    else:
                        self.may_change([rest.key])
                break
            else:
                self._import(item, self.own)
        if any(package_of(item.module) in RANKED for item in late):
            late.append(Import("torch"))
        for item in late:
            self.load_late(item)
        for module in _WITH_TORCH if "torch" in sys.modules else ():
            self.load_late(Import(module))
        self.check_forkable()

    def may_change(self, keys: list[str]) -> None:
        if self.scan.volatile is not None:
            self.scan.volatile.update(key for key in keys if key not in self.presets)

    def load_late(self, item: Import) -> None:
        volatile, package = self.scan.volatile, package_of(item.module)
        if volatile is None or self._is_banned(item.module) or package not in HEAVY | self.packages:
            return
        if package in sys.modules or not any(key.startswith(_NATIVE) for key in volatile):
            self._import(item, self.own | volatile)

    def check_forkable(self, module: str = "") -> None:
        """OpenBLAS ends its threads at a fork, so threads are counted after one."""
        if _has_other_threads():
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            if _has_other_threads():
                raise Tainted(module or "an import", "starts a thread")
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                opened = os.readlink(f"/proc/self/fd/{fd}")
                if opened.startswith(("/dev/nvidia-uvm", "/dev/kfd", "/dev/davinci")):
                    raise Tainted(module or "an import", "initialises the GPU")

    def _is_banned(self, module: str) -> bool:
        return any(module == name or module.startswith(f"{name}.") for name in self.banned)

    def _import(self, item: Import, unsettled: set[str]) -> None:
        known, handlers = len(sys.modules), list(logging.root.handlers)
        with _tracing_reads() as reads:
            try:
                module = importlib.import_module(item.module)
                # Packages such as transformers load a name only when it is asked for.
                for name in item.names:
                    if name != "*" and not hasattr(module, name):
                        importlib.import_module(f"{item.module}.{name}")
            except ImportError:
                pass  # The script will meet the same error, and may expect it.
            except BaseException as error:
                raise Tainted(item.module, f"raises {type(error).__name__}") from error
        if item.module in sys.modules:
            self.packages.add(package_of(item.module))
        if read := sorted(reads & unsettled):
            raise Tainted(item.module, f"reads {read[0]} as it loads")
        if logging.root.handlers != handlers:
            raise Tainted(item.module, "configures logging as it loads")
        if len(sys.modules) > known:
            self.check_forkable(item.module)


def _has_other_threads() -> bool:
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((thread / "comm").read_bytes().strip())
    return sum(name != _FORK_SAFE_THREAD for name in names) > 1


@contextlib.contextmanager
def _tracing_reads() -> Iterator[set[str]]:
    """The names of the variables that Python code looks up within the block."""
    reads: set[str] = set()
    kind: Any = type(os.environ)
    lookup = kind.__getitem__

    def traced(environ: Any, key: Any) -> Any:
        # A copy of the whole environment, as for a subprocess, goes through the mapping's views.
        caller = sys._getframe(1)
        is_mended = caller.f_back and caller.f_back.f_globals.get("__name__") in _KEEPS_THE_RANK
        if caller.f_code.co_name not in ("__iter__", "copy") and not is_mended:
            reads.add(os.fsdecode(key))
        return lookup(environ, key)

    kind.__getitem__ = traced
    try:
        yield reads
    finally:
        kind.__getitem__ = lookup
