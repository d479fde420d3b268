"""Pearl's `do`: entries that are set from outside, so that their own `~` no longer counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fgc.base.arrays import Flags
from fgc.base.errors import DataError
from fgc.compiler.batch import AMONG, Batch
from fgc.compiler.ir.program import Program
from fgc.runtime import data


class Intervention(dict[str, Any]):
    """Values by name or by entry, among the sources of an example."""


def intervened(program: Program, sources: Sequence[Any], read: Callable[[Sequence[Any]], Batch]) -> Batch:
    """The example that `read` makes of the sources, marked wherever it still holds the value of an intervention."""
    batch, marks = read(sources), dict[str, Flags]()
    if Intervention not in map(type, sources):
        return batch
    names = {size: [batch.words[code] for code in column.values.tolist()] for size, column in batch.names.items()}
    for source in (source for source in sources if isinstance(source, Intervention)):
        wanted = batch if source is sources[-1] else read([*sources, source])
        for key in source:
            name, cells, _ = data.entry(program.schema, key, batch.sizes_of(0), batch.domains, names)
            if name not in program.children:
                hint = "`given` and `observe` set data, and condition on a variable"
                raise DataError(f"`{name}` has no `~` for an intervention to replace", hint=hint)
            values, discrete = wanted.columns[name].values[cells], program.schema.fields[name].role == "var"
            if discrete and (values == AMONG).any():
                raise DataError(f"an intervention sets `{key}` to one label, not to a set or to likelihoods")
            held = batch.columns[name].values
            marked = marks.setdefault(name, np.zeros(len(held), bool))
            marked[cells] |= (held[cells] == values) & ((values >= 0) | (not discrete))
    return batch.intervening(program.schema, marks)
