"""A table of any format, and which of its columns hold each of the model's names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fgc.base.arrays import Array, Flags, Integers
from fgc.base.errors import listing, nearest
from fgc.compiler.schema import Field, Schema, composed, spelling
from fgc.runtime.data.cells import Cells, Place, shown
from fgc.runtime.data.columns import TableColumn, as_array, concatenated, is_text, objects, of_texts, reals, take, words


class TableGaps(NamedTuple):
    """The rows of a text table that hold nothing, and lie before its end."""

    rows: Integers  # their numbers in the file
    blank: Flags  # whether each is a blank line, as opposed to a row of empty cells

    def only(self, chosen: Flags) -> TableGaps:
        return TableGaps(self.rows[chosen], self.blank[chosen])


@dataclass(frozen=True)
class Table:
    file: str
    header: Sequence[str]  # "" where a column has no name
    rows: Integers  # each row's number in the file
    column: Callable[[int], TableColumn]  # each is fetched when it is first needed
    breaks: Flags | None = None  # where blank lines separate examples: whether each row begins one
    delimiter: str | None = None  # of a text table that is not CoNLL
    gaps: TableGaps | None = None  # of such a file; they are not among the rows
    ordered: bool = True  # whether `from 3` means anything
    universal: bool = False  # CoNLL-U, which has no sets, and writes an empty cell as `_`

    def place(self, row: int, column: int) -> Place:
        return Place(self.file, int(self.rows[row]), self.header[column] or column + 1)

    def take(self, rows: Integers | slice) -> Table:
        column, breaks = self.column, None if self.breaks is None else self.breaks[rows]
        return replace(self, rows=self.rows[rows], column=cache(lambda k: take(column(k), rows)), breaks=breaks)

    def load(self, indices: Sequence[int]) -> Cells | Array:
        """Some columns, row by row: as cells if they are text, and otherwise as an array [rows, ...]."""
        chosen = list(map(self.column, indices))
        if all(map(is_text, chosen)):
            return words(chosen)
        arrays = list(map(as_array, chosen))
        if len(arrays) == 1:
            return arrays[0]
        if any(array.ndim > 1 for array in arrays):
            arrays = [objects(list(array)) for array in arrays]
        mixed = len({array.dtype.kind.replace("i", "f").replace("u", "f") for array in arrays}) > 1
        return np.stack(arrays, axis=1, dtype=object if mixed else None)

    def load_reals(self, indices: Sequence[int], gaps: Sequence[str] = ()) -> Cells | Array:
        """Those columns' cells, as `load` gives them or as numbers.

        Text becomes numbers if every cell is a plain one, or one of `gaps`, which become NaN.
        """
        numbers = []
        for column in map(self.column, indices):
            if not is_text(column) or (own := reals(column, gaps, self.delimiter == ";")) is None:
                return self.load(indices)
            numbers.append(own)
        return Cells(np.stack(numbers, axis=1).ravel())

    def with_empty_rows(self, chosen: Flags) -> Table:
        """The table with the chosen gaps as rows of empty cells."""
        if self.gaps is None or not chosen.any():
            return self
        rows, empty = np.concatenate([self.rows, self.gaps.rows[chosen]]), of_texts([""] * int(chosen.sum()))

        def column(index: int) -> TableColumn:
            return concatenated([self.column(index), empty])

        return replace(self, rows=rows, column=column, breaks=None, gaps=self.gaps.only(~chosen)).take(np.argsort(rows))


def folded(name: str) -> str:
    return composed(name).casefold()


def pattern_of(name: str) -> re.Pattern[str] | None:
    """What a name with a `*` matches, in folded case."""
    before, star, after = folded(name).partition("*")
    return re.compile(f"{re.escape(before)}([0-9]{{1,18}}){re.escape(after)}") if star else None


class Header:
    """Finds columns by name. Letter case is ignored unless it is all that tells two columns, or two names, apart."""

    def __init__(self, names: Sequence[str], wanted: Iterable[object], place: Place) -> None:
        self._names, self._wanted, self._place = names, set(wanted), place
        self._folded: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            self._folded.setdefault(folded(name), []).append(column)

    def find(self, name: str) -> list[int]:
        """The column of that name, or the columns of a pattern such as `day*` in numeric order."""
        pattern = pattern_of(name)
        if pattern is None or name in self._names:
            return self._one(self._folded.get(folded(name), []), name)
        by_number: dict[int, list[int]] = {}
        for title, columns in self._folded.items():
            if match := pattern.fullmatch(title):
                by_number[int(match[1])] = [*by_number.get(int(match[1]), ()), *columns]
        for number, following in pairwise(sorted(by_number)):
            if following > number + 1:
                self._place.warn(
                    f"has no column {shown(name.replace('*', str(number + 1), 1))}, "
                    f"so those numbered {number} and {following} are read as neighbours",
                    'add it, with empty cells; or if that is meant, list the columns, as in `from "a", "b"`',
                )
                break
        return [
            column
            for number in sorted(by_number)
            for column in self._one(by_number[number], name.replace("*", str(number), 1))
        ]

    def _one(self, columns: list[int], name: str) -> list[int]:
        exact = [column for column in columns if self._names[column] == name]
        columns = exact or [column for column in columns if self._names[column] not in self._wanted]
        if len(columns) > 1:
            raise self._place.error(
                f"has {len(columns)} columns named {shown(self._names[columns[0]])}",
                f"they are columns {listing(column + 1 for column in columns)}; rename or remove all but one",
            )
        return columns


def wanted_columns(schema: Schema, fields: Mapping[str, Field]) -> list[str]:
    """The headers and patterns that the model looks for."""
    declared = [*(field.column for field in fields.values()), schema.group_by]
    own = [name for name, field in schema.fields.items() if not isinstance(field.column, int)]
    listed = [column for field in fields.values() for column in listed_columns(field)]
    return [*own, *(column for column in declared if isinstance(column, str)), *listed]


def listed_columns(field: Field) -> tuple[str, ...]:
    """The headers that fill its last axis: those after `from`, or else the labels of a closed domain."""
    if isinstance(field.column, tuple):
        return field.column
    by_label = field.column is None and field.axes and not field.axes[-1].is_bool
    return tuple(map(spelling, field.axes[-1].labels or ())) if by_label else ()


def find_columns(schema: Schema, fields: Mapping[str, Field], table: Table) -> tuple[dict[str, list[int]], int | None]:
    """(the columns of each name that the table holds, the column to group by)."""
    header = Header(table.header, wanted_columns(schema, fields), Place(table.file))
    if table.breaks is None and any(_moved(field, header) for field in fields.values()):
        table = replace(table, ordered=False)
    columns = {}
    for name, field in fields.items():
        if name in schema.sizes:
            found = [table.header.index(name)] if name in table.header else []
        else:
            found = _columns(field.column, table, header) or header.find(field.name)
        if found:
            columns[name] = found
    columns |= _by_lists(fields, columns, table, header)
    if not columns:
        raise nothing_wanted(schema, Place(table.file), table.header)
    return columns, next(iter(_columns(schema.group_by, table, header)), None)


def _by_lists(
    fields: Mapping[str, Field], taken: Mapping[str, list[int]], table: Table, header: Header
) -> dict[str, list[int]]:
    """The columns of the remaining names, by `listed_columns`.

    A variable that no column holds is hidden, so its labels do not claim columns that something else reads.
    """
    found: dict[str, list[int]] = {}
    rest = [name for name in fields if name not in taken and listed_columns(fields[name])]
    guessed = [name for name in rest if fields[name].role == "var" and fields[name].column is None]
    for name in [*(name for name in rest if name not in guessed), *guessed]:
        each = {title: header.find(title)[:1] for title in listed_columns(fields[name])}
        columns = [column for title in listed_columns(fields[name]) for column in each[title]]
        rivals = [other for other, own in {**taken, **found}.items() if not set(own).isdisjoint(columns)]
        if not columns or (name in guessed and any(other not in guessed for other in rivals)):
            continue
        if name in guessed and rivals:
            raise Place(table.file).error(
                f"has columns that could hold `{rivals[0]}` or `{name}`", 'list them after one, as in `from "a", "b"`'
            )
        for title in (title for title in each if not each[title]):
            raise Place(table.file).error(f"has no column {shown(title)} for `{name}`", nearest(title, table.header))
        found[name] = columns
    return found


def _moved(field: Field, header: Header) -> bool:
    """Whether the header has this name in another column than its number. All columns then go by their names."""
    return isinstance(field.column, int) and header.find(field.name) not in ([], [field.column - 1])


def _columns(column: str | int | tuple[str, ...] | None, table: Table, header: Header) -> list[int]:
    if isinstance(column, int):
        return [column - 1] if table.ordered and 0 < column <= len(table.header) else []
    return header.find(column) if isinstance(column, str) else []


def is_pattern(field: Field, table: Table, columns: Sequence[int]) -> bool:
    """Whether the columns fill the last axis."""
    own = table.header[columns[0]].casefold()
    if listed_columns(field):
        return len(columns) > 1 or own != field.name.casefold()
    return "*" in str(field.column) and own not in (str(field.column).casefold(), field.name.casefold())


def titles(field: Field) -> tuple[str | int, ...]:
    """What a message calls its columns."""
    return field.column if isinstance(field.column, tuple) else (field.column or field.name,)


def nothing_wanted(schema: Schema, place: Place, held: Sequence[str]) -> Exception:
    wanted = [str(title) for field in schema.fields.values() for title in titles(field)]
    if not any(held):
        hint = "without a header, a declaration says which column is its own, as in `data word[n]: text from 1`"
    else:
        close = next(filter(None, (nearest(name[:100], wanted[:100]) for name in held[:100])), None)
        hint = f"it holds {listing(map(shown, held))}" + (f"; {close}" if close else "")
    return place.error(f"holds none of the model's names ({listing(wanted)})", hint)
