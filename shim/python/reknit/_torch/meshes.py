"""DeviceMesh, which is not made to change, and the placements of a DTensor."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .tensors import is_dtensor

_PARTS = "_reknit_parts"
_usual_init = DeviceMesh.__init__


def after_making(note: Callable[[DeviceMesh], None]) -> None:
    """Has `note` called with each new mesh, and has flattened ones remember their parts."""
    usual_flatten = DeviceMesh._flatten

    @functools.wraps(_usual_init)
    def init(mesh: DeviceMesh, *args: Any, **options: Any) -> None:
        _usual_init(mesh, *args, **options)
        note(mesh)

    @functools.wraps(usual_flatten)
    def flatten(mesh: DeviceMesh, *args: Any, **options: Any) -> DeviceMesh:
        flat = usual_flatten(mesh, *args, **options)
        if flat is not mesh:
            vars(flat)[_PARTS] = mesh.mesh_dim_names
        return flat

    DeviceMesh.__init__, DeviceMesh._flatten = init, flatten  # type: ignore[method-assign,assignment]


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def spanned(mesh: DeviceMesh) -> list[str]:
    """The root's names for the dimensions of a slice, of which some may be flattened ones."""
    flats = root_of(mesh)._flatten_mapping

    def parts(name: str) -> list[str]:
        inner = vars(flats[name]).get(_PARTS, ()) if name in flats else ()
        return [part for each in inner for part in parts(each)] or [name]

    return [part for name in mesh.mesh_dim_names or () for part in parts(name)]


def _layout_of(root: DeviceMesh, names: tuple[str, ...], flat: bool) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layout: Any = root._get_slice_mesh_layout(names)
    if not flat:
        return layout
    if hasattr(layout, "collapse"):
        return type(layout)([layout.collapse()])
    return merged.nest() if len(merged := layout.coalesce()) > 1 else merged


def add_flattened(
    root: DeviceMesh, name: str, parts: tuple[str, ...], group: dist.ProcessGroup
) -> None:
    """As ``root[parts]._flatten(name)``, with a group that is made already."""
    flat = DeviceMesh(
        root.device_type,
        mesh_dim_names=(name,),
        _layout=_layout_of(root, parts, flat=True),
        _rank_map=root._rank_map,
        _root_mesh=root,
        _init_backend=False,
    )
    vars(flat)[_PARTS] = parts
    flat._dim_group_names = [group.group_name]
    root._flatten_mapping[name], root._pg_registry[group.group_name] = flat, group


def renumber(root: DeviceMesh, ranks: Tensor, slices: list[DeviceMesh]) -> None:
    """Gives a mesh new ranks and a new shape, and brings its slices along."""
    fresh = DeviceMesh.__new__(DeviceMesh)
    _usual_init(fresh, root.device_type, ranks, _init_backend=False)
    root._layout = fresh._layout
    for mesh in (root, *root._flatten_mapping.values(), *slices):
        parts = vars(mesh).get(_PARTS)
        # One that was made by `_unflatten` has names that the root does not know.
        with contextlib.suppress(KeyError):
            if mesh is not root:
                mesh._layout = _layout_of(root, parts or mesh.mesh_dim_names or (), bool(parts))
            mesh._rank_map, mesh._rank = fresh._rank_map, dist.get_rank()
            mesh._coordinate_on_dim = mesh._compute_coordinate_on_dim()
            mesh._hash = None


def set_identity(mesh: DeviceMesh, identity: tuple[int, ...]) -> None:
    """With its shape, this is what a mesh is compared by, as in the guards of a compiled graph."""
    mesh._flatten_rank_map, mesh._hash = identity, None


def forget_sharding_choices() -> None:
    """DTensor's caches hold meshes that have since changed."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()


def offsets_of(tensor: Any) -> list[int] | None:
    """Where a DTensor's shard lies in the whole. A shard never moves."""
    if not is_dtensor(tensor):
        return None
    return _offsets(tensor.shape, tensor.device_mesh, tensor.placements)


@functools.lru_cache(maxsize=4096)
def _offsets(shape: torch.Size, mesh: DeviceMesh, placements: Any) -> list[int]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return list(map(int, compute_local_shape_and_global_offset(shape, mesh, placements)[1]))


def describe_placement(placement: Any) -> list[Any]:
    if type(placement).__name__ == "_StridedShard":
        return ["strided", placement.dim, int(placement.split_factor)]
    if placement.is_shard():
        return ["shard", placement.dim]
    return ["partial", placement.reduce_op] if placement.is_partial() else ["replicate"]


def placement_from(description: list[Any]) -> Any:
    from torch.distributed.tensor import placement_types as types

    kind, *details = description
    if kind == "strided":
        return types._StridedShard(details[0], split_factor=details[1])
    return {"shard": types.Shard, "partial": types.Partial, "replicate": types.Replicate}[kind](
        *details
    )


def unknown_number(most: int) -> Any:
    """While a graph is traced: a number from 0 to `most` that is known only when it runs."""
    from torch.fx.experimental.symbolic_shapes import constrain_range

    shapes = torch.library.get_ctx()._shape_env
    # ``new_dynamic_size`` would break the graph unless the script had set a flag.
    number = shapes.create_unbacked_symint()
    constrain_range(number, min=0, max=most)
    return number
