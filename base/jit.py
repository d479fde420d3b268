"""numba as fgc uses it: kernels that release the GIL and keep their machine code in the per-user cache."""

from __future__ import annotations

import functools
import gc
import hashlib
import importlib
import inspect
import linecache
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy
from numba.core import caching, compiler, compiler_lock, serialize, targetconfig

from fgc.base import cache

F = TypeVar("F", bound=Callable[..., Any])

_VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, numpy.__version__, numba.config.BOUNDSCHECK)
_DISABLED = numba.config.DISABLE_JIT
_importing = threading.Lock()


@functools.cache
def _package_digest() -> str:
    """A digest of fgc's version and of all the source under its API: a kernel may take in a constant from any file."""
    digest = hashlib.sha256(sys.modules["fgc"].__version__.encode())
    for package in ("fgc.base", "fgc.compiler", "fgc.runtime"):
        for file in sorted(Path(inspect.getfile(importlib.import_module(package))).parent.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def code_path(name: str, *depends_on: object) -> Path:
    """Where a kernel's machine code is kept, for this fgc and these libraries."""
    return cache.entry(name, _package_digest(), _VERSIONS, *depends_on, ending=".bin")


class _Cache(caching.NullCache):  # type: ignore[misc]
    """One file for each compiled signature. numba's own cache shares an index file, and misses edits to callees."""

    def __init__(self, function: Callable[..., Any], allocates: bool) -> None:
        self.module, self.name, self.allocates = function.__module__, function.__name__, allocates

    def _path(self, signature: object, codegen: Any) -> Path:
        return code_path(self.name, self.module, str(signature), codegen.magic_tuple())

    def load_overload(self, signature: object, context: Any) -> Any:
        content = cache.fetch(self._path(signature, context.codegen()))
        if content is None:
            return None
        if self.allocates:  # this starts numba's allocator; it also imports every lowering and SciPy, which is slow
            context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: object, result: Any) -> None:
        cache.store(self._path(signature, result.codegen), serialize.dumps(result._reduce()))

    def enable(self) -> None:
        pass


@contextmanager
def _uncollected() -> Iterator[None]:
    """A module's instructions all live until it is compiled, and would set off searches of the whole heap."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class _OnePass(compiler.CompilerBase):  # type: ignore[misc]
    """numba's compiler, with `one_pass` for its front end."""

    emitted = False

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        from fgc.base import pipeline

        state = self.state
        with targetconfig.ConfigStack().enter(state.flags.copy()), _uncollected():
            return pipeline.compiled(function, tuple(state.args), state.targetctx, state.flags, emitted=self.emitted)


class _Emitted(_OnePass):
    emitted = True


@contextmanager
def _enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for stepping through one's own code. fgc's kernels use vectors that Python cannot run."""
    with compiler_lock.global_compiler_lock:
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


def _decorator(front_end: type, *, cached: bool, **options: object) -> Callable[[F], F]:
    options["pipeline_class"] = compiler.Compiler if numba.config.BOUNDSCHECK else front_end

    def decorate(function: F) -> F:
        with _enabled() if _DISABLED else nullcontext():
            compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        if _DISABLED:
            compiled.compile = _enabled()(compiled.compile)
        # numba would compile a callee once more for each integer literal that it is called with.
        template = compiled.get_call_template
        compiled.get_call_template = lambda args, kws: template(tuple(map(numba.types.unliteral, args)), kws)
        if cached:
            compiled._cache = _Cache(function, allocates=options.get("_nrt", True) is True)
        return cast(F, compiled)

    return decorate


def kernel(function: F) -> F:
    """Called from Python. It cannot allocate, so it counts no references and compiles sooner."""
    return _decorator(_OnePass, cached=True, _nrt=False)(function)


def emitted_kernel(function: F) -> F:
    """A `kernel` whose pointers lie in separate regions, and whose loops LLVM unrolls only if they are short."""
    return _decorator(_Emitted, cached=True, _nrt=False)(function)


def allocating_kernel(function: F) -> F:
    """Called from Python, and may create arrays. numba's own front end compiles it, so it can call no `kernel`."""
    return _decorator(compiler.Compiler, cached=True)(function)


def inline(function: F) -> F:
    """Called only from kernels, into which LLVM copies it."""
    return _decorator(_OnePass, cached=False, _nrt=False, forceinline=True, no_cpython_wrapper=True)(function)


def module_path(source: str) -> Path:
    return cache.entry("model", source, ending=".py")


def load(source: str) -> ModuleType:
    """Imports emitted source, and leaves it in the cache for people and tracebacks to read."""
    path = module_path(source)
    with _importing:
        if path.stem not in sys.modules:
            cache.write(path, source.encode())
            linecache.cache[str(path)] = (len(source), None, source.splitlines(keepends=True), str(path))
            module = ModuleType(path.stem)
            module.__file__ = str(path)
            exec(compile(source, path, "exec"), vars(module))
            sys.modules[path.stem] = module
        return sys.modules[path.stem]
