"""Kernels for NVIDIA GPUs, through numba-cuda. Each has the interface of its CPU twin, and reads the same tables."""

from __future__ import annotations

import importlib.util

from fgc.base.errors import OptionError
from fgc.base.extras import how_to_install


def require_gpu() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise OptionError('`device="cuda"` needs numba-cuda', hint=how_to_install("cuda"))
    from numba import cuda

    if not cuda.is_available():
        raise OptionError('`device="cuda"` found no NVIDIA GPU with a working driver', hint='set `device` to "cpu"')
