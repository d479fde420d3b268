import ast
import subprocess
import sys
import tomllib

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
