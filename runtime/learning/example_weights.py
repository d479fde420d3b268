"""The option `example_weights`: numbers, a file of them, or the name of a column of the examples."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.arrays import Flags, Reals, floats
from fgc.base.errors import DataError, OptionError
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Field, Schema

Given = Reals | str | None  # numbers, a column's name, or 1 for each example


def is_column(value: Any, folder: str = "") -> bool:
    """A text names a column, unless there is such a file or it is plainly meant as one."""
    if not isinstance(value, str):
        return False
    return not (os.path.isfile(os.path.join(folder, value)) or files.suffix(value) in (".npy", ".txt", ".csv"))


def read(name: str, value: Any) -> Reals | str:
    if is_column(value):
        return str(value)
    if isinstance(value, str | os.PathLike) and files.suffix(value) == ".npy":
        from fgc.runtime.data.binary import npy_array

        value = npy_array(files.read_bytes(value), os.fspath(value))
    elif isinstance(value, str | os.PathLike):
        value = files.read_text(value).split()
    try:
        weights = floats(value)
    except (TypeError, ValueError, OverflowError):
        weights = np.array(np.nan)
    if weights.ndim != 1 or not _allowed(weights).all() or not weights.any():
        raise OptionError(f"`{name}` must be a finite number of at least 0 for each example, and not all 0")
    return weights


def _allowed(weights: Reals) -> Flags:
    return np.asarray((weights >= 0) & (weights < 1e100))


def schema(own: Schema, given: Given) -> Schema:
    """What to read examples by: the model's schema, with the column if one is named."""
    if not isinstance(given, str):
        return own
    if given in own.sizes:
        raise OptionError(f"`example_weights` names `{given}`, which is a size of the model", hint="rename the column")
    if given not in own.fields:
        return replace(own, fields={**own.fields, given: Field(given, "data", (), "real")})
    field = own.fields[given]
    if field.role != "data" or field.axes or field.type not in ("real", "int"):
        raise OptionError(f"`example_weights` names `{given}`, which is not one `real` or `int` datum of an example")
    return own


def split(own: Schema, batch: Batch, given: Given) -> tuple[Batch, Reals]:
    """(a batch that was read by `schema`, as the model takes it; the weights of its examples, 0 if left out)."""
    if isinstance(given, str):
        weights = batch.blanked(schema(own, given).fields[given], batch.columns[given].values)
        weights = np.where(batch.kept, weights, 0.0)
        for example in np.flatnonzero(~_allowed(weights))[:1].tolist():
            raise DataError(
                f"{batch.place(example)}: the example weight `{given}` is not a finite number of at least 0"
            )
        return batch if given in own.fields else batch.without([given]), weights
    return batch, np.where(batch.kept, 1.0 if given is None else matching(given, batch.count), 0.0)


def matching(weights: Reals, count: int) -> Reals:
    if len(weights) != count:
        raise OptionError(f"`example_weights` has {len(weights):,} numbers, for {count:,} examples")
    return weights


def require_some(some: bool) -> None:
    if not some:
        raise DataError("no example has a weight above 0", hint="one that `drop_incomplete` leaves out has 0")
