"""The one example that a query runs on, put together from whole values and single entries."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fgc.base.arrays import Integers
from fgc.base.errors import DataError
from fgc.compiler.batch import Batch, Column
from fgc.compiler.indexes import holds_labelled
from fgc.compiler.schema import Axis, Domains, Field, Schema, composed, value_of
from fgc.runtime.core.reading import ReadOptions
from fgc.runtime.data import labels, records
from fgc.runtime.data.assembly import check_complete, convert, filled, prepare, relabel
from fgc.runtime.data.cells import UNKNOWN, CellFault, Cells, Given, Numbering, Place, chained, shown
from fgc.runtime.data.labels import Context
from fgc.runtime.data.merging import axes_along, check_undeclared_ids, example_order, joined
from fgc.runtime.data.nesting import flatten
from fgc.runtime.data.parts import SourcePart, names_key, numbered, whole
from fgc.runtime.data.sizes import declaration
from fgc.runtime.data.sources import NO_DOMAINS, Reader, is_path, matches, named_files, within_memory

_ENTRY = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[(.*)\]\s*)?", re.DOTALL)
_SUBSCRIPT = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,"'\s](?:[^,]*[^,\s])?))\s*(,|$)""")
_BY_HAND = numbered(None, 1)


@within_memory()
def example(
    schema: Schema,
    parts: Sequence[Any],
    *,
    domains: Domains = NO_DOMAINS,
    sizes: Mapping[str, int] = {},
    **options: Any,
) -> Batch:
    """A batch of one example, from mappings, paths and frames of which later ones replace what earlier ones gave.

    A mapping's keys are sizes, whole names, or entries such as `y[2, 3]`, whose subscripts are labels.
    """
    reader, part = Reader(schema, ReadOptions.of(**options)), SourcePart(1, {}, _BY_HAND)
    entries: dict[str, list[tuple[str, Any]]] = {}
    tables: list[SourcePart] = []
    for source in parts:
        new = SourcePart(1, {}, _BY_HAND)
        for name, value in _assignments(reader, source, new):
            if isinstance(value, Given):
                new.values[name] = value
                entries.pop(name, None)
            else:
                entries.setdefault(name, []).append(value)
        _replace(schema, part, new, tables)
    check_complete(schema, part, entries)
    reader.aligner.check(domains)
    context = prepare(schema, reader.fields, part, domains, sizes)
    for name, changes in entries.items():
        part.values[name] = _changed(schema.fields[name], part.values.get(name), changes, context)
    relabel(schema, part, reader.options)
    return convert(schema, part, context)


def _replace(schema: Schema, part: SourcePart, new: SourcePart, tables: list[SourcePart]) -> None:
    """Puts a source's values into the part, joined by id to those that stay. `tables` are the sources so far."""
    values = new.values
    kept = [schema.fields[name] for name in part.values if name in schema.fields and name not in values]
    for table in tables:
        if table.values.keys() & {field.name for field in kept}:
            check_undeclared_ids(table, new)
            example_order(new, table)
    for size in schema.sizes if kept else ():
        own = [schema.fields[name] for name in values if name in schema.fields]
        both_along = all(any(axes_along(field, size) for field in side) for side in (kept, own))
        if both_along and (key := names_key(size)) in values and key in part.values:
            values = joined(schema, values, size, part.values[key])
    part.values.update(values)
    if new.place is not _BY_HAND:
        part.place, part.unused = new.place, [*part.unused, *new.unused]
        tables.append(new)


def _assignments(reader: Reader, source: Any, part: SourcePart) -> Iterator[tuple[str, Given | tuple[str, Any]]]:
    """Each name that a source sets: to a whole value, or at an entry's key to that entry's value.

    `part` gets what else is known of a table or a file.
    """
    schema, entries = reader.schema, {}
    if isinstance(source, Mapping):
        for key, value in reader.aligner.mapping(source).items():
            if isinstance(key, str) and "[" in key and key not in schema.fields:
                field = _parsed(schema, key)[0]
                if holds_labelled(value, len(field.axes)):
                    value = reader.aligner.value(replace(field, axes=field.axes[len(_subscripts(key)) :]), value)
                yield field.name, (key, value)
                continue
            for name in records.meanings(schema, reader.fields, key):
                field = reader.fields[name]
                if named_files(field, value):
                    yield name, _single(reader.part(None, {key: value})).values[name]
                else:
                    yield name, records.single_value(field, value, _BY_HAND)
        return
    if is_path(source) and reader.format(os.fspath(source)) == "json" and matches(source) is None:
        file = os.fspath(source)
        found, place = records.json_records(reader.text(file), file, lines=False)
        if len(found) == 1:
            entries = {key: found[0].pop(key) for key in list(found[0]) if records.is_entry(schema, key)}
        read = records.json_part(schema, reader.fields, found, place, file)
    else:
        read = reader.part(source)
    part.place, part.unused, part.ids, part.spare = _single(read).place, read.unused, read.ids, read.spare
    yield from read.values.items()
    yield from _assignments(reader, entries, part)


def _single(part: SourcePart) -> SourcePart:
    if part.count != 1:
        raise Place(part.place(0).file).error(
            f"holds {part.count} examples, but a query runs on one", "`predict` and `evaluate` take many"
        )
    return part


