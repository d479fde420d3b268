"""Arrays and tables as files. A file's ending chooses its format, and it is replaced only once it is whole."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array, Integers, offsets
from fgc.base.errors import DataError
from fgc.compiler.schema import spelling
from fgc.runtime.core.reading import format_of
from fgc.runtime.data import columns
from fgc.runtime.data.cells import NUMERIC, Cells, shown
from fgc.runtime.data.columns import TableColumn, objects, of_texts, pa, pc, scalar
from fgc.runtime.data.frames import parquet
from fgc.runtime.data.notation import escaped
from fgc.runtime.data.scalars import is_missing, item
from fgc.runtime.data.sources import DELIMITED

ARRAY_FORMATS = (".npy", ".png")
APPENDABLE = (*DELIMITED, "conll", "jsonl", "parquet")  # the formats that can be written some rows at a time
_NO_ROWS = np.zeros(0, np.int64)


@dataclass
class Sheet:
    """Named columns of equal length, whose cells may be nested."""

    header: list[str]
    columns: list[TableColumn]
    starts: Integers = field(default_factory=_NO_ROWS.copy)  # the rows that begin an example, where one has several
    single: bool = False  # its one row is all there is: it is saved as that row, not as a list of one
    delimiter: str = ","
    gaps: Sequence[tuple[int, bool]] = ()  # in .csv and .tsv: (the row below the gap, whether it is a blank line)
    headed: bool = True  # in those, whether the header is written

    @property
    def count(self) -> int:
        return len(self.columns[0])


def stacked(sheets: Sequence[Sheet]) -> Sheet:
    """One sheet under another; a column that one lacks is empty there."""
    if len(sheets) == 1:
        return sheets[0]
    header, before = sheets[0].header, offsets(np.array([sheet.count for sheet in sheets])).tolist()
    each = [sheet.columns for sheet in sheets]
    if any(sheet.header != header for sheet in sheets):
        header = [*dict.fromkeys(name for sheet in sheets for name in sheet.header)]
        named = [dict(zip(sheet.header, sheet.columns, strict=True)) for sheet in sheets]
        each = [
            [own.get(name, np.full(s.count, None)) for name in header] for s, own in zip(sheets, named, strict=True)
        ]
    return replace(
        sheets[0],
        header=header,
        columns=list(map(columns.concatenated, zip(*each, strict=True))),
        starts=np.concatenate([sheet.starts + done for sheet, done in zip(sheets, before, strict=False)]),
        gaps=[(done + row, blank) for sheet, done in zip(sheets, before, strict=False) for row, blank in sheet.gaps],
    )


def encoded(sheets: Iterable[Sheet], kind: str | None, file: str | None) -> Iterator[bytes]:
    """A file of that format, in pieces. If the format is `APPENDABLE`, the sheets must have the same columns."""
    if kind == "parquet":
        yield from _parquet(sheets)
    elif kind in APPENDABLE:
        for number, sheet in enumerate(sheets):
            if kind in DELIMITED:
                delimiter = "\t" if kind == "tsv" else sheet.delimiter
                if sheet.headed and not number:
                    yield _delimited(Sheet([], [of_texts([name]) for name in sheet.header]), delimiter, file)
                yield _delimited(sheet, delimiter, file)
            elif kind == "conll":
                gaps = [(row, True) for row in (*sheet.starts[1:].tolist(), sheet.count)]
                yield _lines([conll_cells(column, file) for column in sheet.columns], " ", gaps)
            else:
                yield _utf8("".join(f"{row}\n" for row in _json_rows(sheet)))
    elif kind == "json":
        rows = ",\n".join(_json_rows(sheet := stacked(list(sheets))))
        yield _utf8(f"{rows}\n" if sheet.single else f"[\n{rows}\n]\n")
    elif kind == "npz":
        yield _npz(stacked(list(sheets)), str(file))
    else:
        raise _unwritable(str(file), "a table", [f".{kind}" for kind in (*APPENDABLE, "json", "npz")])


def write_rows(path: files.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Saves a table as .csv, .tsv, .json, .jsonl, .parquet or .npz."""
    sheet = Sheet(list(header), list(map(objects, list(zip(*rows, strict=True)) or [()] * len(header))))
    files.write_pieces(path, encoded([sheet], format_of(path), os.fspath(path)))


