"""The DeviceMesh of ``--mesh``, and what keeps it and the script's own meshes true over epochs."""

from __future__ import annotations

import os
import re
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from reknit import _torch
from reknit._basics import _devices
from reknit._native import Mesh, UsageError

from . import _session

_roots: list[_Root] = []
_planned: dict[str, DeviceMesh] = {}
_groups: dict[str, dist.ProcessGroup] = {}
# Meshes that a graph holds with no guard, each with its hash at the time.
_compiled_in: dict[int, tuple[DeviceMesh, int]] = {}
_being_made: tuple[str, tuple[int, ...]] | None = None


def layout() -> Mesh:
    """The job's mesh at full size. Without ``reknit run``, REKNIT_MESH gives it."""
    if session := _session.current():
        return session.mesh
    size = dist.get_world_size() if dist.is_initialized() else 1
    return Mesh(os.environ.get("REKNIT_MESH", ""), size)


def _seats() -> tuple[int, list[int]]:
    """This worker's seat, and the seats that are held."""
    session = _session.current()
    return (
        (session.seat, session.seats)
        if session
        else (dist.get_rank(), list(range(dist.get_world_size())))
    )


def mesh(device_type: str | None = None) -> DeviceMesh:
    """The DeviceMesh of ``--mesh``. It and its slices follow the job through every epoch.

    `device_type` is by default the accelerator's, where there is one. Call it first in set-up.
    """
    device_type = device_type or _devices.default_type()
    if not dist.is_initialized():
        dist.init_process_group("reknit")
    if _groups.get("world") is not dist.group.WORLD:
        _make_groups()
    if device_type not in _planned:
        _planned[device_type] = _make_mesh(device_type)
    return _planned[device_type]


def _make_groups() -> None:
    global _being_made
    seat, held = _seats()
    made: dict[str, Any] = {"world": dist.group.WORLD}
    ranks = {seat: rank for rank, seat in enumerate(held)}
    for name, seats in layout().groups_of(seat):
        _being_made = name, tuple(seats)
        try:
            present = [ranks[seat] for seat in seats if seat in ranks]
            made[name] = dist.new_group(
                present, use_local_synchronization=True, group_desc=f"mesh_{name}"
            )
        finally:
            _being_made = None
    _planned.clear()
    _groups.clear()
    _groups.update(made)


def explain(error: KeyError) -> str | None:
    """For PyTorch's error about a dimension that a mesh lacks."""
    asked = re.search(r"Invalid mesh_dim_names (.*) specified", str(error))
    if not (asked and _planned):
        return None
    return (
        f"the script asks its mesh for {asked[1]}, but --mesh is {layout()}; "
        "give each of those a size there"
    )


def group_being_made() -> tuple[str, tuple[int, ...]] | None:
    """While `mesh` makes a group: its dimension, and its seats at full size."""
    return _being_made


def _make_mesh(device_type: str) -> DeviceMesh:
    _devices.choose_if_unchosen(device_type)
    names, sizes = zip(*layout().dimensions, strict=True)
    seats = torch.arange(torch.Size(sizes).numel(), device="cpu").view(sizes)
    groups = [_groups[name] for name in names]
    ranks = _ranks(seats, _seats()[1])
    root = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=names)
    _roots[-1].seats = seats
    if "sp" in _groups and "sp" not in names:
        parts = tuple(name for name in names if name in ("ulysses", "ring"))
        _torch.meshes.add_flattened(root, "sp", parts, _groups["sp"])
    return root


def _ranks(seats: Tensor, held: list[int]) -> Tensor | None:
    """A mesh of seats in present ranks. None if the vacant ones are no whole slices of it."""
    in_order = torch.tensor(held, device="cpu")
    is_held, kept = torch.isin(seats, in_order), seats
    for dim in range(seats.dim()):
        has_any = is_held.movedim(dim, 0).reshape(seats.size(dim), -1).any(1)
        kept = kept.index_select(dim, has_any.nonzero().flatten())
    return torch.searchsorted(in_order, kept) if kept.numel() == is_held.sum() > 0 else None


