"""The negative log likelihood of a part, with any inference inside.

    loss = sum over examples of weight * (log Z(data) - log Z(data, labels)),    gradient = pull(mu_free - mu_clamped)

Equal inputs share their log Z(data). Where all labels are known, log Z(data, labels) is linear in theta, and
those examples are tallied once. Where every factor is a `~`, log Z(data) is a constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from fgc.base.arrays import Integers, Reals
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights, prepared
from fgc.compiler.grounding.families import integrated
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.exact.batches import Declined
from fgc.runtime.learning.feature_counts import Entries
from fgc.runtime.learning.inference import Exactly, Gradient
from fgc.runtime.learning.losses.batched import BatchLikelihood
from fgc.runtime.learning.losses.hessian import GroundHessian, LogPartition, by_blocks, independent_weights
from fgc.runtime.learning.losses.integrated import IntegratedLikelihood
from fgc.runtime.learning.objective import dot
from fgc.runtime.learning.shard import ForbiddenExample, Labelled, Part

InferenceOf = Callable[[Problem, Team], Gradient]  # given the problem at weights of 0, with its evidence


@dataclass(frozen=True, eq=False)
class _Labels:
    """What some examples' labels add to the likelihood."""

    chunk: Labelled
    complete: Entries  # the beliefs of the complete examples, which are fewer than the weights they touch
    hidden: Gradient | None  # for the rest


class Likelihood:
    """A `Loss`, once `inference` is bound. If that is exact and the part has a `BatchEngine`, it builds no ground.

    Where a score that is not linear has no value, or rules an example out, the loss is inf. But at the first weights
    that it is given, that is an error.
    """

    def __init__(self, part: Part, team: Team, *, inference: InferenceOf) -> None:
        self._on_the_ground, self._started = partial(GroundLikelihood, part, team, inference=inference), False
        self._linear, batched = all(term.is_linear for term in part.compiled.terms), None
        self.loss: BatchLikelihood | GroundLikelihood | IntegratedLikelihood
        if part.reals and isinstance(inference, Exactly):
            self.loss = IntegratedLikelihood(part, partial(Likelihood, team=team, inference=inference))
            return
        with suppress(Declined):
            batched = BatchLikelihood.of(part, team, inference.limits) if isinstance(inference, Exactly) else None
        self.loss = batched or self._on_the_ground()
        if batched:
            part.forget_ground()

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        """Adds the gradient to those zeros."""
        return self._attempt(lambda: self.loss(weights, gradient, team), gradient)

    def counts(self, weights: Weights, above: Weights, below: Weights, team: Team) -> float:
        """The loss. It subtracts the expected sums of each `SufficientStatistic` from those zeros."""
        return self._attempt(lambda: self.loss.counts(weights, above, below, team), above, below)

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        """The Hessian times each direction. Directions and products have a first axis before each weight's shape."""
        try:
            return self.loss.hessian(weights, directions, team)
        except Declined:
            return self._on_the_ground().hessian(weights, directions, team)

    def _attempt(self, work: Callable[[], float], *sums: Weights) -> float:
        """A fault of the model or the examples shows at the first weights. The ground then names it, or finds none."""
        try:
            value = work()
        except Declined:
            for array in (array for each in sums for array in each.values()):
                array.fill(0.0)
            if self._started and not self._linear:
                return math.inf
            batched, self.loss = self.loss, self._on_the_ground()
            try:
                value = work()
            except (UndefinedScore, ForbiddenExample):  # another start may have a value
                self.loss = batched
                raise
        self._started = True
        return value


