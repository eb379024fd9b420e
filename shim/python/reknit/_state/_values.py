"""Plain values as state."""

from __future__ import annotations

import types
from typing import Any


class Values(types.SimpleNamespace):
    """Keeps plain values, such as a best loss, as attributes. Put it in the Job's dict.

    ``progress = reknit.Values(best=float("inf"), waited=0)``
    """

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).clear()
        vars(self).update(state)
