"""A chart as a list of steps over one vector of weights, and the passes over any chart in any semiring.

The vector begins with the inputs, a matrix of which every derivation uses one entry in each row. It ends with the
goals, whose product is Z. A step writes items that no other step writes, for k below its count:

    DOT      v[target]              = the sum over k of v[a + k] v[b + k], plus v[extra] if there is one
    TIMES    v[target + k * stride] = v[a + k] v[b]
    OVER     v[target + k * stride] = v[a + k] / v[b]

SCALED holds the weights themselves, and gives up unless every item stays far from the ends of the floats' range. LOGS
holds their logarithms, and so does BEST, whose sum is the maximum. `inside` runs the steps. `outside` is its reverse,
which gives marginals, or max-marginals. `covariances` is both in the expectation semiring (Li and Eisner), and `derive`
walks down from one goal, to a draw or to the best derivation.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from fgc.base.arrays import Bytes, Integers, Integers32, Reals, Unsigned64, runs
from fgc.base.jit import inline, kernel
from fgc.base.rng import uniform
from fgc.base.simd import any_lane, exp, lane_max, lane_sum, maximum, stopped, store, store_first, width

DOT, TIMES, OVER = 0, 1, -1  # the last two are the power of v[b]
SCALED, LOGS, BEST = range(3)
_LEAST, _HUGE = 1e-150, 1e308
_COUNT = 4  # of a step's columns: kind, target, a, b, count, and extra or stride
KEPT = 256  # charts of one kind, each for one length
_LANES = 8
_splat, _, _load_first = width(_LANES)


class Chart:
    """Items are addresses in the vector. Each method adds a step for each entry of its arguments, which broadcast."""

    def __init__(self, inputs: int, ones: int = 1) -> None:
        self.inputs, self.one, self.size = inputs, inputs, inputs + ones  # `one` begins a run of the semiring's unit
        self.ones, self._steps = ones, list[Integers32]()

    def items(self, *shape: int) -> Integers:
        self.size += math.prod(shape)
        return np.arange(self.size - math.prod(shape), self.size).reshape(shape)

    def dot(self, target: Any, a: Any, b: Any, count: Any, extra: Any = -1) -> None:
        self._add(DOT, target, a, b, count, extra)

    def times(self, target: Any, a: Any, b: Any, count: Any = 1) -> None:
        self._add(TIMES, target, a, b, count, 1)

    def over(self, target: Any, a: Any, b: Any, count: Any, stride: int) -> None:
        self._add(OVER, target, a, b, count, stride)

    def _add(self, *columns: Any) -> None:
        self._steps.append(steps := np.empty((np.broadcast(*columns).size, len(columns)), np.int32))
        for place, column in enumerate(columns):
            steps[:, place] = column

    def finished(self, goals: int = 1) -> Chart:
        self.goals, self.steps, self._steps = goals, np.concatenate(self._steps), []
        self._longest = int(self.steps[:, _COUNT].max())
        return self

    def room(self) -> Reals:
        """A workspace for the terms of one step."""
        return np.empty(self._longest + _LANES)

    @cached_property
    def writer(self) -> Integers32:
        """[size]: the step that writes each item, or -1."""
        kind, target, _, _, count, stride = self.steps.T
        count, writer = np.where(kind == DOT, 1, count), np.full(self.size, -1, np.int32)
        items = target.repeat(count) + stride.repeat(count) * runs(np.zeros(len(count), np.int64), count)
        writer[items] = np.arange(len(count)).repeat(count)
        return writer


@inline
def _step(steps: Integers32, s: int) -> tuple[Any, ...]:
    row = steps[s]
    return np.int64(row[0]), np.int64(row[1]), np.int64(row[2]), np.int64(row[3]), np.int64(row[4]), np.int64(row[5])


@inline
def _zero(semiring: int) -> float:
    return 0.0 if semiring == SCALED else -math.inf


@inline
def _terms(value: Reals, a: int, b: int, k: int, count: int, semiring: int) -> Any:
    """The terms of a DOT from k on, and zeros past its last."""
    x, y = _load_first(value, a + k, count - k, _zero(semiring)), _load_first(value, b + k, count - k, 0.0)
    return x * y if semiring == SCALED else x + y


@inline
def _dot(value: Reals, a: int, b: int, count: int, extra: int, semiring: int) -> float:
    other: float = value[extra] if extra >= 0 else _zero(semiring)
    peaks, totals = _splat(other), _splat(0.0)
    if semiring == SCALED:
        for k in range(0, count, _LANES):
            totals += _terms(value, a, b, k, count, semiring)
        return float(lane_sum(totals) + other)
    for k in range(0, count, _LANES):
        peaks = maximum(peaks, _terms(value, a, b, k, count, semiring))
    peak: float = lane_max(peaks)
    if semiring == BEST or peak == -math.inf:
        return peak
    for k in range(0, count, _LANES):
        totals += exp(_terms(value, a, b, k, count, semiring) - peak)
    return peak + math.log(lane_sum(totals) + (math.exp(other - peak) if extra >= 0 else 0.0))


@inline
def _is_safe(x: float) -> bool:
    """Whether it is 0, or its product with another such number can neither underflow nor overflow."""
    return x == 0 or _LEAST < x < 1 / _LEAST


@inline
def _scale(w: Reals, value: Reals) -> float:
    """Writes exp(w) with each row's greatest entry as 1. Returns the log of the factor left out, or NaN if unsafe."""
    (rows, columns), shift = w.shape, 0.0
    for i in range(rows):
        peak = -_HUGE
        for k in range(columns):
            peak = max(peak, w[i, k])
        for k in range(0, columns, _LANES):
            gaps = _load_first(w, i * columns + k, columns - k, -math.inf) - peak
            if any_lane((gaps <= math.log(_LEAST)) & (gaps > -math.inf)):
                return math.nan
            store_first(value, i * columns + k, columns - k, exp(gaps))
        shift += peak
    return shift


