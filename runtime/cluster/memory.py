"""A worker's memory while it holds a share.

Every iteration needs the whole share. So spilling it (at 70% of the worker's limit) only has it grounded again and
again, and pausing (at 80%) waits for memory that is never freed. Both are off for as long as anything is kept. The
nanny still restarts a worker at 95%.
"""

from __future__ import annotations

import ctypes
import gc
import os
import platform
import threading
import weakref
from typing import Any

_DASKS_TRIMMING = "65536"
_MALLOPT = {-3: 32 << 20, -1: 64 << 20}  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
_THRESHOLDS = ("memory_spill_fraction", "memory_pause_fraction")

_lock = threading.Lock()
_pinned: dict[str, tuple[int, list[Any]]] = {}  # by worker: how many things it holds, and its own thresholds


def pin(holder: object) -> None:
    """Keeps the worker that runs this task from spilling and pausing, until the holder is gone."""
    from distributed import get_worker

    try:
        worker = get_worker()
    except ValueError:
        return
    manager = worker.memory_manager
    with _lock:
        count, own = _pinned.get(worker.id) or (0, [getattr(manager, name) for name in _THRESHOLDS])
        _pinned[worker.id] = count + 1, own
        manager.memory_spill_fraction = False
        # Not False: a worker that has just paused would then never resume.
        manager.memory_pause_fraction = float("inf")
    weakref.finalize(holder, worker.loop.add_callback, _unpin, worker).atexit = False


def _unpin(worker: Any) -> None:
    """Releases one holder's pin on a worker.

    It runs on the worker's event loop, once the holder's memory has been freed.
    """
    with _lock:
        count, own = _pinned.pop(worker.id)
        if count > 1:
            _pinned[worker.id] = count - 1, own
            return
        for name, value in zip(_THRESHOLDS, own, strict=True):
            setattr(worker.memory_manager, name, value)
    limit = worker.memory_manager.memory_limit
    if limit and worker.monitor.get_process_memory() > limit / 2:  # or it might pause over what is free already
        gc.collect()
        if _has_glibc():
            ctypes.CDLL(None).malloc_trim(0)


def keep_freed() -> None:
    """Dask has glibc give every large array back at once, and faulting them in again makes a gradient 60% slower.

    This sets the thresholds that glibc reaches by itself. One that the user chose is left alone.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASKS_TRIMMING and _has_glibc():
        for parameter, size in _MALLOPT.items():
            ctypes.CDLL(None).mallopt(parameter, size)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
