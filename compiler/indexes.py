"""Arrays whose axes carry labels, as series, frames and crosstabs do, put in the order of the declared axes.

No library of frames is imported: such a value is told by what it has.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import Array, Integers, as_numpy
from fgc.base.errors import DataError, listing
from fgc.compiler.schema import Axis, Label, composed, spelling

BY_POSITION = "`.to_numpy()` gives the values in the order that they have"


class Index(NamedTuple):
    """The labels along one axis of a value."""

    labels: Sequence[Any]
    name: Any = None

    @property
    def is_default(self) -> bool:
        """Whether it is the unnamed 0, 1, ... of a value that was given no labels."""
        return self.name is None and list(self.labels) == list(range(len(self.labels))) and self.is_integer

    @property
    def is_integer(self) -> bool:
        """A gap turns a column of integers into floats, so whole floats count."""
        return isinstance(self.labels, range) or all(type(_whole(label)) is int for label in self.labels)

    @property
    def is_increasing(self) -> bool:
        return all(a < b for a, b in pairwise(self.labels))

    @property
    def spellings(self) -> list[str]:
        return [composed(spelling(_whole(label))) for label in self.labels]


Order = Callable[[Index], Integers | None]  # for each position of a declared axis, that in the index; None keeps them


def _whole(label: Any) -> Any:
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _is_labelled(kind: type) -> bool:
    """Whether values of that type are pandas objects, polars or Arrow frames, or xarray's arrays."""
    return hasattr(kind, "shape") and any(hasattr(kind, name) for name in ("iloc", "columns", "coords"))


is_labelled: Callable[[type], bool] = cache(_is_labelled)  # asked of every value of every example


def holds_labelled(value: Any, axes: int) -> bool:
    """Whether it is a labelled value, or has one among the lists that stand for so many axes."""
    if not isinstance(value, list | tuple):
        return is_labelled(type(value))
    if axes < 2 or not value or isinstance(value[0], str | int | float):
        return False
    return any(map(is_labelled, set(map(type, value)))) or (
        axes > 2 and any(holds_labelled(x, axes - 1) for x in value)
    )


def indexes(value: Any) -> list[Index]:
    """One for each axis of a labelled value. The labels of a MultiIndex are tuples."""
    if hasattr(type(value), "coords") or hasattr(type(value), "iloc"):
        each = value.axes if hasattr(type(value), "iloc") else [value.indexes.get(name) for name in value.dims]
        return [
            Index(range(length)) if index is None else Index(_labels(index), index.name)
            for index, length in zip(each, value.shape, strict=True)
        ]
    titles = list(getattr(value, "column_names", None) or value.columns)
    unnamed = titles == [f"column_{k}" for k in range(len(titles))]  # as polars heads an array
    return [Index(range(len(value))), Index(range(len(titles)) if unnamed else titles)]


def _labels(index: Any) -> Sequence[Any]:
    return range(index.start, index.stop, index.step) if hasattr(index, "step") else list(index.tolist())


def aligned(name: str, value: Any, orders: Sequence[Order]) -> Any:
    """The value with each labelled part as an array in the declared order. `orders` has one for each axis."""
    if not (orders and holds_labelled(value, len(orders))):
        return value
    if isinstance(value, list | tuple):
        return [aligned(name, row, orders[1:]) for row in value]
    array, found = as_numpy(value), indexes(value)
    if array.ndim < len(orders) == sum(map(_depth, found)):
        array, found = _unstacked(name, array, found)
    elif array.ndim == 1 < len(orders) and array.dtype == object:
        array = np.fromiter((aligned(name, row, orders[1:]) for row in array), object, len(array))
    for axis, (order, index) in enumerate(zip(orders, found, strict=False) if array.ndim <= len(orders) else ()):
        if (positions := order(index)) is not None:
            array = array.take(positions, axis)
    return array


def entries(value: Any) -> dict[tuple[Any, ...], Any]:
    """A labelled value's cells by their labels, with one label for each level of each axis."""
    keys = [[label if isinstance(label, tuple) else (label,) for label in index.labels] for index in indexes(value)]
    labels = (tuple(_whole(label) for part in key for label in part) for key in product(*keys))
    return dict(zip(labels, as_numpy(value).flat, strict=True))


def _depth(index: Index) -> int:
    return len(index.labels[0]) if index.labels and isinstance(index.labels[0], tuple) else 1


def _unstacked(name: str, array: Array, found: list[Index]) -> tuple[Array, list[Index]]:
    """The array with an axis for each level of a MultiIndex, whose labels are in the order of their first use."""
    levels: list[Index] = []
    for axis, index in enumerate(found):
        if _depth(index) == 1:
            levels.append(index)
            continue
        own = [list(dict.fromkeys(level)) for level in zip(*index.labels, strict=True)]
        rows = {labels: row for row, labels in enumerate(index.labels)}
        if not len(rows) == len(index.labels) == math.prod(map(len, own)):
            raise DataError(
                f"the MultiIndex of `{name}` does not have each combination of its labels once",
                hint="`.reindex(pandas.MultiIndex.from_product(...))` adds those that it lacks",
            )
        array = array.take([rows[labels] for labels in product(*own)], axis)
        levels += [Index(labels, "level") for labels in own]
    return array.reshape([len(index.labels) for index in levels]), levels


def order_on(name: str, axis: Axis, labels: Sequence[Label] | None = None) -> Order:
    """The `Order` of an axis. `labels` are those of an open domain."""
    if axis.is_range:
        return partial(_on_range, name, axis)
    return partial(on_labels, name, axis, (axis.labels or ()) if labels is None else labels)


def _on_range(name: str, axis: Axis, index: Index) -> Integers | None:
    """The order that puts an index's rows on a range, or None if they stay as they are.

    Only integers can be labels of a range. Row numbers that increase, and any unbroken run, are in its order.
    """
    if not (index.labels and index.is_integer and isinstance(axis.low, int)):
        return None
    if index.is_increasing and (index.name is None or index.labels[-1] - index.labels[0] == len(index.labels) - 1):
        return None
    count = axis.count if isinstance(axis.count, int) else len(index.labels)
    return on_labels(name, axis, range(axis.low, axis.low + count), index)


def on_labels(name: str, axis: Axis, labels: Sequence[Label], index: Index) -> Integers | None:
    """For each label, its position in the index; None if the index only numbers rows."""
    known = {composed(spelling(label)): at for at, label in enumerate(labels)}
    known |= {"0": 0, "1": 1} if axis.is_bool else {}
    words = index.spellings
    found = [known.get(word, known.get(str(label), -1)) for word, label in zip(words, index.labels, strict=True)]
    if sorted(found) == list(range(len(labels))):
        return np.argsort(found)
    if index.is_default or (
        index.name is None and index.is_integer and index.is_increasing and max(found, default=-1) < 0
    ):
        return None
    if -1 in found:
        stray, hint = words[found.index(-1)], f"its labels are {listing(map(spelling, labels))}; {BY_POSITION}"
        raise DataError(f"`{name}` is given for `{stray[:60]}`, which is not a label of `{axis.name}`", hint=hint)
    if len(set(found)) < len(found):
        raise DataError(f"`{name}` is given twice for `{Counter(words).most_common(1)[0][0]}`", hint=BY_POSITION)
    lacking = [f"`{spelling(labels[at])}`" for at in sorted({*range(len(labels))} - {*found})]
    raise DataError(
        f"`{name}` has no value for {listing(lacking)} of `{axis.name}`", hint="`.reindex(...)` adds labels"
    )
