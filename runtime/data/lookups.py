"""The file of a constant with `text` axes: a list of words, a table of keys and values, or word vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array, Integers, distinct
from fgc.base.errors import OptionError, listing, nearest
from fgc.compiler.checker.lookups import Declaration, LookupEntries
from fgc.compiler.schema import BOOL, Field, spelling
from fgc.runtime.core.reading import READERS, ReadOptions, format_of
from fgc.runtime.data import delimited, frames, labels, scalars
from fgc.runtime.data.cells import CellFault, Cells, Numbering, Place, shown
from fgc.runtime.data.conll import Split
from fgc.runtime.data.nesting import flatten
from fgc.runtime.data.notation import NUMBER, interpreted
from fgc.runtime.data.sources import DELIMITED, not_empty
from fgc.runtime.data.tables import Header, Table, folded
from fgc.runtime.data.workbooks import sheet_text

_LINES = 4096  # of word vectors, that are parsed at a time


def read_entries(file: str, declared: Declaration, encoding: str | None = None) -> LookupEntries:
    options = ReadOptions.of(**{"encoding": encoding, **{n: v for n, v in declared.options.items() if n in READERS}})
    if declared.type is None:
        raise declared.error("needs a type to be read from a file", f"as in `const {declared.name}[text]: bool = {{}}`")
    kind = options.format or format_of(file) or "conll"
    if kind == "parquet":
        table = frames.parquet_table(file)
    elif kind == "xlsx":
        text = not_empty(sheet_text(file, options.sheet, _names_columns(declared)), file)
        table = _delimited(text, file, ",", declared, options.header)
    elif kind not in (*DELIMITED, "conll"):
        raise Place(file).error(
            f"cannot hold the constant `{declared.name}`", "use .csv, .tsv, .parquet, .xlsx or .txt"
        )
    else:
        text = not_empty(files.read_text(file, options.encoding), file)
        if kind == "conll":
            return _from_lines(text, file, declared, options.header)
        table = _delimited(text, file, DELIMITED[kind], declared, options.header)
    return _checked(_from_table(table, declared), file, table.rows)


def _from_lines(text: str, file: str, declared: Declaration, headed: bool | None) -> LookupEntries:
    lines = [(row, kept) for row, line in enumerate(text.split("\n"), 1) if (kept := line.strip(" \t"))]
    lines = lines[_begins_with_shape([line for _, line in lines], declared) :]
    headed = bool(_names_columns(declared)) if headed is None else headed
    if len(lines) <= headed:
        raise Place(file).error("holds no keys")
    declared.check_size(len(lines) - headed)
    if headed or not (_is_plain(declared) and declared.type == "real"):
        entries = _from_table(_split(dict(lines), file, declared, headed), declared)
    else:
        pieces = [_vectors(dict(lines[k : k + _LINES]), file, declared) for k in range(0, len(lines), _LINES)]
        keys = [key for piece in pieces for key in piece.keys[0]]
        entries = LookupEntries([keys], np.concatenate([piece.values for piece in pieces]))
    return _checked(entries, file, np.array([row for row, _ in lines[headed:]]))


def _columns(declared: Declaration, option: str) -> list[str | int]:
    given = declared.options.get(option, [])
    columns = given if isinstance(given, list) else [given]
    if not all(isinstance(column, str) or (type(column) is int and column > 0) for column in columns):
        raise OptionError(f"`{option}` takes columns: headers in quotes, or numbers from 1")
    return columns


def _names_columns(declared: Declaration) -> list[str]:
    return [column for option in ("key", "value") for column in _columns(declared, option) if isinstance(column, str)]


def _is_plain(declared: Declaration) -> bool:
    """Whether a line is one key and then its values."""
    return declared.axes.count(None) == 1 and not declared.options.keys() & {"key", "value"}


def _delimited(text: str, file: str, delimiter: str, declared: Declaration, headed: bool | None) -> Table:
    """A lookup's delimited text as a table.

    Unless the declaration says whether there is a header, the first row must show it: a key can be any word.
    """
    named = _names_columns(declared)
    if headed is None and not named:
        table = delimited.csv_table(text, file, delimiter, None)
        first = [str(table.take(slice(1)).load([k])[0]) for k in range(len(table.header))]
        own = {folded(declared.name), *(folded(spelling(x)) for a in declared.label_axes[:1] for x in a.labels or ())}
        if len(first) > 2 and first[1:] == list(map(str, range(len(first) - 1))):  # as pandas heads an array
            headed = True
        elif declared.type in ("int", "real") and len(first) > 1:
            headed = not all(NUMBER.fullmatch(first[k]) or not first[k] for k in _layout(table, declared)[1])
        elif not (headed := any(folded(cell) in own for cell in first)):
            raise Place(file).error(
                f"may or may not have a header, as it begins with {shown(first[0])}",
                f"write `with header = true` or `with header = false` in the declaration of `{declared.name}`",
            )
        if not headed:
            return table
    return delimited.csv_table(text, file, delimiter, None if headed is False else named)


def _begins_with_shape(lines: Sequence[str], declared: Declaration) -> bool:
    """word2vec and fastText begin with the count of vectors and their length, which stays when a file is cut."""
    first = lines[0].split() if lines else []
    if len(first) != 2 or not all(map(str.isdecimal, first)) or not declared.shape:
        return False
    return first[0] == str(len(lines) - 1) if first[1] == "1" else math.prod(declared.shape) > 1


def _vectors(lines: dict[int, str], file: str, declared: Declaration) -> LookupEntries:
    """Word vectors, parsed in bulk. Lines that are not in the usual form are left to the reader of tables."""
    width = math.prod(declared.shape)
    keys = [line.partition(" ")[0] if line.count(" ") <= width else _spaced_key(line, width) for line in lines.values()]
    with suppress(ValueError):
        numbers = (line[len(key) + 1 :] or "?" for key, line in zip(keys, lines.values(), strict=True))
        values = np.loadtxt(numbers, delimiter=" ", comments=None, ndmin=2)
        if values.shape == (len(keys), width) and not np.isnan(values).any() and "\t" not in "".join(keys):
            return LookupEntries([keys], values.reshape(-1, *declared.shape))
    return _from_table(_split(lines, file, declared, False), declared)


def _spaced_key(line: str, width: int) -> str:
    """GloVe has a few keys such as `. . .`. A number at the end of one is rather a value too many."""
    key = line.rsplit(" ", width)[0]
    return key.partition(" ")[0] if NUMBER.fullmatch(key.rpartition(" ")[2]) else key


def _split(lines: dict[int, str], file: str, declared: Declaration, headed: bool) -> Table:
    """The lines as a table, split on tabs if there are any, and otherwise on spaces.

    But a line of a list of words is one key, as `New York` is.
    """
    tabs = any("\t" in line for line in lines.values())
    whole = _is_plain(declared) and declared.type == "bool" and not declared.shape and not headed
    split = replace(Split.of("\n".join(lines.values()), tabs or whole), lines=np.array(list(lines)))
    header = split.cells[: split.widths[0]].to_pylist() if headed else [""] * split.widths[0]
    table = split.table(file, header, "the first row has", "put tabs between cells that hold spaces")
    return table.take(slice(int(headed), None))


def _layout(table: Table, declared: Declaration) -> tuple[list[int], list[int]]:
    """(the columns of the keys, those of the values)."""
    header, place, width = Header(table.header, (), Place(table.file)), Place(table.file), len(table.header)

    def found(column: str | int) -> list[int]:
        if columns := header.find(column) if isinstance(column, str) else [column - 1] * (column <= width):
            return columns
        hint = nearest(str(column), table.header) or f"it has {listing(table.header) if any(table.header) else width}"
        raise place.error(f"has no column {shown(column)} for `{declared.name}`", hint)

    keys, values = ([k for column in _columns(declared, option) for k in found(column)] for option in ("key", "value"))
    axes, count = declared.axes.count(None), math.prod(declared.shape)
    listed = declared.label_axes[0].labels or () if len(declared.shape) == 1 else ()
    if not values and any(header.find(spelling(label)) for label in listed):
        values = [k for label in listed for k in found(spelling(label))]
    own = header.find(declared.name)  # as the first column it holds keys, and as any other the values
    values = values or [k for k in own if k not in (keys or [0])]
    is_set = declared.type == "bool" and not (values or declared.shape) and bool(keys or own or width == axes)
    keys = keys or [k for k in range(width) if k not in values][:axes]
    values = values or [k for k in range(width) if k not in keys and not is_set]
    is_listed = len(values) == 1 and table.rows.size and not isinstance(table.load(values), Cells)  # cells may be lists
    if len(keys) != axes or not (is_set or is_listed or len(values) == count):
        raise place.error(
            f"has {len(keys)} + {len(values)} columns, "
            f"where `{declared.name}` takes {axes} for a key + {count} for values",
            "the options `key` and `value` choose columns, by header or by number",
        )
    return keys, values


def _from_table(table: Table, declared: Declaration) -> LookupEntries:
    keys, values = _layout(table, declared)
    if not len(table.rows):
        raise Place(table.file).error("holds no keys")
    declared.check_size(len(table.rows))
    words = [_read(table, [column], "text", declared.name).tolist() for column in keys]
    found = _read(table, values, str(declared.type), declared.name) if values else np.ones(len(table.rows), bool)
    if found.size != len(table.rows) * math.prod(declared.shape):
        raise Place(table.file).error(f"does not have {math.prod(declared.shape)} values of `{declared.name}` in a row")
    return LookupEntries(words, found.reshape(len(table.rows), *declared.shape))


def _read(table: Table, columns: list[int], kind: str, name: str) -> Array:
    """Those columns' cells, row by row, as that type."""
    cells = table.load_reals(columns) if kind == "real" else table.load(columns)
    try:
        if not isinstance(cells, Cells):
            nested = cells.ndim == 1 and cells.dtype == object and len(cells) and np.ndim(cells[0])
            cells = flatten(cells, 1 if nested else cells.ndim - 1)[0]
        if kind == "text":
            return cells.spread(np.array(scalars.each(cells, scalars.text, name, "text"), object))
        field = Field(name, "data", (), "real")
        cells = interpreted(field, cells, table.delimiter, "", True)
        if kind != "bool":
            return (scalars.reals if kind == "real" else scalars.integers)(cells, name)
        start, context = np.array([0, len(cells)]), labels.Context({}, {})
        return labels.positions(replace(field, type=BOOL), BOOL, cells, start, context).values.astype(bool)
    except CellFault as fault:
        row, k = divmod(fault.index, len(cells) // len(table.rows))
        hint = "to read just a list of keys, choose their column with the option `key`" if kind == "bool" else None
        raise table.place(row, columns[k % len(columns)]).error(fault.message, hint or fault.hint) from None


def _checked(entries: LookupEntries, file: str, rows: Integers) -> LookupEntries:
    """A key that comes again with other values warns."""
    first, kind = distinct([scalars.word_codes(column, Numbering()) for column in entries.keys])
    again = np.flatnonzero(first[kind] != np.arange(len(kind)))
    differs = entries.values[again] != entries.values[first[kind[again]]]
    for row in again[differs.any(axis=tuple(range(1, differs.ndim)))][:1].tolist():
        key = " ".join(column[row] for column in entries.keys)
        Place(file, int(rows[row])).warn(
            f"{shown(key)} has another value in row {rows[first[kind[row]]]}; of each key, the first counts",
            "for several kinds of one word, declare two `text` axes and the type `bool`",
        )
    return entries
