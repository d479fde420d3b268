"""Allowed states to start from, by backtracking search over the hard constraints.

The search keeps generalised arc consistency, branches on y[v] = k or y[v] != k, tries a preferred state first, and
moves a variable that fails ahead of the decision before it (conflict ordering; Gay, Hartert, Lecoutre and Schaus), so
that it soon returns to a conflict's cause. Connected components are searched one after another.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Bytes, Flags, Integers, Integers32, Reals, offsets
from fgc.base.jit import inline, kernel
from fgc.base.simd import stopped
from fgc.base.team import Team
from fgc.compiler.analysis.components import components
from fgc.compiler.analysis.edges import UNARY, Edges
from fgc.compiler.analysis.incidence import incidence
from fgc.compiler.graph import Graph
from fgc.runtime.core.factor_tables import forbidding
from fgc.runtime.core.factors import signed
from fgc.runtime.core.refusals import impossible

_FOUND, _IMPOSSIBLE, _GAVE_UP = range(3)
_READS = 10_000_000  # of table entries and lists, in the search's failures: a tenth of a second
_HEIGHT, _WAITING, _SPENT, _STAMP = range(4)


class _Constraints(NamedTuple):
    card: Integers32
    start: Integers
    var: Integers32
    stride: Integers
    base: Integers
    theta: Reals
    first: Integers  # [variables + 1]: state k of v is the cell first[v] + k
    edges: Integers  # [variables + 1]: the factors of v are factor[edges[v]:edges[v + 1]]
    factor: Integers32


class _Domains(NamedTuple):
    alive: Flags  # [cells]
    size: Integers32  # [variables]
    trail: Integers  # [cells, 2]: (variable, cell) of each removal
    support: Integers  # [cells]: the stamp of the last revision that supported it
    cursor: Integers  # [variables]: the cell being enumerated
    waiting: Integers32  # [factors]: a stack
    queued: Flags  # [factors]
    counts: Integers  # [4]


def search(
    graph: Graph, theta: Reals, preferred: AnyIntegers, team: Team, reads: int = _READS
) -> tuple[Integers32, Flags]:
    """([chains, variables]: for each row of `preferred`, an allowed state like it; [chains]: found).

    Raises an ImpossibleError if it proves that there is none.
    """
    edges = Edges(graph)
    split = edges.split(theta, potts=False)
    zeros = forbidding(graph.with_factors(edges.shown), theta)[edges.view]
    hard = graph.with_factors(np.flatnonzero((split.kind != UNARY) & zeros))
    around, alive = incidence(hard), split.own > -np.inf
    views = (hard.card, hard.start, hard.var, hard.stride, hard.base)
    constraints = _Constraints(*views, theta, edges.first, around.start, around.factor)
    size = np.diff(offsets(alive)[edges.first]).astype(np.int32)
    component = components(hard)
    order, bounds = np.argsort(component, kind="stable"), offsets(np.bincount(component))
    states = np.array(preferred, np.int32, order="C")

    def one(row: Integers32) -> int:
        cells, variables, factors = len(alive), graph.variables, hard.factors
        lists = (np.empty((cells, 2), np.int64), np.zeros(cells, np.int64), np.empty(variables, np.int64))
        queue = (np.empty(factors, np.int32), np.zeros(factors, bool), np.zeros(4, np.int64))
        domains = _Domains(alive.copy(), size.copy(), *lists, *queue)
        levels = np.empty((variables, 4), np.int64)
        return _search(constraints, domains, order.copy(), bounds, levels, row, reads, stop)

    with team.bounding() as stop:
        outcomes = team.map(one, states[:2]) if size.all() else [_IMPOSSIBLE]
        if _IMPOSSIBLE in outcomes:
            raise impossible()
        hopeful = _GAVE_UP not in outcomes
        outcomes += team.map(lambda row: one(row) if hopeful and not team.late() else _GAVE_UP, states[2:])
    return states, np.array(outcomes) == _FOUND


@inline
def _wake(constraints: _Constraints, domains: _Domains, v: int) -> None:
    domains.counts[_SPENT] += constraints.edges[v + 1] - constraints.edges[v]
    for e in range(constraints.edges[v], constraints.edges[v + 1]):
        f = constraints.factor[e]
        if not domains.queued[f]:
            domains.queued[f], domains.waiting[domains.counts[_WAITING]] = True, f
            domains.counts[_WAITING] += 1


@inline
def _remove(domains: _Domains, v: int, cell: int) -> None:
    height = domains.counts[_HEIGHT]
    domains.alive[cell], domains.trail[height, 0], domains.trail[height, 1] = False, v, cell
    domains.size[v] -= 1
    domains.counts[_HEIGHT] = height + 1


@inline
def _next_alive(alive: Flags, cell: int, end: int) -> int:
    while cell < end and not alive[cell]:
        cell += 1
    return cell


@kernel
def _revise(constraints: _Constraints, domains: _Domains, f: int) -> bool:
    """Removes the states that no allowed entry of f supports. False if it allows none."""
    _, start, var, stride, base, theta, first, _, _ = constraints
    alive, size, _, support, cursor, _, _, counts = domains
    counts[_STAMP] += 1
    stamp, unsupported, possible = counts[_STAMP], 0, False
    for s in range(start[f], start[f + 1]):
        cursor[var[s]] = _next_alive(alive, first[var[s]], first[var[s] + 1])
        unsupported += size[var[s]]
    turned = start[f]
    while unsupported and turned < start[f + 1]:
        at = base[f]
        for s in range(start[f], start[f + 1]):
            at += (cursor[var[s]] - first[var[s]]) * stride[s]
        counts[_SPENT] += 1
        if theta[at] > -np.inf:
            possible = True
            for s in range(start[f], start[f + 1]):
                unsupported -= support[cursor[var[s]]] != stamp
                support[cursor[var[s]]] = stamp
        turned = start[f]
        while turned < start[f + 1]:  # an odometer over the states that are left
            v = var[turned]
            cursor[v] = _next_alive(alive, cursor[v] + 1, first[v + 1])
            if cursor[v] < first[v + 1]:
                break
            cursor[v] = _next_alive(alive, first[v], first[v + 1])
            turned += 1
    for s in range(start[f], start[f + 1] if possible and unsupported else 0):
        u, before = signed(var[s]), size[var[s]]
        for cell in range(first[u], first[u + 1]):
            if alive[cell] and support[cell] != stamp:
                _remove(domains, u, cell)
        if size[u] < before:
            _wake(constraints, domains, u)
    return possible


@kernel
def _propagate(constraints: _Constraints, domains: _Domains, v: int) -> bool:
    _wake(constraints, domains, v)
    consistent = True
    while domains.counts[_WAITING]:
        domains.counts[_WAITING] -= 1
        f = signed(domains.waiting[domains.counts[_WAITING]])
        consistent = consistent and _revise(constraints, domains, f)
        domains.queued[f] = False
    return consistent


@kernel
def _search(
    constraints: _Constraints,
    domains: _Domains,
    order: Integers,
    bounds: Integers,
    levels: Integers,
    row: Integers32,
    reads: int,
    stop: Bytes,
) -> int:
    """`row` holds the preferred states, and at the end those found. A level is (place in order, v, cell, height)."""
    first, alive, size, counts = constraints.first, domains.alive, domains.size, domains.counts
    for v in range(len(row)):
        if not _propagate(constraints, domains, v):
            return _IMPOSSIBLE
    budget = reads + min(64 * counts[_SPENT], 1000 * len(constraints.var))  # wide tables are for the SAT solver
    for part in range(len(bounds) - 1):
        place, depth = bounds[part], 0
        while place < bounds[part + 1]:
            counts[_SPENT] += 1
            if stopped(stop):
                return _GAVE_UP
            v = order[place]
            cell = _next_alive(alive, first[v] + row[v], first[v + 1])
            cell = cell if cell < first[v + 1] else _next_alive(alive, first[v], first[v + 1])
            row[v] = cell - first[v]
            if size[v] == 1:
                place += 1
                continue
            levels[depth, 0], levels[depth, 1], levels[depth, 2], levels[depth, 3] = place, v, cell, counts[_HEIGHT]
            depth += 1
            for other in range(first[v], first[v + 1]):
                if alive[other] and other != cell:
                    _remove(domains, v, other)
            decided = v
            while not _propagate(constraints, domains, decided):
                if depth == 0:
                    return _IMPOSSIBLE
                if counts[_SPENT] > budget or stopped(stop):
                    return _GAVE_UP
                depth -= 1
                while counts[_HEIGHT] > levels[depth, 3]:
                    counts[_HEIGHT] -= 1
                    size[domains.trail[counts[_HEIGHT], 0]] += 1
                    alive[domains.trail[counts[_HEIGHT], 1]] = True
                counts[_SPENT] += place - levels[depth, 0]
                while place > levels[depth, 0]:
                    order[place] = order[place - 1]
                    place -= 1
                order[place], decided = v, levels[depth, 1]
                _remove(domains, decided, levels[depth, 2])
    return _FOUND