def write_array(path: files.PathLike, values: Any) -> None:
    """Saves an array as .npy, .json, .png (its values as they are, with true as 255), or a grid without a header."""
    file, suffix = os.fspath(path), files.suffix(path)
    if suffix == ".json":
        files.write_text(path, _json(_python(values)) + "\n")
        return
    array = _typed(values, "the array", file)
    if suffix in ARRAY_FORMATS:
        files.write_bytes(path, _npy(array) if suffix == ".npy" else _png(array, file))
    elif suffix[1:] not in DELIMITED:
        raise _unwritable(file, "an array", [*ARRAY_FORMATS, ".json", ".csv", ".tsv"])
    elif array.ndim > 2:
        raise DataError(f"cannot hold an array of shape {array.shape}", hint="use .npy or .json", file=file)
    else:
        sheet = Sheet([], list(np.atleast_2d(array.T)))
        files.write_bytes(path, _delimited(sheet, DELIMITED[suffix[1:]], file))


def conll_cells(column: TableColumn, file: str | None, gap: str = " ") -> TableColumn:
    """The column as text. Between tabs, a cell may hold spaces."""
    texts = _spelt(column)
    for cell in texts.filter(pc.match_substring_regex(texts, f"^$|[\t-\r{gap}]"))[:1].to_pylist():
        raise DataError(
            f"cannot hold the cell {shown(cell)}, since spaces divide its columns", hint="use .csv", file=file
        )
    return texts


def _unwritable(file: str, what: str, known: Sequence[str]) -> DataError:
    return DataError(f"is not in a format that can hold {what}", hint=f"use one of {', '.join(known)}", file=file)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _listed(column: TableColumn) -> list[Any]:
    """The cells as Python objects, with None for a missing one."""
    column = columns.as_array(column)
    if column.dtype != object:
        gaps = column.dtype.kind == "f" and np.isnan(column).any()
        cells: list[Any] = (np.where(np.isnan(column), np.array(None), column) if gaps else column).tolist()
        return cells
    if set(map(type, column)) <= {str, int, bool}:
        return list(column)
    return list(map(_python, column))


def _python(cell: Any) -> Any:
    cell = item(cell)
    return _listed(cell) if isinstance(cell, np.ndarray) else None if is_missing(cell) else cell


