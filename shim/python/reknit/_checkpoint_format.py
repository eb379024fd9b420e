"""A checkpoint's files: those of ``torch.distributed.checkpoint``, and a description beside them.

Each position writes its part with no collective, since the survivors of a fault may have no group
in common. Whoever publishes merges the parts' lists of contents.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import pickle
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.state_dict_loader import load as load_tensors

from . import _codec, _memory, _torch
from ._checkpoint_folder import INDEX, sync
from ._native import UsageError, checksum
from ._state import State

VERSION = 1
# The keys of tensors that no state_dict has, and of those that differ from position to position.
_OWN = "_reknit"


def _of_position(position: int) -> str:
    return f"reknit-{position}.json"


def _own_key(key: str, position: int) -> str:
    return f"{_OWN}.position{position}.{key}"


def _checksum(tensor: Tensor) -> int:
    hosts = [_memory.on_host(tensor)]
    return checksum(b"", _memory.spans(hosts)) if tensor.numel() else 0


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))
    sync(path)


def _owners(state: State) -> dict[object, int]:
    """For a tensor, or failing that a DTensor's layout: the parameter that it is cut like."""
    owners: dict[object, int] = {}
    for at, parameter in enumerate(state.parameters()):
        kept: list[Any] = [
            value for o in state.optimizers for value in o.state.get(parameter, {}).values()
        ]
        kept += [parameter, parameter.grad]
        layout = _codec.layout_of(parameter)
        for tensor in filter(_codec.is_tensor, kept):
            if tensor.shape == parameter.shape and _codec.layout_of(tensor) == layout:
                owners[_codec.identity(tensor)] = at
        if layout:
            owners[json.dumps(layout)] = at
    return owners


