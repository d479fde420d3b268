"""Tables as examples: each name's cells, row by row, and then gathered by example."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fgc.base.arrays import Array, Integers, owners
from fgc.compiler.schema import Axis, Field, Schema
from fgc.compiler.tags import is_chunk_tag
from fgc.runtime.data import grouping
from fgc.runtime.data.cells import CellFault, Cells, Given, Place, shown
from fgc.runtime.data.lists import as_lists
from fgc.runtime.data.nesting import depth, flatten, stacked
from fgc.runtime.data.notation import NUMBER, interpreted
from fgc.runtime.data.parts import SourcePart, Unused, along_rows, names_key, numbered, on_rows
from fgc.runtime.data.scalars import GAPS, reals
from fgc.runtime.data.sizes import declaration
from fgc.runtime.data.tables import Table, find_columns, is_pattern

_TOTALS = ("total", "totals", "grand total", "sum")
_NONE_IS_A_VALUE = ("feats", "misc")  # the columns of CoNLL-U in which `_` says that there is nothing to tell


@dataclass(frozen=True)
class RowLayout:
    """How a table holds examples: example e is the rows `start[e]:start[e + 1]`."""

    table: Table  # with the empty rows that count
    columns: Mapping[str, list[int]]
    by_row: Mapping[str, Given]  # each name, as if every row were an example
    along: Mapping[str, Axis]  # the names whose first axis runs along the rows, with that axis
    start: Integers
    ids: Given | None  # each example's cell in the column to group by


def layout_of(
    schema: Schema, fields: Mapping[str, Field], table: Table, *, excerpt: bool = False, regroup: bool = False
) -> RowLayout:
    """An `excerpt` is some rows of a table, and may begin inside an example. `regroup` gathers each id's rows."""
    columns, group = find_columns(schema, fields, table)
    by_row = {name: _by_row(fields[name], table, found) for name, found in columns.items()}
    check_footer(fields, table, by_row)
    along = {name: fields[name].axes[0] for name in by_row if by_row[name].shapes.shape[1] < len(fields[name].axes)}
    row_axes = [axis for name, axis in along.items() if name in schema.fields]
    for key in map(names_key, schema.sizes):  # a table of edges may have an `id` column of its own
        if key in along and row_axes and along[key] not in row_axes:
            del along[key], by_row[key], columns[key]
    if not (along or isinstance(schema.group_by, str)):
        group = None
    if regroup and along and group is not None:  # a row without an id is then no row
        table = grouping.regrouped(table, group)
        by_row = {name: _by_row(fields[name], table, found) for name, found in columns.items()}
    elif table.gaps is not None:
        held = [fields[name] for name in columns]
        named = any(key in along for key in map(names_key, schema.sizes))
        table, count = grouping.settled(table, held, [fields[name] for name in along], group, named), len(table.rows)
        if len(table.rows) > count:
            by_row = {name: _by_row(fields[name], table, found) for name, found in columns.items()}
    if along:
        start, ids = grouping.examples(schema, table, group, excerpt)
    else:
        start, ids = np.arange(len(table.rows) + 1), None if group is None else grouping.ids_in(table, group)
    return RowLayout(table, columns, by_row, along, start, ids)


def check_header(fields: Mapping[str, Field], layout: RowLayout) -> None:
    """Where columns go by number, a file without a header would lose its first row in silence."""
    table = layout.table
    if list(table.header) == [str(k) for k in range(len(table.header))]:  # as pandas heads an array
        return
    if all(isinstance(fields[name].column, int) for name in layout.columns):
        for name, [column] in layout.columns.items():
            head = table.header[column]
            if (
                head
                and fields[name].type not in ("text", "bag")
                and (head in layout.by_row[name].cells.values or NUMBER.fullmatch(head) or is_chunk_tag(head))
            ):
                raise Place(table.file).error(
                    f"has no header: column {column + 1} begins with {shown(head)}",
                    "add a first row that names the columns, or set the option `header` to false (`--no-header`)",
                )


def sums(fields: Mapping[str, Field], by_row: Mapping[str, Given], rows: slice) -> Counter[tuple[str, int]]:
    """The totals of those rows, for each name that takes numbers and each of its columns."""
    found = Counter[tuple[str, int]]()
    for name, given in by_row.items():
        if fields[name].type in ("real", "int") and len(given.cells) and (given.shapes == given.shapes[0]).all():
            with suppress(CellFault), np.errstate(all="ignore"):
                totals = reals(given.cells, name).reshape(len(given.shapes), -1)[rows].sum(axis=0)
                found.update({(name, column): total for column, total in enumerate(totals.tolist())})
    return found


def check_footer(
    fields: Mapping[str, Field], table: Table, by_row: Mapping[str, Given], before: Mapping[tuple[str, int], float] = {}
) -> None:
    """A spreadsheet's row of totals would pass for data. `before` has the `sums` of a file's earlier rows."""
    if not table.delimiter or len(table.rows) < (1 if before else 3):
        return
    if str(table.take(slice(-1, None)).load([0])[0]).casefold().rstrip(":") not in _TOTALS:
        return
    above, last = sums(fields, by_row, slice(-1)), sums(fields, by_row, slice(-1, None))
    above.update(before)
    for name in by_row:
        own = [key for key in last if key[0] == name]
        if any(last[key] for key in own) and all(math.isclose(above[key], last[key], rel_tol=1e-3) for key in own):
            raise Place(table.file, int(table.rows[-1])).error("is a row of totals", "remove it")


