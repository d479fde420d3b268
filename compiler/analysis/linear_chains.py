"""A ground graph that is narrow along one axis, as Markov chains of some order: the plan, and what it costs.

The variables are put in a line, in which no factor reaches back more than `order` places. Each has a row of own scores,
and a table over itself and those before it: the sum of the factors that end at it. All have as many labels as the
largest, and those that a variable lacks are forbidden. So taggers of any order, coupled chains, and chains that the
data wire are all instances of one model, which `runtime/exact/linear_chain.py` compiles like any other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Flags, Integers, Integers32, Reals, distinct, offsets, owners, runs
from fgc.base.jit import kernel
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph

_MOST_ORDER, _MOST_ENTRIES = 8, 2**24  # of a step's table
_REPEATS = 32  # steps for each distinct table, from which all are filled beforehand
# Of all marginals: for a step, each state that stays, each state, each product, and each entry that is read or filled.
_STEP_SECONDS, _GROUP_SECONDS, _STATE_SECONDS, _PRODUCT_SECONDS, _ENTRY_SECONDS = 5e-8, 1.5e-8, 4e-9, 1.5e-10, 3e-9


class Views(NamedTuple):
    """Strided views of theta that add up to tables.

    For each v, and all y below `extent[v]`: `table[row[v], *y] += scale[v] * theta[base[v] + stride[v] @ y]`.
    """

    row: Integers
    base: Integers
    scale: Reals
    stride: Integers  # [views, axes]
    extent: Integers  # likewise


class SharedTable(NamedTuple):
    """First-order chains of consecutive variables, with the same tables on every link."""

    states: int
    bounds: Integers  # [components + 1]: component c is the variables bounds[c]..bounds[c + 1] - 1
    addresses: Integers  # [factors, states, states]: the entries of theta that a link reads
    scales: Reals  # [factors]


@dataclass(frozen=True, eq=False)
class Chains:
    """A chain begins with `order - 1` rows that have no variable, so that its first link has enough before it."""

    graph: Graph
    order: int
    labels: int
    row: Integers  # [variables]
    bounds: Integers  # [chains + 1]: within the rows

    @cached_property
    def lengths(self) -> Integers:
        return np.diff(self.bounds)

    @cached_property
    def chain(self) -> Integers32:
        """[variables]."""
        found: Integers32 = owners(self.bounds)[self.row]
        return found

    def own(self) -> tuple[Views, Views]:
        """Into the rows: of the variables' own scores, and of the factors over one variable."""
        graph, ones = self.graph, np.ones((self.graph.variables, 1), np.int64)
        unary, card = np.flatnonzero(np.diff(graph.start) == 1), graph.card.astype(np.int64)[:, None]
        slot = graph.start[unary]
        var = graph.var[slot]
        factors = Views(self.row[var], graph.base[unary], graph.scale[unary], graph.stride[slot, None], card[var])
        return Views(self.row, graph.first, np.ones(graph.variables), ones, card), factors

    @cached_property
    def tables(self) -> tuple[Views, Integers]:
        """(into the distinct tables, [rows]: the number of each row's)."""
        links = self.graph.with_factors(np.flatnonzero(np.diff(self.graph.start) > 1))
        factor, rows = owners(links.start), self.row[links.var]
        last = np.maximum.reduceat(rows, links.start[:-1]) if len(rows) else rows
        stride, extent = np.zeros((2, self.order + 1, links.factors), np.int64)
        at = (self.order + rows - last[factor]) * links.factors + factor
        extent += self.labels
        stride.reshape(-1)[at], extent.reshape(-1)[at] = links.stride, links.card[links.var]
        alike = _numbered([links.base, links.scale, *stride, *extent])[1]

        by_row, start = np.argsort(last, kind="stable"), offsets(counts := np.bincount(last, minlength=self.bounds[-1]))
        listed = np.zeros((max(counts.max(), 1), len(counts)), np.int64)  # the factors of each row, as a column
        listed[np.arange(len(last)) - start[last[by_row]], last[by_row]] = alike[by_row] + 1
        moving = runs(self.bounds[:-1] + self.order, np.maximum(self.lengths - self.order, 0))
        kind = np.zeros(len(counts), np.int64)
        firsts, kind[moving] = _numbered(list(listed[:, moving]))
        chosen = by_row[runs(start[moving[firsts]], counts[moving[firsts]])]
        scopes = (np.ascontiguousarray(each[:, chosen].T) for each in (stride, extent))
        return Views(kind[last[chosen]], links.base[chosen], links.scale[chosen], *scopes), kind

    @cached_property
    def kinds(self) -> int:
        return int(self.tables[1].max()) + 1 if self.order else 0

    @property
    def repeats(self) -> bool:
        """Whether so many steps share each table that it pays to fill them all beforehand."""
        return self.kinds <= 1 or _REPEATS * self.kinds <= int(self.bounds[-1])

    @property
    def clique(self) -> int:
        return int(self.labels ** (self.order + 1))

    @property
    def entries(self) -> float:
        return float(self.bounds[-1]) * self.clique

    def costs(self) -> Reals:
        """[chains]: the seconds for all marginals."""
        states = self.labels ** max(self.order, 1)
        step = _STEP_SECONDS + _GROUP_SECONDS * states / self.labels + _STATE_SECONDS * states
        filled = (len(self.tables[0].row) + self.kinds) / self.bounds[-1] + (not self.repeats) if self.order else 0
        found: Reals = self.lengths * (step + (_PRODUCT_SECONDS + _ENTRY_SECONDS * filled) * self.clique)
        return found

    @property
    def bytes(self) -> float:
        """The bytes of the rows and the tables, with their beliefs, and of the longest chain's history."""
        each = 2 * self.clique // self.labels + self.clique * (not self.repeats)
        tables = self.clique * (5 * self.kinds + 5 if self.repeats else 2 * self.kinds + 8)
        return 8.0 * (2 * self.labels * int(self.bounds[-1]) + tables + each * int(self.lengths.max() + 32))


