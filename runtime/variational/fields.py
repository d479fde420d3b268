"""Averages of a graph's score under a product of distributions q[v], which is all that mean field asks of a model.

    field[v](k) = E[score | y[v] = k], up to a constant

Potts terms add `weight * q[u]` to a field, and other pairs a combination of their table's rows, in float32 lanes.
Larger factors, and tables with zeros, are summed over the states that have mass. A state that meets a zero with any
probability at all has the field -inf. Expected scores are float64 throughout.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyReals, Integers, Integers8, Integers32, Reals, Reals32, Unsigned32, Unsigned64
from fgc.base.jit import inline, kernel
from fgc.base.simd import lane_max, lane_sum, maximum, select, store, store_first
from fgc.compiler.analysis.edges import PAIR, POTTS, Edges
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factor_tables import sizes
from fgc.runtime.core.factors import Factors, add_own, factors_of
from fgc.runtime.core.links import LANES, aligned, load, load_first, pair_tables, splat

_HUGE = 1e30  # scores are capped here, where their float32 sums cannot overflow
_ROOT = math.sqrt(_HUGE)  # the cap of a table's entry, and of its scale
_POTTS, _SUMMED = -1, -2  # in place of a table
_LEAST = np.float32(-3e38)  # stands for the largest entry of a field that is all -inf
_STRIDE = 2**22  # table entries that one call reads, so that Ctrl-C gets in


class FieldTerms(NamedTuple):
    """Indices are unsigned, which spares the test for a negative one. Vectors end with LANES of padding."""

    place: Unsigned64  # [variables + 1]
    start: Unsigned64  # [variables + 1]: each variable's links
    source: Unsigned64  # [links]: the place of the other end
    own: Reals32  # [states], with 0 as each variable's largest
    weight: Reals32  # [links]: the Potts term, or the table's scale
    table: Integers  # [links]: a place in `entries`, _POTTS or _SUMMED
    entries: Reals32


class FieldTables(NamedTuple):
    """What it takes to read factors entry by entry, with one thread's workspace."""

    factors: Factors
    theta: Reals
    around: Incidence
    place: Integers
    summed: Reals  # [most states]
    mass: Reals  # [largest table]: the probabilities of the entries at `address`
    address: Integers


def variable_seconds(graph: Graph, zeros: bool = False) -> Reals:
    """[variables]: the estimated cost of an update, were no pair a Potts term; with `zeros`, were there one in each."""
    arity, chunks = np.diff(graph.start), (graph.card + (LANES - 1)) // LANES
    seconds: Reals = 1e-9 * chunks * (8 + graph.degree * (1 + 0.4 * graph.card))
    if arity.max(initial=0) > 2 - zeros:
        larger = np.repeat(np.where(arity > 2 - zeros, 40 + 2 * sizes(graph), 0), arity)
        seconds += 1e-9 * np.bincount(graph.var, larger, graph.variables)
    return seconds


def bytes_needed(graph: Graph) -> float:
    return 32.0 * int(graph.card.sum(dtype=np.int64)) + 32 * len(graph.var) + 40 * graph.factors + 40 * graph.variables


