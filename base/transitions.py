"""A dense transition on vectors of states, for emitted scans. A table is [sources, targets], in C order.

Arrays must be followed by a spare vector, which is read and not used.
"""

from __future__ import annotations

from typing import Any

from fgc.base import simd
from fgc.base.jit import inline

_LANES = 8
_splat, _load, _load_first = simd.width(_LANES)


@inline
def sum_product(ahead: Any, alpha: Any, stride: int, table: Any, count: int) -> None:
    """ahead[j] = sum over i of alpha[i * stride] * table[i, j]"""
    for j in range(0, count, 4 * _LANES):
        a = b = c = d = _splat(0.0)
        for i in range(count):
            x, at = alpha[i * stride], i * count + j
            a += x * _load(table, at)
            if count - j > _LANES:
                b += x * _load(table, at + _LANES)
            if count - j > 2 * _LANES:
                c += x * _load(table, at + 2 * _LANES)
            if count - j > 3 * _LANES:
                d += x * _load(table, at + 3 * _LANES)
        _store_four(ahead, j, count - j, a, b, c, d)


@inline
def max_sum(ahead: Any, alpha: Any, stride: int, table: Any, count: int) -> None:
    """ahead[j] = max over i of alpha[i * stride] + table[i, j]"""
    for j in range(0, count, 4 * _LANES):
        a = b = c = d = _splat(-1e308) * 2.0
        for i in range(count):
            x, at = alpha[i * stride], i * count + j
            a = simd.maximum(x + _load(table, at), a)
            if count - j > _LANES:
                b = simd.maximum(x + _load(table, at + _LANES), b)
            if count - j > 2 * _LANES:
                c = simd.maximum(x + _load(table, at + 2 * _LANES), c)
            if count - j > 3 * _LANES:
                d = simd.maximum(x + _load(table, at + 3 * _LANES), d)
        _store_four(ahead, j, count - j, a, b, c, d)


@inline
def _store_four(array: Any, at: int, left: int, a: Any, b: Any, c: Any, d: Any) -> None:
    """Whole vectors, so the last may write past the `left` entries."""
    simd.store(array, at, a)
    if left > _LANES:
        simd.store(array, at + _LANES, b)
    if left > 2 * _LANES:
        simd.store(array, at + 2 * _LANES, c)
    if left > 3 * _LANES:
        simd.store(array, at + 3 * _LANES, d)


@inline
def smooth(gamma: Any, alpha: Any, stride: int, table: Any, ratio: Any, count: int, pairs: Any, kept: float) -> None:
    """With xi[i, j] = alpha[i * stride] * table[i, j] * ratio[j]: gamma[i * stride] = sum over j of xi[i, j].

    `pairs` becomes `kept * pairs + xi`, unless `kept` is negative. It may be the table.
    """
    whole = count - count % _LANES
    for i in range(count):
        total, x, row = _splat(0.0), alpha[i * stride], i * count
        for j in range(0, whole, _LANES):
            terms = _load(table, row + j) * _load(ratio, j)
            total += terms
            if kept >= 0:
                simd.store(pairs, row + j, x * terms + (_load(pairs, row + j) if kept else _splat(0.0)))
        if whole < count:
            left = count - whole
            terms = _load_first(table, row + whole, left, 0.0) * _load_first(ratio, whole, left, 0.0)
            total += terms
            if kept >= 0:
                before = _load_first(pairs, row + whole, left, 0.0) if kept else _splat(0.0)
                simd.store_first(pairs, row + whole, left, x * terms + before)
        gamma[i * stride] = x * simd.lane_sum(total)
