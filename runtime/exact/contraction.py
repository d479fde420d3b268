"""The one operation of exact inference: `out = sum of a * b` over the variables that `out` lacks, in a semiring.

The adjoint of an operand is the same operation on the result's adjoint and the other operand, so it serves both passes.
A table in a workspace follows a header of three numbers:

    level   the table stands for its entries times exp(level); in the two semirings of logarithms, plus level
    peak    its largest entry
    floor   in SUM, its smallest entry above zero. While the floors of two operands have a product well inside the
            range of float64, nothing can underflow; otherwise the step is refused, and the caller turns to LOG_SUM.

The fastest axes of the three tables make a block, which is taken a vector at a time; an odometer walks the others.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Array
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.trees import Tree

SUM, LOG_SUM, MAX = range(3)
LEVEL, PEAK, FLOOR = -3, -2, -1
TINY = 1e-290
WIDTH = 8
splat, load, load_first = simd.width(WIDTH)

CARD, OUT, A, B, DIGIT = range(5)  # columns of `Scratch.axes`: an axis's length, its three strides, its position
_MOST_AXES = 256
_BLOCK = 1024
_DENSE, _CONSTANT, _SCATTERED = range(3)  # how an operand lies along the block


class Scratch(NamedTuple):
    """One thread's room."""

    axes: Array  # int64 [2 * _MOST_AXES, 5]
    offsets: Array  # int32 [3 * row]: for each entry of the block, where it is in a, in b, and before folding
    rows: Array  # float64 [2 * row]


def scratch(most_states: int) -> Scratch:
    row = max(_BLOCK, WIDTH * most_states) + 2 * WIDTH
    return Scratch(np.empty((2 * _MOST_AXES, 5), np.int64), np.empty(3 * row, np.int32), np.zeros(2 * row))


@inline
def merge_axes(tree: Tree, out: int, a: int, b: int, axes: Array) -> int:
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
def _repeat(offsets: Array, at: int, filled: int, length: int, stride: int) -> None:
    """Adds a slower axis to the `filled` offsets from `at` on."""
    for i in range(np.uint64(at), np.uint64(at + filled * (length - 1))):
        offsets[i + np.uint64(filled)] = offsets[i] + stride


@inline
def _fetch(work: Array, at: int, offsets: Array, index: int, j: int, pattern: int) -> Any:
    if pattern == _DENSE:
        return load(work, at + j)
    if pattern == _CONSTANT:
        return splat(work[at])
    return simd.gather(work, at, load(offsets, index + j))


@inline
def _plus(x: Any, y: Any, semiring: int) -> Any:
    if semiring == SUM:
        return x + y
    high = simd.maximum(x, y)
    if semiring == MAX:
        return high
    return high + simd.log(1.0 + simd.exp(simd.minimum(x, y) - simd.maximum(high, -1e308)))


