"""A table's columns, which are Arrow arrays, and their passage to and from cells and numpy.

pyarrow is imported when a table is first read, and its compute functions, which take as long again, when one is first
called. `pyarrow.array` and `to_numpy` import pandas wherever it is installed, so text goes through buffers instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from fgc.base.arrays import AnyIntegers, Array, Bytes, Flags, Integers32, Objects, Reals, offsets
from fgc.base.extras import Deferred
from fgc.runtime.data.cells import Cells, Numbering

pa, pc = Deferred("pyarrow"), Deferred("pyarrow.compute")

# An Arrow array, in which text is `large_string` or a dictionary of that with 32-bit indices. Only what Arrow has no
# type for, such as sets of labels or cells of several types, is a numpy array.
TableColumn: TypeAlias = Any


def whole(column: Any) -> TableColumn:
    """An Arrow array or chunked array of any origin, in one piece and with text in the usual types."""
    coded = pa.types.is_dictionary(column.type)
    if str(column.type.value_type if coded else column.type) in ("string", "large_string", "string_view"):
        usual = coded_text() if coded else pa.large_string()
        column = column if column.type == usual else column.cast(usual)
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def coded_text() -> Any:
    """The type of text in which each distinct cell is held once."""
    return pa.dictionary(pa.int32(), pa.large_string())


def is_text(column: TableColumn) -> bool:
    return not isinstance(column, np.ndarray) and column.type in (pa.large_string(), coded_text())


def is_number(column: TableColumn) -> bool:
    """Or a bool."""
    return not isinstance(column, np.ndarray) and str(column.type).startswith(
        ("int", "uint", "float", "double", "bool")
    )


def of_texts(texts: Sequence[str]) -> TableColumn:
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    ends = offsets(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    return pa.LargeStringArray.from_buffers(len(encoded), pa.py_buffer(ends), pa.py_buffer(b"".join(encoded)))


def of_numbers(numbers: Array) -> TableColumn:
    """A flat array of numbers or bools."""
    content = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(content)])


def of_cells(cells: Cells) -> TableColumn:
    """Labels, of which some may be None."""
    if isinstance(cells.values, np.ndarray):
        return of_numbers(cells.spread(cells.values))
    cells = cells.shared()
    codes, labels = cells.spread(np.arange(len(cells.values))), [x for x in cells.values if x is not None]
    kinds = set(map(type, labels))
    if kinds not in ({str}, {int}, {bool}):
        return objects(list(cells.values))[codes]
    known = np.array([value is not None for value in cells.values])
    indices = of_numbers((np.cumsum(known) - 1)[codes])
    if not known.all():
        indices = pc.if_else(of_numbers(known[codes]), indices, pa.nulls(len(codes), pa.int64()))
    return (of_texts(labels) if kinds == {str} else of_numbers(np.array(labels))).take(indices)


def scalar(text: str) -> Any:
    return of_texts([text])[0]


def view(column: TableColumn, dtype: type, extra: int = 0) -> Array:
    """The numbers of a column, or with one `extra` its offsets. Those of nulls mean nothing."""
    return np.frombuffer(column.buffers()[1] or b"", dtype)[column.offset :][: len(column) + extra]


def mask(column: TableColumn) -> Flags:
    """A column of bools without nulls."""
    bits = np.unpackbits(np.frombuffer(column.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[column.offset :][: len(column)].view(bool)


def text_bytes(texts: TableColumn) -> Bytes:
    """The UTF-8 of all the cells of a `large_string` array, end to end."""
    ends = view(texts, np.int64, 1)
    return (
        np.frombuffer(texts.buffers()[2] or b"", np.uint8)[ends[0] : ends[-1]] if len(texts) else np.zeros(0, np.uint8)
    )


def holds(texts: TableColumn, marks: str) -> bool:
    """Whether any cell of a `large_string` array has one of these ASCII characters."""
    content = text_bytes(texts).tobytes()
    return any(mark in content for mark in marks.encode())


def begins_with(texts: TableColumn, marks: str) -> TableColumn:
    """For each cell of a `large_string` array, whether its first character is one of these ASCII ones."""
    is_mark, ends = np.zeros(256, bool), view(texts, np.int64, 1)
    is_mark[list(marks.encode())] = True
    return of_numbers(is_mark[np.append(text_bytes(texts), np.uint8(0))[ends[:-1] - ends[:1]]] & (np.diff(ends) > 0))


def is_empty(column: TableColumn) -> Flags:
    """Whether each cell is empty, in a column of text without nulls."""
    if column.type == coded_text():
        empty: Flags = is_empty(column.dictionary)[view(column.indices, np.int32)]
        return empty
    return np.asarray(np.diff(view(column, np.int64, 1)) == 0)


def take(column: TableColumn, rows: AnyIntegers | slice) -> TableColumn:
    return column[rows] if isinstance(rows, slice) or isinstance(column, np.ndarray) else column.take(of_numbers(rows))


def uncoded(column: TableColumn) -> TableColumn:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def concatenated(pieces: Sequence[TableColumn]) -> TableColumn:
    """One after another: as Python's objects, unless all have one type."""
    if not any(isinstance(piece, np.ndarray) for piece in pieces):
        with suppress(pa.ArrowInvalid):
            return pa.concat_arrays(list(map(uncoded, pieces)))
    return objects([cell for piece in pieces for cell in as_array(piece)])


