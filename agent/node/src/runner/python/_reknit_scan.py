"""Reads a script and its own modules, without running them, for what may be imported ahead.

An import may be done ahead only if it would find the process as the script leaves it at that line.
So the scan follows the top-level statements in the order they run, for as long as they are imports,
plain settings of the environment, or harmless. Imports beyond that point are *late*: they are done
ahead only if they read no variable that the script may change.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import pathlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MAX_FILES = 500
MAX_FILE_BYTES = 2 << 20

# Calls that change nothing that an import could depend on.
_HARMLESS = (
    *("warnings.", "logging.", "os.path.", "os.environ.get", "os.getenv", "os.getpid", "time."),
    *("sys.exit", "pathlib.", "Path", "print", "int", "float", "str", "len", "bool"),
)
_PATH_ARITHMETIC = {
    "Path",
    "str",
    "abspath",
    "absolute",
    "dirname",
    "getcwd",
    "join",
    "realpath",
    "resolve",
}
_READS = {"get", "copy", "items", "keys", "values"}
_KEYED_WRITES = {"setdefault", "pop", "putenv", "unsetenv"}
_BLIND_WRITES = {"load_dotenv", "sched_setaffinity", "cpu_affinity", "addsitedir"}
_ADAPTERS = {
    **dict.fromkeys(("transformers", "trl"), "transformers"),
    **dict.fromkeys(("lightning", "pytorch_lightning"), "lightning"),
}


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()


class Preset(NamedTuple):
    key: str
    value: str
    only_if_unset: bool


@dataclass
class Scan:
    in_order: list[Import | Preset] = field(default_factory=list)
    late: list[Import] = field(default_factory=list)
    # The variables that the script may change beyond its presets; None if that could be any.
    volatile: set[str] | None = field(default_factory=set)
    has_job: bool = False
    # The adapters whose frameworks' Trainer the script names.
    trainers: set[str] = field(default_factory=set)
    # Why the scan stopped before it reached PyTorch, if it did.
    obstacle: str | None = None


def scan(path: Path, package: str) -> Scan:
    scanner = _Scanner()
    scanner.read(path, package, in_order=True)
    result = scanner.result
    result.has_job = scanner.names_job and scanner.imports_reknit
    packages = {
        it.module.split(".")[0] for it in (*result.in_order, *result.late) if type(it) is Import
    }
    if scanner.names_trainer:
        result.trainers = {_ADAPTERS[package] for package in packages & _ADAPTERS.keys()}
    if "lightning" in result.trainers:  # Its modules often hold a model of transformers.
        result.trainers = {"lightning"}
    if not any(item.module.split(".")[0] == "torch" for item in result.late) or scanner.has_torch:
        result.obstacle = None
    return result


def find_source(module: str) -> list[tuple[Path, str]] | None:
    """The files that importing one of the user's own modules runs, each with its package.

    None for a module that is installed, and an empty list for one that does not exist.
    """
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names or top == "reknit":
        return None
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return []
    place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "."))
    if {"site-packages", "dist-packages"} & set(place.parts):
        return None
    if place.suffix == ".py":
        return [(place, "")]
    files, name = [(place / "__init__.py", top)], top
    for part in rest:
        files.append((place / f"{part}.py", name))
        place, name = place / part, f"{name}.{part}"
        files.append((place / "__init__.py", name))
    return [(file, package) for file, package in files if file.is_file()]


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return _dotted(node.func)
    return node.id if isinstance(node, ast.Name) else "?"


def _is_environ(node: ast.AST) -> bool:
    named = isinstance(node, (ast.Name, ast.Attribute))
    return named and _dotted(node).rsplit(".", 1)[-1] in ("environ", "environb")


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _preset(statement: ast.stmt) -> Preset | None:
    match statement:
        case ast.Assign(targets=[ast.Subscript(value=target, slice=key)], value=value):
            only_if_unset = False
        case ast.Expr(ast.Call(ast.Attribute(value=target, attr="setdefault"), args=[key, value])):
            only_if_unset = True
        case _:
            return None
    name, text = _text(key), _text(value)
    if not _is_environ(target) or name is None or text is None:
        return None
    return Preset(name, text, only_if_unset)


def _extend_path(statement: ast.stmt, file: Path) -> bool:
    """Carries out a ``sys.path.insert`` or ``append`` whose folder follows from the file's own."""
    if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
        return False
    calls = [_dotted(node.func) for node in ast.walk(call) if isinstance(node, ast.Call)]
    if calls[0] not in ("sys.path.insert", "sys.path.append") or not all(
        name.rsplit(".", 1)[-1] in _PATH_ARITHMETIC for name in calls[1:]
    ):
        return False
    names = {
        "sys": sys,
        "os": os,
        "pathlib": pathlib,
        "Path": Path,
        "__file__": os.path.abspath(file),
    }
    try:
        eval(compile(ast.Expression(call), file, "eval"), names)
    except (NameError, AttributeError, TypeError, IndexError, OSError):
        return False
    return True


