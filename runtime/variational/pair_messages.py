"""Belief propagation for pair factors of moderate strength, with probabilities in SIMD lanes and no exp or log.

    belief[v]    = local[v] * product over u of m[u, v]
    m[v, u](j)   = sum (or max) over k of table(k, j) * belief[v](k) / m[u, v](k),  scaled to have mean 1

For a Potts term that is `floor + K * (1 - floor) * p(j)`, with p the normalised cavity. A variable sends all its
messages at once, in place. A message stays within exp(span) of 1, where the span is the range of its factor's scores;
so nothing that matters can underflow while the spans around each variable have a small enough sum.
Large graphs are bound by memory, so their messages are float32 where the spans and the tolerance allow it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array, distinct, offsets, runs
from fgc.base.jit import inline, kernel
from fgc.base.simd import convert, exp, lane_max, lane_sum, maximum, store, store_first
from fgc.base.team import Team
from fgc.compiler.analysis.edges import PAIR, Edges, Split
from fgc.compiler.analysis.incidence import Incidence, incidence, sweep_order
from fgc.compiler.graph import Graph
from fgc.runtime.variational.factors import Factors, breadth_first, factors_of
from fgc.runtime.variational.links import LANES, aligned, load, load_first, pair_tables, splat, table_places
from fgc.runtime.variational.schedule import Schedule, reserve

# For each precision: the largest sum of spans, and the most negative Potts term, which cancels digits in `1 - floor`.
_DOUBLE, _SINGLE = (600.0, -16.0), (60.0, -3.0)
_SINGLE_TOL = 1e-5  # the least tolerance that float32 messages reach
_CACHED = 2**17  # entries of messages that stay in a core's cache, where float32 gains little


class Links(NamedTuple):
    """Structure. A variable's incoming messages lie end to end, in the order of its links."""

    place: Array  # int64 [variables + 1]: where its states lie in `local` and in marginals
    inbox: Array  # int64 [variables + 1]
    target: Array  # int64 [links]: where the message that goes out along the link lies


class Numbers(NamedTuple):
    local: Array  # [states], with 1 as each variable's largest
    floor: Array  # [links]: of a Potts term
    table: Array  # int64 [links]: a place in `entries`, with a row for each of the sender's states; or -1
    entries: Array  # with 1 as each table's largest


def variable_seconds(graph: Graph) -> Array:
    """[variables]: the estimated cost of an update, were no pair a Potts term."""
    chunks, degree = (graph.card + (LANES - 1)) // LANES, np.bincount(graph.var, minlength=graph.variables)
    seconds: Array = 1e-9 * chunks * (5 + degree * (9 + 0.5 * graph.card))
    return seconds


