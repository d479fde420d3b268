"""Expectation maximisation for a model of `~` factors, accelerated by SQUAREM (Varadhan and Roland, 2008).

Two EM steps, r and then r + v, are extended to `2 a r + a**2 v` with a = |r| / |v|, and one more step steadies that.
Lengths are measured by the information of the complete data, so that the units of a weight do not matter. Where the
statistics give only part of the M-step, or EM crawls, the optimiser of other models takes over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.runtime.learning import sufficient
from fgc.runtime.learning.feature_moments import FEW
from fgc.runtime.learning.losses.likelihood import InferenceOf, Likelihood
from fgc.runtime.learning.objective import Step, Task, dot
from fgc.runtime.learning.optimisers.line_search import ROUNDING
from fgc.runtime.learning.shard import Part
from fgc.runtime.learning.sufficient import Statistics, Sums

ITERATIONS = 5000
_TOL = 1e-13  # of the objective
_SLACK = 1e-11  # of the total log likelihood, times the square of the number of weights
_WARM_UP, _CRAWL = 10, 500  # iterations before the other optimiser takes over: from part of an M-step, and from all
_DORMANT, _GROWING, _WOKEN, _WAKINGS = 1e-6, 1.001, 1e-4, 3  # a probability that is too small for its growth to show


class EStep(Likelihood):
    """A `Loss` over `Statistics.space`, whose gradient is the negative of the expected sums."""

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        return self.counts(weights, gradient, sufficient.denominators(gradient), team)


class _Point(NamedTuple):
    w: Array
    value: float
    sums: Sums
    following: Array  # the M-step
    information: Array

    def square(self, change: Array) -> float:
        return dot(self.information * change, change)


def applies(task: Task) -> bool:
    program = task.program
    return program.is_directed and not (program.priors or task.options.batch_size) and any(sufficient.kinds(program)[0])


def em(task: Task, inference: InferenceOf, finish: Callable[[Task], Iterator[Step]]) -> Iterator[Step]:
    """Each step is one E-step. `finish` is the other optimiser."""
    statistics = Statistics(task.program, task.space)
    loss: Callable[[Part, Team], EStep] = partial(EStep, inference=inference)
    return _Run(task, statistics, replace(task, space=statistics.space).mean(loss)).steps(finish)


class _Run:
    def __init__(self, task: Task, statistics: Statistics, function: Callable[[Array], tuple[float, Array]]) -> None:
        self._task, self._statistics, self._function = task, statistics, function
        self._closed = statistics.closed and bool(task.penalty.absent.all())
        self._count = 0
        self._best: _Point
        self._step: Step

    def steps(self, finish: Callable[[Task], Iterator[Step]]) -> Iterator[Step]:
        task = self._task
        converged = yield from self._cycles()
        if converged:
            yield replace(self._step, x=self._statistics.free(self._unvisited_reset(self._best)), converged=True)
            return
        for step in finish(replace(task, space=replace(task.space, start=self._step.x))):
            yield replace(step, iteration=step.iteration + self._step.iteration)

    def _at(self, w: Array) -> Generator[Step, None, _Point]:
        statistics = self._statistics
        value, negative = statistics.summed(self._function, w)
        sums = Sums(-negative.above, -negative.below)
        if not (math.isfinite(value) and np.isfinite(sums).all()):
            value, sums = math.inf, Sums(*np.zeros((2, len(w))))
        following = statistics.maximum(w, sums)
        x = statistics.free(w)
        value += 0.0 if self._closed else self._task.penalty(x)
        point = _Point(w, value, sums, following, statistics.information(np.maximum(w, following), sums))
        if not self._count or value <= self._best.value + self._rounding:
            gain = point.square(following - w) / 2
            self._best, self._step = point, Step(0, x, value, math.sqrt(2 * gain), gain=gain)
        self._step, self._count = replace(self._step, iteration=self._count), self._count + 1
        yield self._step
        return point

    @property
    def _rounding(self) -> float:
        return 10 * ROUNDING * max(abs(self._best.value), 1.0)

    def _cycles(self) -> Generator[Step, None, bool]:
        """Returns whether it has converged."""
        task, statistics, longest, wakings = self._task, self._statistics, 4.0, 0
        most = _WARM_UP if not self._closed else _CRAWL if len(task.space) <= FEW else math.inf
        first = yield from self._at(statistics.declared(task.space.start))
        while self._count < most and math.isfinite(first.value):
            second = yield from self._at(first.following)
            if not second.value <= first.value + self._rounding:
                return False
            r, rest = second.w - first.w, second.following - second.w
            length = math.sqrt(second.square(r) / max(second.square(rest - r), 1e-300))
            if self._closed and second.square(rest) * max(length, 1.0) < self._tolerance:
                dormant = statistics.share & (second.w < _DORMANT) & (second.following > _GROWING * second.w)
                if (wakings := wakings + 1) > _WAKINGS or not dormant.any():
                    return True
                first = yield from self._at(statistics.normalised(np.where(dormant, _WOKEN, second.following)))
                continue
            length, third = min(length, longest), None
            if length > 1:
                leap = first.w + 2 * length * r + length**2 * (rest - r)
                third = yield from self._at(statistics.normalised(statistics.inside(leap, second.following, 0.1)))
                third = (yield from self._at(third.following)) if math.isfinite(third.value) else third
            if third and third.value <= second.value + self._rounding:
                first, longest = third, longest * (4 if length == longest else 1)
            else:
                first, longest = (yield from self._at(second.following)), max(length / 2, 2.0) if third else longest
        return False

    @property
    def _tolerance(self) -> float:
        """Of what is left to gain."""
        task, size = self._task, max(abs(self._best.value), 1e-3)
        if task.options.tol is not None:
            return task.options.tol * size
        return max(_TOL * size, _SLACK * len(task.space) ** 2 / task.census.total)

    def _unvisited_reset(self, point: _Point) -> Array:
        """Its weights, but a row of a table that the examples never reach is as it was declared."""
        task, w = self._task, point.w.copy()
        unvisited = self._statistics.share & (self._statistics.row_sums(point.sums.above) < 1e-12 / task.census.total)
        for name, span in task.space.spans.items() if unvisited.any() and not task.space.warm else ():
            shape = task.space.places[name].row
            if unvisited[span].any():
                declared = np.broadcast_to(task.program.weights[name].first_value(shape), shape).ravel()
                w[span] = np.where(unvisited[span], declared + 1e-300, w[span])
        return self._statistics.normalised(w)
