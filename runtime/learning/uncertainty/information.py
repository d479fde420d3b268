"""The Hessian of a total negative log likelihood, as conjugate axes, from differences of its gradient.

Weights are taken in turn. Each is made conjugate to the axes so far (Gram-Schmidt in the Hessian), and what is left is
measured at a step of about a 300th of its own standard error. So no unit is assumed, and a column of years is told
from the intercept at full precision. A direction is flat if it has no curvature, or if the loss is not a parabola even
over that step: a ridge of equally good weights, or a weight that has run away.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.runtime.learning.objective import Function
from fgc.runtime.learning.regression import Spectrum

_STEP = 3e-3  # standard errors
_LOW, _HIGH = _STEP**2 / 10, _STEP**2 * 10  # curvatures over a step that neither rounding nor truncation spoil
_APART = 0.01  # the share of a curvature that must be left, for the rest to be taken from it by subtraction
_GROWTH, _GROWTHS, _TRIALS = (
    1e4,
    5,
    16,
)  # in the search for a weight's step: the most at once, how often, and all trials
_LONGEST = 1e8  # a step in a combination of weights, over that in the last of them alone
_PARABOLA = 0.2  # how far two measures of one curvature may differ
_AGREEMENT = 1e-3  # and one from its closed form


@dataclass(frozen=True, eq=False)
class Information:
    """`axes.T @ hessian @ axes` is the diagonal matrix of `signs`. At a minimum, `axes @ axes.T` is the covariance."""

    value: float
    gradient: Array
    axes: Array  # [weights, rank]
    signs: Array  # 1, or -1 where the loss curves down
    flat: Array  # [weights, the other directions]
    scale: Array  # each weight's standard error if all the others were known; where it has none, a small step

    @property
    def distance(self) -> float:
        """To the stationary point, in standard errors: the Newton decrement."""
        return float(np.linalg.norm(self.gradient @ self.axes))


class _Step(NamedTuple):
    step: Array
    product: Array  # the Hessian times it

    @property
    def curvature(self) -> float:
        return float(self.step @ self.product)


def information(loss: Function, x: Array, free: Array) -> Information:
    """At x, among the places that are `free`, which is bool like x."""
    found, scale, flat = _Conjugates(loss, x, int(free.sum())), np.ones(len(x)), []
    length = _STEP
    for place in np.flatnonzero(free):
        unit = np.arange(len(x)) == place
        alone = found.alone(unit * max(length, 1e-9 * abs(x[place])))
        if alone is None:
            flat.append(unit * 1.0)
            continue
        scale[place] = alone.step[place] / math.sqrt(abs(alone.curvature))
        length = _STEP * scale[place]  # neighbours are often alike
        if (direction := found.extend(alone)) is not None:
            flat.append(direction)
    axes, signs = found.axes[: found.rank].T, found.signs[: found.rank]
    return Information(found.value, found.gradient, axes, signs, np.reshape(flat, (len(flat), len(x))).T, scale)


def confirmed(loss: Function, x: Array, free: Array, hessian: Spectrum) -> Information | None:
    """From a closed form among the places that are `free`, if the loss follows it along all axes at once."""
    found, directions, scale = _Conjugates(loss, x, 0), np.zeros((len(x), len(hessian.size))), np.ones(len(x))
    directions[free], scale[free], firm = hessian.vectors / hessian.size[:, None], 1 / hessian.size, hessian.values > 0
    axes = directions[:, firm] / np.sqrt(hessian.values[firm])
    measured = found.measured(_STEP * axes.sum(axis=1))
    if measured is None or abs(measured.product @ axes / _STEP - 1).max(initial=0) > _AGREEMENT:
        return None
    return Information(found.value, found.gradient, axes, np.ones(axes.shape[1]), directions[:, ~firm], scale)


class _Conjugates:
    def __init__(self, loss: Function, x: Array, most: int) -> None:
        self._loss, self._x, self.rank = loss, x, 0
        self.value, self.gradient = loss(x)
        self.axes, self._products = np.zeros((2, most, len(x)))
        self.signs = np.zeros(most)

    def alone(self, step: Array) -> _Step | None:
        """A step of the right length that way, unless the way is flat."""
        grown = 0
        for _ in range(_TRIALS):
            if (measured := self.measured(step)) is None:
                if grown:
                    return None
                step = step / 100
            elif _LOW <= (curvature := abs(measured.curvature)) <= _HIGH:
                return measured
            elif curvature < _LOW and (grown := grown + 1) > _GROWTHS:
                return None
            else:
                step = step * _stretch(curvature)
        return None

    def extend(self, measured: _Step) -> Array | None:
        """Adds what is new in that direction as an axis; or returns it, if it is flat."""
        rest, length = self._rest(measured), 1.0
        if abs(rest.curvature) >= _APART * abs(measured.curvature):
            self._add(rest)
            return None
        while True:  # a subtraction has left few digits, so the rest is measured by itself
            stretch = _stretch(max(abs(rest.curvature), _APART / 10 * abs(measured.curvature)))
            if length * stretch > _LONGEST or (again := self.measured(rest.step * stretch)) is None:
                return rest.step / length
            if abs((further := self._rest(again)).curvature) >= max(_LOW, _APART * abs(again.curvature)):
                half = self.measured(further.step / 2)
                if half is None or abs(4 * half.curvature / further.curvature - 1) > _PARABOLA:
                    return rest.step / length
                self._add(further)
                return None
            measured, rest, length = again, further, length * max(stretch, 10)

    def _rest(self, measured: _Step) -> _Step:
        """The part of it that is conjugate to the axes."""
        axes, products = self.axes[: self.rank], self._products[: self.rank]
        shares = self.signs[: self.rank] * (axes @ measured.product)
        return _Step(measured.step - shares @ axes, measured.product - shares @ products)

    def _add(self, new: _Step) -> None:
        self.axes[self.rank], self._products[self.rank] = (each / math.sqrt(abs(new.curvature)) for each in new)
        self.signs[self.rank], self.rank = math.copysign(1, new.curvature), self.rank + 1

    def measured(self, step: Array) -> _Step | None:
        """By central differences. None, unless the loss curves about alike on both sides."""
        step = (self._x + step) - self._x
        with np.errstate(all="ignore"):
            (ahead, forward), (behind, backward) = self._loss(self._x + step), self._loss(self._x - step)
            found, skew = _Step(step, (forward - backward) / 2), step @ (forward + backward - 2 * self.gradient)
            even = abs(skew) <= _PARABOLA * max(abs(found.curvature), _LOW) < math.inf
        return found if even and math.isfinite(ahead + behind) else None


def _stretch(curvature: float) -> float:
    return _STEP / max(math.sqrt(curvature), _STEP / _GROWTH)
