"""Lightning's modules, under the package name that the script has imported it by."""

from __future__ import annotations

import importlib
from typing import Any


class Names:
    def __init__(self, package: str) -> None:
        self.package = package

    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package}.{name}")

    def is_sharded(self, strategy: object) -> bool:
        return type(strategy) is self.module("strategies").ModelParallelStrategy

    def of_fabric(self, name: str) -> Any:
        fabric = "lightning.fabric" if self.package == "lightning.pytorch" else "lightning_fabric"
        return importlib.import_module(f"{fabric}.{name}")
