"""What kind of edge each factor is, found from its numbers. It rewrites the score as

    constant[example] + sum over v of own[first[v] + y[v]]
                      + sum over POTTS factors f of weight[f] * (y[u] == y[v])
                      + the PAIR and GENERAL factors, as they stand.

Unary factors go into `own`. A square table with one number on its diagonal and another off it is a Potts edge, and so
is every moderate 2 x 2 table, since t[a, b] = row[a] + column[b] + w * (a == b) has a solution.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers8, Integers32, Reals, offsets
from fgc.base.jit import inline, kernel
from fgc.compiler.graph import Graph

UNARY, POTTS, PAIR, GENERAL = range(4)
_MODERATE = 256.0  # a stronger 2 x 2 table would cancel against the own scores, which float32 cannot afford


class Split(NamedTuple):
    kind: Integers8  # [factors]
    weight: Reals  # [factors]: with the factor's scale; 0 unless it is POTTS
    own: Reals  # [sum of card]
    constant: Reals  # [examples]


class Edges:
    """Built from structure once. Factors that read the same entries of theta in the same way have one view."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.first = offsets(graph.card)  # [variables + 1]: where each variable's states lie in `own`
        self.view, shown = np.empty(graph.factors, np.int32), np.empty(graph.factors, np.int32)
        buckets = np.zeros(2 << graph.factors.bit_length(), np.int32)
        views = _number_views(graph.card, graph.start, graph.var, graph.stride, graph.base, buckets, self.view, shown)
        self.shown = shown[:views].copy()  # [views]: the first factor that has each

    def split(self, theta: Reals, *, potts: bool = True) -> Split:
        """The graph's pairs, split by the form of their tables. Without `potts`, every pair is a PAIR."""
        graph, is_potts = self.graph, np.zeros(len(self.shown), bool)
        factors = (graph.card, graph.start, graph.var, graph.stride, graph.base)
        if potts:
            _find_potts(*factors, theta, self.shown, is_potts)
        kind, weight = np.empty(graph.factors, np.int8), np.zeros(graph.factors)
        split = Split(kind, weight, np.empty(self.first[-1]), np.zeros(graph.examples))
        _split(*factors, graph.scale, graph.first, graph.example, theta, self.first, self.view, is_potts, *split)
        return split


@inline
def _same_view(
    card: Integers32, start: Integers, var: Integers32, stride: Integers, base: Integers, f: int, g: int
) -> bool:
    if base[f] != base[g] or start[f + 1] - start[f] != start[g + 1] - start[g]:
        return False
    for s in range(start[f], start[f + 1]):
        t = s - start[f] + start[g]
        if stride[s] != stride[t] or card[var[s]] != card[var[t]]:
            return False
    return True


@kernel
def _number_views(
    card: Integers32,
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    buckets: Integers32,
    view: Integers32,
    shown: Integers32,
) -> int:
    """`buckets` is a hash table, with linear probing, of view numbers plus one."""
    views, mask = 0, len(buckets) - 1
    for f in range(len(base)):
        code = base[f]
        for s in range(start[f], start[f + 1]):
            code = code * 1000003 + stride[s]
        at = (code * 0x2545F4914F6CDD1D >> 30) & mask
        while buckets[at] and not _same_view(card, start, var, stride, base, f, shown[buckets[at] - 1]):
            at = (at + 1) & mask
        if not buckets[at]:
            shown[views] = f
            views += 1
            buckets[at] = views
        view[f] = buckets[at] - 1
    return views


@kernel
def _find_potts(
    card: Integers32,
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    theta: Reals,
    shown: Integers32,
    is_potts: Flags,
) -> None:
    for view in range(len(shown)):
        s, at = start[shown[view]], base[shown[view]]
        if start[shown[view] + 1] - s == 2 and card[var[s]] == card[var[s + 1]]:
            same, differ = theta[at], theta[at + stride[s + 1]]
            fits = same > -np.inf and differ > -np.inf
            for a in range(card[var[s]]):
                for b in range(card[var[s]] if fits else 0):
                    fits &= theta[at + a * stride[s] + b * stride[s + 1]] == (same if a == b else differ)
            is_potts[view] = fits
            if card[var[s]] == 2:
                is_potts[view] = True  # if moderate, which depends on each factor's scale


@kernel
def _split(
    card: Integers32,
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    scale: Reals,
    source: Integers,
    example: Integers32,
    theta: Reals,
    first: Integers,
    view: Integers32,
    is_potts: Flags,
    kind: Integers8,
    weight: Reals,
    own: Reals,
    constant: Reals,
) -> None:
    for v in range(len(card)):
        for k in range(card[v]):
            own[first[v] + k] = theta[source[v] + k]
    for f in range(len(base)):
        s, at = start[f], base[f]
        u, arity = var[s], start[f + 1] - s
        kind[f] = UNARY if arity == 1 else PAIR if arity == 2 else GENERAL
        if arity == 1:
            for k in range(card[u]):
                own[first[u] + k] += scale[f] * theta[at + k * stride[s]]
        elif is_potts[view[f]]:
            # The table less its entry [0, 1], which is the constant.
            differ = scale[f] * theta[at + stride[s + 1]]
            t00 = scale[f] * theta[at] - differ
            t10 = scale[f] * theta[at + stride[s]] - differ
            t11 = scale[f] * theta[at + stride[s] + stride[s + 1]] - differ
            if card[u] > 2 or abs(t00) + abs(t10) + abs(t11) <= 2 * _MODERATE:
                kind[f], weight[f] = POTTS, t00 if card[u] > 2 else (t00 + t11 - t10) / 2
                constant[example[u]] += differ
                if card[u] == 2:
                    own[first[u] + 1] += t11 - weight[f]
                    own[first[var[s + 1]]] += t00 - weight[f]
