"""Averaged Adam, for gradients that are sampled or approximate, which would mislead a line search.

Steps are in preconditioned coordinates. The rate of each named weight is halved when a stretch of steps
turns back, and doubled when it goes straight on. The answer is an average of the iterates that favours the later
ones (Shamir and Zhang). The same average of the gradients is the gap between the model's statistics and the data's.
It has converged when that gap and its own error are within `tol` standard deviations of an example's statistics.
Persistent chains can stick in a phase that other weights led them to, so fresh ones must then confirm the gap.

Past a phase transition a fixed point jumps, and its objective rises or turns negative. The descent then goes back to
its best stretch, with fresh messages and shorter steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Reals
from fgc.runtime.learning.objective import LossOf, Step, Task, dot
from fgc.runtime.learning.optimisers.line_search import OVERFLOW
from fgc.runtime.learning.optimisers.preconditioner import Preconditioned
from fgc.runtime.learning.options import SAMPLERS
from fgc.runtime.learning.parameter_vector import Space

STEPS = 2000
_RATE, _MOMENTUM, _MEMORY = 0.05, 0.8, 0.99
_STRETCH = 20  # steps
_ALIKE = 5.0  # the ratio of two gradients
_STRAIGHT, _CROOKED = 0.6, 0.15  # the ratio of the distance covered to the length of the path
_MOST_GAIN, _TURNS = 64.0, 3
_RECENCY = 5  # step t counts t**5 in the average
_CHECKS, _BATCHES = 10, 8  # stretches of fresh chains at most, and the batches whose spread gives their error
_NEGATIVE = -1e-3  # an NLL that rounding does not explain
_RISE, _SETBACKS = 0.02, 3  # a share of the objective, and how often the descent may go back
_JUMP = 0.25  # a share that long steps alone do not explain
_FORGONE = 0.01  # of the gain, to stay clear of a transition
_FAR = 8.0  # moderate changes of a weight
_STALLED = 25  # stretches in which the gap does not shrink


def adam(task: Task, loss: LossOf, method: str, start: Reals) -> Iterator[Step]:
    """A step's objective is an average of the loss's values, which are NaN from a sampler."""
    coordinates = Preconditioned(task, start, probed=True)
    return coordinates.steps(_steps(task, coordinates, loss, method))


def _steps(task: Task, coordinates: Preconditioned, loss: LossOf, method: str) -> Iterator[Step]:
    tol = _tolerance(task, method) if task.options.tol is None else task.options.tol
    rates, setbacks, gaps = _Rates(task.space, coordinates.start), 0, list[float]()
    descent, records = _Descent(task, coordinates, loss, coordinates.start), list[Step]()  # each lower than the last
    refuted = 0  # the times that fresh chains disagreed
    jump: str | None = None  # once there is one, even a stationary point may be in the wrong phase
    for iteration in itertools.count():
        step = descent.advance(iteration, rates.of_places)
        rates.follow(descent.x)
        records = records or [step]
        if not np.isfinite(descent.gap_square).all():
            yield replace(records[-1], iteration=iteration, doubt=OVERFLOW)
            return
        if descent.steps % _STRETCH:
            yield step
            continue
        (lowest, recent), best = descent.stretch(step), records[-1]
        if lowest < _NEGATIVE:
            jump = _diverged(method, lowest)
        elif len(records) > 1 and recent.objective > (1 + _JUMP) * best.objective:
            jump = jump or _unstable(method)
        if lowest < _NEGATIVE or recent.objective > (1 + _RISE) * best.objective:
            descent, gaps, setbacks = _Descent(task, coordinates, loss, best.x), [], setbacks + 1
            step = replace(best, iteration=iteration, doubt=_unstable(method) if setbacks > _SETBACKS else None)
            rates.retreat(best.x)
        else:
            if recent.objective < best.objective:
                records = [records[0], *_near(records[0], [*records[1:], recent])]
            name, gap = descent.widest_gap()
            gaps.append(gap)
            rates.adapt()
            if gap <= tol and (runaway := descent.runaway()).any():
                step = replace(step, runaway=runaway)
            elif rates.settled and gap <= tol and method not in SAMPLERS:
                step = replace(step, converged=True)
            elif rates.settled and gap <= tol:
                descent, gaps = _Descent(task, coordinates, loss, step.x), []
                name, gap = descent.gap_at_start(min(iteration // (4 * _STRETCH) + 1, _CHECKS) * _STRETCH)
                agrees = gap <= 2 * tol  # `tol` bounds one standard error of the gap that they are to confirm
                refuted += not agrees
                step = replace(step, converged=agrees, doubt=_refuted(name, gap) if refuted > _SETBACKS else None)
                rates.retreat(step.x)
            elif tol and rates.settled and min(gaps[-_STALLED:]) > min(gaps[:-_STALLED], default=math.inf):
                step = replace(step, doubt=_stalled(method, name, gap, tol))
        if setbacks > _SETBACKS or (jump and (step.converged or step.doubt)):
            step = replace(_safe(records), iteration=iteration, doubt=jump or step.doubt)
        yield step


def _near(start: Step, records: list[Step]) -> list[Step]:
    """The records that have made nearly all of the last one's gain."""
    least = records[-1].objective
    return [record for record in records if record.objective - least <= _FORGONE * (start.objective - least)]


