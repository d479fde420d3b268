"""The one operation of exact inference: `out = sum of a * b` over the variables that `out` lacks, in a semiring.

The adjoint of an operand is the same operation on the result's adjoint and the other operand, so it serves both passes.
A table in a workspace follows a header of three numbers:

    level   the table stands for its entries times exp(level); in the two semirings of logarithms, plus level
    peak    its largest entry
    floor   in SUM, its smallest entry above zero. While the floors of two operands have a product well inside the
            range of float64, nothing can underflow; otherwise the step is refused, and the caller turns to LOG_SUM.

The axes of the three tables are dealt out, fastest first, to four nested loops:

    lanes      as many as fit one vector. An operand's entries for them are adjacent, so a load and a shuffle fetch them
    burst      summed axes, added up in a register
    tile       kept axes, each position with a vector of partial sums
    odometer   the rest
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Integers, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.trees import Tree
from fgc.runtime.exact.shuffle import WIDTH, load, shuffle, splat

SUM, LOG_SUM, MAX = range(3)
LEVEL, PEAK, FLOOR = -3, -2, -1
TINY = 1e-290

CARD, OUT, A, B, DIGIT = range(5)  # columns of `Scratch.axes`: an axis's length, its three strides, its position
_VALID = CARD  # a tile or burst has the same columns: how many lanes count, and three offsets
_MOST_AXES = 128
_TILE, _BURST, _STREAMS, _ENOUGH = 64, 32, 8, 128  # in vectors; more streams of one stride would share a cache set


class Scratch(NamedTuple):
    """One thread's room."""

    axes: Integers  # [2 * _MOST_AXES, 5]: all axes, then those of the odometer
    lanes: Integers  # [4 * WIDTH]: 0..WIDTH - 1; the shuffle that makes kept axes fastest; those of a and b
    tile: Integers  # [positions, 4]
    burst: Integers  # [positions, 4]
    sums: Reals  # [positions * WIDTH]