class PairMessages:
    def __init__(self, graph: Graph, maximum: bool, memory: float) -> None:
        self._graph, self._factors, self._maximum, self._edges = graph, factors_of(graph), maximum, Edges(graph)
        self._around = around = incidence(graph, np.diff(graph.start) > 1)
        place, inbox = self._edges.first, offsets(np.diff(around.start) * graph.card)
        needed = 8.0 * (inbox[-1] + 3 * place[-1] + 5 * len(around.other))
        reserve("belief propagation", needed, memory)
        self._spare = memory - needed
        self._links = Links(place, inbox, np.empty(len(around.other), np.int64))
        _address(self._factors, around, self._links, np.empty(len(graph.var), np.int64))
        self._message = np.ones(1)  # until a precision is chosen
        self._order = sweep_order(graph.card, around)
        self._schedule = Schedule(self._order, variable_seconds(graph), around.start, around.factor)
        self._room = int(graph.card.max(initial=1)) + LANES

    def load(self, theta: Array, tol: float) -> bool:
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
        self._numbers = numbers = Numbers(
            split.own,
            np.empty(links),
            np.empty(links, np.int64),
            np.append(np.exp(entries), np.zeros(LANES)),
        )
        _exponentiate(self._links.place, graph.example, split)
        widest = _lay_out(self._factors, self._around, split.weight, span, table, places, numbers)
        double, single = (widest < most and split.weight.min(initial=0) > least for most, least in (_DOUBLE, _SINGLE))
        if double:
            single = single and self._links.inbox[-1] > _CACHED and not 0 < tol < _SINGLE_TOL
            self._choose_precision(np.float32 if single else np.float64)
        return double

    def _choose_precision(self, dtype: type) -> None:
        size, numbers = self._links.inbox[-1], self._numbers
        if len(self._message) < size or self._message.dtype != dtype:
            old, self._message = self._message, aligned(size, dtype)
            self._message[:] = np.maximum(old, math.exp(-_SINGLE[0])) if dtype is np.float32 else old
        local, floor, entries = (
            array.astype(dtype, copy=False) for array in (numbers.local, numbers.floor, numbers.entries)
        )
        self._rounded = Numbers(local, floor, numbers.table, entries)

    def step(self, damping: float, team: Team) -> float:
        arguments = (self._links, self._rounded, self._message, self._message.dtype.type(damping))
        simple = self._room <= 2 * LANES and len(self._numbers.entries) == LANES

        def update(low: int, high: int) -> float:
            order = self._order[low:high].view(np.uint32)
            if simple:
                return _send_potts(*arguments, self._around.start.view(np.uint64), order)
            scratch = np.empty((3, self._room), self._message.dtype)
            return _send(*arguments, self._factors.card, self._around, self._maximum, scratch, order)

        return self._schedule.sweep(team, update)

    def marginals(self) -> Array:
        return self._beliefs()[0]

    def log_z(self) -> Array:
        marginals, log_z = self._beliefs()
        self._visit(marginals, np.zeros(0), log_z)
        return log_z

    def add_tables(self, mu: Array, weights: Array) -> None:
        graph, marginals = self._graph, self.marginals()
        self._visit(marginals, mu, weights)
        unary = graph.with_factors(np.flatnonzero(np.diff(graph.start) == 1))
        card = graph.card[unary.var]
        f, k = np.repeat(np.arange(unary.factors), card), runs(np.zeros(unary.factors, np.int64), card)
        weight = unary.scale * weights[graph.example[unary.var]]
        np.add.at(mu, unary.base[f] + k * unary.stride[f], weight[f] * marginals[self._links.place[unary.var[f]] + k])

    def decode(self) -> Array:
        states, order = np.full(self._graph.variables, -1, np.int32), breadth_first(self._around)
        arguments = (self._factors.card, self._around, self._links, self._numbers, self._message)
        _decide(*arguments, np.empty(self._room), order, states)
        return states

    def _beliefs(self) -> tuple[Array, Array]:
        """(marginals, the terms of each example's log Z but for its pairs')."""
        marginals, mass = np.empty(self._links.place[-1]), np.empty(self._graph.variables)
        _believe(self._links, self._numbers.local, self._message, marginals, mass)
        with np.errstate(divide="ignore"):
            return marginals, self._constant + np.bincount(self._graph.example, np.log(mass), self._graph.examples)

    def _visit(self, marginals: Array, mu: Array, each: Array) -> None:
        arguments = (self._factors, self._around, self._links, self._numbers, self._message, self._graph.example)
        cavities = np.empty((2, self._room))
        for part in np.array_split(np.arange(self._graph.variables), 1 + len(self._message) * self._room // 2**26):
            _visit_factors(*arguments, marginals, cavities, mu, each, part)


@kernel
def _address(factors: Factors, around: Incidence, links: Links, of_slot: Array) -> None:
    for v in range(len(factors.card)):
        for e in range(around.start[v], around.start[v + 1]):
            of_slot[around.slot[e]] = links.inbox[v] + (e - around.start[v]) * factors.card[v]
    for e in range(len(links.target)):
        links.target[e] = of_slot[2 * factors.start[around.factor[e]] + 1 - around.slot[e]]


@kernel
def _exponentiate(place: Array, example: Array, split: Split) -> None:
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
    factors: Factors, around: Incidence, weight: Array, span: Array, table: Array, places: Array, numbers: Numbers
) -> float:
    """Returns the largest sum of the spans around a variable."""
    widest, last, gain = 0.0, 0.0, 1.0
    for v in range(len(factors.card)):
        card, spans = factors.card[v], 0.0
        for e in range(around.start[v], around.start[v + 1]):
            f = around.factor[e]
            if weight[f] != last:
                last, gain = weight[f], math.exp(weight[f])
            numbers.floor[e], numbers.table[e] = card / (gain + (card - 1)), -1
            if table[f] >= 0:
                numbers.table[e] = places[table[f] + factors.start[f] + 1 - around.slot[e]]
            spans += span[f]
        widest = max(widest, spans)
    return widest


@inline
def _belief(links: Links, local: Array, message: Array, v: int, chunk: int) -> Any:
    """In the precision of `local`."""
    card = links.place[v + 1] - links.place[v]
    belief = load_first(local, links.place[v] + chunk, card - chunk, 0)
    at = links.inbox[v]
    while at < links.inbox[v + 1]:
        belief *= convert(load_first(message, at + chunk, card - chunk, 1), local.dtype.type)
        at += card
    return belief


@inline
def _deliver(message: Array, at: int, count: int, fresh: Any, damping: float) -> Any:
    """Returns the relative change. Lanes past `count` give 0 or NaN, which `maximum` drops if it comes first."""
    old = load_first(message, at, count, fresh)
    step = fresh - old
    store_first(message, at, count, fresh - step * damping)
    return maximum(step, -step) / maximum(old, fresh)


@kernel
def _send_potts(links: Links, numbers: Numbers, message: Array, damping: float, start: Array, order: Array) -> float:
    """`_send` where all links are Potts terms, and every variable's states fit one vector."""
    change = splat(damping) * 0
    for v in order:
        card, at, e = links.place[v + 1] - links.place[v], links.inbox[v], start[v]
        belief, states = _belief(links, numbers.local, message, v, 0), message.dtype.type(card)
        while e < start[v + 1]:
            cavity, floor = belief / load_first(message, at, card, 1), numbers.floor[e]
            mass = lane_sum(cavity)
            if mass > 0:
                fresh = cavity * ((states - states * floor) / mass) + floor
                change = maximum(_deliver(message, links.target[e], card, fresh, damping), change)
            at, e = at + card, e + np.uint64(1)
    return float(lane_max(change))


