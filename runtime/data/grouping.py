"""Where a table's examples begin, and what its empty rows mean."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fgc.base.arrays import Flags, Integers, distinct
from fgc.base.errors import listing, nearest
from fgc.compiler.schema import Axis, Field, Schema
from fgc.runtime.data.cells import Cells, Given, Numbering, Place, loosely, shown
from fgc.runtime.data.nesting import flatten
from fgc.runtime.data.scalars import id_codes
from fgc.runtime.data.tables import Table

_MANY_TWINS = 10


def settled(table: Table, held: Sequence[Field], along: Sequence[Field], group: int | None, named: bool) -> Table:
    """The table with each of its gaps as a row of missing entries, as the end of an example, or as nothing.

    It holds the fields `held`, of which `along` run along its rows; with `named`, a column names those rows.
    """
    assert table.gaps is not None
    rows, blank = table.gaps
    if named or (group is not None and not along):  # a row without an id is no row
        return table
    counted = ~blank | (len(table.header) == 1)  # one empty cell is written as a blank line
    has_text = any(field.type == "text" for field in along)
    following = np.searchsorted(table.rows, rows)
    if group is not None:
        codes = id_codes(ids_in(table, group).cells)
        counted &= ~np.append(_begins(codes), True)[following] & (not has_text)
    elif along and along[0].axes[0].sizes:
        if any(_holds_tokens(field, table) for field in along):
            ends = blank | has_text
            table = replace(table, breaks=np.isin(np.arange(len(table.rows)), [0, *following[ends]]))
            counted &= ~ends
        elif (~counted & (following > 0)).any():
            Place(table.file).warn(
                f"has blank lines, which are skipped: all its rows are one example along `{along[0].axes[0].name}`",
                "remove them; or, to tell several examples apart, add a column and name it in a `group by` line",
            )
    needed = [field.name for field in held if field.role == "data" and field.type not in ("text", "bag")]
    if needed and counted.any():
        if along:
            raise Place(table.file, int(rows[counted][0])).error(
                f"is empty, so the data `{needed[0]}` is missing at that position of `{along[0].axes[0].name}`",
                "fill the row in, or remove it; only variables may have missing values",
            )
        Place(table.file).warn(f"has empty rows, which are skipped, since an example needs the data `{needed[0]}`")
        return table
    breaks, filled = table.breaks, table.rows
    table = table.with_empty_rows(counted)
    if breaks is None or len(table.rows) == len(filled):
        return table
    passed = np.searchsorted(rows[~counted], table.rows)  # how many ends lie above each row
    return replace(table, breaks=np.diff(passed, prepend=-1) > 0)


def _holds_tokens(field: Field, table: Table) -> bool:
    """Whether its rows are like those of a CoNLL file, in which a blank line ends a sentence."""
    is_open = isinstance(field.type, Axis) and field.type.open is not None
    return field.type in ("text", "bag") or (is_open and table.delimiter == "\t" and len(table.header) > 1)


def ids_in(table: Table, column: int) -> Given:
    """A column, as one cell for each row."""
    loaded = table.load([column])
    cells = loaded if isinstance(loaded, Cells) else flatten(loaded, 0)[0]
    return Given(cells, np.empty((len(cells), 0), np.int64), lambda row, _cell: table.place(row, column))


def regrouped(table: Table, group: int) -> Table:
    """The table with the rows of each id together. The ids, and the rows of each, keep their order."""
    codes = id_codes(ids_in(table, group).cells)
    for row in np.flatnonzero(codes == 0)[:1]:
        raise table.place(row, group).error("the cell to group by is empty", "`regroup` needs an id in every row")
    first, kind = distinct([codes])
    return replace(table, breaks=None).take(np.argsort(first[kind], kind="stable"))


def _begins(codes: Integers) -> Flags:
    """Whether each row begins an example. An empty cell, whose code is 0, goes on with the one above it."""
    filled, begins = np.flatnonzero(codes), np.zeros(len(codes), bool)
    begins[filled] = np.diff(codes[filled], prepend=0) != 0
    begins[:1] = True
    return begins


def examples(schema: Schema, table: Table, group: int | None, excerpt: bool) -> tuple[Integers, Given | None]:
    """Where rows run along an axis: (each example's first row, and the end; each example's id, if it has one)."""
    count = len(table.rows)
    if group is None and table.breaks is not None:
        return np.append(np.flatnonzero(table.breaks), count), None
    if group is None:
        if schema.group_by is not None:
            raise Place(table.file).error(
                f"has no column {shown(schema.group_by)} to group its rows by",
                nearest(str(schema.group_by), table.header) or f"its columns are {listing(table.header)}",
            )
        return np.array([0, count]), None
    ids = ids_in(table, group)
    codes = id_codes(ids.cells)
    begins = _begins(codes)
    if not (codes.all() or excerpt):
        _check_empty_cells(table, group, codes, begins)
    if table.breaks is not None:
        return np.append(np.flatnonzero(begins | table.breaks), count), None
    first = np.flatnonzero(begins)
    if not excerpt:
        _check_returns(ids, first, codes[first])
        _check_twins(ids, first)
    return np.append(first, count), ids.take(first)


def _check_empty_cells(table: Table, group: int, codes: Integers, begins: Flags) -> None:
    """A column is filled in every row, or only in each example's first. Otherwise an id has been lost."""
    empty = np.flatnonzero(codes == 0)
    if codes[0] and not codes[~begins].any():
        return
    if codes[0]:  # a row that is empty all through tells nothing else either
        others = [id_codes(ids_in(table, k).cells.take(empty)) for k in range(len(table.header))]
        empty = empty[np.any(others, axis=0)]
    for row in empty[:1]:
        hint = "fill it in every row, or in just the first row of each example"
        raise table.place(row, group).error("the cell to group by is empty", hint)


def _check_returns(ids: Given, first: Integers, codes: Integers) -> None:
    """An id that comes back starts another example, as numbers do that restart. In a shuffled table that is wrong."""
    earliest, kind = distinct([codes])
    again = first[earliest[kind] != np.arange(len(codes))]
    if len(again):
        place, cell = ids.where(int(again[0]), 0), ids.cells[int(again[0])]
        if 2 * len(again) >= len(ids.cells):
            raise place.error(*comes_back(cell))
        place.warn(*comes_back(cell))


def _check_twins(ids: Given, first: Integers) -> None:
    """An id that is typed another way in some rows cuts its example in two. Where twins are many, they are meant."""
    cells = ids.cells.take(first)
    if set(map(type, cells.values)) != {str}:
        return
    kinds = cells.spread(Numbering().codes(loosely(cells.values)))
    twins = np.flatnonzero(kinds[1:] == kinds[:-1])
    if 0 < len(twins) < _MANY_TWINS:
        k = int(twins[0])
        ids.where(int(first[k + 1]), 0).warn(
            f"{shown(cells[k + 1])} begins a new example, though it is much like {shown(cells[k])} above it",
            "if they are one id, spell it one way",
        )


def comes_back(cell: object) -> tuple[str, str]:
    """The message and the hint."""
    message = f"{shown(cell)} comes back after other values, so `group by` would cut its rows into several examples"
    return message, "if the rows with one id are one example, set the option `regroup` to true (`--regroup`)"
