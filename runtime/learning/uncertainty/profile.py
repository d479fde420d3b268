"""The profile likelihood of an expression g of the weights, walked outwards from the estimate.

Each point minimises `loss(w) + (g(w) - anchor)**2 / (2 slack**2)` from the last. Whatever g that ends at, no weights
with the same g have a lower loss, so the point lies on the profile; and the profile's slope there is the tether's pull.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Reals
from fgc.runtime.learning.fitting.choice import optimiser
from fgc.runtime.learning.objective import Smooth, Task, Total
from fgc.runtime.learning.uncertainty.quantities import Quantity

_STEPS = 5  # from the estimate to the cut-off, in the root of the deviance
_PAST = 1.1  # cut-offs, at which a walk ends
_GROWTH, _SLACK, _TOWARDS_A_BOUND = 4.0, 0.25, 0.75
_MOST_FITS, _MOST_FAILURES, _ITERATIONS = 80, 6, 1000
_SETTLED, _SOUND, _FLAT = 1e-9, 1e-3, 1e-4  # in the log likelihood: left to gain, twice; lost over a step
_FAR = 20.0  # times the estimate and its error, beyond which a flat profile stays so
_ON_THE_CUT = 1e-3


class Point(NamedTuple):
    value: float  # of g
    loss: float  # the total
    slope: float  # of the loss in g
    x: Reals


class Side(NamedTuple):
    """`end` is a bound of g, or infinite, if the profile stays above the cut-off; and NaN if fits failed before it."""

    points: list[tuple[float, float]]  # values of g, with their losses
    end: float
    failed: int


def least(task: Task, totals: list[Total], starts: list[Reals]) -> Reals | None:
    """The minimum of their sum that lies downhill from the best of the starts; None if it is not reached."""
    loss, count = Smooth(totals, task.space.coordinates, task.counts.total), task.counts.total
    with np.errstate(all="ignore"):
        starts = [x.clip(task.penalty.lower, task.penalty.upper) for x in starts if np.isfinite(x).all()]
        start = min(starts, key=lambda x: np.nan_to_num(loss(x)[0], nan=np.inf)) if starts[1:] else starts[0]
        for step in islice(optimiser(task)(task, loss, start), _ITERATIONS):
            if step.gain * count < _SETTLED:
                break
    is_sound = step.converged or step.runaway is not None or step.gain * count < _SOUND
    return step.x if is_sound and not step.collapsed and math.isfinite(step.objective) else None


def _tether(quantity: Quantity, anchor: float, slack: float) -> Total:
    def pull(w: Reals) -> float:
        return float(quantity.at(w[None])[0, 0] - anchor) / slack**2

    def function(w: Reals) -> tuple[float, Reals]:
        force = pull(w)
        return np.nan_to_num(np.square(force * slack) / 2, nan=np.inf), force * quantity.slopes(w)[0]

    def hessian(w: Reals, directions: Reals) -> Reals:
        """The curvature of g is taken by differences, which moves no minimum."""
        slopes, force = quantity.slopes(w)[0], pull(w)
        found = np.outer(directions @ slopes, slopes) / slack**2
        for place in np.flatnonzero(slopes):
            moved = w.copy()
            moved[place] += (step := 1e-7 * (abs(w[place]) or 1.0))
            found[:, place] += directions @ (quantity.slopes(moved)[0] - slopes) * (force / step)
        return np.asarray(found)

    return Total(function, hessian)


@dataclass
class Walk:
    """A walk along one side of a profile likelihood.

    `way` is 1 or -1, `bound` ends g's range that way, and `cut` is a root of the deviance.
    """

    task: Task  # without a penalty
    loss: Total
    quantity: Quantity
    top: Point
    way: int
    bound: float
    cut: float

    def side(self, stderr: float) -> Side:
        """Steps adapt so that the root of the deviance rises evenly. They need no `stderr`, which may be NaN."""
        points, stride, failed = [self.top], self.cut / _STEPS, 0
        scale = stderr if 0 < stderr < math.inf else min(max(abs(self.top.value), 1.0), self._room(self.top)) / 100
        step, end = stride * scale, None
        for _ in range(_MOST_FITS):
            last, room = points[-1], self._room(points[-1])
            if room * abs(last.slope) < _FLAT and room <= 1e-3 * self._room(self.top) < math.inf:
                end = self.bound
            if end is not None or failed >= _MOST_FAILURES or self._root(last) > _PAST * self.cut:
                break
            step = min(step, _TOWARDS_A_BOUND * room)
            point = self._fitted(last.value + self.way * step, last, *points[-2:-1])
            if point is None or (moved := self.way * (point.value - last.value)) <= 0:
                failed, step = failed + 1, step / _GROWTH
                continue
            if (rise := self._root(point) - self._root(last)) > 2.5 * stride and moved > 1e-9 * scale:
                step = moved * max(stride / rise, 0.1)
                continue
            points.append(point)
            step *= stride / max(rise, stride / _GROWTH)
            is_far = abs(point.value - self.top.value) > _FAR * (abs(self.top.value) + scale)
            if is_far and room == math.inf and abs(point.loss - last.loss) < _FLAT:
                end = self.bound
        beyond = next((k for k, point in enumerate(points) if self._root(point) >= self.cut), None)
        if beyond is not None:
            end, more = self._crossing(points[beyond - 1], points[beyond])
            failed += more
        return Side([point[:2] for point in points[1:]], math.nan if end is None else end, failed)

    def _root(self, point: Point) -> float:
        return math.sqrt(2 * max(point.loss - self.top.loss, 0.0))

    def _room(self, point: Point) -> float:
        return self.way * (self.bound - point.value)

    def _crossing(self, within: Point, beyond: Point) -> tuple[float, int]:
        """(where the profile meets the cut-off, the fits that failed), by the secant of the root of the deviance."""
        for number in range(_MOST_FITS // 4):
            low, high = self._root(within), self._root(beyond)
            share = (self.cut - low) / (high - low)
            value = within.value + (beyond.value - within.value) * share
            if min(self.cut - low, high - self.cut) < _ON_THE_CUT:
                break
            target = value if number < 3 else (within.value + beyond.value) / 2  # the profile has a corner or a jump
            point = self._fitted(
                target, within._replace(slope=within.slope + share * (beyond.slope - within.slope)), beyond
            )
            if point is None or not 0 < (point.value - within.value) / (beyond.value - within.value) < 1:
                return value, point is None
            within, beyond = (point, beyond) if self._root(point) < self.cut else (within, point)
        return value, 0

    def _fitted(self, target: float, near: Point, other: Point | None = None) -> Point | None:
        """A point close to that value of g. The anchor lies beyond it, by what `near` says that the loss pulls back."""
        coordinates, slack = self.task.space.coordinates, _SLACK * abs(target - near.value)
        if not 0 < slack**2 < math.inf:
            return None
        anchor, w = target + near.slope * slack**2, coordinates.declared(near.x)
        slopes = self.quantity.slopes(w)[0]
        with np.errstate(all="ignore"):  # on a bound, x has no slope, so the weights themselves are moved
            moved = w + slopes * ((target - near.value) / (slopes @ slopes))
            starts = [
                near.x,
                coordinates.free(coordinates.normalised(np.where(self.task.space.on_simplex, abs(moved), moved))),
            ]
        if other is not None:
            starts.append(near.x + (other.x - near.x) * ((target - near.value) / (other.value - near.value)))
        if (x := least(self.task, [self.loss, _tether(self.quantity, anchor, slack)], starts)) is None:
            return None
        point = point_at(self.loss, self.quantity, x)
        return point._replace(slope=(anchor - point.value) / slack**2)


def point_at(loss: Total, quantity: Quantity, x: Reals) -> Point:
    w = quantity.space.coordinates.declared(x)
    return Point(float(quantity.at(w[None])[0, 0]), loss(w)[0], 0.0, x)


def unpenalised(task: Task) -> Task:
    return replace(task, penalty=replace(task.penalty, l2=task.penalty.l2 * 0, l1=task.penalty.l1 * 0))
