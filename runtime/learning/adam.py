"""Averaged Adam, for gradients that are sampled or approximate, which would mislead a line search.

A weight's step is in units of its feature's size. The rate of each named weight is halved when two stretches of steps
go opposite ways, and doubled when they go the same way. The answer is an average of the iterates that favours the later
ones (Shamir and Zhang). The same average of the gradients is the gap between the model's statistics and the data's. It
has converged when that gap, with its own standard error, is within `tol` standard deviations of an example's statistics.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fgc.base.arrays import Array
from fgc.base.team import Team
from fgc.compiler.grounding.ground import Weights
from fgc.runtime.circuits import evaluation
from fgc.runtime.learning.examples import variable_names
from fgc.runtime.learning.objective import Function, Step, Task, dot
from fgc.runtime.learning.part import Part

STEPS = 2000
_RATE, _MOMENTUM, _MEMORY = 0.1, 0.8, 0.99
_STRETCH = 20  # steps
_STRAIGHT, _MOST_GAIN, _TURNS = 0.8, 64.0, 2
_RECENCY = 5  # step t counts t**5 in the average
_PROBES, _DRAWS = 8, 2
_NEGATIVE = -1e-3  # an NLL that rounding does not explain
_STALLED = 25  # stretches in which the gap does not shrink


def adam(task: Task, loss: Function, method: str) -> Iterator[Step]:
    """A step's objective is the same average of the loss's values, which are NaN from a sampler."""
    space, penalty = task.space, task.penalty
    variance, unit = _spread(task)
    rates, constraints = _Rates(task, unit), replace(penalty, l2=np.zeros(len(space)))
    tol = _tolerance(task, method) if task.options.tol is None else task.options.tol
    x = average = sound = space.start
    momentum, square, gap, gap_square = np.zeros((4, len(space)))
    objective, recent, concentration, gaps = 0.0, 0.0, 0.0, list[float]()
    for t in itertools.count(1):
        value, gradient = loss(x)
        gradient += penalty.l2 * x
        share = (_RECENCY + 1) / (t + _RECENCY)
        average, recent = average + share * (x - average), recent + value / _STRETCH
        objective += share * (value + penalty(x) - objective)
        gap += share * (gradient - gap)
        gap_square += share * (gradient**2 - gap_square)
        concentration = (1 - share) ** 2 * concentration + share**2  # 1 / the steps that the average is worth
        slope = penalty.slope(x, gap)
        step = Step(t - 1, average, objective, math.sqrt(dot(slope, slope)))
        if not np.isfinite(gap_square).all():
            yield replace(step, x=sound, doubt="the gradient overflows; scale the data down")
            return
        if t % _STRETCH == 0:
            if recent < _NEGATIVE:
                yield replace(step, x=sound, objective=math.nan, doubt=_diverged(method, recent))
                return
            error = (slope**2 + concentration * (gap_square - gap**2)) * unit**2
            allowed = (variance + penalty.l2) * unit**2
            sizes = [error[span].sum() / max(allowed[span].sum(), 1e-12) for span in space.spans.values()]
            gaps.append(math.sqrt(max([0.0, *sizes])))
            sound, recent = average, 0.0
            rates.adapt(x, len(gaps))
            if rates.settled and gaps[-1] <= tol:
                step = replace(step, converged=True)
            elif tol and rates.settled and min(gaps[-_STALLED:]) > min(gaps[:-_STALLED], default=math.inf):
                step = replace(step, doubt=_stalled(method, list(space.spans)[int(np.argmax(sizes))], gaps[-1], tol))
        yield step
        momentum += (gradient - momentum) * ((1 - _MOMENTUM) / (1 - _MOMENTUM**t))
        square += (gradient**2 - square) * ((1 - _MEMORY) / (1 - _MEMORY**t))
        # Rounding must not drive a weight that nothing depends on.
        length = rates.of_places / (np.sqrt(square) + 1e-5 * np.sqrt(variance) + 1e-8)
        x = x - length * momentum
        x = x if penalty.smooth else constraints.proximal(x, length)


def _tolerance(task: Task, method: str) -> float:
    """A part of the standard error of the data's own statistics, within what a sampler can reach."""
    tol = min(max(0.25 / math.sqrt(task.census.total), 0.005), 0.05)
    return tol if method == "gibbs" else tol / 5


