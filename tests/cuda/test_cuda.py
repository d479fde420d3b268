"""numba chooses between a GPU and its simulator when it is imported, so the kernels run in processes of their own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from places import ROOT

import fgc
from fgc.base.errors import OptionError

HERE = Path(__file__).parent
CHECKS = ("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "device_checks.py", HERE / "torch_checks.py")

needs_extra = pytest.mark.skipif(importlib.util.find_spec("numba_cuda") is None, reason="numba-cuda is not installed")


def python(*arguments, **environment):
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0", **environment}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_extra
def test_the_kernels_are_right_in_the_simulator_and_compile(tmp_path):
    python(*CHECKS, NUMBA_ENABLE_CUDASIM="1", FGC_TEST_LAUNCHES=str(tmp_path / "launches"))
    python(HERE / "compile_kernels.py", tmp_path / "launches")


@needs_extra
def test_the_kernels_are_right_on_a_gpu():
    if python("-c", "from numba import cuda; print(cuda.is_available())").strip() != "True":
        pytest.skip("there is no GPU")
    python(*CHECKS, HERE / "card_checks.py")


@needs_extra
def test_no_gpu_is_an_error():
    script = "import fgc.runtime.cuda\ntry: fgc.runtime.cuda.require_gpu()\nexcept fgc.Error as error: print(error)"
    assert "found no NVIDIA GPU" in python("-c", script, CUDA_VISIBLE_DEVICES="")


def test_a_missing_extra_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(OptionError, match=r"pip install .numba-cuda"):
        fgc.compile("var y: bool").given().marginals(device="cuda")


@pytest.mark.parametrize(
    ("query", "options"), [("top", {}), ("map", {"method": "graphcut"}), ("marginals", {"blocks": "trees"})]
)
def test_what_has_no_gpu_form_is_an_error(query, options):
    with pytest.raises(OptionError, match="no GPU form"):
        fgc.compile("var y: bool").given().plan(query, device="cuda", **options)
