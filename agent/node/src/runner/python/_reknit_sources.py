"""Lets a joiner run the script and its own modules as they were when the job started.

Founders leave a copy of each such file in a folder of their runner's, and the first copy stays.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import types
from pathlib import Path

_Loader = importlib.machinery.SourceFileLoader
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, "/site-packages/", "/dist-packages/")


class Sources:
    def __init__(self) -> None:
        self._folder = Path(os.environ["REKNIT_WORKER_SOURCES"])
        self._is_joiner = os.environ["REKNIT_JOINER"] == "1"

    def install(self) -> None:
        usual = _Loader.get_code

        def get_code(loader: _Loader, name: str) -> types.CodeType | None:
            path = loader.get_filename(name)
            if name.partition(".")[0] == "reknit" or any(part in path for part in _INSTALLED):
                return usual(loader, name)
            source = self.read(name, path)
            # Only the file as it is has bytecode in the cache.
            if source == _read(path):
                return usual(loader, name)
            return compile(source, path, "exec", dont_inherit=True)

        _Loader.get_code = get_code  # type: ignore[method-assign,assignment]
        if self._is_joiner:
            sys.meta_path.append(self)

    def read(self, name: str, path: str) -> bytes:
        """The source that this worker is to run as the module `name`."""
        kept_path, source = self._kept(name) if self._is_joiner else ("", b"")
        if kept_path != path:
            source = Path(path).read_bytes()
            self._keep(name, path, source)
        # Tracebacks, and the shim's comparison with other nodes, must see the same text.
        with contextlib.suppress(SyntaxError, ValueError):
            lines = [f"{line}\n" for line in importlib.util.decode_source(source).split("\n")]
            linecache.cache[path] = (len(source), None, lines, path)
        return source

    def find_spec(
        self, name: str, _path: object = None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Finds a module whose file was moved or removed."""
        path, _ = self._kept(name)
        if not path or os.path.exists(path):
            return None
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path))

    def _kept(self, name: str) -> tuple[str, bytes]:
        path, _, source = (_read(self._folder / name) or b"").partition(b"\0")
        return os.fsdecode(path), source

    def _keep(self, name: str, path: str, source: bytes) -> None:
        draft = self._folder / f".{os.getpid()}-{name}"
        # On a full disk a joiner runs the file as it is, and the shim reports a difference.
        with contextlib.suppress(OSError):
            if not (self._folder / name).exists():
                self._folder.mkdir(exist_ok=True)
                draft.write_bytes(os.fsencode(path) + b"\0" + source)
                os.link(draft, self._folder / name)
        with contextlib.suppress(OSError):
            draft.unlink()


def _read(path: str | Path) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None
