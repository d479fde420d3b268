"""A graph's factors as the kernels here take them, and the conventions of per-variable vectors.

A vector over all states, such as marginals, holds variable v at `offsets(card)[v]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Flags, Integers, Integers32, Reals, binned, offsets, put_runs, runs
from fgc.base.jit import kernel
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph
from fgc.compiler.problem import Problem
from fgc.runtime.core.factor_tables import forbidding

signed: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # in a kernel, where unsigned + signed is a float


class Factors(NamedTuple):
    """The arrays of `Graph` that have these names."""

    card: Integers32
    first: Integers
    start: Integers
    var: Integers32
    stride: Integers
    base: Integers
    scale: Reals


def contiguous(array: Array, dtype: type = np.float64) -> Array:
    """The array in that dtype, contiguous and writable: the one form for which kernels are compiled."""
    return np.require(array, dtype, ("C", "W"))


def factors_of(graph: Graph) -> Factors:
    dtypes = (np.int32, np.int64, np.int64, np.int32, np.int64, np.int64, np.float64)
    return Factors(
        *(contiguous(getattr(graph, name), dtype) for name, dtype in zip(Factors._fields, dtypes, strict=True))
    )


def constrained(graph: Graph, theta: Reals) -> bool:
    """Whether a zero lies within the reach of a factor over several variables."""
    if not graph.factors or theta.min() > -np.inf:
        return False
    return bool((forbidding(graph, theta) & (np.diff(graph.start) > 1)).any())


def forbids(problem: Problem) -> bool:
    """Whether it has a hard constraint over several variables, in a table or as a global factor."""
    return bool(problem.circuit and len(problem.circuit.required)) or constrained(problem.graph, problem.theta)


def by_example(graph: Graph, of_variables: Reals | Flags, of_factors: Reals | None = None) -> Reals:
    """[examples]: the sums of one term for each variable and one for each factor."""
    total = binned(graph.example, of_variables, graph.examples)
    if of_factors is not None:
        total += np.bincount(graph.factor_example, of_factors, graph.examples)
    return total


def scores(graph: Graph, theta: Reals, states: AnyIntegers) -> Reals:
    """[..., examples]: `Graph.scores` of states [..., variables], in one pass over each."""
    rows = contiguous(states, np.int32).reshape(math.prod(states.shape[:-1]), graph.variables)
    total = np.zeros((len(rows), graph.examples))
    _score_rows(factors_of(graph), graph.example, contiguous(theta), rows, total)
    return total.reshape(*states.shape[:-1], graph.examples)


@kernel
def _score_rows(factors: Factors, example: Integers32, theta: Reals, rows: Integers32, totals: Reals) -> None:
    for row in range(len(rows)):
        states, total = rows[row], totals[row]
        for v in range(len(states)):
            total[example[v]] += theta[factors.first[v] + states[v]]
        for f in range(len(factors.base)):
            address = factors.base[f]
            for slot in range(factors.start[f], factors.start[f + 1]):
                address += factors.stride[slot] * states[factors.var[slot]]
            total[example[factors.var[factors.start[f]]]] += factors.scale[f] * theta[address]


def like_theta(problem: Problem, marginals: Reals) -> Reals:
    """A vector over all states, laid out as theta. States past the problem's own are left out."""
    mu, graph = np.zeros(len(problem.theta)), problem.graph
    put_runs(mu, graph.first, graph.card, marginals[: graph.card.sum()])
    return mu


def add_own(graph: Graph, mu: Reals, marginals: Reals, weights: Reals) -> None:
    """Adds weighted marginals to the variables' own entries of mu."""
    mu[runs(graph.first, graph.card)] += marginals * np.repeat(weights[graph.example], graph.card)


def add_unary(graph: Graph, mu: Reals, marginals: Reals, weights: Reals) -> None:
    """Adds weighted marginals to the entries of mu that the factors over one variable read."""
    unary = graph.with_factors(np.flatnonzero(np.diff(graph.start) == 1))
    card, weight = graph.card[unary.var], unary.scale * weights[unary.factor_example]
    f, k = np.repeat(np.arange(unary.factors), card), runs(np.zeros(unary.factors, np.int64), card)
    np.add.at(mu, unary.base[f] + k * unary.stride[f], weight[f] * marginals[offsets(graph.card)[unary.var[f]] + k])


def most_likely(card: Integers32, values: Reals) -> Integers32:
    """[variables]: the first state of each variable that has its largest value."""
    states = np.zeros(len(card), np.int32)
    _argmax(contiguous(card, np.int32), contiguous(values), states)
    return states


@kernel
def _argmax(card: Integers32, values: Reals, states: Integers32) -> None:
    at = 0
    for v in range(len(card)):
        for k in range(1, card[v]):
            if values[at + k] > values[at + states[v]]:
                states[v] = k
        at += card[v]


def breadth_first(around: Incidence) -> Integers32:
    """All variables, so ordered that each but the first of its component has a neighbour before it."""
    order = np.empty(len(around.start) - 1, np.int32)
    _search(around.start, around.other, np.zeros(len(order), np.bool_), order)
    return order


@kernel
def _search(start: Integers, other: Integers32, seen: Flags, order: Integers32) -> None:
    head = tail = 0
    for root in range(len(order)):
        if not seen[root]:
            order[tail], seen[root] = root, True
            tail += 1
        while head < tail:
            for u in other[start[order[head]] : start[order[head] + 1]]:
                if not seen[u]:
                    order[tail], seen[u] = u, True
                    tail += 1
            head += 1
