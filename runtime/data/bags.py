"""Bags: names with real values. A cell is `name name:value ...`, a list of names, or a mapping as CRFsuite takes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from itertools import chain, pairwise
from numbers import Number
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Integers, offsets, owners, runs
from fgc.compiler.batch import Column
from fgc.runtime.data.cells import NUMERIC, CellFault, Cells, Numbering, shown
from fgc.runtime.data.nesting import SEQUENCES
from fgc.runtime.data.scalars import is_missing, item, refusal, text, word_codes

_VALUED = re.compile(r"(.+):([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")
_PLAIN: set[type] = {str, bool, int, float}
_COLLECTIONS = (*SEQUENCES, Set, Mapping)

Feature = tuple[str, float]


class _Compact(Mapping[Any, Any]):
    """A feature dict as its pairs, which it shares with other such dicts."""

    __slots__ = ("pairs",)

    def __init__(self, pairs: tuple[Any, ...]) -> None:
        self.pairs = pairs

    def __getitem__(self, key: Any) -> Any:
        return dict(self.pairs)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)


def compacted(examples: Iterator[Any], names: Collection[str]) -> Iterator[Any]:
    """The examples, with the lists of feature dicts under those names in a tenth of the room.

    So each example can be let go in turn.
    """
    known: dict[Any, Any] = {}
    for example in examples:
        for name in names if type(example) is dict else ():
            cells = example.get(name)
            if type(cells) is list and set(map(type, cells)) == {dict} and _all_simple(map(dict.values, cells), _PLAIN):
                example = {
                    **example,
                    name: [_Compact(tuple(map(known.setdefault, c.items(), c.items()))) for c in cells],
                }
        yield example


def bags(cells: Cells, start: Integers, name: str, vocabulary: Numbering) -> Column:
    """Features repeat far more than cells do, so they are numbered in bulk and only the distinct ones are read."""
    values = cells.values.tolist() if isinstance(cells.values, np.ndarray) else cells.values
    kinds = set(map(type, values))
    groups: list[Any]
    read: Callable[[Any], Feature]
    if kinds == {str}:
        groups, read = list(map(str.split, values)), _written
    elif kinds == {dict} and _all_simple(map(dict.values, values), _PLAIN):
        groups, read = list(map(dict.items, values)), _keyed
    elif kinds == {_Compact}:
        groups, read = [value.pairs for value in values], _keyed
    elif kinds == {list} and _all_simple(values, {str}):
        groups, read = values, _named
    else:
        groups, read = [_features(value, cells, index, name) for index, value in enumerate(values)], _keyed
    numbering = Numbering()
    codes = numbering.codes(chain.from_iterable(groups), np.int32)
    counts = np.fromiter(map(len, groups), np.int64, len(groups))
    features = list(map(read, numbering))
    amounts = np.array([amount for _, amount in features], np.float64)
    if not np.isfinite(amounts).all():
        feature = int(np.isfinite(amounts).argmin())
        cell = cells.first_with(owners(offsets(counts))[np.argmax(codes == feature)])
        raise CellFault(cell, f"the value of {shown(features[feature][0])} in the bag `{name}` is not a finite number")
    if cells.codes is not None:
        codes = codes[runs(offsets(counts)[cells.codes], counts[cells.codes])]
    names = word_codes([feature for feature, _ in features], vocabulary)
    return Column(np.zeros(len(cells), np.int64), start, offsets(cells.spread(counts)), names[codes], amounts[codes])


def _all_simple(groups: Any, kinds: set[type]) -> bool:
    return set(map(type, chain.from_iterable(groups))) <= kinds


def _written(token: Any) -> Feature:
    match = _VALUED.fullmatch(token) if ":" in token else None
    return (match[1], float(match[2])) if match else (token, 1.0)


def _named(name: Any) -> Feature:
    return name, 1.0


def _keyed(pair: Any) -> Feature:
    key, value = pair
    if isinstance(value, str):
        return f"{key}={value}", 1.0
    try:
        return str(key), float(value)
    except (OverflowError, TypeError):
        return str(key), math.nan


def _features(value: Any, cells: Cells, index: int, name: str) -> list[tuple[str, Any]]:
    """Any form of a cell, as pairs for `_keyed`."""
    value = item(value)
    try:
        if isinstance(value, _COLLECTIONS):
            return list(_nested(value, "", 0))
        if not is_missing(value):
            return list(map(_written, _name(value).split()))
    except ValueError as error:
        raise CellFault(cells.first_with(index), f"the bag `{name}` {error}") from None
    raise refusal(cells.first_with(index), value, name, "a bag")


def _nested(bag: Any, prefix: str, level: int) -> Iterator[tuple[str, Any]]:
    """A bag under the key `k` of another has its names prefixed with `k=`, and a vector there is `k[0]`, `k[1]`, ..."""
    if level > limits.NESTING:
        raise ValueError("is nested too deeply")
    if not isinstance(bag, Mapping):
        names = [prefix + _name(name) for name in bag]
        yield from ((name, 1.0) for name in (sorted(names) if isinstance(bag, Set) else names))
        return
    for key, value in zip(map(_name, bag), map(item, bag.values()), strict=True):
        if _is_vector(value):
            yield from ((f"{prefix}{key}[{k}]", number) for k, number in enumerate(value) if number)
        elif isinstance(value, _COLLECTIONS):
            yield from _nested(value, f"{prefix}{key}=", level + 1)
        else:
            yield prefix + key, value if isinstance(value, str | Number) else math.nan


def _is_vector(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.ndim == 1 and value.dtype.kind in NUMERIC
    return isinstance(value, SEQUENCES) and all(isinstance(item(number), Number) for number in value)


def rows_as_bags(matrix: Any) -> Any:
    """A SciPy sparse matrix as a bag for each row, whose names are the numbers of the columns."""
    rows = (matrix if matrix.ndim == 2 else matrix.reshape(1, -1)).tocsr(copy=True)
    rows.sum_duplicates()
    names, amounts = list(map(str, rows.indices.tolist())), rows.data.tolist()
    found = [dict(zip(names[a:b], amounts[a:b], strict=True)) for a, b in pairwise(rows.indptr.tolist())]
    return found if matrix.ndim == 2 else found[0]


def _name(value: Any) -> str:
    name = text(value)
    if name is None or (isinstance(item(value), float) and "." in name):
        raise ValueError(f"holds {shown(value)}, which is not a name")
    return name
