"""Coordinates z in which the units and the origin of a feature do not matter: x = origin + M z.

M divides each weight by its feature's size, and takes apart features that are nearly collinear, as a column of years
is with the intercept. That changes only the path to the optimum: the objective, with its penalty, stays that of x.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base.arrays import Flags, Integers, Reals
from fgc.runtime.learning.feature_moments import FeatureMoments
from fgc.runtime.learning.objective import Function, Penalty, Smooth, Step, Task, dot

_NULL = 1e-11  # a singular value that rounding explains
_COLLINEAR = 0.15  # the share of a feature's spread that the others leave unexplained
_WEAK = 0.5  # the like for a direction among few weights, whose covariance is known better


def _sizes(variance: Reals, otherwise: float) -> Reals:
    return np.sqrt(np.where(variance > 0, variance, otherwise))


def _decorrelating(rows: Reals, l2: Reals, held: Flags, below: float) -> Reals:
    """A matrix that lifts to 1 the singular values of `rows` that are under `below`."""
    free, matrix = np.flatnonzero(~held), np.eye(len(held))
    left, values, right = np.linalg.svd(rows[:, free], full_matrices=False)
    seen, spread = values > _NULL, np.sqrt(values**2 + right**2 @ l2[free])
    lift = np.divide(1, spread, out=np.ones(len(free)), where=seen & (spread < below))
    if (lift != 1).any():
        matrix[np.ix_(free, free)] = right.T * lift @ right
    slopes = right[seen].T * (values / spread.clip(_NULL) ** 2)[seen] @ (left[:, seen].T @ rows[:, held])
    residuals = rows[:, held] - rows[:, free] @ slopes
    rest = np.sqrt((residuals**2).sum(axis=0) + l2[held] + l2[free] @ slopes**2)
    for place, slope, own in zip(np.flatnonzero(held), slopes.T, rest, strict=True):
        if _NULL < own < below:
            matrix[place, place] = 2.0 ** -np.round(np.log2(own))
            matrix[free, place] = -slope * matrix[place, place]
    return matrix


def _centring(rows: Reals, l2: Reals, held: Flags, measured: Flags) -> Any:
    """A sparse matrix that takes from each feature its regression on one other, where the two are nearly collinear.

    Features with the closest neighbours come first, and each looks only at earlier ones, so the intercept is the root.
    """
    from scipy import sparse

    norms = _sizes((rows**2).sum(axis=0), 1.0)
    likeness = abs((rows / norms).T @ (rows / norms))
    np.fill_diagonal(likeness, 0.0)
    rank = np.lexsort([-likeness.max(axis=0, initial=0), measured, held]).argsort()
    likeness[(rank[:, None] <= rank) | held | ~(measured | measured[:, None])] = 0.0
    parent = likeness.argmax(axis=1)
    slope = np.einsum("ij,ij->j", rows, rows[:, parent]) * (likeness.max(axis=1) > 0)
    rest = np.sqrt(((rows - slope * rows[:, parent]) ** 2).sum(axis=0) + l2 + l2[parent] * slope**2)
    child = np.flatnonzero((rest > _NULL) & (rest < _COLLINEAR) & (slope != 0))
    lift = np.ones(len(held))
    lift[child] = 2.0 ** -np.round(np.log2(rest[child]))
    entries = (-(slope * lift)[child], (parent[child], child))
    return sparse.csr_array(sparse.diags_array(lift) + sparse.coo_array(entries, shape=likeness.shape))


class Preconditioned:
    """A task in coordinates for a first-order method: features are about as large as indicators, and not collinear.

    A weight with a bound or an L1 penalty is only rescaled, so `penalty` is still one of each coordinate alone. The L2
    penalty of the weights that are mixed is not in it, and `function` adds that to the loss. Many weights that
    are all of indicators are left as they are, which spares the probes, unless they are to be `probed`.
    """

    def __init__(self, task: Task, start: Reals, *, probed: bool = False) -> None:
        self.moments = moments = FeatureMoments(task, start)
        given = task.penalty
        self._plain = not (probed or moments.whole) and bool(moments.indicators.all())
        self.unit = self._scale = np.broadcast_to(1.0, len(start)) if self._plain else moments.units(given.l2)
        self.block, self._matrix = np.arange(0), np.zeros((0, 0))  # x[block] = origin + matrix @ z[block]
        self.start, self.penalty, self._origin, self._l2 = start, given, np.zeros(0), np.zeros(0)
        if self._plain:
            return
        variance, variables, rows = moments.probes
        block = moments.block
        size, held = _sizes(variance + given.l2, variables)[block], given.constrained[block]
        scaled = (rows / size, given.l2[block] / size**2, held)
        if moments.whole:
            matrix = _decorrelating(*scaled, _COLLINEAR if moments.indicators.all() else _WEAK)
        else:
            matrix = _centring(*scaled, ~moments.indicators[block]) if len(block) else self._matrix
        self._scale = self.unit.copy()
        self._scale[block[held]] *= matrix.diagonal()[held]
        mixed = (matrix != 0).sum(axis=1) > 1
        used = np.flatnonzero(mixed | (abs(matrix).T @ mixed > 0))
        self.block, mixed, size = block[used], ~held[used], size[used]
        self._matrix = matrix[used][:, used] * (size * self.unit[self.block]) * (1 / size)[:, None]
        self._held, mixed_places = self.block[~mixed], self.block[mixed]
        self._origin, self._l2 = start[self.block] * mixed, given.l2[self.block] * mixed
        scale, self.start = self._scale, start / self._scale
        self.variance = variance * scale**2  # of each coordinate's statistic, in one example
        self.variance[self.block] = ((rows[:, used] @ self._matrix) ** 2).sum(axis=0)
        self.penalty = Penalty(given.l2 * scale**2, given.l1 * scale, given.lower / scale, given.upper / scale)
        self.start[mixed_places] = self.penalty.l2[mixed_places] = 0.0
        self._origin -= self._matrix @ self.start[self.block] * mixed  # what the held weights bring along

    def weights(self, z: Reals) -> Reals:
        if self._plain:
            return z
        x = np.empty(len(z))
        self.update(x, z, slice(None))
        return x

    def update(self, x: Reals, z: Reals, places: Integers | slice) -> None:
        """Brings x up to date after a change in z at those places, or in `block`."""
        x[places] = z[places] * self._scale[places]
        if len(self.block):
            x[self.block] = self._origin + self._matrix @ z[self.block]
            x[self._held] = z[self._held] * self._scale[self._held]

    def slopes(self, gradient: Reals, places: Integers | slice = slice(None)) -> Reals:
        """Turns a gradient in x into one in z, in place. It is 0 beyond `places`, which include `block`."""
        if not self._plain:
            together = self._matrix.T @ gradient[self.block]
            gradient[places] = gradient[places] * self._scale[places]
            gradient[self.block] = together
        return gradient

    def shrinkage(self, x: Reals) -> Reals:
        """At `block`: the gradient in x of the penalty that `penalty` leaves out."""
        found: Reals = self._l2 * x[self.block]
        return found

    def function(self, loss: Function) -> Function:
        def of_z(z: Reals) -> tuple[float, Reals]:
            value, gradient = loss(x := self.weights(z))
            gradient[self.block] += (shrinkage := self.shrinkage(x))
            return value + dot(shrinkage, x[self.block]) / 2, self.slopes(gradient)

        return of_z

    def hessian(self, loss: Smooth, z: Reals) -> Callable[[Reals], Reals]:
        """What multiplies a direction by the Hessian at z, with the whole L2 penalty."""
        gradient = loss(x := self.weights(z))[1]

        def times(direction: Reals) -> Reals:
            change = self.weights(z + direction) - x
            product = loss.hessian(x, gradient, change[None])[0]
            product[self.block] += self.shrinkage(change)
            return np.asarray(self.slopes(product) + self.penalty.l2 * direction)

        return times

    def steps(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The steps, with their points, and the direction of a runaway, as weights."""
        for step in steps:
            x = self.weights(step.x)
            if step.runaway is not None:
                step = replace(step, runaway=(self.weights(step.x + step.runaway) - x) / self.unit)
            yield replace(step, x=x)

    def counts(self, task: Task) -> Reals:
        """How often the labels touch each weight; for a feature with units, as often as an indicator of its spread."""
        if self._plain:
            return task.space.counts
        return np.where(self.moments.indicators, task.space.counts, self.variance * task.counts.total)

    def gain(self, task: Task) -> Callable[[Reals], float]:
        """The squared gradient, scaled: roughly, what steps in one weight at a time could still gain."""
        inverse = (0.5 / ((self.counts(task) + 1) / task.counts.total + self.penalty.l2)).astype(np.float32)
        return lambda slope: float(np.einsum("i,i,i", slope, slope, inverse))
