"""The kernels that walk a contraction tree: leaves in, up to the root, and down again.

Going down, the adjoint of a table is the sum over everything outside its subtree, so a leaf times its adjoint is
proportional to its belief, whatever scales were applied on the way. A traceback goes down as well: given the states of
a step's result, it picks those of the variables that the step summed over.
"""

from __future__ import annotations

import numpy as np

from fgc.base import rng, simd
from fgc.base.arrays import Integers, Integers32, Reals, Unsigned64
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.arc_consistency import Domains
from fgc.compiler.analysis.schedule import Places
from fgc.compiler.analysis.trees import Leaves, Tree
from fgc.runtime.exact.contraction import (
    CARD,
    DIGIT,
    FLOOR,
    LEVEL,
    MAX,
    OUT,
    PEAK,
    SUM,
    TINY,
    A,
    B,
    Scratch,
    contract,
    merge_axes,
)
from fgc.runtime.exact.covariance import Directions, Tangents, covary, differentiate
from fgc.runtime.exact.shuffle import WIDTH, load, load_first, splat

WHOLE = (0, 1, False)  # the share of a step that one thread does alone


@inline
def addresses(tree: Tree, views: Leaves, domains: Domains, t: int, address: Integers) -> int:
    """Lists the entries of theta that a leaf reads, and returns their number. `domains` is by rank."""
    address[0], filled = views.base[t], 1
    for s in range(tree.start[t + 1] - 1, tree.start[t] - 1, -1):
        rank = tree.scope[s]
        for k in range(tree.card[rank] - 1, -1, -1):
            shift = views.stride[s] * domains.states[domains.begin[rank] + k]
            for i in range(filled):
                address[k * filled + i] = address[i] + shift
        filled *= tree.card[rank]
    return filled


@kernel
def load_leaves(
    tree: Tree, views: Leaves, domains: Domains, leaves: Integers, place: Integers, theta: Reals, work: Reals,
    address: Integers, semiring: int,
) -> None:  # fmt: skip
    for t in leaves:
        at, size = place[t], addresses(tree, views, domains, t, address)
        high, low = -np.inf, np.inf
        for i in range(size):
            score = views.scale[t] * theta[address[i]]
            work[at + i], high, low = score, max(high, score), min(low, score if score > -np.inf else np.inf)
        work[at + LEVEL], work[at + PEAK], work[at + FLOOR] = 0.0, high, 1.0
        if semiring == SUM:
            high = high if high > -np.inf else 0.0
            for i in range(0, size, WIDTH):
                simd.store_first(work, at + i, size - i, simd.exp(load_first(work, at + i, size - i, 0.0) - high))
            work[at + LEVEL], work[at + PEAK], work[at + FLOOR] = high, 1.0, np.exp(low - high)


@kernel
def unload_beliefs(
    tree: Tree, views: Leaves, domains: Domains, leaves: Integers, place: Integers, beliefs: Reals, wanted: int,
    mu: Reals, address: Integers, semiring: int,
) -> None:  # fmt: skip
    """Adds the beliefs of the leaves before `wanted` to mu, in the semiring's sense of adding."""
    for t in leaves:
        for i in range(addresses(tree, views, domains, t, address) if t < wanted else 0):
            belief, at = beliefs[place[t] + i], address[i]
            mu[at] = max(mu[at], belief) if semiring == MAX else mu[at] + views.scale[t] * belief


@kernel
def load_tangents(
    tree: Tree, views: Leaves, domains: Domains, leaves: Integers, place: Integers, directions: Directions, work: Reals,
    rows: Reals, address: Integers, semiring: int,
) -> None:  # fmt: skip
    """Loads the leaves' tangents, after `load_leaves`. A forbidden entry has none, whatever its direction."""
    for t in leaves:
        for i in range(addresses(tree, views, domains, t, address)):
            value, own = work[place[t] + i], directions.along[directions.row[address[i]]]
            slope = views.scale[t] * (value if semiring == SUM else value > -np.inf)
            for d in range(len(own)):
                rows[place[t] + i, d] = slope * own[d] if slope else 0.0


