"""Tables whose columns have types: frames of any library, Parquet files, and arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import Array, as_numpy
from fgc.base.errors import DataError
from fgc.base.extras import Deferred
from fgc.runtime.data.cells import Place
from fgc.runtime.data.columns import TableColumn, objects, pa, whole
from fgc.runtime.data.nesting import SEQUENCES
from fgc.runtime.data.tables import Table

parquet = Deferred("pyarrow.parquet")
FRAME = "the data frame"
_BATCH_CELLS = 2**18  # of a Parquet file, that are read at a time


def _is_frame(kind: type) -> bool:
    if hasattr(kind, "__arrow_c_stream__"):  # which one column has too
        return any(hasattr(kind, name) for name in ("columns", "schema", "column_names"))
    return (hasattr(kind, "columns") and hasattr(kind, "shape")) or _collector(kind) is not None


def _collector(kind: type) -> str | None:
    """The method that computes a lazy frame: that of polars, Dask, an Arrow dataset or Ibis."""
    marks = {"collect": "collect_schema", "compute": "iterrows", "to_table": "to_batches", "to_pyarrow": "schema"}
    return next((name for name, mark in marks.items() if hasattr(kind, name) and hasattr(kind, mark)), None)


_told: Callable[[type], bool] = cache(_is_frame)


def is_frame(source: object) -> bool:
    """Told without importing any library of frames."""
    return _told(type(source))


def eager(source: Any) -> Any:
    """A frame as one of pandas, polars or Arrow that is in memory. Any other source stays as it is."""
    if not is_frame(source):
        return source
    if method := _collector(type(source)):
        source = getattr(source, method)()
    return source if hasattr(source, "iloc") or hasattr(source, "to_series") else pa.table(source)


def frame_table(frame: Any, file: str = FRAME, before: int = 0) -> Table:
    """The named levels of a pandas index are columns too, after the others. `before` rows come before the frame's."""
    frame = eager(frame)
    if hasattr(frame, "iloc"):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        width, header = frame.shape[1], [*frame.columns.tolist(), *levels]
        by_name = set(map(type, header)) == {str} and len(set(header)) == len(header)  # which is quicker

        def column(k: int) -> TableColumn:
            if k >= width:
                return _pandas(frame.index.get_level_values(header[k]))
            return _pandas(frame[header[k]] if by_name else frame.iloc[:, k])
    elif hasattr(frame, "to_series"):
        header = frame.columns

        def column(k: int) -> TableColumn:
            series = frame.to_series(k)
            with suppress(pa.ArrowException):
                if str(series.dtype) != "Object":
                    return whole(series.to_arrow())
            return objects(series.to_list())
    else:
        header = frame.column_names

        def column(k: int) -> TableColumn:
            return whole(frame.column(k))

    return Table(file, [str(name).strip() for name in header], np.arange(len(frame)) + before + 1, cache(column))


def _pandas(series: Any) -> TableColumn:
    """Python's objects stay what they are: Arrow would make a list of a set, and a record of an interval."""
    if series.dtype != object:
        with suppress(pa.ArrowException, TypeError, ValueError):
            numeric = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"  # Arrow asks much of a series
            column = whole(pa.array(series.values, from_pandas=True) if numeric else pa.array(series))
            if "extension" not in str(column.type):
                return column
    return as_numpy(series)


def arrays_table(arrays: Mapping[str, Any], group_by: str, file: str) -> Table:
    """The arrays that are as long as the one to group by are the columns. Each is fetched when it is first needed."""
    names = list(arrays)

    @cache
    def column(index: int) -> Array:
        value = as_numpy(arrays[names[index]])
        if not (isinstance(value, SEQUENCES) and np.iterable(value)):
            raise Place(file).error(f"`{names[index]}` is a single value, but `group by` needs one for each row")
        return value if isinstance(value, np.ndarray) else objects(value)

    def checked(index: int) -> Array:
        if len(column(index)) != count:
            raise Place(file).error(f"`{names[index]}` has {len(column(index))} rows, but `{group_by}` has {count}")
        return column(index)

    count = len(column(names.index(group_by)))
    return Table(file, names, np.arange(1, count + 1), checked, ordered=False)


def parquet_table(file: str) -> Table:
    content = files.read_bytes(file)
    most = max(limits.EXPANDED_BYTES, len(content))
    too_large = files.too_large(file, "split it, and name the files by a glob")
    with _as_parquet(file):
        opened, pieces, held = _opened(pa.BufferReader(content)), [], 0
        about = opened.metadata
        stored = sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups))
        if max(stored, 8 * about.num_rows * about.num_columns) > most:
            raise too_large
        for k in range(about.num_row_groups):
            pieces.append(opened.read_row_group(k, use_threads=False))
            if (held := held + pieces[-1].nbytes) > most:
                raise too_large
        frame = pa.concat_tables(pieces) if pieces else opened.schema_arrow.empty_table()
        frame.validate(full=True)
    return frame_table(frame, file)


def parquet_batches(file: str) -> Iterator[Any]:
    """A Parquet file's rows, as Arrow tables of a bounded size."""
    with files.opened(file) as stream, _as_parquet(file):
        opened = _opened(stream)
        for batch in opened.iter_batches(
            max(_BATCH_CELLS // max(opened.metadata.num_columns, 1), 1), use_threads=False
        ):
            batch.validate(full=True)
            yield pa.Table.from_batches([batch])


def _opened(stream: Any) -> Any:
    """Text stays a dictionary, or one long word in every row would take memory that no header tells of."""
    # The metadata of single columns is not looked at: if it is damaged, that aborts the process.
    texts = [column.path for column in parquet.read_metadata(stream).schema if column.physical_type == "BYTE_ARRAY"]
    return parquet.ParquetFile(stream, read_dictionary=texts, pre_buffer=False, buffer_size=2**20)


@contextmanager
def _as_parquet(file: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"is not a readable Parquet file: {str(error).strip()}", file=file) from None