class Fields:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.factors, self._edges = graph, factors_of(graph), Edges(graph)
        self.place, self.around = self._edges.first, incidence(graph, np.diff(graph.start) > 1)
        self._largest = int(sizes(graph.with_factors(self._edges.shown)).max(initial=1))
        self.most_states = int(graph.card.max(initial=1))

    def load(self, theta: Reals) -> None:
        self.theta, self.split = theta, self._edges.split(theta)
        self._terms: FieldTerms | None = None

    @property
    def terms(self) -> FieldTerms:
        self._terms = self._terms or self._lay_terms()
        return self._terms

    def _lay_terms(self) -> FieldTerms:
        edges, theta, links = self._edges, self.theta, len(self.around.other)
        views = np.flatnonzero(np.bincount(edges.view[self.split.kind == PAIR], minlength=len(edges.shown)))
        places, entries = pair_tables(self.factors, theta, edges.shown[views])
        table = np.full((len(edges.shown), 2), _SUMMED)
        if len(views):
            finite = np.minimum.reduceat(entries, places[:-1]) > -np.inf
            table[views] = np.where(finite, places[:-1], _SUMMED).reshape(-1, 2)
            entries -= np.repeat(np.where(finite, entries[places[:-1]], 0), np.diff(places))
        terms = FieldTerms(
            self.place.view(np.uint64),
            self.around.start.view(np.uint64),
            self.place[self.around.other].view(np.uint64),
            aligned(self.place[-1], np.float32),
            np.empty(links, np.float32),
            np.empty(links, np.int64),
            np.append(np.clip(entries, -_ROOT, _ROOT), np.zeros(LANES)).astype(np.float32),
        )
        _lay_out(self.factors, self.around, edges.view, table, *self.split[:3], terms)
        return terms

    def tables(self) -> FieldTables:
        workspace = (np.empty(self.most_states), np.empty(self._largest), np.empty(self._largest, np.int64))
        return FieldTables(self.factors, self.theta, self.around, self.place, *workspace)

    def expected_score(self, q: Reals) -> Reals:
        """[examples], for float64 distributions q."""
        total, split = self.split.constant.copy(), self.split
        _expect_own_and_potts(self.factors, self.place, self.graph.example, *split[:3], q, total)
        self._visit(np.flatnonzero(split.kind >= PAIR), q, np.zeros(0), total)
        return total

    def add_mu(self, mu: Reals, q: Reals, weights: Reals) -> None:
        add_own(self.graph, mu, q, weights)
        self._visit(np.arange(self.graph.factors), q, mu, weights.astype(np.float64))

    def _visit(self, chosen: Integers, q: Reals, mu: Reals, each: Reals) -> None:
        if len(chosen):
            arguments = (self.tables(), self.graph.example, q, mu, each)
            for part in np.array_split(chosen, min(len(chosen), 1 + len(chosen) * self._largest // _STRIDE)):
                _visit_tables(*arguments, part)


@kernel
def _lay_out(
    factors: Factors,
    around: Incidence,
    view: Integers32,
    table: Integers,
    kind: Integers8,
    weight: Reals,
    own: Reals,
    terms: FieldTerms,
) -> None:
    for v in range(len(factors.card)):
        peak = -math.inf
        for k in range(terms.place[v], terms.place[v + 1]):
            peak = max(peak, own[k])
        for k in range(terms.place[v], terms.place[v + 1]):
            terms.own[k] = max(own[k] - peak, -_HUGE) if own[k] > -math.inf else own[k]
        for e in range(terms.start[v], terms.start[v + 1]):
            f = around.factor[e]
            if kind[f] == POTTS:
                terms.table[e], terms.weight[e] = _POTTS, min(max(weight[f], -_HUGE), _HUGE)
            else:
                terms.table[e] = table[view[f], around.slot[e] - factors.start[f]] if kind[f] == PAIR else _SUMMED
                terms.weight[e] = min(max(factors.scale[f], -_ROOT), _ROOT)


@inline
def _spread(tables: FieldTables, q: AnyReals, f: int, omitted: int) -> int:
    """Lists the entries of f's table that have mass, with the slot `omitted` at state 0, and returns their number."""
    factors, place, mass, address, size = tables.factors, tables.place, tables.mass, tables.address, 1
    mass[0], address[0] = 1.0, factors.base[f]
    for slot in range(factors.start[f], factors.start[f + 1]):
        if slot != omitted:
            v, live = factors.var[slot], 0
            for k in range(factors.card[v]):
                live += q[place[v] + k] > 0
            copy = live
            for k in range(factors.card[v]):
                p = q[place[v] + k]
                if p > 0:
                    copy -= 1  # the copy that overwrites the original comes last
                    for e in range(size):
                        mass[copy * size + e] = mass[e] * p
                        address[copy * size + e] = address[e] + k * factors.stride[slot]
            size *= live
    return size


@kernel
def gather_fields(tables: FieldTables, terms: FieldTerms, q: Reals32, batch: Unsigned32, out: Reals32) -> None:
    """Writes the fields of the variables `batch` end to end, each with 0 as its largest entry, and LANES beyond."""
    end = 0
    for v in batch:
        card, own, peak = tables.factors.card[v], terms.own[tables.place[v] :], splat(_LEAST)
        for e in range(terms.start[v], terms.start[v + 1]):
            if terms.table[e] == _SUMMED:
                own = out[end:]
                _sum_tables(tables, terms, q, v, own)
                break
        for chunk in range(0, card, LANES):
            field = load_first(own, chunk, card - chunk, -math.inf)
            for e in range(terms.start[v], terms.start[v + 1]):
                at, row = terms.source[e], terms.table[e] + chunk
                if terms.table[e] == _POTTS:
                    field += load(q, np.int64(at) + chunk) * terms.weight[e]
                elif terms.table[e] != _SUMMED:
                    rows, last = splat(np.float32(0)), terms.place[tables.around.other[e] + 1]
                    while at < last:
                        rows += load(terms.entries, row) * q[at]
                        at, row = at + np.uint64(1), row + card
                    field += rows * terms.weight[e]
            store(out, end + chunk, field)
            peak = maximum(peak, field)
        for at in range(end, end + card, LANES):
            store(out, at, load(out, at) - lane_max(peak))
        end += card


@inline
def _sum_tables(tables: FieldTables, terms: FieldTerms, q: Reals32, v: int, out: Reals32) -> None:
    factors, summed, top = tables.factors, tables.summed, -math.inf
    for k in range(factors.card[v]):
        summed[k] = terms.own[tables.place[v] + k]
    for e in range(terms.start[v], terms.start[v + 1]):
        if terms.table[e] == _SUMMED:
            f, slot = tables.around.factor[e], tables.around.slot[e]
            size = _spread(tables, q, f, slot)
            for k in range(factors.card[v]):
                summed[k] += factors.scale[f] * _average(tables, size, k * factors.stride[slot])
    for k in range(factors.card[v]):
        top = max(top, summed[k])
    for k in range(factors.card[v]):
        out[k] = max(summed[k] - top, -_HUGE) if summed[k] > -math.inf else summed[k]


@inline
def _average(tables: FieldTables, size: int, shift: int) -> float:
    total = 0.0
    for e in range(size):
        entry = tables.theta[tables.address[e] + shift]
        if entry == -math.inf:  # even if its mass has underflowed
            return -math.inf
        total += tables.mass[e] * entry
    return total


@kernel
def _expect_own_and_potts(
    factors: Factors,
    place: Integers,
    example: Integers32,
    kind: Integers8,
    weight: Reals,
    own: Reals,
    q: Reals,
    total: Reals,
) -> None:
    for v in range(len(example)):
        lanes = splat(0.0)
        for at in range(place[v], place[v + 1], LANES):
            p = load_first(q, at, place[v + 1] - at, 0)
            lanes += select(p > 0, p * load_first(own, at, place[v + 1] - at, 0), 0)
        total[example[v]] += lane_sum(lanes)
    for f in range(len(kind)):
        if kind[f] == POTTS:
            u, v, lanes = factors.var[factors.start[f]], factors.var[factors.start[f] + 1], splat(0.0)
            for k in range(0, factors.card[v], LANES):
                left = factors.card[v] - k
                lanes += load_first(q, place[u] + k, left, 0) * load_first(q, place[v] + k, left, 0)
            total[example[v]] += weight[f] * lane_sum(lanes)


@kernel
def _visit_tables(tables: FieldTables, example: Integers32, q: Reals, mu: Reals, each: Reals, chosen: Integers) -> None:
    """Adds the factors' beliefs to mu, weighted by `each` example's number; with no mu, their scores to that number."""
    factors = tables.factors
    for f in chosen:
        slot = factors.start[f]
        owner = example[factors.var[slot]]
        if factors.start[f + 1] == slot + 2 and factors.stride[slot + 1] == 1:
            each[owner] += _visit_rows(factors, tables.theta, tables.place, q, mu, each[owner], f)
            continue
        size = _spread(tables, q, f, -1)
        if len(mu):
            weight = each[owner] * factors.scale[f]
            for e in range(size):
                mu[tables.address[e]] += weight * tables.mass[e]
        else:
            each[owner] += factors.scale[f] * _average(tables, size, 0)


@inline
def _visit_rows(factors: Factors, theta: Reals, place: Integers, q: Reals, mu: Reals, weight: float, f: int) -> float:
    """Visits a pair whose rows are contiguous. It returns the score, or 0 if there is a mu."""
    slot, score = factors.start[f], splat(0.0)
    u, v = factors.var[slot], factors.var[slot + 1]
    for chunk in range(0, factors.card[v], LANES):
        left, rows = factors.card[v] - chunk, splat(0.0)
        along = load_first(q, place[v] + chunk, left, 0)
        for k in range(factors.card[u]):
            at, p = factors.base[f] + k * factors.stride[slot] + chunk, q[place[u] + k]
            if len(mu):
                store_first(mu, at, left, load_first(mu, at, left, 0) + along * (weight * factors.scale[f] * p))
            elif p > 0:
                rows += load_first(theta, at, left, 0) * p
        score += select(along > 0, along * rows, 0)
    return float(factors.scale[f] * lane_sum(score))
