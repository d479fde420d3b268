"""Examples that are written as nested values: Python mappings, JSON, and arrays given for one name."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import as_numpy
from fgc.base.errors import DataError, LimitError, listing, nearest
from fgc.compiler.schema import Field, Schema
from fgc.runtime.data.bags import rows_as_bags
from fgc.runtime.data.cells import CellFault, Cells, Given, Place, shown
from fgc.runtime.data.lists import are_words, is_letters, letters
from fgc.runtime.data.nesting import depth, flatten, is_sparse
from fgc.runtime.data.parts import SourcePart, Unused, names_key, numbered, on_rows, whole
from fgc.runtime.data.sizes import declaration
from fgc.runtime.data.tables import Header, nothing_wanted


def meanings(schema: Schema, fields: Mapping[str, Field], key: object) -> list[str]:
    """What a key given by hand stands for: a declared name, the column that one is `from`, or a size's names."""
    names = [names_key(size) for size, column in schema.sizes.items() if column == key and column is not None]
    if isinstance(key, str) and key in fields:
        return [key, *names]
    names += [name for name, field in schema.fields.items() if field.column == key and isinstance(key, str)]
    if not names:
        raise unknown_name(key, [*schema.fields, *schema.sizes])
    return names


def is_entry(schema: Schema, key: str) -> bool:
    return "[" in key and key.partition("[")[0].strip() in schema.fields


def unknown_name(key: object, known: Sequence[str], kinds: str = "data, variable or size") -> DataError:
    hint = nearest(str(key)[:100], known) or f"it has {listing(known) or 'none'}"
    return DataError(f"the model has no {kinds} named {shown(key)}", hint=hint)


def file_meanings(schema: Schema, fields: Mapping[str, Field], keys: Iterable[str], file: str) -> dict[str, str]:
    """For each name that a file holds, its key there. Other keys are ignored, as a table's other columns are."""
    keys = list(keys)
    sought = {
        name: [title for title in (field.column, field.name) if isinstance(title, str) and "*" not in title]
        for name, field in fields.items()
    }
    header = Header([key.strip() for key in keys], chain.from_iterable(sought.values()), Place(file))
    found = {name: keys[k] for name in fields for k in next(filter(None, map(header.find, sought[name])), ())}
    return {name: key for name, key in found.items() if name not in schema.sizes or key == name}


def _unpacked(field: Field, value: Any) -> Any:
    """A sparse matrix or a string of letters as nested values."""
    if is_sparse(value):
        if field.type != "bag" and math.prod(value.shape) > limits.CELLS:
            raise LimitError(f"`{field.name}` would have more than {limits.CELLS} cells", hint="declare it as a `bag`")
        return rows_as_bags(value) if field.type == "bag" else value.toarray()
    return letters(value) if is_letters(field, value) else value


def given_for(field: Field, values: Any, place: Callable[[int], Place]) -> Given:
    """A field's given values, from one value for each example."""
    if not isinstance(values, np.ndarray) or (values.ndim == 1 and values.dtype.kind in ("OU" if field.axes else "O")):
        kinds = set(map(type, values)) - {list, np.ndarray}
        if kinds and any(is_sparse(kind) or (field.axes and issubclass(kind, str)) for kind in kinds):
            values = [_unpacked(field, value) for value in values]
    try:
        return Given(*flatten(values, len(field.axes)), whole(place))
    except CellFault as fault:
        _check_array(field, values[fault.index], place(fault.index))
        raise place(fault.index).error(
            f"`{field.name}` {fault.message}", f"it is declared as {declaration(field)}"
        ) from None


def _check_array(field: Field, value: Any, place: Place) -> None:
    typed = isinstance(value, np.ndarray) and value.dtype != object and field.type != "bag"
    if typed and value.ndim != len(field.axes) and value.shape != (0,):
        raise place.error(
            f"`{field.name}` is given an array of shape {value.shape}", f"it is declared as {declaration(field)}"
        )


def has_many(field: Field, value: Any) -> bool:
    """Whether a value has one extra leading axis, which runs over examples."""
    return depth(value, field) == len(field.axes) + 1 or are_words(field, value)


