"""The series and frames among a mapping's values, read by their labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Integers, as_numpy
from fgc.base.errors import DataError
from fgc.compiler import indexes
from fgc.compiler.indexes import BY_POSITION, Index, Order
from fgc.compiler.schema import Axis, Domains, Field, Schema, spelling
from fgc.runtime.data.labels import sorted_labels
from fgc.runtime.data.nesting import SCALARS
from fgc.runtime.data.records import has_many

_EXAMPLES = Axis("the examples", count=-1)


@dataclass
class Aligner:
    """Puts labelled values in the order of their declared axes.

    An open domain is known only once all examples are read. Its labels are sorted, so an index along it is sorted at
    once, and `check` compares the two later.
    """

    schema: Schema
    _along_open: dict[tuple[str, Axis, tuple[str, ...]], None] = field(default_factory=dict)

    def mapping(self, source: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """The source with arrays for its labelled values, and the names of positions that their indexes give."""
        if SCALARS.issuperset(map(type, source.values())):
            return source
        rows = None
        for key, value in source.items():
            declared = self.schema.fields.get(key) or self._from(key)
            if declared and indexes.holds_labelled(value, len(declared.axes) + 1):
                rows = rows or _Rows(self.schema, dict(source))
                rows.source[key] = self.value(declared, value, rows)
        return rows.source if rows else source

    def value(self, declared: Field, value: Any, rows: _Rows | None = None) -> Any:
        """One name's value, in one example or in many."""
        if declared.type == "bag":
            value = _as_bags(value)
        axes = [*[_EXAMPLES] * has_many(declared, value), *declared.axes]
        rows = rows if indexes.is_labelled(type(value)) else None  # the series in a list each have their own rows
        return indexes.aligned(declared.name, value, [self._order(declared.name, axis, rows) for axis in axes])

    def check(self, domains: Domains) -> None:
        """Refuses an index that does not hold just the labels of its open domain."""
        for name, axis, words in self._along_open:
            indexes.on_labels(name, axis, domains.get(str(axis.open), ()), Index(words))

    def _from(self, column: object) -> Field | None:
        return next((own for own in self.schema.fields.values() if own.column == column), None)

    def _order(self, name: str, axis: Axis, rows: _Rows | None) -> Order:
        if axis.open:
            return partial(self._sorted, name, axis)
        roles = {own.role for own in self.schema.fields.values() if own.type == axis}
        if not axis.is_range or ("var" in roles and not (rows and rows.column(axis))):
            return indexes.order_on(name, axis)
        if rows and (rows.column(axis) or not roles):
            return partial(rows.order, name, axis)
        return partial(_referred_to, name, axis) if roles else lambda _: None

    def _sorted(self, name: str, axis: Axis, index: Index) -> Integers | None:
        if index.is_default:
            return None
        labels = sorted_labels(index.spellings)
        self._along_open[name, axis, tuple(map(spelling, labels))] = None
        return indexes.on_labels(name, axis, labels, index)


def in_order_of_rows(schema: Schema, name: str, series: Any, rows: Any) -> Array:
    """The values of a series in the order of the rows of a labelled value. Two indexes that differ are refused."""
    first, own = indexes.indexes(rows)[0], indexes.indexes(series)[0]
    pairing = _Rows(schema, {}, {_EXAMPLES: ("examples", first)})
    order, values = pairing.order(name, _EXAMPLES, own), np.asarray(as_numpy(series))
    if order is None and not (first.is_default or own.is_default or list(first.labels) == list(own.labels)):
        hint = f"`.loc[examples.index]` pairs them by label; {BY_POSITION}"
        raise DataError(f"the index of `{name}` is not that of the examples", hint=hint)
    return values if order is None else values[order]


@dataclass
class _Rows:
    """The axes of one mapping whose positions are no labels: the examples, and sizes such as time."""

    schema: Schema
    source: dict[Any, Any]
    _first: dict[Axis, tuple[str, Index]] = field(default_factory=dict)  # the first value along each, and its index

    def column(self, axis: Axis) -> str | int | None:
        """The key of the names of its positions, if it is a `size n from "id"`."""
        return self.schema.sizes.get(axis.count) if isinstance(axis.count, str) and axis.low == 0 else None

    def order(self, name: str, axis: Axis, index: Index) -> Integers | None:
        """The order of a value's rows on an axis, or None if they stay as they are.

        It goes by the positions' names; or else as the first value has its rows, if this one has the same rows.
        """
        column = self.column(axis)
        if column is not None and (index.name == column or not index.is_integer):
            if column not in self.schema.fields:
                self.source.setdefault(column, index.spellings)
            ids: Any = self.source.get(column)
            beside = indexes.is_labelled(type(ids)) and list(indexes.indexes(ids)[0].labels) == list(index.labels)
            if np.ndim(ids) == 1 and not beside:
                return indexes.on_labels(name, axis, Index(list(as_numpy(np.asarray(ids)))).spellings, index)
        other, first = self._first.setdefault(axis, (name, index))
        if other == name or first.labels == index.labels or list(first.labels) == list(index.labels):
            return None
        places = {label: at for at, label in enumerate(index.labels)}
        if not (len(index.labels) == len(places) == len(first.labels) and places.keys() == set(first.labels)):
            return None
        if first.is_default or index.is_default:  # which may be no labels at all
            hint = f"`.sort_index()` on both pairs them by label; {BY_POSITION}"
            raise DataError(f"`{name}` and `{other}` have the same index in different orders", hint=hint)
        return np.array([places[label] for label in first.labels])


def _referred_to(name: str, axis: Axis, index: Index) -> Integers | None:
    """The order of rows along a range whose numbers other data hold, as edges hold nodes.

    A shuffled frame's row numbers may be those.
    """
    if index.name is None and index.is_integer and not index.is_increasing:
        hint = f"if it holds the numbers of `{axis.name}`, call `.sort_index()`; {BY_POSITION}"
        raise DataError(f"the index of `{name}` has no name, and is out of order", hint=hint)
    return indexes.order_on(name, axis)(index)


def _as_bags(value: Any) -> Any:
    """The value, with each series of numbers by name as a bag, and each frame of them as a bag for each row."""
    if isinstance(value, list | tuple):
        return list(map(_as_bags, value))
    if not indexes.is_labelled(type(value)) or (amounts := as_numpy(value)).dtype.kind not in "biuf":
        return value
    if (names := indexes.indexes(value)[-1]).is_integer:
        return value
    words = names.spellings
    bags = [dict(zip(words, row, strict=True)) for row in np.atleast_2d(amounts).tolist()]
    return bags if amounts.ndim > 1 else bags[0]
