"""numba-cuda as fgc uses it: launches, device memory, and arrays that come from the host or from other libraries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
from numba import config, cuda

from fgc.base.arrays import Array
from fgc.base.errors import LimitError, OptionError, amount
from fgc.runtime.core import refusals

F = TypeVar("F", bound=Callable[..., Any])
DeviceArray = Any

# The simulator makes a Python thread for each of a launch's, so there a few stride over all the work.
_SIMULATED = bool(config.ENABLE_CUDASIM)
THREADS = 2 if _SIMULATED else 256  # of a block
FEWEST_BLOCKS, MOST_BLOCKS = (1, 2) if _SIMULATED else (128, 4096)  # numba warns of a grid below 128


def function(body: F) -> F:
    """Called only from device code."""
    return cast(F, cuda.jit(device=True)(body))


class GPUKernel:
    """Launched with a number of blocks and of threads in each."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.compiled = cuda.jit(body)

    def launch(self, blocks: int, threads: int, *arguments: object) -> None:
        self.compiled[blocks, threads](*arguments)


class Each(GPUKernel):
    """Makes `body(i, ...)` a call `(count, ...)`, which runs it for every i below the count, in no order."""

    def __init__(self, body: Callable[..., None]) -> None:
        one = function(body)

        def stride(count: int, arguments: tuple[object, ...]) -> None:
            for i in range(cuda.grid(1), count, cuda.gridsize(1)):
                one(i, *arguments)

        super().__init__(stride)

    def __call__(self, count: int, *arguments: object) -> None:
        if count:
            self.launch(min(max(-(-int(count) // THREADS), FEWEST_BLOCKS), MOST_BLOCKS), THREADS, int(count), arguments)


def reserve(method: str, needed: float, memory: float) -> None:
    """Checks the bytes that an engine is about to allocate, against the `memory` option and the device."""
    refusals.reserve(method, needed, memory)
    free = cuda.current_context().get_memory_info().free
    if needed > free:
        raise LimitError(
            f"{method} needs {amount(needed)} on the GPU, which has {amount(free)} free",
            hint='free some of it, or set `device` to "cpu"',
        )


def upload(array: Array) -> DeviceArray:
    return cuda.to_device(np.ascontiguousarray(array))


def download(array: DeviceArray) -> Array:
    return cast(Array, array.copy_to_host())


def zeros(count: int, dtype: type = np.float64) -> DeviceArray:
    array = cuda.device_array(int(count), dtype)
    clear(count, array)
    return array


def resident(vector: Any) -> DeviceArray:
    """A float64 vector on the device: a copy of a numpy array, or a view of anything with the CUDA array interface."""
    if isinstance(vector, np.ndarray):
        reserve("a copy of the scores", 8.0 * vector.size, math.inf)
        return upload(vector.astype(np.float64, copy=False))
    view = vector if hasattr(vector, "__cuda_ndarray__") else cuda.as_cuda_array(vector)
    if view.dtype != np.float64 or len(view.shape) != 1:
        raise OptionError(f"a vector on the GPU must be float64 and have one axis, not {view.dtype} {view.shape}")
    return view


@contextmanager
def updating(vector: Any) -> Iterator[DeviceArray]:
    """The vector on the device. What kernels add to it is in the caller's array afterwards."""
    view = resident(vector)
    yield view
    if isinstance(vector, np.ndarray):
        vector[:] = download(view)
    cuda.synchronize()


def if_forbidding(theta: Any) -> Array:
    """theta on the host if it forbids anything, where a search for an allowed state needs it; or else no entries."""
    if isinstance(theta, np.ndarray):
        return theta if theta.min(initial=0) == -np.inf else np.zeros(0)
    view, found = resident(theta), zeros(1)
    _find_zero(view.size, view, found)
    return download(view) if download(found)[0] else np.zeros(0)


@Each
def clear(i: int, array: DeviceArray) -> None:
    array[i] = 0


@Each
def _find_zero(i: int, theta: DeviceArray, found: DeviceArray) -> None:
    if theta[i] == -math.inf:
        found[0] = 1
