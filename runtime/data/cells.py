"""Values as a source gave them, before their declared types are applied.

Every source becomes the same thing: for each name, the cells of all its examples in one flat sequence, and each
example's shape. Repeated cells are kept once, so that whatever must be done in Python is done per distinct value.
"""

from __future__ import annotations

import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Integers, distinct, offsets, runs
from fgc.base.errors import DataError, ModelWarning, caller_level
from fgc.compiler.schema import composed

NUMERIC = "biuf"  # the dtype kinds that hold numbers
UNKNOWN = -1  # a length that the source does not tell: the value is absent, or an earlier axis is empty
_FULL_STOP = re.compile(r"\.(?<=\w\.)(?=\0)")
_FEW = 32  # cells; up to here, looking for repeats costs more than it saves
_MANY = 2**16  # cells; from here on, it pays to compile the loops over them


class Numbering(defaultdict[Any, int]):
    """Numbers keys in the order of their first use. Iterating gives the keys in that order."""

    def __init__(self, first: Iterable[Hashable] = ()) -> None:
        super().__init__(count().__next__)
        for key in first:
            self[key]

    def codes(self, keys: Iterable[Hashable], dtype: type = np.int64) -> Array:
        return np.fromiter(map(self.__getitem__, keys), dtype)


class Place(NamedTuple):
    """Where a value came from. `example` counts from 1, and is set where no row identifies the example."""

    file: str | None = None
    row: int | None = None
    column: str | int | None = None
    example: int | None = None

    def error(self, message: str, hint: str | None = None) -> DataError:
        message = f"example {self.example}: {message}" if self.example else message
        return DataError(message, hint=hint, file=self.file, row=self.row, column=self.column)

    def warn(self, message: str, hint: str | None = None) -> None:
        warnings.warn(str(self.error(message, hint)), ModelWarning, caller_level())

    def __str__(self) -> str:
        words = [self.file, self.row and f"row {self.row}", self.example and f"example {self.example}"]
        return ", ".join(str(word) for word in words if word) or "the example"


