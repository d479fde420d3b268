"""Expectation maximisation for a model of `~` factors, accelerated by SQUAREM (Varadhan and Roland, 2008).

Two EM steps, r and then r + v, are extended to `2 a r + a**2 v` with a = |r| / |v|, and one more step steadies that.
Lengths are measured by the information of the complete data, so that the units of a weight do not matter. The
optimiser of other models takes over where the statistics give only part of the M-step, or EM crawls. Where a variable
is hidden, it also judges the end, which may be a saddle. If its Hessians are dear, quasi-Newton steps in the metric of
the complete data go most of the way first (Jamshidian and Jennrich, 1997).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.records import changed
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.runtime.learning import sufficient
from fgc.runtime.learning.losses.likelihood import InferenceOf, Likelihood
from fgc.runtime.learning.objective import Smooth, Step, Task, dot
from fgc.runtime.learning.optimisers import line_search
from fgc.runtime.learning.optimisers.convergence import SHRUNK, granularity
from fgc.runtime.learning.optimisers.curvature import Curvature
from fgc.runtime.learning.optimisers.line_search import ROUNDING
from fgc.runtime.learning.sufficient import Maximum, Statistics

Descent = Callable[[Reals], Iterator[Step]]  # from a start
Optimiser = Callable[[Task, Smooth, Reals], Iterator[Step]]

ITERATIONS = 5000
_TOL = 1e-13  # of the objective
_SLACK = 1e-11  # of the total log likelihood, times the square of the number of weights
_WARM_UP = 6  # iterations before the other optimiser takes over from part of an M-step
_DEAR = 40  # weights, from which a Hessian costs more than a whole descent by gradients
_CRAWL, _CRAWL_PER_WEIGHT = 40, 3  # and from all of one: about what Newton's method would cost
_DORMANT, _GROWING, _WOKEN, _WAKINGS = 1e-6, 1.001, 1e-4, 3  # a probability that is too small for its growth to show


class EStep(Likelihood):
    """A `Loss` over `Statistics.space`, whose gradient is the negative of the expected sums."""

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        return self.counts(weights, gradient, sufficient.denominators(gradient), team)


class _Point(NamedTuple):
    w: Reals
    value: float
    following: Maximum

    def square(self, change: Reals) -> float:
        """The squared length of a change, in the total information."""
        return float(np.einsum("i,i,i", self.following.information, change, change))


def em(
    task: Task, statistics: Statistics, inference: InferenceOf, loss: Callable[[], Smooth], finish: Optimiser
) -> Descent:
    """Each step is one E-step. `loss` makes the function for the other optimiser, `finish`."""
    expectations = task.corpus.total(statistics.space, partial(EStep, inference=inference))
    return lambda start: _Run(task, statistics, expectations, start).steps(loss, finish)


class _Run:
    def __init__(
        self, task: Task, statistics: Statistics, expectations: Callable[[Reals], tuple[float, Reals]], start: Reals
    ) -> None:
        self._task, self._statistics, self._expectations, self._start = task, statistics, expectations, start
        self._coordinates, self._count = task.space.coordinates, 0
        self._best: _Point
        self._step: Step

    def steps(self, loss: Callable[[], Smooth], finish: Optimiser) -> Iterator[Step]:
        task = self._task
        converged = yield from self._cycles()
        if self._collapsed():
            yield replace(self._step, collapsed=True)
        elif converged and not (task.hidden and task.is_small):
            yield replace(self._step, converged=True, bounded=self._statistics.on_bounds(self._best.following))
        else:
            if not self._statistics.closed and task.is_small:
                yield from self._approach(loss())
            for step in finish(task, loss(), self._step.x):
                yield changed(step, iteration=step.iteration + self._step.iteration)

    def _approach(self, loss: Smooth) -> Iterator[Step]:
        """L-BFGS, for at most the work of a Hessian. It leaves a scale that shrinks to the optimiser that judges it."""
        task, start, count = self._task, self._step.x, len(self._step.x)
        others = np.flatnonzero(~task.space.among(self._statistics.kinds))
        if count < max(_DEAR, 4 * len(others)) or not math.isfinite(self._step.objective):
            return
        at, axes, logs = line_search.penalised(loss, task.penalty), np.eye(count), self._coordinates.logarithmic
        point, changes = at(start), self._coordinates.push(start, self._best.w, axes)
        curvature = changes**2 @ self._best.following.information / task.counts.total
        curvature[others] = abs(loss.hessian(start, point.gradient, axes[others])[:, others].diagonal())
        curvature += task.penalty.l2
        if not np.isfinite(curvature).all():
            return
        history = Curvature(np.where(curvature > 0, curvature, 1.0) ** -0.5, task.team)
        for _ in range(2 * count):
            slope = task.penalty.slope(point.x, point.gradient)
            if not 0 < (norm := math.sqrt(dot(slope, slope))) < math.inf:
                return
            direction = history.direction(slope)
            gain = -dot(slope, direction) / 2 if len(history.order) > _WARM_UP else math.nan
            self._step = Step(self._step.iteration + 1, point.x, point.value, norm, gain=gain)
            yield self._step
            box = line_search.box_around(point.x, slope, task.penalty)
            following = None if gain < _TOL * point.size else line_search.search(at, point, slope, direction, box)
            if following is None or abs(following.x - start)[logs].max(initial=0) > SHRUNK / 2:
                return
            if dot(s := following.x - point.x, y := following.gradient - point.gradient) > 0:
                history.add(s, y if box is None else y * (s != 0))
            point = following

    def _at(self, w: Reals) -> Generator[Step, None, _Point]:
        task, statistics, total = self._task, self._statistics, self._task.counts.total
        value, negative = self._expectations(np.concatenate([w, w]))
        if not math.isfinite(value + negative.sum()):
            value, negative = math.inf, np.zeros(len(negative))
        value = (value + task.prior(w)[0] if task.program.priors else value) / total
        x = self._coordinates.free(w)
        point = _Point(w, value if statistics.closed else value + task.penalty(x), statistics.maximum(w, -negative))
        if not self._count or point.value <= self._best.value + self._rounding:
            gain = point.square(point.following.w - w) / (2 * total)
            known = gain if statistics.closed else math.nan  # part of an M-step says nothing of the other weights
            self._best, self._step = point, Step(self._count, x, point.value, math.sqrt(2 * gain), gain=known)
        else:
            self._step = changed(self._step, iteration=self._count)
        self._count += 1
        yield self._step
        return point

    @property
    def _rounding(self) -> float:
        return 10 * ROUNDING * max(abs(self._best.value), 1.0)

    def _cycles(self) -> Generator[Step, None, bool]:
        """Returns whether it has converged."""
        task, statistics, longest, wakings = self._task, self._statistics, 4.0, 0
        most = _CRAWL + _CRAWL_PER_WEIGHT * len(task.space) if task.is_small else math.inf
        first = yield from self._at(self._coordinates.declared(self._start))
        while self._count < (most if statistics.closed else _WARM_UP) and math.isfinite(first.value):
            second = yield from self._at(first.following.w)
            if not second.value <= first.value + self._rounding or self._collapsed():
                return False
            following = second.following.w
            r, rest = second.w - first.w, following - second.w
            length = math.sqrt(second.square(r) / max(second.square(rest - r), 1e-300))
            if statistics.closed and second.square(rest) * max(length, 1.0) < self._tolerance:
                dormant = statistics.share & (second.w < _DORMANT) & (following > _GROWING * second.w)
                if (wakings := wakings + 1) > _WAKINGS or not dormant.any():
                    return True
                first = yield from self._at(self._coordinates.normalised(np.where(dormant, _WOKEN, following)))
                continue
            length, third = min(length, longest) * (not task.counts.complete), None
            if length > 1:
                leap = statistics.inside(first.w + 2 * length * r + length**2 * (rest - r), following, 0.1)
                third = yield from self._at(self._coordinates.normalised(leap))
                third = (yield from self._at(third.following.w)) if math.isfinite(third.value) else third
            if third and third.value <= second.value + self._rounding:
                first, longest = third, longest * (4 if length == longest else 1)
            elif task.counts.complete:
                first = second
            else:
                first, longest = (yield from self._at(following)), max(length / 2, 2.0) if third else longest
        return False

    @property
    def _tolerance(self) -> float:
        """The tolerance on what is left to gain, in the total log likelihood."""
        task, best = self._task, self._best
        size = max(abs(best.value), 1e-3) * task.counts.total
        if task.options.tol is not None:
            return task.options.tol * size
        return max(_TOL * size, _SLACK * len(task.space) ** 2, self._granularity)

    @property
    def _granularity(self) -> float:
        return granularity(self._best.w, np.sqrt(self._best.following.information))

    def _collapsed(self) -> bool:
        """Whether a scale has shrunk to nothing, or to the rounding of its mean."""
        scales, best = self._statistics.scale, self._best
        if not scales.any():
            return False
        if any(each.are_singular(best.following.unclipped).any() for each in self._coordinates.covariances):
            return True
        if (best.following.unclipped[scales & (self._coordinates.kind != 0)] == 0).any():
            return True
        shrunk = (self._start - self._step.x)[scales & (self._coordinates.kind != 0)].max(initial=0)
        return bool(shrunk > 10 * SHRUNK or (shrunk > SHRUNK and self._granularity > 0.1))
