"""Tables whose cells are parted by commas, semicolons, tabs, bars or spaces, as spreadsheets and R save them.

The first rows tell the delimiter and the header, and Arrow parses the rest. Every parser takes `skipped`, the number of
lines by which the text's line numbers fall short of the file's.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fgc.base import files, limits
from fgc.base.arrays import Integers
from fgc.base.errors import DataError
from fgc.base.extras import Deferred
from fgc.runtime.data import columns
from fgc.runtime.data.cells import Place
from fgc.runtime.data.columns import TableColumn, pa, pc
from fgc.runtime.data.notation import unescaped
from fgc.runtime.data.tables import Table, TableGaps, folded, pattern_of

arrow_csv = Deferred("pyarrow.csv")
DOCSTART = "-DOCSTART-"  # the first cell of a row that is skipped, between tabs and in CoNLL
NO_CELLS = "has only empty cells"
OPEN_QUOTE = "has a quote that is not closed at the end of its cell"
_HEAD_ROWS = 50  # how far down a header is looked for
_QUOTING = 'a cell that holds a quote is put in quotes, and its own are doubled: "a ""b"" c"'
_TABS = "between tabs, a cell cannot hold a tab or a line break, even in quotes: save the table with commas"
_ROW_NAMES = "if the first cells are R's row names, save the table with `row.names = FALSE`"
_LINE = re.compile(r".*\n|.+")
_QUOTED = r'"(?:[^"]++|"")*+'  # a cell in quotes, up to the one that closes it


class Row(NamedTuple):
    cells: list[str]
    begin: int  # in the text
    end: int


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of blanks
    top: list[Row]  # the first rows that are not empty, from the header on
    found: int  # how many of the wanted names the header holds
    row_names: bool  # whether each row begins with a cell that the header lacks


def wrong_width(place: Place, found: int, norm: str, width: int, hint: str | None = None) -> DataError:
    return place.error(f"has {found} cell{'s' * (found != 1)}, but {norm} {width}", hint)


def top_rows(text: str, delimiter: str) -> list[Row]:
    """The first rows that are not empty. Between tabs a quote reaches no other cell, since there it is often a word."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.EXPANDED_BYTES))
    end = 0

    def lines() -> Iterator[str]:
        nonlocal end
        for line in _LINE.finditer(text):
            end = line.end()
            yield line[0].replace("\t", " ").strip(" \n") + "\n" if delimiter == " " else line[0]

    def rows() -> Iterator[Row]:
        begin = 0
        tabs = delimiter == "\t"
        for row in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, quotechar=None if tabs else '"'):
            if any(cells := _cleaned(row, delimiter)) and not (tabs and cells[0] == DOCSTART):
                yield Row(cells, begin, end)
            begin = end

    return list(islice(rows(), _HEAD_ROWS))


def _cleaned(cells: Sequence[str], delimiter: str) -> list[str]:
    cells = list(map(str.strip, cells))
    if delimiter == "\t":
        cells = [cell[1:-1].replace('""', '"').strip() if cell[1:][-1:] == cell[:1] == '"' else cell for cell in cells]
    return [unescaped(cell) if "'" in cell else cell for cell in cells]


def _header_row(top: Sequence[Row], wanted: Sequence[str]) -> tuple[int, int]:
    """The first row to hold the most of the wanted names, and how many it holds. The rows above it are a title."""
    names, patterns = set(map(folded, wanted)), list(filter(None, map(pattern_of, wanted)))
    scores, widest = [], 0
    for row in (folded("\0".join(row.cells)).split("\0") for row in top):
        found = len(names.intersection(row)) + sum(any(map(pattern.fullmatch, row)) for pattern in patterns)
        width = sum(map(bool, row))
        is_data = found < 2 and widest >= max(width, 2)  # one word of a row that is like an earlier one
        scores.append((0 if is_data else found, width > 1))
        widest = max(widest, width)
    return scores.index(max(scores)), max(scores)[0]


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _has_row_names(text: str, delimiter: str, header: Row, rows: Sequence[Row]) -> bool:
    """Whether the rows begin with names, as R's `write.table` saves them.

    They are distinct, and quoted where a cell too many may have another cause.
    """
    names = {row.cells[0] for row in rows if len(row.cells) == len(header.cells) + 1}
    if len(names) < len(rows) or not any(row.cells[-1] for row in rows):
        return False
    if delimiter == "\t":
        return not any(cell.startswith('"') for row in rows for cell in row.cells)  # which a tab has cut in two
    return all(text[row.begin] == '"' for row in (header, *rows)) or (
        delimiter == " " and all(map(str.isdecimal, names))
    )


