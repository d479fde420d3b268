"""Tables whose columns have types: pandas, polars and Arrow frames, Parquet files, and arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import Array, plain
from fgc.base.errors import DataError
from fgc.runtime.data.cells import Place
from fgc.runtime.data.nesting import SEQUENCES
from fgc.runtime.data.tables import Table

FRAME = "the data frame"
_FEW = 2**12  # texts, which are sooner made than looked up


def is_frame(source: object) -> bool:
    """Told without importing any library of frames."""
    return hasattr(type(source), "columns") and hasattr(type(source), "shape")


def frame_table(frame: Any, file: str = FRAME) -> Table:
    if hasattr(frame, "column_names"):
        return _table(file, frame.column_names, frame.num_rows, lambda k: _arrow(frame.column(k)))
    if hasattr(frame, "iloc"):
        return _table(file, frame.columns, len(frame), lambda k: _pandas(frame.iloc[:, k]))
    return _table(file, frame.columns, len(frame), lambda k: _polars(frame.to_series(k)))


def _pandas(series: Any) -> Array:
    """Each distinct text is made once, here and in the other kinds of frame."""
    found: Array
    in_arrow = series.dtype.type is str and getattr(series.dtype, "storage", "").startswith("pyarrow")
    if in_arrow or (hasattr(series.dtype, "categories") and series.dtype.categories.dtype.kind == "O"):
        codes, texts = series.factorize()
        found = _objects([*texts, None])[codes]
    else:
        found = plain(series)
    return found


def _polars(series: Any) -> Array:
    kind = series.dtype
    if str(kind).startswith(("String", "Categorical", "Enum")) and len(series) - series.null_count() > _FEW:
        texts = series.drop_nulls().unique().cast(str).to_list()
        codes = series.cast(str).replace_strict(texts, range(len(texts)), default=-1, return_dtype=int)
        found: Array = _objects([*texts, None])[codes.fill_null(-1).to_numpy()]
        return found
    while hasattr(kind, "inner"):
        kind = kind.inner
    exact = kind.is_numeric() and not kind.is_decimal() and not series.null_count()
    exact = exact or str(series.dtype) in ("Float16", "Float32")  # a code for missing values is matched in that width
    return np.asarray(series.to_numpy()) if exact else _objects(series.to_list())


def _arrow(column: Any) -> Array:
    column = column.dictionary_encode() if str(column.type) in ("string", "large_string") else column
    if hasattr(column.type, "index_type"):  # a dictionary
        pieces = [
            _objects([*chunk.dictionary.to_pylist(), None])[chunk.indices.cast("int64").fill_null(-1).to_numpy()]
            for chunk in column.chunks
        ]
        return np.concatenate([_objects([]), *pieces])
    kind = str(getattr(column.type, "value_type", column.type))
    exact = kind.startswith(("int", "uint", "halffloat", "float", "double", "bool")) and not column.null_count
    exact = exact or str(column.type) in ("halffloat", "float")  # a code for missing values is matched in that width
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
    return Table(file, [str(name).strip() for name in header], np.arange(1, count + 1), _loader(cache(fetch)))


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
    most = max(limits.EXPANDED_BYTES, len(content))
    too_large = files.too_large(file, "split it, and name the files by a glob")
    try:
        # The metadata of single columns is not looked at: if it is damaged, that aborts the process.
        about = pyarrow.parquet.read_metadata(pyarrow.BufferReader(content))
        stored = sum(about.row_group(k).total_byte_size for k in range(about.num_row_groups))
        if max(stored, 8 * about.num_rows * about.num_columns) > most:
            raise too_large
        # Text stays a dictionary, or one long word in every row would take memory that no header tells of.
        texts = [column.path for column in about.schema if column.physical_type == "BYTE_ARRAY"]
        parquet = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content), read_dictionary=texts)
        pieces, held = [], 0
        for k in range(about.num_row_groups):
            pieces.append(parquet.read_row_group(k, use_threads=False))
            if (held := held + pieces[-1].nbytes) > most:
                raise too_large
        frame = pyarrow.concat_tables(pieces) if pieces else parquet.schema_arrow.empty_table()
        frame.validate(full=True)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"is not a readable Parquet file: {str(error).strip()}", file=file) from None
    return frame
