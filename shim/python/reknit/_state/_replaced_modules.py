"""The modules that the loop has put into a model, such as another activation.

A joiner gets no modules, and since gradients are averaged, no weight would show that it lacks one.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn


class ReplacedModules:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self._roots = roots
        self._first = self._by_path()

    def _by_path(self) -> dict[str, nn.Module]:
        each = (
            root.named_modules(prefix=name, remove_duplicate=False)
            for name, root in self._roots.items()
        )
        return {path: module for named in each for path, module in named}

    def describe(self) -> dict[str, str]:
        """A module in a new place counts only in a Sequential, since others are often caches."""
        present, found = self._by_path(), {}
        for path in self._first | present:
            first, now = self._first.get(path), present.get(path)
            is_called = isinstance(present.get(path.rpartition(".")[0]), nn.Sequential)
            if now is not first and (first is not None or is_called) and _text(now) != _text(first):
                found[f"the replacement of {path}"] = _text(now)
        return found


def _text(module: nn.Module | None) -> str:
    if module is None:
        return "nothing"
    floats = (
        f"{name}={value}"
        for name, value in sorted(vars(module).items())
        if isinstance(value, float) and not name.startswith("_")
    )
    return f"{type(module).__name__}({', '.join(floats)})"