def _changed(field: Field, given: Given | None, changes: Sequence[tuple[str, Any]], context: Context) -> Given:
    """A value with some of its entries replaced."""
    if given is None:
        given = filled(field, Given(Cells([]), np.full((1, len(field.axes)), UNKNOWN), whole(_BY_HAND)), context)
    shape, held = given.shapes[0].tolist(), len(given.cells)
    locate = _locator(field, shape, context)
    source = np.arange(held)
    values: list[Any] = []
    for key, value in changes:
        first, rest = locate(key)
        try:
            cells, found = flatten([value], len(rest)) if rest else (Cells([value]), None)
        except CellFault as fault:
            raise DataError(f"{shown(key)} {fault.message}") from None
        if value is None:
            cells = Cells([None] * math.prod(rest))
        elif found is not None and (len(cells) != math.prod(rest) or (len(cells) and found[0].tolist() != rest)):
            raise DataError(f"{shown(key)} is given the shape {found[0].tolist()}, where {rest} is expected")
        source[first : first + len(cells)] = range(held + len(values), held + len(values) + len(cells))
        values.extend(cells[k] for k in range(len(cells)))
    numbers = isinstance(given.cells.values, np.ndarray) and set(map(type, values)) <= {float, int}
    if numbers and field.type == "real" and all(abs(value) < 1e308 for value in values):  # stays in one array
        pieces = [Cells(np.asarray(given.cells.values, np.float64)), Cells(np.array(values, np.float64))]
    else:
        pieces = [given.cells, Cells(values)]
    where = given.where
    return Given(
        chained(pieces).take(source), given.shapes, lambda _, cell: where(0, cell) if source[cell] < held else Place()
    )


def entry(
    schema: Schema,
    text: str,
    sizes: Mapping[str, int],
    domains: Domains,
    names: Mapping[str, Sequence[str]] = {},
) -> tuple[str, Integers, tuple[int, ...]]:
    """What a target such as `y` or `y[3]` refers to: the name, its cells' numbers in C order, and their shape.

    `names` lists, for each size whose positions have names in this example, those names.
    """
    if isinstance(text, str) and text in schema.fields and not schema.fields[text].axes:  # a network's name is any text
        return text, np.arange(1), ()
    field = _parsed(schema, text)[0]
    context = Context({size: np.array([length]) for size, length in sizes.items()}, domains)
    for size, words in names.items():
        context.names[size] = Column(context.vocabulary.codes(words), np.array([0, len(words)]))
    shape = [int(axis.extent(sizes, domains)) for axis in field.axes]
    first, rest = _locator(field, shape, context)(text)
    return field.name, np.arange(first, first + math.prod(rest)), tuple(rest)


def name_and_subscripts(text: str) -> tuple[str, list[str]]:
    """The name and the subscripts of an entry such as `y[2, sun]`. A bare name has no subscripts."""
    match = _matched(text)
    return match[1], [] if match[2] is None else _subscripts(text)


def _matched(text: str) -> re.Match[str]:
    match = _ENTRY.fullmatch(text) if isinstance(text, str) else None
    if match is None:
        raise DataError(f"{shown(text)} is neither a name nor an entry", hint="an entry is written as `y[3]`")
    return match


def _parsed(schema: Schema, text: str) -> tuple[Field, str | None]:
    match = _matched(text)
    if match[1] not in schema.fields:
        raise records.unknown_name(match[1], list(schema.fields), "data or variable")
    return schema.fields[match[1]], match[2]


def _subscripts(text: str) -> list[str]:
    inside, found, at = text.rstrip()[text.index("[") + 1 : -1], [], 0
    while match := _SUBSCRIPT.match(inside, at):
        found.append(re.sub(r"\\(.)", r"\1", match[1]) if match[1] else match[2] or match[3] or "")
        if not match[4]:
            return found
        at = match.end()
    raise DataError(f"the subscripts of {shown(text)} are not labels", hint="an entry is written as `y[2, sun]`")


def _locator(field: Field, shape: list[int], context: Context) -> Callable[[str], tuple[int, list[int]]]:
    """A function from an entry's text to its first cell, and the shape of the axes that it leaves free."""
    finders = [_position_finder(axis, context) for axis in field.axes]

    def locate(text: str) -> tuple[int, list[int]]:
        subscripts, first = _subscripts(text) if "[" in text else [], 0
        if len(subscripts) > len(shape):
            raise DataError(f"{shown(text)} has too many subscripts", hint=f"it is declared as {declaration(field)}")
        for label, axis, find, length in zip(subscripts, field.axes, finders, shape, strict=False):
            position = find(composed(label))
            if position is None or not 0 <= position < length:
                message, hint = labels.outside(label, text.strip(), axis, 0, context)
                raise DataError(message, hint=hint)
            first = first * length + position
        rest = shape[len(subscripts) :]
        return first * math.prod(rest), rest

    return locate


def _position_finder(axis: Axis, context: Context) -> Callable[[str], int | None]:
    if (names := context.names_on(axis)) is not None:
        words = list(context.vocabulary)
        return Numbering(words[code] for code in names.values.tolist()).get
    find, low = labels.finder(axis, context.domains), int(np.ravel(value_of(axis.low, context.sizes))[0])
    return lambda label: None if (key := find(label)) is None else key - low
