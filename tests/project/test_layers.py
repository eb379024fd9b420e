"""The Python package's imports run one way, as docs/architecture.md says."""

import ast
import graphlib
from importlib.util import resolve_name

from harness import ROOT

SOURCE = ROOT / "shim" / "python"
# From the bottom up. The package's own modules stand on all of them.
LAYERS = """
_torch _basics _transport _distributed _state _data _snapshots _voting _checks _checkpoint _loop
_adapters
"""
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.glob("reknit/**/*.py")
}


def imports_of(path):
    package = ".".join(path.parent.relative_to(SOURCE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            inner = [f"{base}.{it.name}" for it in node.names]
            yield from filter(FILES.get, (name if name in FILES else base for name in inner))


def height(module):
    package, layers = f"{module}.".split(".")[1], LAYERS.split()
    return layers.index(package) if package in layers else len(layers)


def test_no_import_runs_upward_or_in_a_circle():
    graph = {module: set(imports_of(path)) for module, path in FILES.items()}
    assert "reknit._loop._step" in graph["reknit._job"]
    assert [(a, b) for a in graph for b in graph[a] if height(b) > height(a)] == []
    graphlib.TopologicalSorter(graph).prepare()