class CellFault(Exception):
    """What is wrong with item `index` of some sequence. The caller that knows where that item lies reports it."""

    def __init__(self, index: int, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.index, self.message, self.hint = int(index), message, hint


def printed(value: object) -> str:
    try:
        return str(value)
    except (ValueError, RecursionError):  # Python spells no integer of thousands of digits
        return "<a huge value>"


def loosely(words: Iterable[str]) -> list[str]:
    """Each in one form for all the spellings that differ in letter case, width, spaces or a final full stop."""
    plain = unicodedata.normalize("NFKC", "".join([word.replace("\0", "") + "\0" for word in words])).casefold()
    return _FULL_STOP.sub("", " ".join(plain.split()).replace(" \0", "\0").replace("\0 ", "\0")).split("\0")[:-1]


def shown(value: object) -> str:
    """A value as a message quotes it: on one line, and short."""
    text = printed(value)[:61]
    text = text if text.isprintable() else repr(text)[1:-1]
    return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}...`"


@dataclass(slots=True)
class Cells:
    """Cell c is `values[codes[c]]`, or `values[c]` without codes. Every value is used by some cell.

    `values` is a list of Python objects, or a flat array of numbers that nobody else holds.
    """

    values: list[Any] | Array
    codes: AnyIntegers | None = None

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def __getitem__(self, cell: int) -> Any:
        return self.values[cell if self.codes is None else self.codes[cell]]

    def spread(self, by_value: Array) -> Array:
        """One result for each cell, from one for each value."""
        codes = self.codes
        if codes is None or len(codes) < _MANY or by_value.dtype != np.int64 or by_value.ndim > 1:
            return by_value if codes is None else by_value[codes]
        from fgc.runtime.data.interning import look_up

        look_up(by_value, codes, found := np.empty(len(codes), np.int64))
        return found

    def first_with(self, value: int) -> int:
        return value if self.codes is None else int(np.argmax(self.codes == value))

    def take(self, cells: Integers) -> Cells:
        chosen = cells if self.codes is None else self.codes[cells]
        if isinstance(self.values, np.ndarray):
            return Cells(self.values[chosen])
        codes: AnyIntegers
        if len(self.values) > 16 * len(chosen):
            kept, codes = np.unique(chosen, return_inverse=True)
        else:
            used = np.zeros(len(self.values), bool)
            used[chosen] = True
            kept, codes = np.flatnonzero(used), (np.cumsum(used, dtype=np.int32) - 1)[chosen]
        return Cells(list(map(self.values.__getitem__, kept.tolist())), codes)

    def shared(self) -> Cells:
        """The same cells as a list of values with few repeats."""
        values = self.values
        if isinstance(values, np.ndarray):
            if len(values) <= _FEW:
                return Cells(values.tolist(), self.codes)
            if (found := _interned(values)) is not None:
                return Cells(found.values, self.spread(np.asarray(found.codes)))
            first, codes = distinct([values.astype(np.int64) if values.dtype.kind == "u" else values])
            return Cells(values[first].tolist(), self.spread(codes))
        if self.codes is not None or len(values) <= _FEW:
            return self
        kinds, numbering = set(map(type, values)), Numbering()
        if kinds == {str}:
            codes = numbering.codes(values)
            return Cells(list(numbering), codes)
        # The type is part of the key since True == 1. Sets and mappings cannot be keys, and stand for themselves.
        simple = all(issubclass(kind, str | int | float | np.generic | None) for kind in kinds)
        keys = values if simple else [value if isinstance(value, str | int) else id(value) for value in values]
        first, codes = distinct([numbering.codes(zip(map(type, values), keys, strict=True))])
        return Cells(list(map(values.__getitem__, first.tolist())), codes)

    def identities(self) -> Integers:
        """An integer for each cell, equal where the cells are, with text compared in NFC."""
        if isinstance(self.values, np.ndarray):
            return self.spread(np.unique(self.values, return_inverse=True)[1])
        cells = self.shared()
        return cells.spread(Numbering().codes(map(composed, map(printed, cells.values))))


class Tiled(Cells):
    """Several copies of some cells. Their `codes` are written out only if they are read."""

    def __init__(self, one: Cells, copies: int) -> None:
        self.one, self.copies, self.values = one, copies, one.values

    def __len__(self) -> int:
        return len(self.one) * self.copies

    @cached_property
    def codes(self) -> Integers:  # type: ignore[override]
        return np.tile(self.one.spread(np.arange(len(self.values))), self.copies)


def cells_of(flat: Array) -> Cells:
    """The cells of a flat array that nobody else holds."""
    if flat.dtype.kind in NUMERIC:
        return Cells(flat)
    found = _interned(flat, len(flat) / 64) if flat.dtype.kind in "OU" and flat.itemsize else None
    return Cells(flat.tolist()) if found is None else found


def _interned(flat: Array, most: float = math.inf) -> Cells | None:
    """The cells of a large array, as `Cells.shared` gives them."""
    if len(flat) < _MANY:
        return None
    from fgc.runtime.data.interning import interned  # late, since it imports numba

    if (found := interned(flat, most)) is None:
        return None
    cells = Cells(found[0].tolist())
    cells = cells.shared() if flat.dtype == object else cells  # equal objects may be several
    return Cells(cells.values, found[1] if cells.codes is None else cells.codes.astype(np.int32)[found[1]])


def chained(pieces: Sequence[Cells]) -> Cells:
    """The cells of all the pieces, in order."""
    pieces = [piece for piece in pieces if len(piece)] or [Cells([])]
    if len(pieces) == 1:
        return pieces[0]
    kinds = {piece.values.dtype.kind if isinstance(piece.values, np.ndarray) else "O" for piece in pieces}
    if len(kinds) == 1 and kinds != {"O"}:
        return Cells(np.concatenate([piece.spread(np.asarray(piece.values)) for piece in pieces]))
    pieces = [piece.shared() for piece in pieces]
    starts = offsets(np.array([len(piece.values) for piece in pieces]))
    codes = [piece.spread(np.arange(*starts[k : k + 2])) for k, piece in enumerate(pieces)]
    return Cells(list(chain.from_iterable(piece.values for piece in pieces)), np.concatenate(codes))


@dataclass(slots=True)
class Given:
    """One name's values in some examples, each in C order."""

    cells: Cells
    shapes: Integers  # [examples, axes]; may hold UNKNOWN
    where: Callable[[int, int], Place]  # of an example, and a cell counted from that example's first

    @property
    def start(self) -> Integers:
        """Where each example's cells begin, and where the last one's end."""
        if len(self.shapes) == 1:
            return np.array([0, len(self.cells)])
        return offsets(np.maximum(self.shapes, 0).prod(axis=1))

    def take(self, examples: AnyIntegers) -> Given:
        start, where = self.start, self.where
        if len(self.shapes) == 1 < len(examples):
            cells: Cells = Tiled(self.cells, len(examples))
        else:
            cells = self.cells.take(runs(start[examples], np.diff(start)[examples]))
        return Given(cells, self.shapes[examples], lambda example, cell: where(int(examples[example]), cell))

    def error(self, fault: CellFault) -> DataError:
        """The error for a fault in one of the cells."""
        start = self.start
        example = int(np.searchsorted(start, fault.index, "right")) - 1
        cell = fault.index - int(start[example])
        place, message = self.where(example, cell), fault.message
        if place.column is None and self.shapes.shape[1]:
            message += f", at index {[int(k) for k in np.unravel_index(cell, self.shapes[example])]}"
        return place.error(message, fault.hint)
