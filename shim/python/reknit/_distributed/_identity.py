"""A joiner must be the same job as the founders, whatever was edited since they started."""

from __future__ import annotations

import linecache
import sys
from typing import Any

from reknit._basics import _frames
from reknit._basics._errors import JoinRefused
from reknit._native import checksum

_MOST_FILES = 2000


def describe(terms: dict[str, Any]) -> dict[str, Any]:
    """`terms` decide the result. The code and the arguments may, or may be a node's own."""
    code: dict[str, int] = {}
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        is_own = isinstance(path, str) and path.endswith(".py") and _frames.is_the_scripts(path)
        if is_own and len(code) < _MOST_FILES:
            # The runner's loader has put the text that was run there.
            text = "".join(linecache.getlines(str(path))).rstrip()
            code[name] = checksum(text.encode(errors="replace"), [])
    code.pop("__mp_main__", None)
    return {"terms": terms, "code": code, "arguments": sys.argv[1:]}


def compare(mine: dict[str, Any], founders: dict[str, Any]) -> str | None:
    """Raises if the terms differ, and gives what else does."""
    ours, theirs = mine["terms"], founders["terms"]
    if different := [name for name in ours if ours[name] != theirs[name]]:
        each = (f"{name} is {ours[name]}, but the job's is {theirs[name]}" for name in different)
        raise JoinRefused(f"its {'; its '.join(each)}")
    both = mine["code"].keys() & founders["code"].keys()
    modules = sorted(name for name in both if mine["code"][name] != founders["code"][name])
    names = ["the script" if name == "__main__" else name for name in modules]
    others = [f"other code in {', '.join(names)}"] if names else []
    # Their values may be secrets.
    pairs = enumerate(zip(mine["arguments"], founders["arguments"], strict=False), 1)
    if len(mine["arguments"]) != len(founders["arguments"]):
        others.append("another number of arguments")
    elif places := [str(at) for at, (one, other) in pairs if one != other]:
        others.append(f"another argument {', '.join(places)}")
    return " and ".join(others) or None
