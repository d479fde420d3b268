"""Belief propagation for pair factors of moderate strength, with probabilities in SIMD lanes and no exp or log.

    belief[v]    = local[v] * product over u of m[u, v]
    m[v, u](j)   = sum (or max) over k of table(k, j) * belief[v](k) / m[u, v](k),  scaled to have mean 1

For a Potts term that is `floor + K * (1 - floor) * p(j)`, with p the normalised cavity; other tables may have
`bands`. A variable sends all its messages at once, in place. A message stays within exp(span) of 1, where the span is
the range of its factor's scores; so nothing that matters can underflow while the spans around each variable have a
small enough sum.
Large graphs are bound by memory, so their messages are float32 where the spans and the tolerance allow it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fgc.base.arrays import AnyIntegers, AnyReals, Integers, Integers32, Reals, Unsigned32, Unsigned64, distinct
from fgc.base.jit import inline, kernel
from fgc.base.simd import exp, lane_max, lane_sum, maximum, prefetch, store, store_first
from fgc.base.team import Team
from fgc.compiler.analysis.edges import PAIR, Edges, Split
from fgc.compiler.analysis.incidence import Incidence, incidence, sweep_order
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, contiguous, factors_of
from fgc.runtime.core.links import (
    LANES,
    Links,
    aligned,
    links_of,
    load,
    load_first,
    pair_tables,
    splat,
    table_places,
)
from fgc.runtime.core.refusals import reserve
from fgc.runtime.variational.bands import bands_of, multiply, sampled_pairs
from fgc.runtime.variational.pair_beliefs import Numbers, PairBeliefs, belief_lanes
from fgc.runtime.variational.schedule import UpdateOrder

# For each precision: the largest sum of spans, and the most negative Potts term, which cancels digits in `1 - floor`.
_DOUBLE, _SINGLE = (600.0, -16.0), (60.0, -3.0)
_SINGLE_TOL = 1e-5  # the least tolerance that float32 messages reach
_CACHED = 2**17  # entries of messages that stay in a core's cache, where float32 gains little
_AHEAD = 24  # variables between asking for messages and using them


def variable_seconds(graph: Graph, share: float = 1.0) -> Reals:
    """[variables]: the estimated cost of an update that reads that share of the tables' entries."""
    chunks = (graph.card + (LANES - 1)) // LANES
    seconds: Reals = 1e-9 * chunks * (8 + graph.degree * (12 + share * graph.card))
    return seconds


def seems_moderate(graph: Graph, theta: Reals) -> bool:
    """Whether some of the pair factors, if typical, leave no need for log space."""
    pairs = sampled_pairs(graph)
    pairs = pairs[distinct([graph.base[pairs]])[0]]
    places, entries = pair_tables(factors_of(graph), contiguous(theta), pairs)
    spans = np.maximum.reduceat(entries, places[:-1:2]) - np.minimum.reduceat(entries, places[:-1:2])
    return bool((spans * abs(graph.scale[pairs]) * graph.degree[graph.var[graph.start[pairs]]]).max() < _DOUBLE[0])


