"""The score of given assignments under a whole problem, and its gradient in theta."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fgc.base.arrays import Array
from fgc.base.errors import ModelError
from fgc.base.jit import kernel
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.problem import Problem
from fgc.runtime.circuits.gates import compute

_ENTRIES = 2**21  # in the arrays of one batch of assignments


def fault(circuit: Circuit, origin: int, *, subscript: bool) -> ModelError:
    """The error for a term that has no proper value in an allowed state."""
    span = circuit.origins[origin] if circuit.origins else None
    if subscript:
        return ModelError("a subscript of this factor is out of range in a state that nothing forbids", span)
    hint = "guard it with `if`, or rule such states out with `require`, which also replaces `-inf * condition`"
    return ModelError("this factor's score is NaN or +inf in a state that nothing forbids", span, hint)


@kernel
def _forward(gate: Array, start: Array, child: Array, values: Array, operands: Array, nodes: Array) -> None:
    """Fills nodes[assignment, node], which already holds the leaves and constants."""
    for row in range(len(nodes)):
        for node in range(len(gate)):
            if gate[node] > Gate.CONSTANT:
                for edge in range(start[node], start[node + 1]):
                    operands[edge] = nodes[row, child[edge]]
                nodes[row, node] = compute(np.int64(gate[node]), operands, start[node], start[node + 1], values)  # type: ignore[arg-type]


def node_values(circuit: Circuit, states: Array) -> Array:
    """[assignments, nodes], for states [assignments, variables]."""
    nodes = np.tile(circuit.constant, (len(states), 1))
    leaf = circuit.gate == Gate.LEAF
    nodes[:, leaf] = circuit.values[circuit.leaves.addresses(states)[:, circuit.constant[leaf].astype(np.int64)]]
    _forward(circuit.gate, circuit.start, circuit.child, circuit.values, np.empty(len(circuit.child)), nodes)
    return nodes


def _terms(circuit: Circuit, theta: Array, nodes: Array) -> Array:
    terms: Array = nodes[:, circuit.factor]
    weighted = circuit.address >= 0
    address = nodes[:, circuit.address[weighted]]
    known = ~np.isnan(address)
    weight = np.full(address.shape, np.nan)
    weight[known] = theta[address[known].astype(np.int64)]
    with np.errstate(invalid="ignore", over="ignore"):
        terms[:, weighted] *= weight
    return terms


def _batches(problem: Problem, states: Array) -> Iterator[Array]:
    """The assignments as rows, a few at a time."""
    graph, circuit = problem.graph, problem.circuit
    width = 1 + graph.variables + len(graph.var) + (len(circuit.gate) + len(circuit.leaves.var) if circuit else 0)
    rows = states.reshape(math.prod(states.shape[:-1]), graph.variables)
    step = max(1, _ENTRIES // width)
    for begin in range(0, max(len(rows), 1), step):
        yield rows[begin : begin + step].astype(np.int64)


def _by_example(values: Array, example: Array, examples: int) -> Array:
    """[rows, examples]: the sums of values[rows, k] over the k of each example."""
    bins = np.arange(len(values))[:, None] * examples + example
    return np.bincount(bins.ravel(), values.ravel(), len(values) * examples).reshape(-1, examples).astype(np.float64)


def _scores(problem: Problem, states: Array) -> Array:
    graph, theta, circuit = problem.graph, problem.theta, problem.circuit
    total = _by_example(theta[graph.first + states], graph.example, graph.examples)
    total += _by_example(graph.scale * theta[graph.addresses(states)], graph.factor_example, graph.examples)
    if circuit is None:
        return total
    nodes = node_values(circuit, states)
    terms, owner = _terms(circuit, theta, nodes), circuit.example[circuit.factor]
    faulty = ~(terms < np.inf)
    total += _by_example(np.where(faulty, 0, terms), owner, graph.examples)
    total[_by_example(nodes[:, circuit.required] == 0, circuit.example[circuit.required], graph.examples) > 0] = -np.inf
    for row, term in np.argwhere(faulty & (total[:, owner] > -np.inf))[:1]:
        address = circuit.address[term]
        raise fault(circuit, circuit.term_origin[term], subscript=address >= 0 and math.isnan(nodes[row, address]))
    return total


def scores(problem: Problem, states: Array) -> Array:
    """[..., examples], for states [..., variables]. A term that is NaN or +inf in an allowed state is a ModelError."""
    totals = np.concatenate([_scores(problem, rows) for rows in _batches(problem, states)])
    return totals.reshape(*states.shape[:-1], problem.graph.examples)


def tally(problem: Problem, mu: Array, states: Array, weights: Array) -> None:
    """Adds to mu the gradient in theta of `sum(scores(problem, states) * weights)`, for weights [examples]."""
    graph, circuit = problem.graph, problem.circuit
    own, shared = weights[graph.example], graph.scale * weights[graph.factor_example]
    for rows in _batches(problem, states):
        reads = [(graph.first + rows, own), (graph.addresses(rows), shared)]
        if circuit is not None:
            nodes, weighted = node_values(circuit, rows), circuit.address >= 0
            address, slope = nodes[:, circuit.address[weighted]], nodes[:, circuit.factor[weighted]]
            proper = np.isfinite(slope) & ~np.isnan(address)  # the rest lie in forbidden states
            slope = np.where(proper, slope, 0) * weights[circuit.example[circuit.factor[weighted]]]
            reads.append((address[proper].astype(np.int64), slope[proper]))
        for at, amount in reads:
            np.add.at(mu, at.ravel(), np.broadcast_to(amount, at.shape).ravel())
