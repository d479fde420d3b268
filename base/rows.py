"""What emitted kernels call."""

from __future__ import annotations

from typing import Any

import numpy as np

from fgc.base import simd
from fgc.base.arrays import Array, Integers32, Reals
from fgc.base.jit import inline

_LANES = 8
_splat, _load, _ = simd.width(_LANES)
_HELD = 4 * _LANES  # the longest row that is summed in registers
_AHEAD = 16  # instances

Pending = tuple[Any, Any, Any, Any, Any, Any]  # (a row's place, its length, four vectors that it has yet to take)


@inline
def entry(column: Array, k: int) -> Any:
    """A column with one entry holds it for every instance."""
    return column[np.uint64(k if len(column) > 1 else 0)]


@inline
def fetch_row(array: Reals, at: int, count: int) -> None:
    """Asks the cache for the start of a row."""
    for step in (0, _LANES, 2 * _LANES, 3 * _LANES):
        simd.prefetch(array, at + min(step, count - 1))


@inline
def fetch_ahead(array: Reals, column: Integers32, k: int, count: int) -> None:
    """Asks the cache for the start of the row that a later instance reads. Keys' rows lie anywhere in a large array."""
    fetch_row(array, column[np.uint64(min(k + _AHEAD, len(column) - 1))], count)


@inline
def add_row(target: Reals, to: int, source: Reals, at: int, coefficient: float, count: int) -> None:
    """target[to:to + count] += coefficient * source[at:at + count]"""
    if count < _LANES:  # neighbouring rows would share a vector, and each load would wait for the last store
        for k in range(count):
            target[to + k] += coefficient * source[at + k]
        return
    last = count - _LANES  # this vector overlaps the one before it, so it is read first
    end = _load(target, to + last) + coefficient * _load(source, at + last)
    for k in range(0, _HELD, _LANES):  # a constant count, which unrolls
        if k < last:
            simd.store(target, to + k, _load(target, to + k) + coefficient * _load(source, at + k))
    for k in range(_HELD, last, _LANES):
        simd.store(target, to + k, _load(target, to + k) + coefficient * _load(source, at + k))
    simd.store(target, to + last, end)


@inline
def nothing_pending() -> Pending:
    zero = _splat(0.0)
    return np.int64(-1), np.int64(0), zero, zero, zero, zero


@inline
def sum_row(
    pending: Pending, target: Reals, to: int, source: Reals, at: int, coefficient: float, count: int
) -> Pending:
    """`add_row` for many in turn to one place. Their sum waits in registers until the place changes, or `settle`."""
    if not _LANES <= count <= _HELD:
        add_row(target, to, source, at, coefficient, count)
        return pending
    if to != pending[0]:
        settle(pending, target)
        pending = nothing_pending()
    _, _, a, b, c, d = pending
    last = count - _LANES
    a += coefficient * _load(source, at)
    if last > _LANES:
        b += coefficient * _load(source, at + _LANES)
    if last > 2 * _LANES:
        c += coefficient * _load(source, at + 2 * _LANES)
    d += coefficient * _load(source, at + last)
    return to, count, a, b, c, d


@inline
def settle(pending: Pending, target: Reals) -> None:
    to, count, a, b, c, d = pending
    if count:
        last = to + count - _LANES
        d += _load(target, last)
        simd.store(target, to, a + _load(target, to))
        if count > 2 * _LANES:
            simd.store(target, to + _LANES, b + _load(target, to + _LANES))
        if count > 3 * _LANES:
            simd.store(target, to + 2 * _LANES, c + _load(target, to + 2 * _LANES))
        simd.store(target, last, d)