def _safe(records: list[Step]) -> Step:
    """The last of the gain is made at the brink, where inference with the weights would be as unstable."""
    return records[min(len(records) - 1, 1)]


def _tolerance(task: Task, method: str) -> float:
    """A part of the standard error of the data's own statistics, within what a sampler can reach."""
    tol = min(max(0.25 / math.sqrt(task.counts.total), 0.005), 0.025)
    return tol if method in SAMPLERS else tol / 5


def _diverged(method: str, loss: float) -> str:
    cause = "a lower bound on log Z" if method == "meanfield" else "the estimate of log Z"
    return (
        f"learning with {method} began to diverge: the weights exploit {cause}, which gives an NLL of {loss:.3g}, "
        "and none is negative. These weights stop short of that; a higher `l2` keeps the optimum away from it"
    )


def _unstable(method: str) -> str:
    return (
        f"the fixed point of {method} jumps near the optimum, as at a phase transition. These weights stop short "
        f"of that, with {1 - _FORGONE:.0%} of the gain; a higher `l2` keeps the optimum away from it"
    )


def _stalled(method: str, name: str, gap: float, tol: float) -> str:
    remedy = "raise `sweeps` or `chains`" if method == "gibbs" else 'raise `l2`, or set `method` to "gibbs"'
    return (
        f"under {method}, the model's statistics of `{name}` stay {gap:.2g} standard deviations from the data's, "
        f"and `tol` is {tol:.2g}; {remedy}"
    )


def _refuted(name: str, gap: float) -> str:
    return (
        f"with fresh chains, the model's statistics of `{name}` are {gap:.2g} standard deviations from the data's, so "
        "the chains do not mix at these weights; raise `sweeps` or `l2`"
    )


