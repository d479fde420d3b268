"""The terms of a circuit as ordered decision diagrams, which read the model's variables one at a time, in order.

A state of a diagram is what its term must remember: its counters, and the variables that a later step still reads. So
the mean of a term under a product of distributions is one pass, though its reductions' terms share variables.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, distinct, owners
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.runtime.circuits.automata import too_large
from fgc.runtime.circuits.expansion import Expansion

_MOST_MOVES = 2**25
_LAYER_MOVES = 2**9  # the cost of building a layer, beyond that of its moves


class Diagrams(NamedTuple):
    """States are numbered across all diagrams. Layer k reads `variable[k]` in the states low[k]..high[k] - 1."""

    variable: Array  # rising
    low: Array
    high: Array
    at: Array  # [layers]: the state after `low + s` reads y is following[at + s * card + y]
    following: Array
    roots: Array  # [diagrams]: the first state
    ends: Array  # the last states
    address: Array  # [ends]: the entry of the expanded theta that is the term's value there
    example: Array  # [ends]


def in_variable_order(circuit: Circuit) -> Circuit:
    """With the terms of each reduction sorted by the last variable that they read."""
    leaves, leaf, parent = circuit.leaves, circuit.gate == Gate.LEAF, owners(circuit.start)
    last = np.full(len(leaf), -1)
    if leaf.any():
        last[leaf] = np.maximum.reduceat(leaves.var, leaves.start[:-1])[circuit.constant[leaf].astype(np.int64)]
    while (last[circuit.child] > last[parent]).any():
        np.maximum.at(last, parent, last[circuit.child])
    key = np.where(circuit.gate[parent] <= Gate.CLASHES, last[circuit.child], 0)
    return replace(circuit, child=circuit.child[np.lexsort([key, parent])])


def diagrams(model: Graph, expansion: Expansion, theta: Array, memory: int) -> Diagrams:
    """One for each term of the expansion of a circuit over `model`. Only the transitions of `theta` are read."""
    graph, allowed = expansion.graph, np.flatnonzero(theta > -np.inf)
    definition = np.full(graph.variables, -1)
    definition[expansion.output[expansion.output >= 0]] = np.flatnonzero(expansion.output >= 0)
    layers: list[tuple[int, ...]] = []
    following, roots, ends = [np.zeros(0, np.int64)], [], [np.zeros((3, 0), np.int64)]
    states = moves = 0
    for term in (model.factors + np.flatnonzero(expansion.output[model.factors :] < 0)).tolist():
        roots.append(states)
        live: dict[int, Array] = {}  # each remembered variable's state, in each of the layer's states
        count = 1
        for v, computed, kept in _steps(graph, definition, term):
            card = int(graph.card[v])
            if moves + count * card + _LAYER_MOVES * len(layers) > min(_MOST_MOVES, memory // 32):
                raise too_large("has too many states for mean field")
            live = {u: np.repeat(column, card) for u, column in live.items()} | {v: np.tile(np.arange(card), count)}
            for u in computed:
                row = _address(graph, definition[u], live, count * card)
                live[u] = allowed[np.searchsorted(allowed, row)] - row
            first, reached = distinct([np.zeros(count * card, np.int64), *(live[u] for u in kept)])
            layers.append((v, states, states + count, moves))
            states, moves = states + count, moves + count * card
            following.append(states + reached)
            live, count = {u: live[u][first] for u in kept}, len(first)
        example = np.full(count, graph.example[graph.var[graph.start[term]]])
        ends.append(np.stack([states + np.arange(count), _address(graph, term, live, count), example]))
        states += count
    variable, low, high, at = np.array(sorted(layers), np.int64).reshape(-1, 4).T.copy()
    last = np.concatenate(ends, axis=1)
    return Diagrams(variable, low, high, at, np.concatenate(following), np.array(roots, np.int64), *last)


def _address(graph: Graph, f: int, live: dict[int, Array], count: int) -> Array:
    """The entry that factor f reads, with the variables that are not live in state 0."""
    slots = range(graph.start[f], graph.start[f + 1])
    return sum((graph.stride[s] * live.get(graph.var[s], 0) for s in slots), np.full(count, graph.base[f]))


def _steps(graph: Graph, definition: Array, term: int) -> Iterator[tuple[int, list[int], list[int]]]:
    """For each variable of the model under a term: it, the counters that it completes, and what is then remembered."""

    def inputs(f: int, output: int) -> list[int]:
        return [u for u in graph.var[graph.start[f] : graph.start[f + 1]].tolist() if u != output and graph.card[u] > 1]

    # Depth first, without recursion: a counter is known once the last of the model's variables under it is.
    known: dict[int, int] = {}
    needed = dict.fromkeys(inputs(term, -1), graph.variables)  # until that variable has been read
    computed: dict[int, list[int]] = {}
    waiting = list(needed)
    while waiting:
        u = waiting[-1]
        reads = inputs(definition[u], u) if definition[u] >= 0 and u not in known else []
        if unknown := [w for w in reads if w not in known]:
            waiting.extend(unknown)
        elif waiting.pop() not in known:
            known[u] = max((known[w] for w in reads), default=u if definition[u] < 0 else -1)
            computed.setdefault(known[u], []).append(u)
            needed.update({w: max(needed.get(w, -1), known[u]) for w in reads})
    live: list[int] = []
    constants = computed.pop(-1, [])
    for v in sorted(computed):
        live = [u for u in live + constants + computed[v] if needed[u] > v]
        yield v, constants + computed[v][1:], live
        constants = []
