"""Tables in text: CSV and TSV as spreadsheets save them, CoNLL and CoNLL-U.

Cells are numbered as they are split off, so a table takes four bytes a cell and one string for each distinct cell.
Every parser takes `skipped`, the number of lines by which the text's line numbers fall short of the file's.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Array, offsets
from fgc.runtime.data.cells import Cells, Numbering, Place
from fgc.runtime.data.notation import unescaped
from fgc.runtime.data.tables import Table, pattern_of

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"^(?:#|[0-9]+[-.][0-9]+\t).*", re.MULTILINE)
_BLOCK = 2**18  # characters that are split at a time
_ROWS = 256  # that are numbered at a time
_HEAD_ROWS = 50  # how far down a header is looked for
OPEN_QUOTE = "has a quote that is not closed at the end of its cell"
_QUOTING = 'a cell that holds a quote is put in quotes, and its own are doubled: "a ""b"" c"'
_END = ["\0"]
_EMPTY, _LINE_END, _DOCSTART = range(3)


@dataclass(frozen=True)
class _Grid:
    """Row r is line `lines[r]`, and its cells are the words `codes[start[r]:start[r] + widths[r]]`."""

    words: list[str]
    codes: Array
    start: Array
    widths: Array
    lines: Array

    def rows(self, chosen: Array) -> _Grid:
        return _Grid(self.words, self.codes, self.start[chosen], self.widths[chosen], self.lines[chosen])

    def filled(self, skip: int = 0) -> Array:
        """Each row's number of cells that are not empty, after the first `skip`."""
        empty, first = np.flatnonzero(self.codes == _EMPTY), self.start + np.minimum(self.widths, skip)
        end = self.start + self.widths
        counts: Array = end - first - (np.searchsorted(empty, end) - np.searchsorted(empty, first))
        return counts

    def load(self, columns: Sequence[int]) -> Cells:
        return Cells(self.words, self.codes).take((self.start[:, None] + np.array(columns)).ravel())

    def check_width(self, file: str, width: int, norm: str, hint: str | None = None) -> None:
        """Empty cells past the last column do no harm."""
        wrong = self.widths != width
        if wrong.any() and (wrong := (self.widths < width) | (self.filled(width) > 0)).any():
            row = wrong.argmax()
            found = int(self.widths[row])
            raise Place(file, int(self.lines[row])).error(
                f"has {found} cell{'s' * (found != 1)}, but {norm} {width}", hint
            )


def _blocks(text: str) -> Iterator[str]:
    """The text in pieces of whole lines, each of which ends in a newline."""
    begin = 0
    while begin < len(text):
        end = text.find("\n", begin + _BLOCK) + 1 or len(text)
        yield text[begin:end] + "\n" * (text[end - 1] != "\n")
        begin = end


def _renumbered(words: list[str], cleaned: list[str], codes: Array) -> tuple[list[str], Array]:
    """Gives the cells that agree once they are cleaned the same code."""
    if cleaned == words:
        return words, codes
    numbering = Numbering()
    codes = numbering.codes(cleaned, np.int32)[codes]
    return list(numbering), codes


def _numbered(numbering: Numbering, groups: Iterable[Iterable[Hashable]]) -> Array:
    return numbering.codes(chain.from_iterable(groups), np.int32)


def _split(text: str, tabs: bool, skipped: int) -> _Grid:
    """Splits on tabs, or on white space. That is done on bytes, so that a no-break space stays inside its word.

    Most lines of a tagged corpus are repeats: each distinct line is split once, and its rows share the cells.
    """
    lines, cells = Numbering(), Numbering([b"", b"\0", b"-DOCSTART-"])
    line = _numbered(lines, (block[:-1].split("\n") for block in _blocks(text)))
    marked = (
        block.encode(errors="surrogatepass").replace(b"\n", b"\t\0\t") for block in _blocks("\n".join([*lines, ""]))
    )
    codes = _numbered(cells, (block[:-1].split(b"\t" if tabs else None) for block in marked))
    ends = np.flatnonzero(codes == _LINE_END)
    start = np.append(0, ends + 1)[:-1]
    words = b"\n".join(cells).decode(errors="surrogatepass").split("\n")
    words, codes = _renumbered(words, [word.strip(" ") for word in words], codes)
    return _Grid(words, codes, start[line], (ends - start)[line], np.arange(len(line)) + 1 + skipped)