def chains(graph: Graph) -> Chains | None:
    """None if no line is found along which the factors are short."""
    line = np.arange(graph.variables, dtype=np.int32)
    order, joined = _band(graph, line)
    if order >= np.diff(graph.start).max(initial=1) or (graph.example[1:] < graph.example[:-1]).any():
        edges, rank = incidence(graph), np.full(graph.variables, -1, np.int32)
        if not _cuthill_mckee(graph.start, graph.var, edges.start, edges.factor, line.copy(), rank):
            return None
        other = _band(graph, rank)
        if other[0] < order or (graph.example[1:] < graph.example[:-1]).any():
            line, (order, joined) = rank, other
    labels = int(graph.card.max(initial=0))
    if not labels or order > _MOST_ORDER or labels ** (order + 1) > _MOST_ENTRIES:
        return None
    firsts, spare = np.append(np.flatnonzero(~joined), graph.variables), max(order - 1, 0)
    row = line + spare * np.cumsum(~joined)[line]
    return Chains(graph, order, labels, row, firsts + spare * np.arange(len(firsts)))


def shared_table(graph: Graph) -> SharedTable | None:
    """The graph in that simpler form, if it has it."""
    found = chains(graph)
    if found is None or found.order > 1 or found.kinds > 1 or (np.diff(found.row) != 1).any():
        return None
    if not np.isin(graph.card, (1, found.labels)).all():
        return None
    states = max(found.labels, 2)
    if not found.order:
        return SharedTable(states, found.bounds, np.zeros((0, states, states), np.int64), np.zeros(0))
    views = found.tables[0]
    addresses = views.base[:, None, None] + np.tensordot(views.stride, np.indices((states, states)), 1)
    return SharedTable(states, found.bounds, addresses, views.scale)


def _numbered(columns: list[Array]) -> tuple[Integers, Integers]:
    """`distinct`, which is slow on a column of reals, though they be all the same."""
    return distinct([np.zeros(len(columns[0]), np.int8), *(each for each in columns if (each != each[:1]).any())])


def _band(graph: Graph, rank: Integers32) -> tuple[int, Flags]:
    """(how far back the factors reach; for each place in the line, whether a factor joins it to those before)."""
    joined = np.zeros(graph.variables, np.bool_)
    return _mark_joins(graph.start, graph.var, rank, joined), joined


@kernel
def _mark_joins(start: Integers, var: Integers32, rank: Integers32, joined: Flags) -> int:
    order = 0
    for f in range(len(start) - 1):
        low = high = rank[var[start[f]]]
        for s in range(start[f] + 1, start[f + 1]):
            low, high = min(low, rank[var[s]]), max(high, rank[var[s]])
        order = max(order, high - low)
        if order > _MOST_ORDER:
            break
        for place in range(low + 1, high + 1):
            joined[place] = True
    return order


@kernel
def _cuthill_mckee(
    start: Integers, var: Integers32, begin: Integers, factor: Integers32, order: Integers32, rank: Integers32
) -> bool:
    """Breadth first, with each variable's new neighbours by rising degree. False as soon as the queue is long."""
    filled = seed = 0
    for head in range(len(order)):
        if head == filled:
            while rank[seed] >= 0:
                seed += 1
            order[filled], rank[seed] = seed, filled
            filled += 1
        fresh = filled
        for f in factor[begin[order[head]] : begin[order[head] + 1]]:
            for u in var[start[f] : start[f + 1]]:
                if rank[u] >= 0:
                    continue
                at, degree = filled, begin[u + 1] - begin[u]
                while at > fresh and begin[order[at - 1] + 1] - begin[order[at - 1]] > degree:
                    order[at] = order[at - 1]
                    rank[order[at]] = at
                    at -= 1
                order[at], rank[u] = u, at
                filled += 1
                if filled - head > 2 * _MOST_ORDER:
                    return False
    return True
