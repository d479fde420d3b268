"""One query's options, threads and time.

`time` is spent by a count of work, in the seconds that one core is expected to take, so that neither the machine's
load nor its number of cores changes an answer. The clock is only a backstop.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from numba.core import event

from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.circuit import Circuit
from fgc.compiler.problem import TabularForm
from fgc.runtime.core.options import Options

BACKSTOP = 2.5  # times `time`, after the grace
GRACE = 3.0  # seconds
_ESS_PER_SECOND = 10_000
INSTANCE_SECONDS, _INSTANCE_BYTES = 1e-7, 32  # to ground one instance of a factor


class _Clock(event.Listener):  # type: ignore[misc]
    """A clock that stands still while a kernel compiles, so that a first run gives the answer of later ones."""

    def __init__(self) -> None:
        self._compiling, self._stopped_at, self._lost = 0, 0.0, 0.0

    def now(self) -> float:
        return self._stopped_at if self._compiling > 0 else time.monotonic() - self._lost

    def on_start(self, _: object) -> None:
        self._stopped_at = self.now()
        self._compiling += 1

    def on_end(self, _: object) -> None:
        self._lost = time.monotonic() - self._stopped_at
        self._compiling = max(self._compiling - 1, 0)


_clock = _Clock()
event.register("numba:compiler_lock", _clock)


class _Team(Team):
    def __init__(self, threads: int | None, seconds: float) -> None:
        super().__init__(threads)
        self._end = _clock.now() + seconds

    def late(self) -> bool:
        self.struck = self.struck or _clock.now() > self._end
        return self.struck


def _backstop(options: Options, seconds: float) -> float:
    counted = options.sweeps or options.iterations or options.method == "exact" or options.client is not None
    return math.inf if counted else GRACE + BACKSTOP * seconds


def most_instances(options: Options) -> float:
    """The most instances of one factor line that can be grounded within `memory` and before the clock strikes."""
    return min(max(options.memory, 2**24) / _INSTANCE_BYTES, _backstop(options, options.time) / INSTANCE_SECONDS)


class Budget:
    """`time` is for each of the `examples`. Without a `team` it makes one, which tells when the clock has struck."""

    def __init__(self, options: Options, team: Team | None = None, examples: int = 1) -> None:
        self.options, self.examples, self.began = options, max(examples, 1), time.perf_counter()
        self.left = options.time * self.examples
        self.tabular_forms: dict[Circuit, TabularForm | LimitError] = {}  # several methods may ask for one
        self.enough = _ESS_PER_SECOND * options.time  # the effective sample size at which a sampler stops early
        self.team = team or _Team(options.threads, _backstop(options, self.left))

    def spend(self, seconds: float) -> None:
        self.left = max(self.left - seconds, 0.0)

    def take(self) -> float:
        """All the time that is left."""
        seconds, self.left = self.left, 0.0
        return seconds

    @contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Within it only that share of the time is left. What it does not spend comes back."""
        held = (1 - share) * self.left
        self.left -= held
        try:
            yield
        finally:
            self.left += held

    def at_most(self, seconds: float) -> AbstractContextManager[None]:
        """Limits the budget to so many seconds, as `share` does to a fraction."""
        return self.share(seconds / self.left if seconds < self.left else 1.0)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within it, the time is that of one example."""
        kept, self.left, self.examples = self.examples, self.options.time, 1
        try:
            yield
        finally:
            self.examples = kept

    @contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        """Within it, those options have other values."""
        given, self.options = self.options, replace(self.options, **changes)
        try:
            yield
        finally:
            self.options = given
