"""Predictions beside the input that they were made for.

A table keeps its rows and columns, and a JSON example its keys; the prediction for `y` is added as `y_predicted`.
CoNLL keeps its very lines: the prediction is a new last column, or in CoNLL-U replaces the variable's own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array, owners
from fgc.base.errors import DataError, listing
from fgc.compiler.schema import Field, Schema
from fgc.runtime.core.reading import ReadOptions, format_of
from fgc.runtime.data import binary, records
from fgc.runtime.data.cells import Cells
from fgc.runtime.data.delimited import DOCSTART
from fgc.runtime.data.layout import RowLayout, layout_of
from fgc.runtime.data.merging import axes_along, combined, example_order, groups_of, overlapping, position_order
from fgc.runtime.data.parts import names_key
from fgc.runtime.data.sources import DELIMITED, Reader, is_path, listed, matches
from fgc.runtime.data.tables import Table, is_pattern
from fgc.runtime.data.writing import ARRAY_FORMATS, Sheet, conll_cells, write_array

Assignments = Sequence[Mapping[str, Any]]
_GAP = re.compile(r"\S([ \t])")


@dataclass(frozen=True)
class _Input:
    layout: RowLayout

    @property
    def table(self) -> Table:
        return self.layout.table

    @property
    def count(self) -> int:
        return len(self.layout.start) - 1

    def along(self, field: Field) -> bool:
        if field.name in self.layout.columns:
            return field.name in self.layout.along
        return any(axis in self.layout.along.values() for axis in field.axes[:1])

    def fits(self, field: Field) -> bool:
        """Whether the field has a value for each row."""
        return self.along(field) or not (self.layout.along and field.axes)


def write_predictions(
    schema: Schema,
    sources: Any,
    assignments: Assignments,
    targets: Sequence[str],
    path: files.PathLike | None = None,
    **options: Any,
) -> str | None:
    """Saves the targets' labels for each example that `read` found in the sources; without a path, returns the text.

    The format is that of `path`, or else the input's if that is text. Arrays that are given by name are not copied.
    """
    reader, fields = Reader(schema, ReadOptions.of(**options)), [schema.fields[name] for name in targets]
    kind = None if path is None else format_of(path) or "unknown"
    if path is not None and files.suffix(path) in ARRAY_FORMATS:
        if len(targets) != 1:
            raise DataError(f"can hold one variable, not {listing(targets)}", hint="use .npz", file=os.fspath(path))
        arrays = [assignment[targets[0]] for assignment in assignments]
        write_array(path, arrays[0] if len(arrays) == 1 else arrays)
        return None
    units = [unit for source in listed(sources) for unit in (is_path(source) and matches(source)) or [source]]
    inputs = _tables(reader, units, fields, len(assignments))
    own = {
        reader.format(each.table.file) if each.table.delimiter or each.table.breaks is not None else None
        for each in inputs
    }
    if 0 < len(inputs) < len(units):
        assignments = _in_order_of(reader, sources, set(inputs[0].layout.columns), fields, assignments)
    if inputs and own in ({"conll"}, {"conllu"}) and kind in (None, *own):
        text = "".join(_conll(reader, each, fields, share) for each, share in _shares(inputs, assignments))
        if path is None:
            return text
        files.write_text(path, text)
        return None
    if inputs:
        sheet = _stacked([_sheet(schema, each, fields, share) for each, share in _shares(inputs, assignments)])
    else:
        sheet, own = _record_sheet(reader, sources, units, fields, assignments)
    usual, other = ("csv", "tsv") if inputs else ("jsonl", "json")
    kind = kind or (other if own == {other} else usual)
    keeps_breaks = kind == "conll" or (kind in DELIMITED and own <= set(DELIMITED))
    if inputs and inputs[0].table.breaks is not None and not keeps_breaks:
        # Blank lines told the examples apart; in other formats a column must.
        sheet.header.insert(0, schema.group_by if isinstance(schema.group_by, str) else "example")
        sheet.columns.insert(0, owners(np.append(sheet.starts, len(sheet.columns[0]))) + 1)
        sheet.gaps, sheet.headed = (), True
    if path is None:
        return sheet.text(kind)
    sheet.save(path)
    return None


def _tables(reader: Reader, units: Sequence[Any], targets: Sequence[Field], count: int) -> list[_Input]:
    """The tables whose rows the targets lie along, if those hold every example: of a graph, its nodes."""
    inputs = [_Input(reader.layout(table)) for table in filter(None, map(reader.table, units))]
    for members in overlapping(each.layout.columns.keys() & reader.schema.fields for each in inputs):
        group = [inputs[member] for member in members]
        fitting = all(each.fits(field) for each in group for field in targets)
        if fitting and sum(each.count for each in group) == count:
            return group
    return []


def _in_order_of(
    reader: Reader, sources: Any, names: set[str], targets: Sequence[Field], assignments: Assignments
) -> Assignments:
    """The targets in the order in which the sources that hold these names list their examples and positions."""
    groups = groups_of(reader.schema, list(reader.parts(listed(sources))))
    own = next((group for group in groups if names & group.values.keys() & reader.schema.fields.keys()), None)
    if own is None or len(groups) == 1 or own.count != len(assignments):
        return assignments
    whole = combined(reader.schema, groups)
    order = example_order(whole, own)
    order = np.arange(own.count) if order is None else order
    found = [{field.name: assignments[number][field.name] for field in targets} for number in order.tolist()]
    for size in reader.schema.sizes:
        if (names_here := own.values.get(names_key(size))) is not None:
            positions, start = position_order(whole.values[names_key(size)].take(order), names_here), names_here.start
            for field in targets:
                for axis in axes_along(field, size):
                    for labels, begin, end in zip(found, start[:-1], start[1:], strict=True):
                        labels[field.name] = np.take(labels[field.name], positions[begin:end] - begin, axis)
    return found


def _shares(inputs: Sequence[_Input], assignments: Assignments) -> Iterator[tuple[_Input, Assignments]]:
    done = 0
    for each in inputs:
        yield each, assignments[done : done + each.count]
        done += each.count


def _by_row(each: _Input, field: Field, assignments: Assignments) -> Any:
    """A target's labels for each row of a table."""
    values = [assignment[field.name] for assignment in assignments]
    if each.along(field):
        return np.concatenate(values)
    return list(map(values.__getitem__, owners(each.layout.start).tolist()))