def _changed_keys(tree: ast.AST) -> Iterator[str | None]:
    """The variables that a piece of code may change, with None for one that cannot be named."""
    for parent in ast.walk(tree):
        if isinstance(parent, ast.ImportFrom):
            yield from (None for name in parent.names if name.name == "environ" and name.asname)
        # Where imports are looked for matters as much as any variable.
        if isinstance(parent, (ast.Call, ast.Attribute, ast.Subscript)):
            target = _dotted(parent.value if isinstance(parent, ast.Subscript) else parent)
            stored = isinstance(getattr(parent, "ctx", None), (ast.Store, ast.Del))
            if target.startswith(("sys.path.", "sys.meta_path.")) or (
                stored and target in ("sys.path", "sys.modules")
            ):
                yield None
        if isinstance(parent, ast.Call):
            name = _dotted(parent.func).rsplit(".", 1)[-1]
            on_environ = isinstance(parent.func, ast.Attribute) and _is_environ(parent.func.value)
            if name in _BLIND_WRITES:
                yield None
            elif name in _KEYED_WRITES and (on_environ or name.endswith("env")):
                yield _text(next(iter(parent.args), None))
        for child in filter(_is_environ, ast.iter_child_nodes(parent)):
            match parent:
                case ast.Subscript(ctx=ast.Load()) | ast.Compare() | ast.Dict():
                    pass
                case ast.Subscript(slice=key):
                    yield _text(key)
                case ast.Attribute(attr=method) if method in _READS | _KEYED_WRITES:
                    pass
                case ast.Call(func=ast.Name(id="dict" | "sorted" | "print")) if (
                    child in parent.args
                ):
                    pass
                case _:
                    yield None


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run when a statement does, which leaves out the bodies of functions."""
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _run_at_once(child)


class _Scanner:
    def __init__(self) -> None:
        self.result = Scan()
        self.seen: set[Path] = set()
        self.following = True
        self.has_torch = self.names_job = self.names_trainer = self.imports_reknit = False

    def read(self, path: Path, package: str, in_order: bool) -> None:
        if path in self.seen:
            return
        self.seen.add(path)
        try:
            if len(self.seen) > MAX_FILES or path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError("too much to read")
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            self.stop(f"{path.name} cannot be read ahead", blind=True)
            self.result.volatile = None
            return
        for node in ast.walk(tree):
            self.names_job |= _dotted(node).endswith("reknit.Job")
            self.names_trainer |= _dotted(node).endswith(("Trainer", "LightningCLI"))
        self.block(tree.body, path, package, in_order)

    def block(self, body: list[ast.stmt], path: Path, package: str, in_order: bool) -> None:
        for statement in body:
            where = f"{path.name}:{statement.lineno}"
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                self.note_changes(statement, where)
                self.imports(statement, package, in_order)
            elif isinstance(statement, ast.Try):
                self.block(statement.body, path, package, in_order)
                handlers = [line for handler in statement.handlers for line in handler.body]
                self.block(handlers, path, package, in_order=False)
                self.block(statement.orelse + statement.finalbody, path, package, in_order)
            elif in_order and self.following and (preset := _preset(statement)):
                self.result.in_order.append(preset)
            elif in_order and _extend_path(statement, path):
                continue
            elif not (isinstance(statement, ast.If) and "TYPE_CHECKING" in _dotted(statement.test)):
                self.note_changes(statement, where)
                for node in _run_at_once(statement) if in_order else ():
                    if isinstance(node, ast.Call) and not _dotted(node.func).startswith(_HARMLESS):
                        # An unknown call before a top-level import of torch is there for a reason.
                        later = any(
                            self.may_import_torch(line) for line in body[body.index(statement) :]
                        )
                        self.stop(f"{where} calls {_dotted(node.func)}() first", blind=later)
                for node in ast.walk(statement):
                    if isinstance(node, (ast.Import, ast.ImportFrom)):
                        self.imports(node, package, in_order=False)

    @staticmethod
    def may_import_torch(statement: ast.stmt) -> bool:
        """Whether this imports torch, or something that is not the standard library and so may."""
        if isinstance(statement, ast.ImportFrom):
            modules = [statement.module or "."]
        else:
            modules = (
                [name.name for name in statement.names] if isinstance(statement, ast.Import) else []
            )
        return any(module.split(".")[0] not in sys.stdlib_module_names for module in modules)

    def note_changes(self, statement: ast.stmt, where: str) -> None:
        keys = set(_changed_keys(statement))
        if keys and not isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            self.stop(f"{where} changes the environment first", blind=False)
        if None in keys:
            self.result.volatile = None
            self.result.obstacle = self.result.obstacle or f"{where} may change what imports find"
        elif self.result.volatile is not None:
            self.result.volatile.update(key for key in keys if key)

    def stop(self, reason: str, blind: bool) -> None:
        if self.following:
            self.result.obstacle = reason
        self.following = False
        if blind and not self.has_torch:
            self.result.volatile = None

    def imports(self, node: ast.Import | ast.ImportFrom, package: str, in_order: bool) -> None:
        if isinstance(node, ast.Import):
            found = [Import(name.name) for name in node.names]
        else:
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            found = [Import(module, tuple(name.name for name in node.names))] if module else []
        for item in found:
            top = item.module.split(".")[0]
            self.imports_reknit |= top == "reknit"
            self.names_job |= top == "reknit" and "Job" in item.names
            files = find_source(item.module)
            if files is not None:
                for name in item.names:
                    files += find_source(f"{item.module}.{name}") or []
                for file, its_package in files:
                    self.read(file, its_package, in_order)
            elif top not in sys.stdlib_module_names:
                ahead = in_order and self.following
                (self.result.in_order if ahead else self.result.late).append(item)
                self.has_torch |= ahead and top in ("torch", "reknit")


def locate(program: str, is_module: bool) -> tuple[Path, str] | None:
    """The file that will run as ``__main__``, and its package; None if it is not the user's own."""
    if not is_module:
        return Path(program, "__main__.py") if os.path.isdir(program) else Path(program), ""
    files = find_source(f"{program}.__main__")
    return files[-1] if files else None
