"""What L-BFGS and Newton's method share: the penalised objective, the line search, and the test for a runaway.

An L1 penalty (OWL-QN, Andrew and Gao) and bounds both make a box around the present point, within which the objective
is smooth. A step is clipped to the box, so that it reaches 0 and bounds exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fgc.base.arrays import Reals
from fgc.runtime.learning.objective import Function, Penalty, dot

ROUNDING = 1e-14  # of an objective, relative to it
OVERFLOW = "the objective or its gradient overflows; scale the data down"
_ARMIJO, _CURVATURE, _TRIALS = 1e-4, 0.9, 40
_FAR = 20.0  # moderate changes of a weight
_FLAT = 1e-6  # of the rise behind a runaway: the most that the objective may rise ahead of it

Box = tuple[Reals, Reals]


@dataclass(frozen=True, eq=False)
class Point:
    x: Reals
    value: float  # with the whole penalty
    gradient: Reals  # with its L2 part

    @property
    def size(self) -> float:
        """What a tolerance is a share of."""
        return max(abs(self.value), 1e-3)


Objective = Callable[[Reals], Point]


def penalised(loss: Function, penalty: Penalty) -> Objective:
    def at(x: Reals) -> Point:
        value, gradient = loss(x)
        shrinkage = penalty.l2 * x
        gradient += shrinkage
        return Point(x, value + dot(shrinkage, x) / 2 + (0.0 if penalty.smooth else dot(penalty.l1, abs(x))), gradient)

    return at


def box_around(x: Reals, slope: Reals, penalty: Penalty) -> Box | None:
    """Within the bounds, and for L1 on the side of 0 that a weight is on or heads for. One at rest stays."""
    if penalty.smooth:
        return None
    l1 = penalty.l1
    side = np.where(x == 0, -slope, x) * (l1 > 0)
    resting = (slope == 0) & (((x == 0) & (l1 > 0)) | (x == penalty.lower) | (x == penalty.upper))
    lower = np.where(side > 0, np.maximum(penalty.lower, 0), penalty.lower)
    upper = np.where(side < 0, np.minimum(penalty.upper, 0), penalty.upper)
    return np.where(resting, x, lower), np.where(resting, x, upper)


def search(at: Objective, point: Point, slope: Reals, direction: Reals, box: Box | None) -> Point | None:
    """A point along the direction that meets the weak Wolfe conditions, or else just the first of them."""
    found: Point | None = None
    length, shortened, rounding = 1.0, False, ROUNDING * max(abs(point.value), 1.0)
    for _ in range(_TRIALS):
        s = direction if length == 1 else length * direction
        x = point.x + s
        if box is not None:
            s = x.clip(*box, out=x) - point.x
        expected = dot(slope, s)
        if not expected < -rounding and (box is None or not length * dot(slope, direction) < -rounding):
            break
        trial = at(x) if expected < 0 else point
        if trial.value < min(point.value + _ARMIJO * expected, (found or point).value):
            found = trial
            if shortened or dot(s, trial.gradient) - dot(s, point.gradient) >= (_CURVATURE - 1) * expected:
                break
            length *= 4
        elif found:
            break
        else:  # to the least of the parabola through what is known
            excess, shortened = trial.value - point.value - expected, True
            length *= min(max(-expected / (2 * excess), 0.1), 0.5) if expected < 0 < excess < math.inf else 0.1
    return found


def bracket(at: Objective, point: Point, slope: Reals, direction: Reals, box: Box | None) -> tuple[float, Point] | None:
    """A line search by bisection, which returns the step's length and its point.

    Unlike `search`, it goes on until the slope has risen, even across a kink.
    """
    low, high, length, found = 0.0, math.inf, 1.0, None
    for _ in range(_TRIALS):
        x = point.x + length * direction
        s = (x if box is None else x.clip(*box, out=x)) - point.x
        if not (expected := dot(slope, s)) < -ROUNDING * point.size:
            break
        if not (trial := at(x)).value < point.value + _ARMIJO * expected:
            high = length
        elif found and (x == found[1].x).all():  # the box stops it
            break
        else:
            low, found = length, (length, trial)
            if dot(s, trial.gradient - point.gradient) >= -expected / 2:
                break
        length = (low + high) / 2 if high < math.inf else 2 * length
    return found


@np.errstate(all="ignore")
def leave_saddle(at: Objective, point: Point, direction: Reals, curvature: float, penalty: Penalty) -> Point | None:
    """A lower point, on either side along a direction of that negative curvature."""
    for length in np.outer(3.0 ** -np.arange(9), (1, -1)).ravel():
        trial = at((point.x + length * direction).clip(penalty.lower, penalty.upper))
        if trial.value < point.value - max(1e4 * ROUNDING * point.size, -curvature * length**2 / 100):
            return trial
    return None


@np.errstate(all="ignore")
def runs_away(at: Objective, point: Point, travel: Reals, onward: float, penalty: Penalty) -> bool:
    """Whether the objective rises where the travel is undone, and does not where it goes on: there is no minimum."""
    ahead = point.x + onward * travel
    if not travel.any() or (ahead < penalty.lower).any() or (ahead > penalty.upper).any():
        return False
    behind = at((point.x - travel).clip(penalty.lower, penalty.upper)).value - point.value
    return behind > 1e-9 * point.size and at(ahead).value - point.value <= _FLAT * min(behind, point.size + 1)


def runaway_along(at: Objective, point: Point, earlier: Reals, penalty: Penalty) -> Reals | None:
    """A direction in which there is no minimum, from the recent travel of the unpenalised weights or of the fastest."""
    travel = np.where(penalty.absent, point.x - earlier, 0.0)
    fastest = abs(travel).max(initial=0)
    for share in (0, 0.1, 0.5) if fastest > 1e-2 else ():
        direction: Reals = travel * (abs(travel) >= share * fastest)
        direction *= max(dot(point.x, direction), 0) / dot(direction, direction)
        if direction.any() and runs_away(at, point, direction, _FAR / abs(direction).max(), penalty):
            return direction
    return None


def stalled(gain: float) -> str:
    return f"no step lowers the objective, though the gradient says that it could fall by {gain:.2g}"
