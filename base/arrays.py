"""Array types, and the few idioms of ragged arrays that every layer uses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Reals32 = NDArray[np.float32]
AnyReals = NDArray[np.floating[Any]]
Integers = NDArray[np.int64]
Integers32 = NDArray[np.int32]
Integers8 = NDArray[np.int8]
AnyIntegers = NDArray[np.integer[Any]]  # of any width, signed or not
Unsigned32 = NDArray[np.uint32]  # indices in kernels, where a signed one costs a test for a negative value
Unsigned64 = NDArray[np.uint64]  # bit sets, hashes and the states of random streams
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Objects = NDArray[np.object_]
Array = NDArray[Any]  # the user's data or the model's types decide its dtype
TIMES = (np.datetime64, np.timedelta64)  # numpy takes these for integers, in whatever unit they happen to have


def as_numpy(value: Any) -> Any:
    """A tensor, series, frame or masked array as an ordinary array, in which a missing entry is None or NaN.

    Dates and durations become objects, so that no later step can make counts of nanoseconds of them.
    """
    if type(value) is np.ndarray:
        return _time_objects(value) if value.dtype.kind in "mM" else value
    if not hasattr(value, "__array__") or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ma.MaskedArray):
        array = as_numpy(np.asarray(value))
        if not np.ma.getmaskarray(value).any():
            return array
        return np.where(value.mask, np.nan if value.dtype.kind in "iuf" else np.array(None), array)
    if hasattr(value, "detach"):  # PyTorch
        return np.asarray(value.detach().cpu())
    if hasattr(value, "columns") and not hasattr(value, "iloc"):  # polars and Arrow cast a frame to one type
        columns = [as_numpy(column) for column in getattr(value, "get_columns", lambda: value.columns)()]
        if any(column.dtype == object for column in columns):
            return np.stack(columns, axis=1, dtype=object)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and hasattr(value, "isna"):  # pandas has several kinds of missing value
        objects = np.array(value.astype(object), object)
        objects[np.asarray(value.isna())] = None
        return objects
    return as_numpy(array)


def _time_objects(times: Array) -> Objects:
    objects = np.fromiter(times.flat, object, times.size).reshape(times.shape)
    objects[np.isnat(times)] = None
    return objects


def floats(value: Any) -> Reals:
    """A copy in float64. It raises TypeError or ValueError unless the value is numbers, which times are not."""
    array = as_numpy(np.asarray(as_numpy(value)))
    if array.dtype == object and any(isinstance(item, TIMES) for item in array.flat):
        raise TypeError("a date or a duration is not a number")
    return np.array(array, np.float64)


def binned(bins: AnyIntegers, values: Array, count: int = 0) -> Reals:
    """The sum of the values in each of at least `count` bins. `np.bincount` alone gives integers if there are none."""
    return np.bincount(bins, values, count).astype(np.float64, copy=False)


def offsets(lengths: AnyIntegers | Flags) -> Integers:
    """[0, l0, l0 + l1, ...]: where each of several runs starts, and where the last ends."""
    result = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=result[1:])
    return result


def runs(starts: AnyIntegers, lengths: AnyIntegers) -> Integers:
    """The concatenation of `arange(start, start + length)` for each start and length."""
    bounds = offsets(lengths)
    result: Integers = np.repeat(starts - bounds[:-1], lengths)
    result += np.arange(bounds[-1])
    return result


def put_runs(target: Array, starts: Integers, lengths: AnyIntegers, values: Array) -> None:
    """`target[runs(starts, lengths)] = values`, which is one copy where the runs lie end to end from 0."""
    adjacent = np.array_equal(starts, offsets(lengths)[:-1])
    target[slice(len(values)) if adjacent else runs(starts, lengths)] = values


def owners(start: Integers) -> Integers32:
    """For each element of the runs that `start` delimits, the number of its run."""
    return np.repeat(np.arange(len(start) - 1, dtype=np.int32), np.diff(start))


def distinct(columns: list[Array]) -> tuple[Integers, Integers]:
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
