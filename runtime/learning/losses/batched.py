"""The negative log likelihood of a part whose examples have a `BatchEngine`, so that they are never grounded.

    loss = sum over examples of weight * (log Z(data) - log Z(data, labels))

Equal inputs share their log Z(data), and where every factor is a `~` it is a constant. Where all labels are known and
the scores are linear, log Z(data, labels) is a linear function of the weights, which is worked out once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Reals, binned
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.families import integrated
from fgc.runtime.core.options import Options
from fgc.runtime.exact.batches import BatchEngine, Declined
from fgc.runtime.exact.scheduled import InPlace, Scheduled
from fgc.runtime.learning import examples
from fgc.runtime.learning.feature_counts import Entries
from fgc.runtime.learning.objective import dot
from fgc.runtime.learning.shard import Part


class _Sum(NamedTuple):
    engine: BatchEngine
    shares: Reals  # of each example's log Z in the loss


class BatchLikelihood:
    """Each call raises `Declined` if a score has no value or an example is impossible."""

    def __init__(self, sums: list[_Sum], offset: float, statistics: dict[str, Entries]) -> None:
        self._sums, self._offset, self._statistics = sums, offset, statistics

    @staticmethod
    def of(part: Part, team: Team, options: Options) -> BatchLikelihood | None:
        program, router = part.compiled.program, part.router
        if program.is_directed:
            if (engine := router.engine(part.inputs, options)) is None:
                return None
            return BatchLikelihood([_Sum(engine, -part.totals)], dot(part.totals, engine.directed_log_z()), {})
        inputs, complete = integrated(program, part.inputs), part.is_complete
        free = router.engine(inputs, options, hidden=router.variables)
        if free is None and inputs.count == 1 < part.batch.count and not complete:
            free = router.shared(inputs, options)  # alone in its lanes, it costs little beside the labelled examples
        if free is None:
            return None
        if complete and all(term.is_linear for term in part.compiled.terms):
            # The labels as a mask, so that the function for log Z(data) serves.
            if (masked := router.engine(part.batch, options, hidden=router.variables)) is None:
                return None
            offset = -_finite(
                dot(part.weights, masked.gradient(part.zeros(), sums := part.zeros(), part.weights, team))
            )
            statistics = {name: Entries.of(None, each) for name, each in sums.items() if each.any()}
            return BatchLikelihood([_Sum(free, part.totals)], offset, statistics)
        firsts, group = examples.equal(part.batch)
        if (clamped := router.engine(part.batch.take(firsts), options)) is None:
            return None
        return BatchLikelihood([_Sum(free, part.totals), _Sum(clamped, -binned(group, part.weights))], 0.0, {})

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        value = self._value(lambda engine, shares: engine.gradient(weights, gradient, shares, team))
        return value + self._labels(weights, gradient)

    def in_place(self, weights: Weights, gradient: Weights, team: Team) -> list[InPlace | None]:
        """Calls whose values add up to the loss."""
        sums = [e.in_place(weights, gradient, s, team) if isinstance(e, Scheduled) else None for e, s in self._sums]
        return [*sums, lambda: self._offset + self._labels(weights, gradient)]

    def _labels(self, weights: Weights, gradient: Weights) -> float:
        """The part of the loss that is linear in the weights."""
        value = 0.0
        for name, statistics in self._statistics.items():
            value -= dot(weights[name].ravel()[statistics.at], statistics.values)
            gradient[name].reshape(-1)[statistics.at] -= statistics.values
        return value

    def counts(self, weights: Weights, above: Weights, below: Weights, team: Team) -> float:
        return self._value(lambda engine, shares: engine.counts(weights, above, below, shares, team))

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        products = {name: np.zeros(np.shape(each)) for name, each in directions.items()}
        self._value(lambda engine, shares: engine.curvature(weights, directions, products, shares, team))
        return products

    def _value(self, log_z: Callable[[BatchEngine, Reals], Reals]) -> float:
        return self._offset + sum(_finite(dot(shares, log_z(engine, shares))) for engine, shares in self._sums)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise Declined
    return value
