"""The option `example_weights` as a pandas series, which is paired with the examples by its index."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fgc.base.arrays import Integers, as_numpy
from fgc.base.errors import DataError
from fgc.compiler import indexes
from fgc.compiler.schema import Schema, composed
from fgc.runtime.core.reading import ReadOptions, split
from fgc.runtime.data.alignment import in_order_of_rows
from fgc.runtime.data.cells import shown
from fgc.runtime.data.scalars import text
from fgc.runtime.data.sources import Reader, listed, rereadable

_NAME = "example_weights"


def with_ordered_weights(schema: Schema, examples: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """(the examples, the options with such a series as an array). Its index holds ids, or a frame's rows."""
    series = options[_NAME]
    if series.ndim != 1 or hasattr(examples, "dask"):
        return examples, dict(options)
    examples, index = rereadable(examples), indexes.indexes(series)[0]
    sources = listed(examples)
    only: Any = sources[0] if len(sources) == 1 else None
    values = only.values() if isinstance(only, Mapping) else [only]
    rows = next((value for value in values if hasattr(value, "iloc") and len(value) == len(series)), None)
    if schema.group_by is not None and not index.is_default and (rows is None or index.name == schema.group_by):
        if ids := Reader(schema, ReadOptions.of(**split(options)[0])).part(sources).ids:
            cells = ids.cells.shared()
            series = cells.spread(_by_id(series, index, [composed(text(value) or "") for value in cells.values]))
    elif rows is not None:
        series = in_order_of_rows(schema, _NAME, series, rows)
    return examples, {**options, _NAME: series}


def _by_id(series: Any, index: indexes.Index, ids: list[str]) -> Integers:
    places = {label: at for at, label in enumerate(index.spellings)}
    if len(places) < len(series):
        raise DataError(f"the index of `{_NAME}` has an id twice", hint=indexes.BY_POSITION)
    for lost in (each for each in ids if each not in places):
        raise DataError(f"the index of `{_NAME}` lacks the id {shown(lost)}", hint=indexes.BY_POSITION)
    found: Integers = np.asarray(as_numpy(series))[[places[each] for each in ids]]
    return found
