"""A population of partial assignments that grows by one variable at a time, from the root of a tree of mini-buckets.

With c_r = t_r - m_r the tables that `MiniBuckets` leaves, a partial assignment's log weight is the sum of the c_r of
its variables, and the bound plus that sum bounds all of its completions. A step gives each particle all of its
children, and keeps as many as there is room for:

- at random, each with probability min(1, weight / c) and then a weight of at least c (Fearnhead and Clifford, 2003).
  The last weight is an unbiased estimate of Z / exp(bound);
- or the heaviest, which is beam search. The last weight is a lower bound, and with all that was dropped an upper one.

Variables are taken depth first, and particles that agree on every variable that is still to be read are merged, so
independent branches of the tree cost the sum of their sizes and not the product. Assignments are then drawn backwards
through the merges. Where no bucket below a variable is split, its c_r is its exact conditional, and it is drawn last.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Bytes, Integers, Integers32, Reals, Reals32, Unsigned64
from fgc.base.jit import inline, kernel
from fgc.base.rng import below, uniform
from fgc.base.simd import LANES, exp, lane_max, lane_sum, load_first, maximum, select, splat, stopped, store_first
from fgc.runtime.variational.bucket_passes import BucketTree

_FULL = 0.95  # the search for a threshold ends once it fills this share of the room
_HALVINGS = 40


class Particles(NamedTuple):
    """Variables are ranks. Rows with a step hold the particles as that step left them."""

    states: Integers32  # [variables, room]
    weights: Reals  # [room]: logs
    children: Reals  # [states * room]: child k of particle i is at k * count + i
    shares: Reals  # [states * room]: the children's weights, out of the logarithm
    counts: Integers  # [steps + 1]: the particles before each step
    ancestors: Integers32  # [steps, room]: which child each particle is
    heads: Integers32  # [steps, room]: the particle that it was merged into
    parts: Reals32  # [steps, room]: its part of that one's weight
    spare: Integers32  # [4, room]
    hashes: Integers  # [room]
    slots: Integers32  # [a power of two, at least 2 * room]
    live: Integers  # [variables]: those that a later step reads
    stream: Unsigned64  # [1]


@kernel
def _expand(tree: BucketTree, tables: Reals, people: Particles, variable: int, count: int) -> None:
    """Each child's log weight: its particle's, plus the variable's c_r."""
    address, weights, card = people.spare[0], people.weights, tree.card[variable]
    for r in range(tree.bucket[variable], tree.bucket[variable + 1]):
        for i in range(count):
            address[i] = 0
        for slot in range(tree.start[r] + 1, tree.start[r + 1]):
            radix, states = np.int32(tree.card[tree.scope[slot]]), people.states[tree.scope[slot]]
            for i in range(count):
                address[i] = address[i] * radix + states[i]
        for state in range(card):
            row = tables[tree.table[r] + state * (tree.message[r + 1] - tree.message[r]) :]
            children = people.children[state * count :]
            before = weights if r == tree.bucket[variable] else children
            for i in range(count):
                children[i] = before[i] + row[np.uint32(address[i])]


@inline
def _exponentiate(people: Particles, total: int, shift: float) -> None:
    for i in range(0, total, LANES):
        store_first(people.shares, i, total - i, exp(load_first(people.children, i, total - i, -np.inf) - shift))


@inline
def _split(values: Reals, total: int, threshold: float) -> tuple[float, float]:
    """(how many are above the threshold, the sum of the others)."""
    count, rest = splat(0.0), splat(0.0)
    for i in range(0, total, LANES):
        count += select(load_first(values, i, total - i, -np.inf) > threshold, 1.0, 0.0)
        some = load_first(values, i, total - i, 0.0)
        rest += select(some > threshold, 0.0, some)
    return lane_sum(count), lane_sum(rest)


@inline
def _extremes(values: Reals, total: int) -> tuple[float, float]:
    """The least and the greatest finite value."""
    negated, tops = splat(-np.inf), splat(-np.inf)
    for i in range(0, total, LANES):
        some = load_first(values, i, total - i, -np.inf)
        negated, tops = maximum(negated, select(some > -np.inf, -some, -np.inf)), maximum(tops, some)
    return -lane_max(negated), lane_max(tops)


@inline
def _add(a: float, b: float, best: bool) -> float:
    high, low = max(a, b), min(a, b)
    return high if best or low == -np.inf else high + float(np.log1p(np.exp(low - high)))