class Part(DefaultSavePlanner):
    """A copy of one position's state on the host, which training no longer touches."""

    def __init__(self, state: State, position: int) -> None:
        super().__init__()
        self._position = position
        description, tensors, named = state.export_with_names()
        self.set_up_planner(named)
        keys = {_codec.identity(v): k for k, v in self.state_dict.items() if _codec.is_tensor(v)}
        unnamed = {str(at): t for at, t in enumerate(tensors) if _codec.identity(t) not in keys}
        self.set_up_planner(named | {_OWN: unnamed})

        owners = _owners(state)
        entries = [
            {
                "key": keys.get(identity := _codec.identity(tensor), f"{_OWN}.{at}"),
                "form": _codec.form_of(tensor),
                "like": owners.get(identity, owners.get(json.dumps(_codec.layout_of(tensor)))),
            }
            for at, tensor in enumerate(tensors)
        ]
        self._description = {"state": description, "tensors": entries}
        self._items, self._data = [], {}
        for item in self.create_local_plan().items:
            data = super().resolve_data(item)
            if isinstance(data, Tensor):
                if not data.numel() and item.tensor_data and item.tensor_data.size.numel():
                    continue  # An empty shard has the offset of another.
                data = data.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._items.append(item)
            self._data[item.index.fqn] = data
        self.state_dict = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if not self._is_wanted():
            raise CancelledError
        return self._data[write_item.index.fqn]

    def write(self, folder: Path, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted = is_wanted
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(False, rank=self._position, use_collectives=False)
        results = writer.write_data(writer.prepare_local_plan(SavePlan(self._items)), self).wait()
        sums = {
            key: _checksum(data) for key, data in self._data.items() if isinstance(data, Tensor)
        }
        self._data = {}
        _write_json(folder / _of_position(self._position), self._description | {"checksums": sums})
        tensors: Any = self._description["tensors"]
        outline = checksum(
            json.dumps([self._description["state"], [t["key"] for t in tensors]]).encode(), []
        )
        draft = folder / f"draft-{self._position}"
        draft.write_bytes(pickle.dumps((self._items, results, sums, self.mappings, outline)))
        sync(draft)
        draft.rename(folder / f"part-{self._position}")


def has_all_parts(folder: Path, positions: int) -> bool:
    return sum(path.name.startswith("part-") for path in folder.iterdir()) == positions


def merge(folder: Path, positions: int, facts: dict[str, Any]) -> None:
    """Makes a checkpoint of the parts. A tensor that several hold alike is listed once."""
    parts = [pickle.loads((folder / f"part-{at}").read_bytes()) for at in range(positions)]
    seen: dict[str, dict[object, set[object]]] = defaultdict(lambda: defaultdict(set))
    for items, _, sums, _, _ in parts:
        for item in (item for item in items if item.tensor_data):
            key, data = item.index.fqn, item.tensor_data
            seen[key]["form"].add((data.size, data.properties.dtype))
            seen[key][data.chunk.offsets].add(sums[key])
    differing = {key for key, found in seen.items() if any(len(one) > 1 for one in found.values())}

    kept_items, kept_results, paths = {}, {}, {}
    for position, (items, results, _, mappings, _) in enumerate(parts):
        _check_files(folder, position, results)
        by_key = {result.index.fqn: result for result in results}
        for item in items:
            key = item.index.fqn
            stored = _own_key(key, position) if key in differing else key
            index = dataclasses.replace(item.index, fqn=stored)
            if index not in kept_items:
                kept_items[index] = dataclasses.replace(item, index=index)
                kept_results[index] = dataclasses.replace(by_key[key], index=index)
                paths[stored] = (
                    (_OWN, f"position{position}", *mappings[key])
                    if key in differing
                    else mappings[key]
                )
    _, metadata = create_default_global_save_plan([SavePlan(list(kept_items.values()))])
    metadata.planner_data = paths
    FileSystemWriter(folder).finish(metadata, [list(kept_results.values())])
    is_uniform = not differing and len({outline for *_, outline in parts}) == 1
    _write_json(
        folder / INDEX,
        {"version": VERSION, **facts, "uniform": is_uniform, "differing": sorted(differing)},
    )


def _check_files(folder: Path, position: int, results: list[Any]) -> None:
    """A folder may have been removed under one writer, and made again by another."""
    ends = {_of_position(position): 1}
    for place in (result.storage_data for result in results):
        ends[place.relative_path] = max(
            ends.get(place.relative_path, 0), place.offset + place.length
        )
    for name, end in ends.items():
        if (folder / name).stat().st_size < end:
            raise OSError(f"{folder / name} is shorter than what was written to it")


def tidy(folder: Path) -> None:
    for path in (*folder.glob("part-*"), *folder.glob("claim-*")):
        path.unlink(missing_ok=True)


def lacks(folder: Path) -> str | None:
    """State that the job had and could not save. `load` tells of a checkpoint that is damaged."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return str(json.loads((folder / INDEX).read_text()).get("lacks") or "") or None
    return None


def load(folder: Path, state: State, position: int, facts: dict[str, Any]) -> dict[str, Any]:
    """Gives the facts that the checkpoint was saved with."""
    try:
        index = json.loads((folder / INDEX).read_text())
        if index["version"] != VERSION:
            raise UsageError(
                f"{folder} has format version {index['version']}, and this release reads "
                f"version {VERSION}; install a newer reknit"
            )
        is_same_cut = index["replica"] == facts["replica"]
        if not (is_same_cut or index["uniform"]):
            raise UsageError(
                f"{folder} is of replicas cut as {index['replica'] or 'one seat'}, each part with "
                f"state of its own, but they are now cut as {facts['replica'] or 'one seat'}; "
                "use that mesh with any number of replicas, "
                "or read it with torch.distributed.checkpoint"
            )
        saved = json.loads((folder / _of_position(position if is_same_cut else 0)).read_text())
        tensors = _read(folder, saved, state, set(index["differing"]), position, is_same_cut)
    except UsageError:
        raise
    except (Exception, CheckpointException) as error:
        raise UsageError(
            f"{folder} cannot be read ({_gist(error)}); "
            "move it away to resume from the checkpoint before it"
        ) from error
    try:
        state.load(saved["state"], tensors)
    except (KeyError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{folder} does not fit this script's state ({_gist(error)}); "
            "run the script that saved it, or give another checkpoint_dir"
        ) from error
    return dict(index)


def _read(
    folder: Path, saved: Any, state: State, differing: set[str], position: int, is_same_cut: bool
) -> list[Tensor]:
    parameters, tensors, unchanged = state.parameters(), {}, []
    for entry in saved["tensors"]:
        key, form, at = entry["key"], entry["form"], entry["like"]
        like = parameters[at] if at is not None and at < len(parameters) else None
        layout = form[4] if like is None else json.loads(json.dumps(_codec.layout_of(like)))
        if layout == form[4] and (is_same_cut or layout is None):
            tensors[key] = _codec.unpack(form, _codec.allocate(form))
            unchanged.append(key)
        elif like is not None and list(like.shape) == _codec.shape_of(form):
            tensors[key] = torch.empty_like(like, dtype=_codec.dtype_named(form[0]))
        else:
            raise UsageError(
                f"{key} in {folder} is cut like none of this script's parameters; "
                "run the script and the mesh that saved it, or give another checkpoint_dir"
            )
    stored = {_own_key(key, position) if key in differing else key: t for key, t in tensors.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it takes no collectives.
        load_tensors(
            stored,
            checkpoint_id=folder,
            no_dist=True,
            planner=DefaultLoadPlanner(flatten_state_dict=False),
        )
    for key in unchanged:
        if _checksum(_torch.tensors.local(tensors[key])) != saved["checksums"].get(key, 0):
            raise ValueError(f"{key} does not match its checksum")
    return list(tensors.values())


def _gist(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"
