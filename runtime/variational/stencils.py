"""Mean field's updates for Potts terms on a lattice, with sixteen variables in the lanes.

The variables are laid out colour by colour, and q has a row for each state. If the graph is regular, the neighbours of
sixteen consecutive variables are then a few runs of consecutive variables: one vector each, with a weight for each lane
that is 0 where there is no such link. Any graph can be written so, but it pays only where the runs are few.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Integers, Integers32, Reals32, offsets
from fgc.base.jit import inline, kernel
from fgc.base.simd import LANES, aligned, exp, lane_max, load, maximum, select, splat, store
from fgc.base.team import Team
from fgc.compiler.analysis.edges import POTTS, Split
from fgc.compiler.analysis.forests import colours
from fgc.compiler.analysis.incidence import Incidence
from fgc.compiler.graph import Graph

_LINKS_IN_A_RUN = 4  # on average, for it to pay
_REACH = 50.0
_MOST_COLOURS = 32
_PIECE_VECTORS = 2**16
_VECTOR_SECONDS = 7e-9


class _Runs(NamedTuple):
    """Group g is the places LANES * g..LANES * (g + 1) - 1. The first and last groups are empty margins."""

    variable: Integers32  # [places], or -1
    start: Integers  # [groups + 1]: each group's runs
    source: Integers  # [runs]: the place at which each begins
    lane: Integers  # [links]: LANES * its run + its variable's lane


class Stencil:
    def __init__(self, runs: _Runs, bounds: Integers, around: Incidence, place: Integers, states: int) -> None:
        self._runs, self._factor, self._place, self._states = runs, around.factor, place, states
        self._q, self._own = (aligned(states * len(runs.variable), np.float32) for _ in range(2))
        step = max(_PIECE_VECTORS // states, 1)
        self._stages = [
            [(aligned(LANES * states, np.float32), low, min(low + step, end)) for low in range(begin, end, step)]
            for begin, end in pairwise(bounds.tolist())
        ]

    def load(self, split: Split, q: Reals32) -> None:
        """Takes in scores that it `suits`."""
        self._weight = aligned(LANES * len(self._runs.source), np.float32)
        _lay_out(self._runs, self._factor, self._place, self._states, split, q, self._weight, self._own, self._q)

    def step(self, team: Team) -> float:
        def update(piece: tuple[Reals32, int, int]) -> float:
            return _ascend(self._runs.start, self._runs.source, self._weight, self._own, self._q, *piece)

        change = 0.0
        for pieces in self._stages:
            seconds = _VECTOR_SECONDS * self._states * (pieces[-1][2] - pieces[0][1])
            change = max(change, *team.map(update, pieces, seconds / 4))
        return change

    def read(self, q: Reals32) -> None:
        _read(self._runs.variable, self._place, self._states, self._q, q)


def suits(split: Split, around: Incidence) -> bool:
    """Whether all links are Potts terms, and so mild that exp can take a field with no maximum taken off."""
    strongest = max(split.weight.max(initial=0), -split.weight.min(initial=0))
    return bool(split.kind.max(initial=POTTS) == POTTS and strongest * np.diff(around.start).max(initial=0) < _REACH)


def stencil(graph: Graph, around: Incidence, place: Integers) -> Stencil | None:
    """None unless the graph is regular, and all its variables with a choice have the same number of states."""
    states, free = int(graph.card.max(initial=1)), graph.card > 1
    if not len(around.other) or (free & (graph.card < states)).any():
        return None
    colour = np.where(free, colours(graph, around), -1)
    if colour.max() >= _MOST_COLOURS:
        return None
    members = [np.flatnonzero(colour == number) for number in range(colour.max() + 1)]
    bounds = 1 + offsets(np.array([-(-len(group) // LANES) for group in members]))
    variable = np.full(LANES * (bounds[-1] + 1 | 1), -1, np.int32)  # an odd length keeps rows apart in the cache
    position = np.zeros(graph.variables, np.int64)
    for group, begin in zip(members, LANES * bounds, strict=False):
        variable[begin : begin + len(group)], position[group] = group, np.arange(begin, begin + len(group))
    start, source = (
        np.zeros(len(variable) // LANES + 1, np.int64),
        np.empty(len(around.other) // _LINKS_IN_A_RUN, np.int64),
    )
    runs = _Runs(variable, start, source, np.empty(len(around.other), np.int64))
    count = _find_runs(around, position, np.full(len(variable), -1), runs)
    return None if count < 0 else Stencil(runs._replace(source=source[:count]), bounds, around, place, states)


@kernel
def _find_runs(around: Incidence, position: Integers, latest: Integers, runs: _Runs) -> int:
    """Returns their number, or -1 if there are too many. `latest[place]` is the last run that begins there."""
    count = 0
    for group in range(len(runs.start) - 1):
        first = count
        for lane in range(LANES):
            v = runs.variable[LANES * group + lane]
            for e in range(around.start[v], around.start[v + 1] if v >= 0 else 0):
                begin = position[around.other[e]] - lane
                if latest[begin] < first:
                    if count == len(runs.source):
                        return -1
                    latest[begin], runs.source[count] = count, begin
                    count += 1
                runs.lane[e] = LANES * latest[begin] + lane
        runs.start[group + 1] = count
    return count


@kernel
def _lay_out(
    runs: _Runs,
    factor: Integers32,
    place: Integers,
    states: int,
    split: Split,
    q: Reals32,
    weight: Reals32,
    own: Reals32,
    rows: Reals32,
) -> None:
    """`own` is [groups, states, LANES], with 0 as each variable's largest. An empty lane allows no state."""
    for e in range(len(factor)):
        weight[runs.lane[e]] += split.weight[factor[e]]
    for position, v in enumerate(runs.variable):
        first, peak, lane = place[max(v, 0)], -math.inf, position % LANES
        for k in range(states if v >= 0 else 0):
            peak = max(peak, split.own[np.uint64(first + k)])
        for k in range(states):
            cell, at = np.uint64(first + k), np.uint64((position - lane) * states + LANES * k + lane)
            own[at] = split.own[cell] - peak if peak > -math.inf else -math.inf
            rows[np.uint64(k * len(runs.variable) + position)] = q[cell]


