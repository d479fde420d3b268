"""Structured mean field: the product of one distribution for each tree of a `Forest`, by coordinate ascent.

Given the other trees, a tree's best distribution is its own factors with the mean field of the rest, which exact
inference solves; all trees of a colour are solved at once. A tree with that distribution has

    entropy + E[its own factors] = log Z[tree] - sum over v of q[v] . field[v]

and the lower bound on log Z adds the expected score of everything else.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, Reals, Unsigned32, offsets, runs
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.analysis.forests import forest
from fgc.compiler.graph import Graph
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import contiguous
from fgc.runtime.core.links import LANES, aligned
from fgc.runtime.core.refusals import reserve
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.variational import fields
from fgc.runtime.variational.fields import Fields, gather_fields
from fgc.runtime.variational.schedule import Progress, iterate
from fgc.runtime.variational.starts import Start

_TRACE = 1e-37  # what float32 keeps of any mass, so that neighbours still avoid the zeros that it meets


def seconds_per_iteration(graph: Graph) -> float:
    exact = 4e-9 * sizes(graph).sum() + 4e-8 * graph.card.sum()
    return 1e-3 + float(fields.variable_seconds(graph).sum() + exact)


@dataclass
class _Colour:
    variables: Unsigned32
    states: Integers  # where their states lie in marginals
    span: slice  # where their fields lie in the trees' theta, and their marginals in its mu
    exact: Exact
    log_z: Reals


class StructuredMeanField:
    """Used like `MeanField`. The trees are chosen by the strength of the factors under the theta given here."""

    def __init__(self, graph: Graph, theta: Reals, memory: float = math.inf) -> None:
        reserve("structured mean field", 3 * fields.bytes_needed(graph) + 2 * theta.nbytes, memory)
        self.graph, self.forest = graph, forest(graph, contiguous(theta))
        inside, outside = (graph.with_factors(np.flatnonzero(self.forest.inside == flag)) for flag in (True, False))
        self._fields, self._start, self._colours = Fields(outside), Start(graph, outside, memory), []
        place, end = self._fields.place, len(theta)
        for colour in range(self.forest.colour.max(initial=-1) + 1):
            variables = np.flatnonzero(self.forest.colour == colour).astype(np.uint32)
            trees = inside.restricted(self.forest.colour == colour)
            bounds = end + offsets(trees.card)
            exact = Exact(analyse(replace(trees, first=bounds[:-1]), memory=memory))
            states, span, end = runs(place[variables], trees.card), slice(end, bounds[-1]), bounds[-1]
            self._colours.append(_Colour(variables, states, span, exact, np.zeros(graph.examples)))
        self._theta, self._mu = np.zeros((2, end))
        self._q, self._marginals = aligned(place[-1], np.float32), np.zeros(place[-1])

    def run(self, theta: Reals, iterations: int, tol: float, team: Team, states: AnyIntegers | None = None) -> Progress:
        theta, self._team = contiguous(theta), team
        self._fields.load(theta)
        self._start.prepare(self._q, theta, team, states)
        self._theta[: len(theta)] = theta
        return iterate(lambda: max(map(self._update, self._colours), default=0.0), iterations, tol, team)

    def marginals(self) -> Reals:
        """Zeros for some variables of an example in which no allowed assignment was found."""
        return self._marginals.copy()

    def log_z(self) -> Reals:
        """[examples]: the lower bound."""
        graph, bound = self.graph, self._fields.expected_score(self._marginals)
        for colour in self._colours:
            q, examples = self._marginals[colour.states], np.repeat(graph.example, graph.card)[colour.states]
            bound += colour.log_z - np.bincount(examples, q * np.where(q > 0, self._theta[colour.span], 0), len(bound))
        return bound

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        self._fields.add_mu(mu, self._marginals, weights)
        self._mu[:] = 0
        for colour in self._colours:
            colour.exact.gradient(self._theta, self._mu, weights, self._team)
        mu += self._mu[: len(mu)]

    def decode(self) -> Integers32:
        """Each tree's likeliest states. Together they are allowed if the bound is finite."""
        states = np.zeros(self.graph.variables, np.int32)
        for colour in self._colours:
            states[colour.variables] = colour.exact.map(self._theta, self._team)[0]
        return states

    def _update(self, colour: _Colour) -> float:
        field = np.zeros(len(colour.states) + LANES, np.float32)
        gather_fields(self._fields.tables(), self._fields.terms, self._q, colour.variables, field)
        self._theta[colour.span], self._mu[colour.span] = field[:-LANES], 0
        colour.log_z = colour.exact.gradient(self._theta, self._mu, np.ones(len(colour.log_z)), self._team, False)
        fresh = self._marginals[colour.states] = self._mu[colour.span]
        change = float((fresh - self._q[colour.states]).max())
        self._q[colour.states] = np.maximum(fresh, _TRACE * (fresh > 0))
        return change
