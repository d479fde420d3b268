"""Newton's method in a trust region, for few weights. No linear change of the weights alters its steps.

The region is a ball in a basis that whitens the Hessian. Where the Hessian flattens, the basis follows it only by a
bounded factor at a time, which keeps steps short near an inflection. Negative curvature counts as positive (Dauphin and
others, 2014). A Hessian costs a gradient for each weight, so BFGS keeps it up to date for as many steps. It does not
show the kinks of `abs`, `min` and `max`, so with those BFGS and a line search finish alone (Lewis and Overton, 2013).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Reals
from fgc.runtime.learning.information import Information, resolved
from fgc.runtime.learning.objective import Smooth, Step, Task, dot
from fgc.runtime.learning.optimisers import convergence, line_search
from fgc.runtime.learning.optimisers.line_search import OVERFLOW, ROUNDING, Box, Point

_TOL = 1e-13
_NEAR = 1e-5  # of the total log likelihood: all that may be left where rounding stops the steps
_FLOOR = 1e-9  # of a curvature in the basis
_RELAXATION = 16.0  # by which the curvature that the basis stands for may fall from one Hessian to the next
_NOISE = 1e-9  # of a slope along a flat direction, over the root of the Hessian's diagonal
_LEAK = 1e-7  # of the other slopes, which show in it since the direction has only so many digits
_STRIDE = 4.0  # the longest step in a logarithm
_FIRM = 1e-3  # of the curvature at weights of 0: a runaway leaves far less
_SLOW = 1e-2  # of the total log likelihood: a gain that kinks may be holding back
_TRIALS, _POLISH = 60, 12
_EARLY = 3  # steps on a regression's first Hessian, which is taken far from the optimum and is cheap to replace
_LASTING = 12  # steps on any other convex Hessian: it costs several gradients, however few the weights
_WATCH = 50  # iterations between looks for weights that drift


class _Axes(NamedTuple):
    """The principal axes of the quadratic model, among the weights that may move."""

    curvature: Reals  # never below the floor
    slope: Reals
    vectors: Reals  # in the basis
    directions: Reals  # the same, as changes in x


def newton(task: Task, loss: Smooth, start: Reals) -> Iterator[Step]:
    """The steps of Newton's method.

    It ends when the Newton decrement promises less than `tol` of the objective, at no saddle.
    """
    return _Newton(task, loss, start).steps()


class _Newton:
    def __init__(self, task: Task, loss: Smooth, start: Reals) -> None:
        self._task, self._loss, self._at = task, loss, line_search.penalised(loss, task.penalty)
        self._trail = [self._at(start)]  # of the points that were accepted
        self._measured = self._trail[0]  # where the Hessian was last taken
        self._flattening = 1.0  # the least curvature that the basis stands for, over that at the start
        self._life, self._radius, self._nulls = 0, math.inf, 0
        self._basis: Reals | None = None
        self._inverse: Reals  # of the basis
        self._curvature: Reals  # the model's, in the basis
        self._hessian: Reals
        self._apart: Flags  # like x: whether the Hessian links the weight to no other
        self._model: _Axes
        self._information: Information

    @property
    def _point(self) -> Point:
        return self._trail[-1]

    def steps(self) -> Iterator[Step]:
        task, crossed = self._task, False
        yield (step := replace(self._step(math.nan), converged=not len(task.space)))
        while True:
            if not (step.gradient_norm + self._point.size < math.inf and (self._life > 0 or self._measure())):
                yield convergence.broken_off(task, step, self._trail, OVERFLOW)
                return
            yield (step := self._step(self._gain()))
            before = self._point.value
            stuck = crossed or step.gain <= self._tolerance or not self._advance()
            if task.has_kinks and not crossed and (before - self._point.value) * task.counts.total < _SLOW:
                yield from self._over_kinks()
                stuck = crossed = True
            if stuck and self._measured is not self._point and not self._is_firm(step):
                self._life, self._radius = 0, math.inf
            elif stuck:
                if not self._leave_saddle():
                    break
                crossed = False
            elif len(self._trail) % _WATCH == 0 and (ending := convergence.hopeless(task, step, self._trail)):
                yield ending
                return
            step = self._step(step.gain)
        if not task.has_kinks and step.gain > max(
            _NEAR / task.counts.total, 1e3 * ROUNDING * self._point.size, self._tolerance
        ):
            yield convergence.broken_off(task, step, self._trail, line_search.stalled(step.gain))
            return
        point, resting = self._point, self._resting(self._box())
        firm = self._is_firm(step)
        self._polish()
        found = convergence.Curvature(point, self._hessian, self._product, self._information, resting, firm)
        yield convergence.verdict(task, self._at, self._step(step.gain), found, self._trail)

    def _step(self, gain: float) -> Step:
        point = self._point
        slope = self._task.penalty.slope(point.x, point.gradient)
        return Step(len(self._trail) - 1, point.x, point.value, math.sqrt(dot(slope, slope)), gain=gain)

    @property
    def _tolerance(self) -> float:
        """The tolerance on the gain. It allows for what rounding the weights themselves loses."""
        tol = _TOL if self._task.options.tol is None else self._task.options.tol
        return tol * self._point.size + convergence.granularity(self._point.x, self._information.size)

    def _is_firm(self, step: Step) -> bool:
        """Whether a convex descent from 0 has ended with curvature to spare, and so needs no further Hessian."""
        task, weak = self._task, np.count_nonzero(self._model.curvature * self._flattening < _FIRM)
        cold = task.convex and task.penalty.smooth and not self._trail[0].x.any()
        return cold and step.gain <= self._tolerance and bool(weak <= self._nulls)

    # The quadratic model

    def _product(self, directions: Reals) -> Reals:
        """The Hessian times directions.

        It is given a curvature of 1 along the radius of each row of a simplex, which has no slope.
        """
        task, (x, gradient) = self._task, (self._measured.x, self._measured.gradient)
        found: Reals = self._loss.hessian(x, gradient, directions) + task.penalty.l2 * directions
        return found + task.space.coordinates.radial(x, directions) if len(task.space.coordinates.simplex) else found

    @np.errstate(all="ignore")
    def _measure(self) -> bool:
        """Takes the Hessian here, and moves the basis towards its axes. Returns whether it is finite."""
        count, self._measured = len(self._point.x), self._point
        if self._task.compiled.is_regression:
            self._life = min(count, _EARLY) if self._basis is None else count
        else:
            self._life = max(count, _LASTING) if self._task.convex else count
        self._hessian = (matrix := self._product(np.eye(count))) / 2 + matrix.T / 2
        if not np.isfinite(matrix).all():
            return False
        if self._task.has_kinks:  # a weight that only kinks hold has no scale of its own, and BFGS must find its links
            curved = (matrix.diagonal() != 0) | (self._point.gradient == 0)
            self._hessian *= np.outer(curved, curved)
        self._apart = np.count_nonzero(self._hessian, axis=1) <= (matrix.diagonal() != 0)
        self._information = found = resolved(self._hessian, self._product, np.ones(count, bool), self._nulls)
        if self._task.convex and self._basis is None and not self._point.x.any():
            self._nulls = found.flat.shape[1]
        slopes = abs(self._point.gradient @ found.flat)
        slopes *= slopes > self._noise(found.flat)
        if self._task.has_kinks:  # slopes of either sign may cancel, so a weight's own size bounds its unit
            slopes = np.maximum(slopes, np.nan_to_num(1 / (abs(self._point.x) @ abs(found.flat)), posinf=0.0))
        flat = found.flat / np.where(slopes > 0, slopes, 1.0)
        axes, curvature = np.hstack([found.axes, flat]), np.arange(count) < len(found.signs)
        if self._basis is not None:
            roots = np.linalg.solve(axes / found.scale[:, None], self._basis / found.scale[:, None])[curvature]
            if not np.isfinite(roots).all():
                return False
            _, values, vectors = np.linalg.svd(roots)
            values, axes = np.append(values**2, np.zeros(flat.shape[1])), self._basis @ vectors.T
            felt = (values > _FLOOR) | (abs(self._point.gradient @ axes) > self._noise(axes))
            metric = np.where(felt, np.maximum(values, 1 / _RELAXATION), 1.0)
            axes, curvature = axes / np.sqrt(metric), values / metric
            self._flattening *= metric.min()
        self._basis, self._curvature = axes, np.diag(curvature * 1.0)
        try:
            self._inverse = np.linalg.inv(axes / found.scale[:, None]) / found.scale
        except np.linalg.LinAlgError:
            return False
        return bool(np.isfinite(self._inverse).all())

    def _noise(self, directions: Reals) -> Reals:
        """The slope along each that rounding explains. Only a score with kinks has slopes without any curvature."""
        size, steepest = self._information.size, abs(self._measured.gradient * self._information.scale)
        noise = _NOISE + _LEAK * steepest[size > 0].max(initial=0)
        return np.asarray(np.where(size > 0, size * noise, _NOISE * (not self._task.has_kinks)) @ abs(directions))

    def _update(self, trial: Point) -> None:
        """Updates the curvature by BFGS."""
        point = self._point
        assert self._basis is not None
        s, y = self._inverse @ (trial.x - point.x), (trial.gradient - point.gradient) @ self._basis
        expected = self._curvature @ s + _FLOOR * s
        found, modelled = dot(s, y), dot(s, expected)
        if math.inf > found > 1e-6 * modelled > 0 and math.isfinite(dot(y, y)):
            self._curvature += y[:, None] * (y / found) - expected[:, None] * (expected / modelled)

    def _box(self) -> Box | None:
        point, penalty = self._point, self._task.penalty
        return line_search.box_around(point.x, penalty.slope(point.x, point.gradient), penalty)

    def _resting(self, box: Box | None) -> Flags:
        return np.zeros(len(self._point.x), bool) if box is None else np.asarray(box[0] == box[1])

    def _axes(self, box: Box | None) -> _Axes:
        basis, point, resting = self._basis, self._point, self._resting(box)
        assert basis is not None
        if resting.any():
            allowed = np.linalg.qr(basis[resting].T, "complete")[0][:, np.count_nonzero(resting) :]
            values, vectors = np.linalg.eigh(allowed.T @ self._curvature @ allowed)
            vectors = allowed @ vectors
        else:
            values, vectors = np.linalg.eigh(self._curvature)
        directions = basis @ vectors
        directions[resting | (self._apart & (point.gradient == 0))] = 0.0
        slope = self._task.penalty.slope(point.x, point.gradient) @ directions
        if flat := np.count_nonzero(values <= _FLOOR):  # the first
            slope[:flat] *= abs(slope[:flat]) > self._noise(directions[:, :flat])
        return _Axes(np.maximum(values, _FLOOR), slope, vectors, directions)

    def _gain(self) -> float:
        """What the model promises, without a region."""
        self._model = axes = self._axes(box := self._box())
        return _within(axes, 0.0, self._point.x, box)[1]

    # Steps

    def _advance(self) -> bool:
        """Shrinks the region until a step lowers the objective. Returns whether one did."""
        point, box, axes = self._point, self._box(), self._model
        slope, fence = self._task.penalty.slope(point.x, point.gradient), self._fence(box)
        if self._radius == math.inf:
            self._radius = math.sqrt(axes.slope @ (axes.slope / np.maximum(axes.curvature, 1 / _RELAXATION) ** 2))
        for _ in range(_TRIALS):
            damping = _damping(axes, self._radius)
            x = point.x + _within(axes, damping, point.x, fence)[0]
            change = (x if fence is None else x.clip(*fence, out=x)) - point.x
            along = self._inverse @ change @ axes.vectors
            fall, length = -dot(slope, change), math.sqrt(along @ along)
            expected = max(fall - float(axes.curvature @ along**2) / 2, fall / 2)
            if not expected > ROUNDING * point.size:
                return False
            trial = self._at(x)
            ratio = (point.value - trial.value) / expected if math.isfinite(trial.value) else -math.inf
            if ratio < 0.25:  # to the least of the parabola through what is known
                self._radius = min(length, self._radius) * min(max(fall / (2 * (fall - ratio * expected)), 0.1), 0.5)
            elif ratio > 0.75:
                self._radius = max(self._radius, 3 * length)
            if ratio > 1e-3:
                self._update(trial)
                self._trail.append(trial)
                self._life -= 1
                return True
        return False

    def _fence(self, box: Box | None) -> Box | None:
        """The box, with a logarithm kept within one stride."""
        x, places = self._point.x, self._task.space.coordinates.logarithmic
        if not len(places):
            return box
        lower, upper = box or (np.full(len(x), -np.inf), np.full(len(x), np.inf))
        lower, upper = lower.copy(), upper.copy()
        lower[places], upper[places] = x[places] - _STRIDE, x[places] + _STRIDE
        return lower, upper

    def _over_kinks(self) -> Iterator[Step]:
        """BFGS on the basis itself, until it gains no more. A Hessian would undo what that has learned of the kinks."""
        task, trail, basis, unseen = self._task, self._trail, self._basis, self._apart
        assert basis is not None
        least, window = _NEAR / 100 / task.counts.total, len(trail) + 5 * len(basis)
        yield self._step(math.nan)
        while len(trail) < window or trail[-5 * len(basis)].value - self._point.value > least:
            point, box = self._point, self._box()
            slope, unseen = task.penalty.slope(point.x, point.gradient), unseen & (point.gradient == 0)
            moving = basis * ~(self._resting(box) | unseen)[:, None]
            down = -slope @ moving
            if not down @ down > self._tolerance:
                return
            if not (found := line_search.bracket(self._at, point, slope, moving @ down, self._fence(box))):
                return
            s, y = down * found[0], (found[1].gradient - point.gradient) @ moving
            if s @ y > 0:
                basis = basis + np.outer(moving @ s, s / math.sqrt((s @ s) * (s @ y)) - y / (s @ y))
            trail.append(found[1])
            yield self._step(math.nan)

    def _leave_saddle(self) -> bool:
        """Looks for a lower point along the axes of negative curvature. Returns whether there is one."""
        task, found, resting = self._task, self._information, self._resting(self._box())
        found = resolved(self._hessian, self._product, ~resting, len(resting)) if resting.any() else found
        if task.convex or not (down := list(found.axes[:, found.signs < 0].T[:3])):
            return False
        # An axis may go far along a weight that has next to no curvature, which the unscaled matrix does not.
        values, vectors = np.linalg.eigh(self._hessian * ~resting * ~resting[:, None])
        down += [vectors[:, 0] / math.sqrt(-values[0])] if values[0] < 0 else []
        for direction in np.array(down) * math.sqrt(self._point.size):
            excess = max(abs(direction[task.space.coordinates.kind != 0]).max(initial=0) / 64, 1)
            lower = line_search.leave_saddle(
                self._at, self._point, direction / excess, -self._point.size / excess**2, task.penalty
            )
            if lower is not None:
                self._trail.append(lower)
                self._life, self._radius = 0, math.inf
                return True
        return False

    def _polish(self) -> None:
        """Further steps gain less than the objective can show, but the gradient shows that they add digits."""
        task, ceiling = self._task, self._point.value
        for _ in range(_POLISH):
            point, fence = self._point, self._fence(self._box())
            change = _within(self._model, 0.0, point.x, fence)[0]
            last = self._at(point.x + change if fence is None else (point.x + change).clip(*fence))
            before, after = (dot(task.penalty.slope(each.x, each.gradient), change) for each in (point, last))
            if not (abs(after) < abs(before) and last.value <= ceiling + _NEAR / task.counts.total):
                return
            self._update(last)
            self._trail[-1] = replace(last, value=min(last.value, point.value))
            if not 1e-6 * self._tolerance < self._gain() < abs(before) / 8:
                return


def _damping(axes: _Axes, radius: float) -> float:
    """What must be added to the curvatures for the step to be about that long, or shorter (Moré and Sorensen, 1983)."""
    damping = 0.0
    for _ in range(20):
        step = axes.slope / (axes.curvature + damping)
        if not (length := math.sqrt(step @ step)) > 1.1 * radius > 0:
            break
        damping += (length / radius - 1) * length**2 / (step @ (step / (axes.curvature + damping))).item()
    return damping


def _within(axes: _Axes, damping: float, x: Reals, box: Box | None) -> tuple[Reals, float]:
    """(the step to the least of the damped model, what that would gain). A weight that meets the box stays there."""
    roots = np.sqrt(axes.curvature + damping)
    directions, along = axes.directions / roots, axes.slope / roots
    step, gain = directions @ -along, dot(along, along) / 2
    if box is None or ((box[0] <= x + step) & (x + step <= box[1])).all():
        return step, gain
    step, gain = np.zeros(len(x)), 0.0
    while True:
        rest, room = -directions @ along, np.full(len(x), np.inf)
        np.divide(np.where(rest > 0, box[1], box[0]) - x - step, rest, out=room, where=rest != 0)
        share = min(max(room.min(initial=1), 0), 1)
        step, gain = step + share * rest, gain + (share - share**2 / 2) * float(along @ along)
        if not share < 1:
            return step, gain
        along = along * (1 - share)
        for place in np.flatnonzero(room <= share):
            step[place] *= 1 + 1e-12  # the caller clips it to the box exactly
            normal = directions[place] / max(np.linalg.norm(directions[place]), 1e-300)
            directions, along = directions - np.outer(directions @ normal, normal), along - (along @ normal) * normal
            directions[place] = 0.0
