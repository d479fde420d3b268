"""The numbering of a batch's variables: by declaration, then by example, then in C order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fgc.base import limits
from fgc.base.arrays import Integers, Reals, offsets, owners, runs
from fgc.base.errors import DataError, LimitError
from fgc.compiler.batch import AMONG, Batch
from fgc.compiler.schema import Axis, Schema


class Run(NamedTuple):
    """Consecutive variables, in a shape."""

    first: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.first + math.prod(self.shape)


class Layout:
    """An example with no variable is given a one-state variable, after all others, to carry its constant terms."""

    def __init__(self, schema: Schema, batch: Batch) -> None:
        self.batch = batch
        self.fields = {name: field for name, field in schema.fields.items() if field.role == "var"}
        self._number = dict(zip(self.fields, range(len(self.fields)), strict=True))
        cells, card = np.ones((2, len(self.fields) + 1, batch.count))
        for row, field in enumerate(self.fields.values()):
            assert isinstance(field.type, Axis)
            card[row] = field.type.extent(batch.sizes, batch.domains)
            for axis in field.axes:
                cells[row] *= axis.extent(batch.sizes, batch.domains)
        cells[-1] = ~cells[:-1].any(axis=0)
        self._refuse_extremes(cells, card)
        self.cells, self.cards = cells.astype(np.int64), card.astype(np.int32)  # [fields + 1, examples]
        self.start = offsets(self.cells.ravel())[:-1].reshape(cells.shape)
        ends = self.start[:, 0].tolist() if batch.count else [0] * len(cells)
        self._spans = dict(zip(self.fields, map(slice, ends, ends[1:]), strict=True))
        self.card = self.cards.ravel().repeat(self.cells.ravel())
        self.example = np.tile(np.arange(batch.count, dtype=np.int32), len(cells)).repeat(self.cells.ravel())
        first = offsets(self.card)
        self.first, self.size = first[:-1], int(first[-1])

    def _refuse_extremes(self, cells: Reals, card: Reals) -> None:
        if cells.sum() > limits.INSTANCES:
            raise LimitError(f"this would be {cells.sum():.3g} variables, and the limit is {limits.INSTANCES:,}")
        if (most := card[cells > 0].max(initial=0)) > limits.STATES:
            raise LimitError(f"a variable would have {most:.3g} labels, and the limit is {limits.STATES:,}")
        if (states := (cells * card).sum()) > limits.TABLE_ENTRIES:
            raise LimitError(f"the variables would have {states:.3g} states, and the limit is {limits.TABLE_ENTRIES:,}")
        for row, example in np.argwhere((cells > 0) & (card == 0))[:1]:
            field = list(self.fields.values())[row]
            assert isinstance(field.type, Axis)
            learned = f"an open domain gets its labels from `fit`, whose examples must give some for `{field.name}`"
            hint = learned if field.type.open else f"in {self.batch.place(example)}"
            raise DataError(f"`{field.name}` has no label to take: `{field.type.name}` is empty", hint=hint)

    def variables(self, name: str, example: Any = 0, cell: Any = 0) -> Any:
        return self.start[self._number[name]][example] + cell

    def span(self, name: str) -> slice:
        """The variables of that name, in all examples."""
        return self._spans[name]

    def own_scores(self, name: str) -> slice:
        """Where in theta those of its variables lie."""
        span = self.span(name)
        return slice(*(int(self.first[v]) if v < len(self.first) else self.size for v in (span.start, span.stop)))

    def shape(self, name: str, example: int = 0) -> tuple[int, ...]:
        sizes = self.batch.sizes_of(example)
        return tuple(int(axis.extent(sizes, self.batch.domains)) for axis in self.fields[name].axes)

    @cached_property
    def runs(self) -> dict[str, Run]:
        """Each declaration's variables in the first example."""
        firsts = zip(self.fields.items(), self.start[:-1, 0].tolist(), strict=True)
        return {name: Run(first, self.shape(name) if field.axes else ()) for (name, field), first in firsts}

    @cached_property
    def anchor(self) -> Integers:
        """[examples]: a variable of each."""
        first: Integers = self.start[(self.cells > 0).argmax(axis=0), np.arange(self.batch.count)]
        return first

    def observed(self, batch: Batch | None = None) -> tuple[Integers, Integers]:
        """(each variable's state, negative where it is not known; the own scores that sets of labels rule out).

        `batch` may be other examples of the same sizes.
        """
        states, ruled_out = np.where(self.card == 1, 0, -1), [np.zeros(0, np.int64)]
        for name, column in (batch or self.batch).columns.items():
            if name not in self.fields:
                continue
            span = self._spans[name]
            if len(column.values) != 1:
                np.copyto(states[span], column.values, where=column.values >= 0)
            elif (state := column.values[0]) >= 0:
                states[span] = state
            if column.item_start is not None and column.items is not None:
                among, first = column.values == AMONG, self.first[span]
                allowed = first.repeat(np.diff(column.item_start)) + column.items
                ruled_out.append(np.setdiff1d(runs(first[among], self.card[span][among]), allowed))
        return states, np.concatenate(ruled_out) if ruled_out[1:] else ruled_out[0]

    def soft_evidence(self) -> Iterator[tuple[Integers, Reals]]:
        """For each variable that has any: (the own scores of the labels that it names, their log likelihoods)."""
        for name, column in self.batch.columns.items():
            if column.amounts is not None and name in self.fields:
                assert column.item_start is not None and column.items is not None
                cell = owners(column.item_start)
                among = column.values[cell] == AMONG
                with np.errstate(divide="ignore"):
                    logs = np.log(column.amounts[among])
                yield (self.first[self.span(name)][cell] + column.items)[among], logs
