"""Device memory, and arrays that come to it from the host or from other libraries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numba import cuda

from fgc.base.arrays import Array, Reals
from fgc.base.errors import LimitError, OptionError, amount
from fgc.runtime.core import refusals
from fgc.runtime.cuda.kernels import Each

DeviceArray = Any
_MOST_ENTRIES = 2**31 - 2**24  # of one array: kernels index with 32 bits, and step past its end


def reserve(method: str, needed: float, memory: float, entries: float = 0) -> None:
    """Checks what an engine is about to allocate: its bytes, and the entries of its longest array."""
    refusals.reserve(method, needed, memory)
    free = cuda.current_context().get_memory_info().free
    if needed > free:
        raise LimitError(
            f"{method} needs {amount(needed)} on the GPU, which has {amount(free)} free",
            hint='free some of it, or set `device` to "cpu"',
        )
    if entries > _MOST_ENTRIES:
        raise LimitError(
            f"{method} needs an array of {entries:,.0f} entries, and on a GPU the limit is {_MOST_ENTRIES:,}",
            hint='set `device` to "cpu"',
        )


def upload(array: Array, dtype: type | None = None) -> DeviceArray:
    return cuda.to_device(np.ascontiguousarray(array, dtype))


def download(array: DeviceArray) -> Array:
    return cast(Array, array.copy_to_host())


def empty(count: int, dtype: type = np.float64) -> DeviceArray:
    return cuda.device_array(int(count), dtype)


def full(count: int, value: float, dtype: type = np.float64) -> DeviceArray:
    array = empty(count, dtype)
    _fill(count, array, dtype(value))
    return array


def zeros(count: int, dtype: type = np.float64) -> DeviceArray:
    return full(count, 0, dtype)


def converted(array: DeviceArray, dtype: type) -> DeviceArray:
    """The array itself if it has that type, or else a copy that has."""
    if array.dtype == dtype:
        return array
    copy = empty(array.size, dtype)
    _copy(array.size, array, copy)
    return copy


def resident(vector: Any) -> DeviceArray:
    """A float64 vector on the device: a copy of a numpy array, or a view of anything with the CUDA array interface."""
    if isinstance(vector, np.ndarray):
        reserve("a copy of the scores", 8.0 * vector.size, math.inf, vector.size)
        return upload(vector, np.float64)
    view = vector if hasattr(vector, "__cuda_ndarray__") else cuda.as_cuda_array(vector)
    if view.dtype != np.float64 or len(view.shape) != 1 or not view.is_c_contiguous():
        raise OptionError(f"a vector on the GPU must be float64, contiguous and of one axis: {view.dtype} {view.shape}")
    return view


def on_host(vector: Any) -> Reals:
    return vector if isinstance(vector, np.ndarray) else download(resident(vector))


@contextmanager
def updating(vector: Any) -> Iterator[DeviceArray]:
    """The vector on the device. What kernels add to it is in the caller's array afterwards."""
    view = resident(vector)
    yield view
    if isinstance(vector, np.ndarray):
        vector[:] = download(view)
    cuda.synchronize()


def if_forbidding(theta: Any) -> Reals:
    """theta on the host if it forbids anything, where a search for an allowed state needs it; or else no entries."""
    if isinstance(theta, np.ndarray):
        return theta if theta.min(initial=0) == -np.inf else np.zeros(0)
    view, found = resident(theta), zeros(1)
    _find_zero(view.size, view, found)
    return download(view) if download(found)[0] else np.zeros(0)


@Each
def _fill(i: int, array: DeviceArray, value: float) -> None:
    array[i] = value


@Each
def _copy(i: int, source: DeviceArray, target: DeviceArray) -> None:
    target[i] = source[i]


@Each
def _find_zero(i: int, theta: DeviceArray, found: DeviceArray) -> None:
    if theta[i] == -math.inf:
        found[0] = 1
