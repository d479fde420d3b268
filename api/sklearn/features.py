"""scikit-learn's `X`, in any of its forms, as examples that fgc reads."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from fgc.base import limits
from fgc.base.arrays import TIMES, as_numpy
from fgc.base.errors import DataError, listing
from fgc.compiler.indexes import is_labelled
from fgc.compiler.schema import Field, Schema
from fgc.runtime.data.cells import Place
from fgc.runtime.data.columns import as_array
from fgc.runtime.data.frames import eager, frame_table, is_frame
from fgc.runtime.data.tables import Header, Table, listed_columns

Examples = list[dict[str, Any]]


class InputError(DataError, ValueError):
    """A fault in `X` or `y`. scikit-learn's callers catch ValueError."""


def examples_of(X: Any, schema: Schema, fixed: Collection[str], estimator: Any, reset: bool) -> Examples:
    """A mapping by name for each item of `X`. `fixed` are the sizes that all examples share.

    Columns that are read by position are recorded on the estimator if `reset`, and otherwise checked against it.
    """
    if X is None or (isinstance(X, Mapping | str | os.PathLike) and not sparse.issparse(X)):
        hint = "`Model.fit` and `Model.predict` take files, and mappings of arrays"
        raise InputError(f"X must hold one item for each example, and is a {type(X).__name__}", hint=hint)
    fields = [field for field in schema.fields.values() if field.role == "data"]
    if is_frame(X := eager(X)):
        columns = _by_name(X, schema)
        if columns and all(field.name in columns for field in fields):
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if columns.keys() & {field.name for field in fields}:
            absent = [f"`{field.name}`" for field in fields if field.name not in columns]
            raise InputError(f"X has no column for {listing(absent)}")
    elif isinstance(X, Iterator):
        X = list(X)
    _refuse_times(X)
    if _is_matrix(X, fields, fixed):
        return _rows(validate_data(estimator, X, reset=reset, accept_sparse="csr"), fields)
    if is_frame(X):
        X = validate_data(estimator, X, reset=reset, dtype=None, ensure_all_finite=False)
    elif sparse.issparse(X):
        raise InputError("a sparse X needs a model whose data is one `bag`, one vector, or single numbers")
    return [_named(item, fields) for item in X]


def _refuse_times(X: Any) -> None:
    """scikit-learn would cast them to counts of their unit."""
    rows = as_numpy(X) if is_frame(X) or isinstance(X, np.ndarray) else X if isinstance(X, list | tuple) else ()
    if not isinstance(rows, np.ndarray):
        rows = [cell for row in rows[:1] if isinstance(row, list | tuple | np.ndarray) for cell in row]
    cells = rows if isinstance(rows, list) else rows.flat if rows.dtype == object else ()
    if any(issubclass(kind, (*TIMES, date, timedelta)) for kind in set(map(type, cells))):
        raise InputError("X holds dates or durations", hint="divide them by a unit of time")


def takes_matrix(schema: Schema, fixed: Collection[str]) -> bool:
    """Whether a row of numbers can be an example's data."""
    fields = [field for field in schema.fields.values() if field.role == "data"]
    return _is_bag(fields) or _is_row(fields, fixed)


def _is_bag(fields: list[Field]) -> bool:
    return len(fields) == 1 and fields[0].type == "bag" and not fields[0].axes


def _is_row(fields: list[Field], fixed: Collection[str]) -> bool:
    """Whether the data is one vector of a fixed length, or single numbers."""
    if not fields or any(field.type not in ("real", "int") for field in fields):
        return False
    axes = [axis for field in fields for axis in field.axes]
    return not axes or (len(fields) == len(axes) == 1 and all(size in fixed for size in axes[0].sizes))


def _is_matrix(X: Any, fields: list[Field], fixed: Collection[str]) -> bool:
    """Whether `X` is to be read as [examples, features]."""
    if _is_bag(fields):
        numeric = (is_frame(X) or isinstance(X, np.ndarray)) and np.asarray(X).dtype.kind == "f"
        return bool(sparse.issparse(X) or numeric)
    if not _is_row(fields, fixed):
        return False
    if sparse.issparse(X) or is_frame(X):
        return True
    first = next(iter(X if hasattr(X, "__iter__") else np.asarray(X)), ())
    single_value = len(fields) == 1 and not fields[0].axes and not np.ndim(first)
    by_label = is_labelled(type(first)) and bool(fields[0].axes)
    return not (single_value or by_label or isinstance(first, Mapping | str | os.PathLike))


def _rows(matrix: Any, fields: list[Field]) -> Examples:
    name = fields[0].name
    if _is_bag(fields):  # a feature is named by its column's number
        matrix = sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        columns, values = (np.split(part, matrix.indptr[1:-1]) for part in (matrix.indices.astype(str), matrix.data))
        return [{name: dict(zip(c.tolist(), v.tolist(), strict=True))} for c, v in zip(columns, values, strict=True)]
    if sparse.issparse(matrix):
        if (cells := matrix.shape[0] * matrix.shape[1]) > limits.CELLS:
            hint = f"declare `data {name}: bag` and its weight over `text`, which keeps it sparse"
            raise InputError(f"as a dense matrix X would have {cells:,} cells, above {limits.CELLS:,}", hint=hint)
        matrix = matrix.toarray()
    if fields[0].axes:
        return [{name: row} for row in matrix]
    names = [field.name for field in fields]
    if matrix.shape[1] != len(names):
        raise InputError(f"X has {matrix.shape[1]} columns, and the model's data are {listing(names)}")
    return [dict(zip(names, row, strict=True)) for row in matrix.tolist()]


def _by_name(frame: Any, schema: Schema) -> dict[str, Any]:
    """For each name that the frame has columns for, its value in each row."""
    table = frame_table(frame)
    header, found = Header(table.header, schema.fields, Place(table.file)), {}
    for name, field in schema.fields.items():
        wanted = [field.column] if isinstance(field.column, str) else listed_columns(field) * (field.role == "data")
        each = [header.find(title) for title in wanted]
        if own := header.find(name):
            found[name] = _cells(table, own[0])
        elif each and all(each):
            columns = [_cells(table, number) for numbers in each for number in numbers]
            found[name] = columns[0] if len(columns) == 1 else list(map(list, zip(*columns, strict=True)))
        elif any(each):
            raise InputError(f"X has no column `{wanted[each.index([])]}` for `{name}`")
    return found


def _cells(table: Table, column: int) -> list[Any]:
    cells = as_array(table.column(column))
    return list(cells) if cells.ndim > 1 else cells.tolist()


def _named(item: Any, fields: list[Field]) -> dict[str, Any]:
    if isinstance(item, Mapping) and (len(fields) != 1 or fields[0].name in item):
        return dict(item)
    if len(fields) == 1:
        return {fields[0].name: item}
    if fields and not any(field.axes for field in fields) and np.shape(item) == (len(fields),):
        return {field.name: value for field, value in zip(fields, item, strict=True)}
    raise InputError(f"each item of X must be a mapping, since the model has {len(fields)} data names")
