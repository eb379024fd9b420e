"""A checkpoint's files: those of ``torch.distributed.checkpoint``, and a description beside them.

Each position writes its part with no collective, since the survivors of a fault may have no group
in common. Whoever publishes merges the parts' lists of contents.
"""

from __future__ import annotations

import dataclasses
import errno
import io
import json
import pickle
import textwrap
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_global_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import ReadItem, SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_loader import load as load_tensors

from reknit import _torch
from reknit._basics import _memory
from reknit._basics._errors import Damaged
from reknit._native import UsageError, checksum
from reknit._state import _codec, _names
from reknit._state._image import Image
from reknit._state._state import State

from ._folder import INDEX, sync

VERSION = 1
SECOND_TRY_SECONDS = 3.0
# The keys of tensors that no state_dict has, and of those that differ from position to position.
_OWN = "_reknit"


def _of_position(position: int | str) -> str:
    return f"reknit-{position}.json"


def _own_key(key: str, position: int) -> str:
    return f"{_OWN}.position{position}.{key}"


def _checksum(tensor: Tensor) -> int:
    hosts = [_memory.on_host(tensor)]
    return checksum(b"", _memory.spans(hosts)) if tensor.numel() else 0


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value))
    sync(path)


def _owners(image: Image, gradients: list[Tensor | None]) -> list[int | None]:
    """For each tensor, the parameter that it is cut like: its own, or one of the same layout."""
    forms, parameters = image.outline["forms"], image.parameters()
    of_gradients = {id(gradient): at for at, gradient in enumerate(gradients)}
    cuts = [json.dumps([_codec.shape_of(form), form[4]]) for form in forms]
    by_layout = {cuts[index]: at for at, index in parameters.items() if forms[index][4]}
    owners: list[int | None] = []
    for tensor, name, cut in zip(image.tensors, image.outline["names"], cuts, strict=True):
        match str(name).split():
            case ["parameter", place] | ["optimizer", _, place, *_]:
                at: int | None = int(place)
            case _:
                at = of_gradients.get(id(tensor))
        is_alike = at in parameters and cuts[parameters[at or 0]] == cut
        owners.append(at if is_alike else by_layout.get(cut))
    return owners


def _as_a_shard(item: WriteItem, offsets: list[int], whole: list[int]) -> WriteItem:
    assert item.tensor_data
    start, data = torch.Size(offsets), item.tensor_data
    chunk = dataclasses.replace(data.chunk, offsets=start)
    return dataclasses.replace(
        item,
        index=MetadataIndex(item.index.fqn, start),
        type=WriteItemType.SHARD,
        tensor_data=dataclasses.replace(data, chunk=chunk, size=torch.Size(whole)),
    )


class Part(DefaultSavePlanner):
    """A copy of one position's state on the host, which training no longer touches."""

    def __init__(
        self, image: Image, position: int, facts: dict[str, Any], go_on: Callable[[], bool]
    ) -> None:
        """`go_on` is asked before each tensor is copied or written."""
        super().__init__()
        self._position, self._go_on = position, go_on
        (outline, tensors), everything = image, image.decode()
        named = _names.canonical(outline["naming"], everything["objects"])
        self.set_up_planner(named)
        keys = {id(value): key for key, value in self.state_dict.items()}
        unnamed = {str(at): tensor for at, tensor in enumerate(tensors) if id(tensor) not in keys}
        self.set_up_planner(named | {_OWN: unnamed})

        each = zip(tensors, outline["forms"], _owners(image, everything["grads"]), strict=True)
        entries = [
            {"key": keys.get(id(tensor), f"{_OWN}.{at}"), "form": form, "like": like}
            for at, (tensor, form, like) in enumerate(each)
        ]
        self._description = {"state": outline["state"], "tensors": entries, **facts}
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        self._items, self._data = [], {}
        for item in self.create_local_plan().items:
            go_on()
            data = super().resolve_data(item)
            at = places.get(id(self.state_dict[item.index.fqn]))
            if at is not None and outline["offsets"][at] is not None:
                whole = _codec.shape_of(outline["forms"][at])
                if not tensors[at].numel() and all(whole):
                    continue  # An empty shard has the offset of another.
                item = _as_a_shard(item, outline["offsets"][at], whole)
            if isinstance(data, Tensor):
                data = data.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._items.append(item)
            self._data[item.index.fqn] = data
        self.state_dict = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if not self._go_on():
            raise CancelledError
        return self._data[write_item.index.fqn]

    def write(self, folder: Path, seat: int) -> None:
        """The files bear the seat's number, so no other writer of this position spoils them."""
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(False, rank=seat, use_collectives=False)
        results = writer.write_data(writer.prepare_local_plan(SavePlan(self._items)), self).wait()
        sums = {
            key: _checksum(data) for key, data in self._data.items() if isinstance(data, Tensor)
        }
        self._data = {}
        description = json.dumps(self._description | {"checksums": sums})
        tensors: Any = self._description["tensors"]
        outline = checksum(
            json.dumps([self._description["state"], [t["key"] for t in tensors]]).encode(), []
        )
        draft = folder / f"draft-{seat}"
        draft.write_bytes(pickle.dumps((self._items, results, description, self.mappings, outline)))
        sync(draft)
        draft.rename(folder / f"part-{self._position}")


