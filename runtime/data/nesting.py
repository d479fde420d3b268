"""Nested lists and arrays, flattened one level at a time for all examples at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers, as_numpy, offsets, owners
from fgc.compiler.schema import Field
from fgc.runtime.data.cells import UNKNOWN, CellFault, Cells, cells_of, shown

_LISTS = {list, tuple, range}
SCALARS = {str, int, float, bool, dict}  # the types of the usual cells
SEQUENCES = (list, tuple, range, np.ndarray)


def is_sparse(value: Any) -> bool:
    """Told without importing SciPy."""
    return hasattr(value, "tocsr")


def depth(value: Any, field: Field) -> int:
    """How many axes a value has, going by its first cell. A list of names is one cell of a bag."""
    if type(value) in SCALARS:  # the usual cases, told quickly
        return 0
    if type(value) is list and value and type(value[0]) in SCALARS and field.axes:
        return 1
    siblings: Any = ()
    level, first = 0, as_numpy(value)
    while isinstance(first, SEQUENCES) and level <= limits.NESTING:
        if isinstance(first, np.ndarray) and (first.dtype != object or first.ndim == 0):
            level += first.ndim
            break
        if not len(first):
            first = next(
                (other for other in siblings if isinstance(other, SEQUENCES) and np.iterable(other) and len(other)),
                first,
            )
        level, siblings, first = level + 1, first, None
        for item in siblings:
            if (first := as_numpy(item)) is not None:
                break
    if is_sparse(first):
        return int(level + first.ndim - (field.type == "bag"))
    if field.type == "bag" and not isinstance(first, Mapping | Set) and level > len(field.axes):
        return level - 1
    return level


def flatten(values: Sequence[Any] | Array, axes: int) -> tuple[Cells, Integers]:
    """The cells of several values with that many axes each, and their shapes. A value that is None has no cells."""
    if isinstance(values, np.ndarray) and values.ndim == axes + 1:
        return _flat([as_numpy(values)]), np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
    if axes == 0:
        return Cells(list(values)), np.empty((len(values), 0), np.int64)
    present = values = as_numpy(values)
    if not set(map(type, values)) <= _LISTS:
        values = list(map(as_numpy, values))
        arrays = all(type(value) is np.ndarray and value.ndim == axes for value in values)
        if arrays and len({value.dtype.kind for value in values}) == 1:
            return _flat(values), np.array([value.shape for value in values], np.int64)
        for index, value in enumerate(values):
            if not (value is None or (isinstance(value, SEQUENCES) and np.iterable(value))):
                raise CellFault(index, f"has too few axes: {shown(value)} stands where a list is expected")
        present = [value for value in values if value is not None]
    lengths = np.array([UNKNOWN if value is None else len(value) for value in values], np.int64)
    items = list(chain.from_iterable(present))
    if axes == 1:
        return Cells(items), lengths[:, None]
    try:
        cells, inner = flatten(items, axes - 1)
        return cells, stacked(inner, lengths)
    except CellFault as fault:
        raise CellFault(owners(offsets(np.maximum(lengths, 0)))[fault.index], fault.message) from None


def stacked(shapes: Integers, lengths: Integers) -> Integers:
    """The shapes of values that consist of `lengths` consecutive items each, from the shapes of the items."""
    result = np.full((len(lengths), 1 + shapes.shape[1]), UNKNOWN)
    result[:, 0] = lengths
    if shapes.size:
        start = offsets(np.maximum(lengths, 0))
        result[lengths > 0, 1:] = shapes[start[:-1][lengths > 0]]
        differs = (result[owners(start), 1:] != shapes).any(axis=1)
        if differs.any():
            raise CellFault(differs.argmax(), "has rows of different lengths")
    return result


def _flat(arrays: Sequence[Array]) -> Cells:
    """The arrays' cells, end to end.

    This is the one copy of an array that is made, so the caller may go on changing the original.
    """
    if len(arrays) > 1:
        return cells_of(np.concatenate(arrays, axis=None))
    letters = arrays[0].dtype == "U1"  # numpy transposes them far sooner as numbers
    return cells_of(arrays[0].view(np.uint32).flatten().view("U1") if letters else arrays[0].flatten())
