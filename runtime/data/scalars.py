"""Cells as numbers and as text.

Each function that takes `Cells` raises a `CellFault` at a cell that it cannot read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from numbers import Integral, Number
from typing import Any, TypeVar

import numpy as np

from fgc.base import limits
from fgc.base.arrays import TIMES, Array, Flags, Integers, Reals, as_numpy
from fgc.compiler.schema import composed, spelling
from fgc.runtime.data.cells import CellFault, Cells, Numbering, printed, shown
from fgc.runtime.data.nesting import SEQUENCES

T = TypeVar("T")
GAPS = ("", "NA", "?")  # the cells that leave a `real` or `int` variable missing
_WHOLE = re.compile(r"\s*([+-]?\d{1,19})(?:\.0*)?\s*")


@dataclass(frozen=True)
class _Time:
    """One of numpy's dates or durations, without its claim to be an integer."""

    value: Any

    def __str__(self) -> str:
        return str(self.value)


def item(value: Any) -> Any:
    """A cell as a Python object, where it is a numpy scalar or a tensor without axes. A time is no number."""
    value = as_numpy(value)
    if isinstance(value, TIMES):
        return None if np.isnat(value) else _Time(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return item(value[()])
    return value.item() if isinstance(value, np.generic) else value


def is_missing(value: Any) -> bool:
    value = item(value)
    return value is None or (isinstance(value, float) and value != value)


def integer(value: Any) -> int | None:
    """The integer that a cell holds or spells, as `3`, `3.0` and `"3.0"` do."""
    value = item(value)
    if isinstance(value, str):
        value = int(match[1]) if (match := _WHOLE.fullmatch(value)) else None
    elif isinstance(value, float):
        value = int(value) if value.is_integer() else None
    return value if type(value) is int and abs(value) <= limits.INTEGER else None


def text(value: Any) -> str | None:
    """A cell's spelling. A whole float is spelt as an integer, since one gap turns a frame's integers into floats."""
    if isinstance(value, str):
        return str.__str__(value) if type(value) is str else value[:]
    value = item(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, _Time) and isinstance(value.value, np.datetime64):
        return spelling(value.value)
    if isinstance(value, date) or hasattr(value, "closed_left") or hasattr(value, "asfreq"):  # pandas' bins and periods
        return spelling(value)
    if is_missing(value) or not isinstance(value, Number) or (isinstance(value, int) and value.bit_length() > 256):
        return None
    return spelling(int(value) if isinstance(value, float) and value.is_integer() else value)


def _real(value: Any) -> float | None:
    value = item(value)
    if isinstance(value, Number) or (isinstance(value, str) and "_" not in value):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)  # type: ignore[arg-type]
    return None


def refusal(cell: int, value: Any, name: str, wanted: str, hint: str | None = None) -> CellFault:
    """Why a cell is not what `name` takes."""
    if is_missing(value) or (isinstance(value, str) and not value):
        what = "NaN" if isinstance(item(value), float) else "missing"
        return CellFault(cell, f"the data `{name}` is {what}", hint)
    if isinstance(item(value), SEQUENCES):
        return CellFault(cell, f"`{name}` has too many axes: a list stands where {wanted} is expected", hint)
    if isinstance(item(value), _Time | date | timedelta):
        hint = 'a date or a duration needs a unit, as in `(day - start) / numpy.timedelta64(1, "D")`'
    return CellFault(cell, f"{shown(value)} is not {wanted}, as `{name}` must be", hint)


def each(cells: Cells, read: Callable[[Any], T | None], name: str, wanted: str, *, gaps: bool = False) -> list[T]:
    """What `read` makes of each value; it returns None to refuse one. With `gaps`, a value might have been missing."""
    results: list[Any] = list(map(read, cells.values))
    if None in results:
        index = results.index(None)
        value = cells.values[index]
        is_mark = gaps and isinstance(value, str) and not re.search(r"\d", value.removeprefix("#DIV/0"))
        hint = f"if {shown(value)} means no value, name it in the option `missing`" if is_mark else None
        raise refusal(cells.first_with(index), value, name, wanted, hint)
    return results


def _in_bulk(values: Sequence[Any], kinds: tuple[type, ...], dtype: type) -> Array | None:
    """Converts a list in one call, if it holds only those kinds of number, or only strings that spell them."""
    found = set(map(type, values))
    if all(issubclass(kind, kinds) and kind not in (bool, np.timedelta64) for kind in found):
        with suppress(OverflowError):
            return np.array(values, dtype)
    elif found == {str} and "_" not in "".join(values):  # Python alone reads 1_0 as ten
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(float if dtype is np.float64 else int, values), dtype, len(values))
    return None