def has_part(folder: Path, position: int) -> bool:
    return (folder / f"part-{position}").exists()


def merge(folder: Path, positions: int, facts: dict[str, Any]) -> dict[str, Any]:
    """Makes a checkpoint of the parts, and gives its index. Equal tensors are listed once."""
    parts = [_torch.checkpoints.unpickle(folder / f"part-{at}") for at in range(positions)]
    descriptions = [json.loads(description) for _, _, description, _, _ in parts]
    seen: dict[str, dict[object, set[object]]] = defaultdict(lambda: defaultdict(set))
    for (items, *_), description in zip(parts, descriptions, strict=True):
        for item in (item for item in items if item.tensor_data):
            key, data = item.index.fqn, item.tensor_data
            seen[key]["form"].add((data.size, data.properties.dtype))
            seen[key][data.chunk.offsets].add(description["checksums"][key])
    differing = {key for key, found in seen.items() if any(len(one) > 1 for one in found.values())}

    kept_items, kept_results, paths, files = {}, {}, {}, set[str]()
    for position, (items, results, _, mappings, _) in enumerate(parts):
        files |= _check_files(folder, results)
        _write_json(folder / _of_position(position), descriptions[position])
        by_key = {result.index.fqn: result for result in results}
        for item in items:
            key = item.index.fqn
            stored = _own_key(key, position) if key in differing else key
            place = dataclasses.replace(item.index, fqn=stored)
            if place not in kept_items:
                kept_items[place] = dataclasses.replace(item, index=place)
                kept_results[place] = dataclasses.replace(by_key[key], index=place)
                paths[stored] = (
                    (_OWN, f"position{position}", *mappings[key])
                    if key in differing
                    else mappings[key]
                )
    _, metadata = create_default_global_save_plan([SavePlan(list(kept_items.values()))])
    metadata.planner_data = paths
    FileSystemWriter(folder).finish(metadata, [list(kept_results.values())])
    is_uniform = not differing and len({outline for *_, outline in parts}) == 1
    index = {
        "version": VERSION,
        **facts,
        "uniform": is_uniform,
        "differing": sorted(differing),
        "finite": all(it["finite"] for it in descriptions),
        "checksums": [checksum(json.dumps(it).encode(), []) for it in descriptions],
        "rerun": next((it["rerun"] for it in descriptions if it["rerun"]), None),
    }
    _write_json(folder / INDEX, index)
    for stray in {path.name for path in folder.glob("*.distcp")} - files:
        (folder / stray).unlink(missing_ok=True)
    return index


def _check_files(folder: Path, results: list[Any]) -> set[str]:
    """A folder may have been removed under one writer, and made again by another."""
    ends: dict[str, int] = {}
    for place in (result.storage_data for result in results):
        ends[place.relative_path] = max(
            ends.get(place.relative_path, 0), place.offset + place.length
        )
    for name, end in ends.items():
        if (folder / name).stat().st_size < end:
            raise OSError(f"{folder / name} is shorter than what was written to it")
    return set(ends)


def tidy(folder: Path) -> None:
    for path in (*folder.glob("part-*"), *folder.glob("draft-*")):
        path.unlink(missing_ok=True)


class _Reader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Inside a load, PyTorch would hide the kind of any error.
        self._contents: Metadata = _torch.checkpoints.unpickle(folder / ".metadata")

    def read_metadata(self, *_args: Any, **_options: Any) -> Metadata:
        return self._contents


