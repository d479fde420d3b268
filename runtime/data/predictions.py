"""Predictions beside the input that they were made for.

A table keeps its rows and columns, and a JSON example its keys; the prediction for `y` is added as `y_predicted`.
CoNLL keeps its very lines: the prediction is a new last column, or in CoNLL-U replaces the variable's own. Other
results have another `suffix`, and without one the values take the place of the variable's own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array, Integers, owners
from fgc.base.errors import DataError, listing
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Axis, Field, Schema, value_of
from fgc.runtime.core.reading import ReadOptions, format_of
from fgc.runtime.data import binary, records
from fgc.runtime.data.cells import Cells, Given, Place
from fgc.runtime.data.columns import TableColumn, objects, of_cells, of_numbers, take
from fgc.runtime.data.delimited import DOCSTART
from fgc.runtime.data.layout import RowLayout
from fgc.runtime.data.merging import combined, example_order, groups_of, joined, overlapping
from fgc.runtime.data.nesting import flatten
from fgc.runtime.data.parts import names_key
from fgc.runtime.data.scalars import item
from fgc.runtime.data.sources import DELIMITED, Excerpt, Reader, is_path, listed, matches
from fgc.runtime.data.streaming import excerpts, files_in_turn
from fgc.runtime.data.tables import Table, is_pattern
from fgc.runtime.data.writing import APPENDABLE, ARRAY_FORMATS, Sheet, conll_cells, encoded, stacked, write_array

Predicted = Mapping[str, Given]  # each target's labels, in consecutive examples
_PREDICTED = "_predicted"
_GAP = re.compile(r"\S([ \t])")


def predicted(labels: Cells, shapes: Integers) -> Given:
    """One target's labels, from their cells in C order and each example's shape."""
    return Given(labels, shapes, lambda _example, _cell: Place())


def by_cell(field: Field, batch: Batch, values: Array) -> Given:
    """A field's given values, from its cells in all the examples.

    Those are numbers, or the positions of labels, which are negative at a gap.
    """
    shapes = np.empty((batch.count, len(field.axes)), np.int64)
    for k, each in enumerate(field.axes):
        shapes[:, k] = each.extent(batch.sizes, batch.domains)
    if values.dtype.kind == "f" or not isinstance(axis := field.type, Axis):
        return predicted(Cells(values.copy()), shapes)
    if axis.sizes:  # each example has a range of its own
        low = np.broadcast_to(value_of(axis.low, batch.sizes), batch.count).repeat(shapes.prod(axis=1))
        labels: Sequence[Any] = range(low.min(initial=0), (low + values).max(initial=0) + 1)
        values = np.where(values < 0, -1, low + values - labels[0])
    else:
        labels = axis.labels_for({}, batch.domains)
    return predicted(Cells([*labels, None], np.where(values < 0, len(labels), values)), shapes)


def by_target(schema: Schema, assignments: Sequence[Mapping[str, Any]], targets: Iterable[str]) -> Predicted:
    """The predictions of each target, from a mapping for each example."""
    found = {}
    for name in targets:
        values, axes = [assignment[name] for assignment in assignments], len(schema.fields[name].axes)
        cells, shapes = flatten(values if axes else list(map(item, values)), axes)
        found[name] = predicted(cells, shapes)
    return found


def can_append(schema: Schema, sources: Any, path: files.PathLike | None, **options: Any) -> bool:
    """Whether predictions can be written a block of the sources at a time: the first must show all the columns."""
    reader, kind = Reader(schema, ReadOptions.of(**options)), path and format_of(path)
    found = files_in_turn(reader, sources) if path is None or kind in APPENDABLE else []
    formats = set(map(reader.format, found))
    if len(formats) != 1 or "jsonl" in formats:
        return formats == {"jsonl"} and kind in (None, "jsonl")

    def shape(file: str) -> object:
        with closing(excerpts(reader, file)) as blocks:
            table = (layout := next(blocks).part.layout) and layout.table
        return table and (
            *table.header,
            table.delimiter,
            *(table.column(k).type for k in range(len(table.header) * ("parquet" in formats))),
        )

    return len(found) == 1 or len(set(map(shape, found))) == 1


def write_predictions(
    schema: Schema,
    stretches: Iterable[tuple[Any, Predicted]],
    path: files.PathLike,
    suffix: str = _PREDICTED,
    **options: Any,
) -> None:
    """Saves pairs of sources and of the labels for their examples, in the format of `path`.

    There may be several pairs only if `can_append`. Arrays that are given by name are not copied.
    """
    file = os.fspath(path)
    if files.suffix(path) not in ARRAY_FORMATS:
        reader = Reader(schema, ReadOptions.of(**options))
        return files.write_pieces(path, _encoded(reader, stretches, format_of(path) or "unknown", file, suffix))
    [(_, labels)] = stretches
    if len(labels) != 1:
        raise DataError(f"can hold one variable, not {listing(labels)}", hint="use .npz", file=file)
    arrays = _nested(*labels.values())
    return write_array(path, arrays[0] if len(arrays) == 1 else list(arrays))


def prediction_text(
    schema: Schema, stretches: Iterable[tuple[Any, Predicted]], suffix: str = _PREDICTED, **options: Any
) -> Iterator[str]:
    """What `write_predictions` would save, in pieces, and in the input's own format if that is text."""
    return map(bytes.decode, _encoded(Reader(schema, ReadOptions.of(**options)), stretches, None, None, suffix))