@kernel
def unload_covariances(
    tree: Tree, views: Leaves, domains: Domains, leaves: Integers, place: Integers, covariances: Reals,
    products: Directions, address: Integers,
) -> None:  # fmt: skip
    for t in leaves:
        for i in range(addresses(tree, views, domains, t, address)):
            own = products.along[products.row[address[i]]]
            for d in range(len(own)):
                own[d] += views.scale[t] * covariances[place[t] + i, d]


@inline
def _make(
    tree: Tree, work: Reals, room: Scratch, tangents: Tangents | None, tables: tuple[int, int, int],
    places: tuple[int, int, int], semiring: int,
) -> bool:  # fmt: skip
    """One whole contraction, with its header and any tangents. False if it is refused."""
    at, header = places[0], contract(tree, work, room, tables, places, semiring, WHOLE)
    work[at + LEVEL], work[at + PEAK], work[at + FLOOR] = header
    if tangents is not None:
        differentiate(tree, work, room, tangents, tables, places, semiring, WHOLE)
    return header[2] != 0


@kernel
def upward(
    tree: Tree,
    places: Places,
    work: Reals,
    room: Scratch,
    tangents: Tangents | None,
    steps: Integers,
    semirings: Integers,
) -> bool:
    """Makes the tables `steps`, each in its semiring. False if one is refused."""
    value = places.value
    for t in steps:
        a, b = tree.operands[t, 0], tree.operands[t, 1]
        if not _make(tree, work, room, tangents, (t, a, b), (value[t], value[a], value[b]), semirings[t]):
            return False
    return True


@kernel
def believe(
    work: Reals, tangents: Tangents | None, value: int, adjoint: int, size: int, weight: float, beliefs: Reals,
    semiring: int,
) -> bool:  # fmt: skip
    """Adds a leaf's belief times `weight`; in MAX, `weight` is its best entry. False if the products underflow."""
    if tangents is not None:
        covary(work, tangents, value, adjoint, size, weight, semiring)
    high, total = splat(-np.inf), splat(0.0)
    for i in range(0, 0 if semiring == SUM else size, WIDTH):
        high = simd.maximum(
            high, load_first(work, value + i, size - i, -np.inf) + load_first(work, adjoint + i, size - i, 0.0)
        )
    peak = simd.lane_max(high)
    for i in range(0, size, WIDTH):
        x, y = load_first(work, value + i, size - i, 0.0), load_first(work, adjoint + i, size - i, 0.0)
        if semiring == SUM:
            x = x * y
        else:
            x = load_first(work, value + i, size - i, -np.inf) + y - peak
            x = x + weight if semiring == MAX else simd.exp(x)
        total = total + x
        simd.store_first(beliefs if semiring == MAX else work, (value if semiring == MAX else adjoint) + i, size - i, x)
    if semiring == MAX:
        return True
    norm = simd.lane_sum(total)
    inverse = 1 / norm
    for i in range(0, size, WIDTH):
        x = load(beliefs, value + i) + load(work, adjoint + i) * inverse * weight
        simd.store_first(beliefs, value + i, size - i, x)
    return bool(norm > TINY)


@kernel
def downward(
    tree: Tree, places: Places, work: Reals, room: Scratch, tangents: Tangents | None, steps: Integers, weights: Reals,
    wanted: int, beliefs: Reals, semiring: int,
) -> bool:  # fmt: skip
    """Passes adjoints from `steps`, last first, to their operands, and believes the leaves before `wanted`.

    `weights` lies beside `steps`, and a step is skipped where it is NaN. False if something would underflow.
    """
    value, adjoint, _ = places
    for i in range(len(steps) - 1, -1, -1):
        t = steps[i]
        for side in range(2 if weights[i] == weights[i] else 0):
            a, b = tree.operands[t, side], tree.operands[t, 1 - side]
            leaf, at = tree.operands[a, 0] < 0, adjoint[a]
            if leaf and a >= wanted:
                continue
            if not _make(tree, work, room, tangents, (a, t, b), (at, adjoint[t], value[b]), semiring):
                return False
            if leaf and not believe(work, tangents, value[a], at, int(tree.size[a]), weights[i], beliefs, semiring):
                return False
    return True


