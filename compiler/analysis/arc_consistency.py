"""States that hard constraints rule out: generalised arc consistency.

A state stays if its own score is finite and each of its factors has a finite entry that holds it together with states
that stay. Every assignment with a removed state scores -inf, so no answer changes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Flags, Integers, Integers32, Reals, offsets, runs
from fgc.base.jit import kernel
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph

_MOST_READS = 2**24  # of table entries; stopping early only leaves more states


class Domains(NamedTuple):
    """Variable v keeps the `card[v]` states `states[begin[v]:begin[v] + card[v]]`, in rising order."""

    card: Integers32  # [variables]
    begin: Integers  # [variables]; 0 for a variable that keeps all of its states
    states: Integers32


@kernel
def _propagate(
    graph: tuple[AnyIntegers, ...],
    edges: tuple[Integers, Integers32],
    theta: Reals,
    cell: Integers,
    kept: Flags,
    work: Integers32,
) -> None:
    """Clears `kept[cell[v] + k]` where a factor does not support state k of v, until none is left to clear."""
    card, start, var, stride, base = graph
    begin, factor = edges
    state, supported, queue, waiting = work[0], work[1], work[2], work[3]
    factors = len(base)
    for f in range(factors):
        queue[f], waiting[f] = f, 1
    head, tail, reads = 0, factors, 0
    while head < tail and reads < _MOST_READS:
        f = queue[head % factors]
        head += 1
        at, possible = base[f], False
        for s in range(start[f], start[f + 1]):
            state[var[s]] = 0
        s = start[f]
        while s >= start[f]:
            reads += 1
            allowed = theta[at] > -np.inf
            for s in range(start[f], start[f + 1]):
                allowed = allowed and kept[cell[var[s]] + state[var[s]]]
            if allowed:
                possible = True
                for s in range(start[f], start[f + 1]):
                    supported[cell[var[s]] + state[var[s]]] = head
            s = start[f + 1] - 1
            while s >= start[f] and state[var[s]] == card[var[s]] - 1:
                at -= stride[s] * state[var[s]]
                state[var[s]] = 0
                s -= 1
            if s >= start[f]:
                state[var[s]] += 1
                at += stride[s]
        # A factor that allows nothing makes every score -inf, whichever states are left.
        for s in range(start[f], start[f + 1] if possible else 0):
            v, changed = var[s], False
            for k in range(cell[v], cell[v + 1]):
                if kept[k] and supported[k] != head:
                    kept[k], changed = False, True
            for g in factor[begin[v] : begin[v + 1] if changed else 0]:
                if not waiting[g]:
                    queue[tail % factors], waiting[g] = g, 1
                    tail += 1
        waiting[f] = 0


def possible_states(graph: Graph, theta: Reals) -> Flags:
    """[sum of card]: whether zeros leave each state of each variable. Every variable keeps at least one."""
    cell = offsets(graph.card)
    kept: Flags = theta[runs(graph.first, graph.card)] > -np.inf
    kept[cell[:-1]] |= ~np.logical_or.reduceat(kept, cell[:-1])
    if graph.factors:  # only a factor with a zero between its first and its last entry can rule a state out
        zeros, spans = np.flatnonzero(theta == -np.inf), graph.stride * (graph.card[graph.var] - 1)
        low, high = (graph.base + np.add.reduceat(f(spans, 0), graph.start[:-1]) for f in (np.minimum, np.maximum))
        graph = graph.with_factors(np.flatnonzero(np.searchsorted(zeros, low) < np.searchsorted(zeros, high, "right")))
    edges = incidence(graph)
    work = np.zeros((4, max(len(kept), graph.factors)), np.int32)
    views = (graph.card, graph.start, graph.var, graph.stride, graph.base)
    _propagate(views, (edges.start, edges.factor), theta, cell, kept, work)
    return kept


def domains(graph: Graph, theta: Reals | None) -> Domains:
    """The states that the zeros of `theta` leave; without it, all."""
    every = np.arange(graph.card.max(initial=1), dtype=np.int32)
    if theta is None or not graph.variables or theta.min() > -np.inf:
        return Domains(graph.card, np.zeros(graph.variables, np.int64), every)
    kept, cell = possible_states(graph, theta), offsets(graph.card)
    card = np.add.reduceat(kept, cell[:-1], dtype=np.int32)
    left = np.flatnonzero(kept) - np.repeat(cell[:-1], card)
    begin = np.where(card < graph.card, offsets(card)[:-1] + len(every), 0)
    return Domains(card, begin, np.concatenate([every, left], dtype=np.int32))
