"""The Hessian of log Z times directions, as the derivative of the beliefs: the product rule on each contraction.

It is the covariance of each entry of theta with the statistic s(y) that a direction gives as a score. Each entry of a
workspace has a row of tangents, one for each direction. After `out = sum of a * b`, whether up the tree or down,

    in SUM       out' = sum of a' * b + a * b'
    in LOG_SUM   out' = sum of exp(a + b - out) * (a' + b')

No belief is divided by, so a state of probability 1e-100 may have a direction of 1e100, as the gradient of a log
marginal does. Differences of beliefs would lose that to rounding. Directions lie in the lanes of a vector.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Integers, Reals
from fgc.base.jit import inline, kernel
from fgc.compiler.analysis.schedule import Subtree
from fgc.compiler.analysis.trees import Tree
from fgc.runtime.exact.contraction import CARD, DIGIT, OUT, SUM, A, B, Scratch, extend, merge_axes, scaling

LANES = 4
_splat, _load, _ = simd.width(LANES)
_TILE, _STREAMS = 64, 8  # positions of a tile or a burst; of a burst whose terms lie far apart
_UNDERFLOW = -745.0  # the least score whose exponential is not 0


class Directions(NamedTuple):
    row: Integers  # for each entry of theta
    along: Reals  # [rows, a multiple of LANES]


class Tangents(NamedTuple):
    """The tangents of one workspace. An entry's row begins at `width` times its place."""

    rows: Reals
    covariances: Reals  # beside the leaves' beliefs
    width: int
    tile: Integers  # [positions, 4], as in `Scratch`
    burst: Integers


def tangents(part: Subtree, most_states: int, width: int) -> Tangents:
    rows, covariances = simd.aligned(int(part.entries) * width, make=np.empty), simd.aligned(part.leaf_end * width)
    return Tangents(rows, covariances, width, *np.empty((2, max(_TILE, most_states), 4), np.int64))


@inline
def _mix(rows: Reals, to: int, p: float, x: int, q: float, y: int, width: int) -> None:
    """Adds p times the row at x, and q times that at y, to the row at `to`."""
    for d in range(0, width, LANES):
        simd.store(rows, to + d, _load(rows, to + d) + p * _load(rows, x + d) + q * _load(rows, y + d))


@inline
def _clear(rows: Reals, at: int, count: int) -> None:
    for d in range(at, at + count, LANES):
        simd.store(rows, d, _splat(0.0))


@inline
def _term(x: float, y: float, norm: float, total: float, semiring: int) -> tuple[float, float]:
    """The slopes of a sum in two entries that make one of its terms."""
    if semiring == SUM:
        return y * norm, x * norm
    share = math.exp(x + y + norm - total) if x + y + norm - total > _UNDERFLOW else 0.0
    return share, share


@inline
def _sweep(
    work: Reals, rows: Reals, width: int, places: tuple[int, int, int], tile: Integers, burst: Integers, norm: float,
    fresh: bool, semiring: int,
) -> None:  # fmt: skip
    """Adds the terms of a burst at each position of a tile."""
    for i in range(len(tile)):
        z, at_a, at_b = places[0] + tile[i, OUT], places[1] + tile[i, A], places[2] + tile[i, B]
        for d in range(0, width, LANES):
            total = _splat(0.0) if fresh else _load(rows, z * width + d)
            for k in range(len(burst)):
                x, y = at_a + burst[k, A], at_b + burst[k, B]
                p, q = _term(work[np.uint64(x)], work[np.uint64(y)], norm, work[np.uint64(z)], semiring)
                total += p * _load(rows, x * width + d) + q * _load(rows, y * width + d)
            simd.store(rows, z * width + d, total)


@kernel
def differentiate(
    tree: Tree, work: Reals, room: Scratch, tangents: Tangents, tables: tuple[int, int, int],
    places: tuple[int, int, int], semiring: int, share: tuple[int, int, bool],
) -> None:  # fmt: skip
    """The tangents of what `contract` has just made, by the same loops without lanes. Pieces must be taken in turn."""
    axes, (rows, _, width, tile, burst) = room.axes, tangents
    (at_out, at_a, at_b), (piece, pieces, _) = places, share
    norm, count = scaling(work, at_a, at_b, semiring)[1], merge_axes(tree, tables[0], tables[1], tables[2], axes)
    for column in range(OUT, DIGIT):
        tile[0, column] = burst[0, column] = 0
    positions, terms, turns, fresh = 1, 1, 1, True
    for n in range(count):
        length = axes[n, CARD]
        if axes[n, OUT] and turns == 1 and positions * length <= len(tile):
            positions = extend(tile, positions, axes, n, 1)
        elif not axes[n, OUT] and terms * length <= (len(burst) if turns == 1 or terms == 1 else _STREAMS):
            terms = extend(burst, terms, axes, n, 1)
        else:
            turns, fresh = turns * length, fresh and axes[n, OUT] > 0
    if piece == 0 and not fresh:
        _clear(rows, at_out * width, int(tree.size[tables[0]]) * width)
    low = rest = turns * piece // pieces
    for n in range(count):
        rest, digit = divmod(rest, axes[n, CARD]) if rest else (0, 0)
        axes[n, DIGIT] = digit
        at_out, at_a, at_b = at_out + digit * axes[n, OUT], at_a + digit * axes[n, A], at_b + digit * axes[n, B]
    for _ in range(low, turns * (piece + 1) // pieces):
        _sweep(work, rows, width, (at_out, at_a, at_b), tile[:positions], burst[:terms], norm, fresh, semiring)
        for n in range(count):
            turn = 1 if axes[n, DIGIT] + 1 < axes[n, CARD] else -axes[n, DIGIT]
            axes[n, DIGIT] += turn
            at_out, at_a, at_b = at_out + turn * axes[n, OUT], at_a + turn * axes[n, A], at_b + turn * axes[n, B]
            if turn == 1:
                break


@kernel
def covary(work: Reals, tangents: Tangents, value: int, adjoint: int, size: int, weight: float, semiring: int) -> None:
    """Before `believe`: adds the derivative of a leaf's belief, times `weight`.

    A leaf's covariances sum to 0. Its likeliest entry takes what the others leave, which is accurate however little.
    """
    rows, covariances, width, _, _ = tangents
    best, peak, total = 0, -np.inf, 0.0
    for i in range(size):
        mass = work[value + i] * work[adjoint + i] if semiring == SUM else work[value + i] + work[adjoint + i]
        best, peak = (i, mass) if mass > peak else (best, peak)
    inverse = 1 / peak if semiring == SUM else 0.0
    whole = (adjoint - 1) * width  # the sum of the products' tangents, in the row of a header
    _clear(rows, whole, width)
    for i in range(size):
        p, q = _term(work[value + i], work[adjoint + i], inverse, peak, semiring)
        total += p * work[value + i] if semiring == SUM else p
        _mix(rows, whole, p, (value + i) * width, q, (adjoint + i) * width, width)
    for i in range(size):
        p, q = _term(work[value + i], work[adjoint + i], inverse, peak, semiring)
        belief = (p * work[value + i] if semiring == SUM else p) / total
        own, other, heavy = (value + i) * width, (adjoint + i) * width, (value + best) * width
        for d in range(0, width if i != best else 0, LANES):
            change = p * _load(rows, own + d) + q * _load(rows, other + d) - belief * _load(rows, whole + d)
            change *= weight / total
            simd.store(covariances, own + d, _load(covariances, own + d) + change)
            simd.store(covariances, heavy + d, _load(covariances, heavy + d) - change)
