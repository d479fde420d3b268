"""Messages through pair tables, in O(K) for a table that is a floor, two ramps and a few diagonals.

A Potts term or a truncated distance has its least value, the floor, everywhere off a band. Then

    max over k of (x[k] + table[k, j]) = max(floor + max of x, max over the band's d of (x[j + d] + table[j + d, j]))

A ramp is a run of constant diagonals whose values are linear in d = k - j, as on either side of `abs(a - b)`. It costs
one running maximum, the distance transform of Felzenszwalb and Huttenlocher:

    run[i] = max(x[i], run[i + 1] + slope),  and the ramp that begins at d gives  its first value + run[j + d]

Sums of products go likewise, with no subtraction: a diagonal holds its excess over the floor, and ramps are taken
only where they reach the table's corner, and leave no floor. All are found from the numbers, and diagonals need not
be adjacent. Any other table is read row by row.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import AnyReals, Flags, Integers, Reals, distinct, offsets, owners
from fgc.base.jit import inline, kernel
from fgc.base.simd import maximum, store, store_first
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import contiguous, factors_of
from fgc.runtime.core.links import LANES, load, load_first, pair_tables, splat

_SAMPLE = 64  # pair factors, from which the cost of all is estimated
_RAMP = 10  # diagonals that cost as much as a ramp, which has no use for vectors
_ROUNDING, _MODERATE = 2.0**-48, 256.0  # an entry may miss its ramp by that share of itself, or of a moderate end


class Bands(NamedTuple):
    """The structure of some tables. Ramp 0 runs towards higher rows, and ramp 1 towards lower ones."""

    floor: AnyReals  # [tables]; NaN for one that is read row by row
    start: Integers  # [tables + 1]: its diagonals
    offset: Integers  # [diagonals]: row less column
    begin: Integers  # [diagonals + 1]: where it lies in `values`, by column
    values: AnyReals
    first: Integers  # [tables, 2]: the offset at which a ramp begins
    ramp: Reals  # [tables, 2, (its first value, its slope)]; NaN where there is none

    def exponentiated(self, maximise: bool) -> Bands:
        """The bands with their values exponentiated, for `multiply`."""
        floor, values = np.exp(self.floor), np.exp(self.values)
        if not maximise:
            values = np.maximum(values - floor[owners(self.start)][owners(self.begin)], 0)
        return self._replace(floor=floor, values=values, ramp=np.exp(self.ramp))

    def rounded(self, dtype: type) -> Bands:
        return self._replace(floor=contiguous(self.floor, dtype), values=contiguous(self.values, dtype))


def bands_of(graph: Graph, chosen: Integers, place: Integers, entries: Reals, sign: Reals, maximise: bool) -> Bands:
    """The bands of the tables of those factors, as `pair_tables` lays them out.

    Each factor's `sign` says which way is up.
    """
    ends = graph.card[graph.var[graph.start[chosen, None] + np.arange(2)]].astype(np.int64)
    rows, columns, sign = ends[:, ::-1].ravel(), ends.ravel(), contiguous(sign).repeat(2)
    floor, first, ramp = (
        np.full(len(rows), np.nan),
        np.zeros((len(rows), 2), np.int64),
        np.full((len(rows), 2, 2), np.nan),
    )
    large = np.flatnonzero(np.minimum(rows, columns) >= LANES)
    start = offsets((rows + columns - 1)[large])
    kept, extremes = np.zeros(start[-1], np.bool_), np.empty((2, (rows + columns).max(initial=0)))
    if len(large):
        _mark(large, rows, columns, place, entries, sign, maximise, extremes, start, kept, floor, first, ramp)
    marked = np.flatnonzero(kept)
    which = np.searchsorted(start, marked, "right") - 1
    table = large[which]
    offset, begin = marked - start[which] - (columns[table] - 1), offsets(columns[table] + LANES)
    diagonal = owners(begin)
    column, own = np.arange(begin[-1]) - begin[diagonal], table[diagonal]
    row = column + offset[diagonal]
    inside = (column < columns[own]) & (row >= 0) & (row < rows[own])
    values = np.where(inside, entries[(place[own] + row * columns[own] + column) * inside], -np.inf * sign[own])
    return Bands(floor, offsets(np.bincount(table, minlength=len(rows))), offset, begin, values, first, ramp)


class Tables(NamedTuple):
    """The tables of a graph's links, without their scales. Table t ^ 1 is the transpose of table t."""

    number: Integers  # [links]: its table, which has a row for each state of the link's own end
    scale: Reals  # [links]
    place: Integers  # [tables]: where its rows lie in `entries`
    entries: Reals
    bands: Bands


