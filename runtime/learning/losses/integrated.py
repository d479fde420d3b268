"""The negative log likelihood of a part that has hidden reals: that of the rewritten program, on nodes that adapt."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fgc.base.arrays import Reals
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.ir import hidden_reals as names
from fgc.runtime.exact.quadrature import COUNTS, Grid, Measurement, Quadrature
from fgc.runtime.learning.shard import ForbiddenExample, Part

if TYPE_CHECKING:
    from fgc.runtime.learning.losses.likelihood import Likelihood


class _NoValue(Exception):
    pass


class IntegratedLikelihood:
    """`of` makes the likelihood of a part without hidden reals. Derivatives are exact for the nodes of the moment."""

    def __init__(self, part: Part, of: Callable[[Part], Likelihood]) -> None:
        assert part.reals is not None
        self._part, self._of, self._started = part, of, False
        self.quadrature = self._first = Quadrature.of(part.reals, part.on_nodes(COUNTS[0]).weights)
        self._losses: dict[int, Likelihood] = {}  # by the count of nodes
        self._loss(COUNTS[0])  # which says at once if exact inference is out of reach

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        if (found := self._settled(weights, team)) is None:
            return math.inf
        for name, slopes in gradient.items():
            slopes += found.extra[name]
        return -float(found.log_z[0])

    def counts(self, weights: Weights, above: Weights, below: Weights, team: Team) -> float:
        if self._settled(weights, team) is None:
            return math.inf
        grid = self.quadrature.grid
        unused = {name: np.zeros(each.shape) for name, each in grid.weights.items()}
        return self._loss(grid.count).counts(
            {**weights, **grid.weights}, {**above, **unused}, {**below, **unused}, team
        )

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        if self._settled(weights, team) is None:
            return {name: np.full(each.shape, np.nan) for name, each in directions.items()}
        grid, count = self.quadrature.grid, len(next(iter(directions.values())))
        still = {name: np.broadcast_to(np.zeros(w.shape), (count, *w.shape)) for name, w in grid.weights.items()}
        products = self._loss(grid.count).hessian({**weights, **grid.weights}, {**directions, **still}, team)
        return {name: products[name] for name in directions}

    def _settled(self, weights: Weights, team: Team) -> Measurement | None:
        """None if the loss has no value. The last nodes are tried first, and then those that suit no weights."""
        for start in dict.fromkeys([self.quadrature, self._first]):
            try:
                self.quadrature, found = start.settled(partial(self._measure, weights, team))
            except _NoValue:
                continue
            self._started = True
            return found
        return None

    def _measure(self, weights: Weights, team: Team, grid: Grid) -> Measurement:
        every = {**weights, **grid.weights}
        gradient: dict[str, Reals] = {name: np.zeros(np.shape(each)) for name, each in every.items()}
        try:
            value = self._loss(grid.count)(every, gradient, team)
        except (UndefinedScore, ForbiddenExample):  # which a loss raises only at its first weights
            del self._losses[grid.count]
            if not self._started:
                raise
            value = math.inf
        if not math.isfinite(value):
            raise _NoValue
        return Measurement(np.array([-value]), {name: -gradient[names.mass(name)] for name in grid.moments}, gradient)

    def _loss(self, count: int) -> Likelihood:
        if count not in self._losses:
            self._losses[count] = self._of(self._part.on_nodes(count))
        return self._losses[count]