@kernel
def inside(steps: Integers32, w: Reals, ones: int, goals: int, value: Reals, semiring: int, stop: Bytes) -> float:
    """Fills `value` from the log weights w, and returns log Z; NaN if SCALED cannot hold an item.

    A quotient by the semiring's zero is its zero.
    """
    scaled = semiring == SCALED
    shift = _scale(w, value) if scaled else 0.0
    if math.isnan(shift):
        return math.nan
    for i in range(0 if scaled else len(w)):
        for k in range(w.shape[1]):
            value[i * w.shape[1] + k] = w[i, k]
    value[w.size : w.size + ones] = 1.0 if scaled else 0.0
    for s in range(len(steps)):
        kind, target, a, b, count, extra = _step(steps, s)
        if s % 4096 == 0 and stopped(stop):
            return -math.inf
        if kind == DOT:
            value[target] = total = _dot(value, a, b, count, extra, semiring)
            if scaled and not _is_safe(total):
                return math.nan
            continue
        by = value[b]
        if kind == OVER and by != _zero(semiring):
            by = 1 / by if scaled else -by
        for k in range(count):
            x = value[np.uint64(a + k)]
            value[np.uint64(target + k * extra)] = x = x * by if scaled else x + by
            if scaled and not _is_safe(x):
                return math.nan
    for goal in value[len(value) - goals :]:
        shift += math.log(goal) if scaled else goal
    return shift


@inline
def _share(value: Reals, target: int, a: int, b: int, count: int, extra: int, semiring: int, room: Reals) -> None:
    """room[k] is the share of term k in a DOT that is not zero, and room[count] the extra's; for BEST, their logs."""
    other, whole = value[extra] if extra >= 0 else _zero(semiring), value[target]
    if semiring == SCALED:
        for k in range(0, count, _LANES):
            store(room, k, _terms(value, a, b, k, count, semiring) * (1 / whole))
        room[count] = other / whole
        return
    for k in range(0, count, _LANES):
        gaps = _terms(value, a, b, k, count, semiring) - whole
        store(room, k, gaps if semiring == BEST else exp(gaps))
    room[count] = other - whole if semiring == BEST else math.exp(other - whole) if extra >= 0 else 0.0


@inline
def _receive(belief: Reals, item: int, amount: float, best: bool) -> None:
    at = np.uint64(item)
    belief[at] = max(belief[at], amount) if best else belief[at] + amount


