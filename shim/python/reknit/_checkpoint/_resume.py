"""Finds the job's folder, and in it the newest checkpoint that is whole and finite."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from reknit._basics._errors import Damaged
from reknit._distributed import _session
from reknit._native import UsageError
from reknit._state._constraints import OWN_LOADER
from reknit._voting._rounds import Rounds

from ._folder import Folder

if TYPE_CHECKING:
    from ._files import Contents

_NOT_FINITE = "has trainable parameters that are not finite"


def name_of_run() -> str | None:
    session = _session.current()
    return f"{session.link.run:x}" if session else None


def folder_of_the_job(named: Path, keep: int | None) -> Folder:
    """A later worker may name another folder, as with a timestamp, or the same by another path."""
    own, session, run = Folder(named, keep), _session.current(), name_of_run()
    first = session.link.first_folder() if session else None
    if run and first and not own.is_of(run) and Folder(Path(first), keep).is_of(run):
        return Folder(Path(first), keep)
    return own


def shards_of(folder: Folder) -> int | None:
    """Those of the newest checkpoint. A folder that cannot be read is reported later."""
    try:
        indices = map(folder.index, reversed(folder.steps()))
    except OSError:
        return None
    return next((it["shards"] for it in indices if it and type(it.get("shards")) is int), None)


def resume(
    rounds: Rounds,
    folder: Folder,
    read: Callable[[int], Contents],
    is_finite: Callable[[], bool],
    has_feed: bool,
) -> tuple[int, Contents] | None:
    """Loads the checkpoint that all ranks can use, and sets the newer ones aside."""
    told = rounds.gather(json.dumps(folder.steps() if rounds.rank == 0 else []).encode())
    flaws: dict[int, str] = {}

    def is_flawless(step: int, flaw: str | None) -> bool:
        found = next(filter(None, rounds.gather((flaw or "").encode(errors="replace"))), None)
        if found:
            flaws[step] = found.decode()
        return not found

    for step in reversed(json.loads(told[0])):
        index, contents = folder.index(step) or {}, None
        _check_resumable(rounds, folder.of_step(step), index.get("lacks"), has_feed)
        flaw = None if index.get("finite", True) else _NOT_FINITE
        try:
            contents = None if flaw else read(step)
        except Damaged as damage:
            flaw = f"is damaged ({damage})"
        if not (is_flawless(step, flaw) and contents):
            continue
        contents.load_into(rounds.state)
        if is_flawless(step, None if is_finite() else _NOT_FINITE):
            _set_aside(rounds, folder, flaws)
            return step, contents._replace(tensors=[])
    for step, flaw in flaws.items():
        raise UsageError(
            f"no checkpoint can be resumed from: the newest, {folder.of_step(step)}, {flaw}. "
            "Nothing was changed; to begin anew, move them away or give another checkpoint_dir"
        )
    return None


def _set_aside(rounds: Rounds, folder: Folder, flaws: dict[int, str]) -> None:
    for step, flaw in flaws.items() if rounds.rank == 0 else ():
        moved = folder.set_aside(step, "not-finite" if flaw == _NOT_FINITE else "damaged")
        rounds.alert(
            "checkpoint", f"{folder.of_step(step)} {flaw}, and is set aside as {moved.name}"
        )


def _check_resumable(rounds: Rounds, path: Path, lacked: object, has_feed: bool) -> None:
    constraints = rounds.constraints
    lacks = constraints.lost_in_a_resume or str(lacked or "")
    is_excused = has_feed or constraints.is_vouched_for
    if lacks and not (is_excused and lacks.startswith(OWN_LOADER)):
        raise UsageError(
            f"a resume from {path} would change the result, since {lacks}. To go on from its "
            "weights, load it with torch.distributed.checkpoint, and give another checkpoint_dir"
        )