class _Descent:
    """Adam from one start, with inference of its own, and its averages."""

    def __init__(self, task: Task, coordinates: Preconditioned, loss: LossOf, start: Reals) -> None:
        self._space, self._penalty, self._variance = task.space, coordinates.penalty, coordinates.variance
        self._loss = coordinates.function(task.mean(loss))
        self._constraints = replace(self._penalty, l2=np.zeros(len(start)))
        self.x = self._average = start
        self._momentum, self._square, self._gap, self.gap_square, self._recent = np.zeros((5, len(start)))
        self._outward = np.zeros(len(start), np.int32)  # steps since the gradient last pulled each weight towards 0
        self._objective, self._values = 0.0, list[tuple[float, float]]()  # of this stretch: (loss, penalty)
        self.steps, self._concentration = 0, 0.0  # 1 / the steps that an average is worth

    def advance(self, iteration: int, rates: Reals) -> Step:
        """Returns the average up to the point that it leaves."""
        x, penalty, t = self.x, self._penalty, self.steps + 1
        (value, gradient), paid = self._loss(x), penalty(x)
        gradient += penalty.l2 * x
        self._outward = (self._outward + 1) * (gradient * np.sign(x) <= 1e-9 * np.sqrt(self._variance))
        share = (_RECENCY + 1) / (t + _RECENCY)
        self._average = self._average + share * (x - self._average)
        self._objective += share * (value + paid - self._objective)
        self._concentration = (1 - share) ** 2 * self._concentration + share**2
        self._recent += x
        self._values.append((value, paid))
        with np.errstate(over="ignore", invalid="ignore"):
            self._gap += share * (gradient - self._gap)
            self.gap_square += share * (gradient**2 - self.gap_square)
            self._momentum += (gradient - self._momentum) * ((1 - _MOMENTUM) / (1 - _MOMENTUM**t))
            self._square += (gradient**2 - self._square) * ((1 - _MEMORY) / (1 - _MEMORY**t))
            length = rates / self._sizes()
            moved, self._slope = x - length * self._momentum, penalty.slope(x, self._gap)
            self.x, self.steps = moved if penalty.smooth else self._constraints.proximal(moved, length), t
            return Step(iteration, self._average, self._objective, math.sqrt(dot(self._slope, self._slope)))

    def _sizes(self) -> Reals:
        """The sizes of the gradients.

        Entries of like size share one, or they would drift where only differences matter.
        """
        space, sizes = self._space, np.sqrt(self._square)
        largest = space.by_name({name: sizes[span].max(initial=0) for name, span in space.spans.items()})
        rounding = 1e-5 * np.sqrt(self._variance) + 1e-8  # which must not drive a weight that nothing depends on
        np.add(np.minimum(_ALIKE * sizes, largest), rounding, out=sizes)
        return np.asarray(sizes)

    def stretch(self, last: Step) -> tuple[float, Step]:
        """Ends one: (its lowest loss, its mean step)."""
        values, x = (
            np.array(self._values),
            (self._recent / _STRETCH).clip(self._penalty.lower, self._penalty.upper),
        )
        self._recent[:], self._values = 0.0, []
        return float(values[:, 0].min()), replace(last, x=x, objective=float(values.sum()) / _STRETCH)

    def runaway(self) -> Reals:
        """The unpenalised weights that have gone far, and that nothing has pulled back for long; 0 for the rest."""
        penalty = self._penalty
        unbounded = penalty.absent & np.isinf(np.where(self.x > 0, penalty.upper, penalty.lower))
        return np.where(unbounded & (abs(self.x) > _FAR) & (self._outward > 5 * _STRETCH), self.x, 0.0)

    def widest_gap(self) -> tuple[str, float]:
        """The widest gap of the average, with its sampling error."""
        return self._widest(self._slope**2 + self._concentration * abs(self.gap_square - self._gap**2))

    def gap_at_start(self, steps: int) -> tuple[str, float]:
        """The widest gap before any step.

        It is that of so many gradients, after as many to burn in, less what their noise explains.
        """
        batches = np.zeros((_BATCHES, len(self.x)))
        for step in range(-steps // 2, steps):
            gradient = self._loss(self.x)[1]
            batches[step * _BATCHES // steps] += gradient * (step >= 0)
        batches /= np.bincount(np.arange(steps) * _BATCHES // steps)[:, None]
        slope = self._penalty.slope(self.x, batches.mean(axis=0) + self._penalty.l2 * self.x)
        return self._widest(slope**2 - 4 * batches.var(axis=0, ddof=1) / _BATCHES)

    def _widest(self, error: Reals) -> tuple[str, float]:
        """The named weight with the widest gap, and that gap.

        Each is measured by the root mean square over its entries.
        """
        spread, spans = self._variance + self._penalty.l2, self._space.spans
        squares = {name: error[span].sum() / max(spread[span].sum(), 1e-12) for name, span in spans.items()}
        gaps = [(name, math.sqrt(max(square, 0))) for name, square in squares.items()]
        return max(gaps, key=lambda pair: pair[1], default=("", 0.0))


class _Rates:
    def __init__(self, space: Space, start: Reals) -> None:
        self._space, self._stretches = space, 0
        self._gains, self._turns = dict.fromkeys(space.spans, 1.0), dict.fromkeys(space.spans, 0)
        self._most = dict.fromkeys(space.spans, _MOST_GAIN)
        self._x: Reals
        self._path: Reals  # the length of each weight's steps in this stretch
        self._begin(start, np.zeros(len(start)))

    @property
    def settled(self) -> bool:
        """Whether every weight has turned back. A small gradient alone could be a plateau."""
        return min(self._turns.values(), default=_TURNS) >= _TURNS

    def follow(self, x: Reals) -> None:
        self._path += abs(x - self._x)
        self._x = x

    def adapt(self) -> None:
        """Ends a stretch. Rates fall no faster than 1 / t, so the weights can still go any distance."""
        travel, path, self._stretches = self._x - self._origin, self._path, self._stretches + 1
        for name, span in self._space.spans.items():
            now, length, gain = travel[span], math.sqrt(dot(path[span], path[span])), self._gains[name]
            distance, agreement = math.sqrt(dot(now, now)), dot(now, self._travel[span])
            if agreement < 0 or distance <= _CROOKED * length:
                gain, self._turns[name] = max(gain / 2, 1 / (4 * self._stretches)), self._turns[name] + 1
            elif agreement > 0 and distance > _STRAIGHT * length:
                gain *= 2
            self._gains[name] = min(gain, self._most[name])
        self._begin(self._x, travel)

    def retreat(self, x: Reals) -> None:
        """No rate is again more than half of what it was."""
        self._most = {name: gain / 2 for name, gain in self._gains.items()}
        self._gains = dict(self._most)
        self._begin(x, np.zeros(len(x)))

    def _begin(self, x: Reals, travel: Reals) -> None:
        self._origin, self._x, self._travel, self._path = x, x, travel, np.zeros(len(x))
        self.of_places = _RATE * self._space.by_name(self._gains)
