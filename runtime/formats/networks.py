"""Between a network and a problem, and what every file format needs of a network."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Integers, Reals, offsets
from fgc.base.errors import DataError, LimitError
from fgc.compiler.graph import tabular
from fgc.compiler.network import BayesNet, BayesNode, Network
from fgc.compiler.problem import Problem
from fgc.compiler.schema import Label, spelling
from fgc.runtime.core import factor_tables

Factor = tuple[list[int], Reals]  # its variables, and its table
Labels = tuple[tuple[Label, ...] | range, ...]

_REACH = 708.0  # past it, exp overflows or loses digits


def cardinalities(network: Network) -> Integers:
    return np.fromiter(map(len, network.labels), np.int64, len(network.labels))


def problem(network: Network) -> Problem:
    """Variables and factors keep their numbers. One more variable, of one state, holds any factors over none."""
    return Problem(*tabular(cardinalities(network), network.start, network.scope, network.log_values))


def tabulate(problem: Problem, names: Sequence[str], labels: Sequence[tuple[Label, ...] | range]) -> Network:
    """A problem of one example, with no evidence, whose first variables have those names. Any others have one state."""
    if problem.circuit is not None:
        raise DataError("this format holds only tables, and a global factor is never tabulated")
    graph = factor_tables.own_factors(problem.graph)
    if (count := factor_tables.sizes(graph).sum()) > limits.STATES:
        raise LimitError(f"the model's tables have {count:,.0f} entries, and a file may hold {limits.STATES:,}")
    start, scores = factor_tables.values(graph, problem.theta)
    telling = np.logical_or.reduceat(scores != 0, start[:-1]) if graph.factors else np.zeros(0, bool)
    graph = graph.with_factors(np.flatnonzero(telling))
    named = graph.var < len(names)
    slots = offsets(named)[graph.start], graph.var[named].astype(np.int64)
    return Network(tuple(names), tuple(labels), *slots, *factor_tables.values(graph, problem.theta))


def assemble(names: tuple[str, ...], labels: Labels, parts: list[Factor], *, bayesian: bool) -> Network:
    start = offsets(np.array([len(scope) for scope, _ in parts], np.int64))
    scope = np.array([variable for scope, _ in parts for variable in scope], np.int64)
    table_start = offsets(np.array([table.size for _, table in parts], np.int64))
    log_values = np.concatenate([np.zeros(0), *(table.ravel() for _, table in parts)])
    return Network(names, labels, start, scope, table_start, log_values, bayesian)


def of_nodes(nodes: BayesNet) -> Network:
    """Factor v is the table of variable v."""
    number = {node.name: v for v, node in enumerate(nodes)}
    with np.errstate(divide="ignore"):
        parts = [([number[name] for name in (*node.parents, node.name)], np.log(node.table)) for node in nodes]
    return assemble(tuple(number), tuple(node.states for node in nodes), parts, bayesian=True)


def as_nodes(network: Network) -> BayesNet:
    """The inverse of `of_nodes`. `bayesian.as_bayesian` brings any network into that form."""
    nodes = []
    for (*parents, child), table in factors(network, potentials(network)):
        states, given = tuple(map(spelling, network.labels[child])), tuple(network.names[v] for v in parents)
        nodes.append(BayesNode(network.names[child], states, given, table.reshape(-1, len(states))))
    return tuple(nodes)


def factors(network: Network, values: Reals) -> Iterator[Factor]:
    """Each factor, with its flat part of `values`, which is laid out as `log_values` is."""
    for f in range(len(network.start) - 1):
        scope = network.scope[network.start[f] : network.start[f + 1]]
        yield scope.tolist(), values[network.table_start[f] : network.table_start[f + 1]]


def potentials(network: Network) -> Reals:
    """exp(log_values), to the 15 digits that give back the 0.1 whose logarithm was taken."""
    finite = np.abs(network.log_values[network.log_values > -np.inf])
    if finite.max(initial=0) > _REACH:
        raise DataError(
            f"a score of size {finite.max():g} cannot be written in a format that holds exp(score)",
            hint="a .fg file holds the scores themselves",
        )
    values, position = np.unique(network.log_values, return_inverse=True)
    return np.array([float(f"{value:.15g}") for value in np.exp(values).tolist()])[position]
