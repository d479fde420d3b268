"""What a constraint's algorithm is asked: queries on a matrix of log weights, with a row for each of its terms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal, Protocol

import numpy as np

from fgc.base.arrays import Array
from fgc.runtime.exact.structures import charts
from fgc.runtime.exact.structures.charts import Chart

Work = Literal["sums", "best", "max_marginals"]

_SECONDS_PER_PRODUCT, _SECONDS_PER_STEP = 2e-9, 5e-8  # inside and outside


class Structure(Protocol):
    """A distribution over one column for each row of `w[rows, columns]`.

    `stop` is a team's flag, and `random` one stream.
    """

    rows: int
    columns: int

    def cost(self, work: Work) -> tuple[float, float]:
        """(seconds, bytes); for sums, those of the marginals."""

    def log_z(self, w: Array, stop: Array) -> float: ...

    def marginals(self, w: Array, stop: Array) -> tuple[float, Array] | None:
        """(log Z, like w). This and the rest give None if no choice is allowed."""

    def best(self, w: Array, stop: Array) -> Array | None:
        """[rows]: the columns of the best choice."""

    def max_marginals(self, w: Array, stop: Array) -> Array | None:
        """Like w: the best score of a choice with that cell."""

    def draws(self, w: Array, count: int, random: Array, stop: Array) -> tuple[float, Array] | None:
        """(log Z, the columns [count, rows])."""


class Charted(ABC):
    """A `Structure` whose Z is the goal of a chart, with the cells as its inputs."""

    def __init__(self, rows: int, columns: int, *, products: float, steps: float, items: float) -> None:
        self.rows, self.columns = rows, columns
        self._cost = _SECONDS_PER_PRODUCT * products + _SECONDS_PER_STEP * steps, 48 * steps + 32 * items

    def cost(self, work: Work) -> tuple[float, float]:
        return self._cost

    @property
    @abstractmethod
    def chart(self) -> Chart: ...

    def _inside(self, w: Array, stop: Array, *, best: bool = False) -> Array | None:
        chart = self.chart
        value = chart.vector()
        return value if charts.inside(chart.steps, w.ravel(), value, best, stop) > -np.inf else None

    def _outside(self, value: Array, *, best: bool = False) -> Array:
        charts.outside(self.chart.steps, value, best, self.chart.room(), belief := np.empty(len(value)))
        return belief

    def _cells(self, items: Array) -> Array:
        return items[: self.rows * self.columns].reshape(self.rows, self.columns)

    def log_z(self, w: Array, stop: Array) -> float:
        value = self._inside(w, stop)
        return -np.inf if value is None else value[-1]

    def marginals(self, w: Array, stop: Array) -> tuple[float, Array] | None:
        value = self._inside(w, stop)
        return None if value is None else (value[-1], self._cells(self._outside(value)))

    def max_marginals(self, w: Array, stop: Array) -> Array | None:
        value = self._inside(w, stop, best=True)
        return None if value is None else self._cells(self._outside(value, best=True))

    def covariances(self, w: Array, direction: Array, stop: Array) -> tuple[float, Array, Array] | None:
        """(the mean of the direction, the marginals, their derivative along it)."""
        if (value := self._inside(w, stop)) is None:
            return None
        belief, (mean, covariance) = self._outside(value), np.zeros((2, len(value)))
        mean[: w.size] = direction.ravel()
        charts.covariances(self.chart.steps, value, belief, self.chart.room(), mean, covariance)
        return mean[-1], self._cells(belief), self._cells(covariance)

    def best(self, w: Array, stop: Array) -> Array | None:
        value = self._inside(w, stop, best=True)
        return None if value is None else self._derived(value, 1, np.zeros(1, np.uint64), best=True)[0]

    def draws(self, w: Array, count: int, random: Array, stop: Array) -> tuple[float, Array] | None:
        value = self._inside(w, stop)
        return None if value is None else (value[-1], self._derived(value, count, random, best=False))

    def _derived(self, value: Array, count: int, random: Array, *, best: bool) -> Array:
        chart, chosen = self.chart, np.empty((count, self.rows), np.int32)
        stack = np.empty(len(chart.steps) + 1, np.int64)
        charts.derive(chart.steps, chart.writer, self.columns, value, best, chart.room(), random, stack, chosen)
        return chosen