class GroundLikelihood:
    """`Likelihood` on the part's ground graph, with any inference."""

    def __init__(self, part: Part, team: Team, *, inference: InferenceOf) -> None:
        program, problem = part.compiled.program, part.problem(team)
        linear = not any(recipe.weights for recipe in part.compiled.recipes)  # whatever their bounds and priors
        self.part, self.ground, self._linear, self._started = part, part.ground, linear, False
        self.free: Gradient | None = None  # on `self.ground`
        self._labels: list[_Labels] = []
        statistics, self._offset = part.zeros(), 0.0
        if program.is_directed:
            self._offset -= dot(part.totals, part.ground.directed_log_z())
        elif program.densities or part.batch.has_soft_evidence(program.schema):
            self.ground = Ground(part.compiled, integrated(program, part.ground.batch), part.ground.keys)
            self.free = inference(part.problem(team, self.ground), team)
        else:
            self.free = inference(problem, team)
        for chunk in part.labelled():
            own, complete, hidden = chunk.ground is part.ground, Entries.of(None, np.zeros(0)), None
            tallied = self._linear and not own
            free = problem if own or (tallied and chunk.complete.all()) else part.problem(team, chunk.ground)
            if tallied:
                self._offset += part.tally(chunk, statistics, team)
            else:
                mu, score = part.observed(chunk, free)
                complete = Entries.of(None, mu)
                self._offset += score - dot(free.theta[complete.at], complete.values)
            if not chunk.complete.all():
                hidden = inference(chunk.ground.clamped(free, chunk.states, chunk.ruled_out), team)
            if hidden or not tallied:
                self._labels.append(_Labels(chunk, complete, hidden))
        self._statistics = {name: Entries.of(None, sums) for name, sums in statistics.items() if sums.any()}

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        weights = prepared(weights)
        value = self.beliefs(weights, team, lambda ground, mu: ground.pull(mu, gradient, team, weights))
        for name, statistics in self._statistics.items():
            value -= dot(weights[name].ravel()[statistics.at], statistics.values)
            gradient[name].reshape(-1)[statistics.at] -= statistics.values
        return value

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        """The Hessian times each direction. Directions and products have a first axis before each weight's shape."""
        blocks, product = independent_weights(self.part.compiled.program), partial(self._hessian, weights, team=team)
        return by_blocks(product, blocks, directions) if len(blocks) > 1 else product(directions)

    @cached_property
    def _hessian(self) -> GroundHessian:
        sums = [LogPartition(self.ground, self.free, self.part.totals)] if self.free else []
        for chunk, hidden in ((labels.chunk, labels.hidden) for labels in self._labels if labels.hidden):
            sums.append(LogPartition(chunk.ground, hidden, -chunk.weights * ~chunk.complete, chunk.ruled_out))
        return GroundHessian(sums, None if self._linear else self.beliefs)

    def counts(self, weights: Weights, above: Weights, below: Weights, team: Team) -> float:
        own = prepared({name: weights[name] for name in self.ground.shapes})
        return self.beliefs(own, team, lambda ground, mu: ground.tally(mu, own, above, below))

    def beliefs(self, weights: Weights, team: Team, take: Callable[[Ground, Reals], None]) -> float:
        """The loss, less what was tallied. Each ground is handed to `take`, with the loss's gradient in its theta."""
        try:
            value = self._beliefs(weights, team, take)
        except (UndefinedScore, ForbiddenExample):
            if self._linear or not self._started:
                raise
            return math.inf
        self._started = True
        return value

    def _beliefs(self, weights: Weights, team: Team, take: Callable[[Ground, Reals], None]) -> float:
        part, value = self.part, -self._offset
        theta, mu = self._filled(self.ground, weights, team), np.zeros(self.ground.size)
        if self.free:
            free = self.free.gradient(theta, mu, part.totals, team)
            self._refuse_forbidden(part.firsts, free, weights)
            value += dot(part.totals, free)
        for labels in self._labels:
            chunk, complete, own = labels.chunk, labels.complete, labels.chunk.ground is self.ground
            scores = theta if own else self._filled(chunk.ground, weights, team)
            slopes = mu if own else np.zeros(len(scores))
            if len(complete.at):
                if (score := dot(scores[complete.at], complete.values)) == -math.inf:
                    problem = Problem(chunk.ground.graph, scores, chunk.ground.circuit)
                    each = scoring.scores(problem, chunk.states.clip(0))
                    self._refuse_forbidden(chunk.examples, np.where(chunk.complete, each, 0.0), weights)
                value -= score
                slopes[complete.at] -= complete.values
            if labels.hidden:
                scores[chunk.ruled_out] = -np.inf
                share = chunk.weights * ~chunk.complete
                log_z = labels.hidden.gradient(scores, slopes, -share, team)
                self._refuse_forbidden(chunk.examples, log_z, weights)
                value -= dot(share, log_z)
            if not own:
                take(chunk.ground, slopes)
        take(self.ground, mu)
        return value

    def _filled(self, ground: Ground, weights: Weights, team: Team) -> Reals:
        return ground.fill(weights, team) if self._linear else ground.problem(weights, team).theta

    def _refuse_forbidden(self, numbers: Integers, log_z: Reals, weights: Weights) -> None:
        if not (log_z == -np.inf).any():
            return
        if self._started and not self._linear:
            raise ForbiddenExample("")  # `beliefs` makes it inf, so nobody needs its place
        self.part.refuse_forbidden(numbers, log_z, None if self._linear else weights)
