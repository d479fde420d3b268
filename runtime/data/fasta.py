"""Biological sequences: FASTA, its forms A2M and A3M for alignments, and .aln with one sequence on each line."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from fgc.base.arrays import Integers
from fgc.compiler.schema import Field
from fgc.runtime.data.cells import Cells, Given, Place
from fgc.runtime.data.labels import Residue
from fgc.runtime.data.parts import SourcePart, on_rows, whole
from fgc.runtime.data.sizes import declaration

SEQUENCES = ("fasta", "a3m", "aln")
_RECORD = re.compile(r"^>.*\n?", re.MULTILINE)
_COMMENT = re.compile(r"^[;#].*", re.MULTILINE)
_ALIGNED = re.compile(r"[A-Z*.-]{3,}")
_HEAD = 1000  # characters that rule out most other files
_INSERTED = dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz.")


def sequences_part(name: str, field: Field, text: str, file: str, kind: str, skipped: int = 0) -> SourcePart:
    """A record is an example, and each of its characters an entry."""
    if len(field.axes) != 1:
        raise Place(file).error(f"holds sequences, but {declaration(field)} is not one")
    text = _COMMENT.sub("", text) if ";" in text or "#" in text else text
    before, *bodies = _RECORD.split(text)
    if kind == "aln" and not bodies:
        return _part(name, *_lines(text, file, skipped), file)
    if before.strip():
        raise Place(file).error(
            "is not FASTA: a record begins with a line such as `>name`",
            "for one sequence on each line, set the option `format` to aln",
        )
    rows = np.cumsum([1 + skipped + before.count("\n"), *(body.count("\n") + 1 for body in bodies)])[:-1]
    sequences = ["".join(body.split()) for body in bodies]
    if kind == "a3m" or (any("-" in each for each in sequences) and len(set(map(len, sequences))) > 1):
        # A3M writes insertions in lower case. Gaps tell of an alignment, whose rows are all as long without them.
        matched = [each.translate(_INSERTED) for each in sequences]
        sequences = matched if kind == "a3m" or len(set(map(len, matched))) == 1 else sequences
    return _part(name, sequences, rows, file)


def is_alignment(text: str) -> bool:
    """Whether the lines are capitals and gaps, all equally long, as CCMpred and PSICOV take them."""
    if not _ALIGNED.fullmatch(text[:_HEAD].lstrip().partition("\n")[0].strip()):
        return False
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    return len(set(map(len, lines))) == 1 and all(map(_ALIGNED.fullmatch, lines))


def _lines(text: str, file: str, skipped: int) -> tuple[list[str], Integers]:
    found = {row: line.split() for row, line in enumerate(text.split("\n"), 1 + skipped) if line.strip()}
    for row, words in found.items():
        if len(words) > 1:
            hint = "an .aln file has one sequence on each line; save a Clustal alignment as FASTA"
            raise Place(file, row).error("holds more than a sequence", hint)
    return [words[0] for words in found.values()], np.array(list(found), np.int64)


def _part(name: str, sequences: Sequence[str], rows: Integers, file: str) -> SourcePart:
    points = Cells(np.frombuffer("".join(sequences).encode("utf-32-le", "surrogatepass"), "<u4")).shared()
    cells, place = Cells([Residue(chr(point)) for point in points.values], points.codes), on_rows(file, rows)
    shapes = np.array(list(map(len, sequences)), np.int64)[:, None]
    return SourcePart(len(sequences), {name: Given(cells, shapes, whole(place))}, place)
