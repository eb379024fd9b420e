"""Reads the pickles of ``torch.distributed.checkpoint``, and takes only that format's records."""

from __future__ import annotations

import enum
import pickle
from pathlib import Path
from typing import Any

import torch

_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.planner": (
        *("WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    ),
    "torch.distributed.checkpoint.storage": ("WriteResult",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, it in vars(torch).items() if isinstance(it, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


def _member(kind: object, name: str) -> enum.Enum:
    """Python 3.11.0 to 3.11.4 pickle the member of an enum as a call of ``getattr``."""
    if not (isinstance(kind, type) and issubclass(kind, enum.Enum) and name in kind.__members__):
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r}, as no checkpoint does")
    return kind[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _member
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint holds")
        return super().find_class(module.removesuffix("._local"), name)


def unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _Unpickler(file).load()
