"""The graph as each variable sees it: the factors that it is in, and an order in which neighbours are far apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, Unsigned64
from fgc.base.jit import kernel
from fgc.compiler.graph import Graph


class Incidence(NamedTuple):
    """The edges of variable v are start[v]..start[v + 1] - 1, in the order of their factors."""

    start: Integers  # [variables + 1]
    factor: Integers32  # [edges]
    slot: Integers32  # [edges]: v's slot in that factor
    other: Integers32  # [edges]: the variable of the factor's next slot, cyclically; in a pair, the neighbour


def incidence(graph: Graph, chosen: Flags | None = None) -> Incidence:
    """The incidence of the factors that the mask `chosen` marks, or of all."""
    chosen = np.ones(graph.factors, bool) if chosen is None else chosen
    start = np.zeros(graph.variables + 2, np.int64)
    _count(graph.start, graph.var, chosen, start)
    factor, slot, other = (np.empty(start[-1], np.int32) for _ in range(3))
    _place(graph.start, graph.var, chosen, start, factor, slot, other)
    return Incidence(start[:-1], factor, slot, other)


@kernel
def _count(slots: Integers, var: Integers32, chosen: Flags, start: Integers) -> None:
    """Leaves in start[v + 1] where v's edges begin; `_place` moves that to where they end."""
    for f in range(len(chosen)):
        if chosen[f]:
            for s in range(slots[f], slots[f + 1]):
                start[var[s] + 2] += 1
    for v in range(1, len(start)):
        start[v] += start[v - 1]


@kernel
def _place(
    slots: Integers,
    var: Integers32,
    chosen: Flags,
    start: Integers,
    factor: Integers32,
    slot: Integers32,
    other: Integers32,
) -> None:
    for f in range(len(chosen)):
        if chosen[f]:
            for s in range(slots[f], slots[f + 1]):
                e = start[var[s] + 1]
                start[var[s] + 1] = e + 1
                factor[e], slot[e], other[e] = f, s, var[s + 1 if s + 1 < slots[f + 1] else slots[f]]


def sweep_order(card: Integers32, edges: Incidence) -> Integers32:
    """The variables that have a choice, so ordered that an update seldom waits for the one before it.

    Each run of a few thousand variables, which fits the cache, is taken one greedy colour after another. The colouring
    sees only `other` and has 64 colours, so it is for speed alone: one colour may hold neighbours.
    """
    order = np.empty(np.count_nonzero(card > 1), np.int32)
    _by_colour(card, edges.start, edges.other, np.zeros(len(card), np.uint64), order)
    return order


_TILE = 2048


@kernel
def _by_colour(card: Integers32, start: Integers, other: Integers32, colour: Unsigned64, order: Integers32) -> None:
    """A colour is one bit; a variable that finds every bit taken has the first."""
    placed, one = 0, np.uint64(1)
    for low in range(0, len(card), _TILE):
        high, used = min(low + _TILE, len(card)), np.uint64(0)
        for v in range(low, high):
            taken = np.uint64(0)
            for e in range(start[v], start[v + 1]):
                if low <= other[e] < v:
                    taken |= colour[other[e]]
            colour[v] = max(~taken & (taken + one), one)
            used |= colour[v]
        while used:
            lowest = used & ~(used - one)
            used ^= lowest
            for v in range(low, high):
                if colour[v] == lowest and card[v] > 1:
                    order[placed] = v
                    placed += 1
