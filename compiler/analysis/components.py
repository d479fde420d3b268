"""Connected components of a ground graph, and the graphs that some of its variables induce."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, offsets, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.graph import Graph


@inline
def _root(parent: Array, v: int) -> int:
    while parent[v] != v:
        parent[v] = parent[parent[v]]
        v = parent[v]
    return v


@kernel
def _label(start: Array, var: Array, parent: Array) -> None:
    """Union-find in which a parent always precedes its child, so that one pass turns parents into labels."""
    for f in range(len(start) - 1):
        for s in range(start[f] + 1, start[f + 1]):
            a, b = _root(parent, np.int64(var[s - 1])), _root(parent, np.int64(var[s]))  # type: ignore[arg-type]
            parent[max(a, b)] = min(a, b)
    count = 0
    for v in range(len(parent)):
        if parent[v] == v:
            parent[v] = count
            count += 1
        else:
            parent[v] = parent[parent[v]]


def components(graph: Graph) -> Array:
    """int32 [variables]: components are numbered in the order of their first variables."""
    label = np.arange(graph.variables, dtype=np.int32)
    _label(graph.start, graph.var, label)
    return label


def restricted(graph: Graph, keep: Array) -> Graph:
    """The whole components that the mask `keep` holds, with their variables renumbered in order."""
    part = graph.with_factors(np.flatnonzero(keep[graph.var[graph.start[:-1]]]))
    var = (np.cumsum(keep, dtype=np.int32) - 1)[part.var]
    return replace(part, card=graph.card[keep], first=graph.first[keep], example=graph.example[keep], var=var)


@kernel
def _incidence(start: Array, var: Array, begin: Array, factor: Array) -> None:
    for v in var:
        begin[v] += 1
    for v in range(1, len(begin)):
        begin[v] += begin[v - 1]
    for f in range(len(start) - 2, -1, -1):
        for s in range(start[f], start[f + 1]):
            begin[var[s]] -= 1
            factor[begin[var[s]]] = f


@kernel
def _breadth_first(start: Array, var: Array, begin: Array, factor: Array, level: Array, queue: Array) -> None:
    level[queue[0]] = 1
    filled = 1
    for v in queue:
        for f in factor[begin[v] : begin[v + 1]]:
            for u in var[start[f] : start[f + 1]]:
                if filled == len(queue):
                    return
                if not level[u]:
                    level[u] = level[v] + 1
                    queue[filled] = u
                    filled += 1


def sorted_set(values: Array) -> Array:
    """`np.unique`, by sorting: its hash table is many times slower on a million distinct integers."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


class Scopes(NamedTuple):
    """What an ordering depends on: factor f is over `var[start[f]:start[f + 1]]`."""

    card: Array  # int32 [variables]
    start: Array  # int64 [factors + 1]
    var: Array  # int32


class Incidence:
    """The factors of v are `factor[begin[v]:begin[v + 1]]`."""

    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.begin = np.zeros(len(scopes.card) + 1, np.int64)
        self.factor = np.empty(len(scopes.var), np.int32)
        _incidence(scopes.start, scopes.var, self.begin, self.factor)

    def ball(self, centre: int, count: int) -> Array:
        """The `count` variables nearest to `centre`, nearest first. Its component must have that many."""
        return self._search(centre, count)[0]

    def levels(self, centre: int) -> Array:
        """For a connected graph: one more than each variable's distance from `centre`."""
        return self._search(centre, len(self.scopes.card))[1]

    def _search(self, centre: int, count: int) -> tuple[Array, Array]:
        queue, level = np.full(count, centre, np.int64), np.zeros(len(self.scopes.card), np.int32)
        _breadth_first(self.scopes.start, self.scopes.var, self.begin, self.factor, level, queue)
        return queue, level

    def induced(self, variables: Array) -> Scopes:
        """The factors' scopes within `variables`, which are renumbered in the order given."""
        card, start, var = self.scopes
        begin = self.begin[variables]
        factors = sorted_set(self.factor[runs(begin, self.begin[variables + 1] - begin)])
        arity = start[factors + 1] - start[factors]
        number = np.zeros(len(card), np.int32)
        number[variables] = np.arange(1, len(variables) + 1)
        local = number[var[runs(start[factors], arity)]] - 1
        return Scopes(card[variables], offsets(local >= 0)[offsets(arity)], local[local >= 0])