@kernel
def outside(steps: Integers32, goals: int, value: Reals, semiring: int, room: Reals, belief: Reals) -> None:
    """The outside pass: the derivative of log Z in each item's log weight, which is a marginal.

    It follows `inside`, if Z is not zero. For BEST, the best score of a derivation through each item, unless the item
    feeds a quotient.
    """
    best = semiring == BEST
    nothing = -math.inf if best else 0.0
    belief[:] = nothing
    score = 0.0
    for each in value[len(value) - goals :]:
        score += each
    belief[len(belief) - goals :] = score if best else 1.0
    for s in range(len(steps) - 1, -1, -1):
        kind, target, a, b, count, extra = _step(steps, s)
        if kind != DOT:
            for k in range(count):
                flow = belief[np.uint64(target + k * extra)]
                _receive(belief, a + k, flow, best)
                _receive(belief, b, flow if best else kind * flow, best)
        elif belief[target] != nothing and value[target] > _zero(semiring):
            _share(value, target, a, b, count, extra, semiring, room)
            flow = belief[target]
            for k in range(count):
                part = flow + room[k] if best else flow * room[k]
                _receive(belief, a + k, part, best)
                _receive(belief, b + k, part, best)
            if extra >= 0:
                _receive(belief, extra, flow + room[count] if best else flow * room[count], best)


@kernel
def covariances(steps: Integers32, value: Reals, belief: Reals, room: Reals, mean: Reals, covariance: Reals) -> None:
    """After `outside` in LOGS: the derivatives of `value` and of `belief`, as the inputs move along those in `mean`.

    Both arrays are otherwise zeros.
    """
    for s in range(len(steps)):
        kind, target, a, b, count, extra = _step(steps, s)
        if kind != DOT:
            for k in range(count):
                mean[target + k * extra] = mean[a + k] + kind * mean[b]
        elif value[target] > -math.inf:
            _share(value, target, a, b, count, extra, LOGS, room)
            mean[target] = room[count] * mean[extra] if extra >= 0 else 0.0
            for k in range(count):
                mean[target] += room[k] * (mean[a + k] + mean[b + k])
    for s in range(len(steps) - 1, -1, -1):
        kind, target, a, b, count, extra = _step(steps, s)
        if kind != DOT:
            for k in range(count):
                covariance[a + k] += covariance[target + k * extra]
                covariance[b] += kind * covariance[target + k * extra]
        elif value[target] > -math.inf:
            _share(value, target, a, b, count, extra, LOGS, room)
            for k in range(count):
                part = room[k] * (covariance[target] + belief[target] * (mean[a + k] + mean[b + k] - mean[target]))
                covariance[a + k] += part
                covariance[b + k] += part
            if extra >= 0:
                covariance[extra] += room[count] * (covariance[target] + belief[target] * (mean[extra] - mean[target]))


@inline
def pick(room: Reals, count: int, best: bool, random: Unsigned64) -> int:
    """One of room[:count]: the greatest, or one drawn in proportion to them."""
    chosen = 0
    if best:
        for k in range(count):
            chosen = k if room[k] > room[chosen] else chosen
        return chosen
    left = 0.0
    for k in range(count):
        left += room[k]
    left *= uniform(random, 0)
    for k in range(count):
        if room[k] > 0 and left >= 0:
            chosen, left = k, left - room[k]
    return chosen


@kernel
def term_of(steps: Integers32, s: int, value: Reals, best: bool, room: Reals, random: Unsigned64) -> int:
    """The best term of a DOT, or a drawn one; -1 for its extra."""
    _, target, a, b, count, extra = _step(steps, s)
    _share(value, target, a, b, count, extra, BEST if best else LOGS, room)
    k = pick(room, count + 1, best, random)
    return k if k < count else -1


@kernel
def derive(
    steps: Integers32,
    writer: Integers32,
    columns: int,
    value: Reals,
    best: bool,
    room: Reals,
    random: Unsigned64,
    stack: Integers,
    chosen: Integers32,
) -> None:
    """Traces derivations through a chart without quotients or extras, after `inside`.

    The chart's inputs are a matrix [terms, columns]. Each row of chosen[derivations, terms] gets the column of each
    term that one derivation uses.
    """
    for row in range(len(chosen)):
        stack[0], waiting = len(value) - 1, 1
        while waiting:
            waiting -= 1
            item = stack[waiting]
            if item < columns * chosen.shape[1]:
                chosen[row, item // columns] = item % columns
            elif writer[item] >= 0:
                kind, target, a, b, _, _ = _step(steps, writer[item])
                k = term_of(steps, np.int64(writer[item]), value, best, room, random) if kind == DOT else item - target  # type: ignore[arg-type]
                stack[waiting], stack[waiting + 1] = a + k, b + k * (kind == DOT)
                waiting += 2