def table_beside(schema: Schema, sources: Any, values: Predicted, suffix: str, **options: Any) -> Sheet | None:
    """The table that `write_predictions` would save, if the sources are tables that the values lie along."""
    stretch = _Stretch.of(Reader(schema, ReadOptions.of(**options)), sources, values, suffix)
    if not stretch.tables:
        return None
    sheet = stacked([_sheet(schema, *each, suffix, False, False) for each in stretch.tables])
    return sheet if stretch.tables[0][0].table.breaks is None else next(_numbered([sheet], group_title(schema)))


def group_title(schema: Schema) -> str:
    return schema.group_by if isinstance(schema.group_by, str) else "example"


@dataclass(frozen=True)
class _Input:
    """A table that is written again."""

    layout: RowLayout
    excerpt: Excerpt | None  # unless it is a whole source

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


@dataclass(frozen=True)
class _Stretch:
    """Some sources, with the labels for their examples."""

    sources: Any
    units: list[Any]  # with a file for each match of a glob
    labels: Predicted
    tables: list[tuple[_Input, Predicted]]  # those that the targets lie along, each with its own examples' labels
    suffix: str

    @classmethod
    def of(cls, reader: Reader, sources: Any, labels: Predicted, suffix: str) -> _Stretch:
        units = [unit for source in listed(sources) for unit in (is_path(source) and matches(source)) or [source]]
        inputs = _tables(reader, units, labels)
        if 0 < len(inputs) < len(units):
            labels = _in_order_of(reader, sources, set(inputs[0].layout.columns), labels)
        spans = pairwise(np.cumsum([0, *(each.count for each in inputs)]))
        shares = (
            [labels]
            if len(inputs) == 1
            else [{n: x.take(np.arange(*span)) for n, x in labels.items()} for span in spans]
        )
        return cls(sources, units, labels, list(zip(inputs, shares, strict=True)), suffix)


def _encoded(
    reader: Reader, pairs: Iterable[tuple[Any, Predicted]], kind: str | None, file: str | None, suffix: str
) -> Iterator[bytes]:
    """The first stretch decides the format, if `kind` does not."""
    stretches: Iterator[_Stretch] = (_Stretch.of(reader, *pair, suffix) for pair in pairs)
    first = next(stretches)
    own = {_text_format(reader, each.table) for each, _ in first.tables}
    stretches, has_breaks = (
        chain([first], stretches),
        any(each.table.breaks is not None for each, _ in first.tables[:1]),
    )
    if own in ({"conll"}, {"conllu"}) and kind in (None, *own):
        return (
            _conll(reader, *each, suffix).encode(errors="backslashreplace")
            for stretch in stretches
            for each in stretch.tables
        )
    if not first.tables:
        sheet, own = _record_sheet(reader, first)
        sheets: Iterator[Sheet] = chain(
            [sheet], (_record_sheet(reader, stretch)[0] for stretch in stretches if stretch is not first)
        )
        return encoded(sheets, kind or ("json" if own == {"json"} else "jsonl"), file)
    if kind == "conll" and own == {"txt"}:  # a .txt file with a header stays one
        kind = None
    is_own, kind = kind is None, kind or ("tsv" if own == {"tsv"} else "csv")
    sheets = (
        stacked([_sheet(reader.schema, *each, suffix, is_own, has_breaks) for each in stretch.tables])
        for stretch in stretches
    )
    if has_breaks and not (kind == "conll" or (kind in DELIMITED and own <= {*DELIMITED, "txt"})):
        sheets = _numbered(sheets, group_title(reader.schema))
    return encoded(sheets, kind, file)


