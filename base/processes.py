"""Many jobs that are mostly Python, such as small fits, on all cores. Threads would wait for each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from fgc.base.team import all_cores, progress

T = TypeVar("T")
R = TypeVar("R")

_START_SECONDS = 4.0  # of a process, until it has loaded its kernels


def spread(function: Callable[[T], R], jobs: Sequence[T], cores: int | None, label: str) -> list[R]:
    """`function` of each job, with a progress bar. All must pickle, and no result may depend on where it is worked out.

    Jobs run here until their pace shows that processes would pay for their start.
    """
    cores, found = cores or all_cores(), list[R]()
    with progress(label, len(jobs)) as advance:
        began = None  # after the first job, which compiles
        while (left := len(jobs) - len(found)) and not (began and _pays(began, len(found) - 1, left, cores)):
            found.append(function(jobs[len(found)]))
            began = began or time.perf_counter()
            advance(1)
        if left:
            from joblib import Parallel, delayed

            for result in Parallel(min(cores, left), return_as="generator")(map(delayed(function), jobs[-left:])):
                found.append(result)
                advance(1)
    return found


def _pays(began: float, done: int, left: int, cores: int) -> bool:
    """Whether, at the pace so far, processes would save more than their start takes."""
    return done > 0 and (time.perf_counter() - began) / done * (left - left / min(cores, left)) > _START_SECONDS
