"""A sweep of single-variable Gibbs updates: y[v] is drawn from p(y[v] | the rest), proportional to exp(beta * score).

The conditional itself is added to the marginals, in place of the draw (Rao-Blackwellisation).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fgc.base.arrays import Array
from fgc.base.jit import inline
from fgc.base.rng import lane_uniform
from fgc.base.simd import LANES, convert, exp, lane_sum, load, maximum, select, splat, store
from fgc.runtime.sampling.scores import Scores, column_of, look_up

SPARE_STATES = 3  # Potts edges are summed for four states at a time, past the last


@inline
def _conditional(scores: Scores, v: int, states: Array, floor: np.float32, work: Array) -> None:
    """Writes the score of each state of v, given the rest, to `work`."""
    card, first, own, couplings, tables = scores
    for k in range(0, card[v], 4):
        at = np.uint64(first[v] + k)
        a, b = splat(own[at]), splat(own[at + np.uint64(1)])
        c, d = splat(own[at + np.uint64(2)]), splat(own[at + np.uint64(3)])
        for e in range(np.uint64(couplings.start[v]), np.uint64(couplings.start[v + 1])):
            other, weight = load(states, couplings.other[e] * LANES) - k, couplings.weight[e]
            a, b = select(other == 0, a + weight, a), select(other == 1, b + weight, b)
            c, d = select(other == 2, c + weight, c), select(other == 3, d + weight, d)
        store(work, k * LANES, a)
        store(work, (k + 1) * LANES, b)
        store(work, (k + 2) * LANES, c)
        store(work, (k + 3) * LANES, d)
    for e in range(tables.start[v], tables.start[v + 1]):
        column, at, span, scale = column_of(tables, e, states), tables.at[e], tables.span[e], tables.scale[e]
        for k in range(card[v]):
            value = look_up(tables.values, at + k * span, column, span)
            store(work, k * LANES, load(work, k * LANES) + select(value > -np.inf, value, floor) * scale)


@inline
def exponentiate(work: Array, at: int, count: int, beta: np.float32) -> tuple[Any, Any]:
    """Replaces `count` vectors of scores by exp(beta * (score - peak)). Returns (peak, their sum)."""
    peak, total = splat(np.float32(-1e37)), splat(np.float32(0))
    for k in range(at, at + count):
        peak = maximum(load(work, k * LANES), peak)
    for k in range(at, at + count):
        mass = exp((load(work, k * LANES) - peak) * beta)
        store(work, k * LANES, mass)
        total += mass
    return peak, total


@inline
def draw(masses: Array, count: int, total: Any, random: Array) -> Any:
    """Counts the running sums that are below a random target. A state of no mass adds nothing, so is never drawn."""
    target, below, state = lane_uniform(random) * total, splat(np.float32(0)), splat(np.int32(0))
    for k in range(count - 1):
        below += load(masses, k * LANES)
        state = select(below <= target, state + 1, state)
    return state


@inline
def sweep_sites(
    scores: Scores,
    order: Array,
    states: Array,
    beta: np.float32,
    floor: np.float32,
    random: Array,
    work: Array,
    live: Any,
    marginals: Array,
) -> None:
    """`live` is 1 in the lanes that count towards `marginals`, which may be empty."""
    card, first, own, couplings, tables = scores
    counted = lane_sum(live)
    for i in range(len(order)):
        v = np.int64(np.uint32(order[i]))
        at = np.uint64(first[v])
        if card[v] == 2 and tables.start[v] == tables.start[v + 1]:
            gap = splat(own[at + np.uint64(1)] - own[at])
            for e in range(np.uint64(couplings.start[v]), np.uint64(couplings.start[v + 1])):
                weight = couplings.weight[e]
                gap += select(load(states, couplings.other[e] * LANES) == 0, -weight, weight)
            odds = exp(gap * beta)
            store(states, v * LANES, convert(lane_uniform(random) * (odds + 1) < odds, states.dtype))
            if len(marginals):
                ones = lane_sum(odds / (odds + 1) * live)
                marginals[at] += counted - ones
                marginals[at + np.uint64(1)] += ones
            continue
        _conditional(scores, v, states, floor, work)
        total = exponentiate(work, 0, card[v], beta)[1]
        store(states, v * LANES, convert(draw(work, card[v], total, random), states.dtype))
        if len(marginals):
            share = live / total
            for k in range(card[v]):
                marginals[at + np.uint64(k)] += lane_sum(load(work, k * LANES) * share)
