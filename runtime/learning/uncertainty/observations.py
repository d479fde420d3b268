"""The N of BIC: the rows of a long table of the examples, each counted by its example's weight.

An axis of a variable runs across the columns if its labels are listed, or if it is an axis of a weight too, as items
and coordinates are. Any other, such as time, runs down the rows. A row counts if some entry in it was observed.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fgc.base.arrays import Integers, Reals, offsets
from fgc.base.team import Team
from fgc.compiler.batch import MISSING, Batch
from fgc.compiler.grounding.families import Families
from fgc.compiler.grounding.inputs import Inputs
from fgc.compiler.ir.program import Program
from fgc.compiler.schema import Axis, Field
from fgc.runtime.core.parameters import Parameters
from fgc.runtime.learning.objective import Task
from fgc.runtime.learning.shard import Part


def observations(task: Task) -> float:
    return float(task.corpus.sum(partial(_of_part, alone=task.counts.examples == 1)))


def scored_entries(program: Program, known: Parameters, batch: Batch) -> dict[str, int]:
    """By variable, how many recorded values the likelihood is of. A number without a `~` is only conditioned on."""
    families, found = Families(program.schema, program.factors, Inputs(batch, known.all_keys(program))), {}
    for name in (name for name in program.random_variables if name in batch.columns):
        values = batch.columns[name].values
        if name in program.densities:
            cells = families.children - families.start[name][0]
            values = values[cells[(cells >= 0) & (cells < len(values))]]
        found[name] = int(np.count_nonzero(~np.isnan(values) if name in program.densities else values != MISSING))
    return found


def _of_part(part: Part, _: Team, *, alone: bool) -> Reals:
    """Variables with the same rows share a table, and an example counts by its longest."""
    program, batch, tables = part.compiled.program, part.batch, dict[tuple[Axis, ...], Integers]()
    for field in (program.schema.fields[name] for name in program.random_variables if name in batch.columns):
        down = [not is_columns(axis, program) for axis in field.axes]
        if alone and not any(down):  # one example with a weight for each entry: the entries are all that repeats
            down = [True] * len(down)
        axes = tuple(axis for axis, runs_down in zip(field.axes, down, strict=True) if runs_down)
        starts = offsets(batch.cells(axes).astype(np.int64))
        example, row = _observed_rows(batch, field, down)
        tables.setdefault(axes, np.full(starts[-1], -1))[starts[example] + row] = example
    counts = [np.bincount(owners[owners >= 0], minlength=batch.count) for owners in tables.values()]
    return np.asarray(part.weights @ np.max([np.zeros(batch.count), *counts], axis=0))


def is_columns(axis: Axis, program: Program) -> bool:
    """The spelling counts, so that a series of 4 steps keeps its rows in a model with `K = 4` states."""
    of_weights = (other for weight in program.weights.values() for other in weight.label_axes)
    return not axis.is_range or any(axis == other and axis.name == other.name for other in of_weights)


def _observed_rows(batch: Batch, field: Field, down: list[bool]) -> tuple[Integers, Integers]:
    """For each observed entry: (its example, its row there)."""
    column = batch.columns[field.name]
    cells: Integers = np.flatnonzero(column.values != MISSING if field.role == "var" else ~np.isnan(column.values))
    example = np.searchsorted(column.start, cells, "right") - 1
    rest, row, stride = cells - column.start[example], np.zeros_like(cells), np.ones_like(cells)
    for axis, runs_down in zip(field.axes[::-1], down[::-1], strict=True):
        length = batch.cells([axis]).astype(np.int64)[example]
        rest, at = np.divmod(rest, length)
        if runs_down:
            row += at * stride
            stride *= length
    return example, row