def _text_format(reader: Reader, table: Table) -> str | None:
    """The format of a table's file, if it is text.

    It is `txt` where the ending is CoNLL's, but the table has a header.
    """
    kind = reader.format(table.file) if table.delimiter or table.breaks is not None else None
    return "txt" if kind == "conll" and table.delimiter else "csv" if kind == "xlsx" else kind


def _numbered(sheets: Iterable[Sheet], title: str) -> Iterator[Sheet]:
    """Blank lines told the examples apart; in other formats a column must."""
    done = 0
    for sheet in sheets:
        numbers = of_numbers(owners(np.append(sheet.starts, sheet.count)).astype(np.int64) + done + 1)
        yield replace(sheet, header=[title, *sheet.header], columns=[numbers, *sheet.columns], gaps=(), headed=True)
        done += len(sheet.starts)


def _tables(reader: Reader, units: Sequence[Any], labels: Predicted) -> list[_Input]:
    """The tables whose rows the targets lie along, if those hold every example: of a graph, its nodes."""
    inputs = []
    for unit in units:
        if isinstance(unit, Excerpt):
            inputs += [_Input(unit.part.layout, unit)] if unit.part.layout else []
        elif table := reader.table(unit):
            inputs.append(_Input(reader.layout(table), None))
    for members in overlapping(each.layout.columns.keys() & reader.schema.fields for each in inputs):
        group = [inputs[member] for member in members]
        fitting = all(each.fits(reader.fields[name]) for each in group for name in labels)
        if fitting and sum(each.count for each in group) == _count(labels):
            return group
    return []


def _count(labels: Predicted) -> int:
    return len(next(iter(labels.values())).shapes)


def _in_order_of(reader: Reader, sources: Any, names: set[str], labels: Predicted) -> Predicted:
    """The labels in the order in which the sources that hold these names list their examples and positions."""
    groups = groups_of(reader.schema, list(reader.parts(listed(sources))))
    own = next((group for group in groups if names & group.values.keys() & reader.schema.fields.keys()), None)
    if own is None or len(groups) == 1 or own.count != _count(labels):
        return labels
    whole = combined(reader.schema, groups)
    order = example_order(whole, own)
    order = np.arange(own.count) if order is None else order
    found = {name: given.take(order) for name, given in labels.items()}
    for size in reader.schema.sizes:
        if (key := names_key(size)) in own.values:
            found = joined(reader.schema, {**found, key: whole.values[key].take(order)}, size, own.values[key])
    return found


def _nested(labels: Given) -> TableColumn:
    """For each example, an array of its labels, or its one label."""
    cells = labels.cells
    flat = cells.spread(cells.values if isinstance(cells.values, np.ndarray) else objects(cells.values))
    if not labels.shapes.shape[1]:
        return flat
    spans = pairwise(labels.start.tolist())
    return objects([flat[a:b].reshape(shape) for (a, b), shape in zip(spans, labels.shapes.tolist(), strict=True)])


def column_of(labels: Given) -> TableColumn:
    return _nested(labels) if labels.shapes.shape[1] else of_cells(labels.cells)


def _by_row(each: _Input, field: Field, labels: Given) -> Given:
    """A target's labels, as if each row of the table were an example."""
    example = owners(each.layout.start)
    if each.along(field):
        return replace(labels, shapes=labels.shapes[example, 1:])
    return labels.take(example) if each.layout.along else labels


def _new_columns(each: _Input, field: Field, labels: Given, suffix: str) -> dict[str, TableColumn]:
    table, rows, own = each.table, _by_row(each, field, labels), each.layout.columns.get(field.name)
    if own and is_pattern(field, table, own):
        names = [table.header[column] for column in own]
    elif not own and isinstance(field.column, tuple):
        names = list(field.column)
    elif not own and "*" in str(field.column) and np.unique(rows.shapes).size == rows.shapes.shape[1] == 1:
        names = [str(field.column).replace("*", str(k + 1), 1) for k in range(rows.shapes[0, 0])]
    else:
        return {f"{(own and table.header[own[0]]) or field.name}{suffix}": column_of(rows)}
    flat = of_cells(rows.cells)
    return {f"{name}{suffix}": take(flat, np.arange(k, len(flat), len(names))) for k, name in enumerate(names)}


