"""The examples of one source, or of several one after another."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from fgc.base.arrays import Integers
from fgc.compiler.batch import Position, among
from fgc.compiler.schema import Axis, Field, Schema
from fgc.runtime.data.cells import Cells, Given, Place, chained
from fgc.runtime.data.nesting import flatten

if TYPE_CHECKING:
    from fgc.runtime.data.layout import RowLayout

T = TypeVar("T")


def names_key(size: str) -> str:
    """What the names of a size's positions are held under. No declared name can be this."""
    return f"{size}.names"


def inputs(schema: Schema) -> dict[str, Field]:
    """All that a source may hold: data and variables, sizes as integers, and the names of positions as text."""
    fields = dict(schema.fields)
    for size, column in schema.sizes.items():
        fields[size] = Field(size, "data", (), "int")
        if column is not None:
            fields[names_key(size)] = Field(str(column), "data", (Axis(size, count=size),), "text", column)
    return fields


class Unused(NamedTuple):
    """The columns of a table that the model does not read."""

    cells: Callable[[str], Cells]  # of one of them, by its header
    axis: Axis | None  # that the rows run along; None where each row is an example


@dataclass(slots=True)
class SourcePart:
    count: int
    values: dict[str, Given]  # by the keys of `inputs`
    place: Callable[..., Place]  # outlives the cells, in the batch: it holds little, and pickles
    unused: Sequence[str] = ()  # the source's other columns, for hints
    stems: Sequence[str] | None = None  # where a glob found the examples: the stem of each one's file
    ids: Given | None = None  # each example's cell in the column to group by
    spare: Unused | None = None  # where the part is one whole table
    layout: RowLayout | None = None  # of that table

    def take(self, examples: Integers) -> SourcePart:
        values = {name: given.take(examples) for name, given in self.values.items()}
        stems = self.stems and [self.stems[example] for example in examples]
        ids = self.ids and self.ids.take(examples)
        return SourcePart(len(examples), values, partial(among, self.place, examples), self.unused, stems, ids)


def numbered(file: str | None, count: int, before: int = 0) -> Callable[[int], Place]:
    """The places of examples that lie on no particular row: some of `count`, after `before` others."""
    return partial(_numbered, file, count, before)


def on_rows(file: str, rows: Integers) -> Callable[[int], Place]:
    return partial(_on_row, file, rows)


def along_rows(file: str, rows: Integers, start: Integers, axis: Axis) -> Callable[..., Place]:
    """The places of examples whose `rows[start[e]:start[e + 1]]` run along that axis. It keeps only their runs."""
    runs = np.append(0, np.flatnonzero(np.diff(rows) != 1) + 1)
    return partial(_along_rows, file, runs, rows[runs], start, axis) if len(rows) else on_rows(file, rows)


def _along_rows(
    file: str, runs: Integers, firsts: Integers, start: Integers, axis: Axis, example: int, *at: Position
) -> Place:
    row = start[example] + next((position for own, position in at if own == axis), 0)
    run = np.searchsorted(runs, row, "right") - 1
    return Place(file, int(firsts[run] + row - runs[run]))


def whole(place: Callable[[int], Place]) -> Callable[[int, int], Place]:
    """The places of cells, where no more is known than their example's."""
    return lambda example, _cell: place(example)


def _numbered(file: str | None, count: int, before: int, example: int, *_: Position) -> Place:
    return Place(file, example=before + example + 1 if count > 1 else None)


def _on_row(file: str, rows: Integers, example: int, *_: Position) -> Place:
    return Place(file, int(rows[example]) or None if len(rows) else None)


def in_turn(starts: Sequence[int], places: Sequence[Callable[..., T]], example: int, *cell: int | Position) -> T:
    """The place of an example, where source k holds those from `starts[k]` on."""
    source = bisect_right(starts, example) - 1
    return places[source](example - starts[source], *cell)


def added(parts: Sequence[SourcePart]) -> SourcePart:
    """The examples of all the parts, in order. A name is missing in the examples of a part that lacks it."""
    if len(parts) == 1:
        return parts[0]
    starts = [0, *accumulate(part.count for part in parts)]
    axes = {name: given.shapes.shape[1] for part in parts for name, given in part.values.items()}
    values = {}
    for name in axes:
        pieces = [
            part.values.get(name) or Given(*flatten([None] * part.count, axes[name]), whole(part.place))
            for part in parts
        ]
        values[name] = _appended(starts, pieces)
    ids = [part.ids for part in parts if part.ids]
    stems = [stem for part in parts for stem in part.stems or ()]
    place = partial(in_turn, starts, [part.place for part in parts])
    whole_part = SourcePart(starts[-1], values, place, parts[0].unused, stems if len(stems) == starts[-1] else None)
    return replace(whole_part, ids=_appended(starts, ids)) if len(ids) == len(parts) else whole_part


def _appended(starts: Sequence[int], pieces: Sequence[Given]) -> Given:
    where = partial(in_turn, starts, [piece.where for piece in pieces])
    return Given(chained([piece.cells for piece in pieces]), np.concatenate([piece.shapes for piece in pieces]), where)


def checked(part: SourcePart) -> SourcePart:
    if not part.count:
        raise Place(part.place(0).file).error("holds no examples")
    return part