class _Root:
    """A mesh that is no slice of another, and its slices."""

    def __init__(self, root: DeviceMesh) -> None:
        self.mesh = weakref.ref(root)
        self.slices: list[weakref.ref[DeviceMesh]] = []
        self._first = self._held = tuple(_seats()[1])
        self.seats = torch.tensor(self._held, device="cpu")[root.mesh]

    def live(self) -> list[DeviceMesh]:
        self.slices = [reference for reference in self.slices if reference() is not None]
        return [mesh for reference in self.slices if (mesh := reference()) is not None]

    def follow(self, held: list[int]) -> None:
        root = self.mesh()
        if root is None or tuple(held) == self._held or (ranks := _ranks(self.seats, held)) is None:
            return
        self._held = tuple(held)
        _torch.meshes.renumber(root, ranks, self.live())
        for mesh in (root, *self.live()):
            self.identify(mesh)

    def identify(self, mesh: DeviceMesh) -> None:
        """A slice inside a replica is what it was, so its compiled graphs stay. One that spans
        replicas becomes another, so that no graph keeps its old size or coordinate."""
        root = _torch.meshes.root_of(mesh)
        names, spanned = root.mesh_dim_names or (), _torch.meshes.spanned(mesh)
        corner = tuple(slice(None) if name in spanned else 0 for name in names)
        replicas = set(map(layout().replica_of, self.seats[corner].flatten().tolist()))
        _torch.meshes.set_identity(mesh, self._held if len(replicas) > 1 else self._first)

    def add(self, mesh: DeviceMesh) -> None:
        self.live()
        self.slices.append(weakref.ref(mesh))
        if self._held != self._first:
            self.identify(mesh)


def _note(made: DeviceMesh) -> None:
    if not dist.is_initialized():
        return
    root = _torch.meshes.root_of(made)
    session = _session.current()
    if root is not made:
        for known in _roots:
            if known.mesh() is root:
                known.add(made)
    elif 0 <= int(made.mesh.min()) <= int(made.mesh.max()) < dist.get_world_size():
        _roots.append(_Root(made))
        if session and _follow_plan not in session.on_switch:
            session.on_switch.append(_follow_plan)


def _follow_plan() -> None:
    for root in _roots:
        root.follow(_seats()[1])
    _torch.meshes.forget_sharding_choices()
    if any(hash(mesh) != before for mesh, before in _compiled_in.values()):
        _compiled_in.clear()
        torch.compiler.reset()


def name_of(mesh: DeviceMesh) -> list[Any]:
    """What another worker of the same script calls its own counterpart of `mesh`."""
    root = _torch.meshes.root_of(mesh)
    alike = [r for r in _roots if (m := r.mesh()) and m.mesh_dim_names == root.mesh_dim_names]
    number = next((at for at, known in enumerate(alike) if known.mesh() == root), None)
    if number is None:
        raise UsageError("a DTensor's mesh must be made after `import reknit`")
    return [list(root.mesh_dim_names or ()), number, list(mesh.mesh_dim_names or ())]


def named(name: list[Any]) -> DeviceMesh:
    dimensions, number, names = name
    alike = [
        (m, r) for r in _roots if (m := r.mesh()) and list(m.mesh_dim_names or ()) == dimensions
    ]
    if number >= len(alike):
        raise UsageError(
            f"some state is a DTensor on a mesh of {dimensions}, and the script has no such mesh"
        )
    root, known = alike[int(number)]
    for mesh in (root, *known.live()):
        if list(mesh.mesh_dim_names or ()) == names:
            return mesh
    return root[tuple(names)]


def coordinate(dimension: str) -> int:
    """This worker's present place along a dimension of ``--mesh``.

    A graph of ``torch.compile`` reads it each time it runs, so new ranks cost no recompilation.
    """
    place: int = torch.ops.reknit.coordinate(dimension)
    return place


def _seats_along(dimension: str) -> list[int]:
    groups = dict(layout().groups_of(_seats()[0]))
    if dimension not in groups:
        raise UsageError(f"the mesh {layout()} has no dimension {dimension!r}")
    return groups[dimension]


def _coordinate(dimension: str) -> int:
    if dimension in _groups and _groups["world"] is dist.group.WORLD:
        return _groups[dimension].rank()
    seat, held = _seats()
    return len(set(held).intersection(other for other in _seats_along(dimension) if other < seat))


def install() -> None:
    _torch.meshes.after_making(_note)
    _torch.graphs.when_a_mesh_is_traced(
        lambda mesh: _compiled_in.update({id(mesh): (mesh, hash(mesh))})
    )
    torch.library.define("reknit::coordinate", "(str dimension) -> SymInt")
    torch.library.impl("reknit::coordinate", "CompositeExplicitAutograd", _coordinate)
    torch.library.register_fake(
        "reknit::coordinate",
        lambda dimension: _torch.meshes.unknown_number(len(_seats_along(dimension)) - 1),
    )