def table_part(fields: Mapping[str, Field], layout: RowLayout) -> SourcePart:
    table, start, values = layout.table, layout.start, {}
    for name, given in layout.by_row.items():
        try:
            if name in layout.along:
                values[name] = _along(given, start, table.file)
            else:
                values[name] = _constant(given, start) if layout.along else given
        except CellFault as fault:
            raise given.where(fault.index, 0).error(f"`{fields[name].name}` {fault.message}", fault.hint) from None
    used = {column for columns in layout.columns.values() for column in columns}
    others = {name: column for column, name in enumerate(table.header) if name and column not in used}
    spare = Unused(partial(_other, table, others), next(iter(layout.along.values()), None))
    place = along_rows(table.file, table.rows, start, spare.axis) if spare.axis else on_rows(table.file, table.rows)
    return SourcePart(len(start) - 1, values, place, list(others), ids=layout.ids, spare=spare, layout=layout)


def _other(table: Table, columns: Mapping[str, int], name: str) -> Cells:
    return grouping.ids_in(table, columns[name]).cells


def grid_part(name: str, field: Field, table: Table) -> SourcePart:
    """A table without a header as an array. With one axis, each row is an example, unless there is a single column."""
    width, axes = len(table.header), len(field.axes)
    along = axes == 2 or axes == width == 1
    if table.gaps is not None:
        table = grouping.settled(table, [field], [field] * along, None, False)
    rows = len(table.rows)
    if axes > 2 or (axes == 0 and width != 1) or not rows:
        raise Place(table.file).error(f"is a grid of {rows} by {width}, which does not fit {declaration(field)}")
    gaps = GAPS * (field.role != "data")
    cells = table.load_reals(range(width), gaps) if field.type == "real" else table.load(range(width))
    assert isinstance(cells, Cells)
    if axes == width == 1 and as_lists(field, cells) is not None:
        given = _by_row(field, table, [0])
        return SourcePart(rows, {name: given}, on_rows(table.file, table.rows))
    if along:
        first = np.array([0]) if table.breaks is None else np.flatnonzero(table.breaks)
        shapes = np.stack([np.diff(first, append=rows), np.full(len(first), width)][:axes], axis=1)
    else:
        first, shapes = np.arange(rows), np.full((rows, axes), width)
    given = Given(cells, shapes, lambda example, cell: table.place(int(first[example]) + cell // width, cell % width))
    return SourcePart(len(shapes), {name: _interpreted(field, given, table, 0)}, numbered(table.file, len(shapes)))


def _by_row(field: Field, table: Table, columns: list[int]) -> Given:
    count, pattern = len(table.rows), is_pattern(field, table, columns)
    loaded = table.load_reals(columns, GAPS * (field.role != "data")) if field.type == "real" else table.load(columns)

    def where(row: int, cell: int) -> Place:
        return table.place(row, columns[cell % len(columns)])

    if not pattern and (lists := as_lists(field, loaded)) is not None:
        loaded = lists
    if isinstance(loaded, Cells):
        axes = int(pattern)
    elif pattern:
        axes, loaded = 1, loaded.reshape(count, len(columns))
    else:
        axes = max(depth(loaded, field) - 1, 0)
    if not 0 <= len(field.axes) - axes <= 1:
        raise Place(table.file, column=where(0, 0).column if count else None).error(
            f"{declaration(field)} cannot be read from this table, whose rows give it {axes} of its axes",
            'rows run along the first axis, and columns such as `from "x*"` fill the last',
        )
    try:
        if isinstance(loaded, Cells):
            given = Given(loaded, np.full((count, axes), len(columns)), where)
        else:
            given = Given(*flatten(_without_holes(loaded, axes) if axes < len(field.axes) else loaded, axes), where)
    except CellFault as fault:
        raise where(fault.index, 0).error(f"`{field.name}` {fault.message}") from None
    return _interpreted(field, given, table, columns[0])


def _without_holes(rows: Array, axes: int) -> Array | list[Any]:
    """Where a row lacks its whole list, and the other lists have one shape, each of its entries is missing."""
    if not axes or rows.dtype != object or rows.ndim > 1 or all(row is not None for row in rows):
        return rows
    shapes = flatten([row for row in rows if row is not None], axes)[1]
    if not len(shapes) or shapes.min() < 0 or (shapes != shapes[0]).any():
        return rows
    hole = np.full(shapes[0], None)
    return [hole if row is None else row for row in rows]


def _interpreted(field: Field, given: Given, table: Table, column: int) -> Given:
    blank, axis = "_" * table.universal, field.type
    if table.header[column] in _NONE_IS_A_VALUE and isinstance(axis, Axis) and "_" in (axis.labels or "_"):
        blank = ""
    try:
        cells = interpreted(field, given.cells, table.delimiter, blank, table.universal)
    except CellFault as fault:
        raise given.error(fault) from None
    return Given(cells, given.shapes, given.where)


def _along(by_row: Given, start: Integers, file: str) -> Given:
    shapes = stacked(by_row.shapes, np.diff(start))

    def where(example: int, cell: int) -> Place:
        if not shapes[example, 0]:
            return Place(file)
        row, cell = divmod(cell, max(int(shapes[example, 1:].prod()), 1))
        return by_row.where(int(start[example]) + row, cell)

    return Given(by_row.cells, shapes, where)


def _constant(by_row: Given, start: Integers) -> Given:
    """A name with no axis along the rows repeats its value in every row of an example."""
    if not start[-1]:
        return Given(*flatten([None], by_row.shapes.shape[1]), lambda _example, _cell: Place())
    stacked(by_row.shapes, np.diff(start))
    identities = Given(Cells(by_row.cells.identities()), by_row.shapes, by_row.where)
    differs = np.asarray(identities.take(start[owners(start)]).cells.values) != identities.cells.values
    if differs.any():
        row = np.searchsorted(by_row.start, differs.argmax(), "right") - 1
        raise CellFault(int(row), "changes within an example", "`group by` starts a new example where a column changes")
    return by_row.take(start[:-1])
