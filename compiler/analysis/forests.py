"""Trees of strongly coupled variables, for methods that treat each tree exactly and average over the rest.

A factor is either inside one tree, or has each of its variables in a different tree. Factors are tried from the
strongest down, as in Kruskal's algorithm, and one joins the trees of its variables unless another factor would then be
neither. Trees that share a factor have different colours.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Reals, offsets
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph

_FORBIDDEN = -1e3  # stands for -inf when a table's strength is measured
_PATIENCE = 64  # visits to each edge, on average, after which only small trees are joined to others
_SMALL = 16


class Forest(NamedTuple):
    tree: Integers32  # [variables]: one variable of its tree
    colour: Integers32  # [variables]: its tree's
    inside: Flags  # [factors]: whether it is over several variables of one tree


def strengths(graph: Graph, theta: Reals) -> Reals:
    """[factors]: the root mean square of a table, less the part that is a sum of one term for each variable."""
    edges = Edges(graph)
    of_views, sums = np.zeros(len(edges.shown)), np.zeros(int(graph.card.max(initial=1)))
    _interactions(graph.card, graph.start, graph.var, graph.stride, graph.base, theta, edges.shown, sums, of_views)
    scaled: Reals = of_views[edges.view] * np.abs(graph.scale)
    return scaled


def forest(graph: Graph, theta: Reals) -> Forest:
    several = np.diff(graph.start) > 1
    around, order = incidence(graph, several), np.argsort(-strengths(graph, theta), kind="stable")
    tree, ring = np.tile(np.arange(graph.variables, dtype=np.int32), (2, 1))
    size, marks = np.ones(graph.variables, np.int32), np.full((2, graph.variables), -1)
    _grow(graph.start, graph.var, around, order[several[order]], tree, ring, size, marks[0], marks[1])
    colour = _colours(graph, around, ring)
    joined = offsets(np.diff(tree[graph.var], append=-1) == 0)  # counts the slots whose tree is the next slot's
    return Forest(tree, colour, several & (joined[graph.start[:-1] + 1] > joined[graph.start[:-1]]))


def colours(graph: Graph, around: Incidence) -> Integers32:
    """[variables]: those of the forest in which every variable is a tree by itself."""
    return _colours(graph, around, np.arange(graph.variables, dtype=np.int32))


def _colours(graph: Graph, around: Incidence, ring: Integers32) -> Integers32:
    colour = np.full(graph.variables, -1, np.int32)
    _colour(graph.start, graph.var, around, ring, np.full(graph.variables + 1, -1), colour)
    return colour


@kernel
def _interactions(
    card: Integers32,
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    theta: Reals,
    shown: Integers32,
    sums: Reals,
    out: Reals,
) -> None:
    """The variance of a table under uniform states, less that of its mean given each variable."""
    for view, f in enumerate(shown):
        size, variance, origin = 1, 0.0, max(theta[base[f]], _FORBIDDEN)
        for s in range(start[f], start[f + 1]):
            size *= card[var[s]]
        for given in range(start[f], start[f + 1]):
            states, total, squares = card[var[given]], 0.0, 0.0
            sums[:states] = 0
            for entry in range(size):
                at, rest, state = base[f], entry, 0
                for s in range(start[f], start[f + 1]):
                    rest, k = divmod(rest, card[var[s]])
                    at, state = at + k * stride[s], k if s == given else state
                value = max(theta[at], _FORBIDDEN) - origin
                sums[state] += value * states / size
                total, squares = total + value / size, squares + value * value / size
            variance += squares - total * total if given == start[f] else 0.0
            for k in range(states):
                variance -= (sums[k] - total) ** 2 / states
        out[view] = math.sqrt(variance) if variance > 0 else 0.0


@inline
def _bridges(
    start: Integers, var: Integers32, tree: Integers32, in_scope: Integers, joining: Integers, f: int, g: int
) -> bool:
    """Whether g is over two of the trees that f would join, and over some variable that f is not."""
    trees, foreign = 0, False
    for s in range(start[g], start[g + 1]):
        trees += joining[tree[var[s]]] == f
        foreign |= in_scope[var[s]] != f
    return bool(trees > 1 and foreign and tree[var[start[g]]] != tree[var[start[g] + 1]])


@kernel
def _grow(
    start: Integers,
    var: Integers32,
    around: Incidence,
    order: Integers,
    tree: Integers32,
    ring: Integers32,
    size: Integers32,
    in_scope: Integers,
    joining: Integers,
) -> None:
    """`ring` links each tree's variables in a circle. Only the smaller trees of a factor are searched and renamed."""
    budget = _PATIENCE * len(around.factor)
    for f in order:
        scope, largest = var[start[f] : start[f + 1]], tree[var[start[f]]]
        allowed = largest != tree[scope[1]]
        for v in scope:
            in_scope[v], joining[tree[v]] = f, f
            largest = tree[v] if size[tree[v]] > size[largest] else largest
        for v in scope:
            allowed &= tree[v] == largest or budget > 0 or size[tree[v]] <= _SMALL
            u = v
            for _ in range(size[tree[v]] if allowed and tree[v] != largest else 0):
                for g in around.factor[around.start[u] : around.start[u + 1]]:
                    allowed &= not _bridges(start, var, tree, in_scope, joining, f, g)
                    budget -= 1
                if not allowed:
                    break
                u = ring[u]
        for v in scope:
            if allowed and tree[v] != largest:
                size[largest] += size[tree[v]]
                for _ in range(size[tree[v]]):
                    tree[v], v = largest, ring[v]
                ring[v], ring[largest] = ring[largest], ring[v]


@kernel
def _colour(
    start: Integers, var: Integers32, around: Incidence, ring: Integers32, taken: Integers, colour: Integers32
) -> None:
    """Greedy. `taken[c]` is the last tree that had a neighbour of colour c."""
    for v in range(len(ring)):
        u, free = v, 0
        while colour[v] < 0:
            for g in around.factor[around.start[u] : around.start[u + 1]]:
                for other in var[start[g] : start[g + 1]]:
                    taken[colour[other]] = v  # an uncoloured one marks the spare last entry
            u = ring[u]
            if u == v:
                break
        while taken[free] == v:
            free += 1
        while colour[u] < 0:
            colour[u], u = free, ring[u]