@inline
def _terms(work: Reals, at_a: int, at_b: int, axes: Integers, count: int, terms: Reals, semiring: int) -> None:
    """The products that one entry of a step's result sums, with the axes `axes[:count]`."""
    for i in range(len(terms)):
        terms[i] = work[at_a] * work[at_b] if semiring == SUM else work[at_a] + work[at_b]
        for n in range(count):
            turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
            axes[n, DIGIT] += turn
            at_a, at_b = at_a + turn * axes[n, A], at_b + turn * axes[n, B]
            if turn == 1:
                break


@kernel
def trace(
    tree: Tree, place: Integers, work: Reals, axes: Integers, steps: Integers, states: Integers32, lists: Integers,
    terms: Reals, stream: Unsigned64, semiring: int,
) -> None:  # fmt: skip
    """Fills `states[rank, draw]` for the variables that `steps` sum over: the best in MAX, otherwise at random.

    Draws that agree on a step's result share its terms, so they are chained by that entry in `lists` [3, draws].
    """
    draws, half = states.shape[1], len(axes) // 2
    head, link, entry = lists[0], lists[1], lists[2]
    summed = axes[half:]
    for index in range(len(steps) - 1, -1, -1):
        t = steps[index]
        if tree.work[t] == tree.size[t]:
            continue
        a, b = tree.operands[t, 0], tree.operands[t, 1]
        count, hidden, size = merge_axes(tree, t, a, b, axes), 0, 1
        for draw in range(draws):
            head[draw], entry[draw] = -1, 0
        for n in range(count):
            if axes[n, OUT]:
                for draw in range(draws):
                    entry[draw] += axes[n, OUT] * states[axes[n, DIGIT], draw]
            else:
                for column in range(DIGIT):
                    summed[hidden, column] = axes[n, column]
                summed[hidden, OUT], summed[hidden, DIGIT] = axes[n, DIGIT], 0
                hidden, size = hidden + 1, size * axes[n, CARD]
        for draw in range(draws):
            key = entry[draw] if entry[draw] < draws else entry[draw] % draws
            link[draw], head[key] = head[key], draw
        current, best = -1, 0
        for draw in head:
            while draw >= 0:
                if entry[draw] != current:
                    current, at_a, at_b, best = entry[draw], place[a], place[b], 0
                    for n in range(count):
                        state = states[axes[n, DIGIT], draw] if axes[n, OUT] else 0
                        at_a, at_b = at_a + state * axes[n, A], at_b + state * axes[n, B]
                    _terms(work, at_a, at_b, summed, hidden, terms[:size], semiring)
                    for i in range(size):
                        best = i if terms[i] > terms[best] else best
                    peak, total = terms[best], 0.0
                    for i in range(0 if semiring == MAX else size):
                        total += terms[i] if semiring == SUM else np.exp(terms[i] - peak)
                        terms[i] = total
                chosen = best
                if semiring != MAX:  # the first term whose running sum reaches the target; it is never a zero
                    target, chosen, span = rng.uniform(stream, 0) * terms[size - 1], 0, size
                    while span > 1:
                        chosen += (span >> 1) * (terms[chosen + (span >> 1) - 1] < target)
                        span -= span >> 1
                for n in range(hidden - 1):
                    chosen, states[summed[n, OUT], draw] = divmod(chosen, summed[n, CARD])
                states[summed[hidden - 1, OUT], draw] = chosen
                draw = link[draw]
