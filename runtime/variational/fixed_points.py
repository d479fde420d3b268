"""Several fixed points of mean field or belief propagation, one for each mode that a decoded state leads to.

From uniform beliefs both stop at the symmetric point of a symmetric model, however unstable it is, and neither crosses
a barrier to a better mode. So they also start from states that are likely to lie in other modes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers32, Reals
from fgc.base.errors import LimitError
from fgc.base.jit import kernel
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.budget import Budget
from fgc.runtime.core.report import Report
from fgc.runtime.core.scoring import scores, seconds_to_score
from fgc.runtime.exact.tabular_forms import tabular_form
from fgc.runtime.variational import belief_propagation

NEGLIGIBLE = 10.0  # nats below the heaviest mode
_LABELS = 32  # the most constant labellings that are tried, and shifts of the best state
_DECODING_ITERATIONS, _DECODING_OVERHEAD = 4, 6
_TIE = 1e-3  # in log Z: the method's own start counts, unless another does better than this
_APART, _DISJOINT = 0.2, 0.01  # in some probability, and in the Bhattacharyya coefficient


class FixedPoint(NamedTuple):
    marginals: Reals  # [sum of card]
    log_z: Reals  # [examples]
    report: Report
    states: Integers32  # decoded
    mu: Reals  # empty unless the factors' beliefs are wanted
    entropy: float  # of the product of the marginals


# From an assignment to begin at, or else from the method's own start; its iterations have a share of the time left.
Relax = Callable[[AnyIntegers | None, float], FixedPoint]


def decoded_states(problem: Problem, budget: Budget) -> tuple[Integers32, Reals]:
    """([rows, variables], their scores): distinct allowed states, best first, as many as the budget has time for.

    They are max-product's state, each label everywhere, and the best of those with all its labels shifted alike.
    """
    card, seconds, found = problem.graph.card, seconds_to_score(problem), dict[bytes, tuple[float, Integers32]]()

    def offer(states: Integers32) -> None:
        states = states.astype(np.int32)
        if states.tobytes() not in found and seconds <= budget.left:
            budget.spend(seconds)
            found[states.tobytes()] = float(scores(problem, states).sum()), states

    with budget.share(0.75), suppress(LimitError):
        plain = tabular_form(problem, budget).problem(problem.theta)
        if problem.circuit is not None and plain.graph.factors:  # so that one pass goes all along a chain of counters
            last = np.maximum.reduceat(plain.graph.var, plain.graph.start[:-1])
            plain = Problem(plain.graph.with_factors(np.argsort(last, kind="stable")), plain.theta)
        needed = (_DECODING_ITERATIONS + _DECODING_OVERHEAD) * belief_propagation.seconds_per_iteration(
            plain.graph, plain.theta
        )
        if needed <= budget.left:
            messages = belief_propagation.BeliefPropagation(plain.graph, True, 0.0, budget.options.memory)
            messages.run(plain.theta, _DECODING_ITERATIONS, 0.0, budget.team)
            offer(messages.decode()[: len(card)])
            budget.spend(needed)
    labels = range(min(card.max(initial=1), _LABELS))
    for label in labels:
        offer(np.minimum(label, card - 1))
    for _, best in [max(found.values(), key=lambda pair: pair[0])] if found else ():
        for shift in labels:
            offer((best + shift) % card)
    allowed = sorted((pair for pair in found.values() if pair[0] > -np.inf), key=lambda pair: -pair[0])
    rows = np.array([states for _, states in allowed], np.int32).reshape(len(allowed), len(card))
    return rows, np.array([score for score, _ in allowed])


def from_decoded_states(problem: Problem, relax: Relax, budget: Budget) -> list[FixedPoint]:
    """Fixed points from decoded states: as many as the budget has time for.

    A state is passed over if twice what the best one gained by relaxing would still leave it negligible.
    """
    with budget.share(0.5):
        rows, values = decoded_states(problem, budget)
    points = list[FixedPoint]()
    for states, score in zip(rows, values, strict=True):
        if budget.left <= 0 or budget.team.late():
            break
        if points and score + 2 * max((best := points[0].log_z.sum()) - values[0], 0) < best - NEGLIGIBLE:
            break
        points.append(relax(states, 0.5))
    return points


def alike(graph: Graph, p: Reals, q: Reals) -> Flags:
    """[examples]: whether two products of marginals stand for one mode, being close or overlapping."""
    apart, overlap = np.zeros(graph.examples), np.ones(graph.examples)
    _compare(graph.card, graph.example, p, q, apart, overlap)
    same: Flags = (apart <= _APART) | (overlap > _DISJOINT)
    return same


@kernel
def _compare(card: Integers32, example: Integers32, p: Reals, q: Reals, apart: Reals, overlap: Reals) -> None:
    at = 0
    for v in range(len(card)):
        own = example[v]
        if apart[own] <= _APART or overlap[own] > _DISJOINT:
            total = 0.0
            for k in range(at, at + card[v]):
                apart[own] = max(apart[own], abs(p[k] - q[k]))
                total += math.sqrt(p[k] * q[k])
            overlap[own] *= total
        at += card[v]


def distinct(graph: Graph, points: Sequence[FixedPoint]) -> Flags:
    """[points, examples]: whether no point with a higher log Z, or an earlier one with the same, is alike."""
    kept = np.ones((len(points), graph.examples), bool)
    for i, later in enumerate(points):
        for j, earlier in enumerate(points[:i]):
            same, higher = alike(graph, later.marginals, earlier.marginals), later.log_z > earlier.log_z + _TIE
            kept[i] &= ~same | higher
            kept[j] &= ~(same & higher)
    return kept


class Mixture:
    """Fixed points as one set of beliefs: the best of each example or, with `add`, all distinct ones by their Z."""

    def __init__(self, graph: Graph, points: Sequence[FixedPoint], *, add: bool) -> None:
        self._graph, self.points = graph, points
        log_z = np.array([point.log_z for point in points])
        self._best = np.where(log_z.max(axis=0) > log_z[0] + _TIE, log_z.argmax(axis=0), 0)
        top = log_z[self._best, np.arange(graph.examples)]
        self._shares = 1.0 * (np.arange(len(points))[:, None] == self._best)
        if add:
            masses = distinct(graph, points) * np.exp(log_z - np.where(top > -np.inf, top, 0))
            self._shares = np.maximum(self._shares, masses)
        self._log_z: Reals = top + np.log(self._shares.sum(axis=0))
        self._shares /= self._shares.sum(axis=0)
        self.report = min((points[k].report for k in np.unique(self._best)), key=lambda report: report.converged)

    def marginals(self) -> Reals:
        example, total = np.repeat(self._graph.example, self._graph.card), np.zeros(self._graph.card.sum())
        for share, point in zip(self._shares, self.points, strict=True):
            total += share[example] * point.marginals
        return total

    def log_z(self) -> Reals:
        return self._log_z

    def add_mu(self, mu: Reals, weights: Reals) -> None:
        """Adds the mixture's weighted beliefs to mu, for one example."""
        for (share,), point in zip(self._shares * weights, self.points, strict=True):
            mu += share * point.mu

    def decode(self) -> Integers32:
        rows = np.array([point.states for point in self.points])
        states: Integers32 = rows[self._best[self._graph.example], np.arange(self._graph.variables)]
        return states