def _diverged(method: str, loss: float) -> str:
    cause = "a lower bound on log Z" if method == "meanfield" else "the estimate of log Z"
    return (
        f"learning with {method} diverged: the weights exploit {cause}, which gives an NLL of {loss:.3g}, and none is "
        'negative. These are the weights from before; raise `l2`, or set `method` to "gibbs" or "minibucket"'
    )


def _stalled(method: str, name: str, gap: float, tol: float) -> str:
    remedy = "raise `sweeps` or `chains`" if method == "gibbs" else 'raise `l2`, or set `method` to "gibbs"'
    return (
        f"under {method}, the model's statistics of `{name}` stay {gap:.2g} standard deviations from the data's, "
        f"and `tol` is {tol:.2g}; {remedy}"
    )


class _Rates:
    def __init__(self, task: Task, unit: Array) -> None:
        self._space, self._unit, self._x = task.space, unit, task.space.start
        self._travel = np.zeros(len(unit))
        self._gains, self._turns = dict.fromkeys(task.space.spans, 1.0), dict.fromkeys(task.space.spans, 0)
        self.of_places = _RATE * unit

    @property
    def settled(self) -> bool:
        """Whether every weight has turned back. A small gradient alone could be a plateau."""
        return min(self._turns.values(), default=_TURNS) >= _TURNS

    def adapt(self, x: Array, stretches: int) -> None:
        """Rates fall no faster than 1 / t, so the weights can still go any distance."""
        travel = (x - self._x) / self._unit
        for name, span in self._space.spans.items() if stretches > 1 else ():
            now, before = travel[span], self._travel[span]
            if (agreement := dot(now, before)) <= 0:
                self._gains[name] = max(self._gains[name] / 2, 1 / (4 * stretches))
                self._turns[name] += 1
            elif agreement > _STRAIGHT * math.sqrt(dot(now, now) * dot(before, before)):
                self._gains[name] = min(2 * self._gains[name], _MOST_GAIN)
        self._x, self._travel, self.of_places = x, travel, _RATE * self._unit * self._space.by_name(self._gains)


def _spread(task: Task) -> tuple[Array, Array]:
    """For each weight: (its statistic's variance in an example of random states, a change that moves scores by 1 or less)."""
    probe, total = task.corpus.total(task.space, partial(_Probe, seed=task.options.seed)), task.census.total
    probes = (probe(task.space.start) for _ in range(_PROBES))
    variables, variance = 0.0, np.zeros(len(task.space))
    for variables, statistics in probes:  # noqa: B007
        variance += statistics**2 / (_PROBES * total)
    return variance, 1 / np.sqrt(np.maximum(variance * (total / variables), 1.0))


class _Probe:
    """In the form of a `Loss`: the weighted count of variables, and noise with the variance of the summed statistics."""

    def __init__(self, part: Part, team: Team, *, seed: int) -> None:
        self._part, self._problem = part, part.problem(team)
        columns = map(part.batch.columns.get, variable_names(part.compiled.program.schema))
        labels = [zlib.crc32(column.values.astype(np.int64).tobytes()) for column in columns if column]
        self._random = np.random.default_rng([seed, *labels])  # parts of one shape must not draw alike

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        part, graph, mu = self._part, self._problem.graph, np.zeros(self._part.ground.size)
        for sign in (1, -1):
            states = self._random.integers(graph.card, size=(_DRAWS, graph.variables))
            evaluation.tally(self._problem, mu, states, sign * np.sqrt(part.totals / (2 * _DRAWS)))
        part.ground.pull(mu, gradient, team)
        return float(part.totals[graph.example].sum())