@kernel
def _resample(people: Particles, card: int, count: int, ancestors: Integers32) -> int:
    """Pivotal sampling (Deville and Tillé), in the particles' order, so that relatives share out their chances.

    One offset for all, as in systematic resampling, would give particles of equal weight the same state.
    """
    total, room, top = card * count, len(people.weights), _extremes(people.children, card * count)[1]
    _exponentiate(people, total, top)
    threshold = _split(people.shares, total, np.inf)[1] / room
    for _ in range(_HALVINGS):
        sure, rest = _split(people.shares, total, threshold)
        if sure + rest / threshold >= _FULL * room or rest / room < 1e-300:
            break
        threshold = rest / (room - sure)
    kept, held, chance, scale = 0, 0, 0.0, 1 / threshold  # `held` is undecided, with the chance that is left over
    for i in range(count):
        for child in range(i, total, count):
            own = min(people.shares[child] * scale, 1.0)
            if own > 0:
                both, draw = chance + own, uniform(people.stream, 0)
                whole = both >= 1
                swap = draw * (2 - both) < 1 - own if whole else draw * both < own
                if kept < room:
                    ancestors[kept] = held if swap else child
                kept, held, chance = kept + whole, child if swap else held, both - whole
    if kept < room and uniform(people.stream, 0) < chance:
        ancestors[kept], kept = held, kept + 1
    kept, least = min(kept, room), top + np.log(threshold)
    for i in range(kept):
        people.weights[i] = max(people.children[np.uint32(ancestors[i])], least)
    return kept


@kernel
def _keep_heaviest(people: Particles, card: int, count: int, best: bool, ancestors: Integers32) -> tuple[int, float]:
    """Returns the new count, and the total (if `best`, the greatest) log weight of the children that it dropped."""
    children, total, room = people.children, card * count, len(people.weights)
    low = high = -np.inf
    ties = 0
    if _split(children, total, high)[0] > room:
        low, high = _extremes(children, total)
        ties = room
        for _ in range(_HALVINGS):
            above = _split(children, total, (low + high) / 2)[0]
            if above > room:
                low = (low + high) / 2
            else:
                high, ties = (low + high) / 2, room - int(above)
                if above >= _FULL * room:
                    break
    kept = 0
    for i in range(count):
        for child in range(i, total, count):
            tied = ties > 0 and low <= children[child] <= high
            if tied or children[child] > high:
                ancestors[kept], people.weights[kept], children[child] = child, children[child], -np.inf
                kept, ties = kept + 1, ties - tied
    dropped = _extremes(children, total)[1] if high > -np.inf else -np.inf
    if not best and dropped > -np.inf:
        _exponentiate(people, total, dropped)
        dropped += np.log(_split(people.shares, total, np.inf)[1])
    return kept, dropped


@kernel
def _inherit(people: Particles, variable: int, lives: int, before: int, count: int, ancestors: Integers32) -> None:
    """Gives each new particle its own state of the variable, and its parent's of the live ones."""
    parents, copy, own = people.spare[0], people.spare[1], people.states[variable]
    for i in range(count):
        own[i] = int((ancestors[i] + 0.5) / before)
        parents[i] = ancestors[i] - own[i] * before
    for other in people.live[:lives]:
        states = people.states[other]
        for i in range(before):
            copy[i] = states[i]
        for i in range(count):
            states[i] = copy[np.uint32(parents[i])]


@kernel
def _merge(
    people: Particles, keys: Integers, lives: int, count: int, best: bool, heads: Integers32, parts: Reals32
) -> None:
    """Merges particles that agree on the live variables. One is left with all their weight; if `best`, the heaviest."""
    hashes, slots, weights, own = people.hashes, people.slots, people.weights, people.shares
    for i in range(count):
        hashes[i], own[i] = 0, weights[i]
    for variable in people.live[:lives]:
        key, states = keys[variable], people.states[variable]
        for i in range(count):
            hashes[i] += key * states[i]
    mask = len(slots) - 1
    while mask > 8 * count:
        mask >>= 1
    for slot in range(mask + 1):
        slots[slot] = -1
    for i in range(count):
        slot = (hashes[i] >> 32) & mask
        while slots[slot] >= 0 and hashes[slots[slot]] != hashes[i]:
            slot = (slot + 1) & mask
        twin = slots[slot]
        if twin < 0:
            slots[slot] = heads[i] = i
        elif best and weights[i] > weights[twin]:
            slots[slot], weights[twin] = i, -np.inf
        else:
            heads[i], weights[twin], weights[i] = twin, _add(weights[twin], weights[i], best), -np.inf
    if not best:
        for i in range(count):
            parts[i] = 1.0 if own[i] == weights[heads[i]] else np.exp(own[i] - weights[heads[i]])