def _predicted(each: _Input, field: Field, assignments: Assignments) -> dict[str, Any]:
    """A target's new columns."""
    table, rows, own = each.table, _by_row(each, field, assignments), each.layout.columns.get(field.name)
    if own and is_pattern(field, table, own):
        names = [table.header[column] for column in own]
    elif not own and isinstance(field.column, tuple):
        names = list(field.column)
    elif not own and "*" in str(field.column) and len(shapes := set(map(np.shape, rows))) == 1 and len(*shapes) == 1:
        names = [str(field.column).replace("*", str(k + 1), 1) for k in range(len(rows[0]))]
    else:
        return {f"{(own and table.header[own[0]]) or field.name}_predicted": rows}
    grid = np.reshape(rows, (len(rows), len(names)))
    return {f"{name}_predicted": grid[:, k] for k, name in enumerate(names)}


def _sheet(schema: Schema, each: _Input, targets: Sequence[Field], assignments: Assignments) -> Sheet:
    table, header = each.table, list(each.table.header)
    if not any(header):
        header = [f"column{k + 1}" for k in range(len(header))]
        for name in each.layout.columns.keys() & schema.fields:
            header[each.layout.columns[name][0]] = name
    new = {name: column for field in targets for name, column in _predicted(each, field, assignments).items()}
    kept = [k for k, name in enumerate(header) if name not in new]  # an earlier run's predictions are replaced
    columns = [*(_column(table.load([k])) for k in kept), *new.values()]
    starts = each.layout.start[:-1].tolist() if table.breaks is not None or each.layout.along else []
    delimiter = table.delimiter if table.delimiter and format_of(table.file) != "tsv" else ","
    gaps = (
        []
        if table.gaps is None
        else [*zip(np.searchsorted(table.rows, table.gaps.rows).tolist(), table.gaps.blank.tolist(), strict=True)]
    )
    gaps += [(len(table.rows), True)] * (table.breaks is not None and table.delimiter is not None)
    headed = any(table.header) or table.delimiter is None
    return Sheet([*(header[k] for k in kept), *new], columns, starts, delimiter=delimiter, gaps=gaps, headed=headed)


