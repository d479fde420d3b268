"""Unconstrained coordinates u for the weights, with the log Jacobian that a density needs (as in Stan).

| declared | the weight w | log Jacobian, but for constants |
| --- | --- | --- |
| a bound on one side | the bound + or - exp(u) | u |
| bounds on both | lower + (upper - lower) * s, with s = sigmoid(u) | log s + log(1 - s) |
| simplex | softmax(u), with one u of each row held at 0 | the sum of log w |

A fit's coordinates do not serve: they have no Jacobian, and reach the bounds.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, offsets
from fgc.base.jit import kernel
from fgc.compiler.ir.program import Weight

_INSIDE = 1e-4  # how far from a bound a value that lies on it is put


class WeightLayout:
    """All weights end to end, as one vector w."""

    def __init__(self, weights: Mapping[str, Weight], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.weights, self.shapes = weights, shapes
        begins = offsets(np.array([math.prod(shapes[name]) for name in weights], np.int64)).tolist()
        self.spans, self.size = dict(zip(weights, map(slice, begins, begins[1:]), strict=True)), begins[-1]
        self.entries = self.arrays(np.arange(self.size))
        self.fixed = np.zeros(self.size, bool)  # at the lower bound: it is the upper too, or a simplex declares a 0
        for name, fixed in self.arrays(self.fixed).items():
            weight = weights[name]
            fixed[...] = weight.first_value(fixed.shape) == 0 if weight.simplex else weight.lower == weight.upper

    def arrays(self, w: Array) -> dict[str, Array]:
        """Views of w [..., size]."""
        return {name: w[..., span].reshape(w.shape[:-1] + self.shapes[name]) for name, span in self.spans.items()}

    def vector(self, values: Mapping[str, Array | float]) -> Array:
        return np.concatenate([np.broadcast_to(values[name], self.shapes[name]).ravel() for name in self.spans])


class _Map(NamedTuple):
    """The entries of w that vary, in groups: a row of a simplex, or one entry."""

    start: Array  # [groups + 1]
    entry: Array  # of w
    place: Array  # beside `entry`: of u; -1 for the one that is held at 0
    simplex: Array  # bool [groups]
    lower: Array  # like w
    upper: Array


class Transform:
    """The entry that each row of a simplex holds at 0 is its largest in `near`, which leaves u least correlated."""

    def __init__(self, layout: WeightLayout, near: Array) -> None:
        self._layout, self._twin = layout, np.arange(layout.size)  # of a symmetric pair, the upper
        groups, simplex = list[Array](), list[bool]()
        for name, entries in layout.entries.items():
            weight = layout.weights[name]
            if weight.symmetric:
                self._twin[entries] = np.minimum(entries, entries.swapaxes(-1, -2))
            for row in entries.reshape(-1, entries.shape[-1] if weight.simplex else 1) if entries.size else ():
                if len(row := row[~layout.fixed[row] & (self._twin[row] == row)]):
                    groups.append(row[np.argsort(-near[row], kind="stable")])
                    simplex.append(weight.simplex)
        start = offsets(np.array(list(map(len, groups)), np.int64))
        entry, moves = np.concatenate([np.zeros(0, np.int64), *groups]), np.ones(start[-1], bool)
        moves[start[:-1][simplex]] = False
        lower, upper = (
            layout.vector({name: float(getattr(weight, end)) for name, weight in layout.weights.items()})
            for end in ("lower", "upper")
        )
        self._map = _Map(start, entry, np.where(moves, np.cumsum(moves) - 1, -1), np.array(simplex, bool), lower, upper)
        self.entries = entry[moves]  # the entry of w that each coordinate stands for

    def declared(self, u: Array, w: Array) -> float:
        """Writes the weights to w, and returns the log Jacobian."""
        return _declared(self._map, self._twin, u, w)

    def chained(self, w: Array, gradient: Array) -> Array:
        """The gradient in u of a function of w plus the log Jacobian. It uses up `gradient`, the function's own."""
        slopes = np.empty(len(self.entries))
        _chained(self._map, self._twin, w, gradient, slopes)
        return slopes

    def free(self, w: Array) -> Array:
        """The inverse of `declared`. A weight that lies on a bound is moved inside."""
        start, entry, place, simplex, lower, upper = self._map
        width = np.where(np.isfinite(upper - lower), upper - lower, 1.0)
        above, below = (np.log(np.where(gap > 0, gap, _INSIDE * width)[entry]) for gap in (w - lower, upper - w))
        low, high = np.isfinite(above), np.isfinite(below)
        u = np.where(low, above, 0.0) + np.where(high, np.where(low, -below, below), 0.0)
        u = np.where(
            simplex.repeat(np.diff(start)), above - np.where(low, above, 0)[start[:-1]].repeat(np.diff(start)), u
        )
        return np.asarray(np.where(low | high, u, w[entry])[place >= 0])


@kernel
def _declared(map: _Map, twin: Array, u: Array, w: Array) -> float:
    start, entry, place, simplex, lower, upper = map
    log_jacobian = 0.0
    for e in range(len(w)):
        w[e] = lower[e]
    for group in range(len(simplex)):
        first, stop = start[group], start[group + 1]
        e = entry[first]
        if simplex[group]:
            peak, total = 0.0, 0.0
            for k in range(first + 1, stop):
                peak = max(peak, u[place[k]])
            for k in range(first, stop):
                shifted = (u[place[k]] if k > first else 0.0) - peak
                w[entry[k]] = np.exp(shifted)
                total, log_jacobian = total + w[entry[k]], log_jacobian + shifted
            for k in range(first, stop):
                w[entry[k]] /= total
            log_jacobian -= (stop - first) * np.log(total)
            continue
        x = u[place[first]]
        if upper[e] - lower[e] < np.inf:
            w[e] = lower[e] + (upper[e] - lower[e]) / (1 + np.exp(-x))
            log_jacobian -= abs(x) + 2 * np.log1p(np.exp(-abs(x)))
        elif lower[e] > -np.inf or upper[e] < np.inf:
            w[e] = lower[e] + np.exp(x) if lower[e] > -np.inf else upper[e] - np.exp(x)
            log_jacobian += x
        else:
            w[e] = x
    for e in range(len(w)):
        w[e] = w[twin[e]]
    return log_jacobian


@kernel
def _chained(map: _Map, twin: Array, w: Array, gradient: Array, slopes: Array) -> None:
    start, entry, place, simplex, lower, upper = map
    for e in range(len(w)):
        if twin[e] != e:
            gradient[twin[e]] += gradient[e]
    for group in range(len(simplex)):
        first, stop = start[group], start[group + 1]
        e = entry[first]
        if simplex[group]:
            total = float(stop - first)
            for k in range(first, stop):
                total += gradient[entry[k]] * w[entry[k]]
            for k in range(first + 1, stop):
                slopes[place[k]] = w[entry[k]] * (gradient[entry[k]] - total) + 1
        elif upper[e] - lower[e] < np.inf:
            share = (w[e] - lower[e]) / (upper[e] - lower[e])
            slopes[place[first]] = gradient[e] * share * (upper[e] - w[e]) + 1 - 2 * share
        elif lower[e] > -np.inf or upper[e] < np.inf:
            slopes[place[first]] = gradient[e] * (w[e] - (lower[e] if lower[e] > -np.inf else upper[e])) + 1
        else:
            slopes[place[first]] = gradient[e]