def tables_of(edges: Edges, around: Incidence, theta: Reals) -> Tables:
    """The tables for the incidence of the pair factors.

    The sign of a factor's scale says which extreme is the floor.
    """
    graph, factors = edges.graph, factors_of(edges.graph)
    key = 2 * edges.view[around.factor].astype(np.int64) + (graph.scale[around.factor] < 0)
    shown = np.full(2 * len(edges.shown), -1)
    shown[key] = around.factor
    number = 2 * (np.cumsum(shown >= 0) - 1)[key] + 1 - (around.slot - graph.start[around.factor])
    shown = shown[shown >= 0]
    place, entries = pair_tables(factors, theta, shown)
    bands = bands_of(graph, shown, place, entries, np.where(graph.scale[shown] < 0, -1.0, 1.0), True)
    return Tables(number, graph.scale[around.factor], place, entries, bands)


def sampled_pairs(graph: Graph) -> Integers:
    """Some of the pair factors, evenly spaced."""
    pairs = np.flatnonzero(np.diff(graph.start) == 2)
    return pairs[np.linspace(0, len(pairs) - 1, _SAMPLE).astype(np.int64)] if len(pairs) else pairs


def share_read(graph: Graph, theta: Reals, maximise: bool = True) -> float:
    """About what share of the pair factors' entries their messages read."""
    if not len(pairs := sampled_pairs(graph)):
        return 1.0
    first, which = distinct([graph.base[pairs]])
    pairs = pairs[first]
    tables = pair_tables(factors_of(graph), contiguous(theta), pairs)
    bands = bands_of(graph, pairs, *tables, np.where(graph.scale[pairs] < 0, -1.0, 1.0), maximise)
    rows, columns = (graph.card[graph.var[graph.start[pairs] + side]].astype(float) for side in (0, 1))
    diagonals = np.diff(bands.start) + _RAMP * np.count_nonzero(~np.isnan(bands.ramp[..., 0]), axis=1)
    read = np.where(np.isnan(bands.floor[1::2]), rows, diagonals[1::2])
    return float((read * columns)[which].sum() / (rows * columns)[which].sum())


@inline
def _ramp(low: Reals, high: Reals, corner: int, stop: int, least: float, maximise: bool) -> tuple[int, float]:
    """(the first diagonal, the slope) of the ramp that runs to a corner from no farther than just before `stop`.

    `low` and `high` are the diagonals' extremes. For a maximum it may pass under the floor on its way.
    """
    inwards, last, slope = 1 if stop > corner else -1, corner, 0.0
    while maximise and high[last] == least and last + inwards != stop:
        last += inwards
    first = last
    while first != stop:
        slack, steps = _ROUNDING * max(abs(high[first]), min(abs(high[last]), _MODERATE)), abs(first - last)
        on_line = steps < 2 or abs(high[last] - slope * steps - high[first]) <= slack
        if not (high[first] - low[first] <= slack < math.inf and on_line):
            break
        slope, first = (high[last] - high[first]) / max(steps, 1), first + inwards
    under = last == corner or (slope <= 0 and high[last] + slope <= least + _ROUNDING * abs(slope) * len(low))
    return first - inwards, slope if under and first != last else math.nan


@kernel
def _mark(
    tables: Integers,
    rows: Integers,
    columns: Integers,
    place: Integers,
    entries: Reals,
    sign: Reals,
    maximise: bool,
    extremes: Reals,
    start: Integers,
    kept: Flags,
    floor: Reals,
    first: Integers,
    ramp: Reals,
) -> None:
    """Finds the floor, the ramps and the other diagonals of each table that has few enough of them to gain by it."""
    for i, t in enumerate(tables):
        count, own = rows[t] + columns[t] - 1, kept[start[i] : start[i + 1]]
        low, high, least = extremes[0, :count], extremes[1, :count], math.inf
        low[:], high[:] = math.inf, -math.inf
        for k in range(rows[t]):
            for j in range(columns[t]):
                d, entry = k - j + columns[t] - 1, sign[t] * entries[place[t] + k * columns[t] + j]
                low[d], high[d], least = min(low[d], entry), max(high[d], entry), min(least, entry)
        upper, rising = _ramp(low, high, count - 1, -1, least, maximise)
        upper = count if math.isnan(rising) else upper
        lower, falling = _ramp(low, high, 0, upper, least, maximise) if upper else (-1, math.nan)
        lower = -1 if math.isnan(falling) else lower
        above = beside = 0  # diagonals over the floor: all, and those that the ramps leave
        for d in range(count):
            above += high[d] > least
            beside += lower < d < upper and (high[d] > least or not maximise)
        beside += _RAMP * ((upper < count) + (lower >= 0))
        if min(rows[t], columns[t]) < 1.5 * min(above, beside):
            continue
        if above <= beside:
            lower, upper = -1, count
        floor[t] = sign[t] * (least if maximise or above <= beside else -math.inf)
        for d in range(lower + 1, upper):
            own[d] = high[d] > sign[t] * floor[t]
        for side, (d, slope) in enumerate(((upper, rising), (lower, falling))):
            if 0 <= d < count:
                first[t, side] = d - (columns[t] - 1)
                ramp[t, side, 0], ramp[t, side, 1] = sign[t] * high[d], sign[t] * slope


