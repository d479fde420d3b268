"""Each variable's distribution given all others, in many assignments of one graph.

    field[v](k) = the score with y[v] = k
    loss = sum over assignments and v of log sum exp(field[v]) - field[v](y[v])

A factor adds one slice of its table to a field. Tables are copied for each slot so that those slices are whole vectors,
and the gradient, softmax(field) less the one-hot label, is added to the same rows of a second copy. Variables are cut
into pieces with copies of their own, so threads share nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import AnyIntegers, Bytes, Integers, Integers32, Reals, distinct, offsets, owners, runs
from fgc.base.jit import inline, kernel
from fgc.base.simd import exp, lane_max, lane_sum, maximum, store, store_first
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.refusals import reserve
from fgc.runtime.learning.examples import pieces

_LANES = 8
_splat, _load, _load_first = simd.width(_LANES)
_BLOCK = 2**11  # entries of the fields that stay in cache while every factor adds to them
_TOGETHER = 4  # edges that share a pass over them
_PIECE, _MOST_PIECES = 2**22, 64  # entries that a piece adds up, at the least
_SECONDS_PER_ENTRY = 3e-10


class Assignments(NamedTuple):
    """Example g of a graph has the assignments start[g]..start[g + 1] - 1. Its m-th gives v `states[at[v] + m]`."""

    start: Integers  # [examples + 1]
    weights: Reals  # [assignments]
    at: Integers  # [variables + 1]
    states: Integers32


class _Edges(NamedTuple):
    """Edge e adds `scale[e]` times the row at `row[e] + sum of step[t] * y[other[t]]`, for its terms t.

    Rows are counted within a piece, whose first is all zeros.
    """

    start: Integers  # [variables + 1]
    row: Integers  # [edges]
    scale: Reals  # [edges]
    terms: Integers  # [edges + 1]
    other: Integers  # where that variable's states are
    step: Integers


@dataclass(frozen=True, eq=False)
class _Piece:
    first: int
    last: int
    source: Integers32  # the entry of theta that each of its copies holds; -1 pads a row


class Conditionals:
    """`extra`, in a call, holds more scores: for v and its m-th assignment, a row at `extra_at[v] + m * card[v]`."""

    def __init__(self, graph: Graph, assignments: Assignments, memory: float) -> None:
        self.graph, self.assignments = graph, assignments
        self.extra_at = offsets(np.diff(assignments.at) * graph.card)
        graph = graph.with_factors(np.flatnonzero(graph.card[graph.var[graph.start[:-1]]] > 1))
        around, width = incidence(graph), -(-graph.card.astype(np.int64) // _LANES) * _LANES
        work = np.diff(assignments.at) * width * (8.0 + np.diff(around.start))
        tables = np.ptp(graph.base) if graph.factors else 0
        cuts = pieces(work, max(_PIECE, 4 * int(tables), work.sum() / _MOST_PIECES))
        self._seconds, self._widest = work.sum() * _SECONDS_PER_ENTRY, int(width.max(initial=_LANES))

        variable, arity = owners(around.start), np.diff(graph.start)[around.factor]
        slots = runs(graph.start[around.factor], arity)
        slots, terms = slots[slots != around.slot.repeat(arity)], offsets(arity - 1)
        step, size = _steps(graph.card[graph.var[slots]], terms, width[variable])
        piece = np.arange(len(cuts)).repeat([len(cut) for cut in cuts])[variable]
        shown, copy = _copies(graph, around.slot, slots, terms, [piece, graph.base[around.factor]])
        reserve("pseudo-likelihood", 12.0 * size[shown].sum(dtype=float), memory)
        begin = offsets(size[shown])
        source = np.empty(begin[-1], np.int32)
        own = (graph.card[variable].astype(np.int64), graph.stride[around.slot], graph.base[around.factor])
        _list_sources(shown, begin, *own, terms, step, graph.stride[slots], source)
        bounds = begin[np.searchsorted(piece[shown], np.arange(len(cuts) + 1))]
        others = assignments.at[graph.var[slots]]
        self._edges = _Edges(
            around.start, self._widest + begin[copy] - bounds[piece], graph.scale[around.factor], terms, others, step
        )
        self._pieces = [
            _Piece(int(cut[0]), int(cut[-1]) + 1, source[bounds[k] : bounds[k + 1]]) for k, cut in enumerate(cuts)
        ]
        self._slopes = [simd.aligned(self._widest + len(piece.source), np.float64) for piece in self._pieces]

    def loss(self, theta: Reals, mu: Reals, team: Team, extra: Reals | None = None, each: Reals | None = None) -> float:
        """Adds the gradient to mu, and writes that in `extra` over it. No assignment may be forbidden.

        `each`, laid out as the states, gets the terms of the loss.
        """
        graph, more = self.graph, np.zeros(0) if extra is None else extra

        terms = np.zeros(0) if each is None else each

        def run(number: int) -> float:
            piece, slopes = self._pieces[number], self._slopes[number]
            rows, fields = (simd.aligned(size, np.float64) for size in (len(slopes), max(_BLOCK, self._widest)))
            _copy(theta, piece.source, rows[self._widest :], slopes[self._widest :])
            model = (graph.card, graph.first, graph.example, self.assignments, self._edges, self.extra_at)
            work = (rows, slopes, fields, np.empty((_TOGETHER, _BLOCK // _LANES), np.int64), team.stop)
            return _loss(piece.first, piece.last, *model, theta, mu, more, terms, *work)

        values = team.map(run, range(len(self._pieces)), self._seconds)
        for piece, slopes in zip(self._pieces, self._slopes, strict=False):
            _add_back(mu, piece.source, slopes[self._widest :])
        return float(sum(values))


def _steps(card: Integers32, terms: Integers, width: Integers) -> tuple[Integers, Integers]:
    """(each term's step in a copy whose last axis is a row, each edge's size), for the cards of the terms."""
    step, size, count = np.empty(len(card), np.int64), width.copy(), np.diff(terms)
    for behind in range(1, int(count.max(initial=0)) + 1):
        edges = np.flatnonzero(count >= behind)
        step[terms[edges + 1] - behind] = size[edges]
        size[edges] *= card[terms[edges + 1] - behind]
    return step, size


def _copies(
    graph: Graph, own: Integers32, others: Integers, terms: Integers, keys: list[Integers]
) -> tuple[Integers, Integers]:
    """The first edge of each copy, and each edge's copy.

    Edges share a copy if they have the same keys, and view their tables alike.
    """
    count = np.diff(terms)
    columns: list[AnyIntegers] = [*keys, graph.card[graph.var[own]], graph.stride[own]]
    for place in range(int(count.max(initial=0))):
        slot = others[np.minimum(terms[:-1] + place, len(others) - 1)]
        columns += [graph.card[graph.var[slot]] * (count > place), graph.stride[slot] * (count > place)]
    return distinct(columns)


@kernel
def _list_sources(
    shown: Integers,
    begin: Integers,
    card: Integers,
    stride: Integers,
    base: Integers,
    terms: Integers,
    step: Integers,
    other_stride: Integers,
    source: Integers32,
) -> None:
    for copy, e in enumerate(shown):
        width = -(-card[e] // _LANES) * _LANES
        for row in range(begin[copy], begin[copy + 1], width):
            entry, rest = base[e], row - begin[copy]
            for t in range(terms[e], terms[e + 1]):
                entry, rest = entry + rest // step[t] * other_stride[t], rest % step[t]
            for k in range(width):
                source[row + k] = entry + k * stride[e] if k < card[e] else -1


@kernel
def _copy(theta: Reals, source: Integers32, rows: Reals, slopes: Reals) -> None:
    for k in range(len(source)):
        rows[k], slopes[k] = theta[np.uint32(source[k])] if source[k] >= 0 else 0.0, 0.0


@kernel
def _add_back(mu: Reals, source: Integers32, slopes: Reals) -> None:
    for k in range(len(source)):
        if source[k] >= 0:
            mu[np.uint32(source[k])] += slopes[k]


@inline
def _find_rows(
    edges: _Edges, first: int, last: int, states: Integers32, begin: int, count: int, found: Integers
) -> tuple[float, float, float, float]:
    """Where the next edges' rows are, in `count` assignments from the `begin`-th. Returns their scales."""
    for e in range(first, first + _TOGETHER):
        row, places = edges.row[e] if e < last else 0, found[e - first]
        for m in range(count):
            places[m] = row
        for t in range(edges.terms[min(e, last)], edges.terms[min(e + 1, last)]):
            step, column = edges.step[t], states[edges.other[t] + begin :]
            for m in range(count):
                places[m] += step * column[m]
    scale, end = edges.scale, last - 1  # past the last edge, the row of zeros is read
    return scale[first], scale[min(first + 1, end)], scale[min(first + 2, end)], scale[min(first + 3, end)]


