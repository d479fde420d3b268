"""The structured hinge loss of a part, with the unnormalised Hamming loss and any MAP method inside.

    loss = sum over examples of weight * max over y of (Hamming(y, labels) + score(y) - score(labels))

The Hamming loss adds only to variables' own scores, so a model that suits graph cuts still does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals
from fgc.base.errors import OptionError
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.engine import Want
from fgc.runtime.core.options import Options
from fgc.runtime.learning.inference import seconds_per_sweep
from fgc.runtime.learning.losses.pseudolikelihood import all_labels
from fgc.runtime.learning.objective import dot
from fgc.runtime.learning.shard import Part
from fgc.runtime.queries import planner
from fgc.runtime.queries.portfolios.map import Relay
from fgc.runtime.search.graph_cuts import Cuts
from fgc.runtime.variational import trws

_SWEEPS, _LEAST_SECONDS = 200, 1e-3  # the time of an approximate decoder


class Decoder(Protocol):
    def map(self, theta: Reals, team: Team) -> AnyIntegers:
        """The state of each variable."""


DecoderOf = Callable[[Problem, Team], Decoder]  # given the problem at weights of 0


class Hinge:
    """A `Loss`, once `decoder` is bound. Its gradient is a subgradient."""

    def __init__(self, part: Part, team: Team, *, decoder: DecoderOf) -> None:
        all_labels(part, "the structured SVM")
        self._chunks = []
        for chunk in part.labelled():
            problem = part.problem(team, chunk.ground)
            part.refuse_forbidden(chunk.examples, scoring.scores(problem, chunk.states))
            self._chunks.append((chunk, decoder(problem, team)))

    def __call__(self, weights: Weights, gradient: Weights, team: Team) -> float:
        value = 0.0
        for chunk, decoder in self._chunks:
            ground, labels = chunk.ground, chunk.states
            problem = Problem(ground.graph, ground.fill(weights, team), ground.circuit)
            problem.theta[ground.graph.first + labels] -= 1  # the Hamming loss, less a constant
            rival = decoder.map(problem.theta, team)[: len(labels)]
            if np.array_equal(rival, labels):
                continue
            theirs, ours = scoring.scores(problem, np.stack([rival, labels]))
            share, mu = chunk.weights * (theirs > ours), np.zeros(ground.size)  # an approximate rival may lose
            value += dot(share, np.maximum(theirs - ours, 0))
            scoring.tally(problem, mu, rival, share)
            scoring.tally(problem, mu, labels, -share)
            ground.pull(mu, gradient, team)
        return value


def is_binary(part: Part, team: Team) -> bool:
    """Whether every variable has at most two labels, as an exact graph cut needs."""
    return bool(part.ground.graph.card.max(initial=0) <= 2)


class LossAugmentedSearch:
    """An approximate decoder. For "auto" it takes graph cuts while the weights suit them, then TRW-S, or annealing."""

    def __init__(self, problem: Problem, team: Team, *, options: Options) -> None:
        self._problem, self._options, self._calls = problem, options, 0
        self._seconds = max(_SWEEPS * seconds_per_sweep(problem, options.memory), _LEAST_SECONDS)
        self._pairwise = problem.circuit is None and trws.applies(problem.graph)
        cutting = self._pairwise and options.method in ("auto", "graphcut")
        self._cuts = Cuts(problem.graph, options.memory) if cutting else None

    def map(self, theta: Reals, team: Team) -> AnyIntegers:
        options, method = self._options, self._options.method
        if self._cuts and (obstacle := self._cuts.obstacle(theta)) is None:
            return self._cuts.run(theta, team).states
        if self._cuts and method == "graphcut":
            hint = "bound the weights that reward agreement, as in `weight edge >= 0`, or use another `method`"
            raise OptionError(f"graph cuts do not apply at the present weights: {obstacle}", hint=hint)
        if method == "auto":
            method = "trws" if self._pairwise else "anneal"
        self._calls += 1
        seed = (options.seed + self._calls) % 2**64
        options = replace(options, method=method, time=self._seconds, seed=seed, threads=team.threads)
        engine = planner.engine(replace(self._problem, theta=theta), Want("map"), options, method)
        return Relay([engine]).solve(theta, Want("map"), Budget(options)).states
