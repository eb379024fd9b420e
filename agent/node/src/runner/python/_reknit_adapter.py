"""Under ``--adapter``: calls reknit's adapters as the script imports a framework.

It imports nothing ahead of the script, which may yet set variables that PyTorch reads as it loads.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

# The modules that define each framework's Trainer.
TRAINERS = {
    "transformers": ["transformers.trainer"],
    "lightning": ["lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"],
}


class _AfterImport:
    """Sits first on ``sys.meta_path``."""

    def __init__(self, hooks: dict[str, Callable[[], None]]) -> None:
        self._hooks, self._is_looking = hooks, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._hooks or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            usual = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                usual(module)
                self._hooks.pop(name, lambda: None)()

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _adapters() -> Any:
    if not importlib.util.find_spec("reknit"):
        sys.exit(f"--adapter needs reknit's Python package; install it for {sys.executable}")
    return importlib.import_module("reknit._adapters")


def _take_over_backend(modules: list[str]) -> None:
    dist = importlib.import_module("torch.distributed")
    usual = dist.init_process_group

    @functools.wraps(usual)
    def init_process_group(backend: Any = None, *args: Any, **options: Any) -> None:
        packages = {module.split(".")[0] for module in modules} & sys.modules.keys()
        if packages and (backend := _adapters().choose_backend(backend, packages)) == "reknit":
            options.pop("device_id", None)  # It asks for NCCL's own early start.
        usual(backend, *args, **options)

    for home in (dist, dist.distributed_c10d):
        vars(home)["init_process_group"] = init_process_group


def _adapt(module: str) -> None:
    _adapters().adapt(sys.modules[module])


def install(choice: str) -> None:
    modules = [it for name, its in TRAINERS.items() if choice in (name, "auto") for it in its]
    hooks: dict[str, Callable[[], None]] = {
        "torch": functools.partial(_take_over_backend, modules),
        **{module: functools.partial(_adapt, module) for module in modules},
    }
    for name in [name for name in hooks if name in sys.modules]:
        hooks.pop(name)()
    sys.meta_path.insert(0, _AfterImport(hooks))
