"""The sampler's coordinates u for the weights, with the log Jacobian that a density needs (as in Stan).

A bound is the row of the table in `learning/transforms.py`. A simplex is softmax(u), with one u of each row held at 0,
and its log Jacobian is the sum of log w. A covariance has the coordinates of `learning/covariances.py`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Integers, Reals, offsets
from fgc.base.jit import inline, kernel
from fgc.runtime.learning import transforms
from fgc.runtime.learning.covariances import Covariances
from fgc.runtime.learning.transforms import ABOVE, BELOW, BETWEEN, IDENTITY, SIMPLEX, Freedom, Ranges

_INSIDE = 1e-4  # how far from a bound a value that lies on it is put
_constrained, _slope = inline(transforms.constrained), inline(transforms.slope)
_log_slope_rate = inline(transforms.log_slope_rate)


class WeightLayout:
    """All weights end to end, as one vector w."""

    def __init__(self, freedoms: Sequence[Freedom]) -> None:
        self.weights = weights = {each.weight.name: each.weight for each in freedoms}
        self.shapes = shapes = {each.weight.name: each.places.shape for each in freedoms}
        begins = offsets(np.array([math.prod(shapes[name]) for name in weights], np.int64)).tolist()
        self.spans, self.size = dict(zip(weights, map(slice, begins, begins[1:]), strict=True)), begins[-1]
        self.entries = self.arrays(np.arange(self.size))
        self.constants = np.full(self.size, np.nan)  # NaN for an entry that varies
        self.declared = np.ones(self.size, bool)  # whether the entry passes its guard
        self.lower, self.upper = np.zeros((2, self.size))  # `upper` of a simplex is the total of its row's free entries
        self.previous = np.full(self.size, -1)  # the entry that is the lower bound, if one is
        for weight, places, fixed in freedoms:
            entries, free = self.entries[weight.name], places >= 0
            own = Freedom(weight, np.where(free, entries, -1), fixed)
            at, self.lower[at], self.upper[at], self.previous[at], _ = own.ranges()
            if weight.simplex:
                self.upper[at] = np.repeat(*own.rows()[::-1])
            self.declared[entries] = free | ~np.isnan(fixed)
            still = weight.lower if weight.lower == weight.upper else np.nan
            self.constants[entries] = np.where(free, still, np.nan_to_num(fixed))
        self.fixed = ~np.isnan(self.constants)

    def arrays(self, w: Array) -> dict[str, Array]:
        """Views of w [..., size]."""
        return {name: w[..., span].reshape(w.shape[:-1] + self.shapes[name]) for name, span in self.spans.items()}

    def vector(self, values: Mapping[str, Array | float]) -> Array:
        return np.concatenate([np.broadcast_to(values[name], self.shapes[name]).ravel() for name in self.spans])


class _Map(NamedTuple):
    """The entries of w that vary, in groups: a row of a simplex, or one entry."""

    start: Integers  # [groups + 1]
    entry: Integers  # of w
    place: Integers  # beside `entry`: of u; -1 for the one that is held at 0
    kind: Integers  # [groups]: the row of the table
    lower: Reals  # like w; the value of an entry that is fixed
    upper: Reals
    previous: Integers


class Transform:
    """The entry that each row of a simplex holds at 0 is its largest in `near`, which leaves u least correlated."""

    def __init__(self, layout: WeightLayout, near: Reals) -> None:
        self._layout, self._twin = layout, np.arange(layout.size)  # of a symmetric pair, the upper
        groups, kinds = list[Integers](), list[int]()
        bounds = Ranges(self._twin, layout.lower, layout.upper, layout.previous, layout.previous).kinds
        for name, entries in layout.entries.items():
            weight = layout.weights[name]
            if weight.symmetric:
                self._twin[entries] = np.minimum(entries, entries.swapaxes(-1, -2))
            for row in entries.reshape(-1, entries.shape[-1] if weight.simplex else 1) if entries.size else ():
                if len(row := row[~layout.fixed[row] & (self._twin[row] == row)]):
                    groups.append(row[np.argsort(-near[row], kind="stable")])
                    kinds.append(SIMPLEX if weight.simplex else bounds[row[0]])
        start = offsets(np.array(list(map(len, groups)), np.int64))
        entry, moves = np.concatenate([np.zeros(0, np.int64), *groups]), np.ones(start[-1], bool)
        kind = np.array(kinds, np.int64)
        moves[start[:-1][kind == SIMPLEX]] = False
        limits = np.where(layout.fixed, layout.constants, layout.lower), layout.upper, layout.previous
        self._map = _Map(start, entry, np.where(moves, np.cumsum(moves) - 1, -1), kind, *limits)
        self.entries = entry[moves]  # the entry of w that each coordinate stands for
        self._covariances = []  # over u
        for entries in (layout.entries[name] for name, weight in layout.weights.items() if weight.covariance):
            if (matrices := entries[~layout.fixed[entries].any(axis=(-1, -2))]).size:
                coordinate = np.zeros(layout.size, np.int64)
                coordinate[self.entries] = np.arange(len(self.entries))
                self._covariances.append(Covariances.of(coordinate[self._twin[matrices]]))

    def declared(self, u: Reals, w: Reals) -> float:
        """Writes the weights to w, and returns the log Jacobian."""
        mapped, log_jacobian = u.copy() if self._covariances else u, 0.0
        for each in self._covariances:
            with np.errstate(all="ignore"):
                each.declared(u, mapped)
            log_jacobian += float((u[each.diagonal] * each.jacobian).sum())
        return log_jacobian + _declared(self._map, self._twin, mapped, w)

    def chained(self, w: Reals, gradient: Reals) -> Reals:
        """The gradient in u of a function of w plus the log Jacobian. It uses up `gradient`, the function's own."""
        slopes = np.empty(len(self.entries))
        _chained(self._map, self._twin, w, gradient, slopes)
        for each in self._covariances:
            with np.errstate(all="ignore"):
                each.free(w[self.entries], u := np.empty(len(slopes)))
                each.pull(u, slopes, slopes)
            slopes[each.diagonal] += each.jacobian
        return slopes

    def free(self, w: Reals) -> Reals:
        """The inverse of `declared`. A weight that lies on a bound is moved inside."""
        start, entry, place, kind, lower, upper, previous = self._map
        lower = np.where(previous < 0, lower, w[previous])
        width = np.where(np.isfinite(upper - lower), upper - lower, 1.0)
        inside = np.where(w <= lower, lower + _INSIDE * width, np.where(w >= upper, upper - _INSIDE * width, w))
        u, each = inside[entry], kind.repeat(np.diff(start))
        for row in (ABOVE, BELOW, BETWEEN):
            own = entry[each == row]
            u[each == row] = transforms.unconstrained(row, inside[own], lower[own], upper[own])
        rows = each == SIMPLEX
        u[rows] = np.log(u[rows] / u[start[:-1]].repeat(np.diff(start))[rows])
        found: Reals = u[place >= 0]
        for matrices in self._covariances:
            matrices.free(found, found)
        return found


