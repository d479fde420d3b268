"""A problem with global factors as a tabular graph, for elimination, belief propagation and mini-buckets.

Methods that move one variable at a time must not use it: the new variables would pin every other.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import Integers32, Reals, offsets
from fgc.base.errors import LimitError
from fgc.base.team import Team
from fgc.compiler.analysis.elimination import analyse
from fgc.compiler.circuit import Circuit
from fgc.compiler.problem import Problem, TabularForm
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.scoring import scores, tally
from fgc.runtime.exact.dynamic_program import Exact
from fgc.runtime.global_factors.constraints import alldiffs, one_to_one_terms, overlap
from fgc.runtime.global_factors.expansion import Expansion
from fgc.runtime.search.exact_cover import ExactCover

_LISTED_ENTRIES = 2**22  # in the tables of a list of solutions
_LISTING_SECONDS = 0.5
_PROBING_SECONDS = 5.0


def tabular_form(problem: Problem, budget: Budget) -> TabularForm:
    """The problem without global factors.

    Its new variables are functions of the model's, so the distribution is the same.
    Raises a LimitError if it is too large, and a ModelError if a term is NaN or +inf in an allowed state.
    """
    if problem.circuit is None:
        return TabularForm(problem.graph)
    if problem.circuit not in budget.tabular_forms:
        try:
            budget.tabular_forms[problem.circuit] = _expanded(
                problem, problem.circuit, budget.options.memory, budget.team
            )
        except LimitError as refusal:
            budget.tabular_forms[problem.circuit] = refusal
    if isinstance(form := budget.tabular_forms[problem.circuit], LimitError):
        raise form
    return form


def _expanded(problem: Problem, circuit: Circuit, memory: int, team: Team) -> TabularForm:
    if problem.graph.examples == 1 and overlap(one_to_one_terms(circuit, alldiffs(circuit))[1]):
        solutions = _solutions(problem, memory, team)
        if solutions is not None:
            return _Listing(problem, solutions)
    expansion = Expansion(problem, memory)
    if len(expansion.faults):
        _probe(expansion, problem.theta, memory, team)
    return expansion


def _probe(expansion: Expansion, theta: Reals, memory: int, team: Team) -> None:
    """Looks for an allowed state with a fault. Where that is out of reach, any fault is taken to be one."""
    graph, probe = expansion.graph, expansion.probe(theta)
    analysis = analyse(graph, probe, seconds=_PROBING_SECONDS, memory=memory)
    if not analysis.fits or analysis.seconds > _PROBING_SECONDS:
        expansion.check(expansion.faults)
    states, faults = Exact(analysis).map(probe, team)
    expansion.check(graph.addresses(states)[faults[graph.factor_example] > 0])


def _solutions(problem: Problem, memory: int, team: Team) -> Integers32 | None:
    """All allowed states, if they are few and soon found, as a puzzle's are. Crossing alldiffs are too wide for DP."""
    most = min(_LISTED_ENTRIES, memory // 64) // int(problem.graph.card.sum())
    try:
        solutions, complete = ExactCover(problem, memory).search(most, _LISTING_SECONDS, 0, team)
    except LimitError:
        return None
    return solutions if complete else None


class _Listing(TabularForm):
    """A tabular form with one more variable, the number of the solution, in place of the circuit."""

    def __init__(self, problem: Problem, solutions: Integers32) -> None:
        graph, size, self._problem = problem.graph, len(problem.theta), problem
        self._solutions = solutions[scores(problem, solutions)[:, 0] > -np.inf]
        count, cell, model = max(len(self._solutions), 1), offsets(graph.card), np.arange(graph.variables)
        self._tables = np.full((count, cell[-1]), -np.inf)
        np.put_along_axis(self._tables[: len(self._solutions)], cell[:-1] + self._solutions, 0, axis=1)
        card, example = np.append(graph.card, np.int32(count)), np.append(graph.example, np.int32(0))
        wider = replace(graph, card=card, first=np.append(graph.first, size), example=example)
        var, stride = np.insert(model, model, graph.variables), np.tile([cell[-1], 1], graph.variables)
        super().__init__(wider.extended(2 * np.arange(graph.variables + 1), var, stride, size + count + cell[:-1]))

    def theta(self, theta: Reals) -> Reals:
        finite = replace(self._problem, theta=np.where(theta > -np.inf, theta, 0.0))
        of_circuit = scores(finite, self._solutions) - scores(replace(finite, circuit=None), self._solutions)
        return np.concatenate([theta, of_circuit[:, 0] if len(of_circuit) else [-np.inf], self._tables.ravel()])

    def mu(self, beliefs: Reals) -> Reals:
        size = len(self._problem.theta)
        mu, shares = beliefs[:size].copy(), beliefs[size : size + len(self._solutions), None]
        tally(self._problem, mu, self._solutions, shares)
        tally(replace(self._problem, circuit=None), mu, self._solutions, -shares)
        return mu