class PairMessages:
    def __init__(self, graph: Graph, maximum: bool, memory: float) -> None:
        self._graph, self._factors, self._maximum, self._edges = graph, factors_of(graph), maximum, Edges(graph)
        self._around = around = incidence(graph, np.diff(graph.start) > 1)
        needed = 8.0 * (np.diff(around.start) @ graph.card + 3 * self._edges.first[-1] + 5 * len(around.other))
        reserve("belief propagation", needed, memory)
        self._links, self._spare = links_of(graph, around, graph.card), memory - needed
        self._message = np.ones(1, np.float32)  # until a precision is chosen
        self._order = sweep_order(graph.card, around)
        self._schedule = UpdateOrder(self._order, variable_seconds(graph), around.start, around.factor)
        self._room = int(graph.card.max(initial=1)) + LANES

    def load(self, theta: Reals, tol: float) -> bool:
        """False if these numbers need log space, or their tables more memory than there is."""
        graph, edges, links = self._graph, self._edges, len(self._around.other)
        split = edges.split(theta, potts=not self._maximum)
        tabled = np.flatnonzero(split.kind == PAIR)
        shown, number = distinct([edges.view[tabled], graph.scale[tabled]])
        if 24 * table_places(self._factors, tabled[shown])[-1] > self._spare:
            return False
        places, entries = pair_tables(self._factors, theta, tabled[shown])
        if entries.min(initial=0) == -np.inf:
            return False
        entries *= np.repeat(graph.scale[tabled[shown]], np.diff(places[::2]))
        peaks = np.maximum.reduceat(entries, places[:-1:2])
        entries -= np.repeat(peaks, np.diff(places[::2]))
        span, table = np.abs(split.weight), np.full(graph.factors, -1)
        span[tabled], table[tabled] = -np.minimum.reduceat(entries, places[:-1:2])[number], 2 * number
        self._constant = split.constant
        np.add.at(self._constant, graph.example[graph.var[graph.start[tabled]]], peaks[number])
        bands = bands_of(graph, tabled[shown], places, entries, np.ones(len(shown)), self._maximum)
        self._numbers = numbers = Numbers(
            split.own,
            np.empty(links),
            np.empty(links, np.int64),
            np.append(np.exp(entries), np.zeros(LANES)),
            np.empty(links, np.int64),
            bands.exponentiated(self._maximum),
        )
        _exponentiate(self._links.place, graph.example, split)
        widest = _lay_out(self._factors, self._around, split.weight, span, table, places, numbers)
        double, single = (widest < most and split.weight.min(initial=0) > least for most, least in (_DOUBLE, _SINGLE))
        if double:
            self._choose_precision(single and self._links.inbox[-1] > _CACHED and not 0 < tol < _SINGLE_TOL)
        return double

    def _choose_precision(self, single: bool) -> None:
        """Messages that have been float64 stay so, since they may be out of float32's range."""
        size, old, (local, floor, table, entries, number, bands) = self._links.inbox[-1], self._message, self._numbers
        dtype: type[np.floating[Any]] = np.float32 if single and old.dtype == np.float32 else np.float64
        if len(old) < size or old.dtype != dtype:
            self._message = aligned(size, dtype)
            self._message[:] = old
        self._rounded = Numbers(
            contiguous(local, dtype),
            contiguous(floor, dtype),
            table,
            contiguous(entries, dtype),
            number,
            bands.rounded(dtype),
        )

    def step(self, damping: float, team: Team) -> float:
        arguments = (self._links, self._rounded, self._message, self._message.dtype.type(damping))
        simple = self._room <= 2 * LANES and len(self._numbers.entries) == LANES

        def update(low: int, high: int) -> float:
            order = self._order[low:high].view(np.uint32)
            if simple:
                return _send_potts(*arguments, self._around.start.view(np.uint64), order)
            scratch = np.zeros(3 * self._room, self._message.dtype)
            return _send(*arguments, self._factors.card, self._around, self._maximum, scratch, order)

        return self._schedule.sweep(team, update)

    def beliefs(self) -> PairBeliefs:
        numbers = self._numbers
        if self._maximum:  # its bands may overlap, and so give no sums
            numbers = numbers._replace(number=np.full_like(numbers.number, -1))
        return PairBeliefs(self._graph, self._around, self._links, numbers, self._message, self._constant)


@kernel
def _exponentiate(place: Integers, example: Integers32, split: Split) -> None:
    """Turns the own scores into `local`, and moves what it divides them by into the constants."""
    for v in range(len(example)):
        peak = -math.inf
        for k in range(place[v], place[v + 1]):
            peak = max(peak, split.own[k])
        split.constant[example[v]] += peak
        for at in range(place[v], place[v + 1] if peak > -math.inf else 0, LANES):
            store_first(split.own, at, place[v + 1] - at, load_first(split.own, at, place[v + 1] - at, 0) - peak)
    for at in range(0, place[-1], LANES):
        store_first(split.own, at, place[-1] - at, exp(load_first(split.own, at, place[-1] - at, 0)))


@kernel
def _lay_out(
    factors: Factors, around: Incidence, weight: Reals, span: Reals, table: Integers, places: Integers, numbers: Numbers
) -> float:
    """Returns the largest sum of the spans around a variable."""
    widest, last, gain = 0.0, 0.0, 1.0
    for v in range(len(factors.card)):
        card, spans = factors.card[v], 0.0
        for e in range(around.start[v], around.start[v + 1]):
            f = around.factor[e]
            if weight[f] != last:
                last, gain = weight[f], math.exp(weight[f])
            numbers.floor[e], numbers.table[e], numbers.number[e] = card / (gain + (card - 1)), -1, -1
            if table[f] >= 0:
                t = table[f] + factors.start[f] + 1 - around.slot[e]
                numbers.table[e], numbers.number[e] = places[t], -1 if math.isnan(numbers.bands.floor[t]) else t
            spans += span[f]
        widest = max(widest, spans)
    return widest


