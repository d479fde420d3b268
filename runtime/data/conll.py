"""Tables with a token on each line and a blank line after each sentence: CoNLL, CoNLL-U, and such .tsv files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fgc.base.arrays import Flags, Integers, Integers32, offsets
from fgc.compiler.schema import Axis, Field
from fgc.compiler.tags import is_chunk_tag
from fgc.runtime.data.cells import Place, shown
from fgc.runtime.data.columns import TableColumn, is_empty, mask, of_texts, pc, scalar, take, view
from fgc.runtime.data.delimited import DOCSTART, top_rows, wrong_width
from fgc.runtime.data.labels import finder
from fgc.runtime.data.notation import NUMBER
from fgc.runtime.data.tables import Table, folded

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"^(?:#|[0-9]+[-.][0-9]+\t).*", re.MULTILINE)
_HASHED = re.compile(r"#(?<![^\n]#).*")  # at the start of a line; with the mark first, it is found quickly
_METADATA = re.compile(r"# (?:id[ :=]|newdoc\b|newpar\b|[\w.:-]+ = |\w+=\w)|#(?:begin|end) document\b")
_USUAL_HEADERS = {
    *("word", "words", "token", "tokens", "form", "text", "char", "lemma", "pos", "upos", "xpos"),
    *("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "chunk", "entity", "class"),
}
_HEAD = 2**14  # characters that tell how many cells a token has


def without_comments(text: str, separator: str | None) -> str:
    """The text, with each comment line as one that is skipped.

    `#` is also a token, and then its line is like any other. A comment is metadata in a usual form, such as `# id 7` or
    `# text = ...`, or stands before a sentence and has not the cells of a token.
    """
    if "#" not in text:
        return text
    lines = (line for line in text[: text.find("\n", _HEAD) + 1 or None].split("\n") if line.strip() and line[0] != "#")
    widths = Counter(len(line.split(separator)) for line in lines if not line.startswith(DOCSTART))
    usual, pieces, done = max(widths, key=widths.__getitem__, default=0), [], 0
    for match in _HASHED.finditer(text):
        line, end = match[0], max(match.start() - 1, 0)
        above = text[text.rfind("\n", 0, end) + 1 : end]
        cells, leading = line.split(separator), end == done or not above.strip() or above.startswith(DOCSTART)
        is_hashtag = len(cells) < usual and line[1:].isalnum()  # a token that has lost its other cells
        if _METADATA.match(line) or (leading and len(cells) != usual and not is_hashtag):
            pieces += [text[done : match.start()], DOCSTART]
            done = match.end()
    return "".join([*pieces, text[done:]]) if pieces else text


@dataclass(frozen=True)
class Split:
    """Lines of any width. Row r is line `lines[r]`, and its cells are `cells[start[r]:start[r] + widths[r]]`."""

    cells: TableColumn
    start: Integers32
    widths: Integers32
    lines: Integers

    @classmethod
    def of(cls, text: str, tabs: bool, skipped: int = 0) -> Split:
        """Splits lines on tabs, or on white space.

        That is ASCII's alone, so that a no-break space stays inside its word.
        """
        lines = pc.split_pattern(of_texts([text]), "\n").values
        each = pc.split_pattern(lines, "\t") if tabs else pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        start, cells = view(each, np.int32, 1), pc.ascii_trim(each.values, " ") if tabs else each.values
        return cls(cells, start[:-1], np.diff(start), np.arange(len(lines)) + 1 + skipped)

    def rows(self, chosen: Integers) -> Split:
        return Split(self.cells, self.start[chosen], self.widths[chosen], self.lines[chosen])

    def filled(self, skip: int = 0) -> Integers:
        """Each row's number of cells that are not empty, after the first `skip`."""
        before = offsets(~is_empty(self.cells))
        counts: Integers = before[self.start + self.widths] - before[self.start + np.minimum(self.widths, skip)]
        return counts

    def table(self, file: str, header: Sequence[str], norm: str, hint: str | None = None) -> Table:
        """Refuses a row of another width than the header's, but for empty cells past the last column."""
        width = len(header)
        if (self.widths != width).any():
            for row in np.flatnonzero((self.widths < width) | (self.filled(width) > 0))[:1]:
                raise wrong_width(Place(file, int(self.lines[row])), int(self.widths[row]), norm, width, hint)
        return Table(file, header, self.lines, cache(lambda k: take(self.cells, self.start + k)))


