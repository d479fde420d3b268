"""Results that have a value for each entry of some variables, and so go beside the rows of their examples."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fgc.base import files
from fgc.base.arrays import Array
from fgc.base.extras import optional
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Axis, Field, Schema
from fgc.results import display
from fgc.results.labelled import Displayed
from fgc.runtime import data
from fgc.runtime.core.reading import format_of
from fgc.runtime.core.report import Report
from fgc.runtime.data import columns, predictions, writing
from fgc.runtime.data.cells import Cells, Given
from fgc.runtime.data.scalars import GAPS
from fgc.runtime.data.sources import is_path, listed
from fgc.runtime.data.writing import Sheet

_SHOWN = 10  # rows


def shaped(given: Given) -> Array:
    """One example's values have the variable's shape, and those of several of one shape are stacked.

    Otherwise they lie end to end along the first axis, as the rows of their table do.
    """
    cells, shapes = given.cells, given.shapes
    flat = cells.values if isinstance(cells.values, np.ndarray) else columns.as_array(columns.of_cells(cells))
    if len(shapes) and (shapes == shapes[0]).all():
        return flat.reshape([*[len(shapes)] * (len(shapes) > 1), *shapes[0]])
    return flat.reshape(-1, *shapes[0, 1:]) if len(shapes) and (shapes[:, 1:] == shapes[0, 1:]).all() else flat


@dataclass(frozen=True, eq=False, repr=False)
class Beside(Displayed):
    """Results that stand beside their examples.

    `rows`, `to_frame` and `save` give the examples' own table, with a column for each result.
    """

    _schema: Schema
    _sources: Any
    _reading: Mapping[str, Any]
    _batch: Batch
    report: Report

    _suffix: ClassVar[str]  # of the new columns; without one they take the place of the variables' own

    @abstractmethod
    def _cells(self) -> Mapping[str, Array]:
        """Each variable's cells over all examples: numbers, or positions of labels."""

    @cached_property
    def _values(self) -> Mapping[str, Given]:
        return {name: self._given(self._schema.fields[name], cells) for name, cells in self._cells().items()}

    def rows(self) -> tuple[list[str], list[tuple[Any, ...]]]:
        return self._rows(slice(None))

    def to_frame(self) -> Any:
        pandas, each = optional("pandas", "frames"), self._columns(slice(None))
        frame = pandas.DataFrame(dict(enumerate(list(c) if c.ndim > 1 else c for c in each))).infer_objects()
        frame.columns, frame.attrs["report"] = self._sheet.header, self.report.as_dict()
        return frame

    def save(self, path: files.PathLike) -> None:
        """The table, as .csv, .tsv, .json, .jsonl, .parquet or .npz; or one variable's array, as .npy."""
        if self._is_filed or files.suffix(path) in writing.ARRAY_FORMATS:
            data.write_predictions(self._schema, [(self._sources, self._values)], path, self._suffix, **self._reading)
        else:
            files.write_pieces(path, writing.encoded([self._sheet], format_of(path), os.fspath(path)))

    def _text(self) -> Iterator[str]:
        """All of the table, in the input's own format if that is text."""
        return data.prediction_text(self._schema, [(self._sources, self._values)], self._suffix, **self._reading)

    @property
    def _is_filed(self) -> bool:
        return all(map(is_path, listed(self._sources)))

    def _given(self, field: Field, cells: Array) -> Given:
        if field.type == "text":
            words: list[str | None] = [*self._batch.words, *[None] * bool(cells.min(initial=0) < 0)]
            return replace(data.by_cell(field, self._batch, cells), cells=Cells(words, cells % max(len(words), 1)))
        return data.by_cell(field, self._batch, cells)

    @cached_property
    def _sheet(self) -> Sheet:
        table = predictions.table_beside(self._schema, self._sources, self._values, self._suffix, **self._reading)
        return table or self._own_sheet()

    def _own_sheet(self) -> Sheet:
        """For examples that came in no table: a row for each position along the first axis, if all share that."""
        batch, fields = self._batch, self._schema.fields
        inputs = (field for name, field in fields.items() if name in batch.columns and field.type != "bag")
        values = {f.name: (f, self._given(f, batch.blanked(f, batch.columns[f.name].values))) for f in inputs}
        values |= {name + self._suffix: (fields[name], given) for name, given in self._values.items()}
        firsts: set[Axis] = {field.axes[0] for field, _ in values.values() if field.axes and field.axes[0].sizes}
        if len(firsts) != 1:
            return Sheet(list(values), [predictions.column_of(given) for _, given in values.values()])
        lengths = batch.cells([axis := firsts.pop()]).astype(np.int64)
        example, found = np.arange(batch.count).repeat(lengths), {}
        if batch.count > 1:
            found[predictions.group_title(self._schema)] = columns.of_numbers(example + 1)
        for title, (field, given) in values.items():
            by_row = (
                replace(given, shapes=given.shapes[example, 1:]) if field.axes[:1] == (axis,) else given.take(example)
            )
            found[title] = predictions.column_of(by_row)
        return Sheet(list(found), list(found.values()))

    def _columns(self, rows: slice) -> list[Array]:
        """A file's cells are text, which becomes numbers where a whole column spells them."""
        found = []
        for column in (columns.take(each, rows) for each in self._sheet.columns):
            numbers = columns.reals(column, GAPS, False) if self._is_filed and columns.is_text(column) else None
            if numbers is not None and (abs(numbers) < 2**53).all() and (numbers == numbers.round()).all():
                numbers = numbers.astype(np.int64)
            found.append(columns.as_array(column) if numbers is None else numbers)
        return found

    def _rows(self, rows: slice) -> tuple[list[str], list[tuple[Any, ...]]]:
        return self._sheet.header, list(zip(*(column.tolist() for column in self._columns(rows)), strict=True))

    def _preview(self) -> list[str]:
        header, rows = self._rows(slice(_SHOWN))
        cells = [[display.cell(cell) for cell in row] for row in (header, *rows)]
        return display.aligned(cells) + [f"... {self._sheet.count:,} rows in all"] * (self._sheet.count > _SHOWN)

    def _size(self) -> int:
        return sum(len(given.cells) for given in self._values.values())