def conll_table(text: str, file: str, skipped: int = 0, *, universal: bool = False) -> Table:
    grid = _split(_NOT_A_WORD.sub("-DOCSTART-", text) if universal else text, universal, skipped)
    blank = (grid.filled() if universal else grid.widths) == 0
    kept = np.flatnonzero(~blank & (grid.codes[grid.start] != _DOCSTART))
    breaks, grid = np.diff(np.cumsum(blank)[kept], prepend=-1) > 0, grid.rows(kept)
    if universal:
        grid.check_width(file, len(CONLLU_COLUMNS), "CoNLL-U has")
        return Table(file, CONLLU_COLUMNS, grid.lines, grid.load, breaks, blank="_", verbatim=(5, 8, 9))
    counts = np.bincount(grid.widths, minlength=1)
    width = len(counts) - 1 - int(counts[::-1].argmax())
    grid.check_width(file, width, "the other rows have")
    return Table(file, [""] * width, grid.lines, grid.load, breaks)


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    """Ends with the row `_END`. Between tabs a quote reaches no other cell, since there it is often a word."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.EXPANDED_BYTES))
    lines = chain(chain.from_iterable(map(io.StringIO, _blocks(text))), _END)
    if delimiter == "\t":
        return csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cleaned(cells: list[str], delimiter: str) -> list[str]:
    cells = list(map(str.strip, cells))
    joined = "".join(cells)
    if delimiter == "\t" and '"' in joined:
        cells = [cell[1:-1].replace('""', '"').strip() if cell[1:][-1:] == cell[:1] == '"' else cell for cell in cells]
    return list(map(unescaped, cells)) if "'" in joined else cells


def _records(text: str, file: str, delimiter: str, skipped: int) -> _Grid:
    reader, numbering, last, done = _reader(text, delimiter), Numbering([""]), _END, 0
    pieces, widths, heights = [], [], []
    while rows := list(islice(reader, _ROWS)):
        pieces.append(_numbered(numbering, rows))
        widths.append(np.fromiter(map(len, rows), np.int64))
        spans_lines = reader.line_num - done > len(rows)
        heights.append(
            np.array([1 + "".join(row).count("\n") for row in rows]) if spans_lines else np.ones(len(rows), int)
        )
        last, done = rows[-1], reader.line_num
    lines, counts = offsets(np.concatenate(heights))[:-1] + 1 + skipped, np.concatenate(widths)[:-1]
    if last != _END:
        raise Place(file, int(lines[-1])).error(OPEN_QUOTE, _QUOTING)
    if done > len(lines):
        _check_quotes(text, file, delimiter, skipped)
    words = list(numbering)
    words, codes = _renumbered(words, _cleaned(words, delimiter), np.concatenate(pieces))
    return _Grid(words, codes, offsets(counts)[:-1], counts, lines[:-1])


def _check_quotes(text: str, file: str, delimiter: str, skipped: int) -> None:
    """A cell may span lines only if its quotes are in order: otherwise a stray one has swallowed some rows."""
    reader, done = _reader(text, delimiter, strict=True), 0
    while True:
        try:
            if next(reader, None) is None:
                return
        except csv.Error:
            if reader.line_num > done + 1:
                raise Place(file, done + 1 + skipped).error(OPEN_QUOTE, _QUOTING) from None
        done = reader.line_num


def _header_row(top: list[list[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The first row to hold the most of the wanted names, and how many it holds. The rows above it are a title."""
    names, patterns = {name.casefold() for name in wanted}, list(filter(None, map(pattern_of, wanted)))
    scores, widest = [], 0
    for row in top:
        found = len(names.intersection(row)) + sum(any(map(pattern.fullmatch, row)) for pattern in patterns)
        width = sum(map(bool, row))
        is_data = found < 2 and widest >= max(width, 2)  # one word of a row that is like an earlier one
        scores.append((0 if is_data else found, width > 1))
        widest = max(widest, width)
    return scores.index(max(scores)), max(scores)[0]


def _dialect(text: str, default: str, wanted: Sequence[str]) -> tuple[str, int]:
    """The delimiter under which the header is best, and the header's index among the rows that are not empty."""
    head, choices = next(_blocks(text), ""), []
    # One column of decimal commas has no semicolon in it.
    for delimiter in dict.fromkeys([default, *(mark for mark in ",;\t|" if mark in head or mark == ";")]):
        rows = ([*map(str.casefold, _cleaned(row, delimiter))] for row in _reader(head, delimiter) if row != _END)
        top = list(islice(filter(any, rows), _HEAD_ROWS)) or [[""]]
        index, found = _header_row(top, wanted)
        usual = Counter(map(len, top[index + 1 :] or top)).most_common(1)[0][0]
        if found or delimiter != "|":
            width = len(top[index])
            choices.append(((found, width > 1, usual == width, width), delimiter, index))
    return max(choices, key=lambda choice: choice[0])[1:]


def csv_table(text: str, file: str, default: str, wanted: Sequence[str] | None, skipped: int = 0) -> Table:
    """A table with a header, or without one if `wanted` is None."""
    delimiter, above = _dialect(text, default, wanted or ())
    if wanted is None and ";" in text:
        delimiter = ";"
    grid = _records(text, file, delimiter, skipped)
    grid = grid.rows(np.flatnonzero(grid.filled()))
    if not len(grid.lines):
        raise Place(file).error("has only empty cells")
    if wanted is None:
        header = [""] * int(grid.widths[0])
        grid.check_width(file, len(header), "the first row has")
    else:
        header = [grid.words[code] for code in grid.codes[grid.start[above] :][: grid.widths[above]]]
        grid = grid.rows(np.arange(above + 1, len(grid.lines)))
        while not header[-1] and len(header) > grid.widths.min(initial=len(header)):
            header.pop()
        quoted = "between tabs, a cell cannot hold a tab or a line break, even in quotes: save the table with commas"
        grid.check_width(file, len(header), "the header has", quoted if delimiter == "\t" and '"' in text else None)
    return Table(file, header, grid.lines, grid.load, delimiter=delimiter)
