"""The Hessian of a loss on the ground, times directions v of the weights.

    H v = pull(covariance(push v)) + curve(mu, v)

`push` is the derivative of theta, and `pull` its transpose; the covariance is the Hessian of log Z in theta; `curve` is
the Hessian of `mu @ theta`, where mu is the loss's gradient in theta.

For draws and pseudo-likelihood the covariance is a central difference of the beliefs, and so it is where no plan of
elimination leaves room in `memory` for tangents. It is taken in theta, whose scores have no units, so one step serves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.base.team import Team
from fgc.compiler import ir
from fgc.compiler.grounding.calls import Weights, prepared, unstacked
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.ir.program import Program
from fgc.runtime.core.budget import Budget
from fgc.runtime.learning.inference import Gradient, Inference

if TYPE_CHECKING:
    from fgc.runtime.exact.select import Selection

_ENTRIES, _LEAST = 2**22, 8  # of the directions that pass through the tables together; how many do in any case
_SCORE = 2e-5  # the largest change of a score in a difference

# (weights, team, take): hands each ground to `take`, with the loss's gradient in its theta.
Slopes = Callable[[Weights, Team, Callable[[Ground, Reals], None]], object]


@dataclass(frozen=True, eq=False)
class LogPartition:
    """A term of a loss: the sum over a ground's examples of `weights[example]` times log Z."""

    ground: Ground
    inference: Gradient
    weights: Reals
    ruled_out: Integers = field(default_factory=lambda: np.zeros(0, np.int64))  # entries of theta, by the evidence

    def add(self, weights: Weights, directions: Sequence[Weights], products: Sequence[Weights], team: Team) -> None:
        """Adds `pull(covariance(push v))` for each direction."""
        ground, exact = self.ground, self._exact
        theta, varying, buffer = ground.fill(weights, team), ground.varying, np.zeros(ground.size)
        theta[self.ruled_out] = -np.inf
        together = _LEAST * max(_ENTRIES // ground.size // _LEAST, 1) if exact else 1
        forbidden = theta[varying] == -np.inf
        for first in range(0, len(directions), together):
            some = directions[first : first + together]
            changes = np.empty((len(some), len(varying)))
            for change, direction in zip(changes, some, strict=True):
                buffer[varying] = 0.0
                ground.push(weights, direction, buffer)
                np.take(buffer, varying, out=change)
            changes[:, forbidden] = 0.0
            found = (
                self._covariances(exact, theta, changes, team) if exact else [self._difference(theta, changes[0], team)]
            )
            for covariance, product in zip(found, products[first:], strict=False):
                buffer[varying] = covariance
                ground.pull(buffer, product, team, weights)

    @cached_property
    def _exact(self) -> Selection | None:
        """A dynamic program that has covariances. The gradient's serves if it can."""
        from fgc.compiler.analysis.elimination import Elimination
        from fgc.runtime.exact.elimination import WITH_TANGENTS
        from fgc.runtime.exact.select import ExactInference

        own = self.inference
        if not (isinstance(own, Inference) and isinstance(own.engine, ExactInference)):
            return None
        chosen = own.engine.selection(budget := Budget(own.options, Team(1)))
        plan = chosen.analysis
        if plan and not (isinstance(plan.plan, Elimination) and WITH_TANGENTS * plan.bytes <= plan.memory):
            own = Inference(own.engine.problem, "exact", replace(own.options, device="cpu"), "covariance")
            assert isinstance(own.engine, ExactInference)
            chosen = own.engine.selection(budget)
        return chosen if chosen.seconds < math.inf else None

    def _covariances(self, exact: Selection, theta: Reals, changes: Reals, team: Team) -> Reals:
        form, varying = exact.form, self.ground.varying
        if self.ground.circuit is None:
            return exact.covariance(theta, varying, changes, self.weights, team)[1]
        lifted = np.array([form.tangent(self._like_theta(change)) for change in changes])
        found = exact.covariance(form.theta(theta), slice(None), lifted, self.weights, team)[1]
        return np.array([form.mu(each)[varying] for each in found])

    def _difference(self, theta: Reals, change: Reals, team: Team) -> Reals:
        own, varying, largest = self.inference, self.ground.varying, abs(change).max(initial=0)
        if not largest:
            return change
        step, beliefs = self._like_theta(change * (_SCORE / largest)), np.zeros((2, len(theta)))
        for mu, moved in zip(beliefs, (theta + step, theta - step), strict=True):
            own.gradient(moved, mu, self.weights, team)
        return np.asarray((beliefs[0] - beliefs[1])[varying] * (largest / (2 * _SCORE)))

    def _like_theta(self, change: Reals) -> Reals:
        whole = np.zeros(self.ground.size)
        whole[self.ground.varying] = change
        return whole


@dataclass(frozen=True, eq=False)
class GroundHessian:
    """Products with the Hessian of a loss that is those terms, and something linear in theta.

    Linear scores need no `slopes`.
    """

    terms: Sequence[LogPartition]
    slopes: Slopes | None

    def __call__(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        weights, products = prepared(weights), {name: np.zeros(each.shape) for name, each in directions.items()}
        along, into = list(map(prepared, unstacked(directions))), unstacked(products)

        def curve(ground: Ground, mu: Reals) -> None:
            for direction, product in zip(along, into, strict=True):
                ground.curve(mu, weights, direction, product)

        if self.slopes:
            self.slopes(weights, team, curve)
        for term in self.terms:
            term.add(weights, along, into, team)
        return products


def independent_weights(program: Program) -> list[set[str]]:
    """The blocks of a linear model's Hessian: weights that no chain of factors and variables joins have 0 there."""
    if program.network or not program.is_linear:
        return [set(program.weights)]
    blocks = [{name} for name in program.weights]
    for parts in ((*factor.steps, factor.body) for factor in program.factors):
        read = {*ir.weights_in(*parts), *(state.detail.name for part in parts for state in part.states)}
        blocks = [*(each for each in blocks if not each & read), read.union(*(each for each in blocks if each & read))]
    return [own for each in blocks if (own := each & program.weights.keys())]


def by_blocks(product: Callable[[Weights], Weights], blocks: Sequence[set[str]], directions: Weights) -> Weights:
    """A block-diagonal matrix times directions. Those of different blocks share a pass (Curtis, Powell and Reid)."""
    used = {name: each.any(axis=tuple(range(1, each.ndim))) for name, each in directions.items()}
    rows = {name: np.flatnonzero(np.any([used[own] for own in block], axis=0)) for block in blocks for name in block}
    packed = {name: np.zeros((max(map(len, rows.values())), *each.shape[1:])) for name, each in directions.items()}
    for name, own in rows.items():
        packed[name][: len(own)] = directions[name][own]
    found, products = product(packed), {name: np.zeros(each.shape) for name, each in directions.items()}
    for name, own in rows.items():
        products[name][own] = found[name][: len(own)]
    return products
