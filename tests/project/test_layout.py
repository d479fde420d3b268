import ast
import subprocess
import sys
import tomllib
from functools import cache

import networkx as nx
import pytest
from places import ROOT

LAYERS = ["base", "grammar", "compiler", "runtime", "api"]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_is_in_the_wheel():
    found = {
        ".".join([name, *init.parent.relative_to(ROOT / folder).parts])
        for name, folder in SETUP["package-dir"].items()
        for init in (ROOT / folder).rglob("*.py")
    }
    assert found == set(SETUP["packages"])


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_only_go_down(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    upward = [
        (path.name, name)
        for path in (ROOT / layer).rglob("*.py")
        for name in imports(path)
        if name.split(".")[0] == "fgc" and [*name.split("."), ""][1] not in allowed
    ]
    assert upward == []


@cache
def import_graph():
    """Between modules, with imports inside functions and those for type checking alone."""
    paths = {
        ".".join([name, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for name, folder in SETUP["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    named = ((module, name) for module, path in paths.items() for name in imports(path))
    edges = ((module, name if name in paths else name.rpartition(".")[0]) for module, name in named)
    return nx.DiGraph((a, b) for a, b in edges if b in paths and b not in (a, "fgc")), paths


def circles(graph):
    return [sorted(part) for part in nx.strongly_connected_components(graph) if len(part) > 1]


@pytest.mark.parametrize("folder", ["api", "compiler/checker"])
def test_no_files_import_each_other_in_a_circle(folder):
    graph, paths = import_graph()
    assert circles(graph.subgraph(module for module in paths if ROOT / folder in paths[module].parents)) == []


def test_no_packages_import_each_other_in_a_circle():
    """A file directly in runtime/, compiler/ or api/ counts as a package of its own."""
    graph, paths = import_graph()

    def package(module):
        folder = paths[module].relative_to(ROOT).parts[:-1]
        return "/".join(folder) if len(folder) > 1 else module

    assert circles(nx.DiGraph((package(a), package(b)) for a, b in graph.edges)) == []


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import fgc", {"numpy", "lark"}),
        ("from fgc.cli import main; main(['check', 'examples/rain.fg'])", {"numba", "networkx", "scipy"}),
    ],
)
def test_start_up_imports_only_what_it_needs(code, unwanted):
    listing = f"{code}; import sys; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", listing], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not unwanted & set(done.stdout.split())


def test_a_warm_run_of_a_chain_imports_neither_networkx_nor_an_engine_of_the_ground():
    code = "from fgc.cli import main; main(['run', 'examples/rain.fg']); import sys; print(*sys.modules)"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"networkx", "fgc.runtime.exact.select"} & set(done.stdout.split())
