"""Expressions of the weights: their values, their gradients, and intervals that stay within their range."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from fgc.base.arrays import Flags, Integers, Reals
from fgc.base.errors import Span
from fgc.compiler import ir
from fgc.compiler.batch import Batch
from fgc.compiler.grounding.evaluate import Evaluator, Frame
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.grounding.values import Values
from fgc.compiler.ir import Node
from fgc.compiler.ir.derivatives import tangent
from fgc.runtime.learning.parameter_vector import Binding, Space

# The functions inside which an interval is worked out.
_RISING = {"sigmoid": special.expit, "exp": np.exp, "Phi": special.ndtr, "tanh": np.tanh}
_BLOCK = 2**18  # pairs of a row and a set of weights that are evaluated at once
_ROWS = 2**13  # whose intervals are worked out at once
_PROBES, _REPEATS, _EQUAL = 128, 3, 1e-9


def ends(value: Reals, reach: Reals, lower: Any, upper: Any) -> tuple[Reals, Reals]:
    """`value` less and plus `reach`, taken by the delta method on the scale log(value - lower) - log(upper - value).

    An infinite bound has no term there, and with two such the scale is the value's own.
    """
    below, above = value - lower, upper - value
    with np.errstate(all="ignore"):
        rate = 1 / below + 1 / above

        def moved(behind: Reals, ahead: Reals) -> Reals:
            shrink = np.expm1(-rate * reach)
            bounded = -shrink / (1 / ahead + (1 + shrink) / behind)
            return np.where(reach == 0, 0.0, np.where(rate == 0, reach, bounded))

        return np.maximum(value - moved(above, below), lower), np.minimum(value + moved(below, above), upper)


@dataclass(frozen=True, eq=False)
class Quantity:
    """An expression that reads weights as it reads constants. Each row has an example of `table`, and any indices."""

    body: Node
    span: Span
    space: Space
    table: Batch
    rows: Mapping[Any, Integers]

    def __len__(self) -> int:
        return len(self.rows["example"])

    def intervals(self, x: Reals, stderr: Callable[[Reals], Reals], cut: float, lower: Reals, upper: Reals) -> Reals:
        """[4, rows]: values, the `stderr` of their gradients, and the ends that lie `cut` of those away.

        `lower` and `upper` bound the coordinates x.
        """
        w, found = self.space.coordinates.fitted(x), np.empty((4, len(self)))
        for some in (slice(first, first + _ROWS) for first in range(0, len(self), _ROWS)):
            whole = replace(self, rows={key: each[some] for key, each in self.rows.items()})
            found[:2, some], (inner, functions) = (whole.value(w), stderr(whole.slopes(w))), whole._inside()
            value, error = (inner.value(w), stderr(inner.slopes(w))) if functions else found[:2, some]
            found[2:, some] = ends(value, cut * error, *inner.bounds(x, lower, upper))
            with np.errstate(over="ignore"):
                for function in functions:
                    found[2:, some] = _RISING[function](found[2:, some])
        return found

    def value(self, w: Reals) -> Reals:
        """[rows]. Unlike the other members, it checks the arguments of functions."""
        evaluator = Evaluator(Inputs(self.table, self.space.keys, self._binding.weights(w)), self.span)
        frame = Frame(len(self), dict(self.rows))
        return frame.full(evaluator.value(self.body, frame)) * 1.0

    def at(self, points: Reals) -> Reals:
        """[rows, points], for the weights [points, w]."""
        each = [self._binding.weights(w) for w in points]
        weights = {name: np.array([one[name].ravel() for one in each]) for name in self._names}
        return self._each(self._weighted, Values(self._inputs, weights), len(points))

    def slopes(self, w: Reals) -> Reals:
        """[rows, w]."""
        weights = {name: each.reshape(1, -1) for name, each in self._binding.weights(w).items()}
        found, values = np.zeros((len(self), len(w))), Values(self._inputs, weights, self._directions)
        found[:, self.places] = self._each(self._tangent, values, len(self.places))
        return found

    def _inside(self) -> tuple[Quantity, list[str]]:
        """(the argument of its outermost rising functions, those from the innermost)."""
        body, functions = self.body, list[str]()
        while body.op in _RISING:
            body, functions = body.args[0], [body.op, *functions]
        return replace(self, body=body), functions

    def bounds(self, x: Reals, lower: Reals, upper: Reals) -> tuple[Reals, Reals]:
        """The ends of each row's range. `lower` and `upper` bound the coordinates x.

        The expression is tried at weights of all magnitudes. An extreme that several of those reach is a bound; and so
        is 0, or 1 with it, if none passes that. Any share, correlation or sum of probabilities is found so.
        """
        coordinates, random = self.space.coordinates, np.random.default_rng(0)
        noise, size = random.normal(size=(_PROBES, len(x))), 10 ** random.uniform(-6, 6, (_PROBES, len(x)))
        probes = (abs(x) + 1) * size * noise
        probes[:, coordinates.logarithmic] = (x + 30 * noise)[:, coordinates.logarithmic]
        probes[:, coordinates.simplex] = np.exp(15 * noise[:, coordinates.simplex])
        with np.errstate(all="ignore"):
            found = self.at(np.array([coordinates.declared(each) for each in (x, *probes.clip(lower, upper))]))
            value, least, most = found[:, 0], np.fmin.reduce(found, axis=1), np.fmax.reduce(found, axis=1)
            close = _EQUAL * abs(value)

            def reached(extreme: Reals) -> Flags:
                others = abs(found - extreme[:, None]) <= close[:, None]
                return np.asarray(others.sum(axis=1) >= _REPEATS)

            is_share = (least >= 0) & (most <= 1 + _EQUAL)
            low = np.where(reached(least), least, np.where(least >= 0, 0.0, -np.inf))
            high = np.where(reached(most), most, np.where(is_share, 1.0, np.inf))
            low, high = (np.where(abs(end - end.round()) <= close, end.round(), end) for end in (low, high))
            return np.minimum(low, value), np.maximum(high, value)

    @cached_property
    def places(self) -> Integers:
        """The places in x of the weights that the quantity reads."""
        return np.flatnonzero(self.space.among(self._names))

    @cached_property
    def _weighted(self) -> Node:
        return ir.rewrite(self.body, _as_weight)

    @cached_property
    def _tangent(self) -> Node:
        return tangent(self._weighted)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return ir.weights_in(self._weighted)

    @cached_property
    def _binding(self) -> Binding:
        return self.space.bind(self.space.keys)

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.table, self.space.keys)

    @cached_property
    def _directions(self) -> dict[str, Reals]:
        stacked = self._binding.stacked((self.places[:, None] == np.arange(len(self.space))) * 1.0)
        return {name: each.reshape(len(each), each[:1].size) for name, each in stacked.items() if name in self._names}

    def _each(self, node: Node, values: Values, candidates: int) -> Reals:
        found, step, values.span = np.empty((len(self), candidates)), _BLOCK // (candidates + 1) + 1, self.span
        for first in range(0, len(found), step):
            rows, candidate = np.indices(found[first : first + step].shape).reshape(2, -1)
            frame = Frame(
                len(rows), {key: each[first + rows] for key, each in self.rows.items()} | {"candidate": candidate}
            )
            found[first + rows, candidate] = values.value(node, frame)
        return found


def _as_weight(node: Node) -> Node | None:
    """The inverse of `ir.with_constant_weights`, for one node."""
    if node.op != "load" or node.args[0].op != "weights":
        return None
    return Node("weight", ir.REAL, (ir.rewrite(node.args[1], _as_weight),), node.args[0].detail)