@inline
def _fetch(links: Links, local: AnyReals, message: AnyReals, start: AnyIntegers, order: Unsigned32, i: int) -> None:
    """Asks for what a later update needs: an order by colours skips about, and the processor does not foresee it."""
    v = order[np.uint64(min(i + _AHEAD, len(order) - 1))]
    prefetch(local, links.place[v])
    prefetch(message, links.inbox[v])
    prefetch(message, links.inbox[v + 1] - 1)
    for e in range(start[v], start[v + 1]):
        prefetch(message, links.target[e])


@inline
def _deliver(message: AnyReals, at: int, count: int, fresh: Any, damping: float) -> Any:
    """Returns the relative change. Lanes past `count` give 0 or NaN, which `maximum` drops if it comes first."""
    old = load_first(message, at, count, fresh)
    step = fresh - old
    store_first(message, at, count, fresh - step * damping)
    return maximum(step, -step) / maximum(old, fresh)


@kernel
def _send_potts(
    links: Links, numbers: Numbers, message: AnyReals, damping: Any, start: Unsigned64, order: Unsigned32
) -> float:
    """`_send` where all links are Potts terms, and every variable's states fit one vector."""
    change = splat(damping) * 0
    for i, v in enumerate(order):
        _fetch(links, numbers.local, message, start, order, i)
        card, at = links.place[v + 1] - links.place[v], links.inbox[v]
        belief, states = belief_lanes(links, numbers.local, message, v, 0), message.dtype.type(card)
        for e in range(start[v], start[v + 1]):
            cavity, floor = belief / load_first(message, at, card, 1), numbers.floor[e]
            mass = lane_sum(cavity)
            if mass > 0:
                fresh = cavity * ((states - states * floor) / mass) + floor
                change = maximum(_deliver(message, links.target[e], card, fresh, damping), change)
            at += card
    return float(lane_max(change))


@kernel
def _send(
    links: Links,
    numbers: Numbers,
    message: AnyReals,
    damping: Any,
    cards: Integers32,
    around: Incidence,
    maximise: bool,
    scratch: AnyReals,
    order: Unsigned32,
) -> float:
    """Returns the largest relative change of a message. A variable that has no allowed state sends nothing."""
    room = len(scratch) // 3
    beliefs, cavities, sums = scratch, scratch[room:], scratch[2 * room :]
    zero = change = splat(damping) * 0
    for i, v in enumerate(order):
        _fetch(links, numbers.local, message, around.start, order, i)
        card, at = cards[v], links.inbox[v]
        for chunk in range(0, card, LANES):
            store(beliefs, chunk, belief_lanes(links, numbers.local, message, v, chunk))
        for e in range(np.uint64(around.start[v]), np.uint64(around.start[v + 1])):
            masses, peaks, theirs = zero, zero, cards[around.other[e]]
            for chunk in range(0, card, LANES):
                cavity = load(beliefs, chunk) / load_first(message, at + chunk, card - chunk, 1)
                store(cavities, chunk, cavity)
                masses, peaks = masses + cavity, maximum(peaks, cavity)
            source, floor, at = cavities, float(numbers.floor[e]), at + card
            if numbers.number[e] >= 0:
                whole = lane_max(peaks) if maximise else lane_sum(masses)
                multiply(numbers.bands, numbers.number[e], scratch, room, card, theirs, whole, maximise, sums)
                source, floor, masses = sums, 0.0, zero
                for chunk in range(0, theirs, LANES):
                    masses += load(sums, chunk)
            elif numbers.table[e] >= 0:
                source, floor, masses = sums, 0.0, zero
                for chunk in range(0, theirs, LANES):
                    total, row = zero, numbers.table[e] + chunk
                    for k in range(np.uint64(card)):
                        term = load_first(numbers.entries, row, theirs - chunk, 0) * cavities[k]
                        total, row = maximum(total, term) if maximise else total + term, row + theirs
                    store(sums, chunk, total)
                    masses += total
            mass = lane_sum(masses)
            for chunk in range(0, theirs if mass > 0 else 0, LANES):
                fresh = load(source, chunk) * (theirs * (1 - floor) / mass) + floor
                change = maximum(_deliver(message, links.target[e] + chunk, theirs - chunk, fresh, damping), change)
    return float(lane_max(change))