def single_value(field: Field, value: Any, place: Callable[[int], Place]) -> Given:
    value = as_numpy(value)
    _check_array(field, value, place(0))
    return given_for(field, [value], place)


def value_part(name: str, field: Field, value: Any, file: str | None = None) -> SourcePart:
    """One name's value in one example, or with an extra leading axis in many."""
    value = as_numpy(_unpacked(field, value))
    if not has_many(field, value):
        return SourcePart(1, {name: single_value(field, value, numbered(file, 1))}, numbered(file, 1))
    place = numbered(file, len(value))
    return SourcePart(len(value), {name: given_for(field, value, place)}, place)


def records_part(
    fields: Mapping[str, Field],
    records: Sequence[Mapping[Any, Any]],
    keys: Mapping[str, object],
    place: Callable[[int], Place],
) -> SourcePart:
    """One example for each record, in which `keys` finds each name."""
    values = {
        name: given_for(fields[name], [record.get(key) for record in records], place) for name, key in keys.items()
    }
    return SourcePart(len(records), values, place)


def parse_json(text: str, file: str, row: int = 1) -> Any:
    """`row` is the file's line on which the text begins."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        mixed_up = error.msg == "Extra data" or text.strip() in ("[", "{")
        hint = "a file holds one JSON value, or one on each line" if mixed_up else None
        raise Place(file, row + error.lineno - 1, error.colno).error(f"is not JSON: {error.msg}", hint) from None
    except (ValueError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error).partition(";")[0]
        raise Place(file, None if "\n" in text else row).error(cause) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError(f"has the key {shown(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def is_json_lines(text: str) -> bool:
    """Whether a whole object stands on the first line, and more follows. Some tools call such files .json."""
    first, _, rest = text.lstrip().partition("\n")
    if not (first.startswith("{") and rest.strip()):
        return False
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(first), dict)
    return False


def json_records(text: str, file: str, lines: bool, skipped: int = 0) -> tuple[list[Any], Callable[[int], Place]]:
    """The objects of a JSON file, which holds one or a list of them, or of one with an object on each line."""
    if lines or is_json_lines(text):
        rows = [(row, line) for row, line in enumerate(text.split("\n"), 1 + skipped) if line and not line.isspace()]
        records = [parse_json(line, file, row) for row, line in rows]
        place = on_rows(file, np.array([row for row, _ in rows]))
    else:
        document = parse_json(text, file)
        records = document if isinstance(document, list) else [document]
        place = numbered(file, len(records))
    for example, record in enumerate(records):
        if not isinstance(record, dict):
            raise place(example).error(
                "an example must be a JSON object, with a key for each name", f"give a bare array as NAME={file}"
            )
    return records, place


def json_part(
    schema: Schema, fields: Mapping[str, Field], records: list[Any], place: Callable[[int], Place], file: str
) -> SourcePart:
    found = [*dict.fromkeys(chain.from_iterable(records))]
    for key in found:
        if is_entry(schema, key):
            raise Place(file).error(
                f"the key {shown(key)} names an entry, which only the example for a query may do",
                "give the whole list, with null for what is missing",
            )
    keys = file_meanings(schema, fields, found, file)
    if found and not keys:
        raise nothing_wanted(schema, Place(file), found)
    used = {key.strip().casefold(): key for key in keys.values()}
    unused = [key for key in found if key not in keys.values()]
    for key in unused:
        if (other := used.get(key.strip().casefold())) is not None:
            for example, record in enumerate(records):
                if key in record and other not in record:
                    raise place(example).error(f"has the key {shown(key)}, where other examples have {shown(other)}")
    part = records_part(fields, records, keys, place)
    part.unused, part.spare = unused, Unused(lambda key: Cells([record.get(key) for record in records]), None)
    if schema.group_by in found:
        ids = [record.get(schema.group_by) for record in records]
        if set(map(type, ids)) <= {str, int}:
            part.ids = Given(*flatten(ids, 0), whole(place))
    return part