@kernel
def grow(
    tree: BucketTree,
    tables: Reals,
    route: Integers,
    last: Integers,
    keys: Integers,
    effort: Reals,
    people: Particles,
    beam: bool,
    best: bool,
    stop: Bytes,
) -> tuple[float, float, float]:
    """Takes the variables of `route`, of which v is last read at step `last[v]`.

    Returns the log weight of the one particle that is left; that of all that was dropped, which is 0 if that happened
    at random; and the seconds that it took, if a step takes `effort[step]` for each particle.
    """
    people.weights[0], people.counts[0] = 0.0, 1
    lives, dropped, work = 0, -np.inf, 0.0
    for step, variable in enumerate(route):
        before, card, ancestors = people.counts[step], tree.card[variable], people.ancestors[step]
        _expand(tree, tables, people, variable, before)
        if beam or _split(people.children, card * before, -np.inf)[0] <= len(people.weights):
            count, lost = _keep_heaviest(people, card, before, best, ancestors)
            dropped = _add(dropped, lost, best)
        else:
            count, dropped = _resample(people, card, before, ancestors), 0.0
        if count == 0 or stopped(stop):
            return -np.inf, dropped, work
        had, lives = lives, 0
        for other in people.live[:had]:
            people.live[lives] = other
            lives += last[other] > step
        _inherit(people, variable, lives, before, count, ancestors)
        people.live[lives] = variable
        lives += last[variable] > step
        people.counts[step + 1], people.heads[step, 0] = count, -1
        if lives <= had:
            _merge(people, keys, lives, count, best, people.heads[step], people.parts[step])
        work += (count + LANES) * effort[step]
    return _extremes(people.weights, people.counts[len(route)])[1], dropped, work


@kernel
def _unmerge(people: Particles, draws: int, count: int, heads: Integers32, parts: Reals32) -> None:
    """Shares the draws that stand at a merged particle among its parts, systematically and in a random order."""
    at, first, after, shuffled = people.spare[0], people.spare[1], people.spare[2], people.spare[3]
    waiting, credit = people.children, people.shares
    for i in range(count):
        first[i], waiting[i] = -1, 0.0
    for draw in range(draws):
        other = below(people.stream, 0, draw + 1)
        shuffled[draw] = shuffled[other]
        shuffled[other] = draw
    for draw in shuffled[:draws]:
        after[draw], first[at[draw]] = first[at[draw]], draw
        waiting[at[draw]] += 1
    for i in range(count):
        head = heads[i]
        if first[head] >= 0:
            credit[head] = (uniform(people.stream, 0) if head == i else credit[head]) + parts[i] * waiting[head]
            while credit[head] >= 1 and first[head] >= 0:
                at[first[head]], first[head], credit[head] = i, after[first[head]], credit[head] - 1


@kernel
def trace(route: Integers, people: Particles, draws: int, best: bool) -> None:
    """Fills the first columns of the route's rows of `states`, after `grow` has left a particle."""
    at, survivor = people.spare[0], 0
    while people.weights[survivor] == -np.inf:
        survivor += 1
    for draw in range(draws):
        at[draw] = survivor
    for step in range(len(route) - 1, -1, -1):
        if not best and people.heads[step, 0] >= 0:
            _unmerge(people, draws, people.counts[step + 1], people.heads[step], people.parts[step])
        states, ancestors, before = people.states[route[step]], people.ancestors[step], people.counts[step]
        for draw in range(draws):
            child = ancestors[np.uint32(at[draw])]
            states[draw] = int((child + 0.5) / before)
            at[draw] = child - states[draw] * before


@kernel
def follow(
    tree: BucketTree, tables: Reals, route: Integers, people: Particles, draws: int, best: bool, stop: Bytes
) -> None:
    """Gives each variable in turn its best state, or a state with probability exp(the sum of its c_r).

    By Hölder's inequality those sum to at most 1. With what is left over a draw is rejected, and its weight is -inf.
    """
    for i in range(draws):
        people.weights[i] = 0.0
    for variable in route:
        if stopped(stop):
            return
        card, states, children, shares = tree.card[variable], people.states[variable], people.children, people.shares
        _expand(tree, tables, people, variable, draws)
        if not best:
            _exponentiate(people, card * draws, 0.0)
        for i in range(draws):
            state = 0
            if best:
                for other in range(1, card):
                    state = other if children[other * draws + i] > children[state * draws + i] else state
            else:
                left = uniform(people.stream, 0)
                for other in range(card):
                    left -= shares[other * draws + i]
                    state += left > 0
            states[i] = min(state, card - 1)
            if state == card:
                people.weights[i] = -np.inf