@kernel
def _declared(map: _Map, twin: Integers, u: Reals, w: Reals) -> float:
    start, entry, place, kind, lower, upper, previous = map
    log_jacobian = 0.0
    for e in range(len(w)):
        w[e] = lower[e]
    for group in range(len(kind)):
        first, stop = start[group], start[group + 1]
        e = entry[first]
        if kind[group] == SIMPLEX:
            peak, total = 0.0, 0.0
            for k in range(first + 1, stop):
                peak = max(peak, u[place[k]])
            for k in range(first, stop):
                shifted = (u[place[k]] if k > first else 0.0) - peak
                w[entry[k]] = np.exp(shifted)
                total, log_jacobian = total + w[entry[k]], log_jacobian + shifted
            for k in range(first, stop):
                w[entry[k]] *= upper[e] / total
            log_jacobian -= (stop - first) * np.log(total)
            continue
        w[e] = x = u[place[first]]
        if kind[group] != IDENTITY:
            low = lower[e] if previous[e] < 0 else w[previous[e]]
            w[e] = _constrained(kind[group], x, low, upper[e], np.exp)
            if kind[group] == BETWEEN and previous[e] >= 0:
                log_jacobian += np.log(upper[e] - low)
            log_jacobian += -abs(x) - 2 * np.log1p(np.exp(-abs(x))) if kind[group] == BETWEEN else x
    for e in range(len(w)):
        w[e] = w[twin[e]]
    return log_jacobian


@kernel
def _chained(map: _Map, twin: Integers, w: Reals, gradient: Reals, slopes: Reals) -> None:
    start, entry, place, kind, lower, upper, previous = map
    for e in range(len(w)):
        if twin[e] != e:
            gradient[twin[e]] += gradient[e]
    for group in range(len(kind) - 1, -1, -1):
        first, stop = start[group], start[group + 1]
        e = entry[first]
        if kind[group] == SIMPLEX:
            total = float(stop - first)
            for k in range(first, stop):
                total += gradient[entry[k]] * w[entry[k]]
            for k in range(first + 1, stop):
                slopes[place[k]] = w[entry[k]] * (gradient[entry[k]] - total / upper[e]) + 1
        elif kind[group] != IDENTITY:
            row, low, high = kind[group], lower[e] if previous[e] < 0 else w[previous[e]], upper[e]
            if previous[e] >= 0:
                carried = (gradient[e] * (high - w[e]) - 1) / (high - low) if row == BETWEEN else gradient[e]
                gradient[previous[e]] += carried
            slopes[place[first]] = gradient[e] * _slope(row, w[e], low, high) + _log_slope_rate(row, w[e], low, high)
        else:
            slopes[place[first]] = gradient[e]
