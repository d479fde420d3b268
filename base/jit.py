"""numba as fgc uses it: kernels that release the GIL and keep their machine code in the per-user cache."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import llvmlite
import numba
import numpy
from numba.core import caching, compiler, serialize

from fgc.base import cache

F = TypeVar("F", bound=Callable[..., Any])

_VERSIONS = (sys.version, numba.__version__, llvmlite.__version__, numpy.__version__, numba.config.BOUNDSCHECK)
_EMITTED = "fgc_model_"
_importing = threading.Lock()


@functools.cache
def _stamp(module: str) -> str:
    """A digest of a module's source and of the fgc modules that it names, since their code is compiled into its own."""
    seen, waiting = {module, __name__}, [module]
    while waiting:
        for value in list(vars(sys.modules[waiting.pop()]).values()):
            name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            compiled_in = isinstance(value, ModuleType) or hasattr(value, "py_func") or name == "fgc.base.simd"
            if compiled_in and isinstance(name, str) and name.startswith("fgc.") and name not in seen:
                seen.add(name)
                waiting.append(name)
    files = [inspect.getfile(sys.modules[name]) for name in sorted(seen) if not name.startswith(_EMITTED)]
    return hashlib.sha256(b"".join([module.encode(), *(Path(file).read_bytes() for file in files)])).hexdigest()


class _Cache(caching.NullCache):  # type: ignore[misc]
    """One file for each compiled signature. numba's own cache shares an index file, and misses edits to callees."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.module, self.name = function.__module__, function.__name__

    def _path(self, signature: object, codegen: Any) -> Path:
        depends_on = (_stamp(self.module), _VERSIONS, str(signature), codegen.magic_tuple())
        return cache.entry(self.name, *depends_on, ending=".bin")

    def load_overload(self, signature: object, context: Any) -> Any:
        content = cache.fetch(self._path(signature, context.codegen()))
        if content is None:
            return None
        context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: object, result: Any) -> None:
        cache.store(self._path(signature, result.codegen), serialize.dumps(result._reduce()))

    def enable(self) -> None:
        pass


def _decorator(*, cached: bool, **options: object) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        # numba would compile a callee once more for each integer literal that it is called with.
        template = compiled.get_call_template
        compiled.get_call_template = lambda args, kws: template(tuple(map(numba.types.unliteral, args)), kws)
        if cached:
            compiled._cache = _Cache(function)
        return cast(F, compiled)

    return decorate


def kernel(function: F) -> F:
    """Called from Python. It cannot allocate, so it counts no references and compiles sooner."""
    return _decorator(cached=True, _nrt=False)(function)


def allocating_kernel(function: F) -> F:
    """Called from Python, and may create arrays."""
    return _decorator(cached=True)(function)


def inline(function: F) -> F:
    """Called only from kernels, into which LLVM copies it."""
    return _decorator(cached=False, _nrt=False, forceinline=True, no_cpython_wrapper=True)(function)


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
