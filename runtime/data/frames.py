"""Tables whose columns have types: pandas, polars and Arrow frames, Parquet files, and arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import Array
from fgc.base.errors import DataError
from fgc.runtime.data.cells import NUMERIC, Place
from fgc.runtime.data.nesting import SEQUENCES, plain
from fgc.runtime.data.tables import Table

FRAME = "the data frame"


def is_frame(source: object) -> bool:
    """Told without importing any library of frames."""
    return hasattr(type(source), "columns") and hasattr(type(source), "shape")


def frame_table(frame: Any, file: str = FRAME) -> Table:
    if hasattr(frame, "column_names"):
        return _table(file, frame.column_names, frame.num_rows, lambda k: _arrow(frame.column(k)))
    if hasattr(frame, "iloc"):
        return _table(file, frame.columns, len(frame), lambda k: plain(frame.iloc[:, k]))
    return _table(file, frame.columns, len(frame), lambda k: _polars(frame.to_series(k)))


def _polars(series: Any) -> Array:
    exact = series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count())
    return np.asarray(series.to_numpy()) if exact else _objects(series.to_list())


def _arrow(column: Any) -> Array:
    exact = str(column.type).startswith(("int", "uint", "float", "double", "bool")) and not column.null_count
    return np.asarray(column.to_numpy()) if exact else _objects(column.to_pylist())


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def arrays_table(arrays: Mapping[str, Any], group_by: str, file: str) -> Table:
    """The arrays that are as long as the one to group by are the columns. Each is fetched when it is first needed."""
    names = list(arrays)

    @cache
    def column(index: int) -> Array:
        value = plain(arrays[names[index]])
        if not (isinstance(value, SEQUENCES) and np.iterable(value)):
            raise Place(file).error(f"`{names[index]}` is a single value, but `group by` needs one for each row")
        return value if isinstance(value, np.ndarray) else _objects(value)

    def checked(index: int) -> Array:
        if len(column(index)) != count:
            raise Place(file).error(f"`{names[index]}` has {len(column(index))} rows, but `{group_by}` has {count}")
        return column(index)

    count = len(column(names.index(group_by)))
    return Table(file, names, np.arange(1, count + 1), _loader(checked), ordered=False)


def _table(file: str, header: Sequence[object], count: int, fetch: Callable[[int], Array]) -> Table:
    column, empty = cache(fetch), np.arange(count)
    for index in range(len(header)):
        if len(empty):
            empty = empty[_is_empty(column(index)[empty])]
    rows = np.delete(np.arange(count), empty)
    load = _loader((lambda index: column(index)[rows]) if len(empty) else column)
    return Table(file, [str(name).strip() for name in header], rows + 1, load)


def _is_empty(cells: Array) -> Array:
    if cells.dtype.kind in NUMERIC:
        return np.asarray(np.isnan(cells))
    return np.array([cell is None or (isinstance(cell, str) and not cell) for cell in cells], bool)


def _loader(column: Callable[[int], Array]) -> Callable[[Sequence[int]], Array]:
    def load(indices: Sequence[int]) -> Array:
        columns = list(map(column, indices))
        if len(columns) == 1:
            return columns[0]
        if any(array.ndim > 1 for array in columns):
            columns = [_objects(list(array)) for array in columns]
        mixed = len({array.dtype.kind.replace("i", "f").replace("u", "f") for array in columns}) > 1
        return np.stack(columns, axis=1, dtype=object if mixed else None)

    return load


def arrow(file: str) -> ModuleType:
    """pyarrow with its Parquet module."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError("Parquet needs pyarrow", hint="install it with `pip install pyarrow`", file=file) from None
    module: ModuleType = pyarrow
    return module


def parquet_frame(file: str) -> Any:
    pyarrow, content = arrow(file), files.read_bytes(file)
    try:
        parquet = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = [parquet.metadata.row_group(k) for k in range(parquet.metadata.num_row_groups)]
        cells = sum(group.column(k).num_values for group in groups for k in range(group.num_columns))
        size = max(sum(group.total_byte_size for group in groups), 8 * max(cells, parquet.metadata.num_rows))
        if size > max(limits.EXPANDED_BYTES, len(content)):
            raise files.too_large(file, "split it, and name the files by a glob")
        frame = parquet.read(use_threads=False)
        frame.validate(full=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"is not a readable Parquet file: {str(error).strip()}", file=file) from None
    return frame