def dialect(text: str, default: str, wanted: Sequence[str] | None) -> Dialect:
    """The dialect of the delimiter under which the header is best. A table without a header has no `wanted` names."""
    head, choices = text[: 2**16], []
    marks = [mark for mark in ",;\t|" if mark in head or mark == ";"]  # one column of decimal commas has no semicolon
    if wanted is None and default != "\t" and "\t" not in head and text.count(";") * 2 >= text.count("\n"):
        default, marks = ";", []  # between decimal commas
    for delimiter in dict.fromkeys(
        [*marks, default] if default == " " else [default, *marks, *" " * (head[:1] == '"')]
    ):
        if not (top := top_rows(text, delimiter)):
            return Dialect(delimiter, top, 0, False)
        if delimiter == " " and top[0].cells[0] == "#":  # as numpy and gnuplot mark a header
            del top[0].cells[: len(top[0].cells) > 1]
        index, found = (0, 0) if wanted is None else _header_row(top, wanted)
        header, rest = top[index], top[index + 1 :]
        if found or delimiter not in "| " or delimiter == default:
            width, named = len(header.cells), bool(found) and _has_row_names(text, delimiter, header, rest)
            score = (found, width > 1, _usual_width(rest or top) == width, named, width)
            choices.append((score, Dialect(delimiter, top[index:], found, named)))
    return max(choices, key=lambda choice: choice[0])[1]


@dataclass(frozen=True)
class _Body:
    """Some lines of a file, and then a blank one, which a quote that is not closed would swallow."""

    content: bytes
    file: str
    first: int  # the number of its first line in the file
    delimiter: str

    @classmethod
    def of(cls, text: str, file: str, first: int, delimiter: str) -> _Body:
        """The body of a table, without the blanks that Arrow would take for part of a cell."""
        if delimiter == " " and any(blanks in f"\n{text}\n" for blanks in ("\t", "  ", "\n ", " \n")):
            blanks = r"(?<![^\n])[ \t]++|[ \t]++(?![^\n])|(?<=[ \t])[ \t]++"
            text = re.sub(rf'((?<![^ \t\n]){_QUOTED}"?)|{blanks}', r"\1", text).replace("\t", " ")
        elif delimiter not in " \t" and '"' in text and ' "' in text:
            text = re.sub(rf'(?<![^{delimiter}\n]) *+({_QUOTED}"?)', r"\1", text)
        return cls(text.encode(errors="replace") + b"\n" * (1 + (text[-1:] not in "\n")), file, first, delimiter)

    @cached_property
    def lines(self) -> list[bytes]:
        return self.content.split(b"\n")

    def place(self, line: int) -> Place:
        return Place(self.file, self.first + int(line))

    def parsed(self, coded: Sequence[bool]) -> tuple[list[TableColumn], list[tuple[int, int]]]:
        """(the columns of the rows that have a cell for each of `coded`, the index and width of each other row)."""
        others: list[tuple[int, int]] = []

        def note(row: Any) -> str:
            others.append((row.number - 1, row.actual_columns))
            return "skip"

        kinds = {str(k): columns.coded_text() if each else pa.large_string() for k, each in enumerate(coded)}
        quote = self.delimiter != "\t" and '"'
        table = arrow_csv.read_csv(
            pa.BufferReader(self.content),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=min(len(self.content), 2**30), column_names=list(kinds)
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=quote,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            arrow_csv.ConvertOptions(column_types=kinds, check_utf8=False),
        )
        return [_tidy(columns.whole(column), self.delimiter) for column in table.columns], others

    def row_starts(self) -> Integers:
        """The line at which each row begins. A cell may span lines only if its quotes are in order."""
        within, line, done, mark = list[int](), 0, 0, self.delimiter
        for cell in re.finditer(rf'(?<![^{mark}\n]){_QUOTED}("(?= *[{mark}\n]))?'.encode(), self.content):
            if breaks := cell[0].count(b"\n"):
                line, done = line + self.content.count(b"\n", done, cell.start()), cell.start()
                if cell[1] is None:
                    raise self.place(line).error(OPEN_QUOTE, _QUOTING)
                within += range(line + 1, line + 1 + breaks)
        return np.delete(np.arange(self.content.count(b"\n")), within)


def _tidy(column: TableColumn, delimiter: str) -> TableColumn:
    """The column, with its cells as `_cleaned` leaves them."""
    if column.type == columns.coded_text():
        texts = column.dictionary
        tidied = _tidy(texts, delimiter)
        return column if tidied is texts else pa.DictionaryArray.from_arrays(column.indices, tidied)
    if columns.text_bytes(column).view(np.int8).min(initial=127) > ord("'"):  # no blank or quote, and only ASCII
        return column
    if columns.holds(column, "'\"" if delimiter == "\t" else "'"):
        return columns.of_texts(_cleaned(column.to_pylist(), delimiter))
    return pc.utf8_trim_whitespace(column)


