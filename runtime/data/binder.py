"""The one way from sources to a batch, for a model's schema, labels and sizes.

A dict of exact labels, words and arrays is one example that needs no interpreting, and becomes columns in a few calls
for each name. Whatever needs interpreting or a message goes on to the readers, which would give that same batch.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, Integers
from fgc.base.records import changed
from fgc.compiler.batch import MISSING, Batch, Column
from fgc.compiler.grounding.inputs import read_only
from fgc.compiler.schema import Arithmetic, Axis, Domains, Extent, Field, Label, Schema
from fgc.runtime.data.cells import Place
from fgc.runtime.data.evidence import example
from fgc.runtime.data.sources import read

_MOST_LABELS = 4096  # of an axis that gets a table

_Length = tuple[str | None, int]  # a size, if any, plus a number


def _length(extent: Extent) -> _Length | None:
    if not isinstance(extent, Arithmetic):
        return (extent, 0) if isinstance(extent, str) else (None, extent)
    if extent.operator in ("+", "-") and isinstance(extent.right, int) and (left := _length(extent.left)):
        return left[0], left[1] + (extent.right if extent.operator == "+" else -extent.right)
    return None


@lru_cache(1024)
def _constant(*numbers: int) -> Integers:
    return read_only(numbers, np.int64)


@lru_cache(1024)
def _blank_column(cells: int) -> Column:
    return Column(_constant(), _constant(0, cells))


def _the_example(*_: object) -> str:
    return str(Place())


class Binder:
    """Reads examples for one schema, with the labels and sizes that a model knows."""

    def __init__(self, schema: Schema, domains: Domains, sizes: Mapping[str, int]) -> None:
        self._schema, self._domains, self._sizes = schema, domains, sizes
        self._blank = Batch(1, {}, {}, (), domains, place=_the_example)
        self._needed = frozenset(name for name, field in schema.fields.items() if field.role == "data")
        self._is_open = any(isinstance(field.type, Axis) and field.type.open for field in schema.fields.values())

    def read(self, sources: Any, *, grow: bool = False, schema: Schema | None = None, **options: Any) -> Batch:
        """Reads a batch, as `data.read` does. A `schema` has more names than the model's."""
        own = (schema or self._schema) is self._schema and not (options or (grow and self._is_open))
        one = sources[0] if type(sources) in (list, tuple) and len(sources) == 1 else sources
        return (own and self._exactly(one)) or read(
            schema or self._schema, sources, domains=self._domains, grow=grow, sizes=self._sizes, **options
        )

    def example(self, sources: Sequence[Any], **options: Any) -> Batch:
        """Reads one example from all the sources, as `data.example` does."""
        merged: dict[Any, Any] | None = None if options else {}
        for source in sources:
            merged = merged | source if merged is not None and type(source) is dict else None
        return self._exactly(merged) or example(
            self._schema, sources, domains=self._domains, sizes=self._sizes, **options
        )

    def _exactly(self, given: Any) -> Batch | None:
        if type(given) is not dict or not self._needed <= given.keys() <= self._shapes.keys():
            return None
        words: dict[str, int] = {}
        columns, sizes = {}, dict(self._sizes)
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
            for at, (size, more) in enumerate(wanted):
                if (rest := shape[at] - more) < 0 or rest != (sizes.setdefault(size, rest) if size else 0):
                    return None
            columns[name] = changed(_blank_column(len(values)), values=values)
        if len(sizes) != len(self._schema.sizes):
            return None
        if words and not (set(map(type, words)) == {str} and unicodedata.is_normalized("NFC", "\n".join(words))):
            return None
        lengths = {name: _constant(size) for name, size in sizes.items()}
        return changed(self._blank, sizes=lengths, columns=columns, words=list(words))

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
        if field.type == "real":
            return self._numbers(field, np.array(items)) if set(map(type, items)) == {float} else None
        try:
            if field.type == "text":
                return np.fromiter(map(words.setdefault, items, map(len, repeat(words))), np.int64, len(items))
            positions = self._positions[field.name]
            return np.array([positions[type(item), item] for item in items])
        except (KeyError, TypeError):
            return None

    @cached_property
    def _shapes(self) -> dict[str, tuple[_Length, ...]]:
        """The lengths of the axes of each name whose axes all have such a length."""

        def length(axis: Axis) -> _Length | None:
            return _length(axis.count) if axis.sizes else None if axis.open else (None, int(axis.extent({}, {})))

        found = {name: tuple(map(length, field.axes)) for name, field in self._schema.fields.items()}
        return {name: tuple(n for n in shape if n is not None) for name, shape in found.items() if None not in shape}

    @cached_property
    def _positions(self) -> dict[str, dict[tuple[type, Label | None], int]]:
        """The position of each label, by name and by the label's type and value: True is not 1.

        For a variable, `None` is a gap.
        """
        found: dict[str, dict[tuple[type, Label | None], int]] = {}
        for name, field in self._schema.fields.items():
            if not isinstance(field.type, Axis) or field.type.sizes:
                continue
            if len(labels := field.type.labels_for({}, self._domains)) <= _MOST_LABELS:
                found[name] = {(type(label), label): at for at, label in enumerate(labels)}
                found[name] |= {(type(None), None): MISSING} if field.role == "var" and field.axes else {}
        return found