def scratch(most_states: int) -> Scratch:
    positions = max(_TILE, most_states // 2 + 1)
    tile, burst = np.empty((2, positions, 4), np.int64)
    return Scratch(
        np.empty((2 * _MOST_AXES, 5), np.int64), np.arange(4 * WIDTH), tile, burst, np.empty(positions * WIDTH)
    )


@inline
def merge_axes(tree: Tree, out: int, a: int, b: int, axes: Integers) -> int:
    """Lists the variables of three tables, fastest first, with each one's rank as its digit. Returns their number."""
    card, start, scope = tree.card, tree.start, tree.scope
    i, j, k, count = start[out + 1], start[a + 1], start[b + 1], 0
    in_out, in_a, in_b = 1, 1, 1
    while True:
        x = scope[i - 1] if i > start[out] else -1
        y = scope[j - 1] if j > start[a] else -1
        z = scope[k - 1] if k > start[b] else -1
        rank = max(x, max(y, z))
        if rank < 0:
            return count
        length = card[rank]
        axes[count, CARD], axes[count, DIGIT] = length, rank
        axes[count, OUT], axes[count, A], axes[count, B] = in_out * (x == rank), in_a * (y == rank), in_b * (z == rank)
        if x == rank:
            i, in_out = i - 1, in_out * length
        if y == rank:
            j, in_a = j - 1, in_a * length
        if z == rank:
            k, in_b = k - 1, in_b * length
        count += length > 1


@inline
def _repeat(lanes: Integers, column: int, filled: int, length: int, stride: int) -> None:
    """Adds a slower axis to the first `filled` lanes of a shuffle."""
    for i in range(column * WIDTH, column * WIDTH + filled * (length - 1)):
        lanes[i + filled] = lanes[i] + stride


@inline
def _deal_lanes(axes: Integers, count: int, lanes: Integers) -> tuple[int, int, int, int]:
    """Fills the lanes with whole axes and a chunk of the next. Returns (whole axes, chunk, lanes used, lanes kept)."""
    whole, used, kept = 0, 1, 1
    while whole < count and used * axes[whole, CARD] <= WIDTH:
        whole, used = whole + 1, used * axes[whole, CARD]
    chunk = (8, 4, 2, 2, 1, 1, 1, 1)[used - 1] if whole < count else 1
    lanes[OUT * WIDTH] = lanes[A * WIDTH] = lanes[B * WIDTH] = 0
    for summed in range(2):
        filled, used = kept, 1
        for n in range(whole + (chunk > 1)):
            length = axes[n, CARD] if n < whole else chunk
            if (axes[n, OUT] == 0) == summed:
                _repeat(lanes, OUT, filled, length, used)
                filled *= length
            _repeat(lanes, A + summed, used, length, axes[n, A + summed])
            used *= length
        kept = kept if summed else filled
    return whole, chunk, used, kept


@inline
def extend(loop: Integers, filled: int, axes: Integers, n: int, chunk: int) -> int:
    """Adds axis n, a chunk at a time, as the slowest of a tile or burst. Returns the new number of positions."""
    end = filled
    for state in range(chunk, axes[n, CARD], chunk):
        for i in range(filled):
            loop[end, _VALID] = loop[i, _VALID]
            for column in range(OUT, DIGIT):
                loop[end, column] = loop[i, column] + state * axes[n, column]
            end += 1
    if chunk > 1:
        loop[end - 1, _VALID] = loop[0, _VALID] // chunk * (axes[n, CARD] - (end - 1) * chunk)
    axes[n, CARD] = 1
    return end


@kernel
def _deal(tree: Tree, room: Scratch, tables: tuple[int, int, int]) -> tuple[int, int, int, int, int, int, int]:
    """Returns lanes used and kept, the lengths of tile and burst, and the odometer's end, turns and summed turns."""
    axes, lanes, tile, burst, _ = room
    count = merge_axes(tree, tables[0], tables[1], tables[2], axes)
    whole, chunk, used, kept = _deal_lanes(axes, count, lanes)
    for column in range(OUT, DIGIT):
        tile[0, column] = burst[0, column] = 0
    tile[0, _VALID], burst[0, _VALID] = kept, used
    positions, terms, near = 1, 1, True
    for n in range(whole, count):
        length, step = axes[n, CARD], chunk if n == whole else 1
        near = near and positions * terms < _ENOUGH
        if axes[n, OUT]:
            if step > 1 or (near and positions * length <= _TILE):
                positions = extend(tile, positions, axes, n, step)
        elif step > 1 or terms * length <= (_BURST if near or terms == 1 else _STREAMS):
            terms = extend(burst, terms, axes, n, step)
    # The odometer turns summed axes fastest, then those along which the larger operand stays where it is.
    larger = A if tree.size[tables[1]] > tree.size[tables[2]] else B
    end, turns, summed = _MOST_AXES, 1, 1
    for kind in range(3):
        for n in range(whole, count):
            if axes[n, CARD] > 1 and kind == (0 if axes[n, OUT] == 0 else 1 if axes[n, larger] == 0 else 2):
                for column in range(DIGIT):
                    axes[end, column] = axes[n, column]
                end, turns = end + 1, turns * axes[n, CARD]
        summed = summed if kind else turns
    return used, kept, positions, terms, end, turns, summed


@inline
def _factors(work: Reals, at_a: int, at_b: int, burst: Integers, k: int, shuffles: Any) -> tuple[Any, Any, Any]:
    """Term k of a burst: the entries of a, those of b, and the mask of the lanes that count."""
    numbers, in_a, in_b = shuffles
    x, y = load(work, at_a + burst[k, A]), load(work, at_b + burst[k, B])
    return shuffle(x, in_a), shuffle(y, in_b), numbers < burst[k, _VALID]


@inline
def _add_burst(
    total: Any, work: Reals, at_a: int, at_b: int, burst: Integers, terms: int, shuffles: Any, semiring: int
) -> Any:
    if semiring == SUM:
        for k in range(terms):
            x, y, valid = _factors(work, at_a, at_b, burst, k, shuffles)
            total = simd.select(valid, total + x * y, total)
        return total
    high = total
    for k in range(terms):
        x, y, valid = _factors(work, at_a, at_b, burst, k, shuffles)
        high = simd.select(valid, simd.maximum(high, x + y), high)
    if semiring == MAX:
        return high
    shift = simd.maximum(high, -1e308)
    total = simd.exp(total - shift) if simd.any_lane(total > -np.inf) else splat(0.0)
    for k in range(terms):
        x, y, valid = _factors(work, at_a, at_b, burst, k, shuffles)
        total = simd.select(valid, total + simd.exp(x + y - shift), total)
    return high + simd.log(total)


@inline
def _fold(total: Any, layers: int, kept: int, numbers: Any, semiring: int) -> Any:
    """Adds up `layers` runs of `kept` lanes into the first."""
    while layers > 1:
        half = layers >> 1
        layers -= half
        other = shuffle(total, numbers + layers * kept)
        folded = total + other if semiring == SUM else simd.maximum(total, other)
        if semiring == LOG_SUM:
            folded = folded + simd.log(1.0 + simd.exp(simd.minimum(total, other) - simd.maximum(folded, -1e308)))
        total = simd.select(numbers < half * kept, folded, total)
    return total


@inline
def scaling(work: Reals, at_a: int, at_b: int, semiring: int) -> tuple[float, float]:
    """(the level of a step's result; what its entries are multiplied by, in the semiring's sense)."""
    peak_a, peak_b, level = work[at_a + PEAK], work[at_b + PEAK], work[at_a + LEVEL] + work[at_b + LEVEL]
    if semiring == SUM:
        peak = peak_a * peak_b
        return (level, 1.0) if 1e-4 < peak < 1e4 or peak == 0 else (level + np.log(peak), 1 / peak)
    peak = peak_a + peak_b if min(peak_a, peak_b) > -np.inf else 0.0
    return level + peak, -peak


@kernel
def contract(
    tree: Tree, work: Reals, room: Scratch, tables: tuple[int, int, int], places: tuple[int, int, int], semiring: int,
    share: tuple[int, int, bool],
) -> tuple[float, float, float]:  # fmt: skip
    """`tables` and `places` are those of (out, a, b). Returns out's header; a floor of 0 is a refusal.

    `share` is (piece, pieces, partial): a piece makes some of out's entries, or if `partial`, some terms of them.
    """
    axes, lanes, tile, burst, sums = room
    at_out, at_a, at_b = places
    piece, pieces, partial = share
    level, norm = scaling(work, at_a, at_b, semiring)
    zero = 0.0 if semiring == SUM else -np.inf
    if semiring == SUM and work[at_a + FLOOR] * work[at_b + FLOOR] * min(norm, 1.0) < TINY:
        return level, 0.0, 0.0

    used, kept, positions, terms, end, high, summed = _deal(tree, room, tables)
    numbers, regroup, layers = load(lanes, 0), load(lanes, OUT * WIDTH), used // kept
    shuffles = (numbers, load(lanes, A * WIDTH), load(lanes, B * WIDTH))
    low, term = 0, 0
    if pieces > 1:
        grain = 1 if partial else summed
        low, high = high // grain * piece // pieces * grain, high // grain * (piece + 1) // pieces * grain
        term = low % summed
    rest = low
    for n in range(_MOST_AXES, end):
        rest, digit = divmod(rest, axes[n, CARD]) if rest else (0, 0)
        axes[n, DIGIT] = digit
        at_out, at_a, at_b = at_out + digit * axes[n, OUT], at_a + digit * axes[n, A], at_b + digit * axes[n, B]

    peak, floor, fresh = splat(zero), splat(np.inf), True
    for number in range(low, high):
        term += 1
        done = term == summed or number == high - 1
        for i in range(positions):
            total = splat(zero) if fresh else load(sums, i * WIDTH)
            total = _add_burst(total, work, at_a + tile[i, A], at_b + tile[i, B], burst, terms, shuffles, semiring)
            if not done:
                simd.store(sums, i * WIDTH, total)
                continue
            if layers > 1:
                total = _fold(shuffle(total, regroup), layers, kept, numbers, semiring)
            total = simd.select(numbers < tile[i, _VALID], total * norm if semiring == SUM else total + norm, zero)
            peak, floor = simd.maximum(peak, total), simd.select(total > 0.0, simd.minimum(floor, total), floor)
            simd.store_first(work, at_out + tile[i, OUT], tile[i, _VALID], total)
        fresh, term = done, 0 if done else term
        for n in range(_MOST_AXES, end):
            turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
            axes[n, DIGIT] += turn
            at_out, at_a, at_b = at_out + turn * axes[n, OUT], at_a + turn * axes[n, A], at_b + turn * axes[n, B]
            if turn == 1:
                break
    return level, simd.lane_max(peak), simd.lane_min(floor)