@inline
def _sweep(bands: Bands, t: int, side: int, rows: int, columns: int) -> tuple[int, int, int]:
    """The range of the columns j that a ramp's running total passes, as it takes in row `j + first`."""
    first = bands.first[t, side]
    if math.isnan(bands.ramp[t, side, 0]):
        return 0, 0, 1
    return (rows - 1 - first, -1, -1) if side == 0 else (-first, columns, 1)


@inline
def multiply(
    bands: Bands, t: int, x: AnyReals, at: int, rows: int, columns: int, whole: Any, maximise: bool, out: AnyReals
) -> None:
    """out[j] = the sum, or the maximum, over k of x[at + k] * table[k, j], for bands that are `exponentiated`.

    `whole` is that of x alone, which has `columns + LANES` finite entries on either side. Lanes past the end get 0.
    """
    for chunk in range(0, columns, LANES):
        total = splat(bands.floor[t]) * whole
        for i in range(bands.start[t], bands.start[t + 1]):
            term = load(bands.values, bands.begin[i] + chunk) * load(x, at + chunk + bands.offset[i])
            total = maximum(total, term) if maximise else total + term
        store(out, chunk, total)
    for j in range(columns, columns + LANES):
        out[j] = 0
    for side in range(2):
        value, ratio, first, run = bands.ramp[t, side, 0], bands.ramp[t, side, 1], bands.first[t, side], 0.0
        for j in range(*_sweep(bands, t, side, rows, columns)):
            given = float(x[np.uint64(at + j + first)]) if 0 <= j + first < rows else 0.0
            run = max(given, run * ratio) if maximise else given + run * ratio
            if 0 <= j < columns:
                held = out[np.uint64(j)]
                out[np.uint64(j)] = max(held, value * run) if maximise else held + value * run


@inline
def send(tables: Tables, e: int, x: Reals, at: int, peak: float, rows: int, columns: int, out: Reals, to: int) -> None:
    """out[to + j] = max over k of (x[at + k] + the score of k and j along link e).

    `peak` is the largest of those x. On either side of them, x has `columns + LANES` entries that are not +inf.
    """
    t, scale, bands = tables.number[e], tables.scale[e], tables.bands
    if not math.isnan(bands.floor[t]):
        floor = splat(peak + scale * bands.floor[t])
        for chunk in range(0, columns, LANES):
            best = floor
            for i in range(bands.start[t], bands.start[t + 1]):
                term = load(bands.values, bands.begin[i] + chunk) * scale + load(x, at + chunk + bands.offset[i])
                best = maximum(term, best)  # which drops the NaN that a scale of 0 makes past the ends
            store_first(out, to + chunk, columns - chunk, best)
        for side in range(2):
            value, slope = scale * bands.ramp[t, side, 0], scale * bands.ramp[t, side, 1]
            first, run = bands.first[t, side], -math.inf
            for j in range(*_sweep(bands, t, side, rows, columns)):
                run = max(x[np.uint64(at + j + first)] if 0 <= j + first < rows else -math.inf, run + slope)
                if 0 <= j < columns:
                    out[np.uint64(to + j)] = max(out[np.uint64(to + j)], value + run)
        return
    entries, wide = tables.entries, columns - columns % (4 * LANES)
    for chunk in range(0, wide, 4 * LANES):  # four vectors at once, so that no maximum waits for the one before it
        a = b = c = d = splat(-math.inf)
        for k in range(rows):
            row, given = tables.place[t] + k * columns + chunk, x[at + k]
            a = maximum(load(entries, row) * scale + given, a)
            b = maximum(load(entries, row + LANES) * scale + given, b)
            c = maximum(load(entries, row + 2 * LANES) * scale + given, c)
            d = maximum(load(entries, row + 3 * LANES) * scale + given, d)
        for number, best in enumerate((a, b, c, d)):
            store(out, to + chunk + number * LANES, best)
    for chunk in range(wide, columns, LANES):
        best, row = splat(-math.inf), tables.place[t] + chunk
        for k in range(rows):
            best = maximum(load_first(entries, row + k * columns, columns - chunk, 0) * scale + x[at + k], best)
        store_first(out, to + chunk, columns - chunk, best)
