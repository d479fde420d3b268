"""The interface of exact inference on every example of a batch, without a ground graph of them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from fgc.base.arrays import Array, Reals
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.plan import duration
from fgc.runtime.core.options import Options

ByName = Mapping[str, Array]  # for each variable, its cells in all examples


class Declined(Exception):
    """A score has no value, or a subscript is out of range. The example's ground graph tells where."""


class BatchEngine(Protocol):
    """Each call gives each example's log Z under its evidence. An impossible one has -inf, and its sums mean nothing.

    `shares` has a number for each example. Any call may raise `Declined`.
    """

    width: int
    shapes: Mapping[str, tuple[int, ...]]  # of the weights
    seconds: float  # roughly, of a gradient on one core

    def directed_log_z(self) -> Reals:
        """Each example's log Z without evidence, if every factor is a `~`."""

    def log_z(self, weights: Weights, team: Team) -> Reals: ...

    def gradient(self, weights: Weights, gradient: Weights, shares: Reals, team: Team) -> Reals:
        """Adds the gradient of `shares @ log Z`."""

    def counts(self, weights: Weights, above: Weights, below: Weights, shares: Reals, team: Team) -> Reals:
        """Adds the expected sums of each `SufficientStatistic`, by those shares."""

    def curvature(self, weights: Weights, directions: Weights, products: Weights, shares: Reals, team: Team) -> Reals:
        """Adds the Hessian of `shares @ log Z` times each direction. Those are stacked along a first axis."""

    def marginals(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        """(the probability of each label of each cell of the variables that were wanted, log Z)."""

    def map(self, weights: Weights, team: Team) -> tuple[ByName, Reals]:
        """(the best state of each cell of the variables that were wanted, each example's score there)."""


def reason_for(engine: BatchEngine, options: Options) -> str:
    """Why its method was taken, for a report."""
    return f"it needs about {duration(engine.seconds)}" if options.method == "auto" else "it was asked for"
