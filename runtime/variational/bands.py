"""Max-product messages through pair tables, in O(K) for a table that is constant but for a few diagonals.

A Potts term or a truncated distance has its least value, the floor, everywhere off a band. Then

    max over k of (x[k] + table[k, j]) = max(floor + max of x, max over the band's d of (x[j + d] + table[j + d, j]))

The diagonals are found from the numbers, and need not be adjacent. Any other table is read row by row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, distinct, offsets, owners
from fgc.base.jit import inline, kernel
from fgc.base.simd import maximum, store, store_first
from fgc.compiler.analysis.edges import Edges
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factors import Factors, factors_of, plain
from fgc.runtime.core.links import LANES, load, load_first, pair_tables, splat

_SAMPLE = 64  # pair factors, from which the cost of all is estimated


class Tables(NamedTuple):
    """The tables of a graph's links, without their scales. Table t ^ 1 is the transpose of table t."""

    number: Array  # int64 [links]: its table, which has a row for each state of the link's own end
    scale: Array  # [links]
    place: Array  # int64 [tables]: where its rows lie in `entries`
    entries: Array
    floor: Array  # [tables]; NaN for one that is read row by row
    start: Array  # int64 [tables + 1]: its diagonals
    offset: Array  # int64 [diagonals]: row less column
    begin: Array  # int64 [diagonals]: where it lies in `values`, by column
    values: Array


def tables_of(edges: Edges, around: Incidence, theta: Array) -> Tables:
    """For the incidence of the pair factors. The sign of a factor's scale says which extreme is the floor."""
    graph, factors = edges.graph, factors_of(edges.graph)
    key = 2 * edges.view[around.factor].astype(np.int64) + (graph.scale[around.factor] < 0)
    shown = np.full(2 * len(edges.shown), -1)
    shown[key] = around.factor
    number = 2 * (np.cumsum(shown >= 0) - 1)[key] + 1 - (around.slot - graph.start[around.factor])
    shown = shown[shown >= 0]
    place, entries = pair_tables(factors, theta, shown)
    floor, table, offset = _bands(graph, theta, shown)
    columns = graph.card[graph.var[graph.start[shown[table // 2]] + table % 2]].astype(np.int64)
    begin = offsets(columns + LANES)
    diagonal = owners(begin)
    column, own, width = np.arange(begin[-1]) - begin[diagonal], table[diagonal], columns[diagonal]
    at = place[own] + (column + offset[diagonal]) * width + column
    inside = (column < width) & (at >= place[own]) & (at < place[own + 1])
    values = np.where(inside, entries[at * inside], np.where(graph.scale[shown[own // 2]] < 0, np.inf, -np.inf))
    start = offsets(np.bincount(table, minlength=len(floor)))
    return Tables(number, graph.scale[around.factor], place, entries, floor, start, offset, begin, values)


def share_read(graph: Graph, theta: Array) -> float:
    """About what share of the pair factors' entries their messages read."""
    pairs = np.flatnonzero(np.diff(graph.start) == 2)
    if not len(pairs):
        return 1.0
    pairs = pairs[np.linspace(0, len(pairs) - 1, _SAMPLE).astype(np.int64)]
    first, which = distinct([graph.base[pairs]])
    floor, table, _ = _bands(graph, theta, pairs[first])
    rows, columns = (graph.card[graph.var[graph.start[pairs[first]] + side]].astype(float) for side in (0, 1))
    read = np.where(np.isnan(floor[1::2]), rows, np.bincount(table, minlength=len(floor))[1::2])
    return float((read * columns)[which].sum() / (rows * columns)[which].sum())


def _bands(graph: Graph, theta: Array, chosen: Array) -> tuple[Array, Array, Array]:
    """(each table's floor, each diagonal's table, its offset), for tables numbered as by `pair_tables`."""
    rows, columns = (graph.card[graph.var[graph.start[chosen] + side]].astype(np.int64) for side in (0, 1))
    start, floor = offsets(rows + columns - 1), np.empty(len(chosen))
    kept = np.zeros(start[-1], np.bool_)
    _mark(factors_of(graph), plain(theta), plain(chosen, np.int64), start, floor, kept)
    marked = np.flatnonzero(kept)
    pair = np.searchsorted(start, marked, "right") - 1
    offset = marked - start[pair] - (columns[pair] - 1)
    table = np.concatenate([2 * pair, 2 * pair + 1])
    order = np.argsort(table, kind="stable")
    return floor.repeat(2), table[order], np.concatenate([-offset, offset])[order]


@kernel
def _mark(factors: Factors, theta: Array, chosen: Array, start: Array, floor: Array, kept: Array) -> None:
    """Marks the diagonals that rise above the floor, of each table that has few enough of them to gain by it."""
    for i in range(len(chosen)):
        at, slot, sign = factors.base[chosen[i]], factors.start[chosen[i]], -1 if factors.scale[chosen[i]] < 0 else 1
        rows, columns = factors.card[factors.var[slot]], factors.card[factors.var[slot + 1]]
        down, along, least, count = factors.stride[slot], factors.stride[slot + 1], math.inf, 0
        for k in range(rows):
            for j in range(columns):
                least = min(least, sign * theta[at + k * down + j * along])
        for k in range(rows):
            for j in range(columns):
                if sign * theta[at + k * down + j * along] > least and not kept[start[i] + k - j + columns - 1]:
                    kept[start[i] + k - j + columns - 1], count = True, count + 1
        floor[i] = sign * least
        if min(rows, columns) < max(1.5 * count, LANES):
            floor[i] = math.nan
            for d in range(start[i], start[i + 1]):
                kept[d] = False


@inline
def send(tables: Tables, e: int, x: Array, at: int, peak: float, rows: int, columns: int, out: Array, to: int) -> None:
    """out[to + j] = max over k of (x[at + k] + the score of k and j along link e).

    `peak` is the largest of those x. On either side of them, x has `columns + LANES` entries that are not +inf.
    """
    t, scale = tables.number[e], tables.scale[e]
    if not math.isnan(tables.floor[t]):
        floor = splat(peak + scale * tables.floor[t])
        for chunk in range(0, columns, LANES):
            best = floor
            for i in range(tables.start[t], tables.start[t + 1]):
                term = load(tables.values, tables.begin[i] + chunk) * scale + load(x, at + chunk + tables.offset[i])
                best = maximum(term, best)  # which drops the NaN that a scale of 0 makes past the ends
            store_first(out, to + chunk, columns - chunk, best)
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