@kernel
def contract(
    tree: Tree, work: Array, room: Scratch, tables: tuple[int, int, int], places: tuple[int, int, int], semiring: int,
    share: tuple[int, int, bool],
) -> tuple[float, float, float]:  # fmt: skip
    """`tables` and `places` are those of (out, a, b). Returns out's header; a floor of 0 is a refusal.

    `share` is (piece, pieces, partial): a piece makes some of out's entries, or if `partial`, some terms of them.
    """
    axes, offsets, rows = room
    at_out, at_a, at_b = places
    piece, pieces, partial = share
    peak_a, peak_b = work[at_a + PEAK], work[at_b + PEAK]
    level = work[at_a + LEVEL] + work[at_b + LEVEL]
    if semiring == SUM:
        zero, norm = 0.0, peak_a * peak_b if min(peak_a, peak_b) > 0 else 1.0
        if work[at_a + FLOOR] * work[at_b + FLOOR] < TINY * max(norm, 1.0):
            return level, 0.0, 0.0
        norm = 1.0 if 1e-4 < norm < 1e4 else norm
        level, norm = level + np.log(norm) if norm != 1.0 else level, 1 / norm
    else:
        zero, norm = -np.inf, -(peak_a + peak_b) if min(peak_a, peak_b) > -np.inf else 0.0
        level -= norm

    count, total = merge_axes(tree, tables[0], tables[1], tables[2], axes), 1
    for n in range(count):
        total *= axes[n, CARD]
    row = len(rows) // 2
    inner, block, kept, in_a, in_b, mixed = 0, 1, 1, 1, 1, False
    while inner < count:
        grown = block * axes[inner, CARD]
        if block >= WIDTH and (grown > _BLOCK or grown * grown > 8 * total):
            break
        mixed = mixed or (axes[inner, OUT] > 0 and kept < block)  # a kept axis is slower than a summed one
        kept *= axes[inner, CARD] if axes[inner, OUT] else 1
        in_a *= axes[inner, CARD] if axes[inner, A] else 1
        in_b *= axes[inner, CARD] if axes[inner, B] else 1
        inner, block = inner + 1, grown
    pattern_a = _DENSE if in_a == block else _CONSTANT if in_a == 1 else _SCATTERED
    pattern_b = _DENSE if in_b == block else _CONSTANT if in_b == 1 else _SCATTERED
    for which in range(3):
        if (pattern_a == _SCATTERED, pattern_b == _SCATTERED, mixed)[which]:
            offsets[which * row], filled = 0, 1
            for summed in range(2 if which == 2 else 1):  # before folding, the kept axes are made the fastest
                within = 1
                for n in range(inner):
                    if which < 2 or (axes[n, OUT] == 0) == summed:
                        stride = within if which == 2 else axes[n, A + which]
                        _repeat(offsets, which * row, filled, axes[n, CARD], stride)
                        filled *= axes[n, CARD]
                    within *= axes[n, CARD]
            simd.store(offsets, which * row + block, splat(np.int32(0)))

    # The odometer turns summed axes fastest, then those along which the larger operand stays where it is.
    larger = A if tree.size[tables[1]] > tree.size[tables[2]] else B
    end, terms = _MOST_AXES, 1
    for kind in range(3):
        for n in range(inner, count):
            if kind == (0 if axes[n, OUT] == 0 else 1 if axes[n, larger] == 0 else 2):
                for column in range(DIGIT):
                    axes[end, column] = axes[n, column]
                terms *= axes[n, CARD] if kind == 0 else 1
                end += 1
    low, high, term = 0, total // block, 0
    if pieces > 1:
        grain = 1 if partial else terms
        low, high = high // grain * piece // pieces * grain, high // grain * (piece + 1) // pieces * grain
        term = low % terms
    rest = low
    for n in range(_MOST_AXES, end):
        digit = rest % axes[n, CARD] if rest else 0
        axes[n, DIGIT], rest = digit, rest // axes[n, CARD] if rest else 0
        at_out, at_a, at_b = at_out + digit * axes[n, OUT], at_a + digit * axes[n, A], at_b + digit * axes[n, B]

    peak, floor, fresh = splat(zero), splat(np.inf), True
    for number in range(low, high):
        for j in range(0, block, WIDTH):
            x, y = _fetch(work, at_a, offsets, 0, j, pattern_a), _fetch(work, at_b, offsets, row, j, pattern_b)
            product = x * y if semiring == SUM else x + y
            simd.store(rows, j, product if fresh else _plus(load(rows, j), product, semiring))
        fresh, term = False, term + 1
        if term == terms or number == high - 1:
            fresh, term, at, length = True, 0, 0, block
            if mixed:
                at = row
                for j in range(0, block, WIDTH):
                    simd.store(rows, row + j, simd.gather(rows, 0, load(offsets, 2 * row + j)))
            layers = block // kept if block > kept else 1
            while layers > 1:
                half = (layers >> 1) * kept
                layers, length = layers - (layers >> 1), length - half
                for j in range(0, half, WIDTH):
                    folded = _plus(load(rows, at + j), load(rows, at + length + j), semiring)
                    simd.store_first(rows, at + j, half - j, folded)
            for j in range(0, kept, WIDTH):
                x = load_first(rows, at + j, kept - j, zero)
                x = x * norm if semiring == SUM else x + norm
                peak, floor = simd.maximum(peak, x), simd.minimum(floor, simd.select(x > 0.0, x, np.inf))
                simd.store_first(work, at_out + j, kept - j, x)
        for n in range(_MOST_AXES, end):
            turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
            axes[n, DIGIT] += turn
            at_out, at_a, at_b = at_out + turn * axes[n, OUT], at_a + turn * axes[n, A], at_b + turn * axes[n, B]
            if turn == 1:
                break
    return level, simd.lane_max(peak), simd.lane_min(floor)
