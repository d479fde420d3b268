"""Besag's pseudo-likelihood of a part: the sum over examples and variables of -log p(a label | all other labels).

It needs no log Z. Examples with equal inputs share one ground, and differ only in a matrix of states.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets, runs
from fgc.base.errors import OptionError
from fgc.base.team import Team
from fgc.compiler.grounding.calls import Weights
from fgc.compiler.grounding.ground import Ground
from fgc.compiler.grounding.layout import Layout
from fgc.compiler.grounding.tables import UndefinedScore
from fgc.compiler.problem import Problem
from fgc.runtime.core import scoring
from fgc.runtime.learning.losses.conditionals import Assignments, Conditionals
from fgc.runtime.learning.losses.flips import Flips
from fgc.runtime.learning.losses.hessian import GroundHessian, LogPartition
from fgc.runtime.learning.shard import Part

_STATES = 2**20  # that are scored together


class PseudoLikelihood:
    """A `Loss`, once `memory` is bound."""

    def __init__(self, part: Part, team: Team, *, memory: int) -> None:
        for name in part.compiled.program.densities[:1]:
            message = f"pseudo-likelihood takes discrete variables, and `{name}` is none"
            raise OptionError(message, hint='set `objective` to "likelihood"')
        self._part, self._ground, problem = part, part.ground, part.problem(team)
        order = np.argsort(part.group, kind="stable")
        assignments = _assignments(part, order)
        if problem.circuit is not None or problem.theta.min(initial=0) == -np.inf:
            part.refuse_forbidden(order, _scores(problem, assignments))
        self._conditionals = Conditionals(problem.graph, assignments, memory)
        self._flips = problem.circuit and Flips(problem, self._conditionals, memory)
        self._theta, self._mu = np.zeros((2, part.ground.size))

    def __call__(self, weights: Weights, gradient: Weights, team: Team, each: Reals | None = None) -> float:
        """`each` gets the terms: one for each label of each example, times its weight."""
        try:
            theta, mu = self._ground.fill(weights, team, self._theta), self._mu
        except UndefinedScore:
            return np.inf
        mu.fill(0.0)
        value = self._of_scores(theta, mu, team, each)
        self._ground.pull(mu, gradient, team, weights)
        return value

    def gradient(self, theta: Reals, mu: Reals, weights: Reals, team: Team) -> Reals:
        """Adds the loss's gradient in theta to mu, and returns the loss. The examples have their own weights."""
        return np.array(self._of_scores(theta, mu, team, None))

    def hessian(self, weights: Weights, directions: Weights, team: Team) -> Weights:
        """The Hessian times each direction."""

        def slopes(weights: Weights, team: Team, take: Callable[[Ground, Reals], None]) -> None:
            self.gradient(self._ground.fill(weights, team), mu := np.zeros(self._ground.size), self._part.totals, team)
            take(self._ground, mu)

        terms = [LogPartition(self._ground, self, self._part.totals)]
        return GroundHessian(terms, slopes)(weights, directions, team)

    def _of_scores(self, theta: Reals, mu: Reals, team: Team, each: Reals | None) -> float:
        extra = self._flips.scores(theta) if self._flips else None
        value = self._conditionals.loss(theta, mu, team, extra, each)
        if self._flips and extra is not None:
            self._flips.add_mu(mu, extra)
        return value

    def dependence(self, *, local: bool) -> tuple[Any, Any]:
        """Two sparse matrices: one adds up terms, and one has 1 / their example's weight where two sums are dependent.

        The sums are whole examples; or, if `local` and no factor is global, single terms.
        """
        from scipy import sparse

        graph, (start, weights, at, _) = self._ground.graph, self._conditionals.assignments
        members = np.diff(at)
        owner, terms = runs(start[graph.example], members), np.arange(at[-1])
        if not local or self._flips:
            gather = sparse.csr_array((np.ones(len(terms)), (owner, terms)), (len(weights), len(terms)))
            return gather, sparse.diags_array(1 / weights, format="csr")
        scopes = sparse.csr_array((np.ones(len(graph.var)), graph.var, graph.start), (graph.factors, graph.variables))
        one, other = (scopes.T @ scopes + sparse.eye_array(graph.variables)).nonzero()
        rows, columns = runs(at[one], members[one]), runs(at[other], members[one])
        return sparse.eye_array(len(terms)), sparse.csr_array((1 / weights[owner[rows]], (rows, columns)))


def all_labels(part: Part, learner: str) -> tuple[Layout, Integers]:
    """The variables of all its examples, and their states. A learner that needs them all is refused without."""
    layout = Layout(part.compiled.program.schema, part.batch)
    states = layout.observed()[0]
    for name in (name for name in layout.fields if states[layout.span(name)].min(initial=0) < 0):
        span = layout.span(name)
        place = part.batch.place(int(layout.example[span][states[span].argmin()]))
        message = f"{learner} cannot take hidden variables, and `{name}` lacks a label in {place}"
        raise OptionError(message, hint='`objective="likelihood"` sums over the labels that are missing')
    return layout, states


def _assignments(part: Part, order: Integers) -> Assignments:
    """`order` lists the part's examples group by group."""
    (layout, states), shared = all_labels(part, "pseudo-likelihood"), part.ground.layout
    members = np.bincount(part.group)
    start, at = offsets(members), offsets(members[shared.example])
    member = np.empty(len(order), np.int64)
    member[order] = np.arange(len(order)) - start[part.group[order]]
    variable = runs(shared.start[:, part.group].ravel(), layout.cells.ravel())
    matrix = np.empty(len(states), np.int32)
    matrix[at[variable] + member[layout.example]] = states
    return Assignments(start, part.weights[order].astype(np.float64), at, matrix)


def _scores(problem: Problem, assignments: Assignments) -> Reals:
    """The score of each assignment."""
    graph, members = problem.graph, np.diff(assignments.start)
    found, most, step = np.empty(assignments.start[-1]), int(members.max()), max(1, _STATES // graph.variables)
    for begin in range(0, most, step):
        member = np.arange(begin, min(begin + step, most))[:, None] % members
        states = assignments.states[assignments.at[:-1] + member[:, graph.example]]
        found[assignments.start[:-1] + member] = scoring.scores(problem, states)
    return found
