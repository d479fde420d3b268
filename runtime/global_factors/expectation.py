"""The mean of any expression, from the beliefs of one tabular graph.

The quantity's factors and counters join the problem's graph with scores of 0, which leaves the distribution as it was.
Then the mean is the sum over the entries of `mu * values`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Reals, offsets, owners, runs
from fgc.compiler.problem import Problem
from fgc.runtime.core.scoring import scores, seconds_to_score
from fgc.runtime.global_factors.expansion import Expansion


class Expectation:
    """`problem` is the tabular problem to take beliefs in. The quantity's value at a state is its score there.

    The given problem has no circuit (expand it first), and its first variables are those of the quantity.
    """

    def __init__(self, problem: Problem, quantity: Problem, memory: int) -> None:
        graph, local, size = problem.graph, quantity.graph, len(quantity.theta)
        # The quantity's theta comes first, so that its circuit's addresses hold.
        graph = replace(graph, first=graph.first + size, base=graph.base + size)
        graph = graph.extended(local.start, local.var, local.stride, local.base, local.scale)
        theta = np.append(np.zeros(size), problem.theta)
        values = np.append(quantity.theta, np.zeros(len(problem.theta)))
        values[runs(graph.first[: local.variables], local.card)] = quantity.theta[runs(local.first, local.card)]
        self._expansion = quantity.circuit and Expansion(Problem(graph, values, quantity.circuit), memory)
        if self._expansion:
            graph, (transitions, terms) = self._expansion.graph, self._expansion.split(values)
            transitions[: len(theta)], terms[: len(values)] = theta, values
            theta, values = transitions, terms
        self.problem, self._values = Problem(graph, theta), values

    def mean(self, mu: Reals) -> float:
        """The expectation, from the beliefs of `problem`, those of its factors included."""
        reached = np.flatnonzero(mu)
        if self._expansion:
            self._expansion.check(reached)
        return float(mu[reached] @ self._values[reached])


class Expected:
    """The mean of a second score over the same variables, as an array of one number."""

    def __init__(self, quantity: Problem, memory: int) -> None:
        self._quantity, self._memory, self.has_counters = quantity, memory, quantity.circuit is not None
        graph, leaves = quantity.graph, [quantity.circuit.leaves.var] if quantity.circuit else []
        scored = owners(offsets(graph.card))[quantity.theta[runs(graph.first, graph.card)] != 0]
        self.variables = np.concatenate([scored, graph.var, *leaves])
        self.seconds = seconds_to_score(quantity)

    def pose(self, plain: Problem) -> Problem:
        self._expectation = Expectation(plain, self._quantity, self._memory)
        return self._expectation.problem

    def read(self, mu: Reals) -> Reals:
        return np.array([self._expectation.mean(mu)])

    def mean(self, states: AnyIntegers) -> Reals:
        return np.array([self.values(states).mean()])

    def values(self, states: AnyIntegers) -> Reals:
        values: Reals = scores(self._quantity, states).sum(axis=1)
        return values
