"""What Dask runs on a worker. The scheduler imports this too, so it imports little.

A task is a pickled function and its inputs, and depends on nothing else. Dask may therefore run it again anywhere.
"""

from __future__ import annotations

import importlib
import pickle
import threading
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from fgc.base.arrays import Bytes
from fgc.base.errors import ConvergenceWarning, ModelWarning, OptionError
from fgc.runtime.cluster import memory

PREFIX = "fgc-"  # of the keys of our tasks

_recording = threading.Lock()  # a process has one set of warning filters


def version() -> str:
    return str(importlib.import_module("fgc").__version__)


def other_version(worker: str, found: str | None, wanted: str) -> OptionError:
    return OptionError(
        f"{worker} has {f'fgc {found}' if found else 'no fgc'}, and this process has fgc {wanted}",
        hint=f'on every worker, in a clone of fgc {wanted}: pip install ".[dask]"',
    )


def run(wanted: str, function: Bytes, *inputs: Any) -> Any:
    """The version is checked each time, since workers may join at any."""
    if version() != wanted:
        raise other_version("a worker", version(), wanted)
    return pickle.loads(function.data)(*(each.value if isinstance(each, Resident) else each for each in inputs))


def answer(*task: Any) -> bytes:
    """(its result, its warnings) as one pickle: Dask would send each of many small arrays apart."""
    with _recording, warnings.catch_warnings(record=True) as caught:
        for category in (ConvergenceWarning, ModelWarning):
            warnings.simplefilter("always", category)
        return pickle.dumps((run(*task), [(str(each.message), each.category) for each in caught]), 5)


def same(value: Any) -> Any:
    return value


def unblock(dask_scheduler: Any) -> list[tuple[str, int, int]]:
    """On the scheduler: starts our tasks that can run, and lists the paused workers that hold up the others.

    Each is (address, memory in use, limit). Dask never offers a new worker a task that was left without any, if the
    task prefers one that has died.
    """
    scheduler, running = dask_scheduler, dask_scheduler.running
    if running and (waiting := _ours(scheduler.unrunnable)):
        scheduler.transitions(dict.fromkeys(waiting, "processing"), stimulus_id=f"{PREFIX}unblock")
    return [
        (worker.address, worker.metrics["memory"], worker.memory_limit)
        for worker in scheduler.workers.values()
        if worker.status.name == "paused" and not worker.executing and (not running or _ours(worker.processing))
    ]


def _ours(tasks: Iterable[Any]) -> list[str]:
    return [task.key for task in tasks if str(task.key).startswith(PREFIX)]


class Resident:
    """A task's result, made when it is first needed. It need not pickle: moved or spilled, it is made anew."""

    def __init__(self, *task: Any) -> None:
        self._task = task

    @cached_property
    def value(self) -> Any:
        memory.pin(self)
        return run(*self._task)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Resident, self._task