@inline
def _rows_of(found: Integers, m: int) -> tuple[int, int, int, int]:
    return found[0, m], found[1, m], found[2, m], found[3, m]


@inline
def _soften(fields: Reals, at: int, width: int, label: int, weight: float) -> float:
    """Turns a field into the gradient of its loss, which it returns; both times the weight."""
    highest, mass, chosen = _load(fields, at), _splat(0.0), fields[at + label]
    for k in range(at + _LANES, at + width, _LANES):
        highest = maximum(highest, _load(fields, k))
    peak = lane_max(highest)
    for k in range(at, at + width, _LANES):
        odds = exp(_load(fields, k) - peak)
        store(fields, k, odds)
        mass += odds
    total = lane_sum(mass)
    for k in range(at, at + width, _LANES):
        store(fields, k, _load(fields, k) * (weight / total))
    fields[at + label] -= weight
    return weight * (np.log(total) + (peak - chosen))  # type: ignore[no-any-return]


@kernel
def _loss(
    first: int,
    last: int,
    cards: Integers32,
    own: Integers,
    example: Integers32,
    assignments: Assignments,
    edges: _Edges,
    extra_at: Integers,
    theta: Reals,
    mu: Reals,
    extra: Reals,
    each: Reals,
    rows: Reals,
    slopes: Reals,
    fields: Reals,
    found: Integers,
    stop: Bytes,
) -> float:
    value, states = 0.0, assignments.states
    for v in range(first, last):
        card: int = cards[v]
        width, members = -(-card // _LANES) * _LANES, assignments.at[v + 1] - assignments.at[v]
        block = max(_BLOCK // width, 1)
        for begin in range(0, members if card > 1 and not simd.stopped(stop) else 0, block):
            count, more = min(block, members - begin), extra_at[v] + begin * card
            for k in range(0, width, _LANES):
                scores = _load_first(theta, own[v] + k, card - k, -np.inf)
                for m in range(count):
                    added = _load_first(extra, more + m * card + k, card - k, 0.0) if len(extra) else _splat(0.0)
                    store(fields, m * width + k, scores + added)
            for e in range(edges.start[v], edges.start[v + 1], _TOGETHER):
                a, b, c, d = _find_rows(edges, e, edges.start[v + 1], states, begin, count, found)
                for m in range(count):
                    p, q, r, s = _rows_of(found, m)
                    for k in range(0, width, _LANES):
                        added = _load(rows, p + k) * a + _load(rows, q + k) * b
                        added += _load(rows, r + k) * c + _load(rows, s + k) * d
                        store(fields, m * width + k, _load(fields, m * width + k) + added)
            labels, weights = states[assignments.at[v] + begin :], assignments.weights[assignments.start[example[v]] :]
            part = 0.0
            for m in range(count):
                term = _soften(fields, m * width, width, labels[m], weights[begin + m])
                part += term
                if len(each):
                    each[assignments.at[v] + begin + m] = term
            value += part
            for k in range(0, width, _LANES):
                total = _load_first(mu, own[v] + k, card - k, 0.0)
                for m in range(count):
                    total += _load(fields, m * width + k)
                    if len(extra):
                        store_first(extra, more + m * card + k, card - k, _load(fields, m * width + k))
                store_first(mu, own[v] + k, card - k, total)
            for e in range(edges.start[v], edges.start[v + 1], _TOGETHER):
                a, b, c, d = _find_rows(edges, e, edges.start[v + 1], states, begin, count, found)
                for m in range(count):
                    p, q, r, s = _rows_of(found, m)
                    for k in range(0, width, _LANES):
                        slope = _load(fields, m * width + k)
                        store(slopes, p + k, _load(slopes, p + k) + slope * a)
                        store(slopes, q + k, _load(slopes, q + k) + slope * b)
                        store(slopes, r + k, _load(slopes, r + k) + slope * c)
                        store(slopes, s + k, _load(slopes, s + k) + slope * d)
    return value
