"""Arrays and tables as files. A file's ending chooses its format, and it is replaced only once it is whole."""

from __future__ import annotations

import csv
import io
import json
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array
from fgc.base.errors import DataError
from fgc.compiler.schema import spelling
from fgc.runtime.core.reading import format_of
from fgc.runtime.data import frames
from fgc.runtime.data.cells import NUMERIC, Cells, shown
from fgc.runtime.data.notation import escaped
from fgc.runtime.data.scalars import is_missing, item
from fgc.runtime.data.sources import DELIMITED

ARRAY_FORMATS = (".npy", ".png")
TEXT_FORMATS = (*DELIMITED, "json", "jsonl", "conll")


@dataclass
class Sheet:
    """Named columns of equal length, whose cells may be nested."""

    header: list[str]
    columns: list[Sequence[Any] | Array]
    starts: Sequence[int] = ()  # the rows that begin an example, where an example has several
    single: bool = False  # its one row is all there is: it is saved as that row, not as a list of one
    delimiter: str = ","
    gaps: Sequence[tuple[int, bool]] = ()  # in .csv and .tsv: (the row below the gap, whether it is a blank line)
    headed: bool = True  # in those, whether the header is written

    def text(self, kind: str, file: str | None = None) -> str:
        if kind in DELIMITED:
            columns = [[name] * self.headed + _listed(column) for name, column in self.named()]
            gaps = [(row + self.headed, blank) for row, blank in self.gaps]
            return _delimited(columns, "\t" if kind == "tsv" else self.delimiter, file, gaps)
        if kind == "conll":
            return self._conll(file)
        rows = [
            _json(dict(zip(self.header, row, strict=True))) for row in zip(*map(_listed, self.columns), strict=True)
        ]
        if kind == "jsonl" or self.single:
            return "".join(f"{row}\n" for row in rows)
        return "[\n" + ",\n".join(rows) + "\n]\n"

    def named(self) -> Iterable[tuple[str, Any]]:
        return zip(self.header, self.columns, strict=True)

    def _conll(self, file: str | None) -> str:
        lines = list(map(" ".join, zip(*(conll_cells(column, file) for column in self.columns), strict=True)))
        for start in self.starts[1:]:
            lines[start - 1] += "\n"
        return "\n".join(lines) + "\n\n"

    def save(self, path: files.PathLike) -> None:
        file, kind = os.fspath(path), format_of(path)
        if kind in TEXT_FORMATS:
            files.write_text(path, self.text(kind, file))
        elif kind == "parquet":
            files.write_bytes(path, self._parquet(file))
        elif kind == "npz":
            stream = io.BytesIO()
            with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, column in self.named():
                    array = _typed(column[0] if self.single else column, f"`{name}`", file)
                    archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array), zipfile.ZIP_DEFLATED)
            files.write_bytes(path, stream.getvalue())
        else:
            raise _unwritable(file, "a table", [f".{kind}" for kind in (*TEXT_FORMATS, "parquet", "npz")])

    def _parquet(self, file: str) -> bytes:
        pyarrow, stream, arrays = __import__("pyarrow.parquet"), io.BytesIO(), []
        for column in self.columns:
            flat = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in NUMERIC
            try:
                arrays.append(pyarrow.array(column if flat else _listed(column)))
            except (pyarrow.ArrowException, ValueError, OverflowError):  # a column has one type
                arrays.append(pyarrow.array(_spelt(column)))
        pyarrow.parquet.write_table(pyarrow.table(arrays, names=self.header), stream)
        return stream.getvalue()


def write_rows(path: files.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Saves a table as .csv, .tsv, .json, .jsonl, .parquet or .npz."""
    columns: list[Any] = list(zip(*rows, strict=True)) or [[] for _ in header]
    Sheet(list(header), columns).save(path)


def write_array(path: files.PathLike, values: Any) -> None:
    """Saves an array as .npy, .json, .png (its values as they are, with true as 255), or a grid without a header."""
    file, suffix = os.fspath(path), files.suffix(path)
    if suffix == ".json":
        files.write_text(path, _json(_listed([values])[0]) + "\n")
        return
    array = _typed(values, "the array", file)
    if suffix in ARRAY_FORMATS:
        files.write_bytes(path, _npy(array) if suffix == ".npy" else _png(array, file))
    elif suffix[1:] not in DELIMITED:
        raise _unwritable(file, "an array", [*ARRAY_FORMATS, ".json", ".csv", ".tsv"])
    elif array.ndim > 2:
        raise DataError(f"cannot hold an array of shape {array.shape}", hint="use .npy or .json", file=file)
    else:
        files.write_text(path, _delimited(list(np.atleast_2d(array.T)), DELIMITED[suffix[1:]], file))


def conll_cells(column: Sequence[Any] | Array, file: str | None, gap: str = " ") -> list[str]:
    """Between tabs, a cell may hold spaces."""
    cells = _spelt(column)
    for cell in set(cells):
        content = cell.encode(errors="replace").replace(b" ", b"_" if gap == "\t" else b" ")
        if content.split() != [content]:
            raise DataError(
                f"cannot hold the cell {shown(cell)}, since spaces divide its columns", hint="use .csv", file=file
            )
    return cells


def _unwritable(file: str, what: str, known: Sequence[str]) -> DataError:
    return DataError(f"is not in a format that can hold {what}", hint=f"use one of {', '.join(known)}", file=file)


def _listed(column: Sequence[Any] | Array) -> list[Any]:
    """The cells as Python objects, with None for a missing one."""
    if isinstance(column, np.ndarray) and column.dtype != object:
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


def _spelt(column: Sequence[Any] | Array, escape: bool = False) -> list[str]:
    """Each cell's text, worked out once for each distinct cell."""
    cells = Cells(_listed(column)).shared()
    words = [
        "" if cell is None else _json(cell) if isinstance(cell, list | tuple | dict | set) else spelling(cell)
        for cell in cells.values
    ]
    spelt: list[str] = cells.spread(np.array(list(map(escaped, words)) if escape else words, object)).tolist()
    return spelt


def _delimited(
    columns: Sequence[Sequence[Any] | Array], delimiter: str, file: str | None, gaps: Sequence[tuple[int, bool]] = ()
) -> str:
    spelt, stream = [_spelt(column, escape=True) for column in columns], io.StringIO()
    if delimiter == "\t" and any(mark in "".join(column) for column in spelt for mark in "\t\n\r"):
        raise DataError("cannot hold a cell with a tab or a line break in it", hint="use .csv", file=file)
    # With this terminator the writer quotes a lone carriage return too.
    writer, rows, done = csv.writer(stream, delimiter=delimiter, lineterminator="\r\n"), zip(*spelt, strict=True), 0
    for row, blank in gaps:
        writer.writerows([*islice(rows, row - done), [] if blank else [""] * len(spelt)])
        done = row
    writer.writerows(rows)
    return stream.getvalue().replace("\r\n", "\n")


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
