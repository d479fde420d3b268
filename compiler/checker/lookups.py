"""Constants with `text` axes, such as gazetteers, word clusters and embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array
from fgc.base.errors import LimitError, ModelError, Span, listing, nearest
from fgc.compiler.checker.constants import by_position
from fgc.compiler.ir.program import Lookup, Table
from fgc.compiler.schema import Axis, composed, spelling
from fgc.grammar import syntax as s

_DTYPES: Mapping[str, type] = {"bool": np.bool_, "int": np.int64, "real": np.float64, "text": object}
_OPTIONS = ("default", "ignore_case", "key", "value", "header", "format", "encoding")


@dataclass(frozen=True)
class Declaration:
    name: str
    axes: tuple[Axis | None, ...]
    type: str | None  # None: that of its values
    options: Mapping[str, Any]
    span: Span

    @property
    def label_axes(self) -> tuple[Axis, ...]:
        return tuple(filter(None, self.axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values of one key."""
        return tuple(int(axis.extent({}, {})) for axis in self.label_axes)

    def error(self, message: str, hint: str | None = None) -> ModelError:
        return ModelError(f"`{self.name}` {message}", self.span, hint)

    def check_size(self, keys: int) -> None:
        if max(keys, 1) * math.prod(self.shape) > limits.CELLS:
            raise LimitError(f"`{self.name}` has more than {limits.CELLS:,} entries", self.span, "keep fewer keys")


class LookupEntries(NamedTuple):
    """A lookup's keys and values, as a file holds them. Of keys that are equal, the first counts."""

    keys: Sequence[Sequence[str]]  # a column for each `text` axis
    values: Array  # [keys, ...]


Reader = Callable[[str, Declaration], LookupEntries]  # for a path from the model's folder


def declaration(line: s.Const, axes: tuple[Axis | None, ...], options: Mapping[str, Any]) -> Declaration:
    found = Declaration(line.name.id, axes, line.type.id if line.type else None, options, line.span)
    if found.type not in _DTYPES and (line.type or line.in_file):
        hint = f'as in `const {found.name}[text]: bool from "words.txt"`'
        raise found.error(f"needs one of the types {listing(_DTYPES)}", hint)
    for name, _ in line.options:
        if name.id not in _OPTIONS:
            hint = nearest(name.id, _OPTIONS) or f"it takes {listing(_OPTIONS)}"
            raise ModelError(f"a constant has no option `{name.id}`", name.span, hint)
    if not isinstance(options.get("ignore_case", False), bool):
        raise found.error("takes `true` or `false` for `ignore_case`")
    found.check_size(1)
    return found


def lookup(declared: Declaration, given: Any) -> Lookup:
    """A lookup from a file's entries, a mapping from keys to values, or a collection of the keys that are true."""
    columns, values = given if isinstance(given, LookupEntries) else _entries(declared, given)
    values = _typed(declared, values, declared.type)
    if len(columns) != declared.axes.count(None) or any(len(column) != len(values) for column in columns):
        raise declared.error("is given keys that do not fit its `text` axes")
    if len(values) and values.shape[1:] != declared.shape:
        raise declared.error(f"has the shape {list(declared.shape)} for a key, but is given {list(values.shape[1:])}")
    kind = next(name for name, dtype in _DTYPES.items() if values.dtype == dtype)
    if kind == "text" and declared.shape:
        raise declared.error("holds text, so all its axes must be `text`")
    ignore_case = declared.options.get("ignore_case", False)
    keys = list(zip(*(map(composed, map(str.lower, c) if ignore_case else c) for c in columns), strict=True))
    first = dict(zip(keys[::-1], range(len(keys) - 1, -1, -1), strict=True))
    if len(first) < len(keys):
        kept = sorted(first.values())
        keys, values = list(map(keys.__getitem__, kept)), values[kept]
    default = _typed(declared, _array(declared, [declared.options.get("default", "" if kind == "text" else 0)]), kind)
    if default.shape != (1,):
        raise declared.error("takes one value as its `default`")
    stored = np.empty((len(keys) + 1, *declared.shape), values.dtype)
    stored[0], stored[1:] = default[0], values.reshape(stored[1:].shape)
    table = Table(declared.name, (Axis("text", count=len(stored)), *declared.label_axes), stored)
    return Lookup(declared.name, declared.axes, dict(zip(keys, range(1, len(stored)), strict=True)), table, ignore_case)


def entries_of(found: Lookup) -> LookupEntries:
    """What gives that constant again."""
    return LookupEntries(
        [[key[k] for key in found.rows] for k in range(found.axes.count(None))], found.table.values[1:]
    )


def _entries(declared: Declaration, given: Any) -> LookupEntries:
    if hasattr(given, "items"):  # also a pandas Series, or a frame with a row for each key
        pairs = list(given.iterrows() if hasattr(given, "iterrows") else given.items())
    elif isinstance(given, Set | list | tuple | np.ndarray) and np.iterable(given) and not declared.shape:
        pairs = [(key, True) for key in (sorted(given, key=str) if isinstance(given, Set) else given)]
    else:
        raise declared.error(
            "takes a mapping from keys to values, a set of keys, or a file", 'as in `{good: 1, "so-so": 0}`'
        )
    pairs, width = (
        [(tuple(key) if isinstance(key, tuple | list) else (key,), value) for key, value in pairs],
        declared.axes.count(None),
    )
    while pairs and all(len(key) < width and isinstance(value, Mapping | Set) for key, value in pairs):
        pairs = [
            ((*key, part), x)
            for key, own in pairs
            for part, x in (own.items() if isinstance(own, Mapping) else dict.fromkeys(own, True).items())
        ]
    for key, _ in pairs:
        if len(key) != width or not all(isinstance(part, str | int | np.integer) for part in key):
            raise declared.error(
                f"is given the key {key if len(key) != 1 else key[0]!r}, which does not fit its `text` axes"
            )
    declared.check_size(len(pairs))
    values = [by_position(declared.name, value, declared.label_axes, declared.span) for _, value in pairs]
    return LookupEntries([[spelling(key[k]) for key, _ in pairs] for k in range(width)], _array(declared, values))


def _array(declared: Declaration, values: list[Any]) -> Array:
    try:
        return np.array(values, object if any(isinstance(value, str) for value in values) else None)
    except ValueError:
        raise declared.error("is given rows of different lengths") from None


def _typed(declared: Declaration, values: Array, kind: str | None) -> Array:
    """The values in the dtype of that type, or of the one that they have."""
    own = {"b": "bool", "i": "int", "u": "int", "f": "real"}.get(values.dtype.kind, "text")
    kind = kind or (own if len(values) else "bool")
    if kind == "text":
        items = values.ravel().tolist()
        if all(isinstance(item, str | int | np.integer) for item in items):
            return np.array(list(map(spelling, items)), object).reshape(values.shape)
    elif own != "text" and (kind != "int" or (abs(values.astype(np.float64)) <= limits.INTEGER).all()):
        typed: Array = values.astype(_DTYPES[kind], copy=False)
        if (typed == values).all():
            return typed
    wanted = {
        "bool": "truth values",
        "int": "integers",
        "real": "numbers, and no NaN",
        "text": "texts, or else numbers",
    }
    raise declared.error(f"must hold {wanted[kind]}")
