"""A complete search for the states that hard constraints allow: what a puzzle needs, and local search cannot give.

A cell is one state of one variable. Exactly one cell of each variable is chosen; at most one of those that give the
terms of an `alldiff` the same value; and exactly one if it has as many terms as values. The search branches on the
smallest such set, as Knuth's Algorithm X does. Other requirements are expanded into tables, and each table with zeros
strikes out states of its last open variable (forward checking). The circuit's terms are not looked at.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import (
    AnyIntegers,
    Bytes,
    Flags,
    Integers,
    Integers32,
    Reals,
    Unsigned64,
    distinct,
    offsets,
    owners,
    runs,
)
from fgc.base.jit import inline, kernel
from fgc.base.rng import below, streams
from fgc.base.simd import stopped
from fgc.base.team import Team
from fgc.compiler.analysis.incidence import Incidence, incidence
from fgc.compiler.problem import Problem
from fgc.runtime.global_factors.constraints import alldiffs, one_to_one_terms
from fgc.runtime.global_factors.expansion import Expansion

_SECONDS = 1.5e-9  # for one read


class _Cover(NamedTuple):
    """Set v < variables holds the cells of variable v. The first `exact` sets need a chosen cell."""

    start: Integers  # the cells of set s are cell[start[s]:start[s + 1]]
    cell: Integers
    begin: Integers  # the sets of cell c are sets[begin[c]:begin[c + 1]], its variable first
    sets: Integers
    exact: int


class _Trail(NamedTuple):
    alive: Flags  # [cells]
    size: Integers  # [sets]: its living cells, plus len(alive) once one is chosen
    state: Integers  # [variables], -1 while open
    struck: Integers  # [cells]: the dead cells, in order
    path: Integers  # [variables, 2]: each chosen cell, and how many were dead before it


@inline
def _count(cover: _Cover, size: Integers, cell: int, change: int) -> None:
    for s in cover.sets[cover.begin[cell] : cover.begin[cell + 1]]:
        size[s] += change


@inline
def _strike(cover: _Cover, trail: _Trail, cell: int, dead: int) -> int:
    if not trail.alive[cell]:
        return dead
    trail.alive[cell], trail.struck[dead] = False, cell
    _count(cover, trail.size, cell, -1)
    return dead + 1


@inline
def _check(cover: _Cover, trail: _Trail, views: tuple[AnyIntegers, ...], theta: Reals, f: int, dead: int) -> int:
    """Strikes out the states that factor f forbids, if it has one open variable."""
    start, var, stride, base = views
    at, last, open_slots = base[f], 0, 0
    for s in range(start[f], start[f + 1]):
        if trail.state[var[s]] < 0:
            last, open_slots = s, open_slots + 1
        else:
            at += stride[s] * trail.state[var[s]]
    if open_slots == 1:
        first = cover.start[var[last]]
        for k in range(cover.start[var[last] + 1] - first):
            if theta[at + stride[last] * k] == -np.inf:
                dead = _strike(cover, trail, first + k, dead)
    return dead


@kernel
def _search(
    cover: _Cover,
    trail: _Trail,
    views: tuple[AnyIntegers, ...],
    around: Incidence,
    theta: Reals,
    random: Unsigned64,
    reads: int,
    found: Integers32,
    stop: Bytes,
) -> tuple[int, bool]:
    """Fills rows of `found` until it or the reads run out. Returns (how many, whether those are all that there are)."""
    cells, depth, dead, count = len(trail.alive), 0, 0, 0
    for f in range(len(views[3])):
        dead = _check(cover, trail, views, theta, f, dead)
    while reads > 0 and count < len(found) and not stopped(stop):
        reads -= cover.exact + 200
        least, smallest = cells + 1, 0
        for s in range(cover.exact):
            if trail.size[s] < least:
                least, smallest = trail.size[s], s
        if 0 < least <= cells:
            at, skip = cover.start[smallest], below(random, 0, least)
            while skip or not trail.alive[cover.cell[at]]:
                at, skip = at + 1, skip - trail.alive[cover.cell[at]]
            cell = cover.cell[at]
            v = cover.sets[cover.begin[cell]]
            trail.path[depth, 0], trail.path[depth, 1], trail.state[v] = cell, dead, cell - cover.start[v]
            depth += 1
            _count(cover, trail.size, cell, cells)
            for s in cover.sets[cover.begin[cell] : cover.begin[cell + 1]]:
                for rival in cover.cell[cover.start[s] : cover.start[s + 1]]:
                    dead = dead if rival == cell else _strike(cover, trail, rival, dead)
            for f in around.factor[around.start[v] : around.start[v + 1]]:
                dead = _check(cover, trail, views, theta, f, dead)
            continue
        if least:
            for v in range(found.shape[1]):
                found[count, v] = trail.state[v]
            count += 1
        if not depth:
            return count, True
        depth -= 1
        cell = trail.path[depth, 0]
        while dead > trail.path[depth, 1]:
            dead -= 1
            trail.alive[trail.struck[dead]] = True
            _count(cover, trail.size, trail.struck[dead], 1)
        _count(cover, trail.size, cell, -cells)
        trail.state[cover.sets[cover.begin[cell]]] = -1
        dead = _strike(cover, trail, cell, dead)
    return count, False


class ExactCover:
    """Raises a LimitError if a requirement other than an `alldiff` of single variables is too large to expand."""

    def __init__(self, problem: Problem, memory: float) -> None:
        assert problem.circuit is not None
        circuit, self._variables = problem.circuit, problem.graph.variables
        nodes = alldiffs(circuit)
        simple, terms = one_to_one_terms(circuit, nodes)
        none = circuit.factor[:0]
        rest = replace(circuit, factor=none, address=none, term_origin=none, required=circuit.required[~simple])
        expansion = Expansion(replace(problem, circuit=rest), int(min(memory, 2**62)))
        graph, self._theta = expansion.graph, expansion.theta(problem.theta)
        self._views, self._around = (graph.start, graph.var, graph.stride, graph.base), incidence(graph)

        own = offsets(graph.card)
        first, value = distinct([terms.group, terms.value])
        group = terms.group[first]
        loose = (np.bincount(group) > np.diff(circuit.start)[nodes[simple]])[group]
        rank = np.argsort(np.argsort(loose, kind="stable"))
        sets = np.append(owners(own), graph.variables + rank[value]).astype(np.int64)
        cell = np.append(np.arange(own[-1]), own[terms.var] + terms.state)
        by_set, by_cell = np.argsort(sets, kind="stable"), np.argsort(cell, kind="stable")
        exact = graph.variables + int(np.count_nonzero(~loose))
        self._cover = _Cover(offsets(np.bincount(sets)), cell[by_set], offsets(np.bincount(cell)), sets[by_cell], exact)
        self._alive = self._theta[runs(graph.first, graph.card)] > -np.inf
        self._size = np.bincount(sets, self._alive[cell]).astype(np.int64)

    def search(self, most: int, seconds: float, seed: int, team: Team) -> tuple[Integers32, bool]:
        """(up to `most` allowed states [found, variables], whether there are no others), by a fixed count of work."""
        variables = len(self._around.start) - 1
        state, path = np.full(variables, -1), np.empty((variables, 2), np.int64)
        trail = _Trail(self._alive.copy(), self._size.copy(), state, np.empty(len(self._alive), np.int64), path)
        found = np.empty((most, self._variables), np.int32)
        model = (self._cover, trail, self._views, self._around, self._theta, streams(seed, 1))
        [(count, complete)] = team.map(
            lambda reads: _search(*model, reads, found, team.stop), [int(seconds / _SECONDS)], seconds
        )
        return found[:count], complete
