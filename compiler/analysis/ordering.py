"""Elimination orders.

Eliminating v joins its neighbours N(v) pairwise and costs a table over v and N(v). Weighted min-fill takes next the
variable that adds the least weight of edges, where the edge (a, b) weighs w[a] * w[b]:

    fill(v) = (S(v)^2 - Q(v)) / 2 - T(v)

S and Q sum w and w^2 over N(v), and T is the weight of the edges already within N(v). All three are kept up to date
edge by edge, so a tree costs near-linear time whatever its degrees. A sweep takes the variables in breadth-first
order instead, which keeps one short front on a grid where min-fill grows many that must merge.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.components import Neighbourhoods
from fgc.compiler.graph import Graph

HOPELESS_BITS = 70.0  # log2 of a table so large that no better order is likely to bring it within reach
_SECONDS_PER_STEP = 1e-8  # a step is one visit to a neighbour
_SUM, _SQUARES, _WITHIN, _BITS, _WEIGHT = range(5)  # S, Q, T, log2 of the table, w
_HEAD, _DEGREE, _STALE, _STALE_LIST, _CLIQUE = range(5)  # a degree of -1 marks an eliminated variable


class Order(NamedTuple):
    """`variables` in the order of elimination, without those of components that were given up."""

    variables: Integers
    entries: Reals  # [components]: of all tables; at least the limit if given up
    width: Integers  # [components]
    seconds: float  # the estimated time that finding it took


class _Filled(NamedTuple):
    """The graph as elimination fills it."""

    sums: Reals  # [variables, 5]
    marks: Integers  # [variables, 5]
    arcs: Integers32  # [2 * edges, 2]: linked lists of (neighbour, next arc); eliminated neighbours drop out late
    edges: Integers  # an open-addressed set
    counts: Integers  # [3]: arcs, stale variables, steps


@inline
def _probe(edges: Integers, a: int, b: int) -> tuple[int, int]:
    """The place where an edge is or would go, and its key, which is never 0."""
    key = (min(a, b) << 32) + max(a, b)
    at = (key * 0x1E3779B97F4A7C15 >> 32) & (len(edges) - 1)
    while edges[at] != 0 and edges[at] != key:
        at = (at + 1) & (len(edges) - 1)
    return at, key


@inline
def _touch(marks: Integers, counts: Integers, v: int) -> None:
    if not marks[v, _STALE]:
        marks[v, _STALE], marks[counts[1], _STALE_LIST] = 1, v
        counts[1] += 1


@kernel
def _join(filled: _Filled, bits: Reals, count: int) -> bool:
    """Joins pairwise the first `count` variables of the clique column. False if the edges do not fit."""
    sums, marks, arcs, edges, counts = filled
    for i in range(count):
        for j in range(i):
            a, b = marks[i, _CLIQUE], marks[j, _CLIQUE]
            at, key = _probe(edges, a, b)
            if edges[at]:
                continue
            if counts[0] + 2 > len(arcs):
                return False
            edges[at] = key
            if marks[a, _DEGREE] > marks[b, _DEGREE]:
                a, b = b, a
            common, arc, previous = 0.0, marks[a, _HEAD], -1
            while arc >= 0:
                c, following = np.int64(arcs[arc, 0]), np.int64(arcs[arc, 1])
                if marks[c, _DEGREE] >= 0:
                    previous = arc
                    if edges[_probe(edges, b, c)[0]]:  # type: ignore[arg-type]
                        common += sums[c, _WEIGHT]
                        sums[c, _WITHIN] += sums[a, _WEIGHT] * sums[b, _WEIGHT]
                        _touch(marks, counts, c)  # type: ignore[arg-type]
                elif previous >= 0:
                    arcs[previous, 1] = following
                else:
                    marks[a, _HEAD] = following
                arc = following
            counts[2] += marks[a, _DEGREE] + 4
            for _ in range(2):
                sums[a, _SUM] += sums[b, _WEIGHT]
                sums[a, _SQUARES] += sums[b, _WEIGHT] * sums[b, _WEIGHT]
                sums[a, _WITHIN] += sums[b, _WEIGHT] * common
                sums[a, _BITS] += bits[b]
                arcs[counts[0], 0], arcs[counts[0], 1] = b, marks[a, _HEAD]
                marks[a, _HEAD] = counts[0]
                marks[a, _DEGREE] += 1
                counts[0] += 1
                a, b = b, a
    counts[2] += count * count // 4 + 8
    return True


@inline
def _enter(keys: Reals, winner: Integers, v: int, key: float) -> None:
    """Changes a key in a tournament tree, whose leaves are the second half of `winner`."""
    keys[v] = key
    node = (len(keys) + v) >> 1
    while node:
        left, right = winner[2 * node], winner[2 * node + 1]
        best = left if keys[left] <= keys[right] else right
        if best == winner[node] and best != v:
            break
        winner[node] = best
        node >>= 1


@kernel
def _eliminate(
    scopes: tuple[Integers32, Integers, Integers32],
    filled: _Filled,
    rule: Reals,
    limit: float,
    component: Integers32,
    queue: tuple[Reals, Integers],
    out: Order,
) -> int:
    """Returns how many variables were ordered, or -1 if the edges do not fit.

    `rule` has the rows: log2 card; a factor on fill; a term added to it; whether the variable waits for the others.
    """
    card, start, var = scopes
    sums, marks, arcs, _, counts = filled
    keys, winner = queue
    bits = rule[0]
    for f in range(len(start) - 1):
        for s in range(start[f], start[f + 1]):
            marks[s - start[f], _CLIQUE] = var[s]
        if not _join(filled, bits, start[f + 1] - start[f]):
            return -1
    for v in range(len(card)):
        _touch(marks, counts, v)
    ordered = 0
    for _ in range(len(card)):
        for i in range(counts[1]):
            u = marks[i, _STALE_LIST]
            marks[u, _STALE] = 0
            fill = (sums[u, _SUM] * sums[u, _SUM] - sums[u, _SQUARES]) / 2 - sums[u, _WITHIN]
            key = (rule[1, u] * fill + rule[2, u] if fill > 0.5 else 0.0) + sums[u, _BITS] / 128
            _enter(keys, winner, u, key if rule[3, u] else -1 / (1 + key))
        counts[2] += counts[1]
        counts[1] = 0
        v = winner[1]
        _enter(keys, winner, v, np.inf)
        c, degree = component[v], marks[v, _DEGREE]
        marks[v, _DEGREE] = -1
        if out.entries[c] >= limit:
            continue
        out.width[c] = max(out.width[c], degree)
        entries, count, arc = float(card[v]), 0, marks[v, _HEAD]
        while arc >= 0:
            u = np.int64(arcs[arc, 0])
            if marks[u, _DEGREE] >= 0:
                marks[count, _CLIQUE] = u
                entries = min(entries * card[u], 1e300)
                count += 1
            arc = np.int64(arcs[arc, 1])
        out.entries[c] += entries
        if out.entries[c] >= limit:
            continue
        # v has left T of its neighbours only once they are a clique, so it stays in the graph while they are joined.
        marks[v, _DEGREE], marks[v, _STALE] = degree, 1
        if not _join(filled, bits, count):
            return -1
        marks[v, _DEGREE] = -1
        for i in range(count):
            u, w = marks[i, _CLIQUE], sums[v, _WEIGHT]
            sums[u, _SUM] -= w
            sums[u, _SQUARES] -= w * w
            sums[u, _WITHIN] -= w * (sums[v, _SUM] - sums[u, _WEIGHT])
            sums[u, _BITS] -= bits[v]
            marks[u, _DEGREE] -= 1
            _touch(marks, counts, u)
        out.variables[ordered] = v
        ordered += 1
    return ordered


def greedy(
    graph: Graph,
    component: Integers32 | None = None,
    last: Flags | None = None,
    *,
    limit: float = 2**HOPELESS_BITS,
    weight: Reals | AnyIntegers | None = None,
    noise: Reals | float = 1.0,
    priority: Reals | float = 0.0,
) -> Order:
    """Takes variables that add no edge first, and otherwise the one of least `noise * fill + priority`.

    Those that `last` marks come after all others. A component is given up when its tables reach `limit` entries.
    """
    count = graph.variables
    component = np.zeros(count, np.int32) if component is None else component
    rule = np.empty((4, count))
    rule[0], rule[1], rule[2], rule[3] = np.log2(graph.card), noise, priority, 0 if last is None else last
    arity = np.diff(graph.start)
    room = 1 << (min(int(arity @ (arity - 1)), count * count) + min(32 * count, 2**16)).bit_length()
    while True:
        sums, marks = np.zeros((count, 5)), np.zeros((count, 5), np.int64)
        sums[:, _BITS], sums[:, _WEIGHT], marks[:, _HEAD] = rule[0], graph.card if weight is None else weight, -1
        filled = _Filled(sums, marks, np.empty((room, 2), np.int32), np.zeros(room, np.int64), np.zeros(3, np.int64))
        winner = np.concatenate([np.zeros(count + 1, np.int64), np.arange(count + 1)])
        winner[: count + 1] = count  # a variable that never wins stands in every inner node at first
        parts = int(component.max(initial=-1)) + 1
        out = Order(np.empty(count, np.int64), np.zeros(parts), np.zeros(parts, np.int64), 0.0)
        scopes, queue = (graph.card, graph.start, graph.var), (np.full(count + 1, np.inf), winner)
        ordered = _eliminate(scopes, filled, rule, float(limit), component, queue, out)
        if ordered >= 0:
            seconds = 5e-5 + _SECONDS_PER_STEP * int(filled.counts[2])
            return out._replace(variables=out.variables[:ordered], seconds=seconds)
        room *= 4


def sweep(graph: Graph, last: Flags | None = None, *, limit: float = 2**HOPELESS_BITS, begin: int = 0) -> Order:
    """An elimination order for one component, level by level towards the variable farthest from `begin`.

    Within a level it goes by fill.
    """
    around, count = Neighbourhoods(graph), graph.variables
    level = around.levels(around.ball(begin, count)[-1])
    return greedy(
        graph, None, last, limit=limit, weight=np.ones(count), priority=HOPELESS_BITS**2 * (level.max() - level)
    )