def _json(value: object) -> str:
    def other(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return {"in": sorted(value, key=str)}
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(value, ensure_ascii=False, default=other)


def _json_rows(sheet: Sheet) -> list[str]:
    return [_json(dict(zip(sheet.header, row, strict=True))) for row in zip(*map(_listed, sheet.columns), strict=True)]


def _spelt(column: TableColumn) -> TableColumn:
    """Each cell's text, which is empty for a missing one. Arrow spells all but Python's objects and nested cells."""
    if isinstance(column, np.ndarray) or not (columns.is_text(column) or columns.is_number(column)):
        cells = Cells(_listed(column)).shared()
        words = [
            "" if cell is None else _json(cell) if isinstance(cell, list | tuple | dict | set) else spelling(cell)
            for cell in cells.values
        ]
        return columns.take(of_texts(words), cells.spread(np.arange(len(words))))
    texts = columns.uncoded(column).cast(pa.large_string())
    if pa.types.is_floating(column.type):
        texts = pc.if_else(pc.is_nan(column), scalar(""), texts)
    return texts.fill_null(scalar("")) if texts.null_count else texts


def _delimited(sheet: Sheet, delimiter: str, file: str | None) -> bytes:
    """Arrow's own writer of CSV would quote every cell that is text, as all are that were read from text."""
    marks, each = f'"\n\r{delimiter}', []
    for texts in map(_spelt, sheet.columns):
        if delimiter == "\t" and columns.holds(texts, "\t\n\r"):
            raise DataError("cannot hold a cell with a tab or a line break in it", hint="use .csv", file=file)
        texts = escaped(texts)
        is_lost = len(sheet.columns) == 1 or delimiter == " "  # an empty cell, unless it has quotes
        if is_lost or columns.holds(texts, marks):
            quoted = pc.binary_join_element_wise(
                scalar(""), pc.replace_substring(texts, '"', '""'), scalar(""), scalar('"')
            )
            texts = pc.if_else(pc.match_substring_regex(texts, f"[{marks}]" + "|^$" * is_lost), quoted, texts)
        each.append(texts)
    return _lines(each, delimiter, sheet.gaps)


def _lines(texts: Sequence[TableColumn], delimiter: str, gaps: Sequence[tuple[int, bool]]) -> bytes:
    """The rows of these columns, with the gaps of a `Sheet` among them."""
    last = pc.binary_join_element_wise(texts[-1], scalar(""), scalar("\n"))
    lines = pc.binary_join_element_wise(*texts[:-1], last, scalar(delimiter))
    content, ends = columns.text_bytes(lines).tobytes(), columns.view(lines, np.int64, 1)
    cuts = [0, *ends[[row for row, _ in gaps]].tolist(), len(content)]
    empty = (delimiter.join(['""' * (len(texts) == 1 or delimiter == " ")] * len(texts)) + "\n").encode()
    between = [b"\n" if blank else empty for _, blank in gaps]
    return b"".join(
        chain.from_iterable((content[a:b], gap) for a, b, gap in zip(cuts, cuts[1:], [*between, b""], strict=False))
    )


def _parquet(sheets: Iterable[Sheet]) -> Iterator[bytes]:
    """The columns have the types that they have in the first sheet."""
    stream, writer = io.BytesIO(), None
    for sheet in chain(sheets, [None]):
        if sheet is not None:
            table = pa.Table.from_arrays(list(map(_of_one_type, sheet.columns)), sheet.header)
            writer = writer or parquet.ParquetWriter(stream, table.schema)
            writer.write_table(table.cast(writer.schema))
        elif writer:
            writer.close()
        yield stream.getvalue()
        stream.seek(0)
        stream.truncate()


def _of_one_type(column: TableColumn) -> TableColumn:
    if not isinstance(column, np.ndarray):
        return columns.uncoded(column)
    try:
        return pa.array(column if column.ndim == 1 and column.dtype.kind in NUMERIC else _listed(column))
    except (pa.ArrowException, ValueError, OverflowError):
        return _spelt(column)


def _npz(sheet: Sheet, file: str) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, column in zip(sheet.header, map(columns.as_array, sheet.columns), strict=True):
            array = _typed(column[0] if sheet.single else column, f"`{name}`", file)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array), zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def _typed(values: Any, what: str, file: str) -> Array:
    """An array that needs no pickle."""
    try:
        array = np.asarray(values)
        array = np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        array = np.array(None)
    if array.dtype == object:
        raise DataError(f"cannot hold {what}, which has gaps or rows of different lengths", hint="use .json", file=file)
    return array


def _npy(array: Array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def _png(array: Array, file: str) -> bytes:
    from PIL import Image

    array = array * np.uint8(255) if array.dtype == bool else array
    if not array.size or not (array.ndim == 2 or array.shape[2:] == (3,)):
        raise DataError(f"cannot hold an array of shape {array.shape}", hint="use .npy or .json", file=file)
    highest = 2**16 - 1 if array.ndim == 2 else 255
    if array.dtype.kind not in NUMERIC or not ((array >= 0) & (array <= highest) & (array == array.round())).all():
        raise DataError(f"can hold only whole numbers from 0 to {highest}", hint="use .npy or .json", file=file)
    stream = io.BytesIO()
    Image.fromarray(array.astype(np.uint8 if array.max() < 256 else np.uint16)).save(stream, "PNG")
    return stream.getvalue()
