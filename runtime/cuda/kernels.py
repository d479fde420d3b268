"""numba-cuda as fgc uses it: three ways to launch a kernel, whose machine code is kept in the per-user cache.

A function that takes constants and returns a kernel specialises it: loops of constant length are unrolled, and the
local arrays that they index become registers.
"""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba_cuda
from numba import config, cuda
from numba.core import caching

from fgc.base import cache, jit

F = TypeVar("F", bound=Callable[..., Any])

# The simulator makes a Python thread for each of a launch's, so there a few stride over all the work.
_SIMULATED = bool(config.ENABLE_CUDASIM)
THREADS, MOST_BLOCKS = (2, 2) if _SIMULATED else (128, 8192)
_REGISTERS = 2**16  # of a multiprocessor
MOST_TEAM = 1 if _SIMULATED else 32  # threads that can exchange registers: a warp, which the simulator lacks


def _compiled(body: Callable[..., Any], **options: object) -> Any:
    if _SIMULATED:
        return cuda.jit(body, device="device" in options)
    from fgc.runtime.cuda.narrowing import narrowed

    # `fastmath` gives float32 the hardware's exp, log and division. Unlike the CPU's, it leaves infinities alone.
    return cuda.jit(narrowed(body), fastmath=True, **options)


def function(body: F) -> F:
    """Compiles a function that only kernels call."""
    return cast(F, _compiled(body, device=True, forceinline=True))


class _Cache(caching.NullCache):  # type: ignore[misc]
    def __init__(self, *identity: object) -> None:
        self._identity = (*identity, numba_cuda.__version__)

    def _path(self, signature: object, context: Any) -> Path:
        return jit.code_path("gpu", self._identity, str(signature), context.codegen().magic_tuple())

    def load_overload(self, signature: object, context: Any) -> Any:
        content = cache.fetch(self._path(signature, context))
        return content and cuda.dispatcher._Kernel._rebuild(**pickle.loads(content))

    def save_overload(self, signature: object, kernel: Any) -> None:
        cache.store(self._path(signature, kernel.target_context), cuda.serialize.dumps(kernel._reduce_states()))


class GPUKernel:
    """What all kernels share: how they are compiled, cached and launched.

    `constants` tell apart the specialisations of one body. The fewer `registers` a thread may have, the more threads
    run at once to hide the memory's latency; but what does not fit in them goes to memory.
    """

    def __init__(self, body: Callable[..., None], *constants: object, registers: int = 64) -> None:
        self.identity = (body.__module__, body.__qualname__, constants)
        self.compiled = _compiled(self._whole(body), launch_bounds=(THREADS, _REGISTERS // THREADS // registers))
        self.compiled._cache = _Cache(*self.identity)
        self._configure = self._configured if _SIMULATED else functools.cache(self._configured)

    def _whole(self, body: Callable[..., None]) -> Callable[..., None]:
        return body

    def _configured(self, blocks: int) -> Any:
        with warnings.catch_warnings(action="ignore"):  # numba-cuda warns of a small grid
            return self.compiled[blocks, THREADS]

    def launch(self, blocks: int, *arguments: object) -> None:
        self._configure(max(min(blocks, MOST_BLOCKS), 1))(*arguments)


class Each(GPUKernel):
    """Makes `body(i, ...)` a call `(count, ...)`, which runs it for every i below the count, in no order."""

    def _whole(self, body: Callable[..., None]) -> Callable[..., None]:
        one = function(body)

        def stride(count: int, arguments: tuple[object, ...]) -> None:
            for i in range(cuda.grid(1), count, cuda.gridsize(1)):
                one(i, *arguments)

        return stride

    def __call__(self, count: int, *arguments: object) -> None:
        if count:
            self.launch(-(-int(count) // THREADS), int(count), arguments)


class Fixed(GPUKernel):
    """A kernel whose arguments always have the same types, so that a launch need not find them out.

    A call `(count, ...)` starts that many threads, or fewer that stride.
    """

    def __call__(self, count: int, *arguments: object) -> None:
        if not _SIMULATED:
            self._specialised(arguments)
        self.launch(-(-int(count) // THREADS), *arguments)

    def _specialised(self, arguments: tuple[object, ...]) -> Any:
        if not self.compiled.specialized:
            self.compiled.compile(tuple(map(self.compiled.typeof_pyval, arguments)))
            self.compiled._specialized = True
        return self.compiled.compile(())


class Cooperative(Fixed):
    """A kernel whose threads are all resident, so that they can `wait` for each other and make many sweeps."""

    def __call__(self, count: int, *arguments: object) -> None:
        resident = 1
        if not _SIMULATED:
            kernel = self._specialised(arguments)
            kernel.cooperative, resident = True, kernel.max_cooperative_grid_blocks(THREADS)
        self.launch(min(-(-int(count) // THREADS), resident), *arguments)


@function
def wait(barrier: Any) -> None:
    """Waits until all threads of a `Cooperative` kernel are here. `barrier` is one int64, which begins at 0.

    The blocks together add 2**30 to it. numba-cuda's `grid.sync()` does the same, but as a call that cannot be inlined,
    which costs the kernel two more instructions for every load.
    """
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        before = cuda.atomic.add(barrier, 0, 1 if cuda.blockIdx.x else 2**30 + 1 - cuda.gridDim.x)
        while (cuda.atomic.add(barrier, 0, 0) ^ before) & 2**30 == 0:
            pass
        cuda.threadfence()
    cuda.syncthreads()


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`, and at least 2."""
    return 1 << max(int(least) - 1, 1).bit_length()