def _tokens(text: str, tabs: bool, skipped: int) -> tuple[Split, Flags]:
    """(the rows that hold a token, whether each begins a sentence)."""
    split = Split.of(text, tabs, skipped)
    blank = split.filled() == 0
    kept = np.flatnonzero(~blank & ~mask(pc.equal(split.cells, scalar(DOCSTART)))[split.start])
    return split.rows(kept), np.diff(np.cumsum(blank)[kept], prepend=-1) > 0


def conllu_table(text: str, file: str, skipped: int = 0) -> Table:
    split, breaks = _tokens(_NOT_A_WORD.sub(DOCSTART, text), True, skipped)
    return replace(split.table(file, CONLLU_COLUMNS, "CoNLL-U has"), breaks=breaks, universal=True)


def conll_table(text: str, file: str, skipped: int = 0) -> Table:
    """Split on white space; or, where that leaves rows of different lengths and every row has tabs, on those alone."""
    text = without_comments(text, None)
    split, breaks = _tokens(text, False, skipped)
    if "\t" in text and (split.widths != split.widths[:1]).any():
        tabbed = _tokens(text, True, skipped)
        split, breaks = tabbed if tabbed[0].widths.min() > 1 else (split, breaks)
    counts = np.bincount(split.widths, minlength=1)
    width = len(counts) - 1 - int(counts[::-1].argmax())
    return replace(split.table(file, [""] * width, "the other rows have"), breaks=breaks)


def has_header(text: str, fields: Iterable[Field]) -> bool:
    """Whether tab-separated text begins with a header. Only tokens, whose columns go by number, may lack one."""
    numbered = {field.column - 1: field for field in fields if isinstance(field.column, int)}
    if not any(field.type in ("text", "bag") for field in numbered.values()):
        return True
    top = [row.cells for row in top_rows(text, "\t")] or [[""]]
    width = Counter(map(len, top)).most_common(1)[0][0]
    first, *rest = [row for row in top if sum(map(bool, row)) >= min(width, 2)] or top
    names = {folded(field.name) for field in numbered.values()}
    if len(names.intersection(map(folded, first))) > 1 or first == [str(k) for k in range(max(width, 2))]:
        return True
    if width == 1 and any(mark in first[0][1:-1] for mark in ",;|"):  # the ending misleads
        return True
    for k, field in numbered.items():
        if k < len(first) and field.type not in ("text", "bag"):
            if not _can_be(field, first[k]):
                return True
            if is_chunk_tag(first[k]) or any(row[k : k + 1] == [first[k]] for row in rest):
                return False
    titles = [folded(cell) in names | _USUAL_HEADERS for cell in first]
    return any(titles[1:]) or (titles[0] and (width == 1 or first[0].islower()))


def check_title(text: str, file: str) -> None:
    """Warns of a title above tab-separated tokens.

    With no header to show where they begin, it would pass for the first of them.
    """
    top = [row.cells for row in top_rows(text, "\t")]
    if len(top) > 3 and sum(map(bool, top[0])) == 1 < len(top[0]) and all(map(all, top[3:])):
        Place(file).warn(
            f"begins with {shown(max(top[0]))} alone, which is read as a token", "remove it if it is a title"
        )


def _can_be(field: Field, cell: str) -> bool:
    if isinstance(field.type, Axis):
        return field.type.open is not None or cell in ("", "NA", "?") or finder(field.type, {})(cell) is not None
    return NUMBER.fullmatch(cell) is not None