class _OnlyTensors(DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise ValueError(f"{read_item.dest_index.fqn} is a pickle, and should be a tensor")


class Contents(NamedTuple):
    """What a checkpoint has for one position, all read and checked."""

    folder: Path
    facts: dict[str, Any]
    description: dict[str, Any]
    tensors: list[Tensor]

    def load_into(self, state: State, with_own: bool = True) -> None:
        try:
            state.load(self.description["state"], self.tensors, with_own)
        except UsageError as error:
            raise UsageError(f"{self.folder} cannot be resumed, since {error}") from error
        except (KeyError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"{self.folder} does not fit this script's state ({_gist(error)}); "
                "run the script that saved it, or give another checkpoint_dir"
            ) from error


def read(folder: Path, state: State, place: tuple[int, int], facts: dict[str, Any]) -> Contents:
    """`place` is a position and the number of those. Raises `Damaged` where the files are at fault,
    and changes nothing."""
    try:
        return _read_once(folder, state, place, facts)
    except Damaged as damage:
        if not isinstance(damage.__cause__, OSError):
            raise
    # A file server may have failed for a moment, or not yet show a new file to this node.
    time.sleep(SECOND_TRY_SECONDS)
    return _read_once(folder, state, place, facts)


def _read_once(
    folder: Path, state: State, place: tuple[int, int], facts: dict[str, Any]
) -> Contents:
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
                f"{folder} is of a model cut as {index['replica'] or 'one seat'} that is now cut "
                f"as {facts['replica'] or 'one seat'}, but each rank has state of its own, as with "
                "pipeline stages, ZeRO or BatchNorm; resume it as it was cut (dp_shard counts "
                "the ranks that fully_shard or such state spans), "
                "or read it with torch.distributed.checkpoint"
            )
        saved = _description(folder, index, place[0] if is_same_cut else 0)
        if not is_same_cut:
            _check_pieces(folder, index, place)
        tensors = _read(folder, saved, state, set(index["differing"]), place[0], is_same_cut)
    except UsageError:
        raise
    except (Exception, CheckpointException) as error:
        is_wrapped = isinstance(error, CheckpointException)
        cause = next(iter(error.failures.values()))[0] if is_wrapped else error  # type: ignore[union-attr]
        if _is_the_machines(cause):
            raise UsageError(
                f"{folder} cannot be read ({_gist(cause)}); mend that, and start again"
            ) from error
        raise Damaged(_gist(cause)) from cause
    return Contents(folder, index, saved, tensors)


def _description(folder: Path, index: dict[str, Any], position: int) -> Any:
    text = (folder / _of_position(position)).read_bytes()
    # They are optional in format 1.
    if "checksums" in index and checksum(text, []) != index["checksums"][position]:
        raise ValueError(f"{_of_position(position)} does not match its checksum")
    return json.loads(text)


def _check_pieces(folder: Path, index: dict[str, Any], place: tuple[int, int]) -> None:
    """Tensors that are cut anew match no checksum, so each position checks some old pieces."""
    positions = range(len(list(folder.glob(_of_position("*")))))
    sums = [_description(folder, index, at)["checksums"] for at in positions]
    pieces = list(_Reader(folder).read_metadata().storage_data.items())
    for piece, stored in pieces[place[0] :: place[1]]:
        if known := {it[piece.fqn] for it in sums if piece.fqn in it}:
            with open(folder / stored.relative_path, "rb") as file:
                file.seek(stored.offset)
                tensor = torch.load(io.BytesIO(file.read(stored.length)), weights_only=True)
            if _checksum(tensor) not in known:
                raise ValueError(f"{piece.fqn} does not match its checksum")


def _is_the_machines(error: BaseException) -> bool:
    """Whether the same files might be read another time."""
    if isinstance(error, OSError) and error.errno:
        return error.errno not in (
            errno.ENOENT,
            errno.ENOTDIR,
            errno.EISDIR,
            errno.EINVAL,
            errno.EIO,
        )
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate" in str(error)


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
            storage_reader=_Reader(folder),
            no_dist=True,
            planner=_OnlyTensors(flatten_state_dict=False),
        )
    for key in unchanged:
        if _checksum(_torch.tensors.local(tensors[key])) != saved["checksums"].get(key, 0):
            raise ValueError(f"{key} does not match its checksum")
    return list(tensors.values())


def _gist(error: BaseException) -> str:
    # PyTorch's text for such a file advises loading it with no guard.
    is_torchs = "weights_only" in str(error)
    text = "a tensor's bytes are not as written" if is_torchs else textwrap.shorten(str(error), 300)
    return f"{type(error).__name__}: {text}"
