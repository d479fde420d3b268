"""The cluster move of Swendsen and Wang (1987), for 16 chains.

Each Potts edge whose ends are as it prefers them becomes a bond with probability 1 - exp(-beta * |weight|). Given the
bonds, the clusters that they join are independent. Each adds one shift s to all its states, modulo their number K:

    p(s) is proportional to exp(beta * sum over its v of own[v]((y[v] + s) % K))

A shift keeps equal states equal, and with K = 2 opposite ones opposite. Any other factor pins its variables' clusters.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Bytes, Flags, Integers32, Reals, Reals32, Unsigned32
from fgc.base.jit import inline, kernel
from fgc.base.rng import lane_uniform
from fgc.base.simd import LANES, convert, lane_sum, load, select, store
from fgc.runtime.mcmc.lane_tables import LaneScores

_BITS = np.left_shift(1, np.arange(LANES, dtype=np.int32), dtype=np.int32)


class Clusters(NamedTuple):
    """One thread's workspace, and what is pinned."""

    pinned: Flags  # [variables]
    bit: Integers32  # [LANES]: 1 << lane
    edge: Unsigned32  # [pairs + 1]: those that are a bond in some lane
    lanes: AnyIntegers  # uint16 [pairs + 1]: in which
    bonds: Unsigned32  # [pairs + 1]: the edges that are bonds in one lane
    parent: Unsigned32  # [variables]: a forest in which a parent precedes its child
    shift: Integers32  # [variables]: at a root
    total: Reals  # [sum of card]: at a root, the score of each shift
    uniform: Reals32  # [variables + LANES]


def pinned(scores: LaneScores) -> Flags:
    """[variables]: those in a factor that cannot become a bond."""
    ends, weight = scores.couplings.ends, scores.couplings.pair_weight
    held: Flags = np.diff(scores.tables.start) > 0
    held[ends[(weight < 0) & (scores.card[ends[:, 0]] > 2)]] = True
    return held


def workspace(scores: LaneScores, held: Flags) -> Clusters:
    pairs, variables = len(scores.couplings.ends) + 1, len(scores.card)
    of_edges = np.empty(pairs, np.uint32), np.empty(pairs, np.uint16), np.empty(pairs, np.uint32)
    of_variables = np.empty(variables, np.uint32), np.empty(variables, np.int32), np.empty(scores.first[-1])
    return Clusters(held, _BITS, *of_edges, *of_variables, np.empty(variables + LANES, np.float32))


@inline
def _draw_bonds(scores: LaneScores, work: Clusters, states: Bytes, beta: np.float32, random: Unsigned32) -> int:
    """Fills `edge` and `lanes`, and returns how many they are."""
    ends, weight, bit = scores.couplings.ends, scores.couplings.pair_weight, load(work.bit, 0)
    count, last, chance = 0, np.float32(0), np.float32(0)
    for e in range(len(ends)):
        if weight[e] != last:
            last, chance = weight[e], np.float32(-math.expm1(-beta * abs(weight[e])))
        same = load(states, ends[e, 0] * LANES) == load(states, ends[e, 1] * LANES)
        lanes = lane_sum(select((same if last > 0 else ~same) & (lane_uniform(random) < chance), bit, 0))
        work.edge[count], work.lanes[count] = e, lanes
        count += lanes != 0
    return count


@inline
def _root(parent: Unsigned32, v: int) -> int:
    """The root of v, with path halving.

    It looks two steps up before it tests, since a branch on the depth is seldom foreseen.
    """
    top: int = parent[parent[v]]
    while parent[top] != top:
        parent[v] = top
        v, top = top, parent[parent[top]]
    return top


@inline
def _join(ends: Unsigned32, work: Clusters, count: int, lane: int) -> None:
    """Leaves in `parent` the root of each variable's cluster."""
    parent, bonds = work.parent, np.uint64(0)
    for i in range(np.uint64(count)):
        work.bonds[bonds] = work.edge[i]
        bonds += np.uint64(work.lanes[i] >> lane & 1)
    for v in range(np.uint64(len(parent))):
        parent[v] = v
    for e in work.bonds[:bonds]:
        u, v = ends[e, 0], ends[e, 1]
        a, b = _root(parent, u), _root(parent, v)
        parent[u] = parent[v] = parent[max(a, b)] = min(a, b)
    for v in range(np.uint64(len(parent))):
        parent[v] = parent[parent[v]]


@inline
def _draw_shift(total: Reals, beta: np.float32, uniform: float) -> int:
    """Overwrites `total`."""
    peak, mass = total[0], 0.0
    for score in total:
        peak = max(peak, score)
    for s in range(len(total)):
        mass += 1.0 if total[s] == peak else math.exp(beta * (total[s] - peak))
        total[s] = mass
    shift = 0
    for below in total:
        shift += below <= uniform * mass
    return shift


@kernel
def sweep_clusters(scores: LaneScores, work: Clusters, states: Bytes, beta: np.float32, random: Unsigned32) -> None:
    card, first, own, total = scores.card, scores.first, scores.own, work.total
    count, variables = _draw_bonds(scores, work, states, beta, random), np.uint64(len(card))
    for lane in range(LANES):
        _join(scores.couplings.ends, work, count, lane)
        total[:] = 0
        for v in range(variables):
            at, root, state = first[v], first[work.parent[v]], states[v * np.uint64(LANES) + np.uint64(lane)]
            if card[v] == 2:  # only the difference counts
                gain = np.float64(own[at + np.uint32(1 - state)]) - own[at + np.uint32(state)]
                total[root + np.uint32(1)] += -math.inf if work.pinned[v] else gain
                continue
            for s in range(card[v]):
                k = state + s - card[v] * (state + s >= card[v])
                total[root + s] += -math.inf if s and work.pinned[v] else own[at + k]
        for low in range(0, len(card), LANES):
            store(work.uniform, low, convert(lane_uniform(random), np.float32))
        roots = np.uint64(0)
        for v in range(variables):
            work.shift[roots] = v  # for now, a list of the roots
            roots += np.uint64(work.parent[v] == v)
        for i in range(np.int64(roots) - 1, -1, -1):
            v = work.shift[i]
            work.shift[v] = _draw_shift(total[first[v] : first[v + 1]], beta, work.uniform[i])
        for v in range(variables):
            at = v * np.uint64(LANES) + np.uint64(lane)
            state = states[at] + work.shift[work.parent[v]]
            states[at] = state - card[v] * (state >= card[v])
