"""Modules' attributes that a loop may set, such as a dropout's rate or a temperature.

Only floats count. An integer or a flag may describe a cache, which a joiner would lack.
"""

from __future__ import annotations

from typing import Any

from torch import nn


class ModuleSettings:
    def __init__(self, modules: list[nn.Module]) -> None:
        # A rate may begin as a plain 0.
        self._places = {
            f"{number} {name}": (attributes, name)
            for number, attributes in enumerate(map(vars, modules))
            for name, value in attributes.items()
            if _is_number(value) and not name.startswith("_")
        }
        self._first = dict(zip(self._places, self.read(), strict=True))

    def read(self) -> list[Any]:
        return [attributes.get(name) for attributes, name in self._places.values()]

    def write(self, values: list[Any]) -> None:
        for (attributes, name), value in zip(self._places.values(), values, strict=True):
            if _is_a_change(attributes.get(name), value):
                attributes[name] = value

    def state_dict(self) -> dict[str, float]:
        """Only what the loop has changed, so that an edit of set-up counts in a resume."""
        each = zip(self._first.items(), self.read(), strict=True)
        return {key: now for (key, first), now in each if _is_a_change(first, now)}

    def load_state_dict(self, changed: dict[str, float]) -> None:
        self.write([changed.get(key, first) for key, first in self._first.items()])


def _is_number(value: object) -> bool:
    return type(value) is int or isinstance(value, float)


def _is_a_change(*values: object) -> bool:
    has_float = any(isinstance(value, float) for value in values)
    return has_float and all(map(_is_number, values)) and values[0] != values[1]
