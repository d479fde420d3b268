"""The Hessian of a loss on the ground, times directions v of the weights.

    H v = pull(covariance(push v)) + curve(mu, v)

`push` is the derivative of theta, and `pull` its transpose; the covariance is the Hessian of log Z in theta; `curve` is
the Hessian of `mu @ theta`, where mu is the loss's gradient in theta.

Where elimination does not give the beliefs, as with draws, permanents and pseudo-likelihood, the covariance is a
central difference of them. That is taken in theta, whose scores have no units, so one step suits every model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import Elimination
from fgc.compiler.grounding.calls import Weights, prepared, unstacked
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.problem import PlainForm
from fgc.runtime.core.budget import Budget
from fgc.runtime.exact.covariance import Covariances
from fgc.runtime.exact.select import ExactInference
from fgc.runtime.learning.inference import Gradient, Inference
from fgc.runtime.learning.losses import regression
from fgc.runtime.learning.shard import Part

_ENTRIES = 2**22  # of the directions that pass through the tables together
_SCORE = 2e-5  # the largest change of a score in a difference
_DEARER, _SOON = 100.0, 0.1  # elimination may take that many times the gradient's seconds, or that many seconds

# (weights, team, take): hands each ground to `take`, with the loss's gradient in its theta.
Slopes = Callable[[Weights, Team, Callable[[Ground, Array], None]], object]


@dataclass(frozen=True, eq=False)
class LogPartition:
    """A term of a loss: the sum over a ground's examples of `weights[example]` times log Z."""

    ground: Ground
    inference: Gradient
    weights: Array
    ruled_out: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # entries of theta, by the evidence

    def add(self, weights: Weights, directions: Sequence[Weights], products: Sequence[Weights], team: Team) -> None:
        """Adds `pull(covariance(push v))` for each direction."""
        ground, exact = self.ground, self._exact
        theta, varying, buffer = ground.fill(weights, team), ground.varying, np.zeros(ground.size)
        theta[self.ruled_out] = -np.inf
        together, forbidden = max(_ENTRIES // (exact[1].rows if exact else ground.size), 1), theta[varying] == -np.inf
        for first in range(0, len(directions), together):
            some = directions[first : first + together]
            changes = np.empty((len(some), len(varying)))
            for change, direction in zip(changes, some, strict=True):
                buffer[varying] = 0.0
                ground.push(weights, direction, buffer)
                np.take(buffer, varying, out=change)
            changes[:, forbidden] = 0.0
            found = self._covariances(theta, changes, *exact) if exact else self._differences(theta, changes, team)
            for covariance, product in zip(found, products[first:], strict=False):
                buffer[varying] = covariance
                ground.pull(buffer, product, team, weights)

    @cached_property
    def _exact(self) -> tuple[PlainForm, Covariances] | None:
        """The form of the problem that elimination reads, and its covariances. The gradient's plan serves if it can."""
        own = self.inference
        if not (isinstance(own, Inference) and isinstance(own.engine, ExactInference)):
            return None
        budget, problem = Budget(own.options, Team(1)), own.engine.problem
        chosen = first = own.engine.selection(budget)
        with suppress(LimitError):
            if not (chosen.analysis and isinstance(chosen.analysis.plan, Elimination)):
                engine = Inference(problem, "exact", own.options, "covariance").engine
                assert isinstance(engine, ExactInference)
                chosen = engine.selection(budget)
            if chosen.analysis and chosen.seconds <= max(_DEARER * first.seconds, _SOON):
                size = len(chosen.form.theta(problem.theta))
                varying = self.ground.varying if problem.circuit is None else np.arange(size)
                return chosen.form, Covariances(chosen.analysis, size, varying)
        return None

    def _covariances(self, theta: Array, changes: Array, form: PlainForm, covariances: Covariances) -> Array:
        if self.ground.circuit is None:
            return covariances(theta, changes.T, self.weights)[1].T
        lifted = np.array([form.tangent(self._like_theta(change)) for change in changes])
        found = covariances(form.theta(theta), lifted.T, self.weights)[1].T
        return np.array([form.mu(each.copy())[self.ground.varying] for each in found])

    def _differences(self, theta: Array, changes: Array, team: Team) -> Array:
        found = np.zeros_like(changes)
        for covariance, change in zip(found, changes, strict=True):
            if largest := abs(change).max(initial=0):
                step, beliefs = self._like_theta(change * (_SCORE / largest)), np.zeros((2, len(theta)))
                for mu, moved in zip(beliefs, (theta + step, theta - step), strict=True):
                    self.inference.gradient(moved, mu, self.weights, team)
                covariance[:] = (beliefs[0] - beliefs[1])[self.ground.varying] * (largest / (2 * _SCORE))
        return found

    def _like_theta(self, change: Array) -> Array:
        whole = np.zeros(self.ground.size)
        whole[self.ground.varying] = change
        return whole


@dataclass(frozen=True, eq=False)
class GroundHessian:
    """Of a loss that is those terms, and something linear in theta. Linear scores need no `slopes`."""

    part: Part
    terms: Sequence[LogPartition]
    slopes: Slopes | None

    def __call__(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        weights, count = prepared(weights), len(next(iter(directions.values()), ()))
        if self._has_closed_form:
            return self._of_regression(weights, directions, count, team)
        products = {name: np.zeros(each.shape) for name, each in directions.items()}
        along, into = list(map(prepared, unstacked(directions))), unstacked(products)

        def curve(ground: Ground, mu: Array) -> None:
            for direction, product in zip(along, into, strict=True):
                ground.curve(mu, weights, direction, product)

        if self.slopes:
            self.slopes(weights, team, curve)
        for term in self.terms:
            term.add(weights, along, into, team)
        return products

    @cached_property
    def _has_closed_form(self) -> bool:
        """Whether it is the likelihood of a dense regression, with all labels known."""
        alone = len(self.terms) == 1 and isinstance(self.terms[0].inference, Inference)
        return alone and self.part.compiled.is_regression and regression.is_dense(self.terms[0].ground)

    def _of_regression(self, weights: Weights, directions: Weights, count: int, team: Team) -> Weights:
        ground, shapes = self.terms[0].ground, self.terms[0].ground.shapes
        flat = np.hstack([directions[name].reshape(count, math.prod(shape)) for name, shape in shapes.items()])
        found = regression.times_hessian(ground, ground.fill(weights, team), self.terms[0].weights, flat)
        pieces = np.split(found, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1], axis=1)
        return {name: piece.reshape(count, *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
