"""The limited-memory BFGS estimate of an inverse Hessian, from the last pairs s = change of x, y = change of gradient.

With R the upper triangle of S'Y and D its diagonal, the two-loop recursion is (Byrd, Nocedal and Schnabel)

    H g = gamma (g - Y alpha) + S beta,    R alpha = S'g,    R'beta = D alpha + gamma (Y'Y alpha - Y'g),

so a direction takes two passes over the pairs. They are kept in float32, and all arithmetic is float64.
"""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Integers, Reals, Reals32
from fgc.base.jit import kernel
from fgc.base.simd import LANES
from fgc.base.team import Team

_PAIRS = 10
_BLOCK = 2**10  # entries of a vector that stay in cache while every pair meets them
_SPAN = 2**17  # entries of one piece of work
_SECONDS_PER_ENTRY = 2e-10


class Curvature:
    """The first guess at the inverse Hessian is a multiple of `scale**2`."""

    def __init__(self, scale: Reals, team: Team) -> None:
        self._scale, self._team, size = scale, team, -(-len(scale) // LANES) * LANES
        self._pairs = np.zeros((2 * _PAIRS, size), np.float32)  # s, y, s, y, ...
        self._work = np.zeros(size)
        self._spans = [(first, min(first + _SPAN, size)) for first in range(0, size, _SPAN)]
        self._sy, self._yy = np.zeros((2, _PAIRS, _PAIRS))
        self.order: deque[int] = deque()  # of the pairs, from the oldest

    def add(self, s: Reals, y: Reals) -> None:
        """`direction` must follow it before the next is added."""
        new = self.order.popleft() if len(self.order) == _PAIRS else len(self.order)
        self.order.append(new)
        with np.errstate(over="ignore"):
            np.divide(s, self._scale, out=self._pairs[2 * new, : len(s)])
            np.multiply(y, self._scale, out=self._pairs[2 * new + 1, : len(y)])

    def direction(self, slope: Reals) -> Reals:
        """Minus the inverse Hessian times the slope. Without pairs that it can use, a step of length 1."""
        scaled = np.multiply(slope, self._scale, out=self._work[: len(slope)])
        pairs, work = self._pairs[: 2 * len(self.order)], self._work
        seconds = pairs.size * _SECONDS_PER_ENTRY
        if self.order:
            sums = np.zeros((len(self._spans), len(pairs), 2))
            newest = pairs[2 * self.order[-1] + 1]
            self._team.map(
                lambda k: _products(pairs, newest, work, *self._spans[k], sums[k]), range(len(sums)), seconds
            )
            amounts, order = np.empty(len(pairs)), np.array(self.order)
            if (gamma := _amounts(sums.sum(axis=0), order, self._sy, self._yy, amounts)) > 0:
                self._team.map(lambda span: _combine(pairs, amounts, -gamma, work, *span), self._spans, seconds)
                return np.multiply(scaled, self._scale)
            self.order.clear()
        scaled /= abs(scaled).max()
        first: Reals = scaled * self._scale / -math.sqrt(np.einsum("i,i", scaled, scaled))
        return first


@kernel
def _amounts(products: Reals, order: Integers, sy: Reals, yy: Reals, amounts: Reals) -> float:
    """Writes how much of each s and y the direction has, from their products with the newest y and with the slope.

    Returns gamma, which is not above 0 if the pairs cannot be used.
    """
    new, total = order[-1], 0.0
    for i in range(len(order)):
        sy[i, new], yy[i, new], yy[new, i] = products[2 * i, 0], products[2 * i + 1, 0], products[2 * i + 1, 0]
    gamma, beta, alpha = sy[new, new] / yy[new, new], amounts[0::2], amounts[1::2]
    for k in range(len(order) - 1, -1, -1):
        i, rest = order[k], products[2 * order[k], 1]
        for j in order[k + 1 :]:
            rest -= sy[i, j] * alpha[j]
        alpha[i] = rest / sy[i, i]
    for k, i in enumerate(order):
        rest = sy[i, i] * alpha[i] - gamma * products[2 * i + 1, 1]
        for m, j in enumerate(order):
            rest += gamma * yy[i, j] * alpha[j] - (sy[j, i] * beta[j] if m < k else 0.0)
        beta[i] = rest / sy[i, i]
    for i in order:
        beta[i], alpha[i] = -beta[i], gamma * alpha[i]
        total += beta[i] + alpha[i]
    return float(gamma) if abs(total + gamma) < np.inf else 0.0


@kernel
def _products(pairs: Reals32, newest: Reals32, slope: Reals, first: int, last: int, sums: Reals) -> None:
    """sums[row] += (pairs[row] @ newest, pairs[row] @ slope), within the span."""
    for block in range(first, last, _BLOCK):
        for row in range(len(pairs)):
            vector = pairs[row]
            with_newest = with_slope = simd.splat(0.0)
            for k in range(block, min(block + _BLOCK, last), LANES):
                values = simd.convert(simd.load(vector, k), slope.dtype)
                with_newest += values * simd.convert(simd.load(newest, k), slope.dtype)
                with_slope += values * simd.load(slope, k)
            sums[row, 0] += simd.lane_sum(with_newest)
            sums[row, 1] += simd.lane_sum(with_slope)


@kernel
def _combine(pairs: Reals32, amounts: Reals, own: float, vector: Reals, first: int, last: int) -> None:
    """vector = own * vector + amounts @ pairs, within the span."""
    for block in range(first, last, _BLOCK):
        for row in range(len(pairs)):
            kept, source = own if row == 0 else 1.0, pairs[row]
            for k in range(block, min(block + _BLOCK, last), LANES):
                added = amounts[row] * simd.convert(simd.load(source, k), vector.dtype)
                simd.store(vector, k, kept * simd.load(vector, k) + added)
