"""Examples as the compiler takes them: validated, and in one flat array for each name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from fgc.base import limits
from fgc.base.arrays import AnyIntegers, Array, Flags, Integers, Reals, offsets, runs
from fgc.base.errors import LimitError
from fgc.compiler.schema import Axis, Domains, Field, Schema

T = TypeVar("T")
Position = tuple[Axis, int]

MISSING = -1  # an entry of a variable that was not observed
UNSEEN = -2  # one whose label an open domain does not hold
AMONG = -3  # one that is known up to a set of labels


@dataclass(frozen=True)
class Column:
    """One name's cells: example e holds `values[start[e]:start[e + 1]]`, in C order over the declared axes.

    | declared type | values |
    | --- | --- |
    | real | float64, never NaN: see `Batch.gaps` |
    | int | int64 |
    | real or int, of a `var` | float64, NaN where it is missing |
    | text | int64 codes into the batch's `words` |
    | an axis | int64 positions on it; for a variable also MISSING, UNSEEN or AMONG |
    | bag | zeros |

    Cell c also holds `items[item_start[c]:item_start[c + 1]]`: a bag's names, as codes into `words`, with their
    `amounts`; or, where it is AMONG, the positions that it allows. Without any, `item_start` is None.
    """

    values: Array
    start: Integers
    item_start: Integers | None = None
    items: Integers | None = None
    amounts: Reals | None = None

    def take(self, examples: Integers) -> Column:
        return self.of_cells(*self.cells_of(examples))

    def cells_of(self, examples: Integers | slice) -> tuple[Integers | slice, Integers]:
        """(the cells of those examples, where each example's begin among them). A slice of them needs no copy."""
        if isinstance(examples, slice):
            start = self.start[examples.start : examples.stop + 1]
            return slice(start[0], start[-1]), start - start[0]
        lengths = self.start[1:][examples] - self.start[:-1][examples]
        return runs(self.start[:-1][examples], lengths), offsets(lengths)

    def of_cells(self, cells: AnyIntegers | slice, start: Integers) -> Column:
        if self.item_start is None or self.items is None:
            return Column(self.values[cells], start)
        counts = np.diff(self.item_start)[cells]
        items = runs(self.item_start[:-1][cells], counts)
        amounts = None if self.amounts is None else self.amounts[items]
        return Column(self.values[cells], start, offsets(counts), self.items[items], amounts)


class Repeated(Column):
    """Data that all examples share, without items. Its `values` are written out only if they are read."""

    one: Array  # an example's values

    def __init__(self, one: Array, examples: int) -> None:
        vars(self).update(one=one, start=np.arange(examples + 1) * len(one))

    @cached_property
    def values(self) -> Array:
        return np.tile(self.one, len(self.start) - 1)

    def take(self, examples: Integers) -> Column:
        return Repeated(self.one, len(examples))


def intervention(name: str) -> str:
    """The key of the bool column that marks the entries of a variable whose own `~` does not count."""
    return f"do {name}"


def _numbered(example: int, *_: Position) -> str:
    return f"example {example + 1}"


def among(place: Callable[..., T], examples: Integers, example: int, *at: Position) -> T:
    """The place of one of some chosen examples. Unlike a closure, a partial of this pickles."""
    return place(int(examples[example]), *at)


@dataclass(frozen=True)
class Batch:
    """Every size and every `data` name is present; a variable that no example observes may have no column."""

    count: int
    sizes: Mapping[str, Integers]  # [count]
    columns: Mapping[str, Column]
    words: Sequence[str] = ()  # distinct
    domains: Domains = field(default_factory=dict)  # the labels that positions on open domains refer to
    names: Mapping[str, Column] = field(default_factory=dict)  # for `size n from "id"`: each position's name, as text
    unseen: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by variable: its UNSEEN labels, counted
    # Names an example in a message, as in "train.txt, row 120". Any positions after it may tell one of its rows.
    place: Callable[..., str] = _numbered
    # Bools: for data, the cells in which another value stands for a missing one; for a variable, the entries whose
    # distribution depends on such a cell. No likelihood does, but no answer can be given about them.
    gaps: Mapping[str, Column] = field(default_factory=dict)
    left_out: Flags | None = None  # [count]: by `drop_incomplete`. Their variables are missing, and in `gaps`

    def take(self, examples: Integers) -> Batch:
        in_a_run = bool((np.diff(examples) == 1).all())
        if in_a_run and len(examples) == self.count:
            return self
        chosen = slice(examples[0], examples[-1] + 1) if in_a_run and len(examples) else examples
        found: dict[int, tuple[Integers | slice, Integers]] = {}  # columns that share their `start` go on sharing it

        def taken(column: Column) -> Column:
            if isinstance(column, Repeated):
                return column.take(examples)
            if id(column.start) not in found:
                found[id(column.start)] = column.cells_of(chosen)
            return column.of_cells(*found[id(column.start)])

        return replace(
            self,
            count=len(examples),
            sizes={name: size[examples] for name, size in self.sizes.items()},
            columns={name: taken(column) for name, column in self.columns.items()},
            names={name: column.take(examples) for name, column in self.names.items()},
            place=partial(among, self.place, examples),
            gaps={name: column.take(examples) for name, column in self.gaps.items()},
            left_out=None if self.left_out is None else self.left_out[examples],
        )

    def without(self, names: Sequence[str]) -> Batch:
        """The batch with those variables hidden."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    @property
    def kept(self) -> Flags:
        """[count]: the examples that were not left out."""
        return np.ones(self.count, bool) if self.left_out is None else ~self.left_out

    def blanked(self, declared: Field, values: Array) -> Array:
        """Values for each cell of that name, with its `gaps` missing."""
        if declared.name not in self.gaps:
            return values
        return np.where(
            self.gaps[declared.name].values, np.nan if declared.type in ("real", "int") else MISSING, values
        )

    def has_soft_evidence(self, schema: Schema) -> bool:
        columns = (self.columns.get(name) for name, declared in schema.fields.items() if declared.role == "var")
        return any(column and column.amounts is not None for column in columns)

    def cells(self, axes: Sequence[Axis]) -> Reals:
        """[examples]: the product of the axes' lengths."""
        product = np.ones(self.count)
        for axis in axes:
            product *= axis.extent(self.sizes, self.domains)
        return product

    def with_gaps(self, schema: Schema, names: Collection[str] = ()) -> Batch:
        """The batch with missing entries for each `real` or `int` variable, and each named one, that has none."""
        added = {}
        for name, declared in schema.fields.items():
            if (declared.role == "observed" or name in names) and name not in self.columns:
                if (cells := self.cells(declared.axes)).sum() > limits.CELLS:
                    raise LimitError(f"`{name}` would have more than {limits.CELLS} cells")
                gap = np.nan if declared.role == "observed" else MISSING
                added[name] = Column(np.full(int(cells.sum()), gap), offsets(cells.astype(np.int64)))
        return replace(self, columns={**self.columns, **added}) if added else self

    def intervening(self, schema: Schema, marks: Mapping[str, Flags | bool]) -> Batch:
        """The batch with the `~` of the marked entries of those variables left out."""
        added = {}
        for name, marked in marks.items():
            start = offsets(self.cells(schema.fields[name].axes).astype(np.int64))
            added[intervention(name)] = Column(np.zeros(start[-1], bool) | marked, start)
        return replace(self, columns={**self.columns, **added})

    def sizes_of(self, example: int) -> dict[str, int]:
        return {name: int(size[example]) for name, size in self.sizes.items()}
