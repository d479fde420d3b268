"""What a constraint's algorithm is asked: queries on a matrix of log weights, with a row for each of its terms."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Protocol

import numpy as np

from fgc.base.arrays import AnyIntegers, Bytes, Integers32, Reals, Unsigned64
from fgc.runtime.exact.structures import charts
from fgc.runtime.exact.structures.charts import BEST, LOGS, SCALED, Chart

Work = Literal["sums", "best", "max_marginals"]

_SECONDS_PER_PRODUCT, _SECONDS_PER_STEP = 1e-9, 2e-8  # inside and outside


class Structure(Protocol):
    """A distribution over one column for each row of `w[rows, columns]`.

    `stop` is a team's flag, and `random` one stream.
    """

    rows: int
    columns: int

    def cost(self, work: Work) -> tuple[float, float]:
        """(seconds, bytes); for sums, those of the marginals."""

    def log_z(self, w: Reals, stop: Bytes) -> float: ...

    def marginals(self, w: Reals, stop: Bytes) -> tuple[float, Reals] | None:
        """(log Z, like w). This and the rest give None if no choice is allowed."""

    def covariances(self, w: Reals, direction: Reals, stop: Bytes) -> tuple[float, Reals, Reals] | None:
        """(the mean of the direction, the marginals, their derivative along it)."""

    def best(self, w: Reals, stop: Bytes) -> AnyIntegers | None:
        """[rows]: the columns of the best choice."""

    def max_marginals(self, w: Reals, stop: Bytes) -> Reals | None:
        """The best score of a choice with each cell, laid out like w."""

    def draws(self, w: Reals, count: int, random: Unsigned64, stop: Bytes) -> tuple[float, AnyIntegers] | None:
        """(log Z, the columns [count, rows])."""


class _Inside(NamedTuple):
    total: float  # log Z
    value: Reals
    semiring: int


class Charted(ABC):
    """A `Structure` whose Z is that of a chart, with the cells as its inputs."""

    def __init__(self, rows: int, columns: int, *, products: float, steps: float, items: float) -> None:
        self.rows, self.columns = rows, columns
        self._cost = _SECONDS_PER_PRODUCT * products + _SECONDS_PER_STEP * steps, 48 * steps + 32 * items

    def cost(self, work: Work) -> tuple[float, float]:
        return self._cost

    @property
    @abstractmethod
    def chart(self) -> Chart: ...

    def _inside(self, w: Reals, semiring: int, stop: Bytes) -> _Inside | None:
        """None if Z is zero. What SCALED cannot hold is done in LOGS."""
        chart = self.chart
        total = charts.inside(chart.steps, w, chart.ones, chart.goals, value := np.empty(chart.size), semiring, stop)
        if semiring == SCALED and math.isnan(total):
            return self._inside(w, LOGS, stop)
        return _Inside(total, value, semiring) if total > -math.inf else None

    def _outside(self, found: _Inside) -> Reals:
        belief = np.empty(self.chart.size)
        charts.outside(self.chart.steps, self.chart.goals, found.value, found.semiring, self.chart.room(), belief)
        return belief

    def _cells(self, items: Reals) -> Reals:
        return items[: self.rows * self.columns].reshape(self.rows, self.columns)

    def log_z(self, w: Reals, stop: Bytes) -> float:
        found = self._inside(w, SCALED, stop)
        return found.total if found else -math.inf

    def marginals(self, w: Reals, stop: Bytes) -> tuple[float, Reals] | None:
        found = self._inside(w, SCALED, stop)
        return (found.total, self._cells(self._outside(found))) if found else None

    def max_marginals(self, w: Reals, stop: Bytes) -> Reals | None:
        found = self._inside(w, BEST, stop)
        return self._cells(self._outside(found)) if found else None

    def covariances(self, w: Reals, direction: Reals, stop: Bytes) -> tuple[float, Reals, Reals] | None:
        if not (found := self._inside(w, LOGS, stop)):
            return None
        belief, (mean, covariance) = self._outside(found), np.zeros((2, self.chart.size))
        mean[: w.size] = direction.ravel()
        charts.covariances(self.chart.steps, found.value, belief, self.chart.room(), mean, covariance)
        return mean[-self.chart.goals :].sum(), self._cells(belief), self._cells(covariance)

    def best(self, w: Reals, stop: Bytes) -> Integers32 | None:
        found = self._inside(w, BEST, stop)
        return self._derived(found.value, 1, np.zeros(1, np.uint64), best=True)[0] if found else None

    def draws(self, w: Reals, count: int, random: Unsigned64, stop: Bytes) -> tuple[float, Integers32] | None:
        found = self._inside(w, LOGS, stop)
        return (found.total, self._derived(found.value, count, random, best=False)) if found else None

    def _derived(self, value: Reals, count: int, random: Unsigned64, *, best: bool) -> Integers32:
        chart, chosen = self.chart, np.empty((count, self.rows), np.int32)
        stack = np.empty(len(chart.steps) + 1, np.int64)
        charts.derive(chart.steps, chart.writer, self.columns, value, best, chart.room(), random, stack, chosen)
        return chosen
