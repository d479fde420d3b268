"""Importance sampling with a product of distributions, one for each variable, as the proposal."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Integers32, Reals, offsets, runs
from fgc.base.team import Team
from fgc.compiler.problem import Problem
from fgc.runtime.core.scoring import scores
from fgc.runtime.importance.proposal import Population, accepted
from fgc.runtime.variational.mean_field import independent_draws

_READ_SECONDS = 8e-9  # of one state of one assignment
_DEFENCE = 0.5  # the mass that a proposal spreads over all states, so that none that is allowed has none


class ProductProposal:
    """The proposal that draws each variable by itself, such as mean field's."""

    def __init__(self, problem: Problem, marginals: Reals) -> None:
        graph = problem.graph
        own, self._card, self.bound = runs(graph.first, graph.card), graph.card, math.inf
        mixed = np.where(problem.theta[own] > -np.inf, marginals + _DEFENCE / max(len(marginals), 1), 0.0)
        self._proposal = mixed / np.repeat(np.add.reduceat(mixed, offsets(graph.card)[:-1]), graph.card)
        theta = problem.theta.copy()
        theta[own] -= np.log(np.where(mixed > 0, self._proposal, 1.0))
        self.ratio = replace(problem, theta=theta)  # its score is a draw's log weight; `propose` needs a `bound` on it
        self._seconds = _READ_SECONDS * (4 * graph.variables + len(graph.var) + 1)

    def particles(self, seconds: float, memory: float) -> int:
        return max(int(min(seconds / self._seconds, memory / (32 * (len(self._card) + 1)))), 1)

    def sample(self, particles: int, seed: int, key: int, team: Team) -> Population:
        states, weights, random = self._draw(particles, seed, key)
        total = float(np.logaddexp.reduce(weights))
        chosen = (
            random.choice(particles, particles, p=np.exp(weights - total))
            if total > -math.inf
            else np.zeros(0, np.int64)
        )
        return Population(total - math.log(particles), self.bound, states[chosen], particles * self._seconds)

    def propose(self, particles: int, seed: int, key: int, team: Team) -> Population:
        states, weights, random = self._draw(particles, seed, key)
        kept = weights > self.bound - random.exponential(size=particles)
        return accepted(states[kept], particles, self.bound, particles * self._seconds)

    def _draw(self, particles: int, seed: int, key: int) -> tuple[Integers32, Reals, np.random.Generator]:
        random = np.random.default_rng([seed, key])
        states = independent_draws(self._card, self._proposal, particles, random)
        return states, scores(self.ratio, states).sum(axis=1), random