def _column(loaded: Cells | Array) -> Array:
    return loaded.spread(np.array(loaded.values, object)) if isinstance(loaded, Cells) else loaded


def _stacked(sheets: Sequence[Sheet]) -> Sheet:
    """One sheet under another; a column that one lacks is empty there."""
    if len(sheets) == 1:
        return sheets[0]
    header = [*dict.fromkeys(name for sheet in sheets for name in sheet.header)]
    columns: dict[str, list[Any]] = {name: [] for name in header}
    starts, gaps, done = [], [], 0
    for sheet in sheets:
        own, rows = dict(sheet.named()), len(sheet.columns[0])
        for name in header:
            columns[name].extend(own.get(name, [None] * rows))
        starts += [done + start for start in sheet.starts]
        gaps += [(done + row, blank) for row, blank in sheet.gaps]
        done += rows
    return Sheet(
        header, list(columns.values()), starts, delimiter=sheets[0].delimiter, gaps=gaps, headed=sheets[0].headed
    )


def _conll(reader: Reader, each: _Input, targets: Sequence[Field], assignments: Assignments) -> str:
    table, rows = each.table, (each.table.rows - 1).tolist()
    lines, width = reader.text(table.file).rstrip("\n").split("\n"), len(table.header)
    tabbed = table.universal or all(lines[row].count("\t") >= max(width - 1, 1) for row in rows)
    gap = "\t" if tabbed else match[1] if (match := _GAP.search(lines[rows[0]])) else " "
    for field in targets:
        labels = conll_cells(_by_row(each, field, assignments), None, "\t" if tabbed else " ")
        if table.universal and field.name not in each.layout.columns:
            raise DataError(f"CoNLL-U has no column for `{field.name}`", hint="write the predictions as .csv")
        for row, label in zip(rows, labels, strict=True):
            if table.universal:
                cells = lines[row].split("\t")
                cells[each.layout.columns[field.name][0]] = label
            else:
                cells = lines[row].rstrip(" ").split("\t")[:width] if tabbed else [lines[row].rstrip(" \t")]
                cells.append(label)
            lines[row] = gap.join(cells)
        width += 1
    if not table.universal:  # conlleval wants as many cells in every line, and tags at the end
        for row in (row for row, line in enumerate(lines) if line.startswith(DOCSTART)):
            lines[row] = gap.join([*lines[row].split()[: len(table.header)], *"O" * width][:width])
    return "\n".join(lines) + "\n\n"


def _record_sheet(
    reader: Reader, sources: Any, units: Sequence[Any], targets: Sequence[Field], assignments: Assignments
) -> tuple[Sheet, set[str | None]]:
    """A row for each example, with its JSON object or its .npz arrays if each has one; and the inputs' formats."""
    found: list[Mapping[str, Any]] = []
    kinds: set[str | None] = set()
    for file in map(os.fspath, filter(is_path, units)):
        if (kind := reader.format(file)) in ("json", "jsonl"):
            text = reader.text(file)
            kind = "jsonl" if records.is_json_lines(text) else kind
            found += records.json_records(text, file, kind == "jsonl")[0]
        elif kind == "npz":
            found.append(binary.Archive(file))
        kinds.add(kind)
    keys = dict.fromkeys(chain.from_iterable(found)) if len(found) == len(assignments) else {}
    if keys and not (kinds <= {"json", "jsonl", "npz"} and all(map(is_path, units))):
        holders = set(records.file_meanings(reader.schema, reader.fields, keys, ""))
        assignments = _in_order_of(reader, sources, holders, targets, assignments)
    columns = {key: [record.get(key) for record in found] for key in keys}
    columns.update({f"{field.name}_predicted": [each[field.name] for each in assignments] for field in targets})
    return Sheet(list(columns), list(columns.values()), single=len(assignments) == 1), kinds
