"""Factors of an expanded graph as ordered decision diagrams, which read the model's variables one at a time.

A state of a diagram is what must be remembered: the counters, and the variables that a later step still reads. Only
the states that are reached are listed, each with one move for each state of the next variable.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Reals, distinct, owners
from fgc.compiler.circuit import Circuit, Gate
from fgc.compiler.graph import Graph
from fgc.runtime.global_factors.automata import too_large
from fgc.runtime.global_factors.expansion import Expansion

_MOST_NUMBERS = 2**25
LAYER_NUMBERS = 2**9  # the cost of a layer, beyond that of its moves
_MOST_KEPT = 256


class Diagrams(NamedTuple):
    """States are numbered across all diagrams. Layer k reads `variable[k]` in the states low[k]..high[k] - 1."""

    variable: Integers  # rising
    low: Integers
    high: Integers
    at: Integers  # [layers]: the state after `low + s` reads y is following[at + s * card + y]
    following: Integers
    roots: Integers  # [diagrams]: the first state
    ends: Integers  # the last states
    address: Integers  # [ends]: the entry of the expanded theta that is the term's value there
    example: Integers  # [ends]


def in_variable_order(circuit: Circuit) -> Circuit:
    """The circuit with the terms of each reduction sorted by the last variable that they read."""
    leaves, leaf, parent = circuit.leaves, circuit.gate == Gate.LEAF, owners(circuit.start)
    last = np.full(len(leaf), -1)
    if leaf.any():
        last[leaf] = np.maximum.reduceat(leaves.var, leaves.start[:-1])[circuit.constant[leaf].astype(np.int64)]
    while (last[circuit.child] > last[parent]).any():
        np.maximum.at(last, parent, last[circuit.child])
    key = np.where(circuit.gate[parent] <= Gate.CLASHES, last[circuit.child], 0)
    return replace(circuit, child=circuit.child[np.lexsort([key, parent])])


class DiagramStep(NamedTuple):
    variable: int  # of the model; the first step reads none, and has -1
    counters: list[int]  # those that it completes
    factors: list[int]  # likewise
    kept: list[int]  # the variables and counters that a later step reads


class Layer(NamedTuple):
    """A move is a state and a state of the variable, which changes fastest."""

    variable: int
    factors: list[int]
    addresses: list[Integers]  # [moves] for each factor
    following: Integers  # [states, card]: the next layer's state


class Unroller:
    """Reads factors of an expanded graph in the order of the model's variables."""

    def __init__(self, expansion: Expansion, theta: Reals, memory: int) -> None:
        self._graph, self._allowed = expansion.graph, np.flatnonzero(theta > -np.inf)
        self._definition = np.full(self._graph.variables, -1)
        self._definition[expansion.output[expansion.output >= 0]] = np.flatnonzero(expansion.output >= 0)
        self.room = min(_MOST_NUMBERS, memory // 32)  # how many more numbers its layers may hold

    def _inputs(self, f: int, output: int = -1) -> list[int]:
        graph = self._graph
        scope = graph.var[graph.start[f] : graph.start[f + 1]].tolist()
        return [u for u in scope if u != output and graph.card[u] > 1]

    def steps(self, factors: list[int], variables: list[int]) -> list[DiagramStep]:
        """One for each of those variables of the model, and each that the factors read."""
        known: dict[int, int] = {}  # the step that completes a counter
        needed: dict[int, int] = {}  # the last step that reads it
        steps = {-1: DiagramStep(-1, [], [], [])}
        waiting = variables + [u for f in factors for u in self._inputs(f)]
        while waiting:  # depth first, since a chain of counters is too long for recursion
            u, counter = waiting[-1], self._definition[waiting[-1]] >= 0
            reads = self._inputs(self._definition[u], u) if counter and u not in known else []
            if unknown := [w for w in reads if w not in known]:
                waiting.extend(unknown)
            elif waiting.pop() not in known:
                known[u] = when = max((known[w] for w in reads), default=-1 if counter else u)
                steps.setdefault(when, DiagramStep(when, [], [], [])).counters.extend([u] if counter else [])
                needed.update({w: max(needed.get(w, -1), when) for w in reads})
        for f in factors:
            when = max((known[w] for w in self._inputs(f)), default=-1)
            steps[when].factors.append(f)
            needed.update({w: max(needed.get(w, -1), when) for w in self._inputs(f)})
        ordered, live = [steps[v] for v in sorted(steps)], list[int]()
        for v, counters, _, kept in ordered:
            live = [u for u in [*live, v, *counters] if needed.get(u, -1) > v]
            kept.extend(live)
            if len(live) > _MOST_KEPT:
                raise too_large("has too many states")
        return ordered

    def layers(self, steps: list[DiagramStep]) -> Iterator[Layer]:
        """The layers, with only the states that are reached, from one first state to one last."""
        live: dict[int, Integers] = {}  # each remembered variable's state, in each of the layer's states
        states = 1
        for done, (v, counters, factors, kept) in enumerate(steps):
            card = int(self._graph.card[v]) if v >= 0 else 1
            numbers = states * card * (1 + len(factors)) + LAYER_NUMBERS
            # Layers seldom shrink, so this one foretells the rest.
            if max(numbers * (len(steps) - done), states * card * (len(live) + len(counters))) > self.room:
                raise too_large("has too many states")
            self.room -= numbers
            live = {u: np.repeat(column, card) for u, column in live.items()} | {v: np.tile(np.arange(card), states)}
            for u in counters:
                row = self._address(self._definition[u], live, states * card)
                live[u] = self._allowed[np.searchsorted(self._allowed, row)] - row
            first, following = distinct([0 * live[v], *(live[u] for u in kept)])
            addresses = [self._address(f, live, states * card) for f in factors]
            yield Layer(v, factors, addresses, following.reshape(states, card))
            live, states = {u: live[u][first] for u in kept}, len(first)

    def _address(self, f: int, live: dict[int, Integers], moves: int) -> Integers:
        """The entry that factor f reads, with the variables that are not live in state 0."""
        graph = self._graph
        slots = range(graph.start[f], graph.start[f + 1])
        return sum((graph.stride[s] * live.get(graph.var[s], 0) for s in slots), np.full(moves, graph.base[f]))


def diagrams(model: Graph, expansion: Expansion, theta: Reals, memory: int) -> Diagrams:
    """One for each term of the expansion of a circuit over `model`. Only the transitions of `theta` are read."""
    graph, unroller = expansion.graph, Unroller(expansion, theta, memory)
    layers: list[tuple[int, ...]] = []
    following, roots, ends = [np.zeros(0, np.int64)], [], [np.zeros((3, 0), np.int64)]
    states = moves = 0
    for term in (model.factors + np.flatnonzero(expansion.output[model.factors :] < 0)).tolist():
        roots.append(states)
        for layer in unroller.layers(unroller.steps([term], [])):
            reached = layer.following.ravel()
            if layer.factors:  # the last layer, which leads to a state for each value of the term
                address, reached = np.unique(layer.addresses[0], return_inverse=True)
            if layer.variable >= 0:
                layers.append((layer.variable, states, states + len(layer.following), moves))
                states, moves = states + len(layer.following), moves + len(reached)
                following.append(states + reached)
        example = np.full(len(address), graph.example[graph.var[graph.start[term]]])
        ends.append(np.stack([states + np.arange(len(address)), address, example]))
        states += len(address)
    variable, low, high, at = np.array(sorted(layers), np.int64).reshape(-1, 4).T.copy()
    last = np.concatenate(ends, axis=1)
    return Diagrams(variable, low, high, at, np.concatenate(following), np.array(roots, np.int64), *last)