def words(columns: Sequence[TableColumn]) -> Cells:
    """Columns of text, row by row. A null is None."""
    numbering, codes = Numbering(), np.empty((len(columns[0]), len(columns)), np.int32)
    for k, column in enumerate(columns):
        values, own = _coded(column)
        codes[:, k] = numbering.codes(values, np.int32)[own]
    cells = Cells(list(numbering), codes.ravel())
    is_tight = np.bincount(codes.ravel(), minlength=len(numbering)).all()  # a dictionary may hold more than is used
    return cells if is_tight else cells.take(np.arange(codes.size))


def _coded(column: TableColumn) -> tuple[list[Any], Integers32]:
    """(the distinct values as Python objects, each cell's index among them)."""
    column = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    indices = column.indices if column.type.index_type == pa.int32() else column.indices.cast(pa.int32())
    values, codes = column.dictionary.to_pylist(), view(indices, np.int32)
    if not indices.null_count:
        return values, codes
    return [*values, None], np.where(mask(indices.is_null()), len(values), codes)


def reals(column: TableColumn, gaps: Sequence[str], decimal_comma: bool) -> Reals | None:
    """A column of text as numbers, with NaN for the cells `gaps`; None if some other cell is no plain number."""
    texts = column.dictionary if column.type == coded_text() else column
    if column.null_count or (decimal_comma and holds(texts, ".")):
        return None
    if decimal_comma:
        texts = pc.replace_substring(texts, ",", ".")
    if gaps:
        texts = pc.if_else(pc.is_in(texts, of_texts(gaps)), scalar("nan"), texts)
    with suppress(pa.ArrowInvalid):
        numbers = view(texts.cast(pa.float64()), np.float64)
        return numbers[view(column.indices, np.int32)] if column.type == coded_text() else numbers
    return None


def as_array(column: TableColumn) -> Array:
    """Numbers as they are, with NaN for a null among floats; and all else as Python objects, with None."""
    if isinstance(column, np.ndarray):
        return column
    kind, types = column.type, pa.types
    if types.is_floating(kind) or (not column.null_count and (types.is_integer(kind) or types.is_boolean(kind))):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if types.is_fixed_size_list(kind) and not column.null_count:
        items = as_array(whole(column.flatten()))
        if items.dtype != object:
            return items.reshape(len(column), kind.list_size, *items.shape[1:])
    if (types.is_list(kind) or types.is_large_list(kind)) and types.is_floating(kind.value_type):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    with suppress(pa.ArrowNotImplementedError):  # which nested cells raise
        values, codes = _coded(column)
        shared: Objects = objects(values)[codes]
        return shared
    return objects(column.to_pylist())


def objects(values: Sequence[Any]) -> Objects:
    return np.fromiter(values, object, len(values))
