"""What emitted kernels call."""

from __future__ import annotations

from typing import Any

from fgc.base import simd
from fgc.base.arrays import Array
from fgc.base.jit import inline

_LANES = 8
_, _load, _load_first = simd.width(_LANES)


@inline
def entry(column: Array, k: int) -> Any:
    """A column with one entry holds it for every instance."""
    return column[min(k, len(column) - 1)]


@inline
def add_row(target: Array, to: int, source: Array, at: int, coefficient: float, count: int) -> None:
    """target[to:to + count] += coefficient * source[at:at + count]"""
    if count < _LANES:  # neighbouring rows would share a vector, and each load would wait for the last store
        for k in range(count):
            target[to + k] += coefficient * source[at + k]
        return
    whole = count - count % _LANES
    for k in range(0, whole, _LANES):
        simd.store(target, to + k, _load(target, to + k) + coefficient * _load(source, at + k))
    rest = count - whole
    if rest:
        total = _load_first(target, to + whole, rest, 0.0) + coefficient * _load_first(source, at + whole, rest, 0.0)
        simd.store_first(target, to + whole, rest, total)
