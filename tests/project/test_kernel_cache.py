"""The cache under faults. Each run is a process of its own, with one emitted kernel to compile or to load."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fgc
from fgc.base import cache, jit

SCRIPT = """
import sys, fgc
from fgc.base import jit
from fgc.runtime.core.options import Options
{before}
model = fgc.compile("var y[3]: 4\\nfactor for i: (i + 1) * y[i]")
print(model.given()._grounded().problem(Options()).theta.sum())
print(sum(model._compiled.module.fill_0.stats.cache_hits.values()))
"""


def start(folder, before="", **environment):
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    environment |= {"FGC_CACHE_DIR": str(folder)}
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def loaded_from_cache(process):
    total, hits = process.communicate()[0].split()
    assert (process.returncode, float(total)) == (0, 36.0)
    return hits == "1"


def test_eight_processes_share_an_empty_cache_and_damage_is_mended(tmp_path):
    for process in [start(tmp_path) for _ in range(8)]:
        loaded_from_cache(process)
    assert loaded_from_cache(start(tmp_path))
    assert "def fill_0" in next(tmp_path.glob("*.py")).read_text()
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert not loaded_from_cache(start(tmp_path))
    assert loaded_from_cache(start(tmp_path))
    assert "def fill_0" in next(tmp_path.glob("*.py")).read_text()
    assert not loaded_from_cache(start(tmp_path, "jit._VERSIONS += ('another numba',)"))


def test_another_version_or_an_edit_anywhere_compiles_again(tmp_path):
    source = Path(fgc.__file__).parent
    shutil.copytree(source, tmp_path / "fgc", ignore=shutil.ignore_patterns("__pycache__"))

    def loaded(before=""):
        return loaded_from_cache(start(tmp_path / "cache", before, PYTHONPATH=str(tmp_path)))

    assert [loaded(), loaded(), loaded("fgc.__version__ = '9'")] == [False, True, False]
    with open(tmp_path / "fgc/runtime/exact/shuffle.py", "a") as file:
        file.write("WIDTH = 4\n")
    assert not loaded()


def test_a_warm_start_loads_no_lowering_and_numba_may_be_disabled(tmp_path):
    assert not loaded_from_cache(start(tmp_path, NUMBA_DISABLE_JIT="1"))
    check = "import atexit, os; atexit.register(lambda: os._exit('numba.np.arraymath' in sys.modules))"
    assert loaded_from_cache(start(tmp_path, check, PYTHONUNBUFFERED="1"))


def test_a_kill_while_compiling_leaves_nothing_stale(tmp_path):
    process = start(tmp_path)
    while not list(tmp_path.glob("fgc_*.py")) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    loaded_from_cache(start(tmp_path))


@pytest.mark.parametrize("fault", ["unwritable", "full"])
def test_a_useless_folder_only_costs_time(tmp_path, fault):
    (tmp_path / "file").touch()
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    process = start(tmp_path / "file" / "cache") if fault == "unwritable" else start(tmp_path / "cache", full)
    assert not loaded_from_cache(process)
    assert not list(tmp_path.glob("cache/*"))


def test_the_cache_is_trimmed_from_its_oldest_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("FGC_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not ours")
    entries = [cache.entry("kernel", age, ending=".bin") for age in range(4)]
    for age, entry in enumerate(entries):
        cache.write(entry, bytes(100))
        os.utime(entry, (1000 - age, 1000 - age))
    cache.trim(250)
    assert [entry.exists() for entry in entries] == [True, True, False, False]
    cache.trim(0)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_new_data_sizes_and_constants_compile_nothing():
    text = "size h, w, K\nconst J = 0.8\ndata U[h, w, K]: real\nvar y[h, w]: K\n"
    text += "factor for i, j: U[i, j, y[i, j]]\nfactor for i, j: J * (y[i, j] == y[i+1, j])"
    frozen = np.ones((2, 2, 9), np.float32).T.copy().T
    frozen.flags.writeable = False
    for coupling, scores in ((0.5, np.ones((2, 3, 2))), (2, np.ones((4, 1, 3), int)), (-1.5, frozen)):
        model = fgc.compile(text, consts={"J": coupling})
        model.given(U=scores).entropy()
        assert model.code() == fgc.compile(text).code()
    module = jit.load(model.code())
    assert [len(kernel.signatures) for kernel in (module.fill_0, module.fill_1)] == [1, 1]
