"""A sweep of blocked Gibbs: each block is drawn whole, given the rest, by bucket elimination in the lanes.

Each variable v of a block has a table over v and its separator S. Going up,

    table(S, v) = beta * (own(v) + its factors) + its children's messages
    message(S)  = log of the sum over v of exp(table(S, v))

and the table is left holding p(v | S). Going down, v is drawn given its separator's draws, and p(S, v) = p(S) p(v | S)
gives both its children's p(S) and v's marginal given all that is outside the block (Rao-Blackwellisation).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fgc.base.arrays import Bytes, Integers32, Reals, Reals32, Unsigned32
from fgc.base.jit import inline
from fgc.base.simd import LANES, convert, gather, lane_sum, load, log, maximum, select, splat, store
from fgc.runtime.core.factors import signed
from fgc.runtime.mcmc.blocks import (
    AT,
    EDGE,
    INDEX,
    INPUTS,
    MESSAGE,
    REACH,
    SEPARATOR,
    SIZE,
    STEP,
    TABLE,
    VARIABLE,
    Blocks,
)
from fgc.runtime.mcmc.lane_tables import LaneScores, column_of, look_up, states_of
from fgc.runtime.mcmc.site_sweep import draw, exponentiate

_LANE = np.arange(LANES, dtype=np.int32)


@inline
def _add(work: Reals32, at: int, vector: Any) -> None:
    store(work, at * LANES, load(work, at * LANES) + vector)


@inline
def _up(
    scores: LaneScores, plan: Blocks, b: int, states: Bytes, beta: np.float32, floor: np.float32, work: Reals32
) -> None:
    """The block's variables are at state 0 meanwhile, so an edge's column is what the outside contributes."""
    bucket, inputs, tables = plan.buckets[b], plan.inputs, scores.tables
    v, size, table, message = bucket[VARIABLE], signed(bucket[SIZE]), signed(bucket[TABLE]), bucket[MESSAGE]
    count = signed(scores.card[v])
    for k in range(count):
        own = splat(scores.own[scores.first[v] + k] * beta)
        for s in range(size):
            store(work, (table + s * count + k) * LANES, own)
    for i in range(bucket[INPUTS], plan.buckets[b + 1, INPUTS]):
        e, step, reach, index = inputs[i, EDGE], inputs[i, STEP], inputs[i, REACH], plan.places[inputs[i, INDEX] :]
        if not reach:
            for k in range(count):
                at = inputs[i, AT] + k * step
                for s in range(size):
                    _add(work, table + s * count + k, load(work, (at + index[s]) * LANES))
        else:
            column, scale = column_of(tables, e, states), tables.scale[e] * beta
            for k in range(count):
                at = inputs[i, AT] + k * step
                for s in range(size):
                    value = look_up(tables.values, at + index[s], column, reach)
                    _add(work, table + s * count + k, select(value > -np.inf, value, floor) * scale)
    highest = splat(np.float32(-1e37))
    for s in range(size):
        peak, total = exponentiate(work, table + s * count, count, np.float32(1))
        share = 1 / maximum(total, 1)  # the total is 0 where every state is forbidden, and otherwise at least 1
        for at in range(table + s * count, table + (s + 1) * count):
            store(work, at * LANES, load(work, at * LANES) * share)
        store(work, (message + s) * LANES, peak + log(total))
        highest = maximum(peak, highest)
    for s in range(size):
        _add(work, message + s, -highest)


@inline
def _down(
    card: Integers32, plan: Blocks, b: int, states: Bytes, random: Unsigned32, work: Reals32, spare: Reals32
) -> None:
    bucket, row, total = plan.buckets[b], splat(np.int32(0)), splat(np.float32(0))
    v = bucket[VARIABLE]
    for t in range(bucket[SEPARATOR], plan.buckets[b + 1, SEPARATOR]):
        row += states_of(states, plan.separators[t, 0]) * plan.separators[t, 1]
    row = row * (card[v] * LANES) + load(_LANE, 0)
    for k in range(card[v]):
        mass = gather(work, (bucket[TABLE] + k) * LANES, row)
        store(spare, k * LANES, mass)
        total += mass
    store(states, v * LANES, convert(draw(spare, card[v], total, random), states.dtype))


@inline
def _believe(scores: LaneScores, plan: Blocks, b: int, work: Reals32, live: Any, marginals: Reals) -> None:
    """A message's place now holds p(S), but for a root's."""
    bucket, inputs = plan.buckets[b], plan.inputs
    v, size, table, message = bucket[VARIABLE], signed(bucket[SIZE]), signed(bucket[TABLE]), bucket[MESSAGE]
    count = signed(scores.card[v])
    if size == 1:
        store(work, message * LANES, live)
    for k in range(count):
        total = splat(np.float32(0))
        for s in range(size):
            joint = load(work, (table + s * count + k) * LANES) * load(work, (message + s) * LANES)
            joint = select(joint > 1e-18, joint, 0)  # so that no product is subnormal, which is slow
            store(work, (table + s * count + k) * LANES, joint)
            total += joint
        marginals[scores.first[v] + k] += lane_sum(total)
    for i in range(bucket[INPUTS], plan.buckets[b + 1, INPUTS]):
        if not inputs[i, REACH]:
            index = plan.places[inputs[i, INDEX] :]
            for at in range(inputs[i, AT], inputs[i, AT] + index[size - 1] + (count - 1) * inputs[i, STEP] + 1):
                store(work, at * LANES, splat(np.float32(0)))
            for k in range(count):
                at = inputs[i, AT] + k * inputs[i, STEP]
                for s in range(size):
                    _add(work, at + index[s], load(work, (table + s * count + k) * LANES))


@inline
def sweep_blocks(
    scores: LaneScores,
    plan: Blocks,
    sweep: int,
    states: Bytes,
    beta: np.float32,
    floor: np.float32,
    random: Unsigned32,
    work: Reals32,
    live: Any,
    marginals: Reals,
) -> None:
    """`live` is 1 in the lanes that count towards `marginals`, which may be empty."""
    partition = sweep % (len(plan.partitions) - 1)
    for block in range(plan.partitions[partition], plan.partitions[partition + 1]):
        low, high = signed(plan.blocks[block]), signed(plan.blocks[block + 1])
        spare = work[(plan.buckets[high - 1, MESSAGE] + 1) * LANES :]
        for b in range(low, high):
            store(states, plan.buckets[b, VARIABLE] * LANES, convert(splat(0), states.dtype))
        for b in range(low, high):
            _up(scores, plan, b, states, beta, floor, work)
        for b in range(high - 1, low - 1, -1):
            _down(scores.card, plan, b, states, random, work, spare)
            if len(marginals):
                _believe(scores, plan, b, work, live, marginals)
