"""A graph's scores in float32, laid out for 16 chains at once. Variable v of chain c is `states[v * LANES + c]`.

Each table is copied once for each of its slots, as [state of that slot, states of the others], so that a conditional
reads short rows, and a row of up to 16 entries is looked up by one permutation. Every table and every variable's own
scores are shifted to a maximum of 0, which keeps float32's digits for the differences.

A tempered distribution is exp(beta * score), where a table's forbidden entries score `floor` in place of -inf.
Indices are unsigned, which spares numba a test for negative ones at every read.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import (
    Bytes,
    Flags,
    Integers,
    Integers8,
    Integers32,
    Reals,
    Reals32,
    Unsigned32,
    binned,
    offsets,
    runs,
)
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES, convert, gather, load, permute, select, splat, store
from fgc.compiler.analysis.edges import PAIR, POTTS, Edges
from fgc.compiler.analysis.incidence import Incidence, incidence, sweep_order
from fgc.compiler.graph import Graph
from fgc.runtime.core.refusals import reserve

_LOWEST = -1e18  # a finite score stays finite in float32, and so does a sum of many
_PERMUTED = 4 * LANES  # the longest row that is permuted, a vector at a time, rather than gathered
_FLUSH = 64  # float32 terms that are summed before their sum joins a float64 total
AHEAD = 48  # edges between asking the cache for a spin's neighbour and reading it


class Couplings(NamedTuple):
    """The Potts edges of v are start[v]..start[v + 1] - 1; `ends` and `pair_weight` list each edge once."""

    start: Unsigned32  # [variables + 1]
    other: Unsigned32
    weight: Reals32
    ends: Unsigned32  # [pairs, 2]
    pair_weight: Reals32  # [pairs]


class LaneTables(NamedTuple):
    """Edge e gives state k the score `scale[e] * values[at[e] + k * span[e] + sum of stride[t] * y[var[t]]]`."""

    start: Unsigned32  # [variables + 1]: the edges of each variable
    at: Unsigned32  # [edges]
    span: Unsigned32  # [edges]
    scale: Reals32  # [edges]
    leads: Flags  # [edges]: true of one edge of each factor
    terms: Unsigned32  # [edges + 1]: t runs over terms[e]..terms[e + 1] - 1
    var: Unsigned32
    stride: Integers32
    values: Reals32


class Spins(NamedTuple):
    """The two-state variables that have only Potts edges, packed in the order of a sweep.

    The log odds of state 1 of spin i are `bias[i] + sum of weight[e] * y[other[e]]` over start[i]..start[i + 1] - 1.
    """

    var: Unsigned32  # [spins]
    bias: Reals32  # [spins]
    start: Unsigned32  # [spins + 1]
    other: Unsigned32  # and AHEAD zeros
    weight: Reals32


class Sites(NamedTuple):
    """The variables that have a choice."""

    spins: Spins
    others: Unsigned32


class LaneScores(NamedTuple):
    card: Integers32  # [variables]
    first: Unsigned32  # [variables + 1]
    own: Reals32
    couplings: Couplings
    tables: LaneTables


class LaneLayout:
    """Turns a theta into `LaneScores`. What depends only on the kinds of the edges is kept while they stay the same."""

    def __init__(self, graph: Graph, theta: Reals, *, potts: bool, memory: float = np.inf) -> None:
        self.graph, self.edges, self.potts, self.memory = graph, Edges(graph), potts, memory
        self.kind = np.full(1, -1, np.int8)
        self.fill(theta)

    def fill(self, theta: Reals) -> None:
        """Afterwards the true score is `constant` plus that of `scores`, and `forbids` says if a table has a zero."""
        graph, split = self.graph, self.edges.split(theta, potts=self.potts)
        if not np.array_equal(split.kind, self.kind):
            self._arrange(split.kind)
        _, first, own, couplings, tables = self.scores
        weight = split.weight.clip(_LOWEST, -_LOWEST).astype(np.float32)
        couplings.weight[:], couplings.pair_weight[:] = weight[self._potts_edges], weight[self._pairs]
        peaks = np.zeros(len(self._shown))
        views = (graph.card, graph.start, graph.var, graph.stride, graph.base)
        if len(peaks):
            _copy_tables(*views, theta, self._shown, self._copies, tables.values, peaks)
        self.constant = float(split.constant.sum() + peaks @ self._uses + _shift(first, split.own, own))
        if len(self.sites.spins.var):
            _pack_spins(self.scores, self.sites.spins)
        self.forbids = bool(tables.values.min() == -np.inf)
        self.theta = theta

    def new_sums(self) -> Reals:
        """Zeroed sums for a group's conditionals.

        There is an entry for each state, then one for each spin, padding, and a count.
        """
        return np.zeros(self.edges.first[-1] + len(self.sites.spins.var) + LANES)

    def unpacked(self, parts: list[Reals]) -> Reals:
        """[sum of card]: the total of some `new_sums`."""
        total, first, spins = sum(parts[1:], parts[0].copy()), self.edges.first, self.sites.spins.var
        ones, at = total[first[-1] :][: len(spins)], first[spins]
        total[at] += total[-1] - ones
        total[at + 1] += ones
        return total[: first[-1]]

    def spreads(self, zero: float) -> Reals:
        """[factors]: the range of a table's finite scores, plus `zero` if it has another; 0 for the other kinds."""
        values, begin = self.scores.tables.values[:-LANES], self._copies[:-1]
        spread = np.zeros(len(self.edges.shown))
        finite = np.minimum.reduceat(np.where(values > -np.inf, values, 0), begin)
        spread[self.edges.view[self._shown]] = zero * (np.minimum.reduceat(values, begin) == -np.inf) - finite
        result: Reals = spread[self.edges.view] * abs(self.graph.scale)
        return result

    def typical_range(self, quantile: float = 0.5) -> float:
        """A quantile, over the variables that have one, of the summed ranges of a variable's finite scores."""
        graph, (_, first, own, _, _) = self.graph, self.scores
        spread = self.spreads(0.0)
        spread[self._pairs] = abs(self.scores.couplings.pair_weight)
        ranges = binned(graph.var, np.repeat(spread, np.diff(graph.start)), graph.variables)
        ranges -= np.minimum.reduceat(np.where(own > -np.inf, own, 0), first[:-1])
        return float(np.clip(np.quantile(ranges[ranges > 0], quantile), 1e-12, 1e9)) if ranges.any() else 1.0

    def _arrange(self, kind: Integers8) -> None:
        graph, self.kind = self.graph, kind
        potts, tabled = incidence(graph, kind == POTTS), incidence(graph, kind >= PAIR)
        self._potts_edges, self._pairs = potts.factor, np.flatnonzero(kind == POTTS)
        ends = np.empty((len(self._pairs), 2), np.uint32)
        for side in range(2):
            ends[:, side] = graph.var[graph.start[self._pairs] + side]
        weights = np.empty(len(potts.other), np.float32), np.empty(len(ends), np.float32)
        couplings = Couplings(potts.start.astype(np.uint32), potts.other.view(np.uint32), weights[0], ends, weights[1])
        self.sites = _sites(graph.card, potts, tabled)

        factors, view = np.flatnonzero(kind >= PAIR), self.edges.view
        used = np.flatnonzero(np.bincount(view[factors], minlength=len(self.edges.shown)))
        self._shown = self.edges.shown[used]
        self._uses = np.bincount(view[factors], graph.scale[factors], len(self.edges.shown))[used]
        arity = np.diff(graph.start)
        cards = graph.card[graph.var[runs(graph.start[self._shown], arity[self._shown])]]
        size = np.multiply.reduceat(cards, offsets(arity[self._shown])[:-1], dtype=np.int64)
        self._copies = offsets(size * arity[self._shown])
        terms = offsets(arity[tabled.factor] - 1)
        needed = 4 * int(self._copies[-1]) + 8 * int(terms[-1]) + 4 * int(self.edges.first[-1])
        reserve("copying the sampler's tables", needed, min(self.memory, 2**33))

        place = np.searchsorted(used, view[tabled.factor])
        position = tabled.slot - graph.start[tabled.factor]
        tables = LaneTables(
            tabled.start.astype(np.uint32),
            (self._copies[place] + position * size[place]).astype(np.uint32),
            (size[place] // graph.card[graph.var[tabled.slot]]).astype(np.uint32),
            graph.scale[tabled.factor].astype(np.float32),
            position == 0,
            terms.astype(np.uint32),
            np.empty(terms[-1], np.uint32),
            np.empty(terms[-1], np.int32),
            np.zeros(self._copies[-1] + LANES, np.float32),
        )
        if len(factors):
            _list_terms(graph.card, graph.start, graph.var, tabled.factor, tabled.slot, tables)
        first = self.edges.first.astype(np.uint32)
        self.scores = LaneScores(graph.card, first, np.zeros(first[-1] + LANES, np.float32), couplings, tables)


def _sites(card: Integers32, potts: Incidence, tabled: Incidence) -> Sites:
    order = sweep_order(card, max(potts, tabled, key=lambda edges: len(edges.other))).view(np.uint32)
    is_spin = ((card == 2) & (np.diff(tabled.start) == 0))[order]
    var, edges = order[is_spin], len(potts.other) if is_spin.any() else 0
    start, other = np.zeros(len(var) + 1, np.uint32), np.zeros(edges + AHEAD, np.uint32)
    bias, weight = np.empty(len(var), np.float32), np.empty(edges, np.float32)
    return Sites(Spins(var, bias, start, other, weight), order[~is_spin])


@kernel
def _pack_spins(scores: LaneScores, spins: Spins) -> None:
    """An edge w * (y == z) adds w * (2 z - 1) to the log odds of y."""
    couplings, at = scores.couplings, 0
    for i, v in enumerate(spins.var):
        bias = np.float64(scores.own[scores.first[v] + 1]) - scores.own[scores.first[v]]
        for e in range(couplings.start[v], couplings.start[v + 1]):
            spins.other[at], spins.weight[at] = couplings.other[e], 2 * couplings.weight[e]
            bias -= couplings.weight[e]
            at += 1
        spins.bias[i], spins.start[i + 1] = bias, at


@kernel
def _shift(first: Unsigned32, exact: Reals, own: Reals32) -> float:
    total = 0.0
    for v in range(len(first) - 1):
        peak = -np.inf
        for k in range(first[v], first[v + 1]):
            peak = max(peak, exact[k])
        for k in range(first[v], first[v + 1]):
            own[k] = max(exact[k] - peak, _LOWEST) if exact[k] > -np.inf else -np.inf
        total += peak
    return total


@kernel
def _list_terms(
    card: Integers32, start: Integers, var: Integers32, factor: Integers32, slot: Integers32, tables: LaneTables
) -> None:
    for e in range(len(factor)):
        t, stride = tables.terms[e], 1
        for s in range(start[factor[e]], start[factor[e] + 1]):
            if s != slot[e]:
                tables.var[t], tables.stride[t] = var[s], stride
                stride *= card[var[s]]
                t += 1


@kernel
def _copy_tables(
    card: Integers32,
    start: Integers,
    var: Integers32,
    stride: Integers,
    base: Integers,
    theta: Reals,
    shown: Integers32,
    copies: Integers,
    values: Reals32,
    peaks: Reals,
) -> None:
    """Copies each table for each of its slots.

    In the copy for one slot, that slot changes slowest, and the first of the others fastest.
    """
    for view in range(len(shown)):
        low, high = start[shown[view]], start[shown[view] + 1]
        size, peak = (copies[view + 1] - copies[view]) // (high - low), -np.inf
        for lead in range(low - 1, high):  # the first round only finds the peak
            for entry in range(size):
                at, rest = base[shown[view]], entry
                for s in range(low, high):
                    if s != lead:
                        at += rest % card[var[s]] * stride[s]
                        rest //= card[var[s]]
                if lead < low:
                    peak = max(peak, theta[at])
                else:
                    value = theta[at + rest * stride[lead]]
                    shifted = max(value - peak, _LOWEST) if value > -np.inf else value
                    values[copies[view] + (lead - low) * size + entry] = shifted
        peaks[view] = peak


@inline
def states_of(states: Bytes, v: int) -> Any:
    return convert(load(states, v * LANES), np.int32)


@inline
def look_up(values: Reals32, at: int, index: Any, span: int) -> Any:
    """values[at + index] in each lane, for indices below `span`."""
    if span > _PERMUTED:
        return gather(values, at, index)
    found = permute(load(values, at), index)
    for part in range(LANES, span, LANES):
        found = select(index >= part, permute(load(values, at + part), index), found)
    return found


@inline
def column_of(tables: LaneTables, e: int, states: Bytes) -> Any:
    index = splat(np.int32(0))
    for t in range(tables.terms[e], tables.terms[e + 1]):
        index += states_of(states, tables.var[t]) * tables.stride[t]
    return index


@kernel
def measure(scores: LaneScores, states: Bytes, out: Reals, at: int) -> None:
    """Writes two vectors at `out[at]`: each chain's score without its forbidden entries, and how many those are."""
    card, first, own, couplings, tables = scores
    total, broken = splat(0.0), splat(np.int32(0))
    for low in range(0, len(card), _FLUSH):
        part = splat(np.float32(0))
        for v in range(low, min(low + _FLUSH, len(card))):
            state = states_of(states, v)
            part += look_up(own, first[v], state, card[v])
            for e in range(tables.start[v], tables.start[v + 1]):
                if tables.leads[e]:
                    index = column_of(tables, e, states) + state * tables.span[e]
                    value = look_up(tables.values, tables.at[e], index, card[v] * tables.span[e])
                    broken += convert(value == -np.inf, np.int32)
                    total += convert(select(value > -np.inf, value, 0) * tables.scale[e], np.float64)
        total += convert(part, np.float64)
    ends, weight = couplings.ends, couplings.pair_weight
    for low in range(0, len(ends), _FLUSH):
        part = splat(np.float32(0))
        for e in range(low, min(low + _FLUSH, len(ends))):
            same = load(states, ends[e, 0] * LANES) == load(states, ends[e, 1] * LANES)
            part = select(same, part + weight[e], part)
        total += convert(part, np.float64)
    store(out, at, total)
    store(out, at + LANES, convert(broken, np.float64))
