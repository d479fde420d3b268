"""One example as columns, straight from a mapping of exact labels, words and arrays, in a few calls for each name.

It gives the batch that the general readers would. Whatever needs interpreting or a message, it leaves to them.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.schema import Arithmetic, Axis, Domains, Extent, Field, Label, Schema

_MOST_LABELS = 4096  # of an axis that gets a table

_Length = tuple[str | None, int]  # a size, if any, plus a number


def _length(extent: Extent) -> _Length | None:
    if not isinstance(extent, Arithmetic):
        return (extent, 0) if isinstance(extent, str) else (None, extent)
    if extent.operator in ("+", "-") and isinstance(extent.right, int) and (left := _length(extent.left)):
        return left[0], left[1] + (extent.right if extent.operator == "+" else -extent.right)
    return None


class Binder:
    """For one schema, with the labels and sizes that a model knows."""

    def __init__(self, schema: Schema, domains: Domains, sizes: Mapping[str, int]) -> None:
        self._schema, self._domains, self._sizes = schema, domains, sizes
        self._needed = frozenset(name for name, field in schema.fields.items() if field.role == "data")

    def read(self, given: Any) -> Batch | None:
        """Of a dict, or of a list that holds just one."""
        given = given[0] if type(given) in (list, tuple) and len(given) == 1 else given
        if type(given) is not dict or not self._needed <= given.keys() <= self._shapes.keys():
            return None
        columns, sizes, words = {}, dict(self._sizes), dict[str, int]()
        for name, value in given.items():
            field, wanted = self._schema.fields[name], self._shapes[name]
            if type(value) is np.ndarray and value.dtype.kind in "fiu":
                shape, values = value.shape, self._numbers(field, value)
            elif type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1):
                items = value.tolist() if type(value) is np.ndarray else value
                shape, values = (len(items),), self._items(field, items, words)
            else:
                shape, values = (), self._items(field, [value], words) if name in self._positions else None
            if values is None or len(shape) != len(wanted) or not 0 < len(values) <= limits.CELLS:
                return None
            for length, (size, more) in zip(shape, wanted, strict=True):
                if length < more or length - more != (sizes.setdefault(size, length - more) if size else 0):
                    return None
            columns[name] = Column(values, np.array([0, len(values)]))
        if len(sizes) != len(self._schema.sizes):
            return None
        return Batch(1, {name: np.array([size]) for name, size in sizes.items()}, columns, list(words), self._domains)

    def _numbers(self, field: Field, array: Array) -> Array | None:
        """A copy, since the caller may write to its own later."""
        axis = field.type
        if axis == "real" and array.dtype == np.float64 and array.size:
            values = array.flatten()
            return values if np.isfinite(values.sum()) else None
        if isinstance(axis, Axis) and axis.is_range and not axis.sizes and array.dtype == np.int64 and array.size:
            labels = axis.labels_for({}, {})
            return (
                array.ravel() - labels[0] if labels and labels[0] <= array.min() <= array.max() <= labels[-1] else None
            )
        return None

    def _items(self, field: Field, items: Sequence[Any], words: dict[str, int]) -> Array | None:
        if field.type == "text":
            if set(map(type, items)) != {str} or not unicodedata.is_normalized("NFC", "\n".join(items)):
                return None
            return np.array([words.setdefault(text, len(words)) for text in items])
        if field.type == "real":
            return self._numbers(field, np.array(items)) if set(map(type, items)) == {float} else None
        try:
            positions = self._positions[field.name]
            return np.array([positions[type(item), item] for item in items])
        except (KeyError, TypeError):
            return None

    @cached_property
    def _shapes(self) -> dict[str, tuple[_Length, ...]]:
        """For each name whose axes all have such a length, those."""

        def length(axis: Axis) -> _Length | None:
            return _length(axis.count) if axis.sizes else None if axis.open else (None, int(axis.extent({}, {})))

        found = {name: tuple(map(length, field.axes)) for name, field in self._schema.fields.items()}
        return {name: tuple(n for n in shape if n is not None) for name, shape in found.items() if None not in shape}

    @cached_property
    def _positions(self) -> dict[str, dict[tuple[type, Label | None], int]]:
        """By name, and by a label's type and value: True is not 1. For a variable, `None` is a gap."""
        found: dict[str, dict[tuple[type, Label | None], int]] = {}
        for name, field in self._schema.fields.items():
            if not isinstance(field.type, Axis) or field.type.sizes:
                continue
            if len(labels := field.type.labels_for({}, self._domains)) <= _MOST_LABELS:
                found[name] = {(type(label), label): at for at, label in enumerate(labels)}
                found[name] |= {(type(None), None): MISSING} if field.role == "var" and field.axes else {}
        return found