def _sheet(
    schema: Schema, each: _Input, labels: Predicted, suffix: str, keeps_delimiter: bool, has_breaks: bool
) -> Sheet:
    """The table with the new columns. Its delimiter is kept for a file of its own format."""
    table, header, excerpt = each.table, list(each.table.header), each.excerpt
    if not any(header):
        header = [f"column{k + 1}" for k in range(len(header))]
        for name in each.layout.columns.keys() & schema.fields:
            header[each.layout.columns[name][0]] = name
    new = {
        title: column
        for name, given in labels.items()
        for title, column in _new_columns(each, schema.fields[name], given, suffix).items()
    }
    kept = [k for k, name in enumerate(header) if not suffix or name not in new]  # an earlier run's are replaced
    columns, rows = [new.pop(header[k]) if header[k] in new else table.column(k) for k in kept], table.rows
    columns += new.values()
    starts = each.layout.start[: -1 if table.breaks is not None or each.layout.along else 0]
    if (np.diff(rows) < 0).any():  # they were regrouped
        order = np.argsort(rows)
        columns, rows, starts = [take(column, order) for column in columns], rows[order], starts[:0]
    gaps: list[tuple[int, bool]] = []
    if (empty := table.gaps) is not None:
        if excerpt:
            empty = empty.only((excerpt.first <= empty.rows) & (empty.rows < excerpt.first + len(excerpt.lines)))
        gaps += zip(np.searchsorted(rows, empty.rows).tolist(), empty.blank.tolist(), strict=True)
    if has_breaks and table.delimiter and (excerpt is None or excerpt.is_last):
        gaps.append((len(rows), True))
    delimiter = table.delimiter if table.delimiter and (keeps_delimiter or format_of(table.file) == "csv") else ","
    headed = any(table.header) or table.delimiter is None
    return Sheet([*(header[k] for k in kept), *new], columns, starts, delimiter=delimiter, gaps=gaps, headed=headed)


def _conll(reader: Reader, each: _Input, labels: Predicted, suffix: str) -> str:
    table, excerpt, width = each.table, each.excerpt, len(each.table.header)
    lines = list(excerpt.lines) if excerpt else reader.text(table.file).split("\n")
    rows = (table.rows - (excerpt.first if excerpt else 1)).tolist()
    tabbed = table.universal or all(lines[row].count("\t") >= max(width - 1, 1) for row in rows)
    gap = "\t" if tabbed else match[1] if (match := _GAP.search(lines[rows[0]])) else " "
    for name, given in labels.items():
        cells = conll_cells(column_of(_by_row(each, reader.fields[name], given)), None, "\t" if tabbed else " ")
        if table.universal and name not in each.layout.columns:
            raise DataError(f"CoNLL-U has no column for `{name}`", hint="write the predictions as .csv")
        in_place = table.universal or (not suffix and name in each.layout.columns)
        for row, label in zip(rows, cells.to_pylist(), strict=True):
            if in_place:
                line = lines[row].split("\t" if tabbed else None)
                line[each.layout.columns[name][0]] = label
            else:
                line = lines[row].rstrip(" ").split("\t")[:width] if tabbed else [lines[row].rstrip(" \t")]
                line.append(label)
            lines[row] = gap.join(line)
        width += not in_place
    if not table.universal:  # conlleval wants as many cells in every line, and tags at the end
        for row in (row for row, line in enumerate(lines) if line.startswith(DOCSTART)):
            lines[row] = gap.join([*lines[row].split()[: len(table.header)], *"O" * width][:width])
    text = "\n".join(lines)
    return text.rstrip("\n") + "\n\n" if excerpt is None or excerpt.is_last else text + "\n"


def _record_sheet(reader: Reader, stretch: _Stretch) -> tuple[Sheet, set[str | None]]:
    """A row for each example, with its JSON object or its .npz arrays if each has one; and the inputs' formats."""
    found: list[Mapping[str, Any]] = []
    kinds: set[str | None] = set()
    labels = stretch.labels
    for unit in stretch.units:
        file = unit.file if isinstance(unit, Excerpt) else os.fspath(unit) if is_path(unit) else ""
        if (kind := reader.format(file) if file else "") in ("json", "jsonl"):
            text = "\n".join(unit.lines) if isinstance(unit, Excerpt) else reader.text(file)
            kind = "jsonl" if records.is_json_lines(text) else kind
            found += records.json_records(text, file, kind == "jsonl")[0]
        elif kind == "npz":
            found.append(binary.Archive(file))
        kinds.add(kind)
    keys = dict.fromkeys(chain.from_iterable(found)) if len(found) == _count(labels) else {}
    if keys and not kinds <= {"json", "jsonl", "npz"}:
        holders = set(records.file_meanings(reader.schema, reader.fields, keys, ""))
        labels = _in_order_of(reader, stretch.sources, holders, labels)
    columns = {key: objects([record.get(key) for record in found]) for key in keys}
    columns.update({f"{name}{stretch.suffix}": column_of(given) for name, given in labels.items()})
    return Sheet(list(columns), list(columns.values()), single=_count(labels) == 1), kinds - {""}
