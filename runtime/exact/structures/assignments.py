"""Assignment problems: the rows take different columns. SciPy finds the best, and `permanent` sums."""

from __future__ import annotations

import numpy as np

from fgc.base.arrays import Bytes, Integers, Reals, Unsigned64
from fgc.runtime.exact.structures import permanent
from fgc.runtime.exact.structures.structure import Work

_SECONDS = 1.5e-8  # for one row of one entry of f, forward and back
_SECONDS_PER_CELL = 1e-7  # for the best assignment


class Assignments:
    """A `Structure`. A row whose entry of `fixed` is not -1 leaves the matrix, and takes that column along."""

    def __init__(self, fixed: Integers, columns: int) -> None:
        self.rows, self.columns, self._fixed = len(fixed), columns, fixed
        self._taken = np.flatnonzero(fixed >= 0), fixed[fixed >= 0]
        takers = np.bincount(self._taken[1], minlength=columns)
        self._rows, self._columns = np.flatnonzero(fixed < 0), np.flatnonzero(takers == 0)
        self._free = self._rows[:, None], self._columns
        self._possible = len(self._rows) <= len(self._columns) and takers.max(initial=0) <= 1

    def cost(self, work: Work) -> tuple[float, float]:
        n, m = len(self._rows), len(self._columns)
        entries = self._possible * (m - n + 1) * 2.0 ** min(n, 512)
        return (_SECONDS * entries * n, 16 * entries) if work == "sums" else (_SECONDS_PER_CELL * n * m, 0.0)

    def _forward(self, w: Reals, stop: Bytes) -> tuple[float, Reals, Reals] | None:
        """(log Z, the matrix of the free rows and columns, its table f)."""
        if not self._possible:
            return None
        free = w[self._free]
        f = np.zeros((len(self._columns) - len(free) + 1) << len(free))
        permanent.forward(free, f, stop)
        log_z = f[-1] + w[self._taken].sum()
        return (log_z, free, f) if log_z > -np.inf and not stop[0] else None

    def log_z(self, w: Reals, stop: Bytes) -> float:
        found = self._forward(w, stop)
        return found[0] if found else -np.inf

    def _backward(self, free: Reals, f: Reals, stop: Bytes) -> tuple[Reals, Reals]:
        """(the marginals, the flow through each entry of f)."""
        p, flow = np.zeros((self.rows, self.columns)), np.zeros(len(f))
        permanent.backward(free, f, flow, beliefs := np.zeros(free.shape), stop)
        p[self._free], p[self._taken] = beliefs, 1.0
        return p, flow

    def marginals(self, w: Reals, stop: Bytes) -> tuple[float, Reals] | None:
        found = self._forward(w, stop)
        return (found[0], self._backward(*found[1:], stop)[0]) if found else None

    def covariances(self, w: Reals, direction: Reals, stop: Bytes) -> tuple[float, Reals, Reals] | None:
        if not (found := self._forward(w, stop)):
            return None
        (_, free, f), moved = found, np.zeros(w.shape)
        (p, flow), changes = self._backward(free, f, stop), np.zeros(free.shape)
        mean = permanent.covariances(free, direction[self._free], f, flow, np.zeros((2, len(f))), changes, stop)
        moved[self._free] = changes
        return mean + direction[self._taken].sum(), p, moved

    def draws(self, w: Reals, count: int, random: Unsigned64, stop: Bytes) -> tuple[float, Integers] | None:
        if not (found := self._forward(w, stop)):
            return None
        (log_z, free, f), chosen = found, np.tile(self._fixed, (count, 1))
        permanent.walk(free, f, random, columns := np.empty((count, len(free)), np.int64))
        chosen[:, self._rows] = self._columns[columns]
        return log_z, chosen

    def best(self, w: Reals, stop: Bytes) -> Integers | None:
        from scipy.optimize import linear_sum_assignment

        if not self._possible or w[self._taken].sum() == -np.inf:
            return None
        chosen = self._fixed.copy()
        try:
            chosen[self._rows] = self._columns[linear_sum_assignment(-w[self._free])[1]]
        except ValueError:  # how SciPy says that there is no assignment
            return None
        return chosen

    def max_marginals(self, w: Reals, stop: Bytes) -> Reals | None:
        if (chosen := self.best(w, stop)) is None:
            return None
        lost = np.full(w.shape, np.inf)
        lost[self._free] = permanent.regrets(w[self._free], np.searchsorted(self._columns, chosen[self._rows]))
        lost[self._taken] = 0.0
        found: Reals = w[np.arange(self.rows), chosen].sum() - lost
        return found