def csv_table(text: str, file: str, default: str, wanted: Sequence[str] | None, skipped: int = 0) -> Table:
    """A table with a header, or without one if `wanted` is None."""
    delimiter, top, _, row_names = dialect(text, default, wanted)
    if not top:
        raise Place(file).error(NO_CELLS)
    begin, header = (0, [""] * len(top[0].cells)) if wanted is None else (top[0].end, [""] * row_names + top[0].cells)
    if delimiter != "\t" and '"' in text[:begin]:
        _Body.of(text[:begin], file, 1 + skipped, delimiter).row_starts()
    body = _Body.of(text[begin:], file, 1 + skipped + text.count("\n", 0, begin), delimiter)
    rows = top[wanted is not None :]
    least = max((k + 1 for k, name in enumerate(header) if name), default=len(header))
    width = max(least, _usual_width(rows or top))
    header = header[:width]

    def refusal(line: int, found: int) -> DataError:
        hint = _ROW_NAMES if line == 0 and wanted and found == width == len(header) + 1 else None
        hint = _TABS if delimiter == "\t" and b'"' in body.lines[line] else hint
        return wrong_width(
            body.place(line), found, "the header has" if any(header) else "the first row has", len(header), hint
        )

    # A column in which the first rows repeat a value is hashed as it is parsed.
    coded = [len(set(cells := [row.cells[k] for row in rows if k < len(row.cells)])) < len(cells) for k in range(width)]
    found, starts = _rows(body, coded, least, refusal)
    for column in found[len(header) :]:
        for row in np.flatnonzero(~columns.is_empty(column))[:1]:
            raise refusal(starts[row], width)
    filled, gaps = _filled(body, found, starts, wanted is not None)
    table = Table(file, header, starts + body.first, found.__getitem__, delimiter=delimiter, gaps=gaps)
    return table.take(slice(len(filled)) if len(filled) == filled[-1:].sum() + 1 else filled)


def _rows(
    body: _Body, coded: Sequence[bool], least: int, refusal: Callable[[int, int], DataError]
) -> tuple[list[TableColumn], Integers]:
    """(the columns, the line at which each row begins).

    A row may lack the cells after the `least` first, or have empty ones to spare. Arrow takes only rows of one width,
    so those are evened out and the text is parsed again.
    """
    count, width, mark = int(np.count_nonzero(np.frombuffer(body.content, np.uint8) == 10)), len(coded), body.delimiter
    if count * width > len(body.content) + limits.CELLS:
        raise files.too_large(body.file, "remove its blank lines")
    found, others = body.parsed(coded)
    starts = np.arange(count) if len(found[0]) + len(others) == count else body.row_starts()
    if not others:
        return found, starts
    lines, empty = list(body.lines), r' *(?:"" *)?'
    is_void = re.compile(rf"{empty}(?:[{mark}]{empty})*|{DOCSTART}.*".encode()).fullmatch
    for row, cells in others:
        last = starts[row + 1] - 1
        if cells > width:
            lines[last], cut = re.subn(rf"(?:[{mark}]{empty}){{{cells - width}}}$".encode(), b"", lines[last], count=1)
        else:
            lines[last], cut = lines[last] + mark.encode() * (width - cells), cells >= least
        if not cut:
            if not is_void(line := body.lines[starts[row]]) or (mark != "\t" and DOCSTART.encode() in line):
                raise refusal(starts[row], cells)
            lines[last] = b""
    return _Body(b"\n".join(lines), body.file, body.first, mark).parsed(coded)[0], starts


def _filled(
    body: _Body, found: Sequence[TableColumn], starts: Integers, headed: bool
) -> tuple[Integers, TableGaps | None]:
    """(the rows that hold a cell, the empty ones before the table's end)."""
    empty, mark = np.ones(len(starts), bool), body.delimiter.encode()
    for column in found:
        if empty[:-1].any():
            empty &= columns.is_empty(column)
    rows = np.arange(len(starts))
    if mark == b"\t" and DOCSTART.encode() in body.content:
        rows = np.flatnonzero([line.partition(mark)[0].strip(b' "') != DOCSTART.encode() for line in body.lines[:-1]])
        empty = empty[rows]
    filled, gaps = np.flatnonzero(~empty), np.flatnonzero(empty[:-1])
    if not len(gaps):
        return rows[filled], None
    lines = [body.lines[line] for line in starts[rows[gaps]]]
    written, blank = np.array(list(map(bool, lines))), np.array([mark not in line for line in lines])
    # A table of one column may end in `""`, which is how pandas writes a missing value there.
    quoted = gaps[[len(found) == 1 and line.strip() == b'""' for line in lines]]
    inner = gaps <= max(filled.max(initial=-1), quoted.max(initial=-1))
    if not headed:  # nothing says that a blank line at the top is part of the table
        inner &= gaps >= min(gaps[written].min(initial=len(rows)), filled.min(initial=len(rows)))
    elif len(filled) > 2 and np.isin(np.arange(0, filled[-1], 2), gaps[~written]).all():
        inner &= gaps % 2 == 1  # every other line is blank, as Python's csv module writes on Windows
    return rows[filled], TableGaps(starts[rows[gaps]] + body.first, blank).only(inner) if inner.any() else None