@inline
def _run(source: Integers, weight: Reals32, run: int, last: int) -> tuple[int, Any]:
    return (source[run], load(weight, LANES * run)) if run < last else (0, splat(np.float32(0)))


@kernel
def _ascend(
    start: Integers, source: Integers, weight: Reals32, own: Reals32, q: Reals32, fields: Reals32, low: int, high: int
) -> float:
    """Returns the largest rise of a probability. A variable that has no allowed state is left as it is."""
    states, change = len(fields) // LANES, splat(np.float32(0))
    row = len(q) // states
    for group in range(low, high):
        partial, run, last = own[LANES * group * states :], start[group], start[group + 1]
        mass, whole = splat(np.float32(0)), False
        while not whole:  # four runs at a time stay in registers for all the states
            (a, p), (b, r) = _run(source, weight, run, last), _run(source, weight, run + 1, last)
            (c, s), (d, t) = _run(source, weight, run + 2, last), _run(source, weight, run + 3, last)
            run, whole = run + 4, run + 4 >= last
            for k in range(states):
                field = load(partial, LANES * k) + load(q, k * row + a) * p + load(q, k * row + b) * r
                field += load(q, k * row + c) * s + load(q, k * row + d) * t
                if whole:
                    field = exp(field)
                    mass += field
                store(fields, LANES * k, field)
            partial = fields
        gain = 1 / mass
        for k in range(states):
            old = load(q, k * row + LANES * group)
            fresh = select(mass > 0, load(fields, LANES * k) * gain, old)
            change = maximum(change, fresh - old)
            store(q, k * row + LANES * group, fresh)
    return float(lane_max(change))


@kernel
def _read(variable: Integers32, place: Integers, states: int, rows: Reals32, q: Reals32) -> None:
    for position, v in enumerate(variable):
        for k in range(states if v >= 0 else 0):
            q[place[v] + k] = rows[k * len(variable) + position]
