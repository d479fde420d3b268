"""A sweep of single-variable Gibbs updates: y[v] is drawn from p(y[v] | the rest), proportional to exp(beta * score).

The conditional itself is added to the marginals, in place of the draw (Rao-Blackwellisation).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fgc.base.arrays import Bytes, Reals, Reals32, Unsigned32
from fgc.base.jit import inline
from fgc.base.rng import lane_uniform
from fgc.base.simd import LANES, convert, exp, fold, lane_sum, load, maximum, prefetch, select, splat, store
from fgc.runtime.mcmc.lane_tables import AHEAD, LaneScores, Sites, Spins, column_of, look_up

SPARE = LANES  # vectors of workspace besides one for each state


@inline
def _conditional(scores: LaneScores, v: int, states: Bytes, floor: np.float32, work: Reals32) -> None:
    """Writes the score of each state of v, given the rest, to `work`."""
    card, first, own, couplings, tables = scores
    for k in range(0, card[v], 4):
        at = first[v] + k
        a, b, c, d = splat(own[at]), splat(own[at + 1]), splat(own[at + 2]), splat(own[at + 3])
        for e in range(couplings.start[v], couplings.start[v + 1]):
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
def exponentiate(work: Reals32, at: int, count: int, beta: np.float32) -> tuple[Any, Any]:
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
def draw(masses: Reals32, count: int, total: Any, random: Unsigned32) -> Any:
    """Counts the running sums that are below a random target. A state of no mass adds nothing, so is never drawn."""
    target, below, state = lane_uniform(random) * total, splat(np.float32(0)), splat(np.int32(0))
    for k in range(count - 1):
        below += load(masses, k * LANES)
        state = select(below <= target, state + 1, state)
    return state


@inline
def _sweep_spins(
    spins: Spins, states: Bytes, beta: np.float32, random: Unsigned32, work: Reals32, live: Any, ones: Reals
) -> None:
    """Sweeps the spins.

    Unless `ones` is empty, adds p(y = 1) to each spin's entry, 16 spins at a time, and the lanes to its last.
    """
    for low in range(0, len(spins.var), LANES):
        for i in range(np.uint64(low), np.uint64(min(low + LANES, len(spins.var)))):
            gap = splat(spins.bias[i])
            for e in range(spins.start[i], spins.start[i + np.uint64(1)]):
                prefetch(states, spins.other[e + np.uint64(AHEAD)] * LANES)
                gap = select(load(states, spins.other[e] * LANES) == 0, gap, gap + spins.weight[e])
            odds = exp(gap * beta)
            store(states, spins.var[i] * LANES, convert(lane_uniform(random) * (odds + 1) < odds, states.dtype))
            store(work, (np.int64(i) - low) * LANES, odds)
        if len(ones):
            for k in range(LANES // 2):
                x, y = load(work, 2 * k * LANES), load(work, (2 * k + 1) * LANES)
                store(work, k * LANES, fold(x / (x + 1) * live, y / (y + 1) * live))
            for k in range(LANES // 2 - 1):
                pair = fold(load(work, 2 * k * LANES), load(work, (2 * k + 1) * LANES))
                store(work, (LANES // 2 + k) * LANES, pair)
            store(ones, low, load(ones, low) + convert(load(work, (LANES - 2) * LANES), np.float64))
    if len(ones):
        ones[-1] += lane_sum(live)


@inline
def sweep_sites(
    scores: LaneScores,
    sites: Sites,
    states: Bytes,
    beta: np.float32,
    floor: np.float32,
    random: Unsigned32,
    work: Reals32,
    live: Any,
    marginals: Reals,
) -> None:
    """`live` is 1 in the lanes that count towards `marginals`, which is `Layout.new_sums()` or empty."""
    card = scores.card
    _sweep_spins(sites.spins, states, beta, random, work, live, marginals[scores.first[-1] :])
    for v in sites.others:
        _conditional(scores, v, states, floor, work)
        total = exponentiate(work, 0, card[v], beta)[1]
        store(states, v * LANES, convert(draw(work, card[v], total, random), states.dtype))
        if len(marginals):
            share = live / total
            for k in range(card[v]):
                marginals[scores.first[v] + k] += lane_sum(load(work, k * LANES) * share)
