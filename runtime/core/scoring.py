"""The score of given assignments under a whole problem, and its gradient in theta."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers32, Reals, binned
from fgc.compiler.problem import Problem
from fgc.runtime.core import factors
from fgc.runtime.core.circuits import fault, node_values, term_values

_ENTRIES = 2**21  # in the arrays of one batch of assignments


def _batches(problem: Problem, states: AnyIntegers) -> Iterator[AnyIntegers]:
    """The assignments as rows, a few at a time."""
    graph, circuit = problem.graph, problem.circuit
    width = 1 + graph.variables + len(graph.var) + (len(circuit.gate) + len(circuit.leaves.var) if circuit else 0)
    rows = states.reshape(math.prod(states.shape[:-1]), graph.variables)
    step = max(1, _ENTRIES // width)
    for begin in range(0, max(len(rows), 1), step):
        yield rows[begin : begin + step]


def _by_example(values: Reals | Flags, example: Integers32, examples: int) -> Reals:
    """[rows, examples]: the sums of values[rows, k] over the k of each example."""
    bins = np.arange(len(values))[:, None] * examples + example
    return binned(bins.ravel(), values.ravel(), len(values) * examples).reshape(-1, examples)


def _scores(problem: Problem, states: AnyIntegers) -> Reals:
    graph, theta, circuit = problem.graph, problem.theta, problem.circuit
    total = factors.scores(graph, theta, states)
    if circuit is None:
        return total
    nodes = node_values(circuit, states)
    terms, owner = term_values(circuit, theta, nodes), circuit.example[circuit.factor]
    faulty = ~(terms < np.inf)
    total += _by_example(np.where(faulty, 0, terms), owner, graph.examples)
    total[_by_example(nodes[:, circuit.required] == 0, circuit.example[circuit.required], graph.examples) > 0] = -np.inf
    for row, term in np.argwhere(faulty & (total[:, owner] > -np.inf))[:1]:
        address = circuit.address[term]
        raise fault(circuit, circuit.term_origin[term], subscript=address >= 0 and math.isnan(nodes[row, address]))
    return total


def scores(problem: Problem, states: AnyIntegers) -> Reals:
    """[..., examples], for states [..., variables]. A term that is NaN or +inf in an allowed state is a ModelError."""
    if problem.circuit is None:
        return factors.scores(problem.graph, problem.theta, states)
    totals = np.concatenate([_scores(problem, rows) for rows in _batches(problem, states)])
    return totals.reshape(*states.shape[:-1], problem.graph.examples)


def seconds_to_score(problem: Problem) -> float:
    """The cost of `scores` for one assignment among many."""
    graph, circuit = problem.graph, problem.circuit
    reads = graph.variables + len(graph.var)
    return 3e-9 * (reads + 4 + (1.5 * len(circuit.gate) + 4 if circuit else 0))


def tally(problem: Problem, mu: Reals, states: AnyIntegers, weights: Reals) -> None:
    """Adds to mu the gradient in theta of `sum(scores(problem, states) * weights)`, for weights [..., examples]."""
    graph, circuit, done = problem.graph, problem.circuit, 0
    for rows in _batches(problem, states):
        each, done = weights if weights.ndim == 1 else weights[done : done + len(rows)], done + len(rows)
        own, shared = each[..., graph.example], graph.scale * each[..., graph.factor_example]
        reads = [(graph.first + rows, own), (graph.addresses(rows), shared)]
        if circuit is not None:
            nodes, weighted = node_values(circuit, rows), circuit.address >= 0
            address, slope = nodes[:, circuit.address[weighted]], nodes[:, circuit.factor[weighted]]
            proper = np.isfinite(slope) & ~np.isnan(address)  # the rest lie in forbidden states
            slope = np.where(proper, slope, 0) * each[..., circuit.example[circuit.factor[weighted]]]
            reads.append((address[proper].astype(np.int64), slope[proper]))
        for at, amount in reads:
            np.add.at(mu, at.ravel(), np.broadcast_to(amount, at.shape).ravel())
