"""Examples as the compiler takes them: validated, and in one flat array for each name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from fgc.base.arrays import Array, offsets, runs
from fgc.compiler.schema import Domains

T = TypeVar("T")

MISSING = -1  # an entry of a variable that was not observed
UNSEEN = -2  # one whose label an open domain does not hold
AMONG = -3  # one that is known up to a set of labels


@dataclass(frozen=True)
class Column:
    """One name's cells: example e holds `values[start[e]:start[e + 1]]`, in C order over the declared axes.

    | declared type | values |
    | --- | --- |
    | real | float64, never NaN |
    | int | int64 |
    | text | int64 codes into the batch's `words` |
    | an axis | int64 positions on it; for a variable also MISSING, UNSEEN or AMONG |
    | bag | zeros |

    Cell c also holds `items[item_start[c]:item_start[c + 1]]`: a bag's names, as codes into `words`, with their
    `amounts`; or, where it is AMONG, the positions that it allows. Without any, `item_start` is None.
    """

    values: Array
    start: Array
    item_start: Array | None = None
    items: Array | None = None
    amounts: Array | None = None

    def take(self, examples: Array) -> Column:
        lengths = np.diff(self.start)[examples]
        cells = runs(self.start[examples], lengths)
        if self.item_start is None or self.items is None:
            return Column(self.values[cells], offsets(lengths))
        counts = np.diff(self.item_start)[cells]
        items = runs(self.item_start[cells], counts)
        amounts = None if self.amounts is None else self.amounts[items]
        return Column(self.values[cells], offsets(lengths), offsets(counts), self.items[items], amounts)


def _numbered(example: int) -> str:
    return f"example {example + 1}"


def among(place: Callable[[int], T], examples: Array, example: int) -> T:
    """The place of one of some chosen examples. Unlike a closure, a partial of this pickles."""
    return place(int(examples[example]))


@dataclass(frozen=True)
class Batch:
    """Every size and every `data` name is present; a variable that no example observes may have no column."""

    count: int
    sizes: Mapping[str, Array]  # int64 [count]
    columns: Mapping[str, Column]
    words: Sequence[str] = ()  # distinct
    domains: Domains = field(default_factory=dict)  # the labels that positions on open domains refer to
    names: Mapping[str, Column] = field(default_factory=dict)  # for `size n from "id"`: each position's name, as text
    unseen: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by variable: its UNSEEN labels, counted
    place: Callable[[int], str] = _numbered  # names an example in a message, as in "train.txt, row 120"

    def take(self, examples: Array) -> Batch:
        return replace(
            self,
            count=len(examples),
            sizes={name: size[examples] for name, size in self.sizes.items()},
            columns={name: column.take(examples) for name, column in self.columns.items()},
            names={name: column.take(examples) for name, column in self.names.items()},
            place=partial(among, self.place, examples),
        )

    def without(self, names: Sequence[str]) -> Batch:
        """With those variables hidden."""
        return replace(self, columns={name: column for name, column in self.columns.items() if name not in names})

    def sizes_of(self, example: int) -> dict[str, int]:
        return {name: int(size[example]) for name, size in self.sizes.items()}
