"""Compiles every kernel to PTX, which takes no GPU, for the arguments that device_checks.py launched it with."""

import importlib
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
from numba import cuda
from numba.cuda import dispatcher

from fgc.runtime.cuda.kernels import GPUKernel

CAPABILITY = (8, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)  # asked by device functions

launches = pickle.loads(Path(sys.argv[1]).read_bytes())
compiled = set()
for (module, name, constants), arguments in {key[:2]: (key, value) for key, value in launches.items()}.values():
    kernel = getattr(importlib.import_module(module), name.partition(".")[0])
    kernel = kernel(*constants) if constants else kernel
    ptx, _ = cuda.compile_ptx(kernel.compiled.py_func, tuple(numba.typeof(arguments)), cc=CAPABILITY, fastmath=True)
    assert ".entry" in ptx
    compiled.add(kernel)
for module in {module for module, _, _ in launches}:
    for name, value in vars(sys.modules[module]).items():
        assert not isinstance(value, GPUKernel) or value in compiled, f"no check launches {module}.{name}"
