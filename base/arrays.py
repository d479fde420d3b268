"""Array types, and the few idioms of ragged arrays that every layer uses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets(lengths: Array) -> Array:
    """[0, l0, l0 + l1, ...]: where each of several runs starts, and where the last ends."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def runs(starts: Array, lengths: Array) -> Array:
    """The concatenation of `arange(start, start + length)` for each start and length."""
    bounds = offsets(lengths)
    result: Array = np.repeat(starts - bounds[:-1], lengths)
    result += np.arange(bounds[-1])
    return result


def put_runs(target: Array, starts: Array, lengths: Array, values: Array) -> None:
    """`target[runs(starts, lengths)] = values`, which is one copy where the runs lie end to end from 0."""
    adjacent = np.array_equal(starts, offsets(lengths)[:-1])
    target[slice(len(values)) if adjacent else runs(starts, lengths)] = values


def owners(start: Array) -> Array:
    """For each element of the runs that `start` delimits, the number of its run."""
    return np.repeat(np.arange(len(start) - 1, dtype=np.int32), np.diff(start))


def distinct(columns: list[Array]) -> tuple[Array, Array]:
    """Numbers the distinct rows of equally long columns: (one row for each number, each row's number)."""
    count = len(columns[0])
    code, codes = np.zeros(count, np.int64), 1
    for column in columns:
        if column.dtype.kind == "f" or (count and int(column.max()) - int(column.min()) > 2**30):
            column = np.unique(column, return_inverse=True)[1]
        low, high = (int(column.min()), int(column.max())) if count else (0, 0)
        if codes * (high - low + 1) > 2**62:
            code, codes = np.unique(code, return_inverse=True)[1], count
        code = code * (high - low + 1) + (column.astype(np.int64) - low)
        codes *= high - low + 1
    if codes > 4 * count + 1024:
        found, code = np.unique(code, return_inverse=True)
        codes = len(found)
    row = np.full(codes, -1)
    row[code[::-1]] = np.arange(count - 1, -1, -1)
    return row[row >= 0], (np.cumsum(row >= 0) - 1)[code]