def reals(cells: Cells, name: str) -> Reals:
    values = cells.values
    numbers = values if isinstance(values, np.ndarray) else _in_bulk(values, (float, np.floating, Integral), np.float64)
    if numbers is None:
        numbers = np.array(each(cells, _real, name, "a number"))
    numbers = numbers.astype(np.float64, copy=False)
    if len(numbers) and np.isnan(numbers.min()):  # one pass, and no temporary array
        raise refusal(cells.first_with(int(np.isnan(numbers).argmax())), np.nan, name, "a number")
    return cells.spread(numbers)


def with_gaps(cells: Cells, name: str, *, whole: bool) -> Reals:
    """The cells of a `real` or `int` variable as reals, with NaN where one is missing."""

    def read(value: Any) -> float | None:
        gap = is_missing(value) or (isinstance(value, str) and value in GAPS)
        return np.nan if gap else _real(value)

    values = cells.values
    numbers = values if isinstance(values, np.ndarray) else _in_bulk(values, (float, np.floating, Integral), np.float64)
    numbers = np.asarray(each(cells, read, name, "a number", gaps=True) if numbers is None else numbers, np.float64)
    wrong = (
        (abs(numbers) >= 2**53) | (numbers - np.floor(numbers.clip(-1e300, 1e300)) > 0) if whole else np.isinf(numbers)
    )
    for index in np.flatnonzero(wrong)[:1].tolist():
        raise refusal(
            cells.first_with(index), values[index], name, "an integer below 2**53" if whole else "a finite number"
        )
    return cells.spread(numbers)


def apart_from_gaps(cells: Cells, *, numeric: bool) -> tuple[Cells, Flags]:
    """(the cells with a 1 in each that is missing, bool [cells]: those)."""
    if isinstance(cells.values, np.ndarray):
        gaps = cells.values != cells.values
        return Cells(np.where(gaps, 1, cells.values), cells.codes), cells.spread(gaps)
    marks = (*GAPS, "nan", "NaN") if numeric else ()
    gaps = np.array([value in marks if isinstance(value, str) else is_missing(value) for value in cells.values], bool)
    values = ["1" if gap else value for gap, value in zip(gaps.tolist(), cells.values, strict=True)]
    return Cells(values, cells.codes), cells.spread(gaps)


def integers_in_bulk(cells: Cells) -> Integers | None:
    """All the cells as integers, or None if they have to be looked at one by one."""
    values = cells.values
    numbers = values if isinstance(values, np.ndarray) else _in_bulk(values, (Integral,), np.int64)
    if numbers is None or numbers.dtype.kind == "b":
        return None
    if len(numbers) and not -limits.INTEGER <= numbers.min().item() <= numbers.max().item() <= limits.INTEGER:
        return None
    whole = numbers.astype(np.int64, copy=False)
    return None if numbers.dtype.kind == "f" and (whole != numbers).any() else cells.spread(whole)


def integers(cells: Cells, name: str) -> Integers:
    if (numbers := integers_in_bulk(cells)) is not None:
        return numbers
    cells = cells.shared()
    found = each(cells, lambda value: int(value) if type(item(value)) is bool else integer(value), name, "an integer")
    return cells.spread(np.array(found, np.int64))


def words(cells: Cells, name: str, vocabulary: Numbering) -> Integers:
    """Each cell's code in the vocabulary, which grows to hold it."""
    if isinstance(cells.values, list) and set(map(type, cells.values)) == {str}:
        return cells.spread(word_codes(cells.values, vocabulary))
    cells = cells.shared()
    return cells.spread(word_codes(each(cells, text, name, "text"), vocabulary))


def word_codes(texts: Sequence[str], vocabulary: Numbering) -> Integers:
    """The codes of the texts' composed forms."""
    return vocabulary.codes(texts if all(map(str.isascii, texts)) else map(composed, texts))


def id_codes(cells: Cells) -> Integers:
    """An integer for each cell, equal where the cells are spelt alike. It is 0 for an empty cell."""
    cells = cells.shared()
    values: Any = cells.values
    if set(map(type, values)) != {str}:
        values = [
            "" if is_missing(value) else printed(value) if (word := text(value)) is None else word for value in values
        ]
    return cells.spread(word_codes(values, Numbering([""])))