@kernel
def _send(
    links: Links,
    numbers: Numbers,
    message: Array,
    damping: float,
    cards: Array,
    around: Incidence,
    maximise: bool,
    scratch: Array,
    order: Array,
) -> float:
    """Returns the largest relative change of a message. A variable that has no allowed state sends nothing."""
    beliefs, cavities, sums = scratch[0], scratch[1], scratch[2]
    zero = change = splat(damping) * 0
    for v in order:
        card, at = cards[v], links.inbox[v]
        for chunk in range(0, card, LANES):
            store(beliefs, chunk, _belief(links, numbers.local, message, v, chunk))
        for e in range(np.uint64(around.start[v]), np.uint64(around.start[v + 1])):
            masses, theirs = zero, cards[around.other[e]]
            for chunk in range(0, card, LANES):
                cavity = load(beliefs, chunk) / load_first(message, at + chunk, card - chunk, 1)
                store(cavities, chunk, cavity)
                masses += cavity
            source, floor, at = cavities, float(numbers.floor[e]), at + card
            if numbers.table[e] >= 0:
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


@kernel
def _believe(links: Links, local: Array, message: Array, marginals: Array, mass: Array) -> None:
    for v in range(len(mass)):
        at, card, masses = links.place[v], links.place[v + 1] - links.place[v], splat(0.0)
        for chunk in range(0, card, LANES):
            masses += _belief(links, local, message, v, chunk)
        mass[v] = lane_sum(masses)
        for chunk in range(0, card, LANES):
            belief = _belief(links, local, message, v, chunk)
            store_first(marginals, at + chunk, card - chunk, belief / (mass[v] if mass[v] > 0 else 1.0))


@inline
def _entry(numbers: Numbers, e: int, mine: int, theirs: int, columns: int) -> float:
    """The link's table at one state of each end. A Potts term's is its exponential times its floor."""
    if numbers.table[e] >= 0:
        return float(numbers.entries[numbers.table[e] + mine * columns + theirs])
    return float(numbers.floor[e] + (columns * (1 - numbers.floor[e]) if mine == theirs else 0.0))


@kernel
def _visit_factors(
    factors: Factors,
    around: Incidence,
    links: Links,
    numbers: Numbers,
    message: Array,
    example: Array,
    marginals: Array,
    cavities: Array,
    mu: Array,
    each: Array,
    variables: Array,
) -> None:
    """Adds the factors' beliefs to mu, weighted by `each` example's number; with no mu, their log Z to that number."""
    near, far = cavities[0], cavities[1]
    for v in variables:
        for e in range(around.start[v], around.start[v + 1]):
            f, slot, u = around.factor[e], around.slot[e], around.other[e]
            if slot != factors.start[f]:
                continue
            rows, columns, mass = factors.card[v], factors.card[u], 0.0
            incoming = links.inbox[v] + (e - around.start[v]) * rows
            log_scale = _cavity(marginals[links.place[v] :], message[incoming:], rows, near)
            log_scale += _cavity(marginals[links.place[u] :], message[links.target[e] :], columns, far)
            if log_scale == -math.inf:
                continue
            for a in range(rows):
                if numbers.table[e] < 0:
                    mass += near[a] * (numbers.floor[e] + rows * (1 - numbers.floor[e]) * far[a])
                for b in range(0 if numbers.table[e] < 0 else columns):
                    mass += near[a] * far[b] * _entry(numbers, e, a, b, columns)
            if not len(mu):
                each[example[v]] += log_scale + math.log(mass / numbers.floor[e] if numbers.table[e] < 0 else mass)
            for a in range(rows if len(mu) else 0):
                row, weight = factors.base[f] + a * factors.stride[slot], each[example[v]] * factors.scale[f] / mass
                for b in range(columns):
                    mu[row + b * factors.stride[slot + 1]] += (
                        near[a] * far[b] * _entry(numbers, e, a, b, columns) * weight
                    )


@inline
def _cavity(marginal: Array, message: Array, card: int, out: Array) -> float:
    """Sets `out` to the normalised quotient, and returns the log of what it was divided by."""
    mass = 0.0
    for k in range(card):
        out[k] = marginal[k] / message[k]
        mass += out[k]
    for k in range(card):
        out[k] /= mass
    return math.log(mass)


@kernel
def _decide(
    cards: Array,
    around: Incidence,
    links: Links,
    numbers: Numbers,
    message: Array,
    belief: Array,
    order: Array,
    states: Array,
) -> None:
    """Each variable takes its best state given those decided before it, with the messages standing for the others."""
    for v in order:
        card, best = cards[v], 0
        for k in range(card):
            belief[k] = numbers.local[links.place[v] + k]
        for e in range(around.start[v], around.start[v + 1]):
            u, at = around.other[e], links.inbox[v] + (e - around.start[v]) * card
            for k in range(card):
                belief[k] *= message[at + k] if states[u] < 0 else _entry(numbers, e, k, states[u], cards[u])
        for k in range(card):
            best = k if belief[k] > belief[best] else best
        states[v] = best
