"""The threads, the clock and the progress bar of one job.

Work is cut into pieces that do not depend on the number of threads, and results are combined in the pieces' order, so
an answer is the same on any number of them. Threads live for one `map`, which makes it safe after a fork.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from fgc.base.arrays import Bytes
from fgc.base.errors import LimitError

T = TypeVar("T")
R = TypeVar("R")

_BRIEF = 3e-4  # seconds: less than it takes to start threads
_PATIENCE = 0.5  # seconds that Ctrl-C may have to wait
_GLANCE = 0.02  # seconds between looks at the clock; less than `map` waits for a piece that was interrupted


def all_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _relay_interrupts() -> None:
    from fgc.base import interrupts  # late, since it imports numba

    interrupts.relay()


class Team:
    def __init__(self, threads: int | None = None, seconds: float = math.inf) -> None:
        _relay_interrupts()
        self._threads = threads
        self.deadline = time.monotonic() + seconds
        self.struck = False  # whether `late` ever cut work short
        self.stop = np.zeros(1, np.uint8)  # raised on Ctrl-C: a long kernel polls it with `simd.stopped`, and returns

    @property
    def threads(self) -> int:
        self._threads = self._threads or all_cores()
        return self._threads

    def late(self) -> bool:
        """Asked between pieces of work that the clock may bound."""
        self.struck = self.struck or time.monotonic() > self.deadline
        return self.struck

    @contextmanager
    def bounding(self) -> Iterator[Bytes]:
        """A flag like `stop`, which the clock raises too. It is for a kernel whose work cannot be counted ahead."""
        flag, ended = np.zeros(1, np.uint8), threading.Event()

        def watch() -> None:
            while not (flag[0] or ended.wait(_GLANCE)):
                flag[0] = self.stop[0] or self.late()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield flag
        finally:
            ended.set()

    def map(self, function: Callable[[T], R], pieces: Iterable[T], seconds: float = math.inf) -> list[R]:
        """`function` of each piece. `seconds` is a rough bound on all of them together.

        Python cannot take Ctrl-C on a thread that is inside a kernel, so long work runs beside the calling thread.
        """
        pieces = list(pieces)
        threads = min(self.threads, len(pieces)) if len(pieces) > 1 else 1
        if not pieces or seconds < (_BRIEF if threads > 1 else _PATIENCE):
            return list(map(function, pieces))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(threads) as pool:
            try:
                try:
                    results = pool.map(function, pieces)
                except RuntimeError:
                    raise LimitError(f"{threads} threads cannot be started", hint="lower `threads`") from None
                return list(results)
            except BaseException:
                self.stop[0] = 1
                pool.shutdown(cancel_futures=True)
                self.stop[0] = 0
                raise


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. A bar appears after a second, and only if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount, note="": None
        return
    from tqdm import tqdm

    shape = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}" if total else "{desc}: {n} [{elapsed}{postfix}]"
    with tqdm(desc=label, total=total, delay=1, leave=False, bar_format=shape) as bar:

        def advance(amount: float, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(amount)

        yield advance
