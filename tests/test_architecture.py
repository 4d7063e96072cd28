"""The import structure of the package, from its source."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import exjax

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "exjax"


def list_imports(path):
    """Returns the absolute name of everything that a file imports, in functions too."""
    package = ".".join(path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def build_import_graph():
    """Maps each package or top-level module to those that it imports, with one importing file.

    `import exjax` adds no edge, since the root module imports nothing until a name is used.
    """
    graph = {}
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        importer = relative_path.parts[0].removesuffix(".py")
        for name in list_imports(path):
            root, _, submodule = name.partition(".")
            imported = submodule.partition(".")[0]
            if root == "exjax" and imported not in ("", importer):
                graph.setdefault(importer, {})[imported] = relative_path
    return graph


def test_packages_have_no_import_cycle():
    graph = build_import_graph()
    assert "runs" in graph["cli"]  # cli.py imports it only inside functions.
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        edges = zip(cycle[1:], cycle[:-1], strict=True)
        pytest.fail(
            "; ".join(f"{graph[first][second]} imports {second}" for first, second in edges)
        )


def test_functional_is_a_lazy_attribute(monkeypatch):
    expected = importlib.import_module("exjax.functional")
    monkeypatch.delitem(vars(exjax), "functional")  # The import binds it as a side effect.
    assert exjax.functional is expected


def test_package_does_not_import_unittest_mock():
    importers = [
        path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(name.partition(".")[0] in ("unittest", "mock") for name in list_imports(path))
    ]
    assert importers == []
