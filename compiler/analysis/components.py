"""Connected components of a ground graph, and the graphs that some of its variables induce."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgc.base.arrays import AnyIntegers, Integers, Integers32, offsets, runs
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph


@inline
def _root(parent: Integers32, v: int) -> int:
    while parent[v] != v:
        parent[v] = parent[parent[v]]
        v = parent[v]
    return v


@kernel
def _label(start: Integers, var: Integers32, parent: Integers32) -> None:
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


def components(graph: Graph) -> Integers32:
    """[variables]: components are numbered in the order of their first variables."""
    return labelled(graph.variables, graph.start, graph.var)


def labelled(nodes: int, start: Integers, members: Integers32) -> Integers32:
    """`components` of any hypergraph, whose edge e joins `members[start[e]:start[e + 1]]`."""
    label = np.arange(nodes, dtype=np.int32)
    _label(start, members, label)
    return label


@kernel
def _breadth_first(
    start: Integers, var: Integers32, begin: Integers, factor: Integers32, level: Integers32, queue: Integers
) -> None:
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


def sorted_set(values: AnyIntegers) -> AnyIntegers:
    """`np.unique`, by sorting: its hash table is many times slower on a million distinct integers."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


class Neighbourhoods:
    """Searches that cost only as much as the part of the graph that they reach."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._number = graph, np.zeros(graph.variables, np.int32)
        self.begin, self.factor = incidence(graph)[:2]

    def ball(self, centre: int, count: int) -> Integers:
        """The `count` variables nearest to `centre`, nearest first. Its component must have that many."""
        return self._search(centre, count)[0]

    def levels(self, centre: int) -> Integers32:
        """For a connected graph: one more than each variable's distance from `centre`."""
        return self._search(centre, self.graph.variables)[1]

    def _search(self, centre: int, count: int) -> tuple[Integers, Integers32]:
        queue, level = np.full(count, centre, np.int64), np.zeros(self.graph.variables, np.int32)
        _breadth_first(self.graph.start, self.graph.var, self.begin, self.factor, level, queue)
        return queue, level

    def induced(self, variables: Integers) -> Graph:
        """The factors of `variables`, which are renumbered in the order given, with all others in their first state."""
        begin = self.begin[variables]
        part = self.graph.with_factors(sorted_set(self.factor[runs(begin, self.begin[variables + 1] - begin)]))
        self._number[variables] = np.arange(1, len(variables) + 1)
        var, self._number[variables] = self._number[part.var] - 1, 0
        part = replace(part, card=part.card[variables], first=part.first[variables], example=part.example[variables])
        inside = var >= 0
        return replace(part, start=offsets(inside)[part.start], var=var[inside], stride=part.stride[inside])
